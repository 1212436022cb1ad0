"""Bounds of integer values. They spare most indices a wrap-around, a mask or 64 bits."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from .ir import Bounds, Op, Value


@functools.cache
def dtype_bounds(dtype: np.dtype) -> Bounds | None:
    if dtype == np.bool_:
        return 0, 1
    if not jnp.issubdtype(dtype, jnp.integer):
        return None
    return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)


def bounds_of(value: Value) -> Bounds:
    """An upper bound is infinite for counters of dynamic length, which never overflow."""
    return value.bounds or dtype_bounds(value.dtype) or (-math.inf, math.inf)


def fits(bounds: Bounds, dtype: np.dtype) -> bool:
    limits = dtype_bounds(dtype)
    return limits is not None and limits[0] <= bounds[0] and bounds[1] <= limits[1]


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _quotient(a: Bounds, b: Bounds) -> Bounds | None:
    if b[0] < 1:  # XLA defines x / 0 as -1.
        return (-1, a[1]) if a[0] >= 0 and b[0] == 0 else None
    high = a[1] if a[1] == math.inf else max(a[1], 0) // b[0]
    return (a[0] if a[0] < 0 else 0 if b[1] == math.inf else a[0] // b[1]), high


def _remainder(a: Bounds, b: Bounds) -> Bounds | None:
    if b[0] < 1:
        return (0, a[1]) if a[0] >= 0 else None
    return (0, min(a[1], b[1] - 1)) if a[0] >= 0 else (1 - b[1], b[1] - 1)


def _conjunction(a: Bounds, b: Bounds) -> Bounds | None:
    if a[0] == a[1] == b[0] == b[1]:
        return a
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else None


def _union(*cases: Bounds) -> Bounds:
    return min(low for low, _ in cases), max(high for _, high in cases)


def _less(a: Bounds, b: Bounds) -> Bounds:
    return int(a[1] < b[0]), int(a[0] < b[1])


def _negation(a: Bounds) -> Bounds:
    return 1 - a[1], 1 - a[0]


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _shifted_right(a: Bounds, b: Bounds) -> Bounds | None:
    return _quotient(a, (2 ** min(b[0], 64), math.inf)) if a[0] >= 0 and b[0] >= 0 else None


_RULES: dict[str, Callable[..., Bounds | None]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda a: (-a[1], -a[0]),
    "mul": _product,
    "div": _quotient,
    "rem": _remainder,
    "and": _conjunction,
    "sign": lambda a: (int(np.sign(a[0])), int(np.sign(a[1]))),
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
    "clamp": lambda low, x, high: (
        min(max(low[0], x[0]), high[0]),
        min(max(low[1], x[1]), high[1]),
    ),
    "shift_left": lambda a, b: (
        _product(a, (2 ** b[0], 2 ** b[1])) if 0 <= b[0] <= b[1] < 64 else None
    ),
    "shift_right_logical": _shifted_right,
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _negation(_less(a, b)),
    "le": lambda a, b: _negation(_less(b, a)),
    "eq": _equal,
    "ne": lambda a, b: _negation(_equal(a, b)),
    "select_n": lambda _, *cases: _union(*cases),
    "concatenate": _union,
    **dict.fromkeys(
        [
            *("convert_element_type", "multiple_of", "broadcast_in_dim", "reshape", "transpose"),
            *("slice", "rev", "reduce_max", "reduce_min"),
        ],
        _union,
    ),
}


def infer_bounds(op: Op) -> Bounds | None:
    """Bounds of the only result of `op`, if they are tighter than its dtype's."""
    dtype = op.result.dtype
    if dtype_bounds(dtype) is None:
        return None
    if op.name == "constant":
        value = op.params["value"]
        if not value.ndim:
            return int(value), int(value)
        return (int(value.min()), int(value.max())) if value.size else None
    if op.name == "iota":
        found: Bounds | None = 0, max(op.result.shape[op.params["dimension"]] - 1, 0)
    elif op.name in ("argmax", "argmin"):
        found = 0, op.operands[0].shape[op.params["axes"][0]]
    elif op.name in _RULES and all(dtype_bounds(x.dtype) for x in op.operands):
        found = _RULES[op.name](*map(bounds_of, op.operands))
    else:
        return None
    if found is None:
        return None
    if found[1] == math.inf and dtype.itemsize >= 4 and fits((found[0], 0), dtype):
        return found
    return found if fits(found, dtype) else None
