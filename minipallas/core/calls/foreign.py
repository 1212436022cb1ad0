"""Recognises the objects and kernels of upstream Pallas, and translates its block specs to ours.

They are told by the names of their classes, so that upstream is never imported here.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from typing import Any

from .. import compat
from ..errors import OutOfScopeError
from ..language import specs
from ..language.memory import MemorySpace, TpuMemorySpace, foreign_backend, reject_foreign
from ..location import Location

_RECORDS = ("BlockSpec", "Blocked", "BoundedSlice", "Buffered", "Element", "Indirect", "Squeezed")


@dataclasses.dataclass(frozen=True)
class UpstreamKernel:
    """A kernel that upstream Pallas lowers. `backend` names its backend there, if that is known."""

    name: str
    location: Location | None
    backend: str | None = None

    @property
    def why_unseen(self) -> str:
        return f"upstream Pallas lowers this {self.backend + ' ' if self.backend else ''}kernel"


def own_spec(spec: Any) -> Any:
    """Our equal of upstream's `BlockSpec` or `no_block_spec`. Anything else stays as it is."""
    reject_foreign(spec)
    if is_upstream(spec) and type(spec).__name__ == "NoBlockSpec":
        return specs.no_block_spec
    return _own(spec) if is_upstream(spec) and type(spec).__name__ == "BlockSpec" else spec


def upstream_backend_of(value: Any) -> str | None:
    """The backend that only upstream has, if `value` is one of its objects or holds one."""
    if isinstance(value, specs.GridSpec | specs.BlockSpec):
        value = vars(value)
    if isinstance(value, dict | tuple | list):
        parts = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(upstream_backend_of, parts)), None)
    return foreign_backend(value) or getattr(type(value), "upstream_backend", None)


def is_upstreams_call(eqn: Any) -> bool:
    return eqn.primitive.name in ("pallas_call", "mpmd_map", "core_map")


def upstream_kernel_of(eqn: Any, location: Location | None) -> UpstreamKernel:
    """The kernel that one of upstream's calls in a jaxpr runs."""
    body, *_ = compat.jaxprs_in_params(eqn.params)
    name = eqn.params.get("name") or body.debug_info.func_name
    return UpstreamKernel(name, location, upstream_backend_of(dict(eqn.params)))


def is_upstream(value: Any) -> bool:
    return type(value).__module__.startswith("jax._src.pallas.")


def _own(value: Any) -> Any:
    kind = type(value).__name__
    if isinstance(value, tuple | list):
        return tuple(map(_own, value))
    if not is_upstream(value) or (callable(value) and not isinstance(value, enum.Enum)):
        return value
    reject_foreign(value)
    if kind in _RECORDS:
        return _rebuilt(getattr(specs, kind), value, _own)
    for members in (MemorySpace, TpuMemorySpace, specs.RevisitMode):
        if members.__name__.endswith(kind) and value.name in members.__members__:
            return members[value.name]
    raise OutOfScopeError(feature=f"a BlockSpec that holds {value!r}")


def _rebuilt(record: Any, value: Any, translate: Callable[[Any], Any]) -> Any:
    names = (field.name for field in dataclasses.fields(record) if hasattr(value, field.name))
    return record(**{name: translate(getattr(value, name)) for name in names})
