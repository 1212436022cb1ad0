"""A whole kernel: its grid, its buffers and its body."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.language.grid import GridAxis
from ...core.language.memory import UNWINDOWED_SPACES
from ...core.language.specs import BlockDim, Buffered, CostEstimate, Squeezed, parallel_axes
from ...core.location import Location
from .nodes import ArrayType, Op, Region, Value
from .ops import DeviceIdOp, SyncOp


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A ref that the kernel is given, and where its contents come from.

    Attributes:
        origin: the caller's name for it, such as "args[0]".
        array: the type of the whole operand. For scratch, that of the ref.
        block: one entry for each dimension of `array`. Squeezed ones are not in the ref's shape.
        index_map: has no arguments and returns one integer for each dimension of `array`. It uses
            `program_id` ops, and may load from the prefetch buffers.
        symbolic_shape: the array's, if `jax.export` left sizes open. For those, `array` has the
            most that whole blocks and an int32 allow, so what is proved holds for any size.
        alias: the position in `Kernel.buffers` of an earlier buffer with the same array.
        batch_dims: the dimensions of `array` that `vmap` added, unless it is prefetched.
        split_dims: (dimension, size) for each dimension of the operand that `array` has as two,
            which count its blocks and their elements. The last block is filled up.
        result_space: the memory in which `out_shape`, or a constraint, asked to have the array.
        discarded: whether it is an output in which undefined values may be left. Nothing looks at
            it, or only a backward pass does.
        is_covered: whether every element is proved to be written, though a pass has hidden that.
        parts, addend: the call's result is this output summed over its first `parts` dimensions,
            plus the operand at the position `addend`.
    """

    role: Literal["prefetch", "input", "output", "scratch"]
    ref: Value
    origin: str
    array: ArrayType
    block: tuple[BlockDim, ...]
    index_map: Region
    alias: int | None = None
    pipeline_mode: Buffered | None = None
    location: Location | None = None
    batch_dims: tuple[int, ...] = ()
    result_space: str | None = None
    discarded: bool = False
    is_covered: bool = False
    parts: int = 0
    addend: int | None = None
    symbolic_shape: tuple[Any, ...] | None = None
    split_dims: tuple[tuple[int, int], ...] = ()

    @property
    def label(self) -> str:
        return f"{self.ref.name} ({self.origin})"

    @property
    def true_shape(self) -> tuple[Any, ...]:
        return self.symbolic_shape or self.array.shape

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The block's size in each dimension of `array`."""
        return tuple(dim.block_size for dim in self.block)

    @property
    def visible_dims(self) -> list[int]:
        """The dimension of `array` behind each dimension of the ref."""
        return [i for i, dim in enumerate(self.block) if not isinstance(dim, Squeezed)]

    @property
    def is_windowed(self) -> bool:
        """Whether a chip moves its blocks. Otherwise the kernel is given the array itself."""
        return self.ref.space not in UNWINDOWED_SPACES

    @property
    def is_whole(self) -> bool:
        """Whether every program sees the entire array."""
        unpadded = all(getattr(dim, "padding", (0, 0)) == (0, 0) for dim in self.block)
        at_zero = all(index.constant == 0 for index in self.index_map.results)
        return unpadded and at_zero and self.block_shape == self.array.shape


class Ordering(NamedTuple):
    """Why an axis runs in order. It `is_avoidable` if the user may just have left out a promise."""

    reason: str
    is_avoidable: bool


class Tiling(NamedTuple):
    """One thing that was done to a step that was too large for its chip, in words for the user."""

    text: str
    location: Location | None


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A whole call. Its arrays are the dynamic grid bounds, then one for each of `operands`.

    Attributes:
        buffers: prefetch, inputs, outputs and scratch, in that order.
        extras: for each of the last inputs, which lowering added: its contents, the position of
            the operand of which it is a copy, or its type if it holds zeros.
        ordered_axes: on a GPU, those that each program goes through in order.
        tiling: how its step was cut to fit the chip, if it was.
        mesh: names and sizes of the axes of the enclosing `shard_map`.
    """

    name: str
    grid: tuple[GridAxis, ...]
    buffers: tuple[Buffer, ...]
    body: Region
    extras: tuple[np.ndarray | int | ArrayType, ...] = ()
    ordered_axes: Mapping[int, Ordering] = dataclasses.field(default_factory=dict)
    tiling: tuple[Tiling, ...] = ()
    mesh: tuple[tuple[Hashable, int], ...] = ()
    compiler_params: Any = None
    cost_estimate: CostEstimate | None = None
    metadata: Mapping[str, str] | None = None
    has_side_effects: bool = False
    location: Location | None = None

    def with_role(self, *roles: str) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.role in roles)

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return self.with_role("prefetch", "input")

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.with_role("output")

    @property
    def checked_outputs(self) -> tuple[int, ...]:
        """The numbers of the outputs that must hold nothing undefined."""
        return tuple(number for number, x in enumerate(self.outputs) if not x.discarded)

    @property
    def num_dynamic_bounds(self) -> int:
        return sum(axis.size is None for axis in self.grid)

    @property
    def aliases(self) -> list[tuple[Buffer, Buffer]]:
        """Each aliased input, with its output."""
        return [(self.buffers[x.alias], x) for x in self.outputs if x.alias is not None]

    @property
    def sizes(self) -> list[int | None]:
        return [axis.size for axis in self.grid]

    @property
    def total_bytes(self) -> int:
        """The size of the call's operands and results together."""
        arrays = (buffer.array for buffer in (*self.operands, *self.outputs))
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    @property
    def parallel_axes(self) -> list[int]:
        """The grid axes that are declared parallel, whatever the truth."""
        return parallel_axes(self.grid, self.compiler_params)

    @property
    def communicates(self) -> bool:
        """Whether it signals or copies to another device. The cores of one device do not count."""
        return any(isinstance(op, SyncOp) and op.device is not None for op in self.body.walk())

    @property
    def uses_the_mesh(self) -> bool:
        return self.communicates or any(isinstance(op, DeviceIdOp) for op in self.walk())

    def walk(self) -> Iterator[Op]:
        """Every op of the index maps and the body."""
        for buffer in self.buffers:
            yield from buffer.index_map.walk()
        yield from self.body.walk()

    def with_copy_of(self, operand: Buffer, copy: Buffer) -> Kernel:
        """Adds the input `copy`, whose array holds what that of `operand` does at the start."""
        return self.replace(
            buffers=(*self.operands, copy, *self.with_role("output", "scratch")),
            extras=(*self.extras, self.operands.index(operand)),
        )

    def replace(self, **changes: Any) -> Kernel:
        return dataclasses.replace(self, **changes)
