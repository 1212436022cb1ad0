"""Finds the files that `migrate` must leave on upstream Pallas, so that they go on working.

Only upstream lowers SparseCore and Mosaic GPU kernels, and without `install()` such a kernel cannot
call a helper that is written with minipallas, nor ours one that is written with upstream.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...core.language.memory import MOSAIC_GPU, SPARSE_CORE
from .migrate import Migration

_BACKENDS = {
    MOSAIC_GPU: re.compile(r"jax\.(experimental\.|_src\.)?pallas\.mosaic_gpu\b"),
    SPARSE_CORE: re.compile(r"jax\.(experimental\.|_src\.)?pallas\.(tpu_sc\b|mosaic\.sc_)"),
}


def files_that_stay(migrations: Sequence[Migration]) -> dict[Path, str]:
    """The files that would change and must not, each with the reason."""
    reasons = {
        each.path: f"it uses {backend}"
        for each in migrations
        for backend, pattern in _BACKENDS.items()
        if any(map(pattern.match, each.names))
    }
    partners = _partners(migrations, {x.path for x in migrations if x.changes} | reasons.keys())
    pending = list(reasons)
    while pending:
        path = pending.pop()
        for other in sorted(partners[path] - reasons.keys()):
            reasons[other] = f"it shares code with {path}, which stays"
            pending.append(other)
    return {x.path: reasons[x.path] for x in migrations if x.changes and x.path in reasons}


def _partners(migrations: Sequence[Migration], with_pallas: set[Path]) -> dict[Path, set[Path]]:
    """For each file with Pallas, the others that it imports or that import it.

    A file with no Pallas of its own may pass the names on.
    """
    modules = _Modules([each.path for each in migrations])
    imported = {
        x.path: {y for name in x.names for y in modules.find(name, x.path)} for x in migrations
    }
    partners: dict[Path, set[Path]] = collections.defaultdict(set)
    for path in with_pallas:
        seen, pending = {path}, [path]
        while pending:
            found = imported[pending.pop()] - seen
            seen |= found
            pending += found - with_pallas
        for other in (seen & with_pallas) - {path}:
            partners[path].add(other)
            partners[other].add(path)
    return partners


class _Modules:
    """The given files, by every dotted name under which they might be imported."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files: dict[tuple[str, ...], list[Path]] = collections.defaultdict(list)
        for path in paths:
            whole = path.resolve()
            parts = (whole.parent if whole.stem == "__init__" else whole.with_suffix("")).parts
            for start in range(len(parts)):
                self._files[parts[start:]].append(path)

    def find(self, name: str, importer: Path) -> Iterator[Path]:
        """The files that a name may come from. Its last part may be a member of a module."""
        parts = tuple(filter(None, name.split(".")))
        if level := len(name) - len(name.lstrip(".")):
            parts = (*importer.resolve().parts[:-level], *parts)
        yield from self._files.get(parts) or self._files.get(parts[:-1]) or []
