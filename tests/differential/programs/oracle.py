"""docs/semantics.md as a loop over the grid, in NumPy alone.

A program's source runs here unchanged, with stand-ins for the modules that it would import.
"""

import collections
import itertools
import math
from types import SimpleNamespace

import numpy as np

from tests.differential.programs import arrays
from tests.differential.programs.arrays import Array, UndefinedProgram, decided, lift, where

ANY = "ANY"
PADDING, OUTSIDE = -1, -2
Shape = collections.namedtuple("Shape", "shape dtype")
Slice = collections.namedtuple("Slice", "start size stride", defaults=[1])
BlockSpec = collections.namedtuple("BlockSpec", "block index_map memory_space", defaults=[None] * 3)


class Memory:
    """A flat array. It starts undefined unless it is given contents."""

    def __init__(self, shape, contents=None):
        size = math.prod(shape)
        self.shape = shape
        self.data = np.zeros(size, np.int32) if contents is None else contents.flatten()
        self.undefined = np.full(size, contents is None)
        self.is_result = False
        self.copies = collections.defaultdict(list)  # Of semaphores: those that each one awaits.

    def copy(self):
        copy = Memory(self.shape, self.data)
        copy.undefined = self.undefined.copy()
        return copy

    def whole(self):
        return Ref(self, np.arange(self.data.size).reshape(self.shape))

    def block(self, sizes, index):
        sizes_and_indices = zip(self.shape, sizes, index, strict=True)
        axes = []
        for extent, size, position in sizes_and_indices:
            start = int(decided(position)) * (size or 1)
            if not 0 <= start < extent:
                raise UndefinedProgram("a block is wholly outside its array")
            axes.append(start + np.arange(size or 1))
        places = pick(self.whole().places, np.ix_(*axes), PADDING)
        return Ref(self, places.reshape([size for size in sizes if size]))


def pick(places, positions, elsewhere):
    """`places[positions]`, with `elsewhere` for the positions that are out of bounds."""
    positions = np.broadcast_arrays(*positions)
    clipped = tuple(np.clip(p, 0, extent - 1) for p, extent in zip(positions, places.shape))
    inside = np.all([p == c for p, c in zip(positions, clipped)], axis=0)
    return np.where(inside, places[clipped], elsewhere)


class View:
    def __init__(self, ref):
        self.ref = ref

    def __getitem__(self, index):
        """An index array keeps its axis in place, since programs put no slice before one."""
        places = self.ref.places
        index = () if index is ... else index if type(index) is tuple else (index,)
        index += (slice(None),) * (places.ndim - len(index))
        axes = []
        for extent, part in zip(places.shape, index, strict=True):
            if isinstance(part, slice):
                axes.append(np.arange(extent)[part])
            elif isinstance(part, Slice):
                start, size = int(decided(part.start)), int(decided(part.size))
                axes.append(start + part.stride * np.arange(size))
            else:
                point = decided(part)
                axes.append(np.where(point < 0, point + extent, point))
        picked = pick(places, np.ix_(*map(np.atleast_1d, axes)), OUTSIDE)
        return Ref(self.ref.memory, picked.reshape([axis.size for axis in axes if axis.ndim]))


class Ref:
    """Holds, for each of its elements, a place in a memory, or PADDING, or OUTSIDE."""

    at = property(View)

    def __init__(self, memory, places):
        self.memory, self.places = memory, places

    def __getitem__(self, index):
        return self.at[index].load()

    def __setitem__(self, index, value):
        self.at[index].store(value)

    def reshape(self, *shape):
        return Ref(self.memory, self.places.reshape(shape))

    def touched(self, mask):
        mask = np.broadcast_to(True if mask is None else decided(mask), self.places.shape)
        if (mask & (self.places == OUTSIDE)).any():
            raise UndefinedProgram("an access is outside its ref")
        return mask & (self.places != PADDING)

    def load(self, mask=None, other=None):
        undefined = self.memory.undefined[self.places] | ~self.touched(mask)
        value = Array(self.memory.data[self.places], undefined)
        return value if other is None else where(mask, value, other)

    def store(self, value, mask=None):
        assert (value.shape, value.dtype) == (self.places.shape, np.int32)
        touched = self.touched(mask)
        places = self.places[touched]
        if np.unique(places).size < places.size:
            raise UndefinedProgram("a store names an element twice")
        if self.memory.is_result and value.undefined[touched].any():
            raise UndefinedProgram("an undefined value is stored in a result")
        self.memory.data[places] = value.data[touched]
        self.memory.undefined[places] = value.undefined[touched]


