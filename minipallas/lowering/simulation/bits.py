"""Exact machine types on top of NumPy.

MLIR's integers are signless. They are held in NumPy's signed type of the same width (`bool` for
i1, `int4` for i4), and each op says how it reads them, with `signed` or `unsigned`.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


@functools.cache
def bit_width(dtype: np.dtype) -> int:
    if dtype == np.bool_:
        return 1
    return jnp.finfo(dtype).bits if is_float(dtype) else jnp.iinfo(dtype).bits


def signed(data: np.ndarray) -> np.ndarray:
    """Reads signless integers as two's complement, in a dtype that NumPy can compute in."""
    if data.dtype.kind == "i":
        return data
    return -data.astype(np.int8) if data.dtype.kind == "b" else data.astype(np.int8)


def unsigned(data: np.ndarray) -> np.ndarray:
    """Reads any values' bits as an unsigned integer of at least one byte."""
    bits = data.view(f"u{data.dtype.itemsize}")
    width = bit_width(data.dtype)
    return bits if width >= 8 else np.asarray(bits & np.uint8(2**width - 1))


def wrap(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Keeps as many low bits of integers as `dtype` has."""
    if dtype.kind == "i":
        return np.asarray(data).astype(dtype, copy=False)
    low_bits = np.asarray(data).astype(np.uint8) & np.uint8(2 ** bit_width(dtype) - 1)
    return np.asarray(low_bits).view(dtype)


def reinterpret(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Reads the bits of `data` as another dtype of the same width."""
    return data.view(dtype) if bit_width(dtype) >= 8 else unsigned(data).view(dtype)


def widened(data: np.ndarray) -> np.ndarray:
    """Floats in a dtype that NumPy computes in. One op there, then rounding back, is exact."""
    return data if data.dtype.itemsize >= 4 else data.astype(np.float32)


def rounded(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounds floats to the nearest value of `dtype`, once."""
    data = np.asarray(data)
    if data.dtype == dtype:
        return data
    if data.dtype == np.float64 and dtype.itemsize < 4:
        data = _round_to_odd(data)
    return widened(data).astype(dtype)


def _round_to_odd(data: np.ndarray) -> np.ndarray:
    """Narrows float64 to float32 in the one way that a second rounding cannot spoil."""
    nearest = data.astype(np.float32)
    bits = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(data)).astype(np.uint32)
    odd = np.asarray(bits | np.uint32(1)).view(np.float32)
    return np.where((nearest == data) | np.isnan(data), nearest, odd)


def placeholder(dtype: np.dtype) -> np.ndarray:
    """What undefined memory shows as: NaN or the least integer, as on the CPU target."""
    if is_float(dtype):
        return np.array(np.nan, np.float32).astype(dtype)
    return np.array(False) if dtype == np.bool_ else np.array(jnp.iinfo(dtype).min).astype(dtype)
