"""Proves which grid axes are independent, and plans how the arrays are cut along them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ...lowering.index_maps import evaluate
from ...lowering.ir import Kernel, Op, Region, Value
from ...lowering.ir.indexing import Access, all_read, refs_read
from ...lowering.passes.axis_splitting import axis_labels
from ...lowering.ranges import bounds_of
from ..affine import Affine, Axis
from .storage import Span, Storage, find_storage, padded_extent

# Under a branch, vectorised programs all run a loop that only some of them reach.
_LONGEST_GUARDED_LOOP = 1 << 16
_ORDERED_OPS = {
    "atomic": "it uses atomics",
    "atomic_cas": "it uses atomics",
    "debug_print": "it prints",
    "host": "it synchronises or checks as it runs",
}


@dataclasses.dataclass(frozen=True)
class Cut:
    """Program `p` of `axis` keeps to `size` positions of `dimension`, from `start + p * size`.

    Positions count from the start of the tile that earlier cuts of the dimension left.
    """

    axis: int
    dimension: int
    start: int
    size: int


@dataclasses.dataclass(eq=False)
class Layout:
    """How a storage is presented to the kernel.

    Attributes:
        cuts: the tiling along vectorised axes.
        origin: for each dimension, the position in the array of the tile's first element.
        shape: that of a tile. A dimension that is not cut is padded to whole blocks.
    """

    storage: Storage
    cuts: list[Cut]
    origin: list[Affine]
    shape: list[int]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`reasons` says why each of the other axes stays sequential."""

    vectorised: tuple[int, ...]
    reasons: dict[int, str]
    layouts: list[Layout]
    labels: list[str]

    def _axes(self, axes: Sequence[int]) -> str:
        return f"ax{'is' if len(axes) == 1 else 'es'} {', '.join(self.labels[a] for a in axes)}"

    def __str__(self) -> str:
        parts = [f"vectorised over {self._axes(self.vectorised)}"] if self.vectorised else []
        for reason in dict.fromkeys(self.reasons.values()):
            axes = [axis for axis in sorted(self.reasons) if self.reasons[axis] == reason]
            parts.append(f"sequential over {self._axes(axes)}: {reason}")
        return "; ".join(parts) or "a single program"


def plan(kernel: Kernel, ordered: str = "") -> Schedule:
    """`ordered`, if given, is a reason to keep every axis sequential."""
    sizes = [axis.size for axis in kernel.grid]
    storages = find_storage(kernel)
    ordered = ordered or _reason_for_order(kernel.body, guarded=False)
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    reasons = {
        axis: ordered or "its size is dynamic" for axis in axes if ordered or not sizes[axis]
    }
    while True:
        free = [axis for axis in axes if axis not in reasons]
        layouts = [_layout(storage, free, sizes) for storage in storages]
        found = _conflict(kernel, layouts, free, axes)
        if not found:
            return Schedule(tuple(free), reasons, layouts, axis_labels(kernel.grid))
        reasons |= found


def _reason_for_order(region: Region, guarded: bool) -> str:
    for op in region.ops:
        if op.name in _ORDERED_OPS:
            return _ORDERED_OPS[op.name]
        if op.effectful and op.primitive is not None:
            return f"{op.name} has an effect"
        if guarded and _may_run_long(op):
            return "a loop of unknown length is under a condition"
        # The finished lanes of a vectorised loop go on running its body.
        guards = op.name in ("cond", "while") or (op.name == "for" and not _is_static(op))
        for inner in op.regions:
            if reason := _reason_for_order(inner, guarded or guards):
                return reason
    return ""


def _is_static(loop: Op) -> bool:
    return all(bound.constant is not None for bound in loop.operands[:2])


def _may_run_long(op: Op) -> bool:
    if op.name != "for" or _is_static(op):
        return op.name == "while"
    return bounds_of(op.operands[1])[1] - bounds_of(op.operands[0])[0] > _LONGEST_GUARDED_LOOP


