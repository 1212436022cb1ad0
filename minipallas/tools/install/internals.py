"""What `jax._src.pallas` is to code that runs on minipallas."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
from types import ModuleType
from typing import Any

from ...core import compat
from ...core.calls import meshes
from ...core.language import access, helpers, sync
from ...core.language.deprecation import Unimplemented
from . import removed
from .upstream import spec_in_jax

ROOT = f"{compat.PRIVATE_PACKAGE.__name__}.pallas"
_PACKAGE = __name__.partition(".tools.")[0]
# For each part of upstream, the module of ours that has its public names. The first match counts.
_PUBLIC_MODULES = {
    "mosaic_gpu": None,
    "mosaic.sc_": ".tpu_sc",
    "fuser": None,
    "mosaic": ".tpu",
    "einshape": ".tpu",
    "triton": ".triton",
    "": "",
}
# Names that libraries take from there because no public module has them.
unexported = ModuleType("unexported")
vars(unexported).update(
    core_map=meshes.core_map,
    AsyncCopyDescriptor=sync.AsyncCopy,
    dot=helpers.legacy_dot,
    load=access.load,
    store=access.store,
    swap=access.swap,
)
_UNEXPORTED = (
    "core.core_map",
    "mosaic.primitives.AsyncCopyDescriptor",
    *(f"primitives.{name}" for name in ("dot", "load", "store", "swap")),
)


def is_internal(name: str) -> bool:
    return name == ROOT or name.startswith(ROOT + ".")


class _Internal(ModuleType):
    """Has our object for each name that we have too. Any other name loads upstream's module."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        full = f"{self.__name__}.{name}"
        if _exists(full):
            return internal_module(full)
        ours = _counterpart(full.removeprefix(ROOT + "."))
        if ours is not None:
            return ours
        if self.__name__ in removed.MODULES:
            return removed.stand_in(self.__name__, name)
        return getattr(importlib.import_module(self.__name__), name)


def _exists(name: str) -> bool:
    return name in removed.MODULES or spec_in_jax(name) is not None


@functools.cache
def internal_module(name: str) -> ModuleType:
    if not _exists(name):
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = _Internal(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    return module


def _counterpart(path: str) -> Any:
    name = path.rpartition(".")[2]
    if path in _UNEXPORTED:
        return getattr(unexported, name)
    suffix = next(ours for start, ours in _PUBLIC_MODULES.items() if path.startswith(start))
    if suffix is None:
        return None
    # Some of what the TPU's module exports is defined beside the generic ops.
    for module in map(importlib.import_module, (_PACKAGE + suffix, f"{_PACKAGE}.tpu")):
        value = vars(module).get(name)
        is_exported = name in module.__all__ or isinstance(value, Unimplemented)
        if is_exported and not isinstance(value, ModuleType):
            return value
        if suffix:
            break
    return None
