"""Small uses of JAX's primitives, and awkward inputs for them, with which to try rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.calls.call import pallas_call
from ...core.calls.launch import equations_in
from ...core.dtypes import is_float
from ...core.location import definition, kernel_name
from ...lowering.op_names import op_name
from ...lowering.table import SEVERAL_OPS, Pass, Rewrite, Rule

SHAPES = ((1,), (3,), (2, 3), (5, 7), (8, 128), (3, 130), (2, 3, 5), ())


@dataclasses.dataclass(frozen=True)
class Probe:
    """`source` is an expression in `x`, `y` and `z`, which are arrays of one shape and dtype."""

    source: str
    fn: Callable[..., Any]
    arity: int

    @classmethod
    def of(cls, source: str) -> Probe:
        names = compile(source, "<probe>", "eval").co_names
        arity = max(
            (position for position, name in enumerate("xyz", 1) if name in names), default=1
        )
        scope = {"jax": jax, "jnp": jnp, "lax": lax}
        return cls(source, eval(f"lambda {', '.join('xyz'[:arity])}: {source}", scope), arity)


_REDUCTIONS = "sum prod max min".split()
_SOURCES: dict[str, Sequence[str]] = {
    **{
        f"reduce_{f}": [f"lax.reduce_{f}(x, ({a},))" for a in ("x.ndim - 1", 0)]
        for f in (*_REDUCTIONS, "and", "or", "xor")
    },
    **{
        f"cum{f}": [f"lax.cum{f}(x, x.ndim - 1)", f"lax.cum{f}(x, 0, reverse=True)"]
        for f in (*_REDUCTIONS, "logsumexp")
    },
    **{
        f"arg{f}": [f"lax.arg{f}(x, {a}, jnp.int32)" for a in ("x.ndim - 1", 0)]
        for f in ("max", "min")
    },
    **{name: [f"lax.bitwise_{name}(x, y)"] for name in ("and", "or", "xor")},
    "not": ["lax.bitwise_not(x)"],
    "round": ["lax.round(x)", "lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)"],
    "integer_pow": [f"lax.integer_pow(x, {power})" for power in (3, 0, -2)],
    "convert_element_type": [
        f"x.astype(jnp.{to})" for to in ("float32", "int32", "bfloat16", "int8", "bool_")
    ],
    "bitcast_convert_type": ["lax.bitcast_convert_type(x, f'uint{8 * x.dtype.itemsize}')"],
    "reduce_precision": ["lax.reduce_precision(x, 5, 2)"],
    "select_n": ["jnp.where(x < y, x, z)"],
    "dot_general": ["jnp.matmul(x, y.T, precision='highest')"],
    "iota": ["x + lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1)"],
    "broadcast_in_dim": ["jnp.broadcast_to(x, (2, *x.shape))"],
    "reshape": ["x.reshape(-1)"],
    "transpose": ["x.T"],
    "rev": ["jnp.flip(x, -1)", "jnp.flip(x, 0)"],
    "slice": ["x[..., 1:]", "lax.slice_in_dim(x, 0, None, 2)"],
    "concatenate": ["jnp.concatenate([x, y], -1)", "jnp.concatenate([x, y])"],
    "stack": ["jnp.stack([x, y])"],
    "split": ["jnp.split(x, [1], -1)"],
    "tile": ["jnp.tile(x, 2)"],
    "pad": ["jnp.pad(x, 1)"],
    "sort": ["jnp.sort(x)"],
    "top_k": ["lax.top_k(x, min(2, x.shape[-1]))[0]"],
    "gather": ["jnp.take_along_axis(x, (y > 0).astype(jnp.int32) % x.shape[-1], -1)"],
    "scatter": ["x.at[0].set(y[-1])"],
    "scatter-add": ["x.at[0].add(y[-1])"],
    "dynamic_slice": ["lax.dynamic_slice_in_dim(x, (y > 0).sum(dtype=jnp.int32), 1)"],
    "dynamic_update_slice": [
        "lax.dynamic_update_slice_in_dim(x, y[:1], (y > 0).sum(dtype=jnp.int32), 0)"
    ],
}


def probes_for(rule: Rule) -> list[Probe]:
    """What a rule is tried on."""
    if isinstance(rule.action, Rewrite):
        functions = [(rule.action.pattern, rule.action.arity)]
    elif isinstance(rule.action, Pass):
        functions = list(rule.action.examples)
    else:
        return [] if rule.kind == "reject" else probes_of(rule.op, rule.primitive)
    return [Probe(_source_of(fn), fn, arity) for fn, arity in functions]


def _source_of(fn: Callable[..., Any]) -> str:
    place = definition(fn)
    return f"{kernel_name(fn)}, at {place.file_and_line}" if place else kernel_name(fn)


def probes_of(op: str, primitive: Any = None) -> list[Probe]:
    """Uses of `op`. Not all suit every dtype and shape, and a wrong arity suits none."""
    if op in _SOURCES:
        return [Probe.of(source) for source in _SOURCES[op]]
    operands = ["x", "x, y", "x, y, z"]
    if primitive is not None and getattr(lax, f"{op}_p", None) is not primitive:
        return [
            Probe(f"{primitive.name}({x})", primitive.bind, n) for n, x in enumerate(operands, 1)
        ]
    return [Probe.of(f"lax.{op}({x})") for x in operands] if hasattr(lax, op) else []


def uses(probe: Probe, op: str, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    """Whether plain JAX accepts the probe for such operands, and then binds `op`."""
    try:
        traced = jax.make_jaxpr(probe.fn)(*[jax.ShapeDtypeStruct(shape, dtype)] * probe.arity)
    except Exception:  # However JAX or a user's primitive chooses to refuse.
        return False
    if op == SEVERAL_OPS:  # A function of floats is not tried on what it would convert to them.
        return is_float(dtype) or not any(is_float(x.dtype) for x in traced.out_avals)
    jaxpr, _ = compat.open_jaxpr(traced)
    return any(op_name(eqn.primitive) == op for eqn in equations_in(jaxpr))


def as_kernel(fn: Callable[..., Any], **options: Any) -> Callable[..., list[Any]]:
    """`fn` as a call whose kernel loads its arguments and stores its results."""

    def call(*arrays: Any) -> list[Any]:
        def probe(*refs: Any) -> None:
            results = jax.tree.leaves(fn(*(ref[...] for ref in refs[: len(arrays)])))
            for ref, result in zip(refs[len(arrays) :], results):
                ref[...] = result

        shapes = jax.tree.leaves(jax.eval_shape(fn, *arrays))
        return list(pallas_call(probe, shapes, **options)(*arrays))

    return call


@functools.cache
def edge_values(dtype: np.dtype) -> np.ndarray:
    """The simplest come first. There are no subnormals, which XLA flushes to zero."""
    if dtype == np.bool_:
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        numbers = [0, 1, -1, 2, 3, -7, info.bits - 1, info.bits, info.max, info.min, info.min + 1]
        return np.array([int(number) % 2**64 for number in numbers], np.uint64).astype(dtype)
    most, least = float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).smallest_normal)
    floats = [0, 1, -1, 2, 0.5, -0.5, 1.5, 2.5, -2.5, 100, -100, -0.0, np.inf, -np.inf, np.nan]
    return np.array([*floats, 1e-3, 4 * least, most, -most]).astype(dtype)


def inputs_for(
    dtype: np.dtype, shape: tuple[int, ...], arity: int, edges: bool, seed: int
) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    if edges or dtype == np.bool_:
        return [np.asarray(rng.choice(edge_values(dtype), shape)) for _ in range(arity)]
    low = 0 if jnp.issubdtype(dtype, jnp.unsignedinteger) else -7
    return [np.asarray(rng.uniform(low, 7, shape)).astype(dtype) for _ in range(arity)]


def ulps(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For each element, how many values of the dtype lie between the two. NaN equals NaN."""
    if not is_float(expected.dtype):
        return np.asarray(np.abs(actual.astype(object) - expected.astype(object)), np.float64)

    def rank(x: np.ndarray) -> np.ndarray:
        bits = x.view(f"uint{8 * x.itemsize}").astype(object)
        sign = 1 << (compat.itemsize_bits(x.dtype) - 1)
        return np.where(bits >= sign, sign - bits, bits)

    distance = np.asarray(np.abs(rank(actual) - rank(expected)), np.float64)
    nans = np.isnan(actual.astype(np.float64)), np.isnan(expected.astype(np.float64))
    return np.where(nans[0] | nans[1], np.where(nans[0] & nans[1], 0, np.inf), distance)
