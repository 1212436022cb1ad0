"""The measure of errors, and the expansions held to what the manual says of them."""

import re
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest

from docs import accuracy
from minipallas.tools.workbench.accuracy import true_ulps
from tests.helpers import ROOT, sampled

ROWS = re.findall(
    r"(?m)^\| `(\w+)`[^|]*\| (\S+) \|[^|]*\| (\S+) \|",
    (ROOT / "docs/accuracy.md").read_text("utf-8"),
)
CELLS = [(op, *cell) for op, *most in ROWS for cell in zip(("float32", "float64"), most)]


@pytest.mark.parametrize(("op", "dtype", "published"), sampled(CELLS, 10))
def test_an_expansion_is_as_accurate_as_is_published(op, dtype, published):
    error = accuracy.error_of(accuracy.expansions()[op], np.dtype(dtype))
    if error is None:
        pytest.skip(f"this JAX has no {op}")
    # Another C library may move the reference of float64 a little.
    assert error.ulps <= float(published) + (0.1 if dtype == "float32" else 4) < 16


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_ulps_agree_with_exact_arithmetic(dtype):
    rng = np.random.default_rng(0)
    true = rng.standard_normal(200) * 2.0 ** rng.integers(-12, 12, 200)
    actual = (true * (1 + rng.standard_normal(200) / 64)).astype(dtype)
    for got, wanted, found in zip(actual, true, true_ulps(actual, true)):
        binade = dtype(max(2.0 ** np.floor(np.log2(abs(wanted))), jnp.finfo(dtype).smallest_normal))
        step = float(np.nextafter(binade, dtype(np.inf))) - float(binade)
        assert found == pytest.approx(abs(Fraction(float(got)) - Fraction(wanted)) / Fraction(step))


def test_ulps_at_the_edges():
    most = float(np.finfo(np.float32).max)
    actual = np.array([np.inf, np.inf, np.nan, np.nan, 0, 0], np.float32)
    found = true_ulps(actual, np.array([1e300, most, np.nan, 1, 1e-40, 2**-120]))
    assert found.tolist() == [0, 1, 0, np.inf, 0, 2**23]
