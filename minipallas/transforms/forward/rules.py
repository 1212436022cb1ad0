"""Forward derivatives of the ops in a kernel. A float ref's tangent is in a second ref."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...core import compat
from ...core.dtypes import has_tangent
from ...core.language import access, hints, sync  # noqa: F401  (they define the primitives)
from ...core.language.control import run_scoped, scope_p
from ...core.language.effects import KERNEL_PRIMITIVES
from ...core.language.memory import MemoryRef
from ...core.language.refs import View


def vjp_by(function: Callable[..., Any], arrays: Sequence[Any], varied: Sequence[int]) -> Any:
    """`jax.vjp` of a function by its arguments at the positions `varied`."""

    def of_varied(*given: Any) -> Any:
        changed = dict(zip(varied, given))
        return function(*(changed.get(n, x) for n, x in enumerate(arrays)))

    return jax.vjp(of_varied, *(arrays[n] for n in varied))


def no_tangents(results: Sequence[Any]) -> list[Any]:
    return [compat.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def mirrored(primitive: Any) -> Any:
    """A rule that does to the tangent refs what `primitive` does, with the same other operands."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        if all(isinstance(tangent, compat.Zero) for tangent in tangents):
            return results, no_tangents(results)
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


def _primal_only(primitive: Any) -> Any:
    def rule(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        results = primitive.bind(*primals, **params)
        return results, no_tangents(results)

    return rule


def _local_copy(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    """The tangent is copied at once, with a semaphore of its own. So the waits stay as they are."""
    KERNEL_PRIMITIVES["dma_start"].bind(*primals, **params)
    operands = [t if has_tangent(x) else x for x, t in zip(primals, tangents)]
    source, target, *_ = params["operand_tree"].unflatten(operands)
    if has_tangent(target.ref) and not isinstance(target.ref, compat.Zero):
        if params["has_device"] or params["has_core"] or isinstance(source.ref, compat.Zero):
            raise NotImplementedError("it cannot follow this DMA")
        sync.sync_copy(*(View(x.ref, x.transforms) for x in (source, target)), add=params["add"])
    return [], []


def _scope(primals: Sequence[Any], tangents: Sequence[Any], *, body: Any, **params: Any) -> Any:
    """If it has the parameter `tangent_refs`, that says which of its refs need a tangent."""
    types = [MemoryRef(x.aval.inner_aval, x.aval.memory_space) for x in body.invars[len(primals) :]]
    given = [None if isinstance(tangent, compat.Zero) else tangent for tangent in tangents]
    tangent_types = [
        x if has_tangent(x) and is_needed else None
        for x, is_needed in zip(types, params.get("tangent_refs", itertools.repeat(True)))
    ]
    is_constant: list[bool] = []

    def differentiated(refs: Sequence[Any], tangent_refs: Sequence[Any]) -> Any:
        def run(*args: Any) -> Any:
            return compat.eval_jaxpr(body, (), *args)

        results, found = compat.call_with_tangents(run, [*primals, *refs], [*given, *tangent_refs])
        is_constant[:] = (isinstance(x, compat.Zero) for x in found)
        return results, [x for x in found if not isinstance(x, compat.Zero)]

    results, found = run_scoped(differentiated, types, tangent_types)
    zeros = zip(no_tangents(results), is_constant)
    return results, [zero if is_zero else found.pop(0) for zero, is_zero in zeros]


compat.jvp_rules[scope_p] = _scope
compat.jvp_rules[KERNEL_PRIMITIVES["dma_start"]] = _local_copy
for _name in ("masked_load", "masked_swap", "atomic"):
    compat.jvp_rules[KERNEL_PRIMITIVES[_name]] = mirrored(KERNEL_PRIMITIVES[_name])
_SEMAPHORE_OPS = "semaphore_signal", "semaphore_wait", "semaphore_read", "get_barrier_semaphore"
for _name in ("kernel_print", "dma_wait", *_SEMAPHORE_OPS):
    compat.jvp_rules[KERNEL_PRIMITIVES[_name]] = _primal_only(KERNEL_PRIMITIVES[_name])
