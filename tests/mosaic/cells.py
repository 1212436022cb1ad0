"""Ops at every dtype and rank, at sizes that are not multiples of the tile."""

import dataclasses
import functools
import itertools
import math
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minipallas import tpu as pltpu
from minipallas.lowering.expansions.reductions import least
from minipallas.mosaic.target import TARGETS
from tests.differential.values import edge_values, kind_of
from tests.mosaic.harness import CHIPS, EMULATING, SMEM, Trial

DTYPES = (
    "bool int4 uint4 int8 uint8 int16 uint16 int32 uint32 int64 uint64 float32 bfloat16 float16 "
    "float8_e4m3fn float8_e5m2 float8_e4m3b11fnuz float8_e4m3fnuz"
).split()
SHAPES = {
    0: [()],
    1: [(1,), (13,), (128,), (300,)],
    2: [(5, 13), (1, 130), (20, 1), (17, 200), (32, 128)],
    3: [(2, 5, 13), (3, 1, 130), (2, 16, 128), (4, 9, 1)],
    4: [(2, 3, 5, 7), (1, 2, 9, 130)],
}


@dataclasses.dataclass(frozen=True)
class Op:
    """`function(rng, x, y)` may draw its static arguments from `rng`."""

    function: object
    kinds: str = "biuf"
    least_rank: int = 0
    rounds: bool = False
    small: bool = False


def _plain(names, kinds, arity, module=lax, **options):
    def op(function):
        return Op(lambda rng, *xy: function(*xy[:arity]), kinds, **options)

    return {name: op(getattr(module, name)) for name in names.split()}


def _on_an_axis(function, kinds="biuf", **options):
    return Op(lambda rng, x, y: function(x, rng.randrange(x.ndim)), kinds, 1, **options)


def _on_axes(function, kinds="biuf", **options):
    def apply(rng, x, y):
        return function(x, tuple(sorted(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))))

    return Op(apply, kinds, 1, **options)


def _exactly(function):
    """Narrow floats are summed in float32 here, which XLA does not promise."""

    def apply(x, axes):
        wide = x.astype(np.float32) if kind_of(x.dtype) == "f" else x
        return function(wide, axes)

    return apply


def _nonzero(y):
    return jnp.where(y == 0, jnp.ones_like(y), y)


def _indices(y, size):
    """Integers from 0 to `size` that vary from element to element."""
    steps = sum(
        lax.broadcasted_iota(np.int32, y.shape, axis) * (3 + axis) for axis in range(y.ndim)
    )
    return (steps + (y == 1).astype(np.int32) * 5) % size


def _start(rng, y, size):
    return (y.reshape(-1)[0] == 1).astype(np.int32) + rng.randint(-1, size)


