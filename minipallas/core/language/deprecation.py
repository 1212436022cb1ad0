"""Spellings that upstream removed, and that still work here with a warning."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import OutOfScopeError
from ..location import is_user_file


def warn_removed(old: str, new: str) -> None:
    """Warns, at the user's line, that `old` is now written `new`."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back is not None and not is_user_file(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{old} is an old spelling; use {new}.", DeprecationWarning, stacklevel=level)


# The new spelling of each old one, for the manual.
NEW_SPELLINGS: dict[str, str] = {}


def module_getattr(prefix: str, removed: Mapping[str, tuple[str, Any]]) -> Callable[[str], Any]:
    """A module's `__getattr__`, from a map of old names to (new spelling, value)."""
    NEW_SPELLINGS.update({f"{prefix}.{name}": new for name, (new, _) in removed.items()})

    def lookup(name: str) -> Any:
        if name not in removed:
            raise AttributeError(f"minipallas has no {prefix}.{name}")
        new, value = removed[name]
        warn_removed(f"{prefix}.{name}", new)
        return value

    return lookup


class Unimplemented:
    """Stands for a public name of upstream that minipallas lacks. Any use is a direct error."""

    def __init__(self, name: str, remedy: str = "") -> None:
        self._name, self._remedy = name, remedy

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise OutOfScopeError(feature=self._name, remedy=self._remedy)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return Unimplemented(f"{self._name}.{attribute}", self._remedy)

    def __repr__(self) -> str:
        return f"<{self._name}, which minipallas lacks>"
