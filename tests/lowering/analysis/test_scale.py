"""Huge grids, long kernels and deep nests get their verdicts, with no deep recursion.

To see the time and memory that each takes: `python -m tests.lowering.analysis.test_scale`.
"""

import time
import tracemalloc

import pytest

from minipallas.lowering.analysis.dependence import Dependences
from minipallas.lowering.ir.indexing import Index, Point, Range
from minipallas.lowering.passes.simplification import simplify
from tests.lowering.analysis.drafts import INT32, Draft


def hashed(draft, x, rounds):
    for _ in range(rounds):
        x = draft.op("mul", draft.op("xor", x, draft.op("shift_right_logical", x, 13)), 0x5BD1E995)
    return x


def update(draft, ref, position):
    index = Index((Point(position),))
    draft.access("store", ref, index, [draft.op("add", draft.access("load", ref, index), 1)])


def huge_grid(size=2**30):
    draft = Draft([size])
    output = draft.whole("output", (size,))
    scrambled = lambda: draft.op("xor", draft.grid_query("program_id", 0), 5)
    return draft.kernel(lambda: update(draft, output, scrambled()))


def unrolled_output(count=1000):
    draft = Draft([2**16])
    output = draft.whole("output", (2**16 * count,))

    def body():
        start = draft.op("mul", draft.grid_query("program_id", 0), count)
        for offset in range(count):
            update(draft, output, draft.op("add", start, offset))

    return draft.kernel(body)


def unrolled_scratch(count=1000, is_guarded=False, reads_all=False):
    draft = Draft([2**16])
    scratch = draft.whole("scratch", (count, 8))
    rows = [Index((Point(row), Range(0, 8))) for row in range(count)]

    def each(fn):
        i = draft.grid_query("program_id", 0)
        for number, row in enumerate(rows):
            if is_guarded:
                draft.branch(draft.op("gt", i, number), lambda: None, lambda: fn(row) and None)
            else:
                fn(row)

    def body():
        each(lambda row: draft.access("store", scratch, row, [draft.full((8,), 0, INT32)]))
        if reads_all:
            draft.access("load", scratch)
        else:
            each(lambda row: draft.access("load", scratch, row))

    return draft.kernel(body)


def unrolled_accumulator(count=1000):
    draft = Draft([2**8, 2**8])
    scratch = draft.whole("scratch", (count,))

    def body():
        clear = lambda: draft.access("store", scratch, None, [draft.full((count,), 0, INT32)])
        draft.branch(draft.op("eq", draft.grid_query("program_id", 1), 0), lambda: None, clear)
        for position in range(count):
            update(draft, scratch, position)

    return draft.kernel(body)


def unrolled_scatter(count=1000):
    draft = Draft([2**16])
    table, output = draft.whole("input", (count,)), draft.whole("output", (2**16,))

    def body():
        for row in range(count):
            start = draft.access("load", table, Index((Point(row),)))
            update(draft, output, draft.op("add", start, draft.grid_query("program_id", 0)))

    return draft.kernel(body)


def hash_chain(rounds=3334):
    draft = Draft([2**20])
    output = draft.whole("output", (256,))
    position = lambda: draft.op(
        "and", hashed(draft, draft.grid_query("program_id", 0), rounds), 255
    )
    return draft.kernel(lambda: update(draft, output, position()))


def chain_of_conditions(length=2500):
    draft = Draft([2**20])
    scratch = draft.whole("scratch", (1,))

    def body():
        i = draft.grid_query("program_id", 0)
        a, b = draft.op("gt", i, 0), draft.op("lt", i, 2**19)
        for number in range(length):
            a, b = draft.op("and", a, b), draft.op("and", a, draft.op("ne", i, number))
        draft.branch(a, lambda: None, lambda: update(draft, scratch, 0))

    return draft.kernel(body)


def nested_loops(role="output", depth=20):
    draft = Draft([2**10])
    ref = draft.whole(role, (2**30,))
    zero, two = (lambda n=n: draft.constant(n, INT32) for n in (0, 2))

    def nest(level, position, carried):
        if level == depth:
            draft.access("store", ref, Index((Point(position),)), [carried])
            return [draft.access("load", ref, Index((Point(draft.op("xor", position, 1)),)))]
        doubled = draft.op("mul", position, 2)
        inner = lambda k, x: nest(level + 1, draft.op("add", doubled, k), x)
        return draft.loop(zero(), two(), [carried], inner)

    return draft.kernel(lambda: nest(0, draft.grid_query("program_id", 0), zero()))


CASES = {
    "2**20 steps": (lambda: huge_grid(2**20), "UNKNOWN"),
    "2**30 steps": (huge_grid, "UNKNOWN"),
    "unrolled output": (unrolled_output, "INDEPENDENT"),
    "unrolled scratch": (unrolled_scratch, "INDEPENDENT"),
    "unrolled scratch, read whole": (lambda: unrolled_scratch(500, reads_all=True), "INDEPENDENT"),
    "unrolled scratch, guarded": (lambda: unrolled_scratch(is_guarded=True), "INDEPENDENT"),
    "unrolled accumulator": (unrolled_accumulator, "INDEPENDENT"),
    "unrolled scatter": (unrolled_scatter, "UNKNOWN"),
    "short hash": (lambda: hash_chain(7), "CARRIED"),
    "long hash": (hash_chain, "UNKNOWN"),
    "chain of conditions": (chain_of_conditions, "UNKNOWN"),
    "nested loops": (nested_loops, "UNKNOWN"),
    "nested loops, in scratch": (lambda: nested_loops("scratch"), "UNKNOWN"),
}


def verdict_of(kernel):
    return Dependences(simplify(kernel)).along(0).verdict.name


@pytest.mark.parametrize("name", CASES)
def test_a_large_kernel_gets_its_verdict(name):
    make, verdict = CASES[name]
    assert verdict_of(make()) == verdict


if __name__ == "__main__":
    for name, (make, _) in CASES.items():
        kernel, start = make(), time.process_time()
        verdict, seconds = verdict_of(kernel), time.process_time() - start
        tracemalloc.start()
        verdict_of(kernel)
        print(
            f"{name:32}{verdict:13}{seconds:6.2f} s{tracemalloc.get_traced_memory()[1] >> 20:6} MiB"
        )
        tracemalloc.stop()
