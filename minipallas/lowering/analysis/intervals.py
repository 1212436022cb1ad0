"""Bounds on the result of each integer op, from bounds on its operands, with wrap-around."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..ir import Bounds
from .arithmetic import IntType, compute, truncated


def union(*cases: Bounds) -> Bounds:
    return min(low for low, _ in cases), max(high for _, high in cases)


def intersection(a: Bounds, b: Bounds) -> Bounds:
    """The bounds of what lies in both. If nothing does, the low end is above the high one."""
    return max(a[0], b[0]), min(a[1], b[1])


def scaled(a: Bounds, factor: int) -> Bounds:
    return (a[0] * factor, a[1] * factor) if factor >= 0 else (a[1] * factor, a[0] * factor)


def unscaled(a: Bounds, factor: int) -> Bounds:
    """The integers whose product with `factor`, which is not 0, lies in `a`."""
    low, high = a if factor > 0 else (a[1], a[0])
    return -(-low // factor), high // factor


def wrapped(exact: Bounds, type_: IntType) -> Bounds:
    """What becomes of the numbers in `exact` when they are stored in `type_`."""
    if type_.holds(exact):
        return exact
    low, high = type_.wrap(exact[0]), type_.wrap(exact[1])
    return (low, high) if high - low == exact[1] - exact[0] else type_.bounds


def _corners(function: Callable[[int, int], int], a: Bounds, b: Bounds) -> Bounds:
    """For a function that is monotonic in each operand while the other is held."""
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _product(a: Bounds, b: Bounds) -> Bounds:
    return _corners(lambda x, y: x * y, a, b)


def _quotient(a: Bounds, b: Bounds) -> Bounds:
    divisors = [(b[0], min(b[1], -1)), intersection(b, (0, 0)), (max(b[0], 1), b[1])]
    return union(*(_corners(truncated, a, part) for part in divisors if part[0] <= part[1]))


def _remainder(a: Bounds, b: Bounds) -> Bounds:
    if b[0] <= 0 <= b[1]:  # x % 0 is x.
        return min(a[0], 0), max(a[1], 0)
    most = max(map(abs, b)) - 1
    return max(min(a[0], 0), -most), min(max(a[1], 0), most)


def _absolute(a: Bounds) -> Bounds:
    return max(a[0], -a[1], 0), max(-a[0], a[1])


def _all_ones(*operands: Bounds) -> Bounds:
    """The numbers that have no more significant bits than the operands."""
    top = 1 << max(max(high, ~low).bit_length() for low, high in operands)
    return -top if any(low < 0 for low, _ in operands) else 0, top - 1


def _and(a: Bounds, b: Bounds) -> Bounds:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else _all_ones(a, b)


def _or(a: Bounds, b: Bounds) -> Bounds:
    low, high = _all_ones(a, b)
    return max(a[0], b[0]) if low == 0 else low, high


def _less(a: Bounds, b: Bounds) -> Bounds:
    return int(a[1] < b[0]), int(a[0] < b[1])


def _equal(a: Bounds, b: Bounds) -> Bounds:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _false(a: Bounds) -> Bounds:
    return 1 - a[1], 1 - a[0]


def _maximum(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), max(a[1], b[1])


def _minimum(a: Bounds, b: Bounds) -> Bounds:
    return min(a[0], b[0]), min(a[1], b[1])


def _selected(which: Bounds, *cases: Bounds) -> Bounds:
    first, last = (min(max(end, 0), len(cases) - 1) for end in which)
    return union(*cases[first : last + 1])


# Each bounds the exact result, before it wraps around.
_EXACT: dict[str, Callable[..., Bounds]] = {
    "add": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "sub": lambda a, b: (a[0] - b[1], a[1] - b[0]),
    "neg": lambda a: scaled(a, -1),
    "not": lambda a: (~a[1], ~a[0]),
    "abs": _absolute,
    "sign": lambda a: (max(min(a[0], 1), -1), max(min(a[1], 1), -1)),
    "mul": _product,
    "div": _quotient,
    "rem": _remainder,
    "and": _and,
    "or": _or,
    "xor": _all_ones,
    "max": _maximum,
    "min": _minimum,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "select_n": _selected,
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "ge": lambda a, b: _false(_less(a, b)),
    "le": lambda a, b: _false(_less(b, a)),
    "eq": _equal,
    "ne": lambda a, b: _false(_equal(a, b)),
}


def _shifted(name: str, x: Bounds, amount: Bounds, type_: IntType) -> Bounds:
    low, high = wrapped(amount, IntType(type_.bits, False))
    amount = min(low, type_.bits), min(high, type_.bits)
    if name == "shift_left":
        return _corners(lambda a, b: a << b, x, amount)
    bits = wrapped(x, IntType(type_.bits, signed=name == "shift_right_arithmetic"))
    return _corners(lambda a, b: a >> b, bits, amount)


def transfer(name: str, operands: Sequence[Bounds], result: IntType) -> Bounds:
    """Bounds on `arithmetic.compute(name, ..., result)`."""
    if all(low == high for low, high in operands):
        number = compute(name, [low for low, _ in operands], result)
        return number, number
    if name in _EXACT:
        return wrapped(_EXACT[name](*operands), result)
    return wrapped(_shifted(name, operands[0], operands[1], result), result)
