"""`cvt`: between integers and floats of every width, also packed ones."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from .. import rounding
from ..decoding import Instruction, Step, decodes
from ..types import F32, F64, S32, U32, Type
from .floats import MODES, saturated

Conversion = Callable[[np.ndarray], np.ndarray]
_INTEGRAL_MODES = tuple(f"{mode}i" for mode in MODES)


@decodes("cvt")
def _convert(op: Instruction) -> Step:
    result, source = op.take_type(), op.take_type()
    if result.is_float:
        convert = _to_float(op, result, source)
    elif source.is_float:
        convert = _float_to_integer(op, result, source)
    elif op.take("sat"):
        convert = lambda x: _clamped(x, result)  # noqa: E731
    else:
        convert = lambda x: x.astype(result.dtype)  # noqa: E731
    if result.count == source.count:
        return op.computing(convert, result, source)
    # The first operand becomes the upper half.
    return op.computing(lambda a, b: convert(np.stack([b, a], 1).ravel()), result, source, source)


def _clamped(x: np.ndarray, result: Type) -> np.ndarray:
    wanted, held = np.iinfo(result.dtype), np.iinfo(x.dtype)
    return np.clip(x, max(wanted.min, held.min), min(wanted.max, held.max)).astype(result.dtype)


def _widening(op: Instruction, source: Type) -> Conversion:
    """To float64, and to a whole number if the instruction says so."""
    flushes, integral = op.take("ftz") and source is F32, op.take(*_INTEGRAL_MODES)

    def widen(x: np.ndarray) -> np.ndarray:
        wide = (rounding.flushed(x) if flushes else x).astype(np.float64)
        return rounding.TO_INTEGER[integral[:-1]](wide) if integral else wide

    return widen


def _float_to_integer(op: Instruction, result: Type, source: Type) -> Conversion:
    """Converts and saturates. NaN gives 0, or just the top bit if either type has 64 bits."""
    widen, limits = _widening(op, source), np.iinfo(result.dtype)
    op.take("sat")
    top_bit = np.array(1 << (result.bits - 1), result.raw).view(result.dtype)
    for_nan = top_bit if 64 in (source.bits, result.bits) else result.dtype.type(0)

    def convert(x: np.ndarray) -> np.ndarray:
        x = widen(x)
        inside = np.maximum(x, float(limits.min)).astype(result.dtype)
        inside = np.where(x >= float(limits.max), result.dtype.type(limits.max), inside)
        return np.where(x != x, for_nan, inside)

    return convert


def _to_float(op: Instruction, result: Type, source: Type) -> Conversion:
    flushes = "ftz" in op.statement.opcode.split(".") and result is F32
    widen, mode = _widening(op, source), op.take(*MODES, "rna") or "rn"
    saturates, stays_finite, rectifies = op.take("sat"), op.take("satfinite"), op.take("relu")
    largest = float(rounding.rounded(np.array([np.finfo(float).max]), result, "rz")[0])

    def convert(x: np.ndarray) -> np.ndarray:
        wide = widen(x) if source.is_float or source.bits < 64 else _long_to_float(x, result, mode)
        if rectifies:
            wide = np.where(wide < 0, 0.0, wide)
        if saturates:
            wide = saturated(wide)
        if stays_finite:
            limit = min(largest, float(jnp.finfo(result.dtype).max))
            wide = np.clip(wide, -limit, limit)
        narrow = rounding.canonical(rounding.rounded(wide, result, mode))
        return rounding.flushed(narrow) if flushes else narrow

    return convert


def _long_to_float(x: np.ndarray, result: Type, mode: str) -> np.ndarray:
    if result is F64:
        return np.array([rounding.float64_of(value, mode) for value in x.tolist()])
    return rounding.odd_sum((x >> 32) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64))


@decodes("cvt.pack.sat")
def _pack(op: Instruction) -> Step:
    """Two narrowed integers, below what is left of a third operand if they do not fill a word."""
    narrow, _ = op.take_type(), op.need("s32")
    rest = [op.take_type()] if narrow.bits < 16 else []

    def pack(a: np.ndarray, b: np.ndarray, c: np.ndarray | None = None) -> np.ndarray:
        high, low = (_clamped(x, narrow).view(narrow.raw).astype(np.uint32) for x in (a, b))
        both = (high << narrow.bits) | low
        return both if c is None else (c << (2 * narrow.bits)) | both

    return op.computing(pack, U32, S32, S32, *rest)
