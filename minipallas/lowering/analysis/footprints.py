"""The part of its array that each access may touch, and when it does."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.language.specs import BlockDim, Element, Squeezed
from ..ir import (
    AccessOp,
    Bounds,
    Buffer,
    CondOp,
    ForeignOp,
    ForOp,
    Kernel,
    Op,
    RefBlockOp,
    RefIndexOp,
    RefTransposeOp,
    Region,
    Trait,
    Value,
    ViewOp,
    WhileOp,
)
from ..ir.indexing import Access, Index, Range
from .assumptions import Assumptions, Condition
from .forms import Forms
from .integers import bounds_of
from .linear import Axis, Lane, Linear
from .variation import Causes, Variation, deciders, memory_of

# For each op around an access: the op, its position, and which of its regions holds the access.
_Around = tuple[tuple[Op, int, int], ...]
# Stands for the size of a dimension that is dynamic.
_UNBOUNDED = 2**31


@dataclasses.dataclass(frozen=True)
class Span:
    """`count` positions of one dimension, from `start`."""

    start: Linear
    count: int
    stride: int = 1

    @property
    def extent(self) -> int:
        return (self.count - 1) * self.stride + 1

    @functools.cached_property
    def bounds(self) -> Bounds:
        return self.start.bounds[0], self.start.bounds[1] + self.extent - 1


class Counter(NamedTuple):
    """The counter of a `for`. Its `value` is one atom, or a constant if it runs just once."""

    value: Linear
    lower: Linear
    upper: Linear


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """A `while` has no counter. `position` is as a footprint's."""

    op: Op
    position: int
    counter: Counter | None = None


@dataclasses.dataclass(frozen=True)
class Place:
    """Where an op stands in the kernel's control flow.

    Attributes:
        conditions: all of which hold when it runs. One that is `per_element` is a mask.
        loops: those around it, the outermost first.
        deciders: the values on which it depends whether, and how often, it runs.
    """

    conditions: tuple[Condition, ...] = ()
    loops: tuple[Loop, ...] = ()
    deciders: tuple[Value, ...] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Footprint:
    """One use of a ref by an op. Spans are given for each dimension of the ref's array.

    Attributes:
        op: None if it stands for a whole block.
        position: which of a step's accesses it is, in program order.
        ref, memory: the buffer or allocation, and the one that stands for its array.
        block: the ref's window on the array, which has `shape`.
        local: the positions in that block. Any that fall outside it are not touched.
        exact: whether it touches all of them whenever its conditions hold.
    """

    op: Op | None
    position: int
    reads: bool
    writes: bool
    ref: Value
    memory: Value
    shape: tuple[int, ...]
    block: tuple[Span, ...]
    local: tuple[Span, ...]
    exact: bool = True
    place: Place = Place()

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        """The positions in the array."""
        pairs = zip(self.block, self.local)
        return tuple(Span(block.start + own.start, own.count, own.stride) for block, own in pairs)

    @functools.cached_property
    def local_bounds(self) -> tuple[Bounds, ...]:
        return tuple(span.bounds for span in self.local)

    @functools.cached_property
    def assumptions(self) -> Assumptions | None:
        """What holds while it runs. None if it never does."""
        return Assumptions().given(self.place.conditions)

    @property
    def commutes(self) -> bool:
        """Whether the use is an update that other steps may make at the same time."""
        return self.op is not None and self.op.has(Trait.UPDATE)

    def replace(self, **changes: Any) -> Footprint:
        return dataclasses.replace(self, **changes)


class _Use(NamedTuple):
    """All that is noted of a footprint until it is asked for."""

    op: Op
    position: int
    view: Value
    around: _Around


