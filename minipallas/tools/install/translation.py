"""Makes upstream's equal of each of our objects, for the functions of upstream's that take them."""

from __future__ import annotations

import copy
import dataclasses
import enum
import importlib
import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax

from ...core.calls.foreign import is_upstream
from ...core.errors import OutOfScopeError
from ...core.language.memory import MemoryRef, RefUnion, SemaphoreType, SpaceOnMesh, TpuMemorySpace
from ...core.language.specs import GridSpec, no_block_spec
from .upstream import PUBLIC_SUFFIXES, ROOTS, UpstreamModules

_PACKAGE = __name__.partition(".tools.")[0]


def _public_classes() -> dict[type, tuple[str, str]]:
    """Each of our classes, with the suffix of the module that exports it and its name there."""
    modules = {x: importlib.import_module(_PACKAGE + x) for x in reversed(PUBLIC_SUFFIXES)}
    return {
        value: (suffix, name)
        for suffix, module in modules.items()
        for name in module.__all__
        if isinstance(value := vars(module).get(name), type)
    }


def _is_ours(value: Any) -> bool:
    return any(x.__module__.startswith(f"{_PACKAGE}.") for x in type(value).__mro__)


class Translator:
    """Called with any value, it returns that with each object of ours replaced by upstream's.

    A value that holds none of ours is returned as it is.
    """

    def __init__(self, upstream: UpstreamModules) -> None:
        self._upstream, self._classes = upstream, _public_classes()

    def module(self, suffix: str = "") -> ModuleType:
        """Upstream's public module for one of ours."""
        return self._upstream.get(ROOTS[0] + suffix)

    def __call__(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self, value))
        if type(value) is dict:  # Its keys may have no order, which a pytree's need.
            return {key: self(each) for key, each in value.items()}
        if _is_ours(value):
            return self._theirs(value)
        if is_upstream(value):
            return self._with_their_parts(value)
        leaves, tree = jax.tree.flatten(value, is_leaf=lambda x: _is_ours(x) or is_upstream(x))
        new = [leaf if leaf is value else self(leaf) for leaf in leaves]
        return value if all(x is y for x, y in zip(leaves, new)) else tree.unflatten(new)

    def _with_their_parts(self, record: Any) -> Any:
        """An object of upstream's may have been given ours, such as a `pl.Element`."""
        if not dataclasses.is_dataclass(record):
            return record
        changed = record
        for field in dataclasses.fields(record):
            if any(map(_is_ours, jax.tree.leaves(part := getattr(record, field.name, None)))):
                changed = copy.copy(changed)
                object.__setattr__(changed, field.name, self(part))
        return changed

    def _theirs(self, value: Any) -> Any:
        if value is no_block_spec:
            return self.module().no_block_spec
        if isinstance(value, SpaceOnMesh):
            return self(value.space) @ self(value.mesh)
        if isinstance(value, MemoryRef):
            return self._buffer(value)
        if isinstance(value, Mapping):
            return dict(value)
        if type(value) not in self._classes:
            raise OutOfScopeError(
                feature=f"a {type(value).__name__} in a kernel that upstream Pallas lowers"
            )
        suffix, name = self._classes[type(value)]
        kind = getattr(self.module(suffix), name)
        if isinstance(value, enum.Enum):
            return kind[value.name]
        if isinstance(value, RefUnion):
            return kind(*self(value.refs))
        return kind(**self(_arguments(value, kind)))

    def _buffer(self, buffer: MemoryRef) -> Any:
        if buffer.memory_space is TpuMemorySpace.SEMAPHORE:
            kind = next(x for x in SemaphoreType if x.dtype == buffer.dtype)
            described = self(kind)(buffer.shape)
        else:
            described = self.module().MemoryRef(buffer.inner_aval, self(buffer.memory_space))
        if buffer.mesh is None:
            return described
        space = described.memory_space @ self(buffer.mesh)
        return self.module().MemoryRef(described.inner_aval, space)


def _arguments(value: Any, kind: type) -> dict[str, Any]:
    """What makes `value` again. Of the fields that `kind` lacks, only those that were set."""
    if isinstance(value, GridSpec):
        given = {name: x for name, x in vars(value).items() if name != "grid_names"}
        if value.grid_names:
            given["grid"] = tuple(zip(value.grid_names, value.grid))
        return given
    known = inspect.signature(kind).parameters
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.name in known or getattr(value, field.name) != field.default
    }
