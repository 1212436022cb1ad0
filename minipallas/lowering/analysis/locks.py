"""Finds the memory that programs share safely because they agree on it through atomics.

A *lock* is an element on whose atomic update a program waits, in a loop, or branches. What the
program does from there until it next writes that element is its *critical section*. Sections of one
lock happen one at a time, in any order, as the atomics that begin them do.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..ir import AccessOp, AtomicCasOp, AtomicOp, CondOp, Op, Trait, Value, WhileOp
from .assumptions import Assumptions
from .footprints import Footprint, Footprints
from .linear import Computed, Lane, Linear, Opaque
from .overlap import step_distances
from .variation import Causes, deciders


class Section(NamedTuple):
    """`acquire` takes the lock, on which `choice` waits or branches. It is held for `ops`."""

    acquire: Footprint
    choice: Op
    ops: frozenset[Op]


class Locks:
    def __init__(self, footprints: Footprints) -> None:
        self._footprints, self._ops = footprints, list(footprints.kernel.body.walk())
        roots = (op.operand.root for op in self._ops if op.has(Trait.ATOMIC))
        self._atomic_memories = list(dict.fromkeys(footprints.memory.get(x, x) for x in roots))

    @functools.cached_property
    def _decisions(self) -> list[tuple[Op, Value]]:
        """Each loop or branch that an atomic's result may decide, with that atomic's memory."""
        choices = (op for op in self._ops if isinstance(op, WhileOp | CondOp))
        return [
            (op, memory)
            for op in (choices if self._atomic_memories else ())
            for memory in self._atomic_memories
            if memory in self._footprints.variation.of(deciders(op))
        ]

    @functools.cached_property
    def sections(self) -> list[Section]:
        return [x for op, memory in self._decisions for x in self._section_after(op, memory)]

    def _section_after(self, choice: Op, lock: Value) -> Iterator[Section]:
        inside = {op for region in choice.regions for op in region.walk()}
        numbers = {op: number for number, op in enumerate(self._ops)}
        writes = [(numbers[x.op], x) for x in self._footprints.of(lock) if x.op and x.writes]
        if isinstance(choice, WhileOp):
            first = max([numbers[choice], *map(numbers.__getitem__, inside)]) + 1
            attempts = [x for _, x in writes if x.op in inside and _exchanges(x.op)]
        else:
            first = numbers[choice] + 1
            attempts = [x for number, x in writes if number < first and _exchanges(x.op)]
        if not attempts:
            return
        # The lock's memory may hold other things too, such as a count of its holders.
        later = [(number, x) for number, x in writes if number >= first]
        releases = [pair for pair in later if pair[1].spans == attempts[-1].spans]
        if releases:
            ops = self._ops[first : releases[0][0] + 1]
            if isinstance(choice, CondOp):
                ops = list(self._once_taken(choice, attempts[-1].op).intersection(ops))
            yield Section(attempts[-1], choice, frozenset(ops))

    def _once_taken(self, branch: CondOp, attempt: Any) -> set[Op]:
        """The ops of the regions that run only if `attempt` has found its lock free."""
        forms, found = self._footprints.forms, set[Op]()
        # A free lock holds what a compare-and-swap expects, and not what either kind writes.
        old, values = forms.of(attempt.result), list(map(forms.of, attempt.access.values))
        signs = [(forms.compare("eq", old, x), int(x is not values[-1])) for x in values]
        for number, region in enumerate(branch.regions):
            known = Assumptions().given([(forms.of(branch.index), number)])
            if known is None or any(map(known.imply, signs)):
                found.update(region.walk())
        return found

    @functools.cached_property
    def after_a_signal(self) -> set[Op]:
        """The ops that run only once the program has learnt how far others have come.

        It learns that from an atomic, or from memory under a lock. Taking a lock tells it nothing.
        """
        held = {view.root for x in self.sections for op in x.ops for view in op.writes}
        signals = {*self._atomic_memories, *(self._footprints.memory.get(x, x) for x in held)}
        acquires, found = {section.acquire.op for section in self.sections}, set[Op]()
        on_locks = {section.choice for section in self.sections}
        for number, choice in enumerate(self._ops if signals else ()):
            if not isinstance(choice, WhileOp | CondOp) or choice in on_locks:
                continue
            inside = {op for region in choice.regions for op in region.walk()}
            causes = self._footprints.variation.of(deciders(choice))
            if not signals.isdisjoint(causes) and acquires.isdisjoint(inside):
                found.update(self._ops[number:] if isinstance(choice, WhileOp) else inside)
        return found

    def lock_of(self, op: Op | None) -> Footprint | None:
        """The access that took the outermost lock which is held at `op`."""
        return next((x.acquire for x in self.sections if op in x.ops), None)

    def is_spun_on(self, memory: Value) -> bool:
        """Whether `memory` is a lock, or is updated by a loop that tries until a swap succeeds.

        Plain reads of it are then guesses, which the swap confirms.
        """
        uses = self._footprints.of(memory)
        is_tried = any(isinstance(op, WhileOp) and x is memory for op, x in self._decisions)
        is_tried |= any(x.acquire.memory is memory for x in self.sections)
        stores = (x for x in uses if x.writes and not x.commutes)
        has_swaps = any(_exchanges(x.op) for x in uses)
        return is_tried and has_swaps and all(self.lock_of(x.op) for x in stores)

    def protects(self, memory: Value, axis: int) -> bool:
        """Whether steps along `axis` may use `memory` together, because they take turns at it."""
        uses = self._footprints.of(memory)
        if not self._atomic_memories or not uses:
            return False
        if self.is_spun_on(memory) or (len(uses) == 1 and self._has_a_ticket(uses[0])):
            return True
        locks = [self.lock_of(use.op) for use in uses]
        return len({lock and lock.memory for lock in locks}) == 1 and all(
            lock is not None and self._may_exclude(lock, use, axis)
            for lock, use in zip(locks, uses)
        )

    def _may_exclude(self, lock: Footprint, use: Footprint, axis: int) -> bool:
        """Whether steps that share an element can be taken to share its lock.

        They cannot if each has a lock of its own, or if the lock moves while the element stays.
        """
        distances = step_distances(self._footprints, lock, lock)
        is_own = distances is None or distances[axis] == (0, 0)
        return not is_own and (axis not in self._moves(lock) or axis in self._moves(use))

    def _moves(self, use: Footprint) -> Causes:
        of_form = self._footprints.variation.of_form
        return frozenset().union(*(of_form(span.start) for span in use.spans))

    def _has_a_ticket(self, store: Footprint) -> bool:
        """Whether a store goes to the room that an `atomic_add` to a counter has reserved."""
        if store.reads or not isinstance(store.op, AccessOp) or store.op.ref is not store.ref:
            return False
        if any(span.start.terms for span in store.block):
            return False
        for dim in store.op.access.index.dims:
            start = _before_wrapping(self._footprints.forms.of(dim.start))
            rest = start.without(*(atom for atom in start.terms if isinstance(atom, Lane)))
            tickets = [x.value for x in rest.terms if isinstance(x, Opaque)]
            if len(rest.terms) != 1 or not tickets or tickets[0].ndim:
                continue
            op, (low, high) = tickets[0].producer, (start - rest).bounds
            if not isinstance(op, AtomicOp) or op.kind != "add" or op.is_masked:
                continue
            counter = self._footprints.of(self._footprints.memory.get(op.ref.root, op.ref.root))
            room = (op.access.values[0].constant or 0) * max(rest.terms.values())
            if (
                len(counter) == 1
                and not self._moves(counter[0])
                and room >= high - low + dim.extent
            ):
                return True
        return False


def _before_wrapping(index: Linear) -> Linear:
    """An index as the user wrote it, before a negative one was made to count from the end."""
    atom = index.atom
    if isinstance(atom, Computed) and atom.name == "select_n" and len(atom.args) == 3:
        is_negative, written, _ = atom.args
        test = is_negative.atom
        if isinstance(test, Computed) and test.name == "lt" and test.args[0] == written:
            return written
    return index


def _exchanges(op: Op | None) -> bool:
    return isinstance(op, AtomicCasOp) or (isinstance(op, AtomicOp) and op.kind == "xchg")
