"""Small uses of JAX's primitives, and awkward inputs for them, with which to try rules."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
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
from .probe_sources import SOURCES

SHAPES = ((1,), (3,), (2, 3), (5, 7), (8, 128), (3, 130), (2, 3, 5), ())
# For the ops that are not elementwise, whose rules may work only up to some length.
LONG_SHAPES = ((2, 5000), (5000, 2))
_MOST_ELEMENTS = 1 << 18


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
    if op in SOURCES:
        return [Probe.of(source) for source in SOURCES[op]]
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
    if any(result.size > _MOST_ELEMENTS for result in traced.out_avals):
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