class Footprints:
    """A kernel's footprints, with the forms and the variation in which they are written."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.forms, self.memory = kernel, Forms(kernel), memory_of(kernel)
        self.buffers = {buffer.ref: buffer for buffer in kernel.buffers}
        self._uses: dict[Value, list[_Use]] = {}
        self._first_writes: dict[Value, list[Footprint]] = {}
        self._found: dict[Value, list[Footprint]] = {}
        self._places: dict[_Around, Place] = {(): Place()}
        self._count = 0
        for region in (*(buffer.index_map for buffer in kernel.buffers), kernel.body):
            self._collect(region, ())

    @functools.cached_property
    def variation(self) -> Variation:
        return Variation(self.kernel)

    @property
    def written(self) -> list[Value]:
        """The memories that the kernel may write."""
        return [
            memory
            for memory, uses in self._uses.items()
            if any(use.view in use.op.writes for use in uses)
        ]

    def of(self, memory: Value) -> list[Footprint]:
        """The uses of a memory, through any ref, in program order."""
        if memory not in self._found:
            found = (self._footprint(*use) for use in self._uses.get(memory, ()))
            self._found[memory] = [x for x in found if x and all(span.count for span in x.local)]
        return self._found[memory]

    def through(self, ref: Value) -> list[Footprint]:
        return [x for x in self.of(self.memory.get(ref, ref)) if x.ref is ref]

    def first_writes(self, ref: Value) -> list[Footprint]:
        """The exact writes through `ref`, less those that only repeat an earlier one."""
        if ref not in self._first_writes:
            writes = [x for x in self.through(ref) if x.writes and x.exact]
            self._first_writes[ref] = without_repeats(writes)
        return self._first_writes[ref]

    def whole_block(self, ref: Value) -> Footprint:
        """A read of all of a ref, after everything else in the step."""
        buffer = self.buffers.get(ref)
        block = block_spans(self.forms, buffer) if buffer else _whole(ref.shape)
        shape = buffer.array.shape if buffer else ref.shape
        local = _whole([span.count for span in block])
        memory = self.memory.get(ref, ref)
        return Footprint(None, self._count, True, False, ref, memory, shape, block, local)

    def causes(self, footprint: Footprint) -> Causes:
        """What it depends on where a footprint is, and whether it is made."""
        variation = self.variation
        forms = [span.start for span in (*footprint.block, *footprint.local)]
        causes = variation.of(footprint.place.deciders).union(*map(variation.of_form, forms))
        if footprint.exact or footprint.op is None:
            return causes
        values = footprint.op.access.values if isinstance(footprint.op, AccessOp) else ()
        return causes | variation.of(x for x in footprint.op.operands if x not in values)

    def _collect(self, region: Region, around: _Around) -> None:
        for op in region.ops:
            self._count += 1
            position = self._count
            for view in dict.fromkeys([*op.reads, *op.writes]):
                memory = self.memory.get(view.root, view.root)
                self._uses.setdefault(memory, []).append(_Use(op, position, view, around))
            for number, inner in enumerate(op.regions):
                self._collect(inner, (*around, (op, position, number)))
        self._count += 1

    def _place(self, around: _Around) -> Place:
        if around not in self._places:
            outer, (op, position, number) = self._place(around[:-1]), around[-1]
            conditions, loops = outer.conditions, outer.loops
            if isinstance(op, CondOp):
                conditions += ((self.forms.of(op.index), number),)
            elif isinstance(op, ForOp):
                counter = Counter(*map(self.forms.of, (op.counter, *op.deciders)))
                conditions += ((self.forms.compare("lt", counter.lower, counter.upper), 1),)
                loops += (Loop(op, position, counter),)
            elif isinstance(op, WhileOp):
                loops += (Loop(op, position),)
            self._places[around] = Place(conditions, loops, outer.deciders + deciders(op))
        return self._places[around]

    def _footprint(self, op: Op, position: int, view: Value, around: _Around) -> Footprint | None:
        """None if the op selects no element."""
        place = self._place(around)
        if isinstance(op, AccessOp):
            access = op.access
        elif isinstance(view.producer, RefIndexOp):
            access = view.producer.access
        else:
            access = Access(view, Index.whole(view.shape))
        spans, exact = self._selection(access.index)
        if access.mask is not None:
            spans, exact, place = self._masked(access, spans, place)
        elif access.index.has_arrays:
            spans = _lanes_as_counts(spans)
        if not all(span.count for span in spans):
            return None
        for each in access.ref.views:
            spans, is_kept = self._in_parent(each, spans)
            exact &= is_kept
        whole = self.whole_block(view.root)
        buffer, local = self.buffers.get(view.root), list(whole.local)
        for dimension, span in zip(buffer.visible_dims if buffer else range(len(local)), spans):
            local[dimension] = span
        footprint = whole.replace(
            op=op,
            position=position,
            reads=view in op.reads,
            writes=view in op.writes,
            local=tuple(local),
            exact=exact and not isinstance(op, ForeignOp),
            place=place,
        )
        is_remote = footprint.writes and (op.params.get("has_device") or op.params.get("has_core"))
        if is_remote and not _is_alike_on_every_device(footprint):
            # What arrives here is placed by the sender's indices, and under its conditions.
            anywhere = dataclasses.replace(place, conditions=())
            return footprint.replace(local=whole.local, exact=False, place=anywhere)
        return footprint

    def _selection(self, index: Index) -> tuple[list[Span], bool]:
        """The spans of an index, and whether they are exact."""
        if 0 in index.array_shape:
            return [Span(Linear(0), 0)] * len(index.dims), True
        spans = []
        for dim in index.dims:
            size, stride = (dim.size, dim.stride) if isinstance(dim, Range) else (1, 1)
            count = max(bounds_of(size)[1], 0)
            spans.append(Span(self.forms.of(dim.start), count, stride if count > 1 else 1))
        return spans, None not in index.shape

    def _masked(
        self, access: Access, spans: list[Span], place: Place
    ) -> tuple[list[Span], bool, Place]:
        """The spans less what the mask cuts off, whether they are exact, and the masked place.

        A mask's lanes are the result's. Those of index arrays match only if they come first.
        """
        index, mask = access.index, self.forms.of(access.mask)
        place = dataclasses.replace(place, deciders=(*place.deciders, access.mask))
        if mask.per_element and index.has_arrays and index.array_position:
            return spans, False, place
        place = dataclasses.replace(place, conditions=(*place.conditions, (mask, 1)))
        ranges = [i for i, dim in enumerate(index.dims) if isinstance(dim, Range) and dim.size > 1]
        known = Assumptions().given([(mask, 1)]) or Assumptions()
        for position in ranges:
            span = spans[position]
            first, last = known.of(Lane(index.result_axis(position), (0, span.count - 1)))
            spans[position] = Span(span.start + first * span.stride, last - first + 1, span.stride)
        return spans, not (mask.per_element and ranges), place

    def _in_parent(self, view: ViewOp, spans: list[Span]) -> tuple[list[Span], bool]:
        """Spans of a view as spans of its parent, and whether they hold no more than before."""
        parent = view.parent
        if isinstance(view, RefTransposeOp):
            return [spans[axis] for axis in np.argsort(view.permutation)], True
        if isinstance(view, RefBlockOp):
            inner, found = iter(spans), []
            for dim, position in zip(view.block, view.indices):
                block = Span(block_start(dim, self.forms.of(position)), dim.block_size)
                found.append(block if isinstance(dim, Squeezed) else _within(block, next(inner)))
            return found, False  # What is outside the block is not touched.
        if isinstance(view, RefIndexOp) and not (index := view.access.index).has_arrays:
            outer, exact = self._selection(index)
            # What is outside the view is not touched.
            exact = exact and all(
                span.bounds[0] >= 0 and span.bounds[1] < size
                for span, size in zip(spans, index.shape)
            )
            inner = iter(spans)
            pairs = zip(index.dims, outer)
            return [_within(x, next(inner)) if isinstance(d, Range) else x for d, x in pairs], exact
        if not isinstance(view, RefIndexOp) and view.result.shape == parent.shape:
            return spans, True
        most = [_UNBOUNDED if size is None else size for size in parent.shape]
        is_all = not isinstance(view, RefIndexOp) and tuple(spans) == _whole(view.result.shape)
        return list(_whole(most)), is_all and None not in parent.shape


def without_repeats(footprints: Sequence[Footprint]) -> list[Footprint]:
    """The first of each group that has the same positions in a block, conditions and loops."""
    first: dict[Hashable, Footprint] = {}
    for each in footprints:
        first.setdefault((each.local, each.place.conditions, each.place.loops), each)
    return list(first.values())


def block_spans(forms: Forms, buffer: Buffer) -> tuple[Span, ...]:
    indices = zip(buffer.block, map(forms.of, buffer.index_map.results), strict=True)
    return tuple(Span(block_start(dim, index), dim.block_size) for dim, index in indices)


def block_start(dim: BlockDim, index: Any) -> Any:
    """The position in the array of a block's first element. Padding comes before position 0."""
    return index - dim.padding[0] if isinstance(dim, Element) else index * dim.block_size


