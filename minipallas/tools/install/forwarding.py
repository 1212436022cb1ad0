"""Makes our functions call upstream's while upstream traces a kernel.

A module gets one `pl`, and may write both a kernel of ours and a SparseCore or Mosaic GPU kernel
with it. So the choice between the two Pallases is made at each call, and not at the import.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax

from ...core.language.deprecation import Unimplemented
from ...core.language.refs import Indices
from .translation import Translator

# Whether upstream is tracing a kernel. As a part of jit's cache key, it has a jitted helper traced
# once for each Pallas.
in_upstream = jax.make_user_context(False)
# The functions that a kernel is written with are defined in these.
_LANGUAGE = (".language.", ".calls.")


def for_upstream(body: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel's function, for upstream to call. It may do so late, as under `vmap`."""

    @functools.wraps(body)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with in_upstream(True):
            return body(*args, **kwargs)

    return traced


def translating(fn: Callable[..., Any], translate: Translator) -> Callable[..., Any]:
    """A function of upstream's, which then takes our objects too."""

    @functools.wraps(fn)
    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*translate(args), **translate(kwargs))

    return call


def forwarding(ours: Any, suffix: str, name: str, translate: Translator) -> Any:
    """What code gets for `ours`, which the public module with this suffix calls `name`."""
    is_function = inspect.isfunction(ours) and any(x in ours.__module__ for x in _LANGUAGE)
    if not is_function and not isinstance(ours, Unimplemented) and ours is not Indices:
        return ours

    def call(*args: Any, **kwargs: Any) -> Any:
        if in_upstream.value:
            with warnings.catch_warnings(action="ignore"):  # We have warned of an old spelling.
                theirs = getattr(translate.module(suffix), name, None)
            if theirs is not None:
                return theirs(*translate(args), **translate(kwargs))
        return ours(*args, **kwargs)

    if (
        ours is Indices
    ):  # It goes into a ref's index, and not to a function that could translate it.
        return _Maker(name, (), {"made": ours, "make": staticmethod(call)})
    return functools.wraps(ours)(call) if is_function else _OnlyUpstreams(ours, call)


class _Maker(type):
    """Stands for the class `made`, and leaves the making of its objects to `make`."""

    made: type
    make: Callable[..., Any]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return type(value).__name__ == cls.made.__name__


class _OnlyUpstreams(Unimplemented):
    """A name that we lack, whose calls go to `call`."""

    def __init__(self, lacking: Unimplemented, call: Callable[..., Any]) -> None:
        vars(self).update(vars(lacking), _call=call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


@contextlib.contextmanager
def replacing(module: ModuleType, replace: Callable[[str, Any], Any]) -> Iterator[None]:
    """For the length of a block, a module has `replace(name, value)` for each public name."""
    members = vars(module)
    old = {name: x for name, x in members.items() if name[0] != "_" or name == "__getattr__"}
    new = {name: replace(name, value) for name, value in old.items()}
    if late := old.get("__getattr__"):
        new["__getattr__"] = lambda name: replace(name, late(name))
    changed = [name for name in old if new[name] is not old[name]]
    members.update({name: new[name] for name in changed})
    try:
        yield
    finally:
        members.update({name: old[name] for name in changed})
