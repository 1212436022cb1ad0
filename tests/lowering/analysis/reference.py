"""Runs a kernel of integers one element at a time, and records what it touches.

It shares no code with the analyses. A ref is an array of positions in its memory, with -1 for
padding, so NumPy's own indexing makes the views.
"""

import itertools
import math
import operator
import random
import re
from typing import NamedTuple

import numpy as np

from minipallas.core.language.specs import Element, Squeezed
from minipallas.lowering.ir.indexing import Access, Gather, Range


class Undefined(Exception):
    """The kernel left a ref, so nothing is promised about it."""


def width(dtype):
    """The number of bits, and whether there is a sign."""
    if dtype == np.bool_:
        return 1, False
    unsigned, bits = re.fullmatch(r"(u?)int(\d+)", np.dtype(dtype).name).groups()
    return int(bits), not unsigned


def wrap(x, bits, signed):
    x %= 2**bits
    return x - 2**bits if signed and 2 * x >= 2**bits else x


def _div(a, b):
    return -1 if b == 0 else a // b + (a % b != 0 and a * b < 0)


_EXACT = {
    **{x: getattr(operator, x) for x in "add sub mul neg abs xor eq ne lt le gt ge".split()},
    "and": operator.and_,
    "or": operator.or_,
    "not": lambda x: -1 - x,
    "sign": lambda x: (x > 0) - (x < 0),
    "div": _div,
    "rem": lambda a, b: a - _div(a, b) * b,
    "max": max,
    "min": min,
    "clamp": lambda low, x, high: min(high, max(low, x)),
    "select_n": lambda which, *cases: cases[min(max(which, 0), len(cases) - 1)],
    "population_count": None,
    "shift_left": None,
    "shift_right_logical": None,
    "shift_right_arithmetic": None,
}


