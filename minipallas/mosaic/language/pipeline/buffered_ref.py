"""One operand of a pipeline: its ring of buffers, and the copies that fill and drain them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core import compat
from ....core.errors import ArgumentError
from ....core.language.memory import MemorySpace, SemaphoreType, TpuMemorySpace, space_name
from ....core.language.refs import as_view
from ....core.language.specs import BlockSpec
from ....core.language.sync import AsyncCopy, make_async_copy
from . import neighbours, windows
from .walk import Point

_BUFFER_SPACES = {
    "default": TpuMemorySpace.VMEM,
    "vmem": TpuMemorySpace.VMEM,
    "smem": TpuMemorySpace.SMEM,
    "any": TpuMemorySpace.HBM,
    "hbm": TpuMemorySpace.HBM,
}
_STATIC = {"static": True}
COUNTERS = ("copy_in_slot", "wait_in_slot", "copy_out_slot", "wait_out_slot")


class BufferType(enum.Enum):
    """Which ways a pipeline copies an operand's blocks."""

    INPUT = "input"
    OUTPUT = "output"
    INPUT_OUTPUT = "input_output"

    @property
    def is_input(self) -> bool:
        return self is not BufferType.OUTPUT

    @property
    def is_output(self) -> bool:
        return self is not BufferType.INPUT


def _refuse(argument: str, problem: str, remedy: str = "") -> NoReturn:
    raise ArgumentError(function="BufferedRef", argument=argument, problem=problem, remedy=remedy)


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata=_STATIC)


def _depths(count: Any, kind: BufferType) -> tuple[int, int]:
    """How many buffers the copies in, and the copies out, may have in use."""
    is_pair = kind is BufferType.INPUT_OUTPUT and isinstance(count, tuple) and len(count) == 2
    if not all(isinstance(each, int) and each >= 1 for each in (count if is_pair else [count])):
        problem = f"must be an int of at least 1, or two for an input_output, not {count!r}"
        _refuse("buffer_count", problem)
    if is_pair:
        return count
    return (0, count) if kind is BufferType.OUTPUT else (count, int(kind.is_output))


