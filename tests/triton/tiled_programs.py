"""Random kernels of matrices, each of which also runs as a loop over NumPy arrays.

Axes have the names r, a and b. Blocks divide r, and the last may be ragged. All numbers are small
integers, so every order of a sum gives the same result.
"""

import dataclasses
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt

STEPS = 2
INPUTS = ("ra", "rb", "ab", "ba", "aa")
# The first output aliases the first input. The last is shared by all blocks, or else left out.
OUTPUTS = ("ra", "rb", "ab")
SCRATCH = ("ra", "rb")


class InNumpy:
    xp = np

    def load(self, ref, index=..., mask=None):
        return (
            ref[index].copy() if mask is None else np.where(mask, ref[index], 0).astype(ref.dtype)
        )

    def store(self, ref, value, mask=True):
        ref[...] = np.where(mask, value, ref)

    def add(self, ref, value, mask):
        ref[...] += np.where(mask, value, 0).astype(ref.dtype)

    def fill(self, ref, count, step, height):
        for i in range(count):
            ref[i * step : i * step + height] = 2

    def swap(self, ref, value):
        old, ref[...] = ref.copy(), value
        return old

    def dot(self, spec, x, y):
        return np.einsum(spec, x.astype(np.int64), y.astype(np.int64))

    def loop(self, body, carry, is_while):
        return body(1, body(0, carry))

    def cond(self, flag, yes, no):
        return yes() if flag else no()


class InAKernel:
    xp = jnp

    def load(self, ref, index=..., mask=None):
        return ref[index] if mask is None else plt.load(ref, mask=mask, other=0)

    def store(self, ref, value, mask=None):
        plt.store(ref, value, mask=mask)

    def add(self, ref, value, mask):
        plt.atomic_add(ref, ..., value, mask=mask)

    def fill(self, ref, count, step, height):
        @pl.loop(0, count)
        def _(i):
            ref[pl.ds(i * step, height)] = jnp.full((height, ref.shape[1]), 2, ref.dtype)

    def swap(self, ref, value):
        return jax.ref.swap(ref, ..., value)

    def dot(self, spec, x, y):
        wide = np.int32 if x.dtype.kind == "i" else np.float32
        return jnp.einsum(spec, x, y, preferred_element_type=wide)

    def loop(self, body, carry, is_while):
        if not is_while:
            return lax.fori_loop(0, 2, body, carry)
        return lax.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, body(*x)), (0, carry))[1]

    def cond(self, flag, yes, no):
        return lax.cond(flag, yes, no)


