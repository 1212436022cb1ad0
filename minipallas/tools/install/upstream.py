"""Upstream's public modules, loaded for the code that stays on it while ours have their names."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

ROOTS = ("jax.experimental.pallas", "jax.pallas")
# After a root, or after our package's name, these give the public modules that both have.
PUBLIC_SUFFIXES = ("", ".tpu", ".tpu_sc", ".triton")


def is_public(name: str) -> bool:
    """Whether a module is one of `ROOTS`, or inside one."""
    return any(name == root or name.startswith(root + ".") for root in ROOTS)


def is_shipped_kernel(name: str) -> bool:
    """Whether a module is in `pallas.ops`, which is a library like any other."""
    return any(f"{name}.".startswith(f"{root}.ops.") for root in ROOTS)


def spec_in_jax(name: str) -> importlib.machinery.ModuleSpec | None:
    """Finds a module among JAX's files, and imports nothing."""
    folder = os.path.join(os.path.dirname(jax.__file__), *name.split(".")[1:-1])
    found = importlib.machinery.PathFinder.find_spec(name.rpartition(".")[2], [folder])
    if found is None or found.origin is None:
        return None
    return importlib.util.spec_from_file_location(name, found.origin)


def public_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """The import spec of a root or its child, from under the other root if JAX has only that."""
    root = next(root for root in ROOTS if name.startswith(root))
    for other in (root, *ROOTS):
        if spec := spec_in_jax(other + name.removeprefix(root)):
            return importlib.util.spec_from_file_location(name, spec.origin)
    return None


class UpstreamModules:
    """Second copies of upstream's public modules, which only export and so are harmless.

    Each has `replace(name, value)` in place of each of its members.
    """

    def __init__(self, replace: Callable[[str, Any], Any]) -> None:
        self._replace = replace
        self._loaded: dict[str, ModuleType] = {}

    def get(self, name: str) -> ModuleType:
        if is_shipped_kernel(name):
            ops = name[: name.index(".ops") + len(".ops")]
            vars(self.get(ops.removesuffix(".ops")))["ops"] = importlib.import_module(ops)
            return importlib.import_module(name)
        if name not in self._loaded:
            self._load(name)
        return self._loaded[name]

    def _load(self, name: str) -> None:
        spec = public_spec(name)
        if spec is None or spec.loader is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        vars(module).update({key: self._replace(key, x) for key, x in vars(module).items()})
        self._loaded[name] = module
        if name not in ROOTS:
            parent, _, child = name.rpartition(".")
            setattr(self.get(parent), child, module)
