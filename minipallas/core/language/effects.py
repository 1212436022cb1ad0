"""A uniform way to define the primitives that act on refs or on the world."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import compat
from ..errors import ArgumentError
from .refs import View, is_ref


@dataclasses.dataclass(frozen=True)
class KernelEffect(compat.Effect):
    """Keeps an op that returns nothing, or a call that prints or communicates, alive."""


compat.allow_effect_everywhere(KernelEffect)
KERNEL_PRIMITIVES: dict[str, Any] = {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedView:
    """A view as a pytree, so that its ref and its indices become a primitive's operands."""

    ref: Any
    transforms: tuple[Any, ...]


def kernel_primitive(
    name: str, *, writes: bool = True, sources: int = 0
) -> Callable[..., Sequence[Any]]:
    """Defines an effectful primitive, and returns a function that binds it.

    That function takes a sequence of operands (views, arrays or pytrees of arrays), the results'
    avals, and static parameters. The importer makes an op of the same name from it, with each
    view as one operand and without the operands that are None. The first `sources` refs are
    only read.
    """

    def abstract_eval(*avals: Any, results: tuple[Any, ...], **_: Any) -> tuple[Any, set[Any]]:
        refs = [i for i, aval in enumerate(avals) if isinstance(aval, compat.AbstractRef)]
        effects: set[Any] = {compat.ReadEffect(i) for i in refs}
        if writes:
            effects |= {KernelEffect(), *map(compat.WriteEffect, refs[sources:])}
        return list(results), effects

    primitive = compat.new_primitive(name, abstract_eval)
    primitive.def_impl(outside_kernel(name))
    compat.batching_rules[primitive] = functools.partial(_one_at_a_time, primitive)
    KERNEL_PRIMITIVES[name] = primitive

    def bind(operands: Sequence[Any], results: Sequence[Any] = (), **params: Any) -> Sequence[Any]:
        packed = [PackedView(x.ref, x.transforms) if isinstance(x, View) else x for x in operands]
        leaves, tree = jax.tree.flatten(packed)
        return primitive.bind(*leaves, operand_tree=tree, results=tuple(results), **params)

    return bind


def _one_at_a_time(primitive: Any, axis: Any, args: Any, dims: Any, **params: Any) -> Any:
    """`vmap` inside a kernel makes a loop of such an op."""
    if all(dim is None for dim in dims):
        results = primitive.bind(*args, **params)
        return results, [None] * len(results)
    if any(is_ref(x) and dim is not None for x, dim in zip(args, dims)):
        raise ArgumentError(
            function="vmap",
            argument="a ref",
            problem=f"is mapped over, which {primitive.name} does not allow",
            remedy="Map over indices, and take ref.at[index].",
        )

    def member(number: Any) -> Any:
        row = functools.partial(jax.lax.dynamic_index_in_dim, index=number, keepdims=False)
        own = [x if dim is None else row(x, axis=dim) for x, dim in zip(args, dims)]
        return primitive.bind(*own, **params)

    results = jax.lax.map(member, jax.lax.iota("int32", axis.size))
    return results, [0] * len(results)


def outside_kernel(name: str) -> Callable[..., Any]:
    """A function that reports a use of `name` outside any kernel."""

    def fail(*args: Any, **params: Any) -> Any:
        raise ArgumentError(
            function=name,
            argument="this call",
            problem="is outside a kernel",
            remedy="Use it inside the function that you give to pallas_call.",
        )

    return fail
