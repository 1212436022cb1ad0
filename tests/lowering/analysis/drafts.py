"""Writes kernels of integers straight into the IR, which is far quicker than tracing them."""

import random

import numpy as np
import pytest

from minipallas.core.language.grid import GridAxis
from minipallas.core.language.specs import Squeezed
from minipallas.lowering.analysis.integers import counter_facts
from minipallas.lowering.importer import Importer
from minipallas.lowering.importer.kernel import whole_buffer
from minipallas.lowering.ir import DEFINITIONS, ArrayType, Buffer, Kernel, RefType, Trait, Value
from minipallas.lowering.ir.indexing import Access, Index

BOOL, INT32 = np.dtype(bool), np.dtype(np.int32)


def seed_ranges(quick, chunks=10):
    """Parametrises `seeds`: the first `quick` by default, and many more in the long run."""
    more = (range(quick * (1 + 4 * n), quick * (5 + 4 * n)) for n in range(chunks))
    marked = [pytest.param(x, marks=pytest.mark.exhaustive) for x in more]
    return pytest.mark.parametrize("seeds", [range(quick), *marked], ids=str)


class Draft(Importer):
    """A kernel that is being written. `pool` holds the values that are in scope."""

    def __init__(self, sizes, seed=0):
        super().__init__(tuple(map(GridAxis, sizes)))
        self.random = random.Random(seed)
        self.buffers, self.pool = [], []

    def kernel(self, write_body):
        with self.region() as body:
            write_body()
        return Kernel("draft", self.grid, tuple(self.buffers), body)

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *options):
        return self.random.choice(options)

    # Buffers

    def whole(self, role, shape, dtype=INT32, space="default"):
        type_ = RefType(shape, np.dtype(dtype), space)
        self.buffers.append(whole_buffer(role, type_, f"ref{len(self.buffers)}", role))
        return self.buffers[-1].ref

    def blocked(self, role, shape, block, index_map, alias=None):
        visible = tuple(dim.block_size for dim in block if not isinstance(dim, Squeezed))
        ref = Value(RefType(visible, INT32), name=f"ref{len(self.buffers)}")
        array = ArrayType(shape, INT32)
        self.buffers.append(Buffer(role, ref, role, array, tuple(block), index_map, alias))
        return ref

    # Values

    def value(self, name, operands, shape, dtype, /, **params):
        return self.add(name, operands, [ArrayType(tuple(shape), np.dtype(dtype))], params)[0]

    def op(self, name, *operands):
        """An elementwise op. Scalars are broadcast, and an int takes the dtype of the others."""
        values = [x for x in operands if isinstance(x, Value)]
        shape, dtype = max((x.shape for x in values), key=len), values[-1].dtype
        operands = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        result = BOOL if Trait.COMPARISON in DEFINITIONS[name].traits else dtype
        return self.value(name, [self.broadcast(x, shape) for x in operands], shape, result)

    def cast(self, x, dtype):
        return self.value("convert_element_type", [x], x.shape, dtype, new_dtype=np.dtype(dtype))

    def iota(self, shape, dimension, dtype=INT32):
        return self.value("iota", (), shape, dtype, shape=shape, dimension=dimension)

    def access(self, name, ref, index=None, values=(), mask=None, other=None):
        index = index or Index.whole(ref.shape)
        operands, params = Access(ref, index, tuple(values), mask, other).pack()
        if name == "ref_index":
            return self.add(name, operands, [RefType(index.shape, ref.dtype)], params)[0]
        if name in ("store", "addupdate"):
            return self.add(name, operands, [], params)
        extra = {"kind": "add"} if name == "atomic" else {}
        return self.value(name, operands, index.shape, ref.dtype, **params, **extra)

    # Control flow. A body takes the region's arguments, and returns its results or None.

    def _inner(self, args, body):
        known = len(self.pool)
        with self.region(args) as region:
            region.results = tuple(body(*args) or ())
        del self.pool[known:]
        return region

    def branch(self, index, *bodies):
        """With no index, a scope."""
        regions = [self._inner((), body) for body in bodies]
        types = [x.type for x in regions[0].results]
        name, operands = ("scope", []) if index is None else ("cond", [index])
        return self.add(name, operands, types, regions=regions)

    def loop(self, lower, upper, carry, body):
        counter = Value(ArrayType((), lower.dtype), facts=counter_facts(lower, upper))
        region = self._inner([counter, *(Value(x.type) for x in carry)], body)
        return self.add("for", [lower, upper, *carry], [x.type for x in carry], regions=[region])

    def loop_while(self, carry, test, body):
        regions = [self._inner([Value(x.type) for x in carry], each) for each in (test, body)]
        return self.add("while", carry, [x.type for x in carry], regions=regions)
