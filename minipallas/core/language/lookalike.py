"""Lets our memory spaces pass for upstream's, in the kernels that upstream lowers.

Most of our objects are translated when a function of upstream's is called. A memory space also
travels inside JAX's own refs, as with `jax.new_ref(x, memory_space=pltpu.HBM)`, where nothing can
translate it.
"""

from __future__ import annotations

import enum
import sys
from typing import Any

# For each of our enums, the module in which upstream has its `MemorySpace`.
_MODULES = {"MemorySpace": "jax._src.pallas.core", "TpuMemorySpace": "jax._src.pallas.mosaic.core"}


def _upstreams_class(member: enum.Enum) -> Any:
    return getattr(sys.modules.get(_MODULES[type(member).__name__]), "MemorySpace", None)


class Lookalike(enum.Enum):
    """A member equals upstream's of the same name, and to upstream it is of the same class."""

    def __eq__(self, other: Any) -> bool:
        return self is other or (type(other) is _upstreams_class(self) and self.name == other.name)

    __hash__ = enum.Enum.__hash__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # `isinstance` asks for this once the real class has not matched.
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return (asker.startswith("jax._src.pallas.") and _upstreams_class(self)) or type(self)