def _layout(storage: Storage, axes: Sequence[int], sizes: Sequence[int | None]) -> Layout:
    """Cuts the storage along as many of `axes` as have their own tiles in it."""
    extents = [padded_extent(storage, dimension) for dimension in range(len(storage.shape))]
    layout = Layout(
        storage, [], [Affine(low) for low, _ in extents], [high - low for low, high in extents]
    )
    for dimension in range(len(storage.shape)):
        spans = [footprint[dimension] for footprint in storage.footprints]
        origin, length = Affine(0), storage.shape[dimension]
        strides = {axis: spans[0].start.terms.get(Axis(axis), 0) if spans else 0 for axis in axes}
        for axis in sorted(strides, key=strides.__getitem__, reverse=True):
            size = strides[axis]
            if size <= 0 or any(cut.axis == axis for cut in layout.cuts):
                continue
            start = _tile_start(
                [Span(s.start - origin, s.extent) for s in spans], axis, size, sizes
            )
            # Tiles that mostly lie outside the array would cost more memory than they are worth.
            if start is None or size * (sizes[axis] or 0) > 2 * (length + size):
                continue
            layout.cuts.append(Cut(axis, dimension, start, size))
            origin, length = origin + Affine(start, {Axis(axis): size}), size
            layout.origin[dimension], layout.shape[dimension] = origin, size
    return layout


def _tile_start(
    spans: Sequence[Span], axis: int, size: int, sizes: Sequence[int | None]
) -> int | None:
    """Where the first tile starts, if each program of `axis` keeps to a tile of `size`."""
    if any(span.start.terms.get(Axis(axis)) != size for span in spans):
        return None
    bounds = [span.start.without(Axis(axis)).bounds(sizes) for span in spans]
    low = min(low for low, _ in bounds)
    high = max(high + span.extent for (_, high), span in zip(bounds, spans))
    if not math.isfinite(high - low) or high - low > size:
        return None
    aligned = int(low) // size * size
    return aligned if high <= aligned + size else int(low)


def _conflict(
    kernel: Kernel, layouts: list[Layout], free: list[int], axes: list[int]
) -> dict[int, str]:
    """Axes among `free` along which programs may depend on each other, with the reasons."""
    scratch = []
    for layout in layouts:
        storage = layout.storage
        if storage.written and storage.buffers[0].role == "scratch":
            scratch.append(storage.buffers[0].ref)
        elif storage.written:
            shared = set(free) - {cut.axis for cut in layout.cuts}
            if shared:
                return dict.fromkeys(shared, f"programs may write the same part of {storage.name}")
    looped = [axis for axis in axes if axis not in free]
    for ref in scratch if free else ():
        if ref not in all_read(kernel.body) or _overwritten_first(kernel, ref, []):
            continue
        # Scratch that the inner axes carry is private to the outer ones if they start it afresh.
        outermost = bool(looped) and max(free) < min(looped)
        if not (outermost and _overwritten_first(kernel, ref, looped)):
            return {max(free): f"the scratch {ref.name} carries values between steps"}
    return {}


def _overwritten_first(kernel: Kernel, ref: Value, first_along: Sequence[int]) -> bool:
    """Whether a step at index 0 of the given axes stores all of `ref` before it reads any."""
    point = [np.int32(0) if axis in first_along else None for axis in range(len(kernel.grid))]

    def scan(region: Region, outer: dict[Value, object]) -> bool | None:
        known = evaluate(region, point, outer)
        for op in region.ops:
            if op.name == "scope" or (op.name == "cond" and op.operands[0] in known):
                taken = int(known[op.operands[0]]) if op.operands else 0
                if (verdict := scan(op.regions[taken], known)) is not None:
                    return verdict
            elif ref in refs_read(op) or any(ref in all_read(inner) for inner in op.regions):
                return False
            elif op.name == "store" and op.operands[0] is ref:
                access = Access.of(op)
                if access.mask is None and access.index.is_whole(ref.shape):
                    return True
        return None

    return bool(scan(kernel.body, {}))