def _is_alike_on_every_device(footprint: Footprint) -> bool:
    """Whether the footprint follows from grid indices and loop counters alone."""
    place = footprint.place
    counters = [loop.counter for loop in place.loops if loop.counter]
    forms = [span.start for span in footprint.local] + [form for form, _ in place.conditions]
    forms += [limit for counter in counters for limit in (counter.lower, counter.upper)]
    shared = {counter.value.atom for counter in counters}
    return all(isinstance(x, Axis) or x in shared for form in forms for x in form.leaves())


def _whole(shape: Sequence[int]) -> tuple[Span, ...]:
    return tuple(Span(Linear(0), size) for size in shape)


def _within(outer: Span, inner: Span) -> Span:
    stride = outer.stride * inner.stride if inner.count > 1 else 1
    return Span(outer.start + inner.start * outer.stride, inner.count, stride)


def _lanes_as_counts(spans: list[Span]) -> list[Span]:
    """An index array such as `start + arange(n)` is a slice, if no other shares its lane."""
    uses = [atom for span in spans for atom in span.start.terms if atom.per_element]
    if not all(isinstance(atom, Lane) for atom in uses):
        return spans

    def sliced(span: Span) -> Span:
        lanes = [atom for atom in span.start.terms if atom.per_element]
        if len(lanes) != 1 or uses.count(lanes[0]) > 1 or span.start.terms[lanes[0]] < 0:
            return span
        return Span(span.start.without(*lanes), lanes[0].bounds[1] + 1, span.start.terms[lanes[0]])

    return list(map(sliced, spans))