def scalar(name, operands, bits, signed):
    """What an elementwise op gives, in a result of this width."""
    if _EXACT[name]:
        return wrap(int(_EXACT[name](*operands)), bits, signed)
    x = wrap(operands[0], bits, name == "shift_right_arithmetic")
    if name == "population_count":
        return wrap(x.bit_count(), bits, signed)
    scale = 2 ** min(operands[1] % 2**bits, bits)
    return wrap(x * scale if name == "shift_left" else x // scale, bits, signed)


def _objects(x):
    return np.asarray(x, object)


def _each(fn, *arrays):
    return _objects(np.frompyfunc(fn, len(arrays), 1)(*arrays))


def _broadcast(x, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


_ON_ARRAYS = {
    "constant": lambda value: _each(int, value.astype(object)),
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension].astype(object),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, new_sizes, dimensions: (
        x.transpose(dimensions) if dimensions else x
    ).reshape(new_sizes),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "reduce_max": lambda x, axes: x.max(axes),
    "reduce_sum": lambda x, axes: x.sum(axes),
    "argmax": lambda x, axes, **_: _objects(x.argmax(axes[0]).tolist()),
    "multiple_of": lambda x, values: x,
    "convert_element_type": lambda x, new_dtype, **_: (
        _each(lambda n: int(n != 0), x) if new_dtype == np.bool_ else x
    ),
}


class Event(NamedTuple):
    """One use of a ref. `rounds` has each loop around it, with the number of its round."""

    point: tuple
    rounds: tuple
    op: object
    ref: object
    memory: object
    reads: bool
    writes: bool
    elements: tuple
    values: tuple


class _Ref(NamedTuple):
    root: object
    memory: object
    contents: list
    positions: np.ndarray


class Run:
    """`contents(ref, size)` gives what a memory starts as. `observe(run, value)` sees each value.

    With `together`, each point of those axes is a program with its own scratch, and the programs
    take their steps in a random interleaving.
    """

    def __init__(self, kernel, sizes, contents, observe=None, together=()):
        self.kernel, self.sizes, self.observe = kernel, sizes, observe
        self.events, self.values, self.rounds = [], {}, ()
        self.blocks = {buffer.ref: [] for buffer in kernel.buffers}
        self.points = list(itertools.product(*map(range, sizes)))
        programs = {}
        for point in self.points:
            programs.setdefault(tuple(point[axis] for axis in together), []).append(point)
        turns = [program for program, points in programs.items() for _ in points]
        random.Random(0).shuffle(turns)
        self.arrays = {}
        for program in turns:
            self.point = programs[program].pop(0)
            for buffer in kernel.buffers:
                memory = (buffer if buffer.alias is None else kernel.buffers[buffer.alias]).ref
                key = (memory, program) if buffer.role == "scratch" else memory
                if key not in self.arrays:
                    self.arrays[key] = contents(memory, math.prod(buffer.array.shape))
                window = self._window(buffer)
                self.values[buffer.ref] = _Ref(buffer.ref, memory, self.arrays[key], window)
            self._region(kernel.body)

    @property
    def results(self):
        """What each array other than scratch holds at the end."""
        return {key: array for key, array in self.arrays.items() if not isinstance(key, tuple)}

    def _window(self, buffer):
        indices = [int(x) for x in self._region(buffer.index_map)]
        along = []
        for dim, index in zip(buffer.block, indices):
            start = index - dim.padding[0] if isinstance(dim, Element) else index * dim.block_size
            along.append(np.arange(start, start + dim.block_size))
        shape = buffer.array.shape
        window = _take(np.arange(math.prod(shape)).reshape(shape), np.ix_(*along), -1)
        self.blocks[buffer.ref].append((tuple(indices), set(window.ravel().tolist()) - {-1}))
        return window.reshape([x.block_size for x in buffer.block if not isinstance(x, Squeezed)])

    def _define(self, names, values):
        for name, value in zip(names, values):
            self.values[name] = value if name.is_ref else _objects(value)
            if self.observe and not name.is_ref:
                self.observe(self, name)

    def _region(self, region, args=()):
        self._define(region.args, args)
        for op in region.ops:
            operands = [self.values[x] for x in op.operands]
            handler = getattr(self, f"_op_{op.name}", None)
            self._define(op.results, (handler or self._compute)(op, *operands))
        return [self.values[x] for x in region.results]

    def _compute(self, op, *operands):
        kind = width(op.result.dtype)
        if op.name in _EXACT:
            return [_each(lambda *x: scalar(op.name, x, *kind), *operands)]
        exact = _ON_ARRAYS[op.name](*operands, **op.params)
        return [_each(lambda x: wrap(x, *kind), _objects(exact))]

    def _op_program_id(self, op):
        return [self.point[op.params["axis"]]]

    def _op_num_programs(self, op):
        return [self.sizes[op.params["axis"]]]

    # Control flow

    def _op_cond(self, op, index):
        return self._region(op.regions[int(index)])

    def _op_scope(self, op):
        return self._region(op.regions[0])

    def _op_for(self, op, lower, upper, *carry):
        outer = self.rounds
        for number, counter in enumerate(range(int(lower), int(upper))):
            self.rounds = (*outer, (op, number))
            carry = self._region(op.regions[0], [counter, *carry])
        self.rounds = outer
        return carry

    def _op_while(self, op, *carry):
        outer = self.rounds
        for number in itertools.count():
            self.rounds = (*outer, (op, number))
            if not self._region(op.regions[0], carry)[0]:
                break
            carry = self._region(op.regions[1], carry)
        self.rounds = outer
        return carry

    # Memory

    def _op_alloc(self, op):
        positions = np.arange(op.result.size).reshape(op.result.shape)
        return [_Ref(op.result, op.result, [0] * op.result.size, positions)]

    def _op_ref_index(self, op, *operands):
        access = Access.unpack(operands, op.params)
        return [access.ref._replace(positions=_selected(access))]

    def _op_ref_transpose(self, op, ref):
        return [ref._replace(positions=ref.positions.transpose(op.params["permutation"]))]

    def _op_ref_reshape(self, op, ref):
        return [ref._replace(positions=ref.positions.reshape(op.result.shape))]

    def _touch(self, op, ref, positions, reads, new=None, combine=lambda old, new: new):
        """Returns what was there. Padding reads as 0."""
        flat = positions.ravel().tolist()
        old = [ref.contents[x] if x >= 0 else 0 for x in flat]
        pairs = [] if new is None else [x for x in zip(flat, new.ravel()) if x[0] >= 0]
        for position, value in pairs:
            ref.contents[position] = combine(ref.contents[position], value)
        if elements := tuple(x for x in flat if x >= 0):
            where = self.point, self.rounds, op, ref.root, ref.memory
            values = tuple(value for _, value in pairs)
            self.events.append(Event(*where, reads, new is not None, elements, values))
        return _objects(old).reshape(positions.shape)

    def _op_load(self, op, *operands):
        access = Access.unpack(operands, op.params)
        found = self._touch(op, access.ref, _selected(access), True)
        return [found if access.other is None else np.where(access.mask, found, access.other)]

    def _op_store(self, op, *operands):
        access = Access.unpack(operands, op.params)
        return [self._touch(op, access.ref, _selected(access), op.name == "swap", *access.values)]

    def _op_atomic(self, op, *operands):
        access, kind = Access.unpack(operands, op.params), width(op.dtype)
        add = lambda old, new: wrap(old + new, *kind)
        return [self._touch(op, access.ref, _selected(access), True, *access.values, add)]

    _op_swap, _op_addupdate = _op_store, _op_atomic

    def _op_dma_start(self, op, source, target, _):
        self._touch(op, target, target.positions, False, self._touch(op, source, source[3], True))
        return []


def _take(array, indices, outside):
    """`array[indices]`, with `outside` wherever an index is out of range."""
    padded = np.full([size + 1 for size in array.shape], outside)
    padded[tuple(map(slice, array.shape))] = array
    picked = (np.where((x >= 0) & (x < size), x, size) for x, size in zip(indices, array.shape))
    return np.asarray(padded[tuple(picked)])


def _selected(access):
    """The position behind each element of an access; -1 where it touches nothing."""
    index = access.index
    shape = [int(dim.size) for dim in index.dims if isinstance(dim, Range)]
    shape[index.array_position : index.array_position] = index.array_shape
    arrays = range(index.array_position, index.array_position + len(index.array_shape))
    ranges = (axis for axis in range(len(shape)) if axis not in arrays)
    lanes, indices = np.indices(shape), []
    for dim in index.dims:
        start = np.asarray(dim.start).astype(np.int64)
        if isinstance(dim, Range):
            start = start + lanes[next(ranges)] * dim.stride
        elif isinstance(dim, Gather):
            start = _broadcast(start, shape, arrays)
        indices.append(np.broadcast_to(start, shape))
    positions = _take(access.ref.positions, indices, -2)
    if access.mask is not None:
        positions = np.where(access.mask.astype(bool), positions, -1)
    if (positions == -2).any():
        raise Undefined
    return positions
