"""Finds smaller blocks for a kernel whose values are too large for a GPU.

The kernel cannot be traced again with other blocks. So this takes each size of a value that equals
the size of a block to shrink with that block.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ..core.language.helpers import next_power_of_2
from ..lowering.ir import AllocOp, DotOp, Kernel, Op, Value
from .builder import padded
from .capabilities import REGISTERS
from .hardware import Gpu

_LEAST_SIZE = 8
_MOST_NAMED = 4


def smaller_blocks(kernel: Kernel, target: Gpu) -> str | None:
    """A remedy that names blocks whose values fit, if some are found."""
    ops = list(kernel.body.walk())
    for refs, smaller in _shrinkings(kernel):
        if all(_fits(op, smaller, target) for op in ops):
            return _remedy(refs, smaller, "These fit")
    return None


def blocks_for_shared_memory(kernel: Kernel, needed: int, available: int) -> str | None:
    """A remedy for a kernel that needs too many bytes of it, most of which hold dots' operands."""
    ops = list(kernel.body.walk())
    room = sum(_operand_bytes(op, {}) for op in ops) * available / needed
    for refs, smaller in _shrinkings(kernel):
        if sum(_operand_bytes(op, smaller) for op in ops) < room:
            return _remedy(refs, smaller, "By the compiler's figure, these should fit")
    return None


def _shrinkings(kernel: Kernel) -> Iterator[tuple[list[Value], dict[int, int]]]:
    """Refs to shrink, and the new size for each old one. Milder choices come first."""
    ops = list(kernel.body.walk())
    sizes = {size for op in ops for value in _arrays(op) for size in value.shape}
    for refs, fixed in _choices(kernel):
        free = (sizes & {size for ref in refs for size in ref.shape}) - fixed
        most = next_power_of_2(max(free, default=1)) // 2
        while most >= _LEAST_SIZE:
            yield refs, {size: most for size in free if size > most}
            most //= 2


def _choices(kernel: Kernel) -> Iterator[tuple[list[Value], set[int]]]:
    """Refs to shrink, and sizes to leave alone."""
    blocks = [x for x in kernel.with_role("input", "output") if x.is_windowed]
    refs = [x.ref for x in blocks]
    dims = [(x.block_shape, x.array.shape, dim) for x in blocks for dim in x.visible_dims]
    whole = [(block, dim) for block, array, dim in dims if block[dim] >= array[dim]]
    # A dimension that a block covers whole may have to stay so, and most often the last one.
    yield refs, {block[dim] for block, dim in whole}
    yield refs, {block[dim] for block, dim in whole if dim == len(block) - 1}
    yield refs, set()
    # A kernel that moves its own data, as with `emit_pipeline`, has its blocks in scratch.
    scratch = [x.ref for x in kernel.with_role("scratch")]
    yield (
        refs + scratch + [op.result for op in kernel.body.walk() if isinstance(op, AllocOp)],
        set(),
    )


def _arrays(op: Op) -> Iterator[Value]:
    return (value for value in op.results if not value.is_ref)


def _shrunk(shape: Sequence[int], smaller: dict[int, int]) -> tuple[int, ...]:
    return tuple(smaller.get(size, size) for size in shape)


def _elements(value: Value, smaller: dict[int, int]) -> int:
    return math.prod(padded(_shrunk(value.shape, smaller)))


def _operand_bytes(op: Op, smaller: dict[int, int]) -> int:
    """The bytes of a dot's operands. Any other op has none."""
    operands = op.operands if isinstance(op, DotOp) else ()
    return sum(_elements(x, smaller) * x.dtype.itemsize for x in operands)


def _fits(op: Op, smaller: dict[int, int], target: Gpu) -> bool:
    """Whether an op's values take half the registers at most, and its operands need no split."""
    if _operand_bytes(op, smaller) > target.shared_memory:
        return False
    return all(2 * _elements(value, smaller) <= REGISTERS for value in _arrays(op))


def _remedy(refs: Sequence[Value], smaller: dict[int, int], claim: str) -> str:
    changes = [
        f"{new} for {ref.name}, in place of {ref.shape}"
        for ref in refs
        if (new := _shrunk(ref.shape, smaller)) != ref.shape
    ]
    if len(changes) > _MOST_NAMED + 1:
        changes[_MOST_NAMED:] = [f"and likewise for {len(changes) - _MOST_NAMED} more"]
    return (
        f"Use smaller blocks, with the grid and the scratch to match. {claim}: "
        f"{'; '.join(changes)}."
    )
