"""Sums in parts, against a loop in NumPy. Each program is a sound sum with a few random changes."""

import dataclasses
import functools
import random
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import sampled
from tests.transforms.sharding.harness import put, whole

GRID, BLOCK = (2, 4, 2), (8, 128)
WRITTEN = ("total", "fixed", "out", "extra")
KINDS = ("set", "add", "subtract", "update", "restart", "square", "halves")
PLACES = [
    lambda i, j, k: (0, 0),
    lambda i, j, k: (i, 0),
    lambda i, j, k: (i, k),
    lambda i, j, k: (j, 0),
    lambda i, j, k: (j // 2, i),
    lambda i, j, k: (4 * i + j, 0),
    lambda i, j, k: (j % 2, 0),
]


@dataclasses.dataclass
class Statement:
    """`when` has, for some axes, the test that their index must pass."""

    when: dict
    target: str
    kind: str
    sources: tuple


def holds(when, point):
    def passes(axis, test):
        index = point[axis]
        tests = {"first": index == 0, "last": index == GRID[axis] - 1, "even": index % 2 == 0}
        return tests.get(test, index > 0)

    return functools.reduce(lambda a, b: a & b, (passes(*x) for x in when.items()), point[0] >= 0)


def execute(statements, refs, point, when, where, add_to):
    """One step, on refs or on NumPy's arrays."""

    def run(statement):
        ref, value = refs[statement.target], 1 + point[1]
        for name in statement.sources:
            value = value + refs[name][...]
        if statement.kind == "set":
            ref[...] = refs["steady"][...] + (value - point[1])
        elif statement.kind == "add":
            ref[...] += value
        elif statement.kind == "subtract":
            ref[...] = ref[...] - value
        elif statement.kind == "update":
            add_to(ref, value + refs["steady"][...])
        elif statement.kind == "restart":
            ref[...] = where(holds(statement.when, point), 3, ref[...]) + value
        elif statement.kind == "square":
            ref[...] = (ref[...] * ref[...]) % 7
        else:
            ref[:4] += refs["moving"][4:]

    for statement in statements:
        is_always = statement.kind == "restart"
        when(holds({} if is_always else statement.when, point))(functools.partial(run, statement))


def generate(rng):
    run = rng.choice([(1, 2), (1, 2), (0, 1, 2), (1,)])
    first, last = dict.fromkeys(run, "first"), dict.fromkeys(run, "last")
    place = {(1, 2): 1, (0, 1, 2): 0, (1,): 2}[run]
    total = "total" if len(run) > 1 else "out"
    statements = [
        Statement(first if len(run) > 1 else {1: "first", 2: "first"}, "fixed", "set", ()),
        Statement(
            first,
            total,
            "set" if len(run) > 1 else rng.choice(["set", "restart"]),
            rng.choice([(), ("moving",)]),
        ),
        Statement({}, total, rng.choice(["add", "subtract", "update"]), ("moving", "fixed")),
        Statement(first, "extra", "set", ()),
        Statement({}, "extra", rng.choice(["add", "update", "halves"]), ("moving",)),
        Statement(last, total, "square", ()),
        Statement(last, "out", "set", (total, *rng.choice([(), ("fixed",), ("extra",)]))),
    ]
    places = {"steady": place if place < 2 else 1, "out": place, "extra": place}
    if rng.random() < 0.3:
        places["extra"], statements[3].when = 4, {1: "even", 2: "first"}
    for _ in range(rng.choice([0, 0, 1, 1, 1, 2])):
        number, change = rng.randrange(len(statements)), rng.randrange(7)
        statement = statements[number]
        if change == 0:
            tests = {**statement.when, rng.randrange(3): rng.choice(["first", "last", "even", ""])}
            statement.when = tests
        elif change == 1:
            statement.when = {x: y for x, y in statement.when.items() if rng.random() < 0.5}
        elif change == 2:
            statement.kind = rng.choice(KINDS)
        elif change == 3:
            statement.sources = (rng.choice([*WRITTEN, "moving", "steady"]),)
        elif change == 4:
            statements.insert(rng.randrange(len(statements)), statements.pop(number))
        elif change == 5:
            del statements[number]
        else:
            places[rng.choice(sorted(places))] = rng.randrange(len(PLACES))
    return statements, {name: PLACES[number] for name, number in places.items()}


def moving_place(i, j, k):
    return 4 * i + j, k


def shape_of(place):
    counts = np.max([place(*point) for point in np.ndindex(GRID)], axis=0) + 1
    return tuple(int(x) for x in counts * BLOCK)


def in_a_loop(statements, places, arrays):
    def add_to(array, value):
        array += value

    scratch = {name: np.full(BLOCK, np.nan, np.float32) for name in ("total", "fixed")}
    for point in np.ndindex(GRID):
        blocks = {
            name: arrays[name][tuple(slice(n * x, n * x + n) for n, x in zip(BLOCK, place(*point)))]
            for name, place in places.items()
        }
        execute(
            statements, blocks | scratch, point, lambda x: lambda f: x and f(), np.where, add_to
        )
    return arrays["out"], arrays["extra"]


@functools.cache
def outcome(seed):
    """Checks one program, and says whether its sums were made in parts."""
    rng = random.Random(seed)
    statements, places = generate(rng)
    is_aliased, by_rows = rng.random() < 0.3, rng.random() < 0.5
    places["moving"] = moving_place if by_rows else lambda i, j, k: (j, 2 * i + k)
    arrays = {name: whole(*shape_of(x), seed=seed + len(name)) for name, x in places.items()}
    inputs = [arrays[name].copy() for name in ("moving", "steady", "extra")]
    for name in ("out", "extra")[: 2 - is_aliased]:
        arrays[name][...] = np.nan
    want = in_a_loop(statements, places, arrays)

    def kernel(moving, steady, _, *written):
        refs = dict(zip(("out", "extra", "total", "fixed"), written), moving=moving, steady=steady)
        point = [pl.program_id(axis) for axis in range(3)]
        execute(
            statements, refs, point, pl.when, jnp.where, lambda x, y: jax.ref.addupdate(x, ..., y)
        )

    specs = {name: pl.BlockSpec(BLOCK, place) for name, place in places.items()}
    call = pl.pallas_call(
        kernel,
        want,
        grid=GRID,
        in_specs=[specs["moving"], specs["steady"], specs["extra"]],
        out_specs=[specs["out"], specs["extra"]],
        scratch_shapes=[pltpu.VMEM(BLOCK, np.float32)] * 2,
        input_output_aliases={2: 1} if is_aliased else {},
        interpret=True,
    )
    sizes, spec = rng.choice([((4,), ["x"]), ((2, 2), [("x", "y")]), ((2, 2), ["x", "y"])])
    mesh = jax.make_mesh(sizes, ("x", "y")[: len(sizes)], (AxisType.Auto,) * len(sizes))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            got = call(put(mesh, inputs[0], *spec), *inputs[1:])
        except pl.UninitializedReadError:
            assert any(np.isnan(x).any() for x in want) or "total" in str(statements)
            return False
    for own, right in zip(got, want):
        is_exact = np.abs(right) < 2**20  # NaN stands for what is undefined.
        np.testing.assert_array_equal(np.asarray(own)[is_exact], right[is_exact], str(statements))
    return not any("gathers" in str(x.message) for x in said)


CASES = sampled([(seed,) for seed in range(600)], 16)


@pytest.mark.parametrize("seed", [pytest.param(*x.values, marks=x.marks) for x in CASES])
def test_a_generated_sum_agrees_with_a_loop(seed):
    outcome(seed)


def test_many_of_them_are_made_in_parts():
    outcomes = [outcome(*case.values) for case in CASES if not case.marks]
    assert len(outcomes) / 3 <= sum(outcomes) < len(outcomes)
