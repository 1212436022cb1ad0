"""Makes `jax.experimental.pallas` mean minipallas, for code that cannot be edited."""

from __future__ import annotations

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import os
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.experimental

_PACKAGE = __name__.removesuffix(".tools.install")
_ROOTS = ("jax.experimental.pallas", "jax.pallas")
_FACES = ("", ".tpu", ".triton")
# These still load from JAX. The kernels in `ops` then import minipallas.
_KEPT = ("ops", "mosaic_gpu", "tpu_sc", "fuser")
_ABSENT: Any = object()

_lock = threading.RLock()


def _is_pallas(name: str) -> bool:
    return any(name == root or name.startswith(root + ".") for root in _ROOTS)


class _Installation(importlib.abc.MetaPathFinder):
    """Remembers what it replaced, and finds JAX's own submodules of the replaced packages."""

    def __init__(self) -> None:
        self.modules = {name: module for name, module in sys.modules.items() if _is_pallas(name)}
        self.attributes = [(jax.experimental, "pallas"), (jax, "pallas")]
        self.values = [vars(owner).get(name, _ABSENT) for owner, name in self.attributes]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        parent, _, child = fullname.rpartition(".")
        if parent not in _ROOTS:
            return None
        for root in (parent, *_ROOTS) if child in _KEPT else ():
            folder = os.path.join(os.path.dirname(jax.__file__), *root.split(".")[1:])
            if spec := importlib.machinery.PathFinder.find_spec(fullname, [folder]):
                return spec
        raise ModuleNotFoundError(f"No module named {fullname!r}", name=fullname)


_installation: _Installation | None = None


def install() -> None:
    """Makes `jax.experimental.pallas` and `jax.pallas`, with `.tpu` and `.triton`, be minipallas.

    Call it before importing the code that uses them. Modules that have already imported upstream
    Pallas keep it, and a warning names them. Calling it again does nothing; `uninstall` undoes it.
    """
    global _installation
    with _lock:
        if _installation is not None:
            return
        faces = {face: importlib.import_module(_PACKAGE + face) for face in _FACES}
        _installation = _Installation()
        if bound := _modules_bound_to(_installation.modules):
            warnings.warn(
                f"minipallas.install() comes too late for {', '.join(bound[:8])}"
                f"{' and more' * (len(bound) > 8)}: upstream Pallas is already imported there, and "
                "stays in use. Call install() before those imports.",
                RuntimeWarning,
                stacklevel=2,
            )
        for name in _installation.modules:
            del sys.modules[name]
        sys.modules.update({root + face: faces[face] for root in _ROOTS for face in _FACES})
        for owner, name in _installation.attributes:
            setattr(owner, name, faces[""])
        sys.meta_path.insert(0, _installation)


def uninstall() -> None:
    """Gives later imports upstream Pallas again."""
    global _installation
    with _lock:
        if _installation is None:
            return
        sys.meta_path.remove(_installation)
        for name in [name for name in sys.modules if _is_pallas(name)]:
            del sys.modules[name]
        sys.modules.update(_installation.modules)
        for name in _KEPT:
            vars(sys.modules[_PACKAGE]).pop(name, None)
        for (owner, name), value in zip(_installation.attributes, _installation.values):
            if value is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, value)
        _installation = None


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Installs for the length of a block, unless that is done already."""
    already = _installation is not None
    install()
    try:
        yield
    finally:
        if not already:
            uninstall()


def kept_submodule(name: str) -> ModuleType | None:
    """While installed, what `from jax.experimental.pallas import name` must give, if a module."""
    if _installation is None or name not in _KEPT:
        return None
    return importlib.import_module(f"{_ROOTS[0]}.{name}")


def _modules_bound_to(upstream: dict[str, ModuleType]) -> list[str]:
    """The modules that hold one of upstream's public modules, or its `pallas_call`."""
    faces = [upstream[root + face] for root in _ROOTS for face in _FACES if root + face in upstream]
    held = {id(x) for face in faces for x in (face, vars(face).get("pallas_call", face))}
    return sorted(
        name
        for name, module in list(sys.modules.items())
        if (".ops." in name or name.partition(".")[0] != "jax")
        and isinstance(module, ModuleType)
        and any(id(value) in held for value in list(vars(module).values()))
    )
