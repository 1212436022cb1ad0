"""Says of each axis of the grid whether its steps depend on each other through memory.

Steps depend on each other if they touch one element and one of them writes it. There are three
exceptions. Updates, such as atomic sums, commute with each other. Steps that write the same values
to the same places, which nothing reads, can run in any order. And each step can have scratch of
its own, so there only a read of what another step wrote counts.

The programs of any set of independent axes may run together, each with its own scratch, while each
runs the other axes in order.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from ..ir import AccessOp, AtomicCasOp, ForeignOp, Kernel, Op, Trait, Value
from .coverage import is_written_first
from .footprints import Footprint, Footprints, Place, Span, without_repeats
from .linear import Linear
from .overlap import step_distances
from .replay import Replay, is_known, known_counters, replay
from .variation import Causes, may_change_along

# More footprints than this are not compared in pairs.
_MOST_COMPARED = 48


class Verdict(enum.Enum):
    INDEPENDENT = "no two steps that differ along the axis depend on each other"
    CARRIED = "two clash in memory, if the data lets their accesses run"
    UNKNOWN = "neither was proved"


@dataclasses.dataclass(frozen=True)
class Dependence:
    """If it is not independent, `footprint` is an access to blame, unless no memory is."""

    verdict: Verdict
    footprint: Footprint | None = None


_INDEPENDENT = Dependence(Verdict.INDEPENDENT)


class Dependences:
    """Everything is found when it is first asked for.

    A target whose updates are not atomic turns `updates_commute` off. An update then counts as a
    read and a write.
    """

    def __init__(self, kernel: Kernel, updates_commute: bool = True) -> None:
        self._updates_commute = updates_commute
        self.kernel, self.footprints = kernel, Footprints(kernel)
        self.memories = [x for x in self.footprints.written if self._outlives_a_step(x)]
        self._suspects = functools.cache(self._unproved_axes)
        self._replay = functools.cache(self._replay_grid)

    def along(self, axis: int) -> Dependence:
        found = [self.through(memory, axis) for memory in self.memories]
        if self.kernel.grid[axis].size not in (0, 1) and self.has_other_state:
            found.append(Dependence(Verdict.UNKNOWN))
        by_verdict = {each.verdict: each for each in reversed(found)}
        return by_verdict.get(Verdict.CARRIED) or by_verdict.get(Verdict.UNKNOWN, _INDEPENDENT)

    def through(self, memory: Value, axis: int) -> Dependence:
        if self.kernel.grid[axis].independent and not self._has_unsafe_updates(memory):
            return _INDEPENDENT
        suspect = self._suspects(memory).get(axis)
        if suspect is None or self._only_repeats(memory, axis):
            return _INDEPENDENT
        whole = self._replay(memory)
        if self.is_scratch(memory):
            possible, proved = _flows(whole, axis)
        else:
            possible = self._clashes(whole, axis, np.ones_like(whole.certain))
            proved = self._clashes(whole, axis, whole.certain)
        if whole.complete and not possible.any():
            return _INDEPENDENT
        if proved.any():
            return Dependence(Verdict.CARRIED, whole.footprints[whole.source[proved.argmax()]])
        if not self.is_scratch(memory):
            for group in self._comparable(self.footprints.of(memory), axis):
                if witness := self._clash_on_a_line(group, axis):
                    return Dependence(Verdict.CARRIED, witness)
        return Dependence(Verdict.UNKNOWN, suspect)

    def is_scratch(self, memory: Value) -> bool:
        return self.footprints.buffers[memory].role == "scratch"

    def _has_unsafe_updates(self, memory: Value) -> bool:
        """Whether a transformation's proof may rest on updates that do not commute here."""
        if self._updates_commute or self.is_scratch(memory):
            return False
        return any(use.commutes for use in self.footprints.of(memory))

    def _value_causes(self, write: Footprint) -> Causes:
        """What the written value may change with."""
        assert write.op is not None
        if isinstance(write.op, AccessOp):
            return self.footprints.variation.of(write.op.access.values)
        return frozenset([write.memory])

    def _outlives_a_step(self, memory: Value) -> bool:
        return memory in self.footprints.buffers and memory.producer is None

    @functools.cached_property
    def has_other_state(self) -> bool:
        """Whether something other than memory, such as a generator's seed, outlives a step."""

        def keeps_state(op: Op) -> bool:
            return op.has(Trait.STATEFUL) or (op.effectful and isinstance(op, ForeignOp))

        return any(map(keeps_state, self.kernel.body.walk()))

    # Proofs

    def _unproved_axes(self, memory: Value) -> dict[int, Footprint]:
        """The axes that reasoning leaves in doubt, each with an access that it stumbled on."""
        uses = self.footprints.of(memory)
        axes = [axis for axis, size in enumerate(self.kernel.sizes) if size not in (0, 1)]
        if self.is_scratch(memory):
            return self._unproved_reads([x for x in uses if x.reads], axes)
        doubts = dict.fromkeys(axes, uses[0]) if uses else {}
        # Each of these is a proof of its own. The coarser ones have fewer pairs to compare.
        for merged in (self._as_blocks, _as_hulls, list):
            if doubts and len(group := merged(uses)) <= _MOST_COMPARED:
                found = self._unproved_pairs(group)
                doubts = {axis: found[axis] for axis in doubts if axis in found}
        return doubts

    def _as_blocks(self, uses: Sequence[Footprint]) -> list[Footprint]:
        """One footprint for each kind of access to each ref, which always takes all its block."""
        kinds = {(x.ref, x.writes, x.commutes): x for x in uses}
        whole = self.footprints.whole_block
        return [x.replace(local=whole(x.ref).local, place=Place()) for x in kinds.values()]

    def _unproved_pairs(self, uses: Sequence[Footprint]) -> dict[int, Footprint]:
        doubts: dict[int, Footprint] = {}
        for a, b in itertools.combinations_with_replacement(uses, 2):
            commute = self._updates_commute and a.commutes and b.commutes
            if (a.writes or b.writes) and not commute:
                for axis, distance in enumerate(step_distances(self.footprints, a, b) or ()):
                    if distance != (0, 0):
                        doubts.setdefault(axis, a if a.writes else b)
        return doubts

    def _unproved_reads(self, reads: Sequence[Footprint], axes: list[int]) -> dict[int, Footprint]:
        """The fewest last axes such that each read sees only writes of its own run along them."""
        doubts: dict[int, Footprint] = {}
        for read in without_repeats(reads):
            for axis in reversed(axes[: len(axes) - len(doubts)]):
                if is_written_first(self.footprints, read, list(doubts)):
                    break
                doubts[axis] = read
        return doubts

    def _only_repeats(self, memory: Value, axis: int) -> bool:
        """Whether nothing is read, and each index of `axis` makes the very same writes."""
        uses = self.footprints.of(memory)
        if any(use.reads for use in uses):
            return False
        causes = (self.footprints.causes(use) | self._value_causes(use) for use in uses)
        return not any(may_change_along(each, axis) for each in causes)

    # Witnesses

    def _replay_grid(self, memory: Value) -> Replay:
        return replay(self.footprints.of(memory), self.kernel.sizes)

    def _clashes(self, played: Replay, axis: int, among: np.ndarray) -> np.ndarray:
        """The writes `among` these to cells that steps at different indices of `axis` depend on."""
        shared = played.in_cells_with(played.changes(played.index(axis), among))
        commutes = played.where("commutes") & self._updates_commute
        return among & played.where("writes") & shared & played.in_cells_with(among & ~commutes)

    def _comparable(self, uses: Sequence[Footprint], axis: int) -> Iterator[list[Footprint]]:
        """Groups of accesses that share all that is unknown about them, now without it.

        What is unknown stays the same along `axis`, so it moves all the group's accesses alike.
        """
        groups: dict[Hashable, list[Footprint]] = collections.defaultdict(list)
        for use in uses:
            if (found := self._without_unknowns(use, axis)) is not None:
                groups[found[0]].append(found[1])
        return iter(groups.values())

    def _without_unknowns(self, use: Footprint, axis: int) -> tuple[Hashable, Footprint] | None:
        """What is unknown about `use`, and the rest. None if the former may change along `axis`."""
        variation, counters = self.footprints.variation, known_counters(use.place.loops)
        unknown: list[Linear] = []

        def known_part(span: Span) -> Span:
            terms = span.start.terms
            hidden = {x: c for x, c in terms.items() if not is_known(Linear.of(x), counters)}
            unknown.append(Linear(0, hidden))
            nearest = sum(c * min(max(0, x.bounds[0]), x.bounds[1]) for x, c in hidden.items())
            return dataclasses.replace(span, start=span.start.without(*hidden) + nearest)

        block, local = (tuple(map(known_part, spans)) for spans in (use.block, use.local))
        conditions = tuple(x for x in use.place.conditions if is_known(x[0], counters))
        assumed = frozenset(use.place.conditions).difference(conditions)
        loops = tuple(loop for loop in use.place.loops if loop.counter is not None)
        causes = [variation.of_form(form) for form in (*unknown, *(form for form, _ in assumed))]
        # An access that is the same at every step of a line clashes with itself, whatever it is.
        is_vague = not use.exact or loops != use.place.loops
        if is_vague:
            causes.append(self.footprints.causes(use))
        if any(may_change_along(each, axis) for each in causes):
            return None
        plain = use.replace(block=block, local=local, exact=True, place=Place(conditions, loops))
        return use if is_vague else (*unknown, assumed), plain

    def _clash_on_a_line(self, uses: Sequence[Footprint], axis: int) -> Footprint | None:
        """Looks along `axis` from the first corner of the grid, and from the last."""
        for corner in (0, -1):
            line = [
                size if number == axis else range(size or 1)[corner:][:1]
                for number, size in enumerate(self.kernel.sizes)
            ]
            played = replay(uses, line)
            if (clashes := self._clashes(played, axis, played.certain)).any():
                return uses[played.source[clashes.argmax()]]
        return None


