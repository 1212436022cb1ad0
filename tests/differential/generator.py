"""A hypothesis strategy for kernels, each with the same computation in plain JAX beside it.

A kernel loads two blocks through an indexer, passes them through a few steps, and stores one.
Steps keep floats on a grid of small exact values, so that results can be compared for equality
whatever order a target adds in. Only the last step may round.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import minipallas as pl
from tests.differential.values import edge_values, kind_of

DTYPES = [
    *("float32", "int32", "uint32", "bfloat16", "bool", "int8", "uint8", "int16", "uint16"),
    *("float16", "float8_e4m3fn", "float8_e5m2", "int64", "uint64", "float64"),
]
BLOCKS = [
    *((8, 128), (16, 128), (32, 256), (8, 8), (5, 7), (1, 33), (12, 200)),
    *((2, 8, 128), (3, 4, 5), (128,), (19,)),
]


@dataclasses.dataclass(frozen=True)
class Step:
    """Maps the pair (x, y) to a new x. `kinds` has b, i, u or f for the dtypes that it takes."""

    name: str
    fn: Callable
    kinds: str = "biuf"
    mixes_elements: bool = False

    def __call__(self, x, y):
        return self.fn(x, y), y

    def __repr__(self):
        return self.name


@dataclasses.dataclass(frozen=True, repr=False)
class Both(Step):
    """Changes the shape or the dtype of x and of y alike."""

    def __call__(self, x, y):
        return self.fn(x), self.fn(y)


def exact(x):
    """Brings floats back to numbers that every dtype holds. NaN stays NaN."""
    return jnp.floor(jnp.clip(x, -7, 7)) if kind_of(x.dtype) == "f" else x


def summed(fn):
    """An op that adds many elements, done where small whole numbers add exactly."""

    def apply(x, y):
        wide = exact(x).astype(jnp.float32) if kind_of(x.dtype) == "f" else x
        return jnp.broadcast_to(exact(fn(wide)).astype(x.dtype), x.shape)

    return apply


def along(fn, axis):
    return lambda x, y: jnp.broadcast_to(fn(x, axis=axis, keepdims=True), x.shape).astype(x.dtype)


def indices_from(y, axis):
    return (lax.broadcasted_iota(jnp.int32, y.shape, y.ndim - 1) * 3 + (y > 0)) % y.shape[axis]


def square_product(x):
    return jnp.einsum("...ij,...kj->...ik", x, x).sum(-1, keepdims=True) if x.ndim > 1 else x @ x


ELEMENTWISE = [
    Step("add", lambda x, y: exact(exact(x) + exact(y))),
    Step("subtract", lambda x, y: exact(exact(x) - exact(y)), "iuf"),
    Step("multiply", lambda x, y: exact(exact(x) * exact(y))),
    Step("maximum", jnp.maximum),
    Step("minimum", jnp.minimum),
    Step("less", lambda x, y: (x < y).astype(x.dtype)),
    Step("select", lambda x, y: jnp.where(x != y, y, x)),
    Step("negative", lambda x, y: -x, "iuf"),
    Step("abs", lambda x, y: abs(x)),
    Step("sign", lambda x, y: jnp.sign(x), "iuf"),
    Step("round", lambda x, y: jnp.round(x), "f"),
    Step("ceil", lambda x, y: jnp.ceil(x), "f"),
    Step("isfinite", lambda x, y: jnp.where(jnp.isfinite(x), x, y), "f"),
    Step("div", lax.div, "iu"),
    Step("rem", lax.rem, "iu"),
    Step("floor_divide", jnp.floor_divide, "iu"),
    Step("shift_left", lax.shift_left, "iu"),
    Step("shift_right_logical", lax.shift_right_logical, "iu"),
    Step("shift_right_arithmetic", lax.shift_right_arithmetic, "iu"),
    Step("bitwise", lambda x, y: (x ^ y) | (~x & y), "biu"),
    Step("bit_counts", lambda x, y: lax.population_count(x) + lax.clz(y), "iu"),
    Step("cube", lambda x, y: x**3, "iu"),
]
_FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "logistic", "sin", "cos", "erf")
_FUNCTIONS += ("asinh",)
ROUNDING = [
    Step("divide", lax.div, "f"),
    Step("atan2", lax.atan2, "f"),
    *(
        Step(name, lambda x, y, name=name: getattr(lax, name)(jnp.clip(x, -7, 7)), "f")
        for name in _FUNCTIONS
    ),
]


def mixing_steps(shape, axis):
    size = shape[axis]
    cut = functools.partial(lax.slice_in_dim, axis=axis)
    steps = [
        *(Step(fn.__name__, along(fn, axis)) for fn in (jnp.max, jnp.min, jnp.any, jnp.all)),
        *(Step(fn.__name__, along(fn, axis)) for fn in (jnp.argmax, jnp.argmin)),
        Step("sum", summed(lambda x: x.sum(axis, keepdims=True))),
        Step("sum_all", summed(jnp.sum)),
        Step("prod", along(jnp.prod, axis), "iu"),
        Step("cumsum", summed(lambda x: jnp.cumsum(x, axis))),
        Step("cummax", lambda x, y: lax.cummax(x, axis, reverse=True), "iuf"),
        Step("dot", summed(square_product), "if"),
        Step("flip", lambda x, y: jnp.flip(x, axis)),
        Step("roll", lambda x, y: jnp.roll(x, 3, axis)),
        Step("sort", lambda x, y: jnp.sort(x, axis)),
        Step("take", lambda x, y: jnp.take_along_axis(x, indices_from(y, axis), axis)),
        Step("set", lambda x, y: x.at[size // 2 % shape[0]].set(y[0])),
        Both("slice", lambda x: cut(x, size // 3, size)),
        Both("strided_slice", lambda x: cut(x, 0, size, 2)),
        Both("concatenate", lambda x: jnp.concatenate([cut(x, 0, size // 2 + 1), x], axis)),
        Both("pad", lambda x: jnp.pad(x, [(2 * (a == axis), 1) for a in range(x.ndim)])),
        Both("transpose", lambda x: jnp.swapaxes(x, axis, -1 if axis == 0 else 0)),
        Both("reshape", lambda x: x.reshape(x.shape[-1], -1)),
    ]
    return [dataclasses.replace(s, name=f"{s.name}[{axis}]", mixes_elements=True) for s in steps]


def _odd_many_are_positive(y):
    return (y > 0).astype(jnp.int32).sum() % 2 == 1


CONTROL_FLOW = {
    "fori_loop": lambda fn, x, y: lax.fori_loop(0, 3, lambda _, x: fn(x, y), x),
    "scan": lambda fn, x, y: lax.scan(lambda x, _: (fn(x, y), None), x, length=2)[0],
    "while_loop": lambda fn, x, y: lax.while_loop(
        lambda state: state[0] < 5, lambda state: (state[0] * 3, fn(state[1], y)), (1, x)
    )[1],
    "cond": lambda fn, x, y: lax.cond(_odd_many_are_positive(y), fn, lambda x, y: y, x, y),
    "switch": lambda fn, x, y: lax.switch(
        _odd_many_are_positive(y) + jnp.int32(1), [lambda x, y: x, fn, lambda x, y: fn(y, x)], x, y
    ),
}


def under(name, step):
    fn = functools.partial(CONTROL_FLOW[name], step.fn)
    mixes = step.mixes_elements or name in ("cond", "switch")
    return Step(f"{name}({step.name})", fn, step.kinds, mixes)


# Each takes a ref or an array, the number of the program, and a function like `pl.ds`.
INDEXERS = {
    "whole": lambda r, i, ds: r[...],
    "negative": lambda r, i, ds: r[-1:] if r.ndim == 1 else r[-1],
    "stepped": lambda r, i, ds: r[::2],
    "reversed": lambda r, i, ds: r[::-1],
    "dynamic_row": lambda r, i, ds: r[ds(i % r.shape[0], 1)],
    "dynamic_half": lambda r, i, ds: r[ds(i % 2 * (r.shape[0] // 2), max(r.shape[0] // 2, 1))],
    "array": lambda r, i, ds: r[(jnp.arange(4, dtype=jnp.int32) * 5 + i) % r.shape[0]],
}


@dataclasses.dataclass(frozen=True)
class Case:
    dtype: str
    block: tuple
    grid: tuple  # Blocks along the leading axes.
    overhang: int  # How far the last block of the first axis reaches past the array.
    indexer: str
    steps: tuple
    seed: int
    x64: bool

    @property
    def rounds(self):
        return self.steps[-1] in ROUNDING

    @property
    def args(self):
        shape = self._tiled(self.block)
        return [edge_values(self.dtype, shape, self.seed + n, small=True) for n in (0, 1)]

    def _tiled(self, block):
        shape = [size * n for size, n in itertools.zip_longest(block, self.grid, fillvalue=1)]
        return (shape[0] - self.overhang, *shape[1:])

    def _compute(self, x, y, program, ds):
        x, y = (INDEXERS[self.indexer](source, program, ds) for source in (x, y))
        for step in self.steps:
            x, y = step(x, y)
        return x.reshape((1,) * (len(self.grid) - x.ndim) + x.shape)

    def _result_block(self):
        block = jax.ShapeDtypeStruct(self.block, self.dtype)
        return jax.eval_shape(lambda x, y: self._compute(x, y, 0, _arange_ds), block, block)

    def _spec(self, block):
        return pl.BlockSpec(block, lambda *ids: (*ids, *[0] * (len(block) - len(ids))))

    def call(self, **options):
        """The kernel as a function of `args`. `options` go to `pallas_call`."""

        def kernel(x_ref, y_ref, out_ref):
            program = sum(pl.program_id(axis) for axis in range(len(self.grid)))
            out_ref[...] = self._compute(x_ref, y_ref, program, pl.ds)

        result = self._result_block()
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(self._tiled(result.shape), result.dtype),
            grid=self.grid,
            in_specs=[self._spec(self.block)] * 2,
            out_specs=self._spec(result.shape),
            **options,
        )

    def reference(self, x, y):
        """The same in plain JAX, block by block."""
        result = self._result_block()
        x, y = (jnp.pad(a, [(0, self.overhang)] + [(0, 0)] * (a.ndim - 1)) for a in (x, y))
        shape = self._tiled(result.shape)
        out = jnp.zeros((shape[0] + self.overhang, *shape[1:]), result.dtype)
        for ids in np.ndindex(*self.grid):
            source, target = (
                tuple(slice(i * size, (i + 1) * size) for i, size in zip(ids, block))
                for block in (self.block, result.shape)
            )
            out = out.at[target].set(self._compute(x[source], y[source], sum(ids), _arange_ds))
        return out[: shape[0]]


def _arange_ds(start, size):
    return start + jnp.arange(size)


def _cast_to(dtype):
    return Both(f"astype({dtype})", lambda x: x.astype(dtype))


@st.composite
def kernels(draw, dtypes=tuple(DTYPES), blocks=tuple(BLOCKS)):
    """Cases. Build, trace and run one inside `jax.enable_x64(case.x64)`."""
    dtype, block = draw(st.sampled_from(dtypes)), draw(st.sampled_from(blocks))
    grid = tuple(draw(st.lists(st.integers(1, 3), max_size=min(2, len(block)))))
    indexer = draw(st.sampled_from(["whole", *INDEXERS]))
    x64 = dtype.endswith("64") or draw(st.sampled_from([False, False, False, True]))
    dtypes = [name for name in dtypes if x64 or not name.endswith("64")]
    steps = []
    with jax.enable_x64(x64):
        load = functools.partial(INDEXERS[indexer], i=0, ds=_arange_ds)
        value = jax.eval_shape(load, jax.ShapeDtypeStruct(block, dtype))
        for _ in range(draw(st.integers(1, 4))):
            steps.append(draw(_steps(value, dtypes)))
            value, _ = jax.eval_shape(steps[-1].__call__, value, value)
    if kind_of(value.dtype) == "f" and draw(st.booleans()):
        steps.append(draw(st.sampled_from(ROUNDING)))
    local = indexer == "whole" and not any(step.mixes_elements for step in steps)
    overhang = draw(st.integers(0, block[0] - 1)) if local and grid and grid[0] > 1 else 0
    return Case(dtype, block, grid, overhang, indexer, tuple(steps), draw(st.integers(0, 99)), x64)


@st.composite
def _steps(draw, value, dtypes):
    family = draw(st.sampled_from(["elementwise", "mixing", "mixing", "cast"]))
    if family == "cast":
        return _cast_to(draw(st.sampled_from(dtypes)))
    axis = draw(st.integers(0, value.ndim - 1))
    choices = ELEMENTWISE if family == "elementwise" else mixing_steps(value.shape, axis)
    step = draw(st.sampled_from([s for s in choices if kind_of(value.dtype) in s.kinds]))
    control = draw(st.sampled_from([None] * 10 + list(CONTROL_FLOW)))
    return step if control is None or isinstance(step, Both) else under(control, step)


def for_generated_kernels(check, examples, **choices):
    """Calls `check` with the same `examples` cases on every run. `choices` go to `kernels`."""
    settings = hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(examples)(settings(hypothesis.given(kernels(**choices))(check)))()
