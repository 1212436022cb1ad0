"""Chooses the grid axes to vectorise, and plans how the arrays are cut along them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ...core.language.grid import GridAxis
from ...lowering.analysis.dependence import Dependences, Verdict
from ...lowering.analysis.footprints import Span
from ...lowering.analysis.forms import Forms
from ...lowering.analysis.integers import bounds_of
from ...lowering.analysis.linear import Axis, Linear
from ...lowering.ir import CondOp, ForOp, Kernel, Op, PrintOp, Region, Trait, WhileOp
from ..schedules import dependence_text, schedule_text
from .storage import Storage, find_storage, padded_extent
from .waste import wasteful_axes

# Under a branch, vectorised programs all run a loop that only some of them reach.
_LONGEST_GUARDED_LOOP = 1 << 16
_NOT_FOR_VMAP = ("ragged_dot_general",)  # JAX's own ops, which the IR does not define.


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
        shape: the shape of a tile. A dimension that is not cut is padded to whole blocks.
    """

    storage: Storage
    cuts: list[Cut]
    origin: list[Linear]
    shape: list[int]


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The axes that are `vectorised`, and the `reasons` for which the others are sequential."""

    vectorised: tuple[int, ...]
    reasons: dict[int, str]
    layouts: list[Layout]
    grid: tuple[GridAxis, ...]

    def __str__(self) -> str:
        return schedule_text(self.grid, "vectorised over", self.vectorised, self.reasons)


def plan(kernel: Kernel, ordered: str = "") -> Schedule:
    """Schedules a kernel. `ordered`, if given, is a reason to keep every axis sequential."""
    sizes, dependences = kernel.sizes, Dependences(kernel)
    storages = find_storage(dependences.footprints)
    ordered = ordered or _reason_for_order(kernel.body, guarded=False)
    axes = [axis for axis, size in enumerate(sizes) if size != 1]
    reasons = {
        axis: ordered or "its size is dynamic" for axis in axes if ordered or not sizes[axis]
    }
    reasons = wasteful_axes(dependences.footprints) | reasons
    while True:
        free = [axis for axis in axes if axis not in reasons]
        layouts = [
            _layout(storage, free, sizes, dependences.footprints.forms) for storage in storages
        ]
        found = _conflict(dependences, layouts, free)
        if not found:
            return Schedule(tuple(free), reasons, layouts, kernel.grid)
        reasons |= found


def _reason_for_order(region: Region, guarded: bool) -> str:
    for op in region.ops:
        if op.has(Trait.ATOMIC):
            return "it uses atomics"
        if op.has(Trait.STATEFUL):
            return "it synchronises or checks as it runs"
        if isinstance(op, PrintOp):
            return "it prints"
        if op.effectful and op.primitive is not None:
            return f"{op.name} has an effect"
        if op.name in _NOT_FOR_VMAP:
            return f"JAX cannot vectorise its {op.name}"
        if guarded and _may_run_long(op):
            return "a loop of unknown length is under a condition"
        # The finished lanes of a vectorised loop go on running its body.
        guards = isinstance(op, CondOp | WhileOp) or (isinstance(op, ForOp) and not _is_static(op))
        for inner in op.regions:
            if reason := _reason_for_order(inner, guarded or guards):
                return reason
    return ""


def _is_static(loop: ForOp) -> bool:
    return all(bound.constant is not None for bound in loop.deciders)


def _may_run_long(op: Op) -> bool:
    if not isinstance(op, ForOp) or _is_static(op):
        return isinstance(op, WhileOp)
    return bounds_of(op.upper)[1] - bounds_of(op.lower)[0] > _LONGEST_GUARDED_LOOP


def _layout(
    storage: Storage, axes: Sequence[int], sizes: Sequence[int | None], forms: Forms
) -> Layout:
    """Cuts the storage along as many of `axes` as have their own tiles in it."""
    extents = [padded_extent(storage, dimension) for dimension in range(len(storage.shape))]
    layout = Layout(
        storage, [], [Linear(low) for low, _ in extents], [high - low for low, high in extents]
    )
    for dimension in range(len(storage.shape)):
        spans = [footprint[dimension] for footprint in storage.footprints]
        origin, length = Linear(0), storage.shape[dimension]
        strides = {axis: spans[0].start.terms.get(Axis(axis), 0) if spans else 0 for axis in axes}
        for axis in sorted(strides, key=strides.__getitem__, reverse=True):
            size = strides[axis]
            if size <= 0 or any(cut.axis == axis for cut in layout.cuts):
                continue
            start = _tile_start([Span(s.start - origin, s.extent) for s in spans], axis, size)
            # Tiles that mostly lie outside the array would cost more memory than they are worth.
            if start is None or size * (sizes[axis] or 0) > 2 * (length + size):
                continue
            layout.cuts.append(Cut(axis, dimension, start, size))
            origin, length = origin + Linear(start, {forms.axis(axis): size}), size
            layout.origin[dimension], layout.shape[dimension] = origin, size
    return layout


def _tile_start(spans: Sequence[Span], axis: int, size: int) -> int | None:
    """Where the first tile starts, if each program of `axis` keeps to a tile of `size`."""
    if any(span.start.terms.get(Axis(axis)) != size for span in spans):
        return None
    bounds = [Span(span.start.without(Axis(axis)), span.extent).bounds for span in spans]
    low, end = min(low for low, _ in bounds), max(high for _, high in bounds) + 1
    if end - low > size:
        return None
    aligned = low // size * size
    return aligned if end <= aligned + size else low


def _conflict(dependences: Dependences, layouts: list[Layout], free: list[int]) -> dict[int, str]:
    """Axes among `free` that cannot be vectorised, with the reasons.

    An axis must be independent, and each array that is written must have a tile for each of its
    programs. Each program gets scratch of its own.
    """
    written = [layout for layout in layouts if layout.storage.written]
    for layout in written:
        shared = set(free) - {cut.axis for cut in layout.cuts}
        if shared and not dependences.is_scratch(layout.storage.memory):
            return dict.fromkeys(shared, _why(dependences, layout.storage))
    for storage in (layout.storage for layout in written):
        for axis in reversed(free):
            if dependences.through(storage.memory, axis).verdict is not Verdict.INDEPENDENT:
                return {axis: _why(dependences, storage)}
    return {}


def _why(dependences: Dependences, storage: Storage) -> str:
    return dependence_text(storage.name, dependences.is_scratch(storage.memory))
