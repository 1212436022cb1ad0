"""What is proved to be a multiple is one, when plain Python runs the same random program."""

import collections
import random

import numpy as np
from jax import lax

from minipallas.lowering.analysis.integers import known_multiple
from minipallas.lowering.ir import StoreOp
from minipallas.lowering.passes.simplification import simplify
from minipallas.mosaic.passes.carries import align_carries
from tests.helpers import i32
from tests.lowering.analysis.drafts import seed_ranges
from tests.lowering.analysis.traced import imported

FORMULAS = [
    lambda x, y, n: x,
    lambda x, y, n: x + n,
    lambda x, y, n: x + y,
    lambda x, y, n: x - y,
    lambda x, y, n: x * n,
    lambda x, y, n: x >> 1,
    lambda x, y, n: x & -n,
    lambda x, y, n: x // n * n,
    lambda x, y, n: x - x % n,
    lambda x, y, n: x - x % -n,
    lambda x, y, n: x - y % n,
    lambda x, y, n: x - (x & (n - 1)),
]
NUMBERS = [1, 3, 4, 8, 8, 12, 16, 128, 2**30]


def wrapped(x):
    return (x + 2**31) % 2**32 - 2**31 if isinstance(x, int) else x


def python_loop(kind, count, body, state):
    for _ in range(count):
        state = body(state)
    return state


def jax_loop(kind, count, body, state):
    if kind == "scan":
        return lax.scan(lambda state, _: (body(state), None), state, length=3)[0]
    if kind == "fori":
        return lax.fori_loop(0, count, lambda _, state: body(state), state)
    return lax.while_loop(lambda x: x[0] > 0, lambda x: (x[0] - 1, body(x[1])), (count, state))[1]


def program(seed, data, count, loop, note):
    """Nested loops over three integers. `note` is given each new value, with its place."""

    def block(place, state):
        rng, state = random.Random(f"{seed} {place}"), list(state)
        for step in range(3):
            here = (*place, step)
            if len(place) < 3 and rng.random() < 0.4:
                kind = rng.choice(["scan", "fori", "while"])
                times = 3 if kind == "scan" else count
                state = loop(kind, times, lambda state: block(here, state), state)
            else:
                x, y = rng.choice(state), rng.choice([*state, data])
                x = data if rng.random() < 0.15 else x
                state[rng.randrange(3)] = wrapped(rng.choice(FORMULAS)(x, y, rng.choice(NUMBERS)))
            for position, value in enumerate(state):
                note((*here, position), value)
        return state

    block((0,), [wrapped(data * 16), wrapped(data * 8), data - data % 4])


def proved_multiples(seed, prepare):
    places = {}

    def kernel(data, out):
        def note(place, value):
            out[places.setdefault(place, len(places))] = value

        program(seed, data[0], data[1], jax_loop, note)

    body = prepare(simplify(imported(kernel, i32(128), i32(2)))).body
    stores = [op.access for op in body.walk() if isinstance(op, StoreOp)]
    multiples = {x.index.dims[0].start: known_multiple(x.values[0]) for x in stores}
    return {place: multiples[number] for place, number in places.items()}


@seed_ranges(40)
def test_a_proved_multiple_is_one(seeds):
    counts = collections.Counter()

    def note(place, value):
        assert value % proved[place] == 0, (seed, place)

    for seed in seeds:
        proved, plain = proved_multiples(seed, align_carries), proved_multiples(seed, lambda x: x)
        rng = np.random.default_rng(seed)
        for data in [-(2**31), 2**31 - 1, *rng.integers(-99, 99, 6).tolist()]:
            program(seed, data, int(rng.integers(6)), python_loop, note)
        counts.update(all=len(proved), gained=sum(proved[x] > plain[x] for x in proved))
    assert counts["gained"] > counts["all"] / 5
