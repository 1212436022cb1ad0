"""The checks that go around each step, and before each access that could get a wrong value.

A *visit* is a run of steps that have the same block. Its buffer is *stale* while it lacks something
that an earlier visit wrote to that part of the array.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ....core.language.control import when
from ....core.location import Location
from ...importer import Importer
from ...ir import AccessOp, DmaStartOp, Kernel, Op, RefIndexOp, Region, StoreOp, Value
from ...ir.indexing import Access, Index, Point
from ...rewriter import Rewriter
from .boxes import Box, flat, in_root, overlap, selected_box, whole_box
from .records import MOST_CELLS, Cells, RecentRecord, Record, fill

# Makes a vector in SMEM, given a name for it and its number of int32s.
Allocator = Callable[[str, int], Value]
# A block is fetched a step early, and its write-back is waited for a step late. So a fetch may miss
# what was in the buffer during this many steps before.
_STEPS_IN_FLIGHT = 2
_NO_START = np.iinfo(np.int32).min


@dataclasses.dataclass(frozen=True)
class Window:
    """A ref through which the steps use an array.

    Attributes:
        root: the memory that the body's ops name.
        block: the part of the array that is in the buffer, or None if the ref is the array itself.
        cells: how the array is cut so that each block is whole cells.
        place: gives the part of the array for a box of `root`. Without it, that is all of `block`.
        capacity: the bytes of a block, if a store of so many to `root` replaces all of it.
    """

    name: str
    location: Location | None
    root: Value
    block: Box | None = None
    cells: Sequence[Cells] = ()
    place: Callable[[Box], Box] | None = None
    capacity: int | None = None


class GuardWriter(Rewriter):
    """Copies the ops of a step, and lets each of `guards` add its own before them."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.guards: list[Guard] = []
        self._done: set[Hashable] = set()

    def rewrite_ops(self, ops: Sequence[Op]) -> None:
        outer, self._done = self._done, set(self._done)
        super().rewrite_ops(ops)
        self._done = outer

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        for guard in self.guards:
            guard.before(op)
        return self.copy(op, operands)

    def is_first(self, *task: Hashable) -> bool:
        """Whether the step may get here without having done `task`, which then counts as done."""
        is_new = task not in self._done
        self._done.add(task)
        return is_new

    def box_of(self, op: Op, view: Value) -> Box:
        """What `op` touches through `view`, as a box of its root."""
        (new,) = self.lookup([view])
        if not isinstance(op, AccessOp):
            return in_root(self, new, whole_box(self, new))
        index = Access.unpack(self.lookup(op.operands), op.params).index
        return in_root(self, new, selected_box(self, new, index))


class Guard:
    """One check. Its methods append ops: to the given builder, or else to the step's `writer`."""

    def __init__(self, writer: GuardWriter) -> None:
        self.writer = writer

    def start(self, builder: Importer) -> None:
        """Before the first step."""

    def before_step(self) -> None:
        pass

    def before(self, op: Op) -> None:
        pass

    def after_step(self) -> None:
        pass

    def finish(self, builder: Importer) -> None:
        """After the last step."""


def forbid(builder: Importer, condition: Value, message: str, location: Location | None) -> None:
    """Stops the kernel if `condition` holds, whether or not debug checks are enabled."""
    outer, builder.location = builder.location, location or builder.location
    holds = builder.apply(lax.bitwise_not, condition)
    builder.add("debug_check", [holds], (), {"message": message, "enabled": True})
    builder.location = outer


@contextmanager
def only_when(builder: Importer, condition: Value) -> Iterator[None]:
    with builder.region() as taken:
        yield
    if taken.ops:
        builder.add("cond", [condition], (), regions=[Region((), [], ()), taken])


def overwrites(op: Op, window: Window) -> bool:
    """Whether `op` replaces all of the window's block, whatever that held."""
    if isinstance(op, StoreOp) and not (op.is_masked or op.static_index.has_arrays):
        ref, shape = op.ref, op.static_index.shape
    elif isinstance(op, DmaStartOp) and not op.adds and op.device is None and op.core is None:
        ref, shape = op.destination, op.destination.shape
    else:
        return False
    has_arrays = any(isinstance(x, RefIndexOp) and x.static_index.has_arrays for x in ref.views)
    if ref.root is not window.root or None in shape or has_arrays:
        return False
    return int(np.prod(shape)) * ref.dtype.itemsize == window.capacity


def _views_of(root: Value, views: Sequence[Value]) -> list[Value]:
    return [view for view in views if view.root is root]


