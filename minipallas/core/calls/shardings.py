"""The shardings that a call's arguments and its `out_shape` bring with them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from ..location import Location, warn


class Wanted(NamedTuple):
    """How `out_shape` asks to have a result sharded along each kind of axis, if it does."""

    explicit: Any = None
    automatic: Any = None

    def applied_to(self, result: Any) -> Any:
        if self.explicit is not None and jax.typeof(result).sharding != self.explicit:
            result = jax.sharding.reshard(result, self.explicit)
        if self.automatic is not None:
            result = lax.with_sharding_constraint(result, self.automatic)
        return result


def wanted_by(out_shape: Any, arguments: Sequence[Any]) -> Wanted:
    """A sharding counts if its mesh is set, or is that of an argument, as JAX has no other.

    One that shards nothing counts only in a `ShapeDtypeStruct`, and along explicit axes. Anywhere
    else it is just the default.
    """
    is_struct = isinstance(out_shape, jax.ShapeDtypeStruct)
    typed = jax.typeof(out_shape) if isinstance(out_shape, jax.Array) else out_shape
    sharding = getattr(typed, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return Wanted()
    mesh, spec = sharding.mesh.abstract_mesh, sharding.spec
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arguments)]
    if mesh.empty or mesh != next((x for x in meshes if not x.empty), None):
        return Wanted()
    rank = len(out_shape.shape)
    explicit = spec.update(partitions=_along(spec, mesh.explicit_axes, rank))
    automatic = jax.P(*_along(spec, mesh.auto_axes, rank))
    is_default = not (any(explicit.partitions) or spec.unreduced or spec.reduced or is_struct)
    return Wanted(
        None if is_default or not mesh.explicit_axes else jax.NamedSharding(mesh, explicit),
        jax.NamedSharding(mesh, automatic) if any(automatic) else None,
    )


def _along(spec: Any, axes: Collection[Any], rank: int) -> tuple[Any, ...]:
    entries = (*spec.partitions, *[None] * rank)[:rank]
    every = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return tuple(tuple(x for x in names if x in axes) or None for names in every)


def plain_argument(array: Any, kernel: str, label: str, location: Location | None) -> Any:
    """The array, as one that is neither reduced nor unreduced along any axis.

    A reduced one stays where it is, and JAX makes its cotangent unreduced. A kernel needs the value
    of an unreduced one, so the devices add up their parts.
    """
    sharding = jax.typeof(array).sharding
    if not sharding.spec.unreduced and not sharding.spec.reduced:
        return array
    if names := ", ".join(sorted(map(repr, sharding.spec.unreduced))):
        fact = f"{label} is unreduced along {names}, but a kernel needs its value"
        warn(
            f"{kernel} reduces an operand: {fact}. If that is meant, jax.reshard it first.",
            location,
        )
    return jax.sharding.reshard(array, sharding.update(spec=jax.P(*sharding.spec.partitions)))