def _factors(rng, size, rank):
    if rank == 1:
        return (size,)
    last = rng.choice([n for n in range(1, size + 1) if size % n == 0 and size // n < 300])
    return (*_factors(rng, size // last, rank - 1), last)


def _slice(rng, x, y):
    starts = [rng.randrange(size) for size in x.shape]
    limits = [rng.randint(start + 1, size) for start, size in zip(starts, x.shape)]
    return lax.slice(x, starts, limits, [rng.choice([1, 1, 2, 3]) for _ in starts])


def _pad(rng, x, y):
    edges = [(rng.randint(-1, 3), rng.randint(1, 3), rng.choice([0, 0, 1])) for _ in x.shape]
    return lax.pad(x, y.reshape(-1)[0], edges)


def _broadcast(rng, x, y):
    shape = list(x.shape)
    for size in rng.sample([1, 3, 9], rng.randint(1, 2) if x.size < 500 else 1):
        position = rng.randint(0, len(shape))
        x = jnp.expand_dims(x, position)
        shape.insert(position, size)
    return jnp.broadcast_to(x, shape)


def _dynamic_slice(rng, x, y):
    sizes = [rng.randint(1, size) for size in x.shape]
    return lax.dynamic_slice(x, [_start(rng, y, size) for size in x.shape], sizes)


def _dynamic_update_slice(rng, x, y):
    update = y[tuple(slice(rng.randint(1, size)) for size in x.shape)]
    return lax.dynamic_update_slice(x, update, [_start(rng, y, size) for size in x.shape])


def _take_along_axis(rng, x, y):
    axis = rng.randrange(x.ndim)
    indices = lax.slice_in_dim(
        _indices(y, x.shape[axis]), 0, rng.randint(1, x.shape[axis]), 1, axis
    )
    return jnp.take_along_axis(x, indices, axis)


def _lookup(rng, x, y):
    """An index with an array on one axis, some of whose entries are out of range."""
    axis = rng.randrange(x.ndim)
    return (*[slice(None)] * axis, _indices(y.reshape(-1)[:5], x.shape[axis] + 1))


def _scatter(method):
    def apply(rng, x, y):
        index = _lookup(rng, x, y)
        if method == "set":  # The winner among repeated indices is not defined.
            index = (*index[:-1], index[-1][:1])
        return getattr(x.at[index], method)(y[index])

    return apply


def _scatter_box(rng, x, y):
    box = tuple(slice(start := rng.randrange(n), rng.randint(start + 1, n)) for n in x.shape)
    x = getattr(x.at[box], rng.choice(["set", "max"]))(y[box])
    return x.at[_start(rng, y, x.shape[0] + 1)].set(y[0], mode=rng.choice(["drop", "clip"]))


def _greatest_with_its_position(x, axes):
    def combine(a, b):
        first = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(first, a[0], b[0]), lax.select(first, a[1], b[1])

    positions = lax.broadcasted_iota(np.int32, x.shape, axes[0])
    return lax.reduce((x, positions), (least(x.dtype), np.int32(999)), combine, axes)


def _dot(rng, x, y):
    axis = rng.randrange(x.ndim)
    batch = tuple(a for a in range(x.ndim) if a != axis and (x.shape[a] > 20 or rng.random() < 0.3))
    wide = np.float32 if kind_of(x.dtype) == "f" else np.int32
    result = wide if x.dtype.itemsize < 4 and x.dtype != bool else None
    return lax.dot_general(x, y, (((axis,), (axis,)), (batch, batch)), None, result)


def _roll(rng, x, y):
    axis = rng.randrange(x.ndim)
    shift = rng.choice([rng.randrange(300), _start(rng, y, 300)])
    others = [each for each in range(x.ndim) if each != axis]
    skew = dict(stride=rng.randint(1, 3), stride_axis=rng.choice(others or [0]))
    return pltpu.roll(x, shift, axis, **(skew if others and rng.random() < 0.4 else {}))


def _same_width(rng, x, y):
    width = jax.dtypes.itemsize_bits(x.dtype)
    return lax.bitcast_convert_type(x, f"{'u' * (kind_of(x.dtype) != 'u')}int{width}")


def _another_width(rng, x, y):
    dtype = rng.choice([np.uint8, np.int16, np.int32])
    x = jnp.where(x == x, x, jnp.zeros_like(x))  # Moving a NaN may change its bits.
    return pltpu.bitcast(jnp.concatenate([x] * 8, -2), dtype)


def _packing(rng, x, y):
    packed = jnp.bfloat16 if kind_of(x.dtype) == "f" else np.int16
    words = pltpu.pack_elementwise([x, y], packed_dtype=packed)
    return pltpu.unpack_elementwise(words, index=1, packed_dtype=packed, unpacked_dtype=x.dtype)


def _stochastic_round(rng, x, y):
    bits = _indices(y, 2**16).astype(np.uint32) * 999
    return pltpu.stochastic_round(x.astype(np.float32) * 1.01, bits, target_dtype=x.dtype)


def _mixed_dot(dtype):
    def apply(rng, x, y):
        left, right = (
            jnp.where(v == v, v, jnp.zeros_like(v)).reshape(-1, v.shape[-1]) for v in (x, y)
        )
        return lax.dot_general(
            left.astype(dtype), right, (((1,), (1,)), ((), ())), None, np.float32
        )

    return Op(apply, "if", 1, small=True)


def _loop(rng, x, y):
    def step(i, carry):
        return lax.switch(
            i, [lambda a, b: (b, a), lambda a, b: (a, b), lambda a, b: (b, b)], *carry
        )

    counted = lax.fori_loop(0, 2, step, (x, y))
    return lax.while_loop(lambda c: c[0] < 9, lambda c: (c[0] * 4, c[2], c[1]), (1, *counted))[1:]


OPS = {
    **_plain("add sub mul", "iuf", 2),
    **_plain("max min eq ne lt le gt ge", "biuf", 2),
    **_plain("neg sign square", "iuf", 1),
    **_plain("abs", "if", 1),
    **_plain("bitwise_and bitwise_or bitwise_xor", "biu", 2),
    **_plain("bitwise_not", "biu", 1),
    **_plain("shift_left shift_right_logical shift_right_arithmetic", "iu", 2),
    **_plain("population_count clz", "iu", 1),
    **_plain("floor ceil round is_finite", "f", 1),
    **_plain("rint", "f", 1, jnp),
    **_plain(
        "exp exp2 expm1 log log1p sqrt rsqrt tanh erf logistic", "f", 1, rounds=True, small=True
    ),
    **_plain("sin cos tan", "f", 1, rounds=True, small=True),
    **_plain("pow atan2", "f", 2, rounds=True, small=True),
    "div": Op(lambda rng, x, y: lax.div(x, _nonzero(y)), "iuf", rounds=True, small=True),
    "rem": Op(lambda rng, x, y: lax.rem(x, _nonzero(y)), "iuf", small=True),
    "reciprocal": Op(lambda rng, x, y: pltpu.reciprocal(x), "f", rounds=True, small=True),
    "select": Op(lambda rng, x, y: jnp.where(x == 1, x, y)),
    "select_scalars": Op(lambda rng, x, y: jnp.where(x == 1, x.ravel()[0], y.ravel()[0])),
    "clamp": Op(lambda rng, x, y: lax.clamp(y, x, jnp.ones_like(x)), "iuf"),
    "control_flow": Op(_loop),
    "bitcast": Op(_same_width, "iuf"),
    "packed_bitcast": Op(_another_width, "iuf", 2),
    "iota": Op(lambda rng, x, y: lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1), "iuf", 1),
    "broadcast": Op(_broadcast),
    "reshape": Op(lambda rng, x, y: x.reshape(_factors(rng, x.size, rng.randint(1, 4)))),
    "transpose": Op(lambda rng, x, y: x.transpose(rng.sample(range(x.ndim), x.ndim)), least_rank=2),
    "slice": Op(_slice, least_rank=1),
    "element": Op(lambda rng, x, y: x[tuple(map(rng.randrange, x.shape))], least_rank=1),
    "concatenate": Op(
        lambda rng, x, y: jnp.concatenate([x, y], rng.randrange(x.ndim)), least_rank=1
    ),
    "stack": Op(lambda rng, x, y: jnp.stack([x, y], rng.randint(0, x.ndim))),
    "pad": Op(_pad, least_rank=1),
    "flip": _on_axes(jnp.flip),
    "roll": Op(_roll, least_rank=1),
    "dynamic_slice": Op(_dynamic_slice, least_rank=1),
    "dynamic_update_slice": Op(_dynamic_update_slice, least_rank=1),
    "take_along_axis": Op(_take_along_axis, least_rank=1),
    "gather": Op(lambda rng, x, y: x[_lookup(rng, x, y)], least_rank=1),
    "scatter": Op(_scatter("set"), least_rank=1),
    "scatter_max": Op(_scatter("max"), "iuf", 1),
    "scatter_add": Op(_scatter("add"), "iu", 1),
    "scatter_box": Op(_scatter_box, least_rank=1),
    "reduce": _on_axes(_greatest_with_its_position, "biu"),
    "sum": _on_axes(_exactly(lax.reduce_sum), "iuf", small=True),
    "prod": _on_axes(lax.reduce_prod, "iu"),
    "reduce_max": _on_axes(lax.reduce_max),
    "reduce_min": _on_axes(lax.reduce_min),
    "reduce_and": _on_axes(lax.reduce_and, "biu"),
    "reduce_or": _on_axes(lax.reduce_or, "biu"),
    "reduce_xor": _on_axes(lax.reduce_xor, "biu"),
    "argmax": _on_an_axis(lambda x, axis: lax.argmax(x, axis, np.int32)),
    "argmin": _on_an_axis(lambda x, axis: lax.argmin(x, axis, np.int32)),
    "cumsum": _on_an_axis(_exactly(lax.cumsum), "iuf", small=True),
    "cummax": _on_an_axis(functools.partial(lax.cummax, reverse=True), "iuf"),
    "sort": _on_an_axis(lax.sort),
    "argsort": _on_an_axis(lambda x, axis: jnp.argsort(x, axis, dtype=np.int32)),
    "top_k": Op(lambda rng, x, y: lax.top_k(x, min(x.shape[-1], rng.choice([3, 40]))), "iuf", 1),
    "scan": Op(
        lambda rng, x, y: lax.scan(lambda c, row: (row, c), y[0], x, reverse=True), least_rank=1
    ),
    "dot": Op(_dot, least_rank=1, small=True),
    **{f"{dtype}_dot": _mixed_dot(dtype) for dtype in ("float32", "bfloat16")},
    "packing": Op(_packing, "iuf", 1),
    "stochastic_round": Op(_stochastic_round, "f", 1, small=True),
    **{
        f"to_{name}": Op(lambda rng, x, y, name=name: x.astype(name))
        for name in [*DTYPES, "float4_e2m1fn"]
    },
}


# These are tried only at the dtypes for which the matrix has them.
ONLY_NATIVE = ("float32_dot", "bfloat16_dot", "packing", "stochastic_round", "to_float4_e2m1fn")
GENERAL_OPS = [name for name in OPS if name not in ONLY_NATIVE]
# The endings of the dtypes at which plain JAX on a CPU fails, or sorts NaN among the numbers.
WITHOUT_REFERENCE = {
    **dict.fromkeys(["abs", "dot", "top_k", "reduce_and", "reduce_or", "reduce_xor"], ("int4",)),
    **dict.fromkeys(["sort", "argsort"], ("fnuz",)),
    "packed_bitcast": ("64",),
}


@dataclasses.dataclass(frozen=True)
class Cell:
    op: str
    dtype: str
    rank: int
    chip: str

    def __str__(self):
        return f"{self.op}-{self.dtype}-rank{self.rank}-{self.chip}"

    @property
    def exists(self):
        op = OPS[self.op]
        if self.dtype.endswith(WITHOUT_REFERENCE.get(self.op, ())):
            return False
        return kind_of(jnp.dtype(self.dtype)) in op.kinds and self.rank >= op.least_rank

    def trial(self):
        op, rng = OPS[self.op], random.Random(str(self))
        shape, seed = rng.choice(SHAPES[self.rank]), rng.randrange(1000)
        if (self.chip, shape) == ("v5p", (32, 128)) and self.dtype.startswith("float8"):
            shape = (24, 128)  # libtpu aborts on two bitcasts of one whole tile before a kernel.
        args = [edge_values(jnp.dtype(self.dtype), shape, seed + n, op.small) for n in (0, 1)]
        options = {"compiler_params": EMULATING} if "64" in str(self) else {}
        if not shape and seed % 2:
            options["in_specs"] = [SMEM, SMEM]

        def function(x, y):
            return op.function(random.Random(seed), x, y)

        return Trial.of_values(function, *args, rounds=op.rounds, **options)


@functools.cache
def all_cells():
    cells = itertools.starmap(Cell, itertools.product(GENERAL_OPS, DTYPES, SHAPES, CHIPS))
    return [cell for cell in cells if cell.exists]


def sample(count, seed):
    """Cells in which each op comes about equally often."""
    rng, by_op = random.Random(seed), {name: [] for name in GENERAL_OPS}
    for cell in all_cells():
        by_op[cell.op].append(cell)
    each = math.ceil(count / len(by_op))
    return rng.sample([cell for cells in by_op.values() for cell in rng.sample(cells, each)], count)


# The op that tries each row of the matrix, where it has another name.
ROW_OPS = {
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(["pack_elementwise", "unpack_elementwise"], "packing"),
    "bitcast_convert_type": "bitcast",
    "broadcast_in_dim": "broadcast",
    "dot_general": "dot",
    "dot_general (bfloat16 by)": "bfloat16_dot",
    "dot_general (float32 by)": "float32_dot",
    "reduce_sum": "sum",
    "select_n": "select",
    "take_along": "take_along_axis",
}


def of_the_matrix(chip):
    """A cell for each native cell of a chip's matrix. Their ranks take turns."""
    ranks = itertools.cycle([1, 2, 3, 4])
    for row, dtypes in TARGETS[chip].matrix.rows.items():
        name = row.removesuffix(" (scalar)")
        op = re.sub(r"convert_element_type \(to (\w+)\)", r"to_\1", ROW_OPS.get(name, name))
        for dtype in sorted(map(str, dtypes)):
            rank = max(next(ranks), OPS[op].least_rank) if name == row else 0
            if (cell := Cell(op, dtype, rank, chip)).exists:
                yield cell
