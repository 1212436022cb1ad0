"""Loads the file of rules that `--rules` names."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any

from ...core.errors import MinipallasError
from ...lowering.overrides import override
from ...lowering.table import DEFAULT_DEPTH_LIMIT, Overlay, Rule
from ...lowering.target import Target
from ..running.programs import as_program, failed, parse_python
from ..text import tool_error


@dataclasses.dataclass(frozen=True)
class RulesFile:
    """The `RULES` of a file, which may hold targets, or else the rules at its top level."""

    entries: tuple[Rule | Target, ...] = ()
    depth_limit: int | None = None
    names: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> RulesFile:
        parse_python(path)
        module = _import_once(path)
        names = dict(vars(module))
        groups = [x if isinstance(x, list | tuple) else [x] for x in names.values()]
        found = [x for group in groups for x in group if isinstance(x, Rule)]
        listed = names.get("RULES")
        entries = tuple(dict.fromkeys(listed if isinstance(listed, list | tuple) else found))
        if not entries:
            remedy = "Keep what expand() and the others return: RULES = [expand(...)]."
            raise tool_error(path, "defines no rules", remedy)
        return cls(entries, names.get("DEPTH_LIMIT"), names)

    @property
    def rules(self) -> list[Rule]:
        return [entry for entry in self.entries if isinstance(entry, Rule)]

    def removed_from(self, overlay: Overlay | None) -> Overlay:
        """What `overlay` would be without this file."""
        overlay = overlay or Overlay()
        return Overlay(
            rules=tuple(rule for rule in overlay.rules if rule not in self.entries),
            depth_limit=DEFAULT_DEPTH_LIMIT if self.depth_limit else overlay.depth_limit,
            targets=tuple(target for target in overlay.targets if target not in self.entries),
        )

    def scope(self) -> contextlib.AbstractContextManager[None]:
        if not self.entries:
            return contextlib.nullcontext()
        return override(*self.entries, depth_limit=self.depth_limit)


def _import_once(path: Path) -> Any:
    """Imports a file by its name, so that a script that imports it too sees the same module."""
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path.resolve()))
    spec = importlib.util.spec_from_loader(path.stem, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    with as_program(path), contextlib.redirect_stdout(sys.stderr):
        sys.modules.setdefault(path.stem, module)
        try:
            exec(loader.source_to_code(path.read_bytes(), loader.path), vars(module))
        except MinipallasError:
            raise
        except Exception as failure:
            raise failed(path, failure) from None
    return module
