"""Traces a flattened kernel as plain JAX. Refs become arrays that loops and branches carry.

XLA updates an array in place only if it can see that every read of the old contents comes
first, and it copies whatever a nested conditional returns. Either would copy a whole array at
each step. So the evaluator threads `clock` through the kernel: a zero that XLA cannot predict.
Reads of a large array produce it, and writes add it to their index.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...lowering.analysis.accesses import axes_that_may_leave
from ...lowering.analysis.forms import Forms
from ...lowering.emission import emit_op
from ...lowering.ir import (
    AccessOp,
    IndexedOp,
    Kernel,
    Op,
    RefBitcastOp,
    RefIndexOp,
    RefPadOp,
    RefTransposeOp,
    Region,
    Value,
    ViewOp,
)
from ...lowering.ir.indexing import Access, Dim, Index, Range
from ..devices.mailbox import Mailbox
from ..devices.remote import connected_devices
from . import memory
from .memory import Selection
from .windows import own_copy

# Copying an array is harmless if it has at most this many elements, or this many times what is
# written to it.
_SMALL_ARRAY = 2048
_SMALL_RATIO = 4

State = tuple[Any, list[Any]]


def large_refs(kernel: Kernel) -> set[Value]:
    """The written refs that must never be copied."""
    large = set()
    for op in kernel.body.walk():
        if isinstance(op, AccessOp) and op.writes:
            written = math.prod(op.static_index.shape)
            if op.ref.root.size > max(_SMALL_ARRAY, _SMALL_RATIO * written):
                large.add(op.ref.root)
    return large


class Evaluator:
    """The `context` of the CPU's emitters, whose operands are JAX arrays.

    Attributes:
        arrays: the present contents of each buffer and allocation.
        point: the index along each grid axis.
        sizes: the size of each grid axis.
    """

    def __init__(self, kernel: Kernel, filler: Callable[[Value], Any], sizes: Sequence[Any]):
        self.kernel, self.filler, self.sizes = kernel, filler, sizes
        self.arrays: dict[Value, Any] = {}
        self.point: list[Any] = [np.int32(0)] * len(kernel.grid)
        self.clock: Any = lax.optimization_barrier(np.int32(0))
        self.mailbox = Mailbox(connected_devices(kernel))
        self.forms, self.large = Forms(kernel), large_refs(kernel)
        self.used = {x for op in kernel.body.walk() for x in op.operands}
        self.used |= {x for op in kernel.body.walk() for r in op.regions for x in r.results}
        self._values: dict[Value, Any] = {}
        # The refs whose contents may be a reshape of another array: see `own_copy`.
        self._borrowed = kernel.body.refs_read() - self.large

    def run(self, region: Region, args: Sequence[Any] = ()) -> list[Any]:
        values = self._values
        values.update(zip(region.args, args))
        for op in region.ops:
            operands = [x if x.is_ref else values[x] for x in op.operands]
            results = emit_op(self, op, operands, "the CPU", lambda value: value.type)
            values.update(zip(op.results, results))
        return [values[result] for result in region.results]

    def run_pinned(self, region: Region, counter: Any) -> list[Any]:
        """Runs the body of a loop, out of which XLA would move all that does not need `counter`."""
        own = {x for op in region.walk() for x in op.results}
        own.update(x for op in region.walk() for inner in op.regions for x in inner.args)
        used = dict.fromkeys(x for op in region.walk() for x in op.operands if x not in own)
        captured = {x: self._values[x] for x in used if x.ndim and not x.is_ref}
        written = region.refs_written()
        read = {x: self.arrays[x] for x in used if x in self.arrays and x not in written}
        values, arrays, _ = lax.optimization_barrier(
            (list(captured.values()), list(read.values()), counter)
        )
        self._values.update(zip(captured, values))
        self.arrays.update(zip(read, arrays))
        results = self.run(region)
        self._values.update(captured)
        return results

    # Control flow

    def changed_by(self, regions: Iterable[Region]) -> list[Value]:
        """The live refs that `regions` write."""
        written = {ref for region in regions for ref in region.refs_written()}
        return [ref for ref in self.arrays if ref in written]

    def capture(self, refs: Sequence[Value]) -> State:
        return self.clock, [self.arrays[ref] for ref in refs]

    def restore(self, refs: Sequence[Value], state: State) -> None:
        self.clock = state[0]
        self.arrays.update(zip(refs, state[1]))
        self._borrowed -= {*refs}

    def threaded(self, refs: Sequence[Value], fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as a pure function, which also takes and returns the state of `refs`."""

        def pure(state: State, *args: Any) -> tuple[State, Any]:
            outer, clock = dict(self.arrays), self.clock
            self.restore(refs, state)
            results = fn(*args)
            state = self.capture(refs)
            self.arrays, self.clock = outer, clock
            return state, results

        return pure

    def repeat(
        self, refs: Sequence[Value], lower: Any, upper: Any, body: Callable[..., Any], carry: Any
    ) -> Any:
        """Runs `carry = body(i, carry)` for each i from `lower` to `upper`."""
        step = self.threaded(refs, body)

        def advance(loop: Any) -> Any:
            counter, state, carry = loop
            return counter + 1, *step(state, counter, carry)

        start = lower, self.capture(refs), carry
        _, state, carry = lax.while_loop(lambda loop: loop[0] < upper, advance, start)
        self.restore(refs, state)
        return carry

    def after(self, value: Any) -> Any:
        """Computes `value()` now, and makes later writes and host calls wait for it."""
        result, self.clock = lax.cond(
            self.clock == 0,
            lambda: (value(), np.int32(0)),
            lambda: (jnp.zeros_like(value()), np.int32(1)),  # Never taken.
        )
        return result

    # Memory

    def selection(self, op: IndexedOp, access: Access) -> Selection:
        unproved = axes_that_may_leave(op.access)
        inside = tuple(axis not in unproved for axis in range(access.ref.ndim))
        return Selection(access.index, inside, self.filler(access.ref))

    def load(self, ref: Value, selection: Selection) -> Any:
        def fetch() -> Any:
            return memory.read(self._contents(ref), selection)

        return self.after(fetch) if ref.root in self.large else fetch()

    def update(self, ref: Value, selection: Selection, change: Callable[..., Any]) -> None:
        """Replaces the contents of `ref` with `change(contents, selection)`."""
        contents, is_whole = self._contents(ref), selection.index.is_whole(ref.shape)
        if not is_whole and (ref.root in self._borrowed or ref is not ref.root):
            contents = own_copy(contents)
        self._borrowed.discard(ref.root)
        if is_whole or ref is not ref.root:
            self._borrowed.add(ref.root)
        if ref.root in self.large and selection.index.dims:
            selection = dataclasses.replace(selection, index=_delayed(selection.index, self.clock))
        self._replace(ref, change(contents, selection))

    def _view_selection(self, view: IndexedOp) -> Selection:
        operands = [x if x.is_ref else self._values[x] for x in view.operands]
        return self.selection(view, Access.unpack(operands, view.params))

    def _contents(self, ref: Value) -> Any:
        if ref in self.arrays:
            return self.arrays[ref]
        view = ref.producer
        assert isinstance(view, ViewOp)
        parent = view.parent
        if isinstance(view, RefIndexOp):
            return memory.read(self._contents(parent), self._view_selection(view))
        return _as_type_of(self._contents(parent), ref, view, self.filler(ref))

    def _replace(self, ref: Value, contents: Any) -> None:
        while ref not in self.arrays:
            view = ref.producer
            assert isinstance(view, ViewOp)
            ref = view.parent
            if isinstance(view, RefIndexOp):
                contents = memory.write(self._contents(ref), self._view_selection(view), contents)
            else:
                contents = _as_type_of(contents, ref, view, self.filler(ref))
        self.arrays[ref] = contents


def _delayed(index: Index, clock: Any) -> Index:
    """The same index, which XLA cannot compute before it has the `clock`."""
    first = index.dims[0]
    if isinstance(first, Range):
        moved: Dim = Range(first.start + clock, first.size, first.stride)
    else:
        moved = type(first)(first.start + clock)
    return dataclasses.replace(index, dims=(moved, *index.dims[1:]))


def _as_type_of(array: Any, ref: Value, view: Op, filler: Any) -> Any:
    """Takes contents across `view`, in whichever direction ends at `ref`."""
    if isinstance(view, RefBitcastOp):
        return memory.reinterpret(array, ref.dtype, ref.shape)
    if isinstance(view, RefTransposeOp):
        permutation = view.permutation
        return lax.transpose(
            array, permutation if ref.producer is view else np.argsort(permutation)
        )
    if isinstance(view, RefPadOp):
        return lax.pad(
            array, filler, [(0, new - old, 0) for new, old in zip(ref.shape, array.shape)]
        )
    return array.reshape(ref.shape)
