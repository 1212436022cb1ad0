"""Calls that can also run as a plain JAX loop over the grid, whose gradient is the reference.

A kernel takes `k` before its refs: `InKernel`, or `InLoop`. In the loop, indices are NumPy's, and a
ref is the positions of its elements in a flat array.
"""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


class InKernel:
    id, size, when, ds = map(staticmethod, (pl.program_id, pl.num_programs, pl.when, pl.ds))
    fori, switch, cond = map(staticmethod, (lax.fori_loop, lax.switch, lax.cond))
    load, store, copy = map(staticmethod, (plt.load, plt.store, pltpu.sync_copy))
    np = jnp

    @staticmethod
    def add(view, value):
        plt.atomic_add(view, None, value)

    @staticmethod
    def swap(view, value):
        return jax.ref.swap(view, None, value)

    @staticmethod
    def scoped(body, shape):
        return pl.run_scoped(body, pltpu.VMEM(shape, jnp.float32))


class Memory:
    """What nothing has written holds a harmless number."""

    def __init__(self, shape, dtype=np.float32, array=None):
        self.shape = shape
        self.flat = np.full(int(np.prod(shape)), 1, dtype) if array is None else array.reshape(-1)

    def whole(self):
        return Window(self, np.arange(self.flat.size).reshape(self.shape))


class Window:
    """A position of -1 is padding."""

    def __init__(self, memory, positions):
        self.memory, self.positions, self.shape = memory, positions, positions.shape
        self.dtype = memory.flat.dtype

    @property
    def at(self):
        return _At(self)

    def reshape(self, *shape):
        return Window(self.memory, self.positions.reshape(*shape))

    def __getitem__(self, index):
        return InLoop.load(self.at[index])

    def __setitem__(self, index, value):
        InLoop.store(self.at[index], value)


class _At:
    def __init__(self, window):
        self.window = window

    def __getitem__(self, index):
        """Past the end of a ref there is padding."""
        positions, terms = self.window.positions, index if isinstance(index, tuple) else (index,)
        for axis, term in enumerate(terms):
            end = term.stop if isinstance(term, slice) else None
            if isinstance(term, np.ndarray):
                end = term.max() + 1
            if end is not None and end > positions.shape[axis]:
                widths = [(0, 0)] * positions.ndim
                widths[axis] = (0, end - positions.shape[axis])
                positions = np.pad(positions, widths, constant_values=-1)
        return Window(self.window.memory, np.asarray(positions[index]))


class InLoop:
    np = np

    def __init__(self, point, grid):
        self.id, self.size = point.__getitem__, grid.__getitem__

    @staticmethod
    def when(condition):
        return lambda body: body() if condition else None

    @staticmethod
    def ds(start, size, stride=1):
        return slice(int(start), int(start) + (size - 1) * stride + 1, stride)

    @staticmethod
    def fori(lower, upper, body, carry):
        for i in range(int(lower), int(upper)):
            carry = body(i, carry)
        return carry

    @staticmethod
    def switch(index, branches):
        return branches[int(index)]()

    @staticmethod
    def cond(condition, yes, no):
        return yes() if condition else no()

    @staticmethod
    def load(view, mask=True, other=1):
        flat = view.memory.flat
        where = np.where if flat.dtype.kind in "biu" and isinstance(flat, np.ndarray) else jnp.where
        found = where(view.positions >= 0, flat[view.positions.clip(0)], 1)
        return where(mask, found, other).astype(flat.dtype)

    @staticmethod
    def store(view, value, mask=True):
        positions = np.where(mask, view.positions, -1).reshape(-1)
        targets, last = np.unique(positions[::-1], return_index=True)
        sources = (positions.size - 1 - last)[targets >= 0]
        values = jnp.broadcast_to(value, view.shape).reshape(-1)[sources].astype(view.dtype)
        view.memory.flat = jnp.asarray(view.memory.flat).at[targets[targets >= 0]].set(values)

    @staticmethod
    def add(view, value):
        values = jnp.where(view.positions >= 0, value, 0)
        view.memory.flat = jnp.asarray(view.memory.flat).at[view.positions.clip(0)].add(values)

    @staticmethod
    def swap(view, value):
        old, view[...] = view[...], value
        return old

    @staticmethod
    def copy(source, target):
        target[...] = source[...]

    @staticmethod
    def scoped(body, shape):
        return body(Memory(shape).whole())


