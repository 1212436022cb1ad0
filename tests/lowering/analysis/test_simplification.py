"""`simplify` changes no value and no access, and does the work that it promises."""

import collections

import jax.numpy as jnp
import pytest
from jax import lax

import minipallas as pl
from minipallas import triton as plt
from minipallas.lowering.analysis.integers import known_multiple
from minipallas.lowering.passes.simplification import simplify
from minipallas.lowering.rewriter import drop_dead_code
from tests.helpers import i32
from tests.lowering.analysis.drafts import seed_ranges
from tests.lowering.analysis.random_accesses import random_accesses
from tests.lowering.analysis.random_arithmetic import random_arithmetic, run_on_random_data
from tests.lowering.analysis.traced import imported


def assert_defined_before_use(region, outer):
    known = {*outer, *region.args}
    for op in region.ops:
        assert known.issuperset(op.operands), op
        for inner in op.regions:
            assert_defined_before_use(inner, known)
        known.update(op.results)
    assert known.issuperset(region.results)


def simplified(kernel):
    new = simplify(kernel)
    for region in (new.body, *(buffer.index_map for buffer in new.buffers)):
        assert_defined_before_use(region, [buffer.ref for buffer in new.buffers])
    return new


def effects(run):
    """Every access, but for loads from memory that is never written, which may be shared."""
    written = {x.memory for x in run.events if x.writes}
    events = [x for x in run.events if x.memory in written]
    return [(x.point, x.ref, x.op.name, x.elements, x.values) for x in events], run.blocks


def reads(run):
    return {(x.point, x.ref, x.elements) for x in run.events}


@seed_ranges(100)
def test_random_arithmetic_keeps_its_values(seeds):
    counts = collections.Counter()
    for seed in seeds:
        kernel = random_arithmetic(seed)
        new = simplified(kernel)
        before, after = (run_on_random_data(x, seed) for x in (kernel, new))
        assert effects(before) == effects(after) and reads(before) == reads(after), seed
        for name, each in (("before", kernel), ("after", new)):
            counts[name] += len(list(drop_dead_code(each).body.walk()))
    assert counts["after"] < counts["before"] * 0.8


@seed_ranges(30)
def test_random_accesses_stay_the_same(seeds):
    for seed in seeds:
        case = random_accesses(seed)
        new = case._replace(kernel=simplified(case.kernel))
        for before, after in zip(case.runs(), new.runs(), strict=True):
            assert effects(before) == effects(after) and reads(before) == reads(after), seed


def ops_of(body, grid=(16,)):
    """The simplified `body(x_ref, o_ref)` without its constants. An op with regions is a list."""

    def listed(region):
        return [
            [op.name, *(x for inner in op.regions for x in listed(inner))]
            if op.regions
            else op.name
            for op in region.ops
            if op.name not in ("constant", "broadcast_in_dim")
        ]

    return listed(drop_dead_code(simplified(imported(body, i32(64), i32(64), grid=grid))).body)


def ops_for(fn, grid=(16,)):
    """Those between `program_id` and the store of `fn(program_id)`."""

    def body(_, o_ref):
        o_ref[0] = fn(pl.program_id(0))

    return [x for x in ops_of(body, grid) if x not in ("program_id", "store")]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda i: (i + 3) - i, []),
        (lambda i: (i * 4 + 1) % 4, []),
        (lambda i: (i * 8 + 5) // 8, []),
        (lambda i: i // 4, ["div"]),
        (lambda i: i % 3, ["rem"]),
        (lambda i: (i + 1) % 16, ["add", "rem"]),
        (lambda i: i % 16, []),
        (lambda i: jnp.clip(i, 0, 15), []),
        (lambda i: lax.clamp(0, i, 15), []),
        (lambda i: lax.clamp(0, i, 14), ["clamp"]),
        (lambda i: jnp.where(i < 0, i + 16, i), []),
        (lambda i: (i * i) ^ (i * i + 1), ["mul", "add", "xor"]),
        (lambda i: (i + 1) * (1 + i), ["add", "mul"]),
    ],
)
def test_integer_work_is_folded_and_shared(fn, expected):
    assert ops_for(fn) == expected


def test_a_sign_fix_goes_only_if_it_cannot_act():
    assert ops_for(lambda i: i // 4 + i % 3, grid=(None,)) == ["div", "rem", "add"]
    assert "select_n" in ops_for(lambda i: (i - 1) // 4)
    assert "select_n" in ops_for(lambda i: (i - 1) % 3)
    assert "select_n" in ops_for(lambda i: (i + 2) % 3, grid=(None,))  # The sum may wrap around.


def test_arrays_and_loads_of_constant_scalars_are_shared():
    def body(x_ref, o_ref):
        x = x_ref[...]
        o_ref[...] = (x * 3) ^ ((x * 3) >> x_ref[0]) ^ x_ref[0]

    assert ops_of(body) == ["load", "mul", "load", "shift_right_arithmetic", "xor", "xor", "store"]


def test_loads_of_written_memory_are_not_shared():
    def body(_, o_ref):
        o_ref[0] += 1
        o_ref[0] += 1

    assert ops_of(body) == ["load", "add", "store"] * 2


def test_invariant_scalars_leave_loops_and_arrays_stay():
    def body(x_ref, o_ref):
        i, x = pl.program_id(0), x_ref[:4]

        def outer(j, _):
            def inner(k, _):
                o_ref[pl.ds(i * 3 + (j ^ 5) + k, 4)] = -x

            lax.fori_loop(0, 4, inner, None)

        lax.fori_loop(0, 4, outer, None)

    inner = ["for", "neg", "add", "store"]
    assert ops_of(body) == ["program_id", "load", "mul", ["for", "xor", "add", inner]]


@pytest.mark.parametrize(("limit", "masks"), [(64, [False]), (63, [True]), (0, [])])
def test_a_mask_goes_if_it_cannot_act(limit, masks):
    def body(_, o_ref):
        offsets = pl.program_id(0) * 4 + jnp.arange(4)
        plt.store(o_ref.at[offsets], offsets, mask=offsets < limit)

    kernel = simplified(imported(body, i32(64), i32(64), grid=(16,)))
    assert [op.params["masked"] for op in kernel.body.walk() if op.name == "store"] == masks


def test_untaken_branches_and_empty_loops_go():
    def body(_, o_ref):
        i = pl.program_id(0)

        def write(*_):
            o_ref[0] = 1

        pl.when(i + 1 <= i)(write)
        pl.when(i + 1 > i)(write)
        lax.fori_loop(i + 1, i, write, None)
        lax.fori_loop(i, i, write, None)

    assert ops_of(body) == ["store"]


def test_a_promise_stays_in_its_branch():
    def body(x_ref, o_ref):
        start = x_ref[0]

        @pl.when(start % 8 == 0)
        def _():
            o_ref[pl.ds(pl.multiple_of(start, 8) + 8, 8)] = jnp.zeros(8, jnp.int32)

        o_ref[pl.ds(start + 8, 8)] = jnp.ones(8, jnp.int32)

    kernel = simplified(imported(body, i32(64), i32(64)))
    starts = [op.operands[1] for op in kernel.body.walk() if op.name == "store"]
    assert list(map(known_multiple, starts)) == [8, 1]
