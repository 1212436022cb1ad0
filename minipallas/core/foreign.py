"""Takes the block specs of upstream Pallas, which its fuser returns, as ours.

They are told by the name of their class, so that upstream is never imported.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

from . import specs
from .errors import OutOfScopeError
from .memory import MemorySpace, TpuMemorySpace, reject_foreign

_SPEC_TYPES = ("BlockSpec", "NoBlockSpec")
_RECORDS = ("BlockSpec", "Blocked", "BoundedSlice", "Buffered", "Element", "Squeezed")


def is_upstream(value: Any) -> bool:
    """Whether upstream Pallas defines the class of `value`."""
    return type(value).__module__.startswith("jax._src.pallas.")


def own_spec(spec: Any) -> Any:
    """Our equal of upstream's `BlockSpec` or `no_block_spec`. Anything else stays as it is."""
    reject_foreign(spec)
    return _own(spec) if is_upstream(spec) and type(spec).__name__ in _SPEC_TYPES else spec


def _own(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_own, value))
    kind = type(value).__name__
    if not is_upstream(value) or kind.startswith("_IndexMap"):
        return value
    reject_foreign(value)
    if kind == "NoBlockSpec":
        return specs.no_block_spec
    if kind in _RECORDS:
        record = getattr(specs, kind)
        names = (x.name for x in dataclasses.fields(record) if hasattr(value, x.name))
        return record(**{name: _own(getattr(value, name)) for name in names})
    if isinstance(value, enum.Enum):
        for members in (MemorySpace, TpuMemorySpace, specs.RevisitMode):
            if members.__name__.endswith(kind) and value.name in members.__members__:
                return members[value.name]
    raise OutOfScopeError(feature=f"a BlockSpec of upstream Pallas that holds {value!r}")
