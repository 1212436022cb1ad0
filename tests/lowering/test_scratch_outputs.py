"""An output that a kernel uses as scratch ends as it would in order, with programs run together."""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import i32

ROWS, LANES = 8, 16


class Program:
    """Its first output is a work area, and its second has that area as each step left it."""

    def __init__(self, grid, moving, fresh, partly=None, rows=None, late=False):
        """The area's block follows the `moving` axes. It is set where those in `fresh` are 0, and
        half of it where those in `partly` are. If `late`, a step reads it before it sets that half.
        """
        self.grid, self.moving, self.fresh = grid, moving, fresh
        self.partly, self.late = partly, late
        self.blocks = [size if axis in moving else 1 for axis, size in enumerate(grid)]
        self.rows = rows or ROWS  # Fewer leave the block some padding.
        self.x = np.arange(np.prod(grid) * ROWS * LANES, dtype=np.int32).reshape(*grid, ROWS, LANES)

    @classmethod
    def generated(cls, seed):
        rng = random.Random(seed)
        grid = tuple(rng.choice([1, 2, 2, 3]) for _ in range(rng.randint(2, 3)))
        moving = [axis for axis in range(len(grid)) if rng.random() < 0.25]
        others = [axis for axis in range(len(grid)) if axis not in moving]
        fresh = [axis for axis in others if rng.random() < 0.2 + 0.3 * axis]
        partly = rng.choice([None, others[-1:], []])
        return cls(grid, moving, fresh, partly, rng.choice([ROWS, 5]), rng.random() < 0.5)

    def block(self, ids):
        return tuple(index if axis in self.moving else 0 for axis, index in enumerate(ids))

    def step(self, ids, when, x, area, seen):
        def at_zero(axes, action):
            when(sum(ids[axis] for axis in axes) == 0)(action)

        def start():
            area[...] = x[...] * 3

        def start_half():
            area[:4] = x[:4] + 7

        at_zero(self.fresh, start)
        if self.partly is not None and not self.late:
            at_zero(self.partly, start_half)
        area[...] = area[...] * 2 - x[...]
        seen[...] = area[...]
        if self.partly is not None and self.late:
            at_zero(self.partly, start_half)

    def expected(self):
        areas, seen = np.zeros((*self.blocks, ROWS, LANES), np.int32), np.zeros_like(self.x)
        for ids in np.ndindex(self.grid):
            when = lambda holds: lambda action: holds and action()
            self.step(ids, when, self.x[ids], areas[self.block(ids)], seen[ids])
        return areas[..., : self.rows, :], seen[..., : self.rows, :]

    def call(self, **options):
        def kernel(*refs):
            self.step([pl.program_id(axis) for axis in range(len(self.grid))], pl.when, *refs)

        shape = (*[None] * len(self.grid), ROWS, LANES)
        own = pl.BlockSpec(shape, lambda *ids: (*ids, 0, 0))
        return pl.pallas_call(
            kernel,
            [i32(*self.blocks, self.rows, LANES), i32(*self.grid, self.rows, LANES)],
            grid=self.grid,
            in_specs=[own],
            out_specs=[pl.BlockSpec(shape, lambda *ids: (*self.block(ids), 0, 0)), own],
            compiler_params=pltpu.CompilerParams(),
            **options,
        )

    def schedule(self, target):
        return pl.check(self.call(), self.x, targets=target).results[0].schedule


def assert_right(program):
    for mode in ("cpu", "triton"):
        with pl.force_cpu_path("native"):
            results = program.call(interpret=mode)(program.x)
        for result, expected in zip(results, program.expected()):
            assert_array_equal(result, expected)


@pytest.mark.parametrize(
    "seed", [*range(16), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(16, 400))]
)
def test_generated_programs(seed):
    assert_right(Program.generated(seed))


@pytest.mark.parametrize("moving", [[], [0]])
def test_an_area_that_each_program_sets_lets_them_run_together(moving):
    program = Program((2, 3, 2), moving, fresh=[2])
    assert_right(program)
    assert "threads share axes 0, 1" in program.schedule("native")
    assert program.schedule("triton").startswith("in order over axis 2")


def test_an_area_that_each_program_only_half_sets_keeps_them_in_order():
    program = Program((3, 2), moving=[], fresh=[0, 1], partly=[1])
    assert_right(program)
    assert "sequential over axes 0, 1" in program.schedule("native")


def test_each_member_of_a_batch_gets_its_own_area():
    program = Program((3, 2), moving=[], fresh=[1])
    areas, _ = jax.vmap(program.call(interpret="triton"))(np.stack([program.x, 0 * program.x]))
    assert_array_equal(areas, [program.expected()[0], 0 * areas[1]])


def with_an_area(steps, shape, scoped_rows=8):
    """It sets the area a slice at a time, and passes one of those through `run_scoped` memory."""

    def kernel(area, o_ref):
        @pl.loop(0, shape[0])
        def _(i):
            area[i] = jnp.full(shape[1:], i + pl.program_id(0))

        @functools.partial(pl.run_scoped, scoped=pltpu.VMEM((scoped_rows, 128), np.int32))
        def _(scoped):
            row = pl.program_id(0) % scoped_rows
            scoped[row] = jnp.full(128, area[0].max())
            o_ref[...] = scoped[row]

    specs = [pl.BlockSpec(), pl.BlockSpec((128,), lambda i: (i,))]
    shapes = [i32(*shape), i32(128 * steps)]
    options = {"out_specs": specs, "compiler_params": pltpu.CompilerParams()}
    return pl.pallas_call(kernel, shapes, grid=(steps,), **options)


@pytest.mark.parametrize(
    "call, stays_in_order",
    [
        (with_an_area(4096, (8, 128)), False),
        (with_an_area(4096, (2048, 128)), True),
        (with_an_area(8192, (8, 128), scoped_rows=2048), True),
        (with_an_area(2, (33, 5, 5, 257)), True),  # Rounded up, it is too large for one tensor.
    ],
)
def test_a_gpu_gives_scratch_only_where_there_is_room(call, stays_in_order):
    (result,) = pl.check(call, targets="triton").results
    assert not result.problems
    assert ("in order" in (result.schedule or "")) == stays_in_order