class _Flag:
    """A bool in SMEM."""

    def __init__(self, ref: Value) -> None:
        self._access = Access(ref, Index((Point(0),)))

    def get(self, builder: Importer) -> Value:
        return builder.apply(lax.ne, builder.load(self._access), 0)

    def set(self, builder: Importer, value: Value | bool) -> None:
        if isinstance(value, bool):
            builder.store(self._access, builder.constant(value, np.int32))
        else:
            builder.store(self._access, builder.convert(value, np.int32))


class _Visits:
    """Tells the first step of each visit from the others."""

    def __init__(self, window: Window, allocate: Allocator) -> None:
        assert window.block is not None
        self._block = [x for x in flat(window.block) if x.constant is None]
        self._last = allocate(f"the last block of {window.name}", max(len(self._block), 1))

    def start(self, builder: Importer) -> None:
        builder.call(fill, self._last, value=_NO_START)

    def is_new(self, builder: Importer) -> Value:
        return builder.apply(_exchange, self._last, *self._block or [builder.constant(0, np.int32)])


def _exchange(ref: Any, *values: Any) -> Any:
    """Stores `values`, and says whether any is not what was there."""
    changes = [ref[number] != value for number, value in enumerate(values)]
    for number, value in enumerate(values):
        ref[number] = value
    return functools.reduce(jnp.logical_or, changes)


class _RecordingGuard(Guard):
    """Records what is written through `written`, in the cells of the window `cut_by`.

    If blocks are read back from the array, only the writes that may not have arrived are kept.
    """

    def __init__(
        self,
        writer: GuardWriter,
        allocate: Allocator,
        written: Window,
        cut_by: Window,
        message: str,
        is_read_back: bool = False,
    ) -> None:
        super().__init__(writer)
        assert cut_by.block is not None
        self._written, self._writing_roots = written, [written.root]
        name = f"the record of writes to {written.name}"
        room = functools.partial(allocate, name)
        self.record = (
            RecentRecord(_STEPS_IN_FLIGHT, cut_by.block, room)
            if is_read_back
            else Record(cut_by.cells, cut_by.block, room)
        )
        self._has_written = _Flag(allocate(f"whether a step wrote {written.name}", 1))
        self.message = message
        if not self.record.is_exact:
            self.message += (
                f" An array of over {MOST_CELLS} blocks must also be written in ascending or "
                "descending order."
            )

    def start(self, builder: Importer) -> None:
        self.record.clear(builder)
        self._has_written.set(builder, False)

    def before(self, op: Op) -> None:
        writer, written = self.writer, self._written
        for view in (x for x in op.writes if x.root in self._writing_roots):
            if written.block is None:
                assert written.place is not None
                self.record.add(writer, written.place(writer.box_of(op, view)))
            elif writer.is_first(self, "write"):
                self._has_written.set(writer, True)

    def after_step(self) -> None:
        if self._written.block is not None:
            with only_when(self.writer, self._has_written.get(self.writer)):
                self.record.add(self.writer, self._written.block)
                if isinstance(self.record, Record):  # The other kind needs the box at every step.
                    self._has_written.set(self.writer, False)


class ReturnGuard(_RecordingGuard):
    """Stops a step that reads a stale buffer, and a visit that would write one back.

    Args:
        is_written_back: false for an input, whose buffer is dropped.
        alias: the ref of an aliased input with the same blocks, which holds what the buffer held
            when the step began. Each visit starts from a copy of it, so only the latest writes
            can be missing.
    """

    def __init__(
        self,
        writer: GuardWriter,
        allocate: Allocator,
        window: Window,
        message: str,
        is_written_back: bool,
        alias: Value | None = None,
    ) -> None:
        super().__init__(writer, allocate, window, window, message, alias is not None)
        self._window, self._alias, self._is_written_back = window, alias, is_written_back
        self._writing_roots += [alias] if alias else []
        self._visits = _Visits(window, allocate)
        self._is_stale = _Flag(allocate(f"whether {window.name} is stale", 1))

    def start(self, builder: Importer) -> None:
        super().start(builder)
        self._visits.start(builder)
        self._is_stale.set(builder, False)

    def before_step(self) -> None:
        writer, block = self.writer, self._window.block
        assert block is not None
        with only_when(writer, self._visits.is_new(writer)):
            self.finish(writer)
            self._is_stale.set(writer, self.record.meets(writer, block))
            self._has_written.set(writer, False)
        if isinstance(self.record, RecentRecord):
            self.record.begin_step(writer)
        self._began_stale = self._is_stale.get(writer)

    def before(self, op: Op) -> None:
        writer = self.writer
        if self._alias and _views_of(self._alias, op.reads) and writer.is_first(self, "alias"):
            forbid(writer, self._began_stale, self.message, op.location)
        if _views_of(self._window.root, op.reads) and writer.is_first(self, "fresh"):
            forbid(writer, self._is_stale.get(writer), self.message, op.location)
        if overwrites(op, self._window) and writer.is_first(self, "fresh"):
            self._is_stale.set(writer, False)
        super().before(op)

    def finish(self, builder: Importer) -> None:
        if self._is_written_back:
            forbid(builder, self._is_stale.get(builder), self.message, self._window.location)


