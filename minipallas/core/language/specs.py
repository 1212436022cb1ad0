"""What a user says about a call: blocks, grids, buffering and cost."""

from __future__ import annotations

import dataclasses
import enum
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

from ..errors import ArgumentError
from .deprecation import warn_removed
from .grid import GridAxis


@dataclasses.dataclass(frozen=True)
class Blocked:
    """A block dimension whose index map counts blocks. A plain int means this.

    Attributes:
        block_size: the elements in a block.
    """

    block_size: int


@dataclasses.dataclass(frozen=True)
class Element:
    """A block dimension whose index map counts elements of the array, padded by (low, high).

    Attributes:
        block_size: the elements in a block.
        padding: how many undefined elements lie before and after the array.
    """

    block_size: int
    padding: tuple[int, int] = (0, 0)


@dataclasses.dataclass(frozen=True)
class Squeezed:
    """A block dimension of size 1 that the kernel does not see. None means this."""

    block_size: ClassVar[int] = 1


@dataclasses.dataclass(frozen=True)
class BoundedSlice:
    """A dimension for which the index map returns a `pl.ds` of at most this size.

    Only `emit_pipeline` takes it.

    Attributes:
        block_size: the most elements in a slice.
    """

    block_size: int


@dataclasses.dataclass(frozen=True)
class Indirect:
    """A block's first dimension, for which the index map returns a vector of positions.

    An input's block is gathered from those, and an output's is scattered to them. Only
    `emit_pipeline` takes it.

    Attributes:
        block_size: the length of the vector.
    """

    block_size: int


squeezed = Squeezed()
BlockDim = Blocked | Element | Squeezed | BoundedSlice | Indirect


class RevisitMode(enum.Enum):
    """Whether a pipeline may return to an output block after leaving it."""

    IMMEDIATE = "immediate"
    ANY = "any"


@dataclasses.dataclass(frozen=True)
class Buffered:
    """How many buffers a TPU pipeline gives an operand.

    Attributes:
        buffer_count: 1 or 2. `emit_pipeline` takes more, or a pair for in and out.
        use_lookahead: in `emit_pipeline`, fetch the next blocks that differ, and not just the next
            steps'.
        revisit: `RevisitMode.ANY` lets the grid come back to an output's block.
        prefetched_count: in `emit_pipeline`, how many of the first blocks are in place already.
    """

    buffer_count: int | tuple[int, int]
    use_lookahead: bool = False
    revisit: RevisitMode | None = None
    prefetched_count: int = 0


@dataclasses.dataclass(init=False)
class BlockSpec:
    """Says which block of an array each step of the grid sees.

    The index map counts in blocks. So with a `block_shape` of (8, 128), the index (2, 0) means rows
    16 to 23. A size of None is a size of 1 that is left out of the kernel's ref.

    Attributes:
        block_shape: an int, None or `BlockDim` for each dimension; by default the whole array.
        index_map: takes the grid indices, then any scalar-prefetch refs, and returns the block's
            index in each dimension; by default all zeros.
        memory_space: where the kernel has the block, such as `pltpu.SMEM`. In `pl.ANY` it stays in
            HBM.
        pipeline_mode: a `Buffered`.
    """

    block_shape: Sequence[BlockDim | int | None] | None
    index_map: Callable[..., Any] | None
    memory_space: Any
    pipeline_mode: Buffered | None

    def __init__(
        self,
        block_shape: Any = None,
        index_map: Any = None,
        pipeline_mode: Buffered | None = None,
        *,
        memory_space: Any = None,
    ) -> None:
        if callable(block_shape) and not callable(index_map):
            warn_removed("BlockSpec(index_map, block_shape)", "BlockSpec(block_shape, index_map)")
            block_shape, index_map = index_map, block_shape
        if index_map is not None and not callable(index_map):
            problem = f"must be a function, not {index_map!r}"
            raise ArgumentError(function="BlockSpec", argument="index_map", problem=problem)
        if not isinstance(block_shape, Sequence | None):
            problem = f"must be a tuple, not {block_shape!r}"
            raise ArgumentError(function="BlockSpec", argument="block_shape", problem=problem)
        self.block_shape = block_shape
        self.index_map = index_map
        self.memory_space = memory_space
        self.pipeline_mode = pipeline_mode

    def replace(self, **changes: Any) -> BlockSpec:
        return dataclasses.replace(self, **changes)


