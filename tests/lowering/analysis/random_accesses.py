"""Random small kernels that reach memory in every way that the IR has."""

import functools
import random
from typing import NamedTuple

import numpy as np

from minipallas.core.language.specs import Blocked, Element, squeezed
from minipallas.lowering.analysis.integers import bounds_of
from minipallas.lowering.ir import Kernel, RefType, Value
from minipallas.lowering.ir.indexing import Gather, Index, Point, Range
from tests.lowering.analysis.drafts import INT32, Draft
from tests.lowering.analysis.reference import Run, Undefined

# The most steps that a dynamic axis is given.
DYNAMIC = 4


class Case(NamedTuple):
    """`is_plain` if every index and condition is arithmetic on grid indices and loop counters."""

    kernel: Kernel
    is_plain: bool

    def runs(self):
        """On several sets of data. In the first, dynamic axes are at their longest."""
        for seed in range(1 if self.is_plain and None not in self.kernel.sizes else 3):
            try:
                yield self.run(seed)
            except Undefined:
                assert None in self.kernel.sizes, "the generator let an index leave its ref"

    def run(self, seed, **options):
        rng = random.Random(seed)
        longest = DYNAMIC if seed == 0 else rng.randint(1, DYNAMIC)
        sizes = [longest if size is None else size for size in self.kernel.sizes]

        def contents(ref, size):
            own = random.Random(f"{seed} {ref.name}")
            return own.choices(range(-1, 5), k=size)

        return Run(self.kernel, sizes, contents, **options)


