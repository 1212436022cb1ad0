"""Serves blocks that do not suit the tiles, by moving larger ones that hold them.

Each step works out where its own block lies in the larger one, and its accesses are shifted by that
much. They touch the same elements of the array as before, so the kernel means what it did. Whether
a TPU moves the larger blocks rightly is for the later checks, as with any others.

That is done for a few rows, unless it would make the grid come back to a block that it writes. It
is also done for whatever `block_layouts.py` cannot serve, such as windows that overlap.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from ...core.language.helpers import align_to
from ...core.language.specs import BlockDim, Blocked, Element, Squeezed
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.index_maps import visits_each_block_once
from ...lowering.analysis.integers import known_multiple
from ...lowering.analysis.overlap import step_distances
from ...lowering.importer.indexers import compose
from ...lowering.ir import AccessOp, Buffer, Kernel, Op, RefType, Value
from ...lowering.ir.indexing import Access, Dim, Index, Point, Range
from ...lowering.passes.simplification import simplify
from ...lowering.rewriter import Rewriter
from ..bit_arithmetic import remainder, round_down
from ..chips import LANES, SUBLANES, TpuInfo
from ..layouts import Layout
from .adaptations import noted, read_in_again, sharing_an_array
from .block_layouts import can_be_laid_out
from .blocks import unfit_dims
from .cores import cores_cooperate, divided_axes, on_one_core, runs_on_two_cores

# For each dimension that grows, what its block becomes.
Growth = Mapping[int, BlockDim]


def fetch_enclosing_tiles(kernel: Kernel, info: TpuInfo) -> Kernel:
    written, grown = Footprints(kernel).written, dict[Buffer, Growth]()
    for group in sharing_an_array(kernel):
        is_written = group[0].ref in written or group[-1].role == "output"
        own = {x: _growth(x, info, is_written) for x in group if unfit_dims(x, info)}
        if not own or not all(is_only_accessed(kernel, x) and not x.symbolic_shape for x in own):
            continue
        is_shared = is_written and _is_shared_by_cores(enclosed(kernel, own), own, kernel, info)
        if can_be_laid_out(group, info):
            if is_shared or not _has_few_rows(group[0], info):
                continue
            if is_written and not _visits_once(enclosed(kernel, own), own, kernel):
                continue
        elif is_shared and cores_cooperate(kernel):
            continue
        elif is_shared:
            kernel = on_one_core(kernel)
        grown |= own
    if not grown:
        return kernel
    new = simplify(enclosed(kernel, grown))
    for buffer in (larger := _new_buffers(new, grown, kernel)):
        new = noted(
            new, f"{buffer.ref.name} moves in blocks of {buffer.ref.shape}", buffer.location
        )
    return read_in_again(new, [buffer.ref for buffer in larger])


def is_only_accessed(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether its ref is used for nothing but accesses, and through no view."""
    return all(isinstance(op, AccessOp) for op in kernel.walk() if buffer.ref in op.operands)


def _has_few_rows(buffer: Buffer, info: TpuInfo) -> bool:
    """Whether a block is just too few rows, so that they are all that a step has to pick out."""
    rows, shape = len(buffer.block) - 2, buffer.block_shape
    return unfit_dims(buffer, info) == [rows] and math.prod(shape[:-1]) == shape[rows] < SUBLANES


def _new_buffers(new: Kernel, grown: Mapping[Buffer, Growth], old: Kernel) -> list[Buffer]:
    return [after for before, after in zip(old.buffers, new.buffers) if before in grown]


def _visits_once(new: Kernel, grown: Mapping[Buffer, Growth], old: Kernel) -> bool:
    return all(visits_each_block_once(Footprints(new), x) for x in _new_buffers(new, grown, old))


def _is_shared_by_cores(
    new: Kernel, grown: Mapping[Buffer, Growth], old: Kernel, info: TpuInfo
) -> bool:
    if not runs_on_two_cores(new, info):
        return False
    footprints = Footprints(new)
    blocks = (footprints.whole_block(x.ref) for x in _new_buffers(new, grown, old))
    distances = filter(None, (step_distances(footprints, block, block) for block in blocks))
    return any(each[axis] != (0, 0) for each in distances for axis in divided_axes(new))


def _growth(buffer: Buffer, info: TpuInfo, is_written: bool) -> Growth:
    """The smallest legal blocks that hold the buffer's own.

    Windows that are written must not come to overlap, so they grow to a whole dimension.
    """
    axes, growth = Layout.of(buffer, info).axes, dict[int, BlockDim]()
    for dim in unfit_dims(buffer, info):
        own, size = buffer.block[dim], buffer.array.shape[dim]
        tile = SUBLANES * LANES if len(axes) == 1 else LANES if dim == axes[-1] else SUBLANES
        if not isinstance(own, Element):
            reach, common = align_to(size, own.block_size), math.lcm(own.block_size, tile)
            whole = size if reach == size else align_to(reach, tile)
            growth[dim] = Blocked(min(common, whole))
            continue
        slack = tile - math.gcd(known_multiple(buffer.index_map.results[dim]), tile)
        if is_written:
            slack = size + sum(own.padding)
        growth[dim] = Element(align_to(own.block_size + slack, tile), own.padding)
    return growth


