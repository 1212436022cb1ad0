"""The tuning file: JSON that is replaced whole, under a lock, so that no run can corrupt it."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from pathlib import Path
from typing import Any

from ...core.errors import ToolError
from ..text import tool_error

VERSION = 1
ENVIRONMENT_VARIABLE = "MINIPALLAS_TUNING_FILE"


def default_path() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(ENVIRONMENT_VARIABLE) or cache / "minipallas" / "tuning.json")


def read(path: Path) -> dict[str, Any]:
    """Each search, by its key. A file that is not there, or is empty, has none."""
    try:
        contents = json.loads(path.read_bytes().strip() or json.dumps(_wrapped({})))
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise _unusable(path, f"cannot be read ({error.strerror})") from None
    except (ValueError, RecursionError) as error:
        raise _unusable(path, f"is not valid JSON ({error})") from None
    version = contents.get("minipallas_tuning") if isinstance(contents, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise _unusable(path, f"has version {version}, and this minipallas reads up to {VERSION}")
    if version != VERSION or not isinstance(contents.get("searches"), dict):
        raise _unusable(path, "is not a tuning file")
    return contents["searches"]


def write(path: Path, key: str, search: dict[str, Any]) -> None:
    """Adds one search to whatever the file holds now."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock may be another user's, and a file that is open for reading can be locked.
    with open(os.open(f"{path}.lock", os.O_RDONLY | os.O_CREAT, 0o666)) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        contents, draft = _wrapped({**read(path), key: search}), Path(f"{path}.new")
        with draft.open("w", encoding="utf-8") as file:
            json.dump(contents, file, indent=1, sort_keys=True)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
            with contextlib.suppress(PermissionError):
                os.chown(draft, -1, path.stat().st_gid)
        draft.replace(path)


def _wrapped(searches: dict[str, Any]) -> dict[str, Any]:
    return {"minipallas_tuning": VERSION, "searches": searches}


def _unusable(path: Path, problem: str) -> ToolError:
    return tool_error(path, problem, "Delete it, or give autotune another file.")
