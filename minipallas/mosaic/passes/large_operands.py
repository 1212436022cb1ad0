"""Keeps in HBM an operand that is too large for VMEM, if its block spans a whole dimension.

Each access copies the tiles around its elements to VMEM, is made there, and copies them back if it
wrote. The copies are waited for at once, and the grid runs on one core if any is written. So every
access sees all that earlier ones wrote, and what it copies back unchanged is still current.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ...core import compat
from ...core.language.control import run_scoped
from ...core.language.helpers import align_to
from ...core.language.memory import TpuMemorySpace
from ...core.language.specs import Blocked, Squeezed
from ...core.language.sync import sync_copy
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.integers import known_multiple
from ...lowering.importer import access_op
from ...lowering.ir import AccessOp, Buffer, Kernel, Op, RefType, SwapOp, Value
from ...lowering.ir.indexing import Access, Dim, Index, Point, Range
from ...lowering.passes.simplification import simplify
from ...lowering.passes.snapshots import stale_inputs
from ...lowering.rewriter import Rewriter
from ..bit_arithmetic import round_down
from ..chips import TpuInfo
from ..language.pipeline.tiles import dma_tile
from ..one_by_one import one_by_one
from .adaptations import noted, sharing_an_array
from .capacity import vmem_use
from .cores import cores_cooperate, on_one_core, without_batches
from .enclosing_tiles import enclosed, is_only_accessed

# An array stays in HBM only if each access to it needs at most this share of it.
_MOST_SHARE = 1 / 2


def overfills_vmem(kernel: Kernel, info: TpuInfo) -> bool:
    used, limit = vmem_use(kernel, info)
    return used > limit


def keep_in_hbm(kernel: Kernel, info: TpuInfo) -> Kernel:
    """Takes the largest first, until the rest fit. If they never do, nothing changes."""
    footprints = Footprints(kernel)
    groups = [x for x in sharing_an_array(kernel) if _can_stay(footprints, x)]
    groups.sort(key=lambda group: -group[0].ref.size * group[0].ref.dtype.itemsize)
    for count in range(1, len(groups) + 1):
        chosen = [buffer for group in groups[:count] for buffer in group]
        if not overfills_vmem(new := _with_copies(kernel, chosen), info):
            for *_, buffer in groups[:count]:
                new = noted(new, f"{buffer.ref.name} stays in HBM", buffer.location)
            written = [x for x in chosen if footprints.memory[x.ref] in footprints.written]
            if any(dim >= len(x.block) - 2 for x in written for dim in x.batch_dims):
                new = without_batches(new)  # The members of a batch share tiles.
            return on_one_core(new) if written else new
    return kernel


def _can_stay(footprints: Footprints, group: tuple[Buffer, ...]) -> bool:
    """An aliased pair in HBM is one memory, so its input must not need to keep old contents."""
    kernel = footprints.kernel
    if group[0].ref in footprints.written and cores_cooperate(kernel):
        return False
    if len(group) > 1 and group[0] in stale_inputs(footprints):
        return False
    return all(
        buffer.ref.space == "default"
        and (_has_no_block(buffer) or _is_a_strip(footprints, buffer))
        and is_only_accessed(kernel, buffer)
        and not (buffer.symbolic_shape or buffer.split_dims or buffer.result_space)
        for buffer in group
    ) and all(
        isinstance(use.op, AccessOp) and _copied(use.op.access) <= _MOST_SHARE * use.ref.size
        for use in footprints.of(group[0].ref)
    )


def _has_no_block(buffer: Buffer) -> bool:
    """Whether the block is all of the array, or all of one of a stack of arrays."""
    dims = zip(buffer.block, buffer.array.shape, buffer.index_map.results)
    own = [(x, size, index) for x, size, index in dims if not isinstance(x, Squeezed)]
    is_stack = buffer.visible_dims == list(range(len(buffer.block)))[-len(own) :]
    return is_stack and all(x == Blocked(size) and index.constant == 0 for x, size, index in own)


def _is_a_strip(footprints: Footprints, buffer: Buffer) -> bool:
    """Whether the block spans a dimension, as for a loop of a GPU's, and writes no padding.

    Whoever gave a TPU's parameters chose the blocks for a TPU, and is told if they do not fit.
    """
    if footprints.kernel.compiler_params is not None or buffer.pipeline_mode:
        return False
    dims = list(zip(buffer.block, buffer.array.shape))
    is_written = footprints.memory[buffer.ref] in footprints.written
    return any(x == Blocked(size) for x, size in dims) and all(
        isinstance(x, Blocked | Squeezed) and not (is_written and size % x.block_size)
        for x, size in dims
    )


def _copied(access: Access) -> int:
    dims = zip(access.index.dims, access.ref.shape, dma_tile(access.ref.shape, access.ref.dtype))
    return math.prod(min(_span(dim.extent, 1, tile), size) for dim, size, tile in dims)


def _with_copies(kernel: Kernel, chosen: Sequence[Buffer]) -> Kernel:
    stacks = {x: dict(enumerate(map(Blocked, x.array.shape))) for x in chosen if not x.is_whole}
    whole = enclosed(kernel, stacks)
    refs = [new.ref for old, new in zip(kernel.buffers, whole.buffers) if old in chosen]
    return simplify(_Copier(simplify(whole), refs).run())


class _Copier(Rewriter):
    def __init__(self, kernel: Kernel, refs: Sequence[Value]) -> None:
        super().__init__(kernel)
        self._moved = {x: Value(RefType(x.shape, x.dtype, "hbm"), name=x.name) for x in refs}
        self.mapping.update(self._moved)

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        buffer = super().rewrite_buffer(buffer)
        if buffer.ref not in self._moved:
            return buffer
        return dataclasses.replace(buffer, ref=self._moved[buffer.ref], pipeline_mode=None)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, AccessOp) or op.ref not in self._moved:
            return self.copy(op, operands)
        if isinstance(op, SwapOp) and op.static_index.has_arrays:
            return self._swap(op, Access.unpack(operands, op.params))
        starts = (x.start for x in op.access.index.dims)
        kind = _Kind(op.name, tuple(op.params.items()), bool(op.reads), bool(op.writes), op.fetches)
        return self.call(
            _in_hbm, *operands, kind=kind, multiples=tuple(map(known_multiple, starts))
        )

    def _swap(self, op: SwapOp, access: Access) -> Sequence[Value]:
        """An element that is named twice gives its old value both times."""
        load = access.replace(values=(), other=access.mask and access.values[0])
        old = self._half_of(op, "load", load, reads=True)
        self._half_of(op, "store", access, reads=False)
        return old

    def _half_of(self, op: SwapOp, name: str, access: Access, reads: bool) -> Sequence[Value]:
        operands, params = access.pack()
        kind = _Kind(name, tuple(params.items()), reads, not reads, reads)
        multiples = tuple(known_multiple(dim.start) for dim in op.access.index.dims)
        return self.call(_in_hbm, *operands, kind=kind, multiples=multiples)


# Functions of JAX arrays, which the pass traces.


class _Kind(NamedTuple):
    """The op that an access is."""

    name: str
    params: tuple[tuple[str, Any], ...]
    reads: bool
    writes: bool
    fetches: bool


def _span(extent: int, multiple: int, tile: int) -> int:
    """The size of the tiles that hold a range whose start is such a `multiple`."""
    return align_to(extent + tile - math.gcd(multiple, tile), tile)


def _in_hbm(*operands: Any, kind: _Kind, multiples: tuple[int, ...]) -> Any:
    access = Access.unpack(operands, dict(kind.params))
    make = functools.partial(_through_vmem, kind, multiples)
    return one_by_one(access, make, kind.fetches) if access.index.has_arrays else make(access)


def _tiles_around(dim: Dim, multiple: int, size: int, tile: int) -> Range:
    """Whole tiles of an array that hold all that `dim` selects in it. The last may be padded."""
    padded = align_to(size, tile)
    span = min(_span(dim.extent, multiple, tile), padded)
    if span == padded:
        return Range(0, span)
    if isinstance(dim.start, int):
        return Range(min(max(round_down(dim.start, tile), 0), padded - span), span)
    return Range(lax.clamp(np.int32(0), round_down(dim.start, tile), np.int32(padded - span)), span)


def _through_vmem(kind: _Kind, multiples: Sequence[int], access: Access) -> Any:
    shape, dtype = access.ref.shape, access.ref.dtype
    tiles = dma_tile(shape, dtype)
    box = list(map(_tiles_around, access.index.dims, multiples, shape, tiles))
    index = Index(tuple(map(_relative, access.index.dims, box)))
    is_filled = access.mask is None and math.prod(index.shape) == math.prod(x.size for x in box)
    sizes = [_as_traced(x.size) if n % tile else x.size for x, n, tile in zip(box, shape, tiles)]
    far = access.ref.at[tuple(compat.Slice(x.start, size, 1) for x, size in zip(box, sizes))]

    def staged(copy: Any) -> Any:
        near = copy.at[tuple(compat.Slice(0, size, 1) for size in sizes)]
        if kind.reads or not is_filled:
            sync_copy(far, near)
        own = {name: x for name, x in kind.params if name == "kind"}
        result = access_op(kind.name, access.replace(ref=copy, index=index), **own)
        if kind.writes:
            sync_copy(near, far)
        return result

    return run_scoped(staged, TpuMemorySpace.VMEM(tuple(x.size for x in box), dtype))


def _as_traced(size: int) -> Any:
    """Hides a constant, since only a slice of computed size may reach into a tile's padding."""
    return lax.max(np.int32(size), np.int32(size))


def _relative(dim: Dim, box: Range) -> Dim:
    start = dim.start - box.start
    return dataclasses.replace(dim, start=start) if isinstance(dim, Range) else Point(start)