@dataclasses.dataclass
class Program:
    """`args` are differentiated if they are floats. Every element of a result has to be defined."""

    kernel: object
    args: list
    out_shapes: list
    grid: tuple = ()
    in_specs: list | None = None
    out_specs: list | None = None
    scratch: list = ()
    tables: list = ()
    aliases: dict = dataclasses.field(default_factory=dict)
    dynamic_axes: tuple = ()
    params: object = None

    def __post_init__(self):
        self.in_specs = self.in_specs or [pl.BlockSpec()] * len(self.args)
        self.out_specs = self.out_specs or [pl.BlockSpec()] * len(self.out_shapes)
        self.out_shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.out_shapes]

    @property
    def floats(self):
        return [x for x in self.args if jnp.issubdtype(x.dtype, jnp.floating)]

    def _with(self, floats):
        given = iter(floats)
        return [next(given) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in self.args]

    def call(self, *floats, mode=True):
        grid = [
            lax.optimization_barrier(jnp.int32(size)) if axis in self.dynamic_axes else size
            for axis, size in enumerate(self.grid)
        ]
        spec = pltpu.PrefetchScalarGridSpec(
            len(self.tables), tuple(grid), self.in_specs, self.out_specs, self.scratch
        )
        return pl.pallas_call(
            lambda *refs: self.kernel(InKernel, *refs),
            self.out_shapes,
            grid_spec=spec,
            input_output_aliases={len(self.tables) + a: b for a, b in self.aliases.items()},
            compiler_params=self.params,
            interpret=mode,
        )(*self.tables, *self._with(floats))

    def loop(self, *floats):
        inputs = [Memory(x.shape, array=x) for x in self._with(floats)]
        outputs = [Memory(x.shape, x.dtype) for x in self.out_shapes]
        for source, output in self.aliases.items():
            outputs[output] = inputs[source]
        scratch = [Memory(x.shape, x.dtype).whole() for x in self.scratch]
        tables = [Memory(x.shape, array=x).whole() for x in self.tables]
        for point in itertools.product(*map(range, self.grid)):
            pairs = zip([*inputs, *outputs], [*self.in_specs, *self.out_specs])
            refs = [_block(memory, spec, [*point, *self.tables]) for memory, spec in pairs]
            for source in self.aliases:  # It keeps what it held when the step began.
                if self.in_specs[source].memory_space is not pl.ANY:
                    frozen = Memory(inputs[source].shape, array=inputs[source].flat)
                    refs[source] = Window(frozen, refs[source].positions)
            self.kernel(InLoop(point, self.grid), *tables, *refs, *scratch)
        return tuple(jnp.asarray(x.flat).reshape(x.shape) for x in outputs)


def _block(memory, spec, arguments):
    if spec.block_shape is None:
        return memory.whole()
    indices = spec.index_map(*arguments)
    positions = np.arange(memory.flat.size).reshape(memory.shape)
    for axis, (dim, index) in enumerate(zip(spec.block_shape, map(int, np.atleast_1d(indices)))):
        size = 1 if dim is None else getattr(dim, "block_size", dim)
        start = index - dim.padding[0] if isinstance(dim, pl.Element) else index * size
        wanted = np.arange(start, start + size)
        inside = (wanted >= 0) & (wanted < memory.shape[axis])
        inside = inside.reshape([-1] + [1] * (positions.ndim - axis - 1))
        positions = np.where(inside, positions.take(wanted, axis, mode="clip"), -1)
    kept = [size for size, dim in zip(positions.shape, spec.block_shape) if dim is not None]
    return Window(memory, positions.reshape(kept))


def gradient(fn):
    """That of a sum in which every element of every result has another weight."""

    def loss(*floats):
        results = [x for x in jax.tree.leaves(fn(*floats)) if jnp.issubdtype(x.dtype, jnp.floating)]
        return sum(jnp.sum(x * normal(*x.shape, seed=7 + n)) for n, x in enumerate(results))

    return lambda *floats: jax.grad(loss, tuple(range(len(floats))))(*floats)


def assert_close(got, wanted, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.isfinite(b).all(), "the reference is not finite"
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(1, np.abs(b).max(initial=0)))
