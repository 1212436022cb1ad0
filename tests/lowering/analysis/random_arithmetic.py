"""Random kernels that compute with narrow and wide integers, and often overflow."""

import functools
import math
import random

import jax.numpy as jnp
import numpy as np

from minipallas.lowering.ir.indexing import Index, Point, Range
from tests.lowering.analysis.drafts import BOOL, INT32, Draft
from tests.lowering.analysis.reference import Run, width, wrap

DTYPES = [np.dtype(getattr(jnp, f"{u}int{bits}")) for u in ("", "u") for bits in (4, 8, 32, 64)]
SHAPES = [(), (), (), (3,), (4,), (1,), (20,), (3, 4), (4, 4), (4, 1), (0,), (3, 0)]
SHIFTS = ["shift_left", "shift_right_logical", "shift_right_arithmetic"]
COMPARISONS = "eq ne lt le gt ge".split()
BINARY = [*"add add add sub sub mul mul div div rem rem and or xor max min".split(), *SHIFTS]
TABLE_SIZE = 4


def interesting(rng, dtype):
    bits, signed = width(dtype)
    power = 2 ** rng.randrange(bits + 1)
    near = [rng.randrange(-2, 9)] * 3 + [power, -power, power - 1, rng.getrandbits(bits)]
    return wrap(rng.choice(near), bits, signed)


