"""Tells the user which module to leave on upstream, when its kernel is out of our scope."""

from __future__ import annotations

import sys
import traceback
import warnings

from ...core.errors import OutOfScopeError
from . import removed
from .handover import upstream_stands_by


class Adviser:
    """`served` are the names of the modules that were given minipallas in upstream's place."""

    def __init__(self) -> None:
        self.served: set[str] = set()
        self._warned: set[tuple[str, str]] = set()

    def advise(self, error: OutOfScopeError) -> None:
        """Adds to the remedy, and warns once, as a library may catch the error and go on."""
        if error.feature.startswith(removed.MODULES):  # Upstream lacks it too.
            return
        if upstream_stands_by.get() or (module := self._module_behind(error)) is None:
            return
        advice = (
            f"To leave it on upstream Pallas, call minipallas.install(upstream_for={[module]})."
        )
        is_general = error.remedy == error.default_remedy
        error.remedy = advice if is_general else f"{error.remedy} {advice}"
        if (module, error.summary) not in self._warned:
            self._warned.add((module, error.summary))
            warnings.warn_explicit(
                f"{error.summary}, which {module} uses. If the error is caught, other code may "
                f"run in the kernel's place. {advice}",
                RuntimeWarning,
                error.location.file if error.location else module,
                error.location.line if error.location else 0,
                module,
            )

    def _module_behind(self, error: OutOfScopeError) -> str | None:
        """The module of the error's line, or else the innermost caller that has minipallas."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        names = [frame.f_globals.get("__name__") for frame in frames]
        if error.location is not None:  # While a kernel is lowered, its frames are gone.
            files = {getattr(sys.modules.get(x), "__file__", None): x for x in list(self.served)}
            names.insert(0, files.get(error.location.file))
        return next((name for name in names if name in self.served), None)