def takes_locks(kernel: Kernel) -> bool:
    """Whether programs may order their own accesses, which this analysis does not follow."""
    atomics = (op for op in kernel.body.walk() if op.has(Trait.ATOMIC))
    return any(isinstance(op, AtomicCasOp) or op.params["kind"] == "xchg" for op in atomics)


def _as_hulls(uses: Sequence[Footprint]) -> list[Footprint]:
    """Merges the accesses that differ only by constants, as those of an unrolled loop do."""
    groups: dict[Hashable, list[Footprint]] = collections.defaultdict(list)
    for use in uses:
        variable = tuple(span.start - span.start.constant for span in use.local)
        groups[use.ref, use.writes, use.commutes, use.place.conditions, variable].append(use)

    def hull(*spans: Span) -> Span:
        start = min((span.start for span in spans), key=lambda form: form.constant)
        end = max(span.start.constant + span.extent for span in spans)
        return Span(start, end - start.constant)

    return [
        group[0].replace(local=tuple(map(hull, *(use.local for use in group))))
        for group in groups.values()
    ]


def _flows(played: Replay, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """The reads that may see, and those that do see, a write from another index of `axis`."""
    writes, index, numbers = played.where("writes"), played.index(axis), np.arange(played.cell.size)
    last = played.previous(writes)
    reads = played.where("reads") & (last >= 0)
    is_foreign = index[last] != index
    # A write that may not happen lets the ones before it show through.
    fresh = np.maximum.accumulate(np.where(writes & (played.certain | (last < 0)), numbers, -1))
    mixed = np.maximum.accumulate(np.where(played.changes(index, writes), numbers, -1))
    possible = reads & (is_foreign | (mixed > fresh)[last])
    return possible, reads & is_foreign & played.certain & played.certain[last]