class Copy:
    """A DMA happens as late as it may: when it is waited for. Its semaphore holds it until then."""

    def __init__(self, source, target, semaphore):
        self.ends = source, target
        self.pending = semaphore.memory.copies[int(semaphore.places)]

    def start(self):
        self.pending.append(self.ends)

    def wait(self):
        if not self.pending:
            raise UndefinedProgram("a wait never ends")
        source, target = self.pending.pop()
        target.store(source.load())


class Oracle:
    """Stands in for `minipallas`.

    Args:
        written: the positions of the inputs that the kernel writes anywhere in its text.
    """

    ANY, BlockSpec, ds = ANY, BlockSpec, Slice

    def __init__(self, written):
        self.written = written
        self.grid = self.point = ()

    def program_id(self, axis):
        return lift(self.point[axis])

    def num_programs(self, axis):
        return lift(self.grid[axis])

    def when(self, condition):
        return lambda body: body() if decided(condition) else None

    def run_scoped(self, body, *shapes):
        return body(*(Memory(shape.shape).whole() for shape in shapes))

    def pallas_call(
        self, kernel, out_shape, *, grid_spec=None, interpret, compiler_params=None, **spec
    ):
        return lambda *args: self.run(kernel, out_shape, args, **(grid_spec or {}), **spec)

    def run(
        self,
        kernel,
        out_shape,
        args,
        grid,
        in_specs,
        out_specs,
        scratch_shapes=(),
        num_scalar_prefetch=0,
        input_output_aliases=None,
    ):
        aliases = input_output_aliases or {}
        inputs = [Memory(arg.shape, arg) for arg in args]
        outputs = [Memory(shape.shape) for shape in out_shape]
        for source, target in aliases.items():
            outputs[target] = inputs[source]
        for output in outputs:
            output.is_result = True
        tables = [memory.whole() for memory in inputs[:num_scalar_prefetch]]
        scratch = [Memory(shape.shape).whole() for shape in scratch_shapes]

        def window(memory, spec):
            if spec.block is None:
                return memory.whole()
            return memory.block(spec.block, spec.index_map(*map(lift, self.point), *tables))

        self.grid = tuple(int(decided(size)) for size in grid)
        for point in itertools.product(*map(range, self.grid)):
            self.point = point
            refs = []
            for n, spec in enumerate(in_specs, num_scalar_prefetch):
                keeps = n in aliases and n not in self.written and spec.memory_space != ANY
                refs.append(window(inputs[n].copy() if keeps else inputs[n], spec))
            kernel(*tables, *refs, *map(window, outputs, out_specs), *scratch)
        return [output.whole()[...] for output in outputs]


def evaluate(source, written=()):
    """The results of a program, as `Array`s. Raises `UndefinedProgram` if it has none."""
    names = dict(
        np=np,
        jax=SimpleNamespace(ShapeDtypeStruct=Shape),
        jnp=arrays.jnp,
        lax=arrays.lax,
        pl=Oracle(written),
        plt=SimpleNamespace(load=Ref.load, store=Ref.store),
        pltpu=SimpleNamespace(
            PrefetchScalarGridSpec=dict,
            CompilerParams=list,
            VMEM=Shape,
            SMEM=Shape,
            SemaphoreType=SimpleNamespace(DMA=lambda shape: Shape(shape, np.int32)),
            make_async_copy=Copy,
        ),
    )
    exec(source, names)
    return names["call"](*names["args"], interpret=None)
