"""What is proved about random kernels holds for the elements that they really touch."""

import collections
import functools
import itertools

import pytest

from minipallas.lowering.analysis import index_maps, overlap, replay
from minipallas.lowering.analysis.coverage import is_filled, is_written_first
from minipallas.lowering.analysis.dependence import Dependences, Verdict
from minipallas.lowering.analysis.footprints import Footprints
from minipallas.lowering.analysis.variation import Variation
from minipallas.lowering.ir import Op, Value
from minipallas.lowering.ir.indexing import Gather, Index
from minipallas.lowering.ir.text import kernel_text
from minipallas.lowering.passes.simplification import simplify
from minipallas.lowering.rewriter import drop_dead_code
from tests.lowering.analysis.drafts import Draft, seed_ranges
from tests.lowering.analysis.random_accesses import random_accesses
from tests.lowering.analysis.reference import Undefined


@functools.lru_cache(maxsize=1024)
def case_and_runs(seed):
    case = random_accesses(seed)
    if seed % 2:
        case = case._replace(kernel=drop_dead_code(simplify(case.kernel)))
    return case, list(case.runs())


class Blame:
    """Prints the kernel if an assertion fails."""

    def __init__(self, seed):
        self.seed = seed

    def __repr__(self):
        print(kernel_text(case_and_runs(self.seed)[0].kernel))
        return f"seed {self.seed}"


def by_element(events):
    found = collections.defaultdict(list)
    for event in events:
        for element in set(event.elements):
            found[event.memory, element].append(event)
    return found.values()


def flows(events, axis):
    """Whether a read sees a write from another index of `axis`."""
    for uses in by_element(events):
        last = None
        for use in uses:
            if use.reads and last and last.point[axis] != use.point[axis]:
                return True
            last = use if use.writes else last
    return False


def clashes(events, axis):
    for uses in by_element(events):
        kinds = {(x.point[axis], x.writes, x.op.name in ("atomic", "addupdate")) for x in uses}
        for a, b in itertools.combinations(kinds, 2):
            if a[0] != b[0] and (a[1] or b[1]) and not (a[2] and b[2]):
                return True
    return False


def only_repeats(events, axis, size):
    """Whether nothing is read, and each index of `axis` makes the very same writes."""
    lines = [[] for _ in range(size)]
    for x in events:
        lines[x.point[axis]].append((x.point[:axis], x.point[axis + 1 :], x.elements, x.values))
    return not any(x.reads for x in events) and all(line == lines[0] for line in lines)


@seed_ranges(200)
@pytest.mark.parametrize(("most_touches", "most_unknown"), [(None, 0.05), (60, 0.2), (0, 0.2)])
def test_verdicts_are_true(seeds, most_touches, most_unknown, monkeypatch):
    """Also with a replay that stops early, and with none."""
    if most_touches is not None:
        monkeypatch.setattr(replay, "MOST_TOUCHES", most_touches)
    counts, missed = collections.Counter(), 0
    for seed in seeds:
        case, runs = case_and_runs(seed)
        dependences = Dependences(case.kernel)
        written = {x.memory for run in runs for x in run.events if x.writes}
        assert written <= set(dependences.memories), Blame(seed)
        axes = [axis for axis, size in enumerate(case.kernel.sizes) if size != 1]
        for memory, axis in itertools.product(dependences.memories if runs else (), axes):
            verdict, is_carried = dependences.through(memory, axis).verdict, []
            is_scratch = dependences.is_scratch(memory)
            for run in runs:
                events = [x for x in run.events if x.memory is memory]
                is_carried.append((flows if is_scratch else clashes)(events, axis))
                if verdict is Verdict.INDEPENDENT and is_carried[-1]:
                    assert only_repeats(events, axis, run.sizes[axis]), (Blame(seed), axis)
            is_longest = all(a or b == 4 for a, b in zip(case.kernel.sizes, runs[0].sizes))
            if verdict is Verdict.CARRIED and case.is_plain and is_longest:
                assert is_carried[0], (Blame(seed), memory.name, axis)
            counts[verdict] += 1
            missed += verdict is Verdict.UNKNOWN and not any(is_carried)
    total = counts.total()
    print({verdict.name: n for verdict, n in counts.items()}, "unproved independence:", missed)
    assert counts[Verdict.INDEPENDENT] > total / 4 and missed < total * most_unknown
    if most_touches is None:
        assert counts[Verdict.CARRIED] > total / 4 and counts[Verdict.UNKNOWN] < total / 5


