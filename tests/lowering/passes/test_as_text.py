"""Each pass and check is given a few lines of IR, and must give the text that is written there.

A case in one of the `.ir` files beside this one is a line `=== FUNCTION: what it shows`, a kernel,
a line `---`, and the outcome: a kernel, the word `unchanged`, or a line for each refusal.
A kernel for a TPU may follow a line such as `params {'vmem_limit_bytes': 1024}`.
To write the present outcomes into the files, run `python -m tests.lowering.passes.test_as_text`,
and then read the diff.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.cpu.options import Options
from minipallas.cpu.target import cpu_target
from minipallas.lowering import passes
from minipallas.lowering.analysis import integers
from minipallas.lowering.analysis.footprints import Footprints
from minipallas.lowering.ir import (
    ForOp,
    HintOp,
    Kernel,
    NumProgramsOp,
    ProgramIdOp,
    SemaphoreWaitOp,
    SyncOp,
)
from minipallas.lowering.ir.text import kernel_text, parse_kernel
from minipallas.lowering.ir.verifier import verify
from minipallas.lowering.passes.sums.parts import Machine
from minipallas.lowering.passes.tiling.budget import Budget
from minipallas.lowering.rewriter import drop_dead_code
from minipallas.lowering.stages import Pass
from minipallas.lowering.table import defer

pytestmark = pytest.mark.quick

FILES = sorted(Path(__file__).parent.glob("*.ir"))
CASE = re.compile(r"^=== (\w+): (.*)\n((?:.+\n)+?)---\n((?:.+\n)*)", re.MULTILINE)
# A host call's function prints with its address, of which only the name is kept.
FUNCTION = re.compile(r"<function \S*?(\w+) at \w+>")
MACHINE = Machine(2, access_time=1, part_time=0, setup_time=0, most_share=8)
BUDGET = Budget(
    elements=16, product_elements=16, side=4, slab_bytes=64, least=2, program_side=4, programs=1
)
# How to call those that take more than a kernel.
CALLS = {
    "ask_for_all_vmem": lambda fn, kernel: fn(kernel, pl.get_target("v5e").info),
    "blocks_outside": lambda fn, kernel: fn(kernel, kernel.buffers),
    "capacity_problems": lambda fn, kernel: fn(kernel, pl.get_target("v5e")),
    "cut_into_parts": lambda fn, kernel: fn(kernel, MACHINE),
    "in_any_order": lambda fn, kernel: fn(kernel, MACHINE),
    "split_axes": lambda fn, kernel: fn(kernel, lambda each: len(each.grid)),
    "with_owners_of_blocks": lambda fn, kernel: fn(kernel, MACHINE),
    "with_updates_in_order": lambda fn, kernel: fn(kernel, MACHINE._replace(most_share=0)),
    "divide_axis": lambda fn, kernel: fn(kernel, 0, [kernel.sizes[0], 2, 1]),
    "fetch_enclosing_tiles": lambda fn, kernel: fn(kernel, pl.get_target("v5e").info),
    "give_scratch_to_outputs": lambda fn, kernel: fn(kernel, lambda each: len(each.buffers)),
    "insert_barriers": lambda fn, kernel: fn(kernel, pl.get_target("triton")),
    "keep_in_hbm": lambda fn, kernel: fn(kernel, pl.get_target("v5e").info),
    "lay_out_blocks": lambda fn, kernel: fn(kernel, pl.get_target("v5e").info),
    "loop_over_ordered_axes": lambda fn, kernel: fn(kernel, most_bytes=64, keeps_padding=False),
    "narrow": lambda fn, kernel: fn(kernel, floats=True),
    "promote_scratch": lambda fn, kernel: fn(kernel, most_bytes=64),
    "revisit_hazard": lambda fn, kernel: [fn(Footprints(kernel), kernel.outputs[0], "a TPU")],
    "separate_cores": lambda fn, kernel: fn(kernel, pl.get_target("v4").info),
    "separate_stale_inputs": lambda fn, kernel: fn(kernel, over_reads=False),
    "shared_block_hazards": lambda fn, kernel: fn(kernel, pl.get_target("v4")),
    "snapshot": lambda fn, kernel: fn(kernel, kernel.operands),
    "split_axis": lambda fn, kernel: fn(kernel, 0) or kernel,
    "split_into_programs": lambda fn, kernel: fn(kernel, BUDGET),
    "store_large_carries": lambda fn, kernel: fn(kernel, BUDGET),
    "tile_large_values": lambda fn, kernel: fn(kernel, BUDGET),
    "untouched_dtypes": lambda fn, kernel: fn(kernel, pl.get_target("v5e")),
}


def passes_in(*names):
    """The public functions of these modules that return a kernel or its refusals, by name."""
    return {
        name: fn
        for module in map(importlib.import_module, names)
        for name, fn in inspect.getmembers(module, inspect.isfunction)
        if fn.__module__ == module.__name__ and not name.startswith("_")
        if re.search(r"\b(Kernel|MinipallasError)\b", fn.__annotations__["return"])
    }


def modules_of(package):
    folder = importlib.import_module(package).__path__
    return [module.name for module in pkgutil.iter_modules(folder, f"{package}.")]


def cpu_stage(name, target=None, devices=1, parallel=False, **options):
    """A stage of the CPU, for which the ops that it is there to lower are marked as deferred."""

    def run(kernel):
        for op in kernel.walk():
            if isinstance(op, SyncOp | HintOp) or op.name == "debug_check":
                is_native = target == "native" and isinstance(op, SemaphoreWaitOp)
                op.rule = None if is_native else defer(op.name, name, "cpu")
        if parallel:
            grid = (dataclasses.replace(axis, batched=True) for axis in kernel.grid)
            kernel = kernel.replace(grid=tuple(grid))
        xla = dataclasses.replace(cpu_target(), options=Options(**options))
        stages = (pl.get_target(target) if target else xla).stages(kernel)
        stage = next(x for x in stages if isinstance(x, Pass) and x.name == name)
        return drop_dead_code(stage.rewrite(kernel.replace(mesh=(("x", devices),))))

    return run


CPU_STAGES = {
    **{f"cpu_{name}": cpu_stage(name) for name in ("sync", "hints", "axes", "rows", "flatten")},
    "native_sync": cpu_stage("sync", "native"),
    "remote_sync": cpu_stage("sync", "native", devices=2),
    "checked_hints": cpu_stage("hints", checked=True),
    "checked_bounds": cpu_stage("bounds", checked=True, check_reads=True),
    "checked_copies": cpu_stage("copies"),
    "checked_races": cpu_stage("races", parallel=True, check_races=True),
    "checked_taint": cpu_stage("taint", check_unwritten=True),
    "checked_floats": cpu_stage("floats", skips_floats=True),
    "checked_cores": cpu_stage("cores", cores=2),
}
SHARED = passes_in(*(x for y in ("", ".sums", ".tiling") for x in modules_of(passes.__name__ + y)))
PASSES = (
    SHARED
    | CPU_STAGES
    | passes_in(
        *modules_of("minipallas.mosaic.passes"),
        *modules_of("minipallas.triton.passes"),
        "minipallas.mosaic.passes.int64.splitting",
        *(f"minipallas.cpu.{name}" for name in ("slices", "native.padding")),
    )
)


def with_facts(kernel):
    """Gives a parsed kernel's integers the bounds that the importer would have found."""
    for op in kernel.walk():
        for position, result in enumerate(op.results):
            result.facts = integers.infer(op, position)
        if isinstance(op, ProgramIdOp):
            op.result.facts = integers.grid_index_facts(kernel.sizes[op.axis])
        elif isinstance(op, NumProgramsOp):
            op.result.facts = integers.DYNAMIC_SIZE_FACTS
        elif isinstance(op, ForOp):
            op.counter.facts = integers.counter_facts(op.lower, op.upper)
    return kernel


