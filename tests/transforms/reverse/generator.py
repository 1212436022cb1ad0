"""Random float kernels: blocks, aliases, scratch, branches and loops in any mixture.

Each ref has two slots of 8 rows. The first axis of the grid goes through the rows, of which the
last block may be part padding, so no op mixes rows. The loop that is the reference sees only the
real rows. Every real value stays near 1, but padding may become a NaN.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import f32
from tests.transforms.reverse.programs import InKernel, Program, normal

TILE = (8, 128)
UNARY = [jnp.sin, jnp.tanh, lambda x: x / 2, lambda x: lax.rsqrt(x * x + 1)]
UNARY += [lambda x: x - jnp.mean(x, 1, keepdims=True), lambda x: jnp.sin(x) * lax.stop_gradient(x)]
BINARY = [lambda a, b: a + b, lambda a, b: jnp.sin(a) * b, lambda a, b: a / (2 + jnp.cos(b))]
BINARY += [lambda a, b: jnp.where(lax.broadcasted_iota(np.int32, a.shape, 1) < 50, a, b)]


@jax.custom_jvp
def with_a_forward_rule(x):
    return jnp.tanh(x)


@with_a_forward_rule.defjvp
def _(primals, tangents):
    """As with the next rule, the slope is not the function's, which shows that it was used."""
    return with_a_forward_rule(*primals), tangents[0] * jnp.cos(primals[0])


@jax.custom_vjp
def with_a_backward_rule(x, row):
    return jnp.sin(x) * row


with_a_backward_rule.defvjp(
    lambda x, row: (with_a_backward_rule(x, row), (x, row)),
    lambda saved, g: (g * saved[1] / 2, (g * jnp.cos(saved[0])).sum(0, keepdims=True)),
)


def normalised(x):
    """This is a NaN for a row of zeros."""
    return x * lax.rsqrt(jnp.mean(x * x, 1, keepdims=True))


class Scope:
    """What a statement can use: `k`, the refs, and the counters and carries around it."""

    def __init__(self, k, refs, rows, counters=(), carries=()):
        self.k, self.refs, self.counters, self.carries = k, refs, counters, carries
        self.rows, self.tile = rows, (rows, 128)

    def inside(self, counter, carry):
        return Scope(
            self.k, self.refs, self.rows, (*self.counters, counter), (*self.carries, carry)
        )


