"""Tells the user which module to leave on upstream, when its kernel is out of our scope."""

from __future__ import annotations

import sys
import traceback
import warnings
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ...core.errors import OutOfScopeError
from . import removed


class Adviser:
    """`served` are the names of the modules that were given minipallas in upstream's place."""

    def __init__(self) -> None:
        self.served: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def advise(self, error: OutOfScopeError) -> None:
        """Adds to the remedy, and warns once, as a library may catch the error and go on."""
        if error.feature.startswith(removed.MODULES):  # Upstream lacks it too.
            return
        if not (modules := self._modules_behind(error)):
            return
        advice = f"To leave it on upstream Pallas, call minipallas.install(upstream_for={modules})."
        is_general = error.remedy == error.default_remedy
        error.remedy = advice if is_general else f"{error.remedy} {advice}"
        if (modules[0], error.summary) not in self._warned:
            self._warned.add((modules[0], error.summary))
            warnings.warn_explicit(
                f"{error.summary}, which {modules[0]} uses. If the error is caught, other code may "
                f"run in the kernel's place. {advice}",
                RuntimeWarning,
                error.location.file if error.location else modules[0],
                error.location.line if error.location else 0,
                modules[0],
            )

    def _modules_behind(self, error: OutOfScopeError) -> list[str]:
        """The module of the error's line, and any caller whose kernel that only launches."""
        frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
        names = [frame.f_globals.get("__name__") for frame in frames]
        authors = {name for name, frame in zip(names, frames) if _uses_other_cores(frame.f_globals)}
        if error.location is not None:  # While a kernel is lowered, its frames are gone.
            files = {getattr(sys.modules.get(x), "__file__", None): x for x in list(self.served)}
            names.insert(0, files.get(error.location.file))
        served = [name for name in dict.fromkeys(names) if name in self.served]
        if not served or served[0] in authors:
            return served[:1]
        return served[:1] + [name for name in served if name in authors][:1]


def _uses_other_cores(members: Mapping[str, Any]) -> bool:
    modules = (x for x in list(members.values()) if isinstance(x, ModuleType))
    return any(x.__name__.endswith(("pallas.tpu_sc", "pallas.mosaic_gpu")) for x in modules)
