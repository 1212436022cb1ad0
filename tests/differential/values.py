"""Inputs that hold the edge values of their dtype, and what a target may answer."""

import jax
import jax.numpy as jnp
import numpy as np

from minipallas.core import errors

# Only a target's own limits may refuse a valid kernel; a fault in a rule or a simulator may not.
REFUSALS = {
    True: (),
    "triton": (errors.MemoryLimitError,),
    "mosaic": (
        errors.UnsupportedDtypeError,
        errors.UnsupportedOpError,
        errors.TilingError,
        errors.MemoryLimitError,
    ),
}


def kind_of(dtype):
    """b, i, u or f, also for the dtypes that NumPy does not classify."""
    classes = {"f": jnp.floating, "i": jnp.signedinteger, "u": jnp.unsignedinteger, "b": jnp.bool_}
    return next(kind for kind, parent in classes.items() if jnp.issubdtype(dtype, parent))


def edges(dtype, small=False):
    """With `small`, the only finite floats are those that every float dtype holds."""
    kind = kind_of(dtype)
    if kind == "b":
        return np.array([False, True])
    if kind == "f":
        values = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1, -1, 0.5, -0.5]
        if not small:
            largest = float(jnp.finfo(dtype).max)
            values += [largest, -largest, 1.5, 2.5, 127.5, 256, -129, 2.0**31, 2.0**32, 2.0**63]
        with np.errstate(over="ignore"):
            return np.array(values).astype(dtype)
    info = jnp.iinfo(dtype)
    values = [info.min, info.max, info.min + 1, 0, 1, -1, info.bits - 1, info.bits, info.bits + 1]
    return np.array([int(value) % 2**64 for value in values], np.uint64).astype(dtype)


def edge_values(dtype, shape, seed=0, small=False):
    """Random values, of which a quarter are edge values; for a fifth of the seeds, none are."""
    rng = np.random.default_rng(seed)
    if kind_of(dtype) == "b":
        return np.asarray(rng.random(shape) < 0.5)
    exact = small or kind_of(dtype) != "f"
    ordinary = rng.integers(-7, 8, shape) if exact else rng.uniform(-8, 8, shape)
    is_edge = rng.random(shape) < (0.25 if seed % 10 < 8 else 0)
    return np.where(
        is_edge, rng.choice(edges(dtype, small), shape), np.asarray(ordinary).astype(dtype)
    )


def strictly(fn):
    """`jax.jit`, but every op rounds to its own dtype, as it does in a kernel on a chip."""
    return jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})


def assert_same(actual, expected, rounds=False, message=""):
    """Equal, NaN to NaN; or, for a computation that `rounds`, within a few units of rounding."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), message
    if kind_of(expected.dtype) != "f":
        np.testing.assert_array_equal(actual, expected, err_msg=message)
        return
    tolerance = float(jnp.finfo(expected.dtype).eps) * (2 if expected.itemsize < 4 else 32) * rounds
    with np.errstate(invalid="ignore"):  # A signalling NaN.
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, err_msg=message)
