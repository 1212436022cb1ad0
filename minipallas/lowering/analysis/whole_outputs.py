"""Proves that a kernel writes every element of an output, which then needs no filling first."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..ir import Buffer, StoreOp
from ..ir.indexing import Range
from .coverage import is_filled, reads_only_what_it_wrote
from .footprints import Footprint, Footprints, Span
from .linear import Axis, Computed, Lane, Linear


def is_covered(footprints: Footprints, output: Buffer) -> bool:
    """Whether nothing that the output held at the start can reach the kernel or its result."""
    sizes, shape = footprints.kernel.sizes, output.array.shape
    if output.is_covered or None in sizes:
        return output.is_covered
    block = footprints.whole_block(output.ref)
    axes = _tiling_axes(block.block, shape)
    revisiting = [axis for axis in range(len(sizes)) if axes is not None and axis not in axes]
    blocks_cover_it = axes is not None and is_filled(footprints, block, revisiting)
    is_written = blocks_cover_it or _one_store_covers(footprints, output)
    return is_written and reads_only_what_it_wrote(footprints, output.ref, revisiting)


def _one_store_covers(footprints: Footprints, output: Buffer) -> bool:
    """Whether some store that every step makes moves over the whole array."""
    shape = output.array.shape
    unmasked = (_without_its_mask(footprints, x) for x in footprints.through(output.ref))
    for write in (*footprints.first_writes(output.ref), *filter(None, unmasked)):
        is_certain = not write.place.conditions and not write.place.loops
        if is_certain and _stays_in_block(write) and _tiling_axes(write.spans, shape) is not None:
            return True
    return False


def _stays_in_block(write: Footprint) -> bool:
    """Whether no element of the array is selected and then dropped for lying outside the block."""
    return all(
        (block.start == Linear(0) and block.count >= size) or 0 <= low <= high < block.count
        for (low, high), block, size in zip(write.local_bounds, write.block, write.shape)
    )


def _tiling_axes(spans: Sequence[Span], shape: Sequence[int]) -> set[int] | None:
    """The axes of the grid that move `spans`, if together they leave out nothing of `shape`."""
    used: set[int] = set()
    for span, size in zip(spans, shape):
        reach = span.count  # All positions are covered from the span's least start to this far.
        for atom, factor in sorted(span.start.terms.items(), key=lambda term: abs(term[1])):
            if not isinstance(atom, Axis) or atom.number in used or abs(factor) > reach:
                return None
            used.add(atom.number)
            reach += abs(factor) * atom.bounds[1]
        first = span.start.bounds[0]
        if (span.stride != 1 and span.count > 1) or first > 0 or first + reach < size:
            return None
    return used


def _without_its_mask(footprints: Footprints, write: Footprint) -> Footprint | None:
    """An unmasked store of the same elements, if the mask cuts off only what lies past the end.

    That is what most masks in Triton's style are for, as in `offsets < length`.
    """
    op, forms = write.op, footprints.forms
    if not isinstance(op, StoreOp) or op.access.mask is None or op.ref is not write.ref:
        return None
    index, mask = op.access.index, forms.of(op.access.mask)
    if index.has_arrays or None in index.shape or write.place.conditions != ((mask, 1),):
        return None
    local, overshoots = list(write.local), []
    for position, axis in enumerate(footprints.buffers[write.ref].visible_dims):
        dim, block = index.dims[position], write.block[axis]
        start = element = forms.of(dim.start)
        count = 1
        if isinstance(dim, Range):
            if dim.stride != 1:
                return None
            number = index.result_axis(position)
            count = index.shape[number]
            element += Linear.of(Lane(number, (0, count - 1)))
        # Both are negative for an element that lies in the block and in the array.
        overshoots += [element - block.count, block.start + element - write.shape[axis]]
        # A tile may be wider than its block. Claiming fewer elements than are stored is safe.
        local[axis] = Span(start, min(count, block.count - start.bounds[0]))
    if not _is_true(mask, overshoots):
        return None
    return write.replace(local=tuple(local), place=dataclasses.replace(write.place, conditions=()))


def _is_true(mask: Linear, overshoots: Sequence[Linear]) -> bool:
    """Whether `mask` is true wherever all of `overshoots` are below 0."""
    plain, negated = mask.atom, (Linear(1) - mask).atom
    if isinstance(plain, Computed) and plain.name == "and":
        return all(_is_true(arg, overshoots) for arg in plain.args)
    if isinstance(plain, Computed) and plain.name == "lt":
        tested = plain.args[0]
    elif isinstance(negated, Computed) and negated.name == "lt":
        tested = -negated.args[0] - 1
    else:
        return mask == Linear(1)
    return any((tested - overshoot).bounds[1] <= 0 for overshoot in overshoots)
