"""Every op at every dtype, in families that are each tried as one kernel.

A case maps three arrays of one shape and dtype to a result. Cases for rows of the capability
matrix bear the row's name.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from minipallas.triton import capabilities
from tests.differential.values import edge_values, kind_of

DTYPES = sorted(dtype.name for dtype in capabilities.DTYPES)


def from_lax(names, arity):
    """Some ops exist only in the later versions of JAX."""
    functions = {name: getattr(lax, name) for name in names.split() if hasattr(lax, name)}
    return {name: lambda *xs, fn=fn: fn(*xs[:arity]) for name, fn in functions.items()}


def tame(x):
    """Floats as small whole numbers, whose sums are exact in any order."""
    if kind_of(x.dtype) != "f":
        return x
    return jnp.floor(jnp.clip(x.astype(np.float32), -1, 1)).astype(x.dtype)


def moderate(x):
    return jnp.clip(x, -8, 8) if kind_of(x.dtype) == "f" else x


def scattered(x, size):
    return (lax.broadcasted_iota(np.int32, x.shape, 1) * 5 + (x > 0)) % size


def bits(x):
    return lax.bitcast_convert_type(
        x, f"uint{(jnp.finfo if kind_of(x.dtype) == 'f' else jnp.iinfo)(x.dtype).bits}"
    )


EXACT = {
    **from_lax("neg abs sign square floor ceil is_finite population_count clz", 1),
    **from_lax("add sub mul max min eq ne lt le gt ge mulhi", 2),
    **from_lax("shift_left shift_right_logical shift_right_arithmetic", 2),
    "and": lambda x, y, z: x & y,
    "or": lambda x, y, z: x | y,
    "xor": lambda x, y, z: x ^ y,
    "not": lambda x, y, z: ~x,
    "rem": lambda x, y, z: lax.rem(x, y),
    "integer division": lambda x, y, z: lax.div(x | x, y),
    "division by a constant": lambda x, y, z: (x | x) // 3 + x % 5,
    "round": lambda x, y, z: lax.round(x),
    "round to even": lambda x, y, z: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "nextafter": lambda x, y, z: bits(
        lax.nextafter(jnp.where(x == x, x, 1), jnp.where(y == y, y, 1))
    ),
    "reduce_precision": lambda x, y, z: lax.reduce_precision(x, 3, 1),
    "clamp": lax.clamp,
    "select_n": lambda x, y, z: lax.select_n(scattered(x, 3), x, y, z),
    "iota": lambda x, y, z: lax.broadcasted_iota(x.dtype, x.shape, 0),
    "constant": lambda x, y, z: jnp.full_like(x, 3),
    "bitcast": lambda x, y, z: bits(x),
    "bitcast to pieces": lambda x, y, z: lax.bitcast_convert_type(
        bits(x).astype(np.uint32), np.int8
    ),
    "bitcast from pieces": lambda x, y, z: lax.bitcast_convert_type(
        bits(x).astype(np.uint8)[:, :4], np.int32
    ),
}
ROUNDED = {
    **from_lax("log log2 log1p log2p1 sqrt rsqrt cbrt asin acos atan tanh asinh acosh atanh", 1),
    **from_lax("erf erf_inv logistic asinpi acospi atanpi sinpi cospi", 1),
    **from_lax("div atan2 atan2pi", 2),
    **{
        name: lambda x, y, z, fn=fn: fn(moderate(x), moderate(y), moderate(z))
        for name, fn in {
            **from_lax("exp exp2 expm1 exp2m1 sin cos tan sinh cosh erfc one_minus_square", 1),
            **from_lax("pow", 2),
            **from_lax("fma fmuladd", 3),
        }.items()
    },
    "lgamma": lambda x, y, z: lax.lgamma(abs(x) % 8 + 3),
    "digamma": lambda x, y, z: lax.digamma(abs(x) % 8 + 3),
    "integer_pow": lambda x, y, z: moderate(x) ** 2,
    "integer exponent": lambda x, y, z: lax.pow(moderate(x), scattered(y, 5) - 2),
}
CASTS = {f"to {name}": lambda x, y, z, name=name: x.astype(name) for name in DTYPES}
REDUCTIONS = {
    **{
        f"reduce_{name}": lambda x, y, z, name=name: getattr(lax, f"reduce_{name}")(x, (1,))
        for name in ("max", "min", "and", "or", "xor")
    },
    "reduce_sum": lambda x, y, z: lax.reduce_sum(tame(x), (0,)),
    "reduce_prod": lambda x, y, z: lax.reduce_prod(tame(x), (0,)),
    "reduce all axes": lambda x, y, z: jnp.min(jnp.where(x == x, x, jnp.zeros_like(x))),
    "argmax": lambda x, y, z: jnp.argmax(x, 1),
    "argmin": lambda x, y, z: jnp.argmin(x, 0),
    "any": lambda x, y, z: jnp.any(x > y, 0),
    "all": lambda x, y, z: jnp.all(x, 0),
    "cumsum": lambda x, y, z: lax.cumsum(tame(x), 0, reverse=True),
    "cumprod": lambda x, y, z: lax.cumprod(tame(x), 1),
    "cummax": lambda x, y, z: lax.cummax(x, 1, reverse=True),
    "cummin": lambda x, y, z: lax.cummin(x, 0),
    "sort": lambda x, y, z: lax.sort((x, y), 1, num_keys=1),
    "top_k": lambda x, y, z: lax.top_k(jnp.where(x == x, x, jnp.ones_like(x)), 3)[0],
}
MOVES = {
    "take_along": lambda x, y, z: jnp.take_along_axis(x, scattered(y, x.shape[1]), 1),
    "transpose": lambda x, y, z: x.T,
    "reshape": lambda x, y, z: x.reshape(2, -1),
    "one element": lambda x, y, z: x[3, 5],
    "slice": lambda x, y, z: x[1:4, 2::3],
    "halves": lambda x, y, z: x[:, :8],
    "concatenate": lambda x, y, z: jnp.concatenate([x, y, z]),
    "stack": lambda x, y, z: jnp.stack([x, y], -1),
    "pad": lambda x, y, z: lax.pad(x, y[0, 0], [(1, 2, 0), (-1, 0, 1)]),
    "flip": lambda x, y, z: x[::-1, ::-1],
    "roll": lambda x, y, z: jnp.roll(x, scattered(y, 7)[0, 1], 1),
    "dynamic_slice": lambda x, y, z: lax.dynamic_slice(x, scattered(y, 7)[0, :2], (2, 3)),
    "set": lambda x, y, z: x.at[2].set(y[0]),
}


def _product(x, y, wide):
    """A matrix product large enough for the tensor cores, accumulated in 32 bits if `wide`."""
    a, b = (jnp.tile(tame(v), (4, 2)) for v in (x, y))
    accumulator = np.float32 if kind_of(x.dtype) == "f" else np.int32
    wanted = accumulator if wide and x.dtype.itemsize < 4 else None
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), preferred_element_type=wanted)


DOTS = {
    "dot_general": lambda x, y, z: _product(x, y, wide=True),
    "narrow result": lambda x, y, z: _product(x, y, wide=False),
    "vector": lambda x, y, z: tame(x) @ tame(y)[0],
}
FAMILIES = {
    "exact": EXACT,
    "rounded": ROUNDED,
    "casts": CASTS,
    "reductions": REDUCTIONS,
    "moves": MOVES,
    "dots": DOTS,
}
# Any shape is padded and masked; one of powers of two is not.
SHAPES = {"odd": (6, 13), "even": (8, 16)}


def operands(dtype, shape):
    return [edge_values(dtype, SHAPES[shape], seed) for seed in range(3)]


def has_a_reference(name, dtype):
    """Whether XLA's CPU backend computes the case, and rightly."""
    if name == "fma":
        return dtype in ("float32", "float64")
    if name in ROUNDED and "float8" in dtype and jax.__version_info__ < (0, 12):
        return False  # Some fail to compile there, and some never finish.
    if "int4" in dtype:
        return name not in ("mulhi", *DOTS)
    return not (("float8" in dtype and "gamma" in name) or ("fnuz" in dtype and name == "sort"))


@functools.cache
def valid_cases(family, dtype):
    """The cases that plain JAX accepts at `dtype`. Call it with x64 on."""

    def accepts(fn):
        try:
            jax.eval_shape(fn, *operands(dtype, "odd"))
        except (TypeError, ValueError):
            return False
        return True

    cases = FAMILIES[family].items()
    return {name: fn for name, fn in cases if accepts(fn) and has_a_reference(name, dtype)}


def as_one_function(family, dtype):
    cases = valid_cases(family, dtype)
    return lambda *xs: {name: fn(*xs) for name, fn in cases.items()}
