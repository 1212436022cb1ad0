"""Forward derivatives of the ops in a kernel. A float ref's tangent is in a second ref."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import compat
from ..language import access, hints, sync  # noqa: F401  (they define the primitives)
from ..language.control import run_scoped, scope_p
from ..language.effects import KERNEL_PRIMITIVES
from ..language.memory import MemoryRef


def has_tangent(value: Any) -> bool:
    """Whether an array, a ref or the type of either holds real or complex floats."""
    return jnp.issubdtype(getattr(value, "dtype", type(value)), jnp.inexact)


def _no_tangents(results: Sequence[Any]) -> list[Any]:
    return [compat.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _linear(primitive: Any) -> Any:
    """The same is done to the tangent refs, with the same indices, masks and semaphores."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        if all(isinstance(tangent, compat.Zero) for tangent in tangents):
            return results, _no_tangents(results)
        if params.get("kind", "add") not in ("add", "xchg"):
            raise NotImplementedError(f"atomic_{params['kind']} has no derivative")
        if isinstance(tangents[0], compat.Zero):
            if primitive.name != "masked_load":
                raise NotImplementedError(f"{primitive.name} uses a ref that has no tangent")
            # The ref is constant, so only `other`, which follows the mask, varies.
            return results, [jnp.where(primals[-2], 0, tangents[-1])]
        pairs = zip(primals, tangents)
        operands = [compat.instantiate_zeros(t) if has_tangent(x) else x for x, t in pairs]
        return results, primitive.bind(*operands, **params)

    return rule


def primal_only(primitive: Any) -> Any:
    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        return results, _no_tangents(results)

    return rule


def _scope(primals: Sequence[Any], tangents: Sequence[Any], *, body: Any, **_: Any) -> Any:
    types = [MemoryRef(x.aval.inner_aval, x.aval.memory_space) for x in body.invars[len(primals) :]]
    given = [None if isinstance(tangent, compat.Zero) else tangent for tangent in tangents]

    def differentiated(refs: Sequence[Any], tangent_refs: Sequence[Any]) -> Any:
        def run(*args: Any) -> Any:
            return compat.eval_jaxpr(body, (), *args)

        return compat.call_with_tangents(run, [*primals, *refs], [*given, *tangent_refs])

    return run_scoped(differentiated, types, [x if has_tangent(x) else None for x in types])


for _name in ("masked_load", "masked_swap", "atomic", "dma_start", "dma_wait"):
    compat.jvp_rules[KERNEL_PRIMITIVES[_name]] = _linear(KERNEL_PRIMITIVES[_name])
compat.jvp_rules[KERNEL_PRIMITIVES["kernel_print"]] = primal_only(
    KERNEL_PRIMITIVES["kernel_print"]
)
compat.jvp_rules[scope_p] = _scope