def enclosed(kernel: Kernel, grown: Mapping[Buffer, Growth]) -> Kernel:
    """The kernel with larger blocks. Each must be a multiple of the old one, or all of the array.

    A window instead starts at the last multiple of its tile, or at 0 if it holds all the rest.
    """
    return _Encloser(kernel, grown).run()


class _Encloser(Rewriter):
    def __init__(self, kernel: Kernel, grown: Mapping[Buffer, Growth]) -> None:
        super().__init__(kernel)
        self._grown = grown
        self._places: dict[Value, Access] = {}  # By the old ref: its block in the new one.

    def run(self) -> Kernel:
        buffers = tuple(map(self._buffer, self.kernel.buffers))
        with self.region() as body:
            for old, new in zip(self.kernel.buffers, buffers):
                if old in self._grown:
                    self._places[old.ref] = Access(new.ref, self._place(old, new))
            self.rewrite_ops(self.kernel.body.ops)
        return self.kernel.replace(buffers=buffers, body=body)

    def _buffer(self, buffer: Buffer) -> Buffer:
        if (growth := self._grown.get(buffer)) is None:
            return self.rewrite_buffer(buffer)
        with self.region() as index_map:
            index_map.results = tuple(outer for outer, _ in self._indices(buffer))
        block = tuple(growth.get(dim, own) for dim, own in enumerate(buffer.block))
        shape = tuple(x.block_size for x in block if not isinstance(x, Squeezed))
        ref = Value(RefType(shape, buffer.ref.dtype, buffer.ref.space), name=buffer.ref.name)
        batch = tuple(dim for dim in buffer.batch_dims if dim not in growth)
        return dataclasses.replace(
            buffer, ref=ref, block=block, index_map=index_map, batch_dims=batch
        )

    def _indices(self, buffer: Buffer) -> list[tuple[Value, Value | int]]:
        """For each dimension: the new block's index, and where the old block starts in it."""
        self.rewrite_ops(buffer.index_map.ops)
        self.location, found = buffer.location, list[tuple[Value, Any]]()
        for dim, index in enumerate(self.lookup(buffer.index_map.results)):
            own, new = buffer.block[dim], self._grown[buffer].get(dim)
            if new is None:
                found.append((index, 0))
                continue
            reach = buffer.array.shape[dim] + sum(getattr(own, "padding", ()))
            if not isinstance(own, Element):
                count = 0 if new.block_size >= reach else new.block_size // own.block_size
                outer, start = self.call(_of_block, index, count=count, size=own.block_size)
            elif new.block_size >= reach + own.block_size - 1:
                outer, start = self.constant(0, index.dtype), index
            elif known_multiple(index) % (tile := self._tile(buffer, dim)):
                outer, start = self.call(_of_window, index, tile=tile)
            else:
                outer, start = index, self.constant(0, index.dtype)
            found.append((outer, start if start.constant is None else int(start.constant)))
        return found

    def _tile(self, buffer: Buffer, dim: int) -> int:
        own = [x for x in range(len(buffer.block)) if x not in buffer.batch_dims]
        return SUBLANES if dim != own[-1] else LANES

    def _place(self, old: Buffer, new: Buffer) -> Index:
        dims: list[Dim] = []
        for own, larger, (_, start) in zip(old.block, new.block, self._indices(old)):
            if not isinstance(larger, Squeezed):
                start = start if isinstance(start, int) else self.convert(start, np.int32)
                dims.append(
                    Point(start) if isinstance(own, Squeezed) else Range(start, own.block_size)
                )
        return Index(tuple(dims))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, AccessOp) or op.ref not in self._places:
            return self.copy(op, operands)
        access, place = Access.unpack(operands, op.params), self._places[op.ref]
        index = compose(self, place.index, access.index)
        operands, params = access.replace(ref=place.ref, index=index).pack()
        return self.copy(op, operands, params={**op.params, **params})


def _of_block(index: Any, *, count: int, size: int) -> tuple[Any, Any]:
    """The new block holds `count` old ones, or all if that is 0. No index is negative."""
    if not count:
        return 0 * index, index * size
    return lax.div(index, index.dtype.type(count)), lax.rem(index, index.dtype.type(count)) * size


def _of_window(index: Any, *, tile: int) -> tuple[Any, Any]:
    return round_down(index, tile), remainder(index, tile)
