"""Which names are ops: those with a definition, and those of any other primitive."""

from __future__ import annotations

import difflib
import gc
from typing import Any

from ..core import compat
from ..core.errors import ArgumentError
from ..core.location import Location
from .ir import DEFINITIONS

_primitive_names: set[str] = set()


def op_name(primitive: Any) -> str:
    """A primitive's name, unless it is a user's that has taken the name of a defined op."""
    name = primitive.name
    is_impostor = name in DEFINITIONS and not compat.is_built_in(primitive)
    return f"{name} (not JAX's)" if is_impostor else name


def require_known_op(
    name: str, function: str, argument: str, location: Location | None = None
) -> None:
    if name in DEFINITIONS or name in _primitive_names:
        return
    # JAX keeps no list of its primitives, or of its users'.
    found = (x for x in gc.get_objects() if issubclass(type(x), compat.Primitive))
    _primitive_names.update(getattr(primitive, "name", "") for primitive in found)
    if name not in _primitive_names:
        similar = difflib.get_close_matches(name, [*DEFINITIONS, *_primitive_names], 1)
        raise ArgumentError(
            function=function,
            argument=argument,
            problem=f"is {name!r}, which is the name of no op or primitive",
            remedy=f"Did you mean {similar[0]!r}?" if similar else "See `minipallas explain`.",
            location=location,
        )