class Generator:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.rows = rng.choice([8, 16, 12, 12, 5])
        self.grid = (-(-self.rows // 8), *(rng.randint(1, 3) for _ in range(rng.randint(0, 2))))
        self.table = np.array(sorted(rng.choices(range(3), k=3)), np.int32)
        self.args, self.in_specs, self.readable, self.writable = [], [], [], []
        self.seed, self.inputs, self.has_backward_rule = seed, [], False

    def spec(self, rows=8, is_output=False):
        """A spec, how many blocks its array has, and the axes along which the block stays."""
        rng, axes = self.rng, list(range(1, len(self.grid)))
        used = rng.sample(axes, rng.randint(0, len(axes)))
        sizes, kind = [self.grid[axis] for axis in used], rng.choice(["plain"] * 3 + ["other"])

        def index_map(*point):
            number = 0
            for axis, size in zip(used, sizes):
                number = number * size + point[axis]
            if kind == "other" and used:
                number = point[-1][point[used[0]]]
                number = number if is_output else 2 - number
            return number, 0, point[0] if rows == 8 else 0, 0

        is_plain = kind == "plain" or not used
        resting = [axis for axis in axes if axis not in used] if is_plain else None
        count = int(np.prod(sizes)) if is_plain else 3
        return pl.BlockSpec((None, 2, rows, 128), index_map), count, resting

    def add_input(self, spec, shape):
        self.args.append(normal(*shape, seed=self.seed + len(self.args)))
        self.in_specs.append(spec)
        return len(self.args)  # The table is the first ref.

    def program(self):
        rng = self.rng
        for _ in range(rng.randint(1, 3)):
            rows = rng.choice([8, 8, 1])
            spec, count, _ = self.spec(rows)
            self.readable.append(
                self.add_input(spec, (count, 2, self.rows if rows == 8 else 1, 128))
            )
        self.inputs = list(self.readable)
        self.weights = self.add_input(pl.BlockSpec(), (128, 128))
        outputs, aliases = [self.spec(is_output=True) for _ in range(rng.randint(1, 2))], {}
        shapes = [f32(count, 2, self.rows, 128) for _, count, _ in outputs]
        for number, (spec, _, resting) in enumerate(outputs):
            if resting is None or rng.random() < 0.3:
                aliases[len(self.args)] = number
                self.readable += [self.add_input(spec, shapes[number].shape)] * rng.randint(0, 1)
        first, count = 1 + len(self.args), rng.randint(0, 2)
        runs = [None if n in aliases.values() else x[2] for n, x in enumerate(outputs)]
        runs += [list(range(rng.randint(1, len(self.grid)), len(self.grid))) for _ in range(count)]
        starts = [self.start(first + n, run) for n, run in enumerate(runs) if run is not None]
        self.writable = list(range(first, first + len(runs)))
        self.is_summing = rng.random() < 0.3  # Then nothing is read back before the end.
        self.readable += [] if self.is_summing else self.writable
        statements = [*starts, *(self.statement(0, 2) for _ in range(rng.randint(1, 4)))]
        self.readable += self.writable
        statements += [
            self.finish(first + n, first + len(outputs), count) for n in range(len(outputs))
        ]

        def kernel(k, *refs):
            rows = 8 if k is InKernel else min(8, self.rows - 8 * k.id(0))
            refs = [x.at[:, :rows] if rows < 8 and x.shape == (2, *TILE) else x for x in refs]
            for statement in statements:
                statement(Scope(k, refs, rows))

        scratch = [pltpu.VMEM((2, *TILE), jnp.float32)] * count
        dynamic = (0,) if rng.random() < 0.2 else ()
        specs = [spec for spec, _, _ in outputs]
        return Program(
            kernel,
            self.args,
            shapes,
            self.grid,
            self.in_specs,
            specs,
            scratch,
            [self.table],
            aliases,
            dynamic,
        )

    def start(self, ref, run):
        values = [self.value(0, 1), lambda s: jnp.zeros(s.tile)]

        def run_it(scope):
            @scope.k.when(sum(scope.k.id(axis) for axis in run) == 0)
            def _():
                for slot, value in enumerate(values):
                    scope.refs[ref][slot] = value(scope)

        return run_it

    def finish(self, output, first_scratch, count):
        value, last = self.value(0, 1), len(self.grid) - 1

        def run_it(scope):
            @scope.k.when(scope.k.id(last) == self.grid[last] - 1)
            def _():
                totals = (scope.refs[first_scratch + n][...] for n in range(count))
                scope.refs[output][...] += sum(map(jnp.sin, totals)) + value(scope)

        return run_it

    def integer(self, loops):
        """One from 0 to 2."""
        rng = self.rng
        axis, loop, number = (
            rng.randrange(len(self.grid)),
            rng.randrange(loops or 1),
            rng.randrange(3),
        )
        choices = [lambda s: number, lambda s: s.k.id(axis), lambda s: s.refs[0][s.k.id(axis)]]
        return rng.choice(choices + [lambda s: s.counters[loop] % 3] * min(2 * loops, 2))

    def value(self, loops, depth):
        rng = self.rng
        if loops and rng.random() < 0.2:
            loop = rng.randrange(loops)
            return lambda s: s.carries[loop]
        if not depth or rng.random() < 0.2:
            ref, slot = rng.choice(self.readable), self.integer(loops)
            first = normalised if ref in self.inputs and rng.random() < 0.5 else lambda x: x
            return lambda s: jnp.broadcast_to(first(s.refs[ref][slot(s) % 2]), s.tile)
        if rng.random() < 0.1:
            return self.through_a_gathered_view(loops)
        if rng.random() < 0.15:
            return self.through_a_rule(self.value(loops, depth - 1))
        a, b, which = (
            self.value(loops, depth - 1),
            self.value(loops, depth - 1),
            self.integer(loops),
        )
        unary, binary = rng.choice(UNARY), rng.choice(BINARY)
        return rng.choice(
            [
                lambda s: unary(a(s)),
                lambda s: binary(a(s), b(s)),
                lambda s: binary(a(s), b(s)),
                lambda s: jnp.dot(a(s), s.refs[self.weights][...], precision="highest") / 12,
                lambda s: s.k.cond(which(s) == 1, lambda: a(s), lambda: b(s)),
            ]
        )

    def through_a_gathered_view(self, loops):
        rows, slot = np.array(self.rng.choices(range(6), k=16)), self.integer(loops)
        return lambda s: s.refs[self.weights].at[rows].reshape(2, *TILE)[slot(s) % 2][: s.rows]

    def through_a_rule(self, value):
        if self.rng.random() < 0.5:
            return lambda s: with_a_forward_rule(value(s))
        self.has_backward_rule = True
        return lambda s: with_a_backward_rule(value(s), s.refs[self.weights][:1])

    def statement(self, loops, depth):
        rng = self.rng
        kind = rng.choice(["store", "add", "add"] + ["when", "loop"] * bool(depth))
        ref, slot, which = rng.choice(self.writable), self.integer(loops), self.integer(loops)
        inner = loops + (kind == "loop")
        value, first = self.value(inner, 2), self.value(loops, 0)
        count = rng.randint(kind == "when", 2) if kind in ("when", "loop") else 0
        body = [self.statement(inner, depth - 1) for _ in range(count)]

        def run_body(scope):
            for statement in body:
                statement(scope)

        def one_round(scope, counter, carry):
            run_body(scope.inside(counter, carry))
            return value(scope.inside(counter, carry))

        def run_it(s):
            if kind == "store":
                s.refs[ref][slot(s) % 2] = value(s)
            elif kind == "add":
                s.refs[ref][slot(s) % 2] += value(s)
            elif kind == "when":
                s.k.when(which(s) != 1)(lambda: run_body(s))
            else:
                rounds = s.k.np.minimum(s.k.np.maximum(which(s), 0), 2) + 1
                last = s.k.fori(1, rounds, lambda *state: one_round(s, *state), first(s))
                s.refs[ref][slot(s) % 2] += last

        return run_it
