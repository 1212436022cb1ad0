"""What an index is known to be a multiple of. The TPU addresses its memory in whole tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..core.helpers import next_power_of_2
from ..lowering.ir import Value
from .capabilities import bits
from .chips import LANES, SUBLANES

# No tile is larger, and a power of two survives the wrap-around of int32 arithmetic.
_LARGEST = 4096
_DEEPEST = 12


def dma_tile(shape: Sequence[Any], dtype: Any) -> tuple[int, ...]:
    """For each axis of an array in HBM, the multiple in which a DMA can always take it."""
    packing = 32 // min(bits(dtype), 32)
    if len(shape) < 2:
        return (LANES * packing,) * len(shape)
    rows = min(shape[-2], SUBLANES)
    return (*[1] * (len(shape) - 2), max(next_power_of_2(rows), packing), LANES)


def known_multiple(index: int | Value, depth: int = _DEEPEST) -> int:
    """The greatest power of two, up to the largest tile, that certainly divides `index`."""
    number = index if isinstance(index, int) else index.constant
    if number is not None:
        return math.gcd(int(number), _LARGEST)
    assert isinstance(index, Value)
    op = index.producer
    if op is None or depth == 0 or index.dtype.kind not in "iu":
        return 1
    if op.name == "cond":
        position = op.results.index(index)
        return min(known_multiple(branch.results[position], depth - 1) for branch in op.regions)
    if op.name not in _COMBINATIONS and op.name not in ("multiple_of", "shift_left", "div"):
        return 1
    operands = op.operands[1:] if op.name == "select_n" else op.operands
    if any(operand.dtype.kind not in "iu" for operand in operands):
        return 1
    multiples = [known_multiple(operand, depth - 1) for operand in operands]
    if op.name == "multiple_of":
        return max(multiples[0], *(math.gcd(value, _LARGEST) for value in op.params["values"]))
    if op.name in _COMBINATIONS:
        return min(_COMBINATIONS[op.name](multiples), _LARGEST)
    if (right := operands[1].constant) is None or right <= 0:
        return multiples[0] if op.name == "shift_left" else 1
    if op.name == "shift_left":
        return min(multiples[0] << min(int(right), 31), _LARGEST)
    return 1 if multiples[0] % right else multiples[0] // int(right)


_COMBINATIONS: dict[str, Callable[[list[int]], int]] = {
    **dict.fromkeys("add sub neg rem max min or xor clamp select_n".split(), min),
    "convert_element_type": min,
    "and": max,
    "mul": math.prod,
}