class AliasGuard(_RecordingGuard):
    """Stops a read through `source` of what was written through `output`, another ref to its array.

    At least one of the two has blocks, and the boxes of both are given in the array of that one.
    """

    def __init__(
        self, writer: GuardWriter, allocate: Allocator, source: Window, output: Window, message: str
    ) -> None:
        cut_by = source if output.block is None else output
        super().__init__(writer, allocate, output, cut_by, message)
        self._source = source

    def before_step(self) -> None:
        writer, block = self.writer, self._source.block
        self._may_be_stale = None if block is None else self.record.meets(writer, block)

    def before(self, op: Op) -> None:
        writer, source = self.writer, self._source
        for view in _views_of(source.root, op.reads):
            if self._may_be_stale is None:
                self._check(op, view)
            elif source.place is not None:
                with only_when(writer, self._may_be_stale):
                    self._check(op, view)
            elif writer.is_first(self, "read"):
                forbid(writer, self._may_be_stale, self.message, op.location)
        super().before(op)

    def _check(self, op: Op, view: Value) -> None:
        assert self._source.place is not None
        box = self._source.place(self.writer.box_of(op, view))
        forbid(self.writer, self.record.meets(self.writer, box), self.message, op.location)


class OverlapGuard(_RecordingGuard):
    """Stops a block of the output `other` that meets one written through `output`, of one array.

    The two have copies of their own, which may arrive in either order.
    """

    def __init__(
        self, writer: GuardWriter, allocate: Allocator, other: Window, output: Window, message: str
    ) -> None:
        super().__init__(writer, allocate, output, output, message)
        self._other = other

    def after_step(self) -> None:
        super().after_step()
        assert self._other.block is not None
        meets = self.record.meets(self.writer, self._other.block)
        forbid(self.writer, meets, self.message, self._other.location)


class FlightGuard(Guard):
    """Stops a visit whose block overlaps one that may still be on its way back to the array.

    Args:
        visits: how many of the latest blocks can be on their way.
        steps: for how many steps after its visit a block can be, or None if there is no limit.
    """

    def __init__(
        self,
        writer: GuardWriter,
        allocate: Allocator,
        window: Window,
        message: str,
        visits: int,
        steps: int | None,
    ) -> None:
        super().__init__(writer)
        assert window.block is not None
        self._window, self._message, self._steps = window, message, steps
        self._block, self._visits = flat(window.block), _Visits(window, allocate)
        self._latest = allocate(
            f"the latest blocks of {window.name}", visits * (len(self._block) + 1)
        )
        self._clock = allocate(f"the steps of {window.name}", 1)

    def start(self, builder: Importer) -> None:
        self._visits.start(builder)
        builder.call(fill, self._latest, value=0)
        builder.call(fill, self._clock, value=0)

    def before_step(self) -> None:
        writer = self.writer
        operands = self._latest, self._clock, self._visits.is_new(writer), *self._block
        clashes = writer.apply(_enter_step, *operands, steps=self._steps)
        forbid(writer, clashes, self._message, self._window.location)


def _enter_step(latest: Any, clock: Any, is_new: Any, *block: Any, steps: int | None) -> Any:
    """`latest` has a row for each visit, the newest first: its last step, and then its box."""
    width, now = len(block) + 1, clock[0]
    old = [latest[number] for number in range(latest.shape[0])]
    clashes = jnp.bool_(False)
    for row in range(0, len(old), width):
        is_recent = True if steps is None else now - old[row] <= steps
        clashes |= is_recent & overlap(old[row + 1 : row + width], block)

    @when(is_new)
    def _() -> None:
        for number, value in enumerate([now, *block, *old[:-width]]):
            latest[number] = value

    latest[0], clock[0] = now, now + 1
    return is_new & clashes
