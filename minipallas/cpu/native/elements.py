"""How an element of each dtype is held. Floats of under 32 bits are held as their bits."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core import compat
from .assembly import Code, Reg, integer

_FLOATS: dict[np.dtype, str] = {np.dtype(np.float32): "float", np.dtype(np.float64): "double"}
FLOAT_DTYPES = {kind: dtype for dtype, kind in _FLOATS.items()}


def memory_kind(dtype: np.dtype) -> str:
    """LLVM's type for an element in memory. A bool and a 4-bit integer each take a byte."""
    return _FLOATS.get(dtype) or f"i{8 * dtype.itemsize}"


def register_kind(dtype: np.dtype) -> str:
    return "i1" if dtype == np.bool_ else memory_kind(dtype)


def is_signed(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.signedinteger)


@functools.cache
def is_nibble(dtype: np.dtype) -> bool:
    return dtype != np.bool_ and compat.itemsize_bits(dtype) == 4


def literal(value: Any, dtype: np.dtype) -> Reg:
    array, kind = np.asarray(value, dtype), register_kind(dtype)
    if dtype == np.bool_ or is_nibble(dtype):
        return integer(int(array), kind)
    bits = integer(int(array.view(f"u{dtype.itemsize}")), f"i{8 * dtype.itemsize}")
    return Reg(f"bitcast ({bits} to {kind})", kind) if dtype in _FLOATS else bits


def number(value: float, like: Reg) -> Reg:
    """A literal of the same kind as a float register."""
    return literal(value, FLOAT_DTYPES[like.kind])


def normalised(code: Code, x: Reg, dtype: np.dtype) -> Reg:
    """A 4-bit integer from the low bits of a byte. Any other dtype is left as it is."""
    if not is_nibble(dtype):
        return x
    return code.binary("ashr" if is_signed(dtype) else "lshr", code.binary("shl", x, 4), 4)


def from_memory(code: Code, x: Reg, dtype: np.dtype) -> Reg:
    """A valid element of `dtype` from any bits, such as those of unwritten memory."""
    return code.binary("icmp ne", x, 0) if dtype == np.bool_ else normalised(code, x, dtype)


def to_memory(code: Code, x: Reg, dtype: np.dtype) -> Reg:
    return code.cast("zext", x, memory_kind(dtype))