class _Accesses(Draft):
    def __init__(self, seed):
        rng = random.Random(seed)
        rank = rng.choice([1, 1, 2, 2, 3])
        choices = [[2, 3, 4, 6, 8, None], [1, 2, 3, 3, 4, None], [1, 2, 2, 2, 3]][rank - 1]
        sizes = [rng.choice(choices) if rng.random() < 0.995 else 0 for _ in range(rank)]
        super().__init__(sizes, seed + 1)
        self.is_plain = self.chance(0.6)
        self.table = self.whole("prefetch", (4,))
        self.data, self.conditions, self.places = [], [], []
        source = self.some_buffer("input")
        alias = 1 if self.chance(0.3) else None
        self.refs = [self.some_buffer("output", alias)]
        if alias or self.chance(0.2):
            self.refs.append(source)
        if self.chance(0.5):
            shape = self.pick((), (4,), (8,), (2, 4), (3, 2))
            self.refs = [self.whole("scratch", shape)] * 3 + self.refs
        self.semaphore = self.whole("scratch", (), np.uint32, "semaphore")

    # Indices

    def start_pool(self):
        self.pool[:] = [self.grid_query("program_id", axis) for axis in range(len(self.grid))]

    def term(self):
        if not self.is_plain and self.chance(0.25):
            return self.datum()
        x = self.pick(*self.pool, self.pool[-1])
        if self.chance(0.25):
            name = self.pick("div", "rem", "rem", "min", "max", "xor", "and", "shift_right_logical")
            x = self.op(name, self.op("add", x, self.pick(0, 0, 1)), self.pick(1, 2, 2, 3))
        return x

    def datum(self):
        if self.chance(0.2):
            return self.grid_query("num_programs", self.random.randrange(len(self.grid)))
        at = self.pick(0, 1, self.inside(self.pick(*self.pool), 4))
        return self.op("clamp", 0, self.access("load", self.table, Index((Point(at),))), 2)

    def sum(self, unit=1):
        total = self.constant(self.pick(0, 0, 0, 1, unit), INT32)
        for _ in range(self.pick(0, 1, 1, 1, 2, 2)):
            factor = self.pick(unit, unit, unit, 1, 2, 2 * unit, 3 * unit, -unit)
            total = self.op("add", total, self.op("mul", self.term(), factor))
        return total

    def span_of(self, x):
        """Bounds on `x`. If it follows a dynamic axis, that is taken to be a short one."""
        low, high = bounds_of(x)
        return (low, high) if high - low < 2**20 else (0, 2 * DYNAMIC)

    def inside(self, x, room):
        """`x`, moved or folded to lie from 0 to `room - 1`."""
        low, high = self.span_of(x)
        if low < 0 or (high >= room > high - low):
            x, high = self.op("sub", x, low), high - low
        if high < room:
            return x
        return self.op("rem", x, room) if self.chance(0.6) else self.op("min", x, room - 1)

    def fitting(self, room, make):
        """Prefers an index that fits as it is."""
        for _ in range(4):
            low, high = self.span_of(x := make())
            if high - low < room:
                break
        x = self.inside(x, room)
        return x if x.ndim or x.constant is None else int(x.constant)

    def lanes(self, shape):
        total = self.broadcast(self.sum(max(shape[0], 1)), shape)
        for axis, size in enumerate(shape):
            lane = self.broadcast(self.iota((size,), 0), shape, [axis])
            if not self.is_plain and self.chance(0.2):
                lane = self.value("rev", [lane], shape, INT32, dimensions=(axis,))
            total = self.op("add", total, self.op("mul", lane, self.pick(0, 1, 1, 1, 2, -1)))
        return total

    def index(self, shape, arrays=True):
        if self.chance(0.2):
            return Index.whole(shape)
        array_shape = self.pick((2,), (2,), (3,), (2, 2), (1,), (2, 0))
        arrays, dims = arrays and self.chance(0.3), []
        for size in shape:
            count, stride = self.pick(1, 2, 2, 3, size), self.pick(1, 1, 1, 2, 3)
            extent = (count - 1) * stride + 1
            if arrays and self.chance(0.7):
                dims.append(Gather(self.fitting(size, lambda: self.lanes(array_shape))))
            elif self.chance(0.3):
                dims.append(Point(self.fitting(size, self.sum)))
            elif extent > size:
                dims.append(Range(0, size if self.chance(0.98) else 0))
            else:
                unit = self.pick(1, extent, extent)
                start = self.fitting(size - extent + 1, lambda: self.sum(unit))
                dims.append(Range(start, count, stride))
        if not any(isinstance(dim, Gather) for dim in dims):
            return Index(tuple(dims))
        position = self.random.randint(0, sum(isinstance(dim, Range) for dim in dims))
        return Index(tuple(dims), array_shape, position)

    def condition(self):
        if earlier := [x for x in self.in_scope(self.conditions) if self.chance(0.5)]:
            return self.op("not", earlier[-1]) if self.chance(0.5) else earlier[-1]
        x = self.term() if self.chance(0.7) else self.sum()
        other = self.term() if self.chance(0.2) else self.pick(0, 0, 1, 2)
        holds = self.op(self.pick("eq", "eq", "ne", "lt", "ge", "gt"), x, other)
        if self.chance(0.15):
            holds = self.op(self.pick("and", "or"), holds, self.condition())
        self.conditions.append((self.ops, holds))
        return holds

    def in_scope(self, entries):
        return [x for ops, x in entries if any(ops is each for each in self.open)]

    def mask(self, index):
        shape = index.shape
        if not shape or self.chance(0.25):
            return self.broadcast(self.condition(), shape)
        own = [x.indices for x in index.dims if isinstance(x, Gather) and x.indices.shape == shape]
        axis = self.random.randrange(len(shape))
        x = self.pick(*own, self.lanes(shape), self.iota(shape, axis), self.lanes((shape[axis],)))
        holds = self.op(self.pick("lt", "lt", "ge", "eq"), x, self.pick(1, 2, 3, 5, self.term()))
        holds = self.broadcast(holds, shape, [axis])
        return self.op("and", holds, self.mask(index)) if self.chance(0.2) else holds

    # Buffers

    def some_buffer(self, role, alias=None):
        shape = self.buffers[alias].array.shape if alias else None
        if alias and self.chance(0.5):
            source = self.buffers[alias]
            return self.blocked(role, shape, source.block, source.index_map, alias)
        is_whole, block, sizes, indices = self.chance(0.4), [], [], []
        with self.region() as index_map:
            self.start_pool()
            for dimension in range(len(shape) if alias else self.pick(1, 2, len(self.grid))):
                if is_whole:
                    size = self.pick(4, 6) if sizes else self.pick(4, 6, 12, 24)
                    size = shape[dimension] if alias else size
                    dim, index = Blocked(size), self.constant(0, INT32)
                else:
                    dim, index, size = self.some_window(dimension, alias and shape[dimension])
                block.append(dim)
                sizes.append(size)
                indices.append(index)
            index_map.results = tuple(indices)
        return self.blocked(role, tuple(sizes), block, index_map, alias)

    def some_window(self, dimension, size):
        count = self.pick(1, 2, 3, 4)
        element = Element(count, self.pick((0, 0), (0, 0), (1, 1)))
        dim = self.pick(Blocked(count), Blocked(count), squeezed, element)
        unit = 1 if dim is element else dim.block_size
        index = self.sum(self.pick(1, count) if dim is element else 1)
        if dimension < len(self.pool) and self.chance(0.4):
            index = self.op("mul", self.pool[dimension], count if dim is element else 1)
        index = self.inside(index, -(-size // unit) if size else 8)
        overhang = self.random.randrange(dim.block_size) if self.chance(0.3) else 0
        return dim, index, size or self.span_of(index)[1] * unit + dim.block_size - overhang

    def view(self, ref):
        if ref.ndim and self.chance(0.5):
            ref = self.access("ref_index", ref, self.index(ref.shape, arrays=False))
        order = tuple(self.random.sample(range(ref.ndim), ref.ndim))
        shape = tuple(ref.shape[axis] for axis in order)
        if self.chance(0.5):
            return self.add(
                "ref_transpose", [ref], [RefType(shape, INT32)], {"permutation": order}
            )[0]
        return self.add("ref_reshape", [ref], [RefType(self.pick(shape, (ref.size,)), INT32)])[0]

    # Statements

    def body(self):
        self.open = [self.ops]
        self.start_pool()
        if self.chance(0.4):
            self.fill(self.refs[0])
        self.statements(self.random.randint(1, 4), 0)

    def statements(self, count, depth):
        kinds = [self.some_access] * 10 + [self.copy, self.two_loops, self.masked_tile]
        if depth < 3:
            nested = (self.some_branch, self.some_branch, self.some_loop, self.some_loop)
            kinds += [functools.partial(x, depth + 1) for x in nested]
        for _ in range(count):
            self.pick(*kinds)()

    def fill(self, ref):
        """Stores that often, but not always, cover `ref`."""

        def store(first=None):
            dims = [Range(0, size) for size in ref.shape]
            index = Index(tuple([first, *dims[1:]] if first else dims))
            self.access("store", ref, index, [self.broadcast(self.sum(), index.shape)])

        def stores():
            size, kind = ref.shape[0] if ref.ndim else 0, self.random.randrange(4)
            if size < 2 or kind == 0:
                store()
            elif kind == 1:
                store(Range(0, size // 2))
                store(Range(size // 2 + self.chance(0.2), size - size // 2 - 1 or 0))
                store(Point(size - 1))
            elif kind == 2:
                store(Range(0, (size + 1) // 2, 2))
                store(Range(1, size // 2 - self.chance(0.2), 2))
            else:
                step = self.pick(1, 2)
                ends = (self.constant(int(x), INT32) for x in (self.chance(0.2), size // step))
                count = self.pick(step, step, 1)
                self.loop(*ends, [], lambda k: store(Range(self.op("mul", k, step), count)))

        if self.chance(0.5):
            return stores()
        self.branch(self.op("eq", self.pick(*self.pool, self.pool[-1]), 0), lambda: None, stores)

    def some_access(self):
        earlier = self.in_scope(self.places)
        if earlier and self.chance(0.35):
            ref, index = self.pick(*earlier)
        else:
            ref = self.pick(*self.refs) if self.is_plain or self.chance(0.97) else self.table
            ref = self.view(ref) if self.chance(0.15) else ref
            index = self.index(ref.shape) if ref.size else Index.whole(ref.shape)
            self.places.append((self.ops, (ref, index)))
        mask = self.mask(index) if self.chance(0.25) else None
        name = self.pick(*["load"] * 5, *["store"] * 6, "swap", "addupdate", "atomic")
        if name != "load":
            stored = self.pick(self.sum(), *self.in_scope(self.data))
            self.access(name, ref, index, [self.broadcast(stored, index.shape)], mask)
            return
        loaded = self.access(name, ref, index, mask=mask)
        total = self.value("reduce_sum", [loaded], (), INT32, axes=tuple(range(loaded.ndim)))
        self.data.append((self.ops, total))
        if not self.is_plain and self.chance(0.5):
            self.pool.append(self.op("and", total, 1))

    def two_loops(self):
        """One writes, and the next reads at much the same places."""
        ref, upper = self.pick(*self.refs), self.op("clamp", 0, self.term(), 3)
        seed, known = self.random.random(), len(self.conditions)

        def body(name, k):
            self.open.append(self.ops)
            self.pool.append(self.op("add", k, 1) if self.chance(0.1) else k)
            outer, self.random = self.random, random.Random(seed)
            index = self.index(ref.shape, arrays=False)
            mask = self.broadcast(self.condition(), index.shape) if self.chance(0.3) else None
            values = [self.broadcast(k, index.shape)] if name == "store" else []
            self.access(name, ref, index, values, mask if outer.random() < 0.9 else None)
            self.random = outer
            self.open.pop()
            del self.conditions[known:]

        for name in ("store", "load"):
            lower = self.constant(int(self.chance(0.15)), INT32)
            self.loop(lower, upper, [], functools.partial(body, name))

    def masked_tile(self):
        """A tile of a flattened array, whose mask keeps it to its rows, or nearly."""
        ref, shape = self.pick(*self.refs), (2, 2)
        if ref.ndim != 1:
            return
        rows, columns = (
            self.op("add", self.op("mul", self.term(), 2), self.iota(shape, axis))
            for axis in (0, 1)
        )
        width = self.pick(2, 3, 5)
        positions = self.op("add", self.op("mul", rows, width), columns)
        mask = self.op("lt", columns, width + self.chance(0.3))
        mask = self.op("and", mask, self.op("lt", positions, ref.size))
        self.access("swap", ref, Index((Gather(positions),), shape), [positions], mask)

    def copy(self):
        refs = [self.pick(*self.refs) for _ in range(2)]
        if not all(ref.ndim for ref in refs):
            return
        most = self.random.randint(1, min(ref.shape[-1] for ref in refs))
        size = self.fitting(most + 1, self.sum) if not self.is_plain and self.chance(0.5) else most
        if isinstance(size, Value):
            size = self.op("min", size, most)

        def part(ref):
            points = [Point(self.fitting(n, self.sum)) for n in ref.shape[:-1]]
            start = self.fitting(ref.shape[-1] - most + 1, lambda: self.sum(most))
            return self.access("ref_index", ref, Index((*points, Range(start, size))))

        self.add("dma_start", [*map(part, refs), self.semaphore], [], {"add": False})

    def inner(self, depth, *new):
        self.open.append(self.ops)
        self.pool += new
        self.statements(self.pick(1, 1, 2, 3), depth)
        result = self.term()
        self.open.pop()
        return result

    def some_branch(self, depth):
        body = lambda: [self.inner(depth)]
        if self.chance(0.15):
            self.pool += self.branch(self.op("clamp", 0, self.term(), 2), body, body, body)
        else:
            other = body if self.chance(0.3) else lambda: [self.term()]
            self.pool += self.branch(self.condition(), other, body)

    def some_loop(self, depth):
        def limit(*options):
            x = self.pick(*options, self.op("clamp", 0, self.term(), 3))
            return self.constant(x, INT32) if isinstance(x, int) else x

        if self.is_plain or self.chance(0.4):
            lower = limit(0, 0, 1)
            upper = self.op("add", lower, 2) if self.chance(0.2) else limit(2, 3)
            self.loop(lower, upper, [], lambda k: self.inner(depth, k) and None)
            return
        low_bits = lambda x: self.op("and", x, 3)
        if self.chance(0.5):
            body = lambda k, x: [self.inner(depth, k, low_bits(x))]
            results = self.loop(limit(0, 1), limit(2, 3), [self.term()], body)
        else:
            results = self.loop_while(
                [limit(1, 2), self.term()],
                lambda left, _: [self.op("gt", left, 0)],
                lambda left, x: [self.op("sub", left, 1), self.inner(depth, low_bits(x))],
            )
        self.pool.append(low_bits(results[-1]))


def random_accesses(seed):
    draft = _Accesses(seed)
    return Case(draft.kernel(draft.body), draft.is_plain)
