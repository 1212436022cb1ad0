"""The handler in `runtime.c`, and the IR that is generated from it."""

import ctypes
import threading

import jax
import numpy as np
import pytest

from minipallas.cpu.native import handler, machines, runtime
from minipallas.cpu.native.compiler import compile_ir
from minipallas.cpu.native.trampoline import Trampoline
from tests.cpu.native import runtime_ir

SOURCE, GENERATED = (x.read_text("utf-8") for x in (runtime_ir.SOURCE, runtime_ir.GENERATED))

# Stands in for a kernel, and leaves each turn to a Python function.
FORWARDING = """
define internal i64 @count(ptr %arrays) {{
  ret i64 {programs}
}}
define internal i1 @run(ptr %arrays, ptr %workspace, i64 %first, i64 %end) {{
  %turn = inttoptr i64 {turn} to ptr
  %faulted = call i1 %turn(ptr %workspace, i64 %first, i64 %end)
  ret i1 %faulted
}}
"""
Turn = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def run_in_python(turn, programs, threads, workspace=128, filled=64):
    """Has the handler run a kernel for which `turn(workspace, first, end)` does each turn."""
    callback = Turn(lambda *arguments: bool(turn(*arguments)))
    code = FORWARDING.format(programs=programs, turn=runtime.address_of(callback))
    text = runtime.program_text(machines.host(), code, workspace, filled, threads)
    call = jax.ffi.ffi_call(handler.CUSTOM_CALL_TARGET, jax.ShapeDtypeStruct((), np.int32))
    jax.block_until_ready(jax.jit(lambda x: call(x, module=text))(0))


def test_the_generated_ir_is_current():
    assert runtime_ir.is_current(GENERATED, SOURCE), "Run `make runtime`."


def test_a_change_to_either_file_is_noticed():
    assert not runtime_ir.is_current(GENERATED, SOURCE.replace("= 32", "= 33"))
    assert not runtime_ir.is_current(GENERATED.replace("seq_cst", "monotonic"), SOURCE)


@pytest.mark.parametrize(("machine", "elf_number"), [(machines.AVX2, 62), (machines.NEON, 183)])
def test_the_ir_compiles_for_each_processor(machine, elf_number):
    assert compile_ir(GENERATED, machine, optimise=False)[18] == elf_number


def test_a_trampoline_passes_arguments_to_its_latest_target():
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    add, subtract = function(int.__add__), function(int.__sub__)
    trampoline = Trampoline(runtime.address_of(add))
    assert function(trampoline.address)(2**40, 3) == 2**40 + 3
    trampoline.target.value = runtime.address_of(subtract)
    assert function(trampoline.address)(2**40, 3) == 2**40 - 3


@pytest.mark.quick
@pytest.mark.parametrize(
    ("programs", "threads"), [(0, 4), (1, 4), (3, 4), (1000, 1), (1001, 3), (2**62, 4), (1, 0)]
)
def test_each_program_runs_once(programs, threads):
    turns = []
    run_in_python(lambda _, *turn: turns.append(turn), programs, threads)
    edges = [0, *(end for _, end in sorted(turns))]
    assert [first for first, _ in sorted(turns)] == edges[:-1] and edges[-1] == programs


@pytest.mark.quick
def test_threads_run_together_each_with_its_own_workspace():
    both, seen = threading.Barrier(2, timeout=60), {}

    def turn(workspace, first, end):
        both.wait()
        seen[workspace] = ctypes.string_at(workspace, 64)

    run_in_python(turn, programs=2, threads=2)
    assert list(seen.values()) == [b"\xff" * 64] * 2
    assert all(workspace % 64 == 0 for workspace in seen)


def test_no_turn_is_taken_after_a_fault():
    firsts = []
    run_in_python(lambda _, first, end: firsts.append(first) or first == 5, programs=20, threads=1)
    assert firsts == list(range(6))


@pytest.mark.quick
@pytest.mark.parametrize("threads", [0, 1, 4])
def test_a_workspace_that_cannot_be_had_is_an_error(threads):
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED.*smaller blocks"):
        run_in_python(lambda *_: False, programs=8, threads=threads, workspace=2**60)
