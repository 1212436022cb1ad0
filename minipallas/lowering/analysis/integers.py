"""The facts about each integer value: its bounds, and what it is a multiple of.

They are inferred once, when a value is built, and passes carry them over to its copies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..ir import (
    Bounds,
    ChoiceOp,
    ConstantOp,
    ConvertOp,
    Facts,
    GatherOp,
    HintOp,
    IotaOp,
    MultipleOfOp,
    Op,
    ReductionOp,
    SelectOp,
    Trait,
    Value,
)
from ..ir.indexing import Dim, Range
from . import intervals
from .arithmetic import BOOL, OPS, IntType, int_type

# No tile is larger. A power of two is the only kind of factor that survives wrap-around.
_LARGEST_ALIGNMENT = 4096
_LARGEST_GRID = 2**31 - 1


def bounds_of(value: Value | int) -> Bounds:
    """The least and the greatest that an integer or a bool can be."""
    if isinstance(value, int):
        return value, value
    if value.facts is not None:
        return value.facts.bounds
    type_ = int_type(value.dtype)
    assert type_ is not None, f"a {value.dtype} has no bounds"
    return type_.bounds


def known_multiple(value: Value | int) -> int:
    """A power of two that divides `value`, if the kernel's `multiple_of` promises are true."""
    if isinstance(value, int):
        return math.gcd(value, _LARGEST_ALIGNMENT)
    return value.facts.alignment if value.facts else 1


def fits(value: Value, dtype: np.dtype) -> bool:
    type_ = int_type(dtype)
    return type_ is not None and type_.holds(bounds_of(value))


def stays_inside(dim: Dim, size: int) -> bool:
    """Whether this dimension of an index is proved to be within `size`."""
    if isinstance(dim, Range) and not isinstance(dim.size, int):
        return False
    low, high = bounds_of(dim.start)
    return low >= 0 and high + dim.extent <= size


def between(low: int, high: int) -> Facts:
    return Facts((low, high), known_multiple(low) if low == high else 1)


def grid_index_facts(size: int | None) -> Facts:
    """What is known of `program_id`. It need not hold in a grid with no steps."""
    return between(0, max((_LARGEST_GRID if size is None else size) - 1, 0))


DYNAMIC_SIZE_FACTS = between(1, _LARGEST_GRID)


def counter_facts(lower: Value, upper: Value) -> Facts:
    """What is known of the counter of a `for`, while its body runs."""
    low = bounds_of(lower)[0]
    return between(low, max(low, bounds_of(upper)[1] - 1))


def infer(op: Op, position: int = 0) -> Facts | None:
    """The facts about a result of `op`, from those about its operands."""
    result = op.results[position]
    type_ = int_type(result.dtype)
    if type_ is None or result.is_ref or 0 in result.shape:
        return None
    if isinstance(op, ConstantOp):
        value = op.value
        ends = (value.min(), value.max()) if value.ndim else (value, value)
        return between(*map(int, ends))
    if isinstance(op, ChoiceOp):
        return _any_of([region.results[position] for region in op.regions])
    if op.name in OPS:
        return _of_arithmetic(op, type_)
    if op.has(Trait.MOVES) and not isinstance(op, GatherOp):
        return _any_of(op.data)
    if isinstance(op, HintOp):
        return _of_hint(op)
    if isinstance(op, ConvertOp):
        return _of_conversion(op.operand, type_)
    found = _bounds_from_shape(op, type_)
    return found and between(*intervals.wrapped(found, type_))


def _any_of(values: Sequence[Value]) -> Facts:
    if len(values) == 1 and values[0].facts:
        return values[0].facts
    return Facts(intervals.union(*map(bounds_of, values)), min(map(known_multiple, values)))


def _of_hint(op: Op) -> Facts:
    facts = _any_of(op.operands)
    # In an array, the promise is only about the first of each run of consecutive integers.
    if not isinstance(op, MultipleOfOp) or op.result.ndim:
        return facts
    promised = (known_multiple(int(factor)) for factor in op.params["values"] if factor)
    return facts._replace(alignment=max([facts.alignment, *promised]))


def _of_conversion(source: Value, type_: IntType) -> Facts | None:
    if int_type(source.dtype) is None:
        return None
    if type_ == BOOL:
        return between(*intervals.transfer("ne", [bounds_of(source), (0, 0)], BOOL))
    return Facts(intervals.wrapped(bounds_of(source), type_), known_multiple(source))


def _bounds_from_shape(op: Op, type_: IntType) -> Bounds | None:
    if isinstance(op, IotaOp):
        return 0, op.result.shape[op.axis] - 1
    if op.has(Trait.COUNTS_BITS):
        return 0, type_.bits
    if not isinstance(op, ReductionOp) or not op.operand.size:
        return None
    if op.has(Trait.LOCATES):
        return 0, op.operand.shape[op.axes[0]]
    return bounds_of(op.operand) if op.has(Trait.EXACT) else None


def is_arithmetic(op: Op) -> bool:
    """Whether `op` computes what `arithmetic.compute` does."""
    if op.name not in OPS or not all(int_type(x.dtype) for x in (*op.operands, op.result)):
        return False
    return op.has(Trait.COMPARISON) or all(x.dtype == op.result.dtype for x in op.data)


def _of_arithmetic(op: Op, type_: IntType) -> Facts | None:
    if not is_arithmetic(op):
        return None
    low, high = intervals.transfer(op.name, list(map(bounds_of, op.operands)), type_)
    return between(low, high) if low == high else Facts((low, high), _alignment(op))


_ALIGNMENTS: dict[str, Callable[[list[int]], int]] = {
    **dict.fromkeys("add neg abs rem max min or xor clamp select_n".split(), min),
    "and": max,
    "mul": math.prod,
}


def _alignment(op: Op) -> int:
    multiples = list(map(known_multiple, op.data))
    if op.name == "sub":
        return _common_modulus(op.lhs, op.rhs)
    if op.name in _ALIGNMENTS:
        return min(_ALIGNMENTS[op.name](multiples), _LARGEST_ALIGNMENT)
    if op.name != "div" and not op.has(Trait.SHIFT):
        return 1
    low, high = bounds_of(op.rhs)
    if op.name == "shift_left":
        return known_multiple(multiples[0] << min(max(low, 0), 31))
    if low != high or low < 0:
        return 1
    divisor = low if op.name == "div" else 1 << min(low, 31)
    return multiples[0] // divisor if divisor and not multiples[0] % divisor else 1


def _common_modulus(x: Value, y: Value, depth: int = 4) -> int:
    """A power of two that divides `x - y`. It finds `n` where `y` is `x % n`, however spelt."""
    if x is y:
        return _LARGEST_ALIGNMENT
    found, op = 1, y.producer
    if depth and op is not None and is_arithmetic(op):
        modulus = functools.partial(_common_modulus, x, depth=depth - 1)
        if isinstance(op, SelectOp):
            found = min(map(modulus, op.data))
        elif op.name in ("add", "rem"):
            found = min(modulus(op.lhs), known_multiple(op.rhs))
        elif op.name == "and" and op.rhs.constant is not None:
            found = min(modulus(op.lhs), known_multiple(int(op.rhs.constant) + 1))
    return max(found, min(known_multiple(x), known_multiple(y)))
