"""A target with another matrix or other memories, and users' emitters under `check`."""

import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib.mlir.dialects import arith

import minipallas as pl
from minipallas import lowering
from minipallas import tpu as pltpu
from minipallas.lowering.ir import Trait, names_with
from tests.helpers import elementwise, f32, sampled

X = f32(1024, 128)


def test_it_replaces_only_its_own_chip():
    with lowering.override(pl.get_target("v5e").with_memory(vmem=1 << 19)):
        report = pl.check(elementwise(jnp.sin), X, targets="v4,v5e,v6e")
    assert [(x.chip, x.ok) for x in report.results] == [
        ("TPU v4", True),
        ("TPU v5e", False),
        ("TPU v6e", True),
    ]


def test_it_is_the_chip_where_nothing_names_one():
    with lowering.override(pl.get_target("v6e").with_memory(vmem=1 << 19)):
        assert pltpu.get_tpu_info().vmem_capacity_bytes == 1 << 19
        with pytest.raises(pl.MemoryLimitError, match="TPU v6e"):
            elementwise(jnp.sin, interpret="mosaic")(jnp.ones(X.shape))


def test_a_kernel_that_is_checked_for_it_sees_its_sizes():
    seen = []
    call = elementwise(lambda x: seen.append(pltpu.get_tpu_info().smem_capacity_bytes) or x)
    assert pl.check(call, X, targets=[pl.get_target("v5p").with_memory(smem=4096)])
    assert set(seen) == {4096}
    with pytest.raises(pl.ArgumentError, match="shared"):
        pl.get_target("sm80").with_memory(vmem=1)


@pytest.mark.parametrize("target", ["tpu", "triton", "cpu"])
def test_check_runs_a_users_emitter(target):
    with lowering.override(lowering.native("exp", lambda context, op, x: arith.addi(x, x), target)):
        [problem] = pl.check(elementwise(jnp.exp), f32(8, 128), targets=target).problems
    assert isinstance(problem, pl.RuleResultError)


def busy(x_ref, o_ref):
    x = x_ref[...]
    rows = jnp.where(x > 0, jnp.exp(x), -x)[pl.program_id(0) * 0 + 1] + jnp.cumsum(x, 1).max(0)
    o_ref[...] = (x @ x.T) * rows / (jnp.arange(128) % 3 + 1)


ROWS = [(name, row) for name in ("v5e", "sm90") for row in sorted(pl.get_target(name).matrix.rows)]


@pytest.mark.parametrize(("name", "row"), sampled(ROWS, 16))
def test_a_matrix_without_an_op_gives_a_value_or_a_direct_error(name, row):
    target = pl.get_target(name)
    call = pl.pallas_call(busy, f32(128, 128), grid=(2,))
    report = pl.check(
        call, f32(128, 128), targets=[target.with_matrix(target.matrix.removing(row))]
    )
    assert not any(isinstance(problem, pl.InternalError) for problem in report.problems)


ADDED = [
    (name, op)
    for name in ("v5e", "sm90")
    for op in names_with(Trait.ELEMENTWISE)
    if hasattr(jnp, op)
]


@pytest.mark.parametrize(("name", "op"), sampled(ADDED, 16))
def test_a_matrix_with_a_cell_that_the_ir_lacks(name, op):
    target, fn = pl.get_target(name), getattr(jnp, op)
    derived = target.with_matrix(target.matrix.adding(op, "float32 bfloat16 int32 int8"))
    for dtype in (np.float32, jnp.bfloat16, np.int32, np.int8):
        args = [np.ones((32, 128), dtype)] * getattr(
            fn, "nin", 2 if op in ("pow", "atan2", "nextafter") else 1
        )
        try:
            fn(*args)
        except (TypeError, ValueError):
            continue
        report = pl.check(elementwise(lambda *xs: fn(*xs) * 1), *args, targets=[derived])
        assert not any(isinstance(problem, pl.InternalError) for problem in report.problems)