@dataclasses.dataclass
class Program:
    seed: int

    def __post_init__(self):
        rng = random.Random(self.seed)
        self.sizes = {axis: rng.choice([4, 8, 11, 16, 20]) for axis in "rab"}
        self.dtype = np.dtype(rng.choice([np.float32, np.float32, np.int32, jnp.bfloat16, np.int8]))
        self.rows = 2 * self.sizes["r"] - rng.choice([0, 0, 1, self.sizes["r"] // 2])
        self.mixes_rows, self.has_tpu_scratch = rng.random() < 0.5, rng.random() < 0.5
        self.outputs = OUTPUTS if self.mixes_rows and rng.random() < 0.5 else OUTPUTS[:-1]

    def shape(self, axes, whole=False):
        return tuple(self.rows if whole and x == "r" else self.sizes[x] for x in axes)

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        return [rng.integers(0, 5, self.shape(x, True)).astype(self.dtype) for x in INPUTS]

    def call(self, **options):
        def spec(axes):
            return pl.BlockSpec(self.shape(axes), lambda i, k: (i if "r" in axes else 0, 0))

        def kernel(*refs):
            _Step(self, InAKernel(), refs, pl.program_id(0), pl.program_id(1)).run()

        scratch = pltpu.VMEM if self.has_tpu_scratch else pl.MemorySpace.ANY
        return pl.pallas_call(
            kernel,
            [jax.ShapeDtypeStruct(self.shape(x, True), self.dtype) for x in self.outputs],
            grid=(2, STEPS),
            in_specs=list(map(spec, INPUTS)),
            out_specs=list(map(spec, self.outputs)),
            scratch_shapes=[scratch(self.shape(x), self.dtype) for x in SCRATCH],
            input_output_aliases={0: 0},
            **options,
        )

    def expected(self):
        size, axes = self.sizes["r"], (*INPUTS, *self.outputs)
        arrays = [*self.arguments(), *(np.zeros(self.shape(x), self.dtype) for x in self.outputs)]
        arrays = [
            np.pad(x, [(0, 2 * size - len(x) if "r" in own else 0), (0, 0)])
            for x, own in zip(arrays, axes)
        ]
        arrays[len(INPUTS)] = arrays[0]
        scratch = [np.zeros(self.shape(x), self.dtype) for x in SCRATCH]
        for i, k in itertools.product(range(2), range(STEPS)):
            blocks = [x[i * size :][:size] if "r" in own else x for x, own in zip(arrays, axes)]
            _Step(self, InNumpy(), [*blocks, *scratch], i, k).run()
        outputs = zip(arrays[len(INPUTS) :], self.outputs)
        return [x[: self.rows] if "r" in own else x for x, own in outputs]


class _Step:
    """One step of a program. Its `values` are pairs of a matrix and the names of its axes."""

    def __init__(self, program, machine, refs, i, k):
        self.program, self.machine, self.xp, self.i, self.k = program, machine, machine.xp, i, k
        named = list(zip(refs, (*INPUTS, *program.outputs, *SCRATCH)))
        self.inputs, self.written = named[1 : len(INPUTS)], named[len(INPUTS) :]
        self.rng, self.values, self.depth = random.Random(program.seed), [], 0

    def run(self):
        for ref, axes in self.written[1:]:
            is_first = (self.k == 0) & (self.i == 0 if "r" not in axes else True)
            ones = self.xp.ones(ref.shape, ref.dtype)
            self.machine.cond(is_first, lambda: self.machine.store(ref, ones), lambda: None)
        self.values = [self.read(*x) for x in (*self.inputs, *self.written)]
        self.statements(8)
        for ref, axes in self.written[: len(self.program.outputs)]:
            self.machine.store(ref, self.small(self.read(ref, axes)[0] + self.like(axes)))

    def statements(self, count):
        kinds = [self.combine, self.multiply, self.multiply, self.reduce, self.move, self.access]
        kinds += [self.access, self.nest] if self.depth < 2 else []
        for _ in range(count):
            self.values += self.rng.choice(kinds)() or []

    def small(self, x):
        return (x.astype(np.int32) % 5).astype(self.program.dtype)

    def positions(self, axes, axis):
        steps = self.xp.arange(self.program.sizes[axes[axis]])
        return self.xp.broadcast_to(self.xp.expand_dims(steps, 1 - axis), self.program.shape(axes))

    def without_padding(self, x, axes):
        program = self.program
        if axes[0] == "r" and program.rows % program.sizes["r"]:
            is_real = self.i * program.sizes["r"] + self.positions(axes, 0) < program.rows
            x = self.xp.where(is_real, x, 0).astype(x.dtype)
        return x, axes

    def read(self, ref, axes, mask=None):
        return self.without_padding(self.machine.load(ref, mask=mask), axes)

    def pick(self, accepts=lambda axes: True):
        """Recent values are the likeliest."""
        found = [pair for pair in self.values if accepts(pair[1])]
        return found[-1 - min(int(self.rng.expovariate(0.7)), len(found) - 1)]

    def like(self, wanted):
        x, axes = self.pick(lambda axes: axes in (wanted, wanted[::-1]))
        return x if axes == wanted else x.T

    def mask(self, axes):
        return (self.positions(axes, 0) + 2 * self.positions(axes, 1) + self.k) % 3 > 0

    def mixable(self, axes):
        return self.rng.choice([n for n in (0, 1) if axes[n] != "r" or self.program.mixes_rows])

    def combine(self):
        x, axes = self.pick()
        y, where = self.like(axes), self.xp.where
        fn = self.rng.choice(
            [self.xp.add, self.xp.multiply, lambda x, y: where(self.mask(axes), x, y)]
        )
        return [(self.small(fn(x, y)), axes)]

    def multiply(self):
        x, axes = self.pick()
        first = self.mixable(axes)
        summed, kept = axes[first], axes[1 - first]
        y, others = self.pick(lambda own: summed in own and (kept != "r" or "r" not in own))
        second = others.index(summed)
        spec = f"{('km', 'mk')[first]},{('kn', 'nk')[second]}->mn"
        return [(self.small(self.machine.dot(spec, x, y)), kept + others[1 - second])]

    def reduce(self):
        x, axes = self.pick()
        axis = (0, 1) if self.program.mixes_rows and self.rng.random() < 0.2 else self.mixable(axes)
        names = ["sum", "max", "min", "any", "all"] + ["argmax"] * isinstance(axis, int)
        wide = x.astype(np.int32) if self.xp is np else x
        total = getattr(self.xp, self.rng.choice(names))
        total = total(
            wide.astype(np.float32) if total is self.xp.sum else wide, axis, keepdims=True
        )
        return [(self.small(self.small(total) + self.like(axes)), axes)]

    def move(self):
        x, axes = self.pick()
        xp, axis = self.xp, self.mixable(axes)
        moves = [
            lambda: xp.cumsum(x.astype(np.int32), axis),
            lambda: xp.flip(x, axis),
            lambda: xp.roll(x, 3, axis),
            lambda: (xp.stack([x, x + 1]) * x).sum(0),
        ]
        return [(self.small(self.rng.choice(moves)()), axes)]

    def access(self):
        ref, axes = self.rng.choice(self.written)
        kind, machine = self.rng.randrange(8), self.machine
        if kind == 0:
            return [self.read(ref, axes, self.mask(axes))]
        if kind == 1:
            return [self.without_padding(machine.swap(ref, self.like(axes)), axes)]
        if kind == 2 and ref.dtype.itemsize == 4:
            machine.add(ref, self.like(axes), self.mask(axes))
        elif kind == 3:  # Each element moves to where another is still to be read.
            ref[:, 1:] = machine.load(ref, (slice(None), slice(-1)))
        elif kind == 4:
            order = (self.xp.arange(ref.shape[1]) + 1 + self.k) % ref.shape[1]
            ref[:, order] = self.read(ref, axes)[0]
        elif kind == 7:
            height, step = self.rng.choice([(1, 1), (2, 2), (4, 4), (1, 2)])
            machine.fill(ref, ref.shape[0] // step, step, height)
        else:
            value = self.small(self.read(ref, axes)[0] + self.like(axes))
            machine.store(ref, value, *[self.mask(axes)] * (kind == 5))
        return [self.read(ref, axes)] if self.rng.random() < 0.5 else None

    def nest(self):
        (x, axes), seed, kind = self.pick(), self.rng.random(), self.rng.randrange(3)
        y = self.like(axes)

        def body(number, carry, seed=seed):
            outer = self.rng, self.values
            self.rng, self.depth = random.Random(seed), self.depth + 1
            self.values = [*self.values, *((each, axes) for each in carry)]
            self.statements(2)
            result = carry[1], self.small(self.like(axes) + number)
            (self.rng, self.values), self.depth = outer, self.depth - 1
            return result

        if kind < 2:
            results = self.machine.loop(body, (x, y), is_while=bool(kind))
        else:
            results = self.machine.cond(self.k == 1, lambda: body(0, (x, y)), lambda: (y, x))
        return [(each, axes) for each in results]
