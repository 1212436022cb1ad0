"""Lets eager code that rebuilds the same `pallas_call` at every use keep its compiled form."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import threading
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from . import compat, settings
from .location import Location
from .specs import GridSpec, no_block_spec
from .tracing import Request

_CAPACITY = 256
_PACKAGE = __name__.removesuffix(".core.reuse")
_PLAIN = (type(None), bool, int, str, enum.Enum, np.dtype, Location, type(no_block_spec))

_T = TypeVar("_T")
_recent: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


class _UnknownError(Exception):
    """A request holds something that may change, or that a cache must not keep alive."""


def fingerprint(request: Request) -> Hashable | None:
    """Equal for requests that would trace to the same call now; None if that cannot be told."""
    try:
        shapes = jax.tree.map(_without_data, request.out_shape)
        return _key([dataclasses.replace(request, out_shape=shapes), settings.environment_mode()])
    except _UnknownError:
        return None


def recall(key: Hashable, build: Callable[[], _T]) -> _T:
    """`build()`, or what that returned when this key was last seen."""
    with _lock:
        if key not in _recent:
            _recent[key] = build()
            if len(_recent) > _CAPACITY:
                _recent.popitem(last=False)
        _recent.move_to_end(key)
        return _recent[key]


def _without_data(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_array else leaf


def _key(value: Any, depth: int = 0) -> Any:
    """Something hashable that is equal only for values that trace to the same call."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, jax.ShapeDtypeStruct | compat.ShapedArray) or _is_library(value):
        return value
    if depth > 12:
        raise _UnknownError
    if isinstance(value, tuple | list):
        return type(value), *(_key(item, depth + 1) for item in value)
    if isinstance(value, dict):
        return type(value), _key(list(value.items()), depth)
    if isinstance(value, functools.partial):
        return _key([value.func, value.args, value.keywords], depth)
    if isinstance(value, types.FunctionType):
        return _function_key(value, depth)
    if isinstance(value, GridSpec) or dataclasses.is_dataclass(type(value)):
        if not hasattr(value, "__dict__"):
            raise _UnknownError
        return type(value), _key(list(vars(value).values()), depth)
    raise _UnknownError


def _is_library(value: Any) -> bool:
    """Whether `value` is a module, class or top-level function that users do not change."""
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif callable(value) and "<locals>" not in getattr(value, "__qualname__", "<locals>"):
        module = getattr(value, "__module__", None) or ""
    else:
        return False
    own = module == _PACKAGE or module.startswith(_PACKAGE + ".")
    return own or module.partition(".")[0] in ("jax", "numpy", "ml_dtypes", "math", "functools")


def _function_key(fn: types.FunctionType, depth: int) -> Hashable:
    """A function is its code and all that it can see: its closure, defaults and globals."""
    try:
        cells = [cell.cell_contents for cell in fn.__closure__ or ()]
    except ValueError:  # A variable that is not assigned yet.
        raise _UnknownError from None
    seen = [fn.__globals__.get(name) for name in _global_names(fn.__code__)]
    return fn.__code__, _key([cells, seen, fn.__defaults__, fn.__kwdefaults__], depth)


@functools.lru_cache(maxsize=_CAPACITY)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    inner = [c for c in code.co_consts if isinstance(c, types.CodeType)]
    return (*code.co_names, *(name for nested in inner for name in _global_names(nested)))
