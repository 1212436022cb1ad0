"""Replaces something that the whole process shares, such as `sys.stdout`, for one thread alone."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

_LOCK = threading.Lock()


class _Switch:
    """Stands for `original`, except in a thread that has a replacement."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._replacements: dict[int, Any] = {}

    def _current(self) -> Any:
        return self._replacements.get(threading.get_ident(), self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._current(), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._current()(*args, **kwargs)


@contextlib.contextmanager
def replaced_in_this_thread(owner: Any, name: str, make: Callable[[Any], Any]) -> Iterator[None]:
    """A scope in which this thread finds `make(original)` in an attribute of `owner`.

    Threads may enter and leave in any order. The last to leave puts the original back.
    """
    thread = threading.get_ident()
    with _LOCK:
        found = getattr(owner, name)
        switch = found if isinstance(found, _Switch) else _Switch(found)
        is_outermost = thread not in switch._replacements
        if is_outermost:
            switch._replacements[thread] = make(switch._original)
            setattr(owner, name, switch)
    try:
        yield
    finally:
        with _LOCK:
            if is_outermost:
                del switch._replacements[thread]
            if not switch._replacements and getattr(owner, name) is switch:
                setattr(owner, name, switch._original)