def is_used_in_place(spec: BlockSpec, source_space: Any) -> bool:
    """Whether the array already lies where `spec` wants its blocks."""
    wanted, source = space_name(spec.memory_space), space_name(source_space)
    if wanted not in _BUFFER_SPACES:
        _refuse("spec", f"asks for {wanted.upper()}", "Use VMEM, SMEM or HBM.")
    if _BUFFER_SPACES[wanted] is not TpuMemorySpace.HBM:
        return source == _BUFFER_SPACES[wanted].value
    if source not in ("any", "hbm"):
        _refuse("spec", f"asks for blocks in HBM, of a ref in {source.upper()}", "Use VMEM.")
    return True


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BufferedRef:
    """The buffers and semaphores for one operand of `emit_pipeline`.

    `create` describes them, and `run_scoped` or `scratch_shapes` turns the description into refs.
    A subclass may override `copy_in`, `wait_in`, `copy_out` and `wait_out` to move blocks in its
    own way. Each gets the operand, which may then be any pytree, and the block's grid point.

    Attributes:
        in_buffer_count, out_buffer_count: 0 where nothing is copied.
        is_trivial_windowing: whether the one block is the whole array, in one buffer.
        prefetched_count: how many of the first blocks the caller has put in `window_ref`.
        window_ref: the buffers, along a leading axis; those of a vector lie end to end.
        sem_recvs, sem_sends: a DMA semaphore for each buffer.
        copy_in_slot, wait_in_slot, copy_out_slot, wait_out_slot: how many blocks have passed each
            of the four stages.
        spec, buffer_type, use_lookahead: as they were given to `create`.
    """

    spec: BlockSpec = dataclasses.field(metadata=_STATIC)
    buffer_type: BufferType = dataclasses.field(metadata=_STATIC)
    in_buffer_count: int = _static(0)
    out_buffer_count: int = _static(0)
    use_lookahead: bool = _static(False)
    is_trivial_windowing: bool = _static(False)
    prefetched_count: int = _static(0)
    window_ref: Any = None
    sem_recvs: Any = None
    sem_sends: Any = None
    copy_in_slot: Any = None
    wait_in_slot: Any = None
    copy_out_slot: Any = None
    wait_out_slot: Any = None

    def __post_init__(self) -> None:
        if self.use_lookahead and self.in_buffer_count < 2:
            _refuse("use_lookahead", "is for an input with a buffer_count of at least 2")
        if self.prefetched_count > self.in_buffer_count:
            count = self.in_buffer_count
            _refuse("prefetched_count", f"must be at most the input's buffer_count, {count}")

    @classmethod
    def create(
        cls,
        spec: BlockSpec,
        dtype_or_type: Any,
        buffer_type: BufferType,
        buffer_count: int | tuple[int, int],
        grid_rank: int | None = None,
        use_lookahead: bool = False,
        source_memory_space: Any = MemorySpace.ANY,
        tiling: Any = None,
        is_trivial_windowing: bool = False,
        prefetched_count: int = 0,
    ) -> Self:
        """Describes the buffers for the blocks that `spec` cuts from an array.

        `dtype_or_type` is its dtype, or anything with its shape and dtype. An input_output takes
        a pair of counts, and shares one buffer between the two directions. With a
        `prefetched_count`, the caller supplies the buffers through `with_window_ref`. `grid_rank`
        and `tiling` are not needed.
        """
        inward, outward = _depths(buffer_count, buffer_type)
        has_shape = not isinstance(dtype_or_type, type | str | np.dtype)
        is_whole = has_shape and (is_trivial_windowing or spec.block_shape is None)
        if is_used_in_place(spec, source_memory_space):
            return cls(spec, buffer_type, is_trivial_windowing=is_whole or spec.block_shape is None)
        if is_whole:
            inward, outward, shape = min(inward, 1), min(outward, 1), dtype_or_type.shape
        slots = _slot_count(inward, outward)
        if not is_whole:
            block = windows.window_shape(spec)
            shape = (slots * block[0],) if len(block) == 1 else (slots, *block)
        space = _BUFFER_SPACES[space_name(spec.memory_space)]
        window = space(shape, dtype_or_type.dtype if has_shape else dtype_or_type)
        return cls(
            spec,
            buffer_type,
            inward,
            outward,
            use_lookahead=use_lookahead and inward > 0 and not is_whole,  # Outputs ignore it.
            is_trivial_windowing=is_whole,
            prefetched_count=min(prefetched_count, 1) if is_whole else prefetched_count,
            window_ref=None if prefetched_count else window,
            sem_recvs=SemaphoreType.DMA((slots,)) if inward else None,
            sem_sends=SemaphoreType.DMA((slots,)) if outward else None,
        )

    @classmethod
    def input(
        cls, spec: BlockSpec, dtype_or_type: Any, buffer_count: int = 2, **options: Any
    ) -> Self:
        return cls.create(spec, dtype_or_type, BufferType.INPUT, buffer_count, **options)

    @classmethod
    def output(
        cls, spec: BlockSpec, dtype_or_type: Any, buffer_count: int = 2, **options: Any
    ) -> Self:
        return cls.create(spec, dtype_or_type, BufferType.OUTPUT, buffer_count, **options)

    @classmethod
    def input_output(
        cls, spec: BlockSpec, dtype_or_type: Any, buffer_count: Any = (2, 1), **options: Any
    ) -> Self:
        return cls.create(spec, dtype_or_type, BufferType.INPUT_OUTPUT, buffer_count, **options)

    def with_spec(self, spec: BlockSpec) -> Self:
        return dataclasses.replace(self, spec=spec)

    def with_window_ref(self, window_ref: Any) -> Self:
        return dataclasses.replace(self, window_ref=window_ref)

    @property
    def is_input(self) -> bool:
        return self.buffer_type.is_input

    @property
    def is_output(self) -> bool:
        return self.buffer_type.is_output

    @property
    def is_input_output(self) -> bool:
        return self.is_input and self.is_output

    @property
    def is_buffered(self) -> bool:
        """False if the body works on the array where it lies."""
        return bool(self.in_buffer_count or self.out_buffer_count)

    @property
    def buffer_count(self) -> int:
        return _slot_count(self.in_buffer_count, self.out_buffer_count)

    @property
    def has_indirect(self) -> bool:
        """Whether a new block comes at every step, whatever its index. A subclass may say so."""
        return windows.is_indirect(self.spec)

    @property
    def block_shape(self) -> Any:
        return self.spec.block_shape

    @property
    def compute_index(self) -> Callable[..., Any]:
        """The index map."""
        return lambda *point: tuple(windows.block_index(self.spec, point))

    # The counters

    def initialize_slots(self) -> Self:
        return self.with_slot_index(**dict.fromkeys(COUNTERS, jnp.uint32(0)))

    def with_slot_index(self, **counters: Any) -> Self:
        """A copy with some of the four counters set."""
        return dataclasses.replace(self, **counters)

    def _slot(self, counter: Any) -> Any:
        return lax.rem(counter, np.uint32(self.buffer_count))

    @property
    def current_copy_in_slot(self) -> Any:
        return self._slot(self.copy_in_slot)

    @property
    def current_wait_in_slot(self) -> Any:
        return self._slot(self.wait_in_slot)

    @property
    def current_copy_out_slot(self) -> Any:
        return self._slot(self.copy_out_slot)

    @property
    def current_wait_out_slot(self) -> Any:
        return self._slot(self.wait_out_slot)

    # The copies

    @property
    def current_ref(self) -> Any:
        """The buffer that the body works on."""
        is_input = self.is_input
        return self._buffer(self.current_wait_in_slot if is_input else self.current_copy_out_slot)

    def _buffer(self, slot: Any) -> Any:
        if self.is_trivial_windowing:
            return self.window_ref
        window, shape = as_view(self.window_ref), windows.window_shape(self.spec)
        return window.at[compat.Slice(slot * shape[0], shape[0]) if len(shape) == 1 else slot]

    def get_dma_slice(self, src_ty: Any, grid_indices: Point) -> tuple[Any, ...]:
        """The index of the block at a grid point, in an array with the type `src_ty`."""
        indices = self.compute_index(*grid_indices)
        return windows.copy_index(self.spec, indices, src_ty, self.is_output)

    def _ends(self, ref: Any, point: Point, slot: Any) -> tuple[Any, Any]:
        """A block in its array, and the part of a buffer that holds it."""
        array, buffer = as_view(ref, "emit_pipeline", "an operand"), self._buffer(slot)
        if self.is_trivial_windowing:
            return array, buffer
        index = self.get_dma_slice(array, point)
        filled = (compat.Slice(0, part.size) for part in index if isinstance(part, compat.Slice))
        gathered = [slice(None)] * windows.is_indirect(self.spec)
        return array.at[index], buffer.at[(*gathered, *filled)]

    def _inward(self, ref: Any, point: Point, slot: Any) -> AsyncCopy:
        return make_async_copy(*self._ends(ref, point, slot), self.sem_recvs.at[slot])

    def _outward(self, ref: Any, point: Point, slot: Any) -> AsyncCopy:
        block, buffer = self._ends(ref, point, slot)
        return make_async_copy(buffer, block, self.sem_sends.at[slot])

    def copy_in(self, src_ref: Any, grid_indices: Point) -> None:
        """Starts to fetch a block into the buffer `current_copy_in_slot`."""
        self._inward(src_ref, grid_indices, self.current_copy_in_slot).start()

    def wait_in(self, src_ref: Any, grid_indices: Point) -> None:
        """Waits for the block in the buffer `current_wait_in_slot`."""
        self._inward(src_ref, grid_indices, self.current_wait_in_slot).wait()

    def copy_out(self, dst_ref: Any, grid_indices: Point) -> None:
        """Starts to write back the buffer `current_copy_out_slot`."""
        slot = self.current_copy_out_slot
        if not self.is_trivial_windowing:
            array = as_view(dst_ref, "emit_pipeline", "an operand")
            for tail in windows.tails(self.spec, self.compute_index(*grid_indices), array):
                index = self.get_dma_slice(array, grid_indices)
                neighbours.take_in(array, index, self._buffer(slot), tail)
        self._outward(dst_ref, grid_indices, slot).start()

    def wait_out(self, dst_ref: Any, grid_indices: Point) -> None:
        """Waits until the buffer `current_wait_out_slot` has been written back."""
        self._outward(dst_ref, grid_indices, self.current_wait_out_slot).wait()


def _slot_count(inward: int, outward: int) -> int:
    """The size of a ring of buffers. Copies in and out share the slot that the body works on."""
    return inward + outward - 1 if inward and outward else inward + outward
