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
from ...core.language.grid import is_in_a_kernel
from ...core.language.refs import Indices
from .translation import Translator

# Whether upstream is tracing a kernel. As a part of jit's cache key, it has a jitted helper traced
# once for each Pallas.
in_upstream = jax.make_user_context(False)
# The folders of the functions that a kernel is written with. Tools and facts about chips stay ours.
_LANGUAGE = (".language.", ".calls.")
_MAKERS_OF_FUNCTIONS = ("emit_pipeline", "loop", "parallel_loop", "with_scoped")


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

    @functools.cache
    def theirs() -> Any:
        with warnings.catch_warnings(action="ignore"):  # We have warned of an old spelling.
            return getattr(translate.module(suffix), name, ours)

    call = _either(ours, theirs, translate, name in _MAKERS_OF_FUNCTIONS)
    if isinstance(ours, Unimplemented):
        return _OnlyUpstreams(ours, call)
    # Its objects go into a ref's index, and not to a function that could translate them.
    if ours is Indices:
        return _Maker(name, (), {"made": ours, "make": staticmethod(call)})
    if inspect.isfunction(ours) and any(folder in ours.__module__ for folder in _LANGUAGE):
        return functools.wraps(ours)(call)
    return ours


def _either(
    ours: Any, theirs: Callable[[], Any], translate: Translator, makes_functions: bool
) -> Callable[..., Any]:
    """A function that calls `theirs()` while upstream traces, and otherwise `ours`.

    If it `makes_functions`, one that it makes outside any kernel chooses again when it is called.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        def with_theirs() -> Any:
            fn = theirs()
            return fn(*args, **kwargs) if fn is ours else fn(*translate(args), **translate(kwargs))

        if in_upstream.value:
            return with_theirs()
        result = ours(*args, **kwargs)
        if makes_functions and callable(result) and not is_in_a_kernel():
            return _either(result, with_theirs, translate, True)
        return result

    return call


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