class _Arithmetic(Draft):
    def __init__(self, seed):
        rng = random.Random(seed)
        super().__init__(
            [rng.choice([1, 2, 3, 5, None]) for _ in range(rng.randint(1, 2))], seed + 1
        )
        self.dtypes = [INT32, *rng.sample(DTYPES, 2)]
        self.tables = [self.whole("input", (TABLE_SIZE,), dtype) for dtype in self.dtypes]
        self.outputs = [self.whole("output", (20, 4), dtype) for dtype in self.dtypes]

    def body(self):
        for axis in range(len(self.grid)):
            self.pool += [self.grid_query(name, axis) for name in ("num_programs", "program_id")]
        self.statements(30, 0)

    def statements(self, count, depth):
        kinds = [self.arithmetic] * 10 + [self.logic] * 4 + [self.movement] * 4
        kinds += [self.conversion, self.conversion, self.source, self.source, self.promise]
        kinds += [self.store, self.store, self.repetition, self.modulo]
        if depth < 2:
            kinds += [functools.partial(x, depth + 1) for x in (self.some_branch, self.some_loop)]
        for _ in range(count):
            self.pool += self.pick(*kinds)() or ()

    def recent(self, wanted=lambda x: True):
        found = [x for x in self.pool if wanted(x)]
        return found[-1 - min(int(self.random.expovariate(0.3)), len(found) - 1)] if found else None

    def operand(self, dtype, shape=(), constant=0.3):
        x = self.recent(lambda x: x.shape in (shape, ()))
        if self.chance(constant):
            x = self.constant(interesting(self.random, dtype), dtype)
        elif self.chance(0.8):
            x = self.recent(lambda x: x.shape in (shape, ()) and x.dtype == dtype) or x
        return self.broadcast(x if x.dtype == dtype else self.cast(x, dtype), shape)

    def small(self, limit):
        """An int32 from 0 to `limit - 1`."""
        x = self.operand(INT32, constant=0.15)
        return self.op("clamp", 0, x, limit - 1)

    def arithmetic(self):
        x = self.recent(lambda x: x.dtype != BOOL)
        name = self.pick(*BINARY, "neg", "not", "abs", "sign", "clamp", "population_count")
        count = 3 if name == "clamp" else 2 if name in BINARY else 1
        operands = [x, *(self.operand(x.dtype, x.shape, 0.6) for _ in range(count - 1))]
        return [self.op(name, *(operands[::-1] if self.chance(0.2) else operands))]

    def logic(self):
        x = self.recent()
        other = self.operand(x.dtype, x.shape)
        if x.dtype == BOOL and self.chance(0.8):
            name = self.pick("and", "and", "or", "xor", "not", "max", "min")
            return [self.op(name, x) if name == "not" else self.op(name, x, other)]
        if self.chance(0.7):
            return [self.op(self.pick(*COMPARISONS), x, other)]
        return [self.op("select_n", self.operand(BOOL, x.shape, 0.1), x, other)]

    def modulo(self):
        """Python's `%`, or something much like it."""
        x = self.recent(lambda x: x.dtype != BOOL)
        n = interesting(self.random, x.dtype)
        rem = self.op("rem", x, n)
        test = self.op(self.pick("lt", "lt", "le"), self.pick(rem, rem, x), 0)
        test = self.op("and", test, self.op("ne", rem, 0)) if self.chance(0.5) else test
        return [self.op("select_n", test, rem, self.op("add", rem, self.pick(n, n, 1)))]

    def repetition(self):
        op = self.recent().producer
        if op and not op.regions:
            return self.add(op.name, op.operands, [op.result.type], op.params)

    def conversion(self):
        return [self.cast(self.recent(), self.pick(*self.dtypes, BOOL))]

    def promise(self):
        x, factor = self.operand(INT32), self.pick(2, 4, 8)
        cleared = self.op("sub", x, self.op("and", x, factor - 1))
        return [self.value("multiple_of", [cleared], (), INT32, values=(factor,))]

    def movement(self):
        x = self.recent(lambda x: x.ndim) or self.recent()
        order = tuple(self.random.sample(range(x.ndim), x.ndim))
        shuffled = tuple(x.shape[axis] for axis in order)
        kind = self.pick("broadcast", "broadcast", "transpose", "reshape", "rev", "reduce")
        if kind == "broadcast" and x.ndim < 3 and x.size < 20:
            new = self.random.randint(0, x.ndim)
            shape = [self.pick(1, 3) if size == 1 else size for size in x.shape]
            shape.insert(new, self.pick(1, 3, 4))
            return [self.broadcast(x, shape, [i for i in range(len(shape)) if i != new])]
        if kind == "transpose":
            return [self.value("transpose", [x], shuffled, x.dtype, permutation=order)]
        if kind == "rev" and x.ndim:
            return [self.value("rev", [x], x.shape, x.dtype, dimensions=order[:1])]
        if kind == "reduce" and x.ndim and x.size and x.dtype != BOOL:
            name = self.pick("reduce_max", "reduce_sum", "argmax")
            dtype = INT32 if name == "argmax" else x.dtype
            return [self.value(name, [x], x.shape[1:], dtype, axes=(0,))]
        shape = self.pick((x.size,), shuffled, (1, *x.shape[-2:], math.prod(x.shape[:-2])))
        params = {"new_sizes": shape, "dimensions": self.pick(None, None, order)}
        return [self.value("reshape", [x], shape, x.dtype, **params)]

    def source(self):
        shape, table = self.pick(*SHAPES), self.pick(*self.tables, *self.tables, *self.outputs)
        if shape and self.chance(0.8):
            return [self.iota(shape, self.random.randrange(len(shape)), table.dtype)]
        if shape and self.chance(0.5):
            numbers = [interesting(self.random, table.dtype) for _ in range(math.prod(shape))]
            return [self.constant(np.array(numbers, table.dtype).reshape(shape), table.dtype)]
        first = self.pick(0, 1, self.small(2))
        index = Index((Range(first, 3) if shape else Point(first), Point(0))[: table.ndim])
        if self.chance(0.7):
            return [self.access("load", table, index)]
        mask, other = self.operand(BOOL, index.shape), self.operand(table.dtype, index.shape)
        return [self.access("load", table, index, mask=mask, other=other)]

    def store(self):
        x = self.recent(lambda x: x.ndim < 2 or x.shape in SHAPES)
        x = self.cast(x, INT32) if x.dtype == BOOL else x
        dims = [Range(0, size) for size in x.shape] + [Point(self.small(4))] * (2 - x.ndim)
        mask = self.operand(BOOL, x.shape) if self.chance(0.4) else None
        if x.size <= 20:
            output = self.outputs[self.dtypes.index(x.dtype)]
            self.access("store", output, Index(tuple(dims)), [x], mask)

    def inner(self, depth, like):
        """A body that gives values of the same types as those in `like`."""

        def body(*args):
            self.pool += args[::-1]
            self.statements(self.random.randint(1, 6), depth)
            return [self.operand(x.dtype, x.shape) for x in like]

        return body

    def some_branch(self, depth):
        body = self.inner(depth, [self.recent(), self.recent()])
        index, count = self.pick((None, 1), (self.operand(BOOL, (), 0.1), 2), (self.small(3), 3))
        return self.branch(index, *[body] * count)

    def some_loop(self, depth):
        carry = [self.recent(), self.recent()]
        body = self.inner(depth, carry)
        if self.chance(0.3):
            return self.loop_while(
                [self.small(3), *carry],
                lambda left, *_: [self.op("gt", left, 0)],
                lambda left, *rest: [self.op("sub", left, 1), *body(left, *rest)],
            )
        if self.chance(0.5):
            return self.loop(self.small(3), self.small(4), carry, body)
        lower = self.operand(INT32)
        return self.loop(lower, self.op("add", lower, self.small(3)), carry, body)


def random_arithmetic(seed):
    draft = _Arithmetic(seed)
    return draft.kernel(draft.body)


def run_on_random_data(kernel, seed, observe=None):
    rng = random.Random(seed)
    sizes = [size or rng.randint(1, 4) for size in kernel.sizes]

    def contents(ref, size):
        return [interesting(rng, ref.dtype) for _ in range(size)]

    return Run(kernel, sizes, contents, observe)
