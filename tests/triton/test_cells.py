"""Every op at every dtype gives JAX's value, edge values included, and compiles."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.core import errors
from minipallas.lowering.table import Native
from minipallas.triton import capabilities, module
from minipallas.triton.compilers.package import installed_version
from minipallas.triton.target import TARGETS
from tests.helpers import elementwise, require_compilers, sampled
from tests.triton import cells
from tests.triton.harness import Runner, compile_for, lower_for, on_values, payload_for, targeting

pytestmark = pytest.mark.usefixtures("x64")

# Plain JAX fails on these, or errs: it turns a float4 of 6 into the greatest int16, for one.
NO_REFERENCE = [(family, "float4_e2m1fn") for family in ("rounded", "casts", "dots")]
NO_REFERENCE += [(family, "float8_e8m0fnu") for family in ("rounded", "reductions")]
KERNELS = [x for x in itertools.product(cells.FAMILIES, cells.DTYPES) if x not in NO_REFERENCE]
COMMON_DTYPES = ["bool", "int8", "int32", "uint32", "int64"]
COMMON_DTYPES += ["float8_e4m3fn", "bfloat16", "float16", "float32", "float64"]


def kernel_or_skip(family, dtype):
    if not cells.valid_cases(family, dtype):
        pytest.skip(f"JAX has none of these ops for {dtype}")
    return cells.as_one_function(family, dtype)


def check(mode, family, dtype, shape):
    fn = kernel_or_skip(family, dtype)
    Runner(mode).check(fn, *cells.operands(dtype, shape), rounds=family == "rounded")


@pytest.mark.parametrize(
    ("family", "dtype", "shape"), sampled([(*k, s) for k in KERNELS for s in cells.SHAPES], 24)
)
def test_values(family, dtype, shape):
    check("simulated", family, dtype, shape)


@pytest.mark.parametrize(
    ("chip", "family", "dtype"),
    sampled([(c, *k) for c in ("sm75", "sm80", "rocm") for k in KERNELS], 4),
)
def test_values_with_another_matrix(chip, family, dtype):
    with targeting(chip):
        check("simulated", family, dtype, "odd")


@pytest.mark.compilers
@pytest.mark.parametrize(
    ("chip", "family", "dtype"), sampled([(c, *k) for c in TARGETS for k in KERNELS], 16)
)
def test_compiles(chip, family, dtype):
    """Where the code is PTX, it is also run."""
    try:
        compile_for(chip, on_values(kernel_or_skip(family, dtype)), *cells.operands(dtype, "odd"))
    except errors.CompilerError as error:
        if chip == "rocm" and "isWarpLocal" in str(error) and installed_version()[:4] == "3.8.":
            pytest.xfail("triton 3.8 fails an assertion on some gathers for ROCm")
        raise
    if chip != "rocm":
        with targeting(chip):
            check("compiled", family, dtype, "odd")


@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e8m0fnu"])
def test_the_floats_of_microscaling(run, name):
    dtype = np.dtype(name)
    codes = np.arange(2 ** jnp.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    numbers = np.float32([0.25, 0.26, 0.75, 1.25, 1.5, 2.5, 3, 3.5, 5, 5.1, 7, 1e30, np.inf, -1.75])
    ones = np.ones((32, 32), dtype)

    def fn(codes, numbers, ones):
        product = jnp.dot(ones, ones, preferred_element_type=np.float32)
        return codes.astype(np.float32), codes[::-1], numbers.astype(dtype), product

    actual = run(functools.partial(on_values, fn), codes, numbers, ones)
    expected = codes, codes[::-1], numbers.astype(dtype), np.full((32, 32), 32)
    for each, wanted in zip(actual, expected):
        np.testing.assert_array_equal(np.asarray(each).astype("f8"), wanted.astype("f8"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", cells.FAMILIES)
@pytest.mark.parametrize("dtype", COMMON_DTYPES)
def test_values_on_a_gpu(family, dtype):
    check("gpu", family, dtype, "odd")


@pytest.mark.exhaustive
def test_the_cases_reach_every_cell_of_the_matrix(monkeypatch):
    """The rows that are not about values have tests of their own, over all their dtypes."""
    reached = set()
    emit_region = module.Context.emit_region

    def recording(context, region, args=()):
        natives = ((op, op.rule.action) for op in region.ops if isinstance(op.rule.action, Native))
        reached.update(action.cell(op) for op, action in natives if action.cell)
        return emit_region(context, region, args)

    monkeypatch.setattr(module.Context, "emit_region", recording)
    for family, dtype in KERNELS:
        if cells.valid_cases(family, dtype):
            call = on_values(cells.as_one_function(family, dtype))
            payload_for("sm90", call, *cells.operands(dtype, "odd"))
    missed = {
        (row, dtype.name)
        for row, dtypes in capabilities.matrix(90).rows.items()
        for dtype in dtypes
        if (row, dtype) not in reached and not row.startswith(("atomic", "debug", "approx"))
    }
    # The importer drops a conversion to the same dtype.
    missed -= {(capabilities.cast_row(dtype), dtype.name) for dtype in capabilities.DTYPES}
    assert not missed, sorted(missed)


@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize("dtype", ["int2", "uint2", "complex64"])
def test_the_other_dtypes_are_refused(chip, dtype):
    with pytest.raises(errors.UnsupportedDtypeError, match=f"has no {dtype}"):
        lower_for(chip, on_values(lambda x: x.astype(dtype)), np.ones(4, np.float32))


@pytest.mark.compilers
@pytest.mark.parametrize("name", ["float4_e2m1fn", "float8_e8m0fnu"])
def test_check_compiles_a_kernel_with_operands_of_a_rare_float(name):
    require_compilers("triton")
    x = jax.ShapeDtypeStruct((16, 16), name)
    report = pl.check(elementwise(lambda x: x), x, targets="triton", compile=True)
    assert report and "compiled" in str(report), report
