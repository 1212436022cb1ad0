"""Compiled kernels on disk, one compressed JSON file for each.

Nothing depends on this cache. A file that is damaged, or a folder that cannot be written, only
means that the kernel is compiled again.
"""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

ENVIRONMENT_VARIABLE = "MINIPALLAS_KERNEL_CACHE"
MOST_FILES = 4096
_SUFFIX = ".kernel.gz"


def folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get(ENVIRONMENT_VARIABLE) or Path(caches, "minipallas", "kernels"))


def _path(key: Any) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return folder() / f"{digest}{_SUFFIX}"


def read(key: Any) -> Any:
    """What was written under `key`, or None."""
    path = _path(key)
    try:
        value = json.loads(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, ValueError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # The files that were used longest ago are the first to go.
    return value


def write(key: Any, value: Any) -> None:
    """A file appears whole or not at all, so processes may share the folder."""
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:
            draft = Path(drafts, path.name)
            draft.write_bytes(gzip.compress(json.dumps(value).encode(), compresslevel=1))
            draft.replace(path)
        _drop_the_oldest(path.parent)


def _drop_the_oldest(cache: Path) -> None:
    files = [entry for entry in os.scandir(cache) if entry.name.endswith(_SUFFIX)]
    if len(files) > MOST_FILES:
        files.sort(key=lambda entry: entry.stat().st_mtime_ns)
        for entry in files[: len(files) - MOST_FILES * 3 // 4]:
            os.remove(entry.path)
