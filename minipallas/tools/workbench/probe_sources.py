"""Uses of each op that has parameters, which between them give each parameter several values.

Each is an expression in `x`, `y` and `z`, which are arrays of one shape and dtype. One that does
not suit some shape or dtype is not tried on it. The first of an op's uses is its plainest.
"""

from __future__ import annotations

from collections.abc import Sequence

_REDUCTIONS = "sum prod max min".split()
_LAST, _START = "x.ndim - 1", "(y > 0).sum(dtype=jnp.int32)"
_CHOICE = "(y > 0).astype(jnp.int32)"
_WIDE = "'int32' if x.dtype.kind in 'iu' else 'float32'"
_DTYPES = "float32 int32 bfloat16 int8 bool_ float16 uint32 int16 uint8".split()
# The contracted axes of each operand, and then their batch axes.
_DOTS = [
    "(((0,), (0,)), ((), ()))",
    "(((x.ndim - 1,), (x.ndim - 1,)), ((), ()))",
    "(((x.ndim - 1,), (x.ndim - 1,)), ((0,), (0,)))",
    "(((0,), (0,)), ((1,), (1,)))",
    "(((1, 0), (1, 0)), ((), ()))",
    "(((), ()), ((0,), (0,)))",
]
_UPDATES = {"": "set", "-add": "add", "-mul": "multiply", "-min": "min", "-max": "max"}
# Which of two updates of one place is set is undefined, so these places differ.
_SEVERAL = "x.at[len(x) - 1 - jnp.arange(len(y[:3]))].set(y[:3])"
# The values are 1 and 2, so that every order of the updates of one place gives the same result.
_REPEATED = (
    "(1 + (x > 0)).astype(x.dtype).at[jnp.arange(len(y[:5])) // 3]"
    ".{}((1 + (y[:5] > 0)).astype(x.dtype))"
)

SOURCES: dict[str, Sequence[str]] = {
    **{
        f"reduce_{f}": [f"lax.reduce_{f}(x, ({axes},))" for axes in (_LAST, 0, "0, 1")]
        for f in (*_REDUCTIONS, "and", "or", "xor")
    },
    **{
        f"cum{f}": [
            f"lax.cum{f}(x, {_LAST})",
            f"lax.cum{f}(x, 0, reverse=True)",
            f"lax.cum{f}(x, {_LAST}, reverse=True)",
            f"lax.cum{f}(x, x.ndim - 2)",
        ]
        for f in (*_REDUCTIONS, "logsumexp")
    },
    **{
        f"arg{f}": [
            f"lax.arg{f}(x, {rest})"
            for rest in (f"{_LAST}, jnp.int32", "0, jnp.int32", "1, jnp.uint32")
        ]
        for f in ("max", "min")
    },
    **{name: [f"lax.bitwise_{name}(x, y)"] for name in ("and", "or", "xor")},
    "not": ["lax.bitwise_not(x)"],
    "round": ["lax.round(x)", "lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)"],
    "integer_pow": [f"lax.integer_pow(x, {power})" for power in (3, 0, -2, 2, -1, 5, 19)],
    "convert_element_type": [f"x.astype(jnp.{to})" for to in _DTYPES],
    "bitcast_convert_type": [
        f"lax.bitcast_convert_type(x, {to})"
        for to in ("f'uint{8 * x.dtype.itemsize}'", "f'int{8 * x.dtype.itemsize}'", "jnp.uint8")
    ],
    "reduce_precision": [f"lax.reduce_precision(x, {bits})" for bits in ("5, 2", "8, 7", "4, 3")],
    "select_n": ["jnp.where(x < y, x, z)", f"lax.select_n({_CHOICE} + (x > 0), x, y, z)"],
    "dot_general": [
        "jnp.matmul(x, y.T, precision='highest')",
        *(f"lax.dot_general(x, y, {numbers}, 'highest')" for numbers in _DOTS),
        f"lax.dot(x, y.T, precision='highest', preferred_element_type={_WIDE})",
    ],
    "iota": [
        *(f"x + lax.broadcasted_iota(x.dtype, x.shape, {axis})" for axis in (_LAST, 0)),
        "x + lax.iota(x.dtype, x.shape[-1])",
    ],
    "broadcast_in_dim": [
        "jnp.broadcast_to(x, (2, *x.shape))",
        "lax.broadcast_in_dim(x, (*x.shape, 3), range(x.ndim))",
        "jnp.broadcast_to(x[:1], x.shape)",
    ],
    "reshape": ["x.reshape(-1)", "x.reshape(x.shape[::-1])", "x.reshape(-1, 1)"],
    "transpose": [
        "x.T",
        "x.transpose(1, 2, 0)",
        "x.transpose(0, 2, 1)",
        "jnp.stack([x, y]).transpose(2, 0, 3, 1)",
    ],
    "rev": ["jnp.flip(x, -1)", "jnp.flip(x, 0)", "jnp.flip(x)"],
    "slice": [
        "x[..., 1:]",
        "lax.slice_in_dim(x, 0, None, 2)",
        "lax.slice_in_dim(x, 1, -1, 3, -1)",
        "x[:-1]",
    ],
    "concatenate": [
        "jnp.concatenate([x, y], -1)",
        "jnp.concatenate([x, y])",
        "jnp.concatenate([x, y[:1], z])",
    ],
    "stack": ["jnp.stack([x, y])", "jnp.stack([x, y, z], -1)"],
    "split": ["jnp.split(x, [1], -1)", "jnp.split(x, [1, 2])"],
    "tile": ["jnp.tile(x, 2)", "jnp.tile(x, (3, *[1] * (x.ndim - 1)))"],
    "pad": [
        "jnp.pad(x, 1)",
        "lax.pad(x, y.ravel()[0], [(2, 0, 1)] * x.ndim)",
        "lax.pad(x, y.ravel()[0], [(-1, 3, 0)] * x.ndim)",
    ],
    "sort": ["jnp.sort(x)", "jnp.sort(x, 0)", "lax.sort((x, y))", "lax.sort((x, y), num_keys=2)"],
    "top_k": [
        "lax.top_k(x, min(2, x.shape[-1]))",
        "lax.top_k(x, 1)",
        "lax.top_k(x, 3, axis=0)",
    ],
    "gather": [
        f"jnp.take_along_axis(x, {_CHOICE} % x.shape[-1], -1)",
        f"jnp.take_along_axis(x, {_CHOICE} % len(x), 0)",
        f"x.at[9 * {_CHOICE}.ravel()[:4]].get(mode='clip')",
        f"x.at[9 * {_CHOICE}.ravel()[:4]].get(mode='fill', fill_value=1)",
    ],
    **{
        f"scatter{suffix}": [
            f"x.at[0].{update}(y[-1])",
            f"x.at[..., -1].{update}(y[..., 0])",
            f"x.at[{_START}].{update}(y[0], mode='clip')",
            _SEVERAL if update == "set" else _REPEATED.format(update),
        ]
        for suffix, update in _UPDATES.items()
    },
    "dynamic_slice": [f"lax.dynamic_slice_in_dim(x, {_START}, {rest})" for rest in ("1", "2, -1")],
    "dynamic_update_slice": [
        f"lax.dynamic_update_slice_in_dim(x, y[:1], {_START}, 0)",
        f"lax.dynamic_update_slice_in_dim(x, y[..., :2], {_START}, -1)",
    ],
}