@seed_ranges(200)
def test_independent_axes_can_run_together(seeds):
    tried = 0
    for seed in seeds:
        case, _ = case_and_runs(seed)
        dependences, sizes = Dependences(case.kernel), case.kernel.sizes
        free = [
            axis
            for axis, size in enumerate(sizes)
            if size != 1 and dependences.along(axis).verdict is Verdict.INDEPENDENT
        ]
        try:
            expected = case.run(0).results if free else None
        except Undefined:
            continue
        for axes in {tuple(free), tuple(free[:1]), tuple(free[1:])} - {()}:
            assert case.run(0, together=axes).results == expected, (Blame(seed), axes)
            tried += 1
    assert tried > len(seeds) / 4


def footprint_finder(footprints):
    @functools.cache
    def find(op, ref, writes):
        return next(x for x in footprints.through(ref) if x.op is op and x.writes == writes)

    return lambda event: find(event.op, event.ref, event.writes)


@seed_ranges(200)
def test_accesses_meet_only_where_they_may(seeds):
    names = "step_distances may_follow may_meet may_come_after".split()
    counts = collections.Counter()
    for seed in seeds:
        case, runs = case_and_runs(seed)
        footprints = Footprints(case.kernel)
        find, meetings = footprint_finder(footprints), set()
        distances, may_follow, may_meet, may_come_after = (
            functools.cache(functools.partial(getattr(overlap, name), footprints)) for name in names
        )
        for run in runs:
            groups = {tuple(map(id, uses)): uses for uses in by_element(run.events)}
            for uses in groups.values():
                places = [(find(x), x.point, x.rounds) for x in uses[:: 1 + len(uses) // 40]]
                meetings.update(itertools.combinations(places, 2))
        for (a, first, rounds), (b, second, later_rounds) in meetings:
            for pair, sign in (((a, b), 1), ((b, a), -1)):
                assert distances(*pair) is not None, Blame(seed)
                for (low, high), x, y in zip(distances(*pair), first, second):
                    assert low <= (y - x) * sign <= high, Blame(seed)
            if first != second:
                assert may_follow(a, b), Blame(seed)
                continue
            moved = (x[0] for x, y in zip(rounds, later_rounds) if x[0] is y[0] and x != y)
            loop = next(moved, None)
            assert may_meet(a, b, loop), Blame(seed)
            assert may_come_after(a, b) or (a.op is b.op and not loop), Blame(seed)
        for memory in footprints.written:
            for a, b in itertools.permutations(footprints.of(memory)[:4], 2):
                answers = distances(a, b), may_follow(a, b), may_meet(a, b), may_come_after(a, b)
                counts.update(["all", *(name for name, x in zip(names, answers) if not x)])
    assert all(counts[name] > counts["all"] / 15 for name in names), counts


@seed_ranges(200)
def test_what_is_proved_written_has_been(seeds):
    counts = collections.Counter()
    for seed in seeds:
        case, runs = case_and_runs(seed)
        footprints = Footprints(case.kernel)
        find = footprint_finder(footprints)
        for buffer in case.kernel.buffers[1:-1]:
            resting = index_maps.resting_axes(footprints, buffer)
            for axes in (resting[n:] for n in range(len(resting) + 1)):
                proved = functools.cache(lambda x: is_written_first(footprints, x, axes))
                fills = is_filled(footprints, footprints.whole_block(buffer.ref), axes)
                run_of = lambda point: tuple(x for i, x in enumerate(point) if i not in axes)
                truths = {}
                for run in runs:
                    written = collections.defaultdict(set)
                    for event in (x for x in run.events if x.ref is buffer.ref):
                        if event.reads:
                            is_true = written[run_of(event.point)].issuperset(event.elements)
                            truths[find(event)] = truths.get(find(event), True) and is_true
                        if event.writes:
                            written[run_of(event.point)].update(event.elements)
                    for point, (_, elements) in zip(run.points, run.blocks[buffer.ref]):
                        assert not fills or elements <= written[run_of(point)], Blame(seed)
                assert all(x or not proved(read) for read, x in truths.items()), Blame(seed)
                counts.update(true=sum(truths.values()), proved=sum(map(proved, truths)))
                counts.update(filled=fills)
    print(counts)
    assert counts["proved"] > counts["true"] * 0.6 and counts["filled"] > len(seeds) / 3


@seed_ranges(60)
def test_a_value_is_the_same_wherever_its_causes_are(seeds):
    repeats = 0
    for seed in seeds:
        case, _ = case_and_runs(seed)
        variation, seen = Variation(case.kernel), {}

        def observe(run, value):
            nonlocal repeats
            causes, rounds = variation.of([value]), dict(run.rounds)
            where = [rounds[x] for x in causes if isinstance(x, Op)]
            where += [run.point[x] for x in causes if isinstance(x, int)]
            if any(isinstance(x, Value) for x in causes):
                where.append(run.point)
            key, numbers = (value, *where), run.values[value].tolist()
            repeats += key in seen and bool(causes)
            assert seen.setdefault(key, numbers) == numbers, (Blame(seed), value.producer)

        try:
            case.run(0, observe=observe)
        except Undefined:
            continue
    assert repeats > 10 * len(seeds)


@seed_ranges(200)
def test_what_is_said_of_blocks_is_true(seeds):
    counts = collections.Counter()
    for seed in seeds:
        case, runs = case_and_runs(seed)
        footprints, is_static = Footprints(case.kernel), None not in case.kernel.sizes
        for buffer, run in itertools.product(case.kernel.buffers[1:3], runs):
            steps = list(zip(run.points, run.blocks[buffer.ref]))
            resting = index_maps.resting_axes(footprints, buffer)
            own = index_maps.has_a_block_for_each_run(footprints, buffer)
            overlaps = False
            for (p, (block, elements)), (q, (other, others)) in itertools.combinations(steps, 2):
                in_one_run = all(x == y or i in resting for i, (x, y) in enumerate(zip(p, q)))
                assert block == other or not in_one_run, Blame(seed)
                assert not own or in_one_run or elements.isdisjoint(others), Blame(seed)
                overlaps |= block != other and not elements.isdisjoint(others)
            if run is not runs[0] or not (is_static or max(run.sizes) == 4):
                continue
            visits = collections.Counter(x for x, _ in itertools.groupby(x[1][0] for x in steps))
            revisited = index_maps.revisited_block(footprints, buffer)
            found = index_maps.has_overlapping_blocks(footprints, buffer)
            if revisited is not None:
                again = (block for block, count in visits.items() if count > 1)
                matches = (all(x in (None, y) for x, y in zip(revisited, each)) for each in again)
                assert any(matches), Blame(seed)
            assert overlaps or not found, Blame(seed)
            if case.is_plain and is_static:
                assert (revisited is not None) == (visits.total() > len(visits)), Blame(seed)
                assert found == overlaps, Blame(seed)
            counts.update(revisited=revisited is not None, overlaps=found, own=own)
    assert min(counts.values()) > len(seeds) / 40, counts


def test_an_empty_index_array_writes_nothing():
    draft = Draft([2])
    scratch = draft.whole("scratch", (4,))

    def body():
        positions = draft.iota((4, 0), 0)
        draft.access("store", scratch, Index((Gather(positions),), (4, 0)), [positions])

    footprints = Footprints(draft.kernel(body))
    assert not is_filled(footprints, footprints.whole_block(scratch), [])