def block_dim(dim: Any) -> BlockDim:
    """The meaning of one entry of a block shape."""
    if dim is None:
        return squeezed
    try:
        dim = dim if isinstance(dim, BlockDim) else Blocked(operator.index(dim))
        valid = operator.index(dim.block_size) >= 0
    except TypeError:
        valid = False
    if not valid:
        raise ArgumentError(
            function="BlockSpec",
            argument="block_shape",
            problem=f"holds {dim!r}, which is no block size",
            remedy="Use a positive Python int, None or pl.Element(size).",
        )
    return dim


class _NoBlockSpec:
    def __repr__(self) -> str:
        return "no_block_spec"


no_block_spec: Any = _NoBlockSpec()


class GridSpec:
    """The `grid`, `in_specs`, `out_specs` and `scratch_shapes` of a call, as one object."""

    num_scalar_prefetch = 0

    def __init__(
        self,
        grid: Any = (),
        in_specs: Any = no_block_spec,
        out_specs: Any = no_block_spec,
        scratch_shapes: Any = (),
    ) -> None:
        axes = tuple(grid) if isinstance(grid, Sequence) else () if grid is None else (grid,)
        named = bool(axes) and all(isinstance(axis, tuple) and len(axis) == 2 for axis in axes)
        self.grid_names = tuple(name for name, _ in axes) if named else None
        self.grid = tuple(size for _, size in axes) if named else axes
        if not isinstance(in_specs, Sequence | _NoBlockSpec):
            raise ArgumentError(
                function="pallas_call",
                argument="in_specs",
                problem=f"is a {type(in_specs).__name__}, not a sequence",
                remedy="Give one entry for each argument: in_specs=[spec].",
            )
        self.in_specs = tuple(in_specs) if isinstance(in_specs, list) else in_specs
        self.out_specs = tuple(out_specs) if isinstance(out_specs, list) else out_specs
        self.scratch_shapes = scratch_shapes

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class PrefetchScalarGridSpec(GridSpec):
    """A `GridSpec` whose first arguments go to SMEM whole, where index maps can read them.

    Attributes:
        num_scalar_prefetch: how many. The kernel and each index map get a ref to each.
        grid, in_specs, out_specs, scratch_shapes: as for `pallas_call`. Those arguments have no
            spec.
    """

    def __init__(
        self,
        num_scalar_prefetch: int,
        grid: Any = (),
        in_specs: Any = no_block_spec,
        out_specs: Any = no_block_spec,
        scratch_shapes: Any = (),
    ) -> None:
        super().__init__(grid, in_specs, out_specs, scratch_shapes)
        self.num_scalar_prefetch = num_scalar_prefetch


@dataclasses.dataclass(frozen=True)
class CostEstimate:
    """What a call costs, for XLA's scheduler.

    Attributes:
        flops, transcendentals: the arithmetic, and the exponentials and their like.
        bytes_accessed, remote_bytes_transferred: to and from HBM, and to other devices.
    """

    flops: int
    transcendentals: int
    bytes_accessed: int
    remote_bytes_transferred: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            try:
                object.__setattr__(self, name, operator.index(value))
            except TypeError:
                problem = f"must be an int, not {value!r}"
                raise ArgumentError(
                    function="CostEstimate", argument=name, problem=problem
                ) from None

    def scaled(self, factor: int) -> CostEstimate:
        return CostEstimate(*(value * factor for value in dataclasses.astuple(self)))

    def shared(self, devices: int) -> CostEstimate:
        return CostEstimate(*(value // devices for value in dataclasses.astuple(self)))


@runtime_checkable
class CompilerParams(Protocol):
    """What `pltpu.CompilerParams` and `plt.CompilerParams` have in common."""

    backend: ClassVar[str]  # "mosaic" or "triton"

    def _parallel_axes(self, count: int) -> Sequence[int]:
        """Which of the `count` axes of the user's grid these parameters declare parallel."""

    def _derived(self, parallel: Sequence[bool]) -> CompilerParams:
        """The parameters for a derived call, whose grid has these parallel axes."""


def parallel_axes(grid: Sequence[GridAxis], params: CompilerParams | None) -> list[int]:
    """The axes that are declared parallel: those of `vmap`, and those that `params` name."""
    if any(axis.independent is not None for axis in grid):
        return [number for number, axis in enumerate(grid) if axis.batched or axis.independent]
    batched = sum(axis.batched for axis in grid)
    declared = () if params is None else params._parallel_axes(len(grid) - batched)
    return [*range(batched), *(batched + axis for axis in declared)]
