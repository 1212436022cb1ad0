"""Translates block specs from and to upstream Pallas, whose fuser takes and returns its own.

Upstream's are told by the names of their classes, so that it is never imported here.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..errors import OutOfScopeError
from ..language import specs
from ..language.memory import MemorySpace, TpuMemorySpace, reject_foreign

_RECORDS = ("BlockSpec", "Blocked", "BoundedSlice", "Buffered", "Element", "Squeezed")


def own_spec(spec: Any) -> Any:
    """Our equal of upstream's `BlockSpec` or `no_block_spec`. Anything else stays as it is."""
    reject_foreign(spec)
    if is_upstream(spec) and type(spec).__name__ == "NoBlockSpec":
        return specs.no_block_spec
    return _own(spec) if is_upstream(spec) and type(spec).__name__ == "BlockSpec" else spec


def upstream_spec(spec: Any, pl: ModuleType, pltpu: ModuleType) -> Any:
    """The reverse of `own_spec`, given upstream's modules."""
    enums = {MemorySpace: pl, TpuMemorySpace: pltpu, specs.RevisitMode: pl}

    def theirs(value: Any) -> Any:
        kind = type(value).__name__
        if isinstance(value, tuple | list):
            return tuple(map(theirs, value))
        if type(value) in enums:
            return getattr(enums[type(value)], kind.removeprefix("Tpu"))[value.name]
        return _rebuilt(getattr(pl, kind), value, theirs) if kind in _RECORDS else value

    if spec is specs.no_block_spec:
        return pl.no_block_spec
    return theirs(spec) if isinstance(spec, specs.BlockSpec) else spec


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