def parsed(text):
    """The kernel of a case, with its compiler parameters, which the IR's text leaves out."""
    if not text.startswith("params "):
        return parse_kernel(text)
    params, text = text.removeprefix("params ").split("\n", 1)
    params = pltpu.CompilerParams(**ast.literal_eval(params))
    return parse_kernel(text).replace(compiler_params=params)


def printed(kernel):
    if kernel.compiler_params is None:
        return kernel_text(kernel)
    defaults = dataclasses.asdict(pltpu.CompilerParams())
    params = dataclasses.asdict(kernel.compiler_params)
    given = {name: value for name, value in params.items() if value != defaults[name]}
    return f"params {given}\n{kernel_text(kernel)}"


def outcome_of(name, text):
    kernel = with_facts(parsed(text))
    verify(kernel)
    given = printed(kernel)
    outcome = CALLS.get(name, lambda fn, kernel: fn(kernel))(PASSES[name], kernel)
    if isinstance(outcome, Kernel):
        verify(drop_dead_code(outcome), strict=name in SHARED)
        lines = ["unchanged" if printed(outcome) == given else printed(outcome)]
    else:
        lines = [f"{type(error).__name__}: {error.summary}" for error in outcome if error]
    assert printed(kernel) == given, "the pass changed its argument"
    return FUNCTION.sub(r"\1", "\n".join(lines or ["accepted"])) + "\n"


CASES = [case for file in FILES for case in CASE.findall(file.read_text("utf-8"))]


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [pytest.param(name, *texts, id=f"{name}: {title}") for name, title, *texts in CASES],
)
def test_a_pass(name, given, expected):
    assert outcome_of(name, given) == expected


def test_every_shared_pass_has_a_case_in_which_it_acts():
    acting = {name for name, *_, outcome in CASES if outcome not in ("unchanged\n", "accepted\n")}
    assert "simplify" in SHARED and not SHARED.keys() - acting
    assert len(CASES) == sum(file.read_text("utf-8").count("===") for file in FILES)


if __name__ == "__main__":

    def updated(case):
        return f"=== {case[1]}: {case[2]}\n{case[3]}---\n{outcome_of(case[1], case[3])}"

    for file in FILES:
        file.write_text(CASE.sub(updated, file.read_text("utf-8")), "utf-8")
