"""Finds smaller blocks for a kernel whose values are too large for a GPU.

The kernel cannot be traced again with other blocks. So this takes each size of a value that equals
the size of a block to shrink with that block.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from ..lowering.ir import Buffer, Kernel, Op, Value
from .builder import padded, padded_size
from .capabilities import REGISTERS
from .hardware import Gpu

_LEAST_SIZE = 8
# Which dimensions of a block may shrink: at best, only those that the grid goes over already.
_CHOICES: tuple[Callable[[Buffer, int], bool], ...] = (
    lambda buffer, dim: buffer.block_shape[dim] < buffer.array.shape[dim],
    lambda buffer, dim: dim != len(buffer.block) - 1 or _CHOICES[0](buffer, dim),
    lambda buffer, dim: True,
)


def smaller_blocks(kernel: Kernel, target: Gpu) -> str | None:
    """A remedy that names them, if some are found."""
    ops = list(kernel.body.walk())
    blocks = [x for x in kernel.with_role("input", "output") if x.is_windowed]
    sizes = {size for op in ops for value in _arrays(op) for size in value.shape}
    dims = [(x, dim) for x in blocks for dim in x.visible_dims]
    for may_shrink in _CHOICES:
        free = sizes & {x.block_shape[dim] for x, dim in dims}
        free -= {x.block_shape[dim] for x, dim in dims if not may_shrink(x, dim)}
        most = padded_size(max(free, default=1)) // 2
        while most >= _LEAST_SIZE:
            smaller = {size: most for size in free if size > most}
            if all(_fits(op, smaller, target) for op in ops):
                return _remedy(blocks, smaller)
            most //= 2
    return None


def _arrays(op: Op) -> Iterator[Value]:
    return (value for value in op.results if not value.is_ref)


def _shrunk(shape: Sequence[int], smaller: dict[int, int]) -> tuple[int, ...]:
    return tuple(smaller.get(size, size) for size in shape)


def _fits(op: Op, smaller: dict[int, int], target: Gpu) -> bool:
    """With room to spare: half of the registers for a value, and a dot's operands not split."""

    def elements(value: Value) -> int:
        return math.prod(padded(_shrunk(value.shape, smaller)))

    operands = op.operands if op.name == "dot_general" else ()
    if sum(elements(x) * x.dtype.itemsize for x in operands) > target.shared_memory:
        return False
    return all(2 * elements(value) <= REGISTERS for value in _arrays(op))


def _remedy(blocks: Sequence[Buffer], smaller: dict[int, int]) -> str:
    changes = [
        f"{new} for {x.ref.name}, in place of {x.ref.shape}"
        for x in blocks
        if (new := _shrunk(x.ref.shape, smaller)) != x.ref.shape
    ]
    return (
        f"Use smaller blocks, with the grid and the scratch to match. These fit: "
        f"{'; '.join(changes)}."
    )
