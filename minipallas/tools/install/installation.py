"""Gives each module that imports Pallas either minipallas or upstream.

`sys.modules` holds ours. What depends on who asks is decided in two places: in `__import__`, and in
the attribute `pallas` of the packages that have one.
"""

from __future__ import annotations

import builtins
import contextlib
import fnmatch
import functools
import importlib
import importlib.abc
import importlib.machinery
import sys
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.experimental

from ...core import compat
from ...core.errors import ArgumentError, OutOfScopeError
from . import removed
from .advice import Adviser
from .forwarding import replacing
from .handover import Handover
from .internals import internal_module, is_internal, unexported
from .kept import KEPT, kept_spec
from .translation import Translator
from .upstream import (
    PUBLIC_SUFFIXES,
    ROOTS,
    UpstreamModules,
    is_public,
    is_shipped_kernel,
    public_spec,
)

_PACKAGE = __name__.partition(".tools.")[0]
_PARENTS = (jax, jax.experimental, compat.PRIVATE_PACKAGE)

_lock = threading.RLock()


class _Installation(importlib.abc.MetaPathFinder):
    """Remembers the modules that `install` replaced, and finds JAX's own submodules of them."""

    def __init__(self) -> None:
        self.patterns: list[str] = []
        self.replaced = {name: module for name, module in sys.modules.items() if is_public(name)}
        self.plain_import = builtins.__import__
        self.upstream = UpstreamModules(Handover.watched)
        self.handover = Handover(Translator(self.upstream))
        self.adviser = Adviser()
        self.patches = contextlib.ExitStack()

    def stays_upstream(self, module: str) -> bool:
        if module.partition(".")[0] == "jax" and not is_shipped_kernel(module):
            return True
        return any(fnmatch.fnmatchcase(module, x) for p in self.patterns for x in (p, f"{p}.*"))

    def module_for(self, name: str, asker: str) -> ModuleType:
        """What the module `asker` gets for `name`, which is a part of Pallas."""
        if self.stays_upstream(asker):
            if name in removed.MODULES:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            return importlib.import_module(name) if is_internal(name) else self.upstream.get(name)
        if asker.partition(".")[0] not in sys.stdlib_module_names:
            self.adviser.served.add(asker)
        return internal_module(name) if is_internal(name) else importlib.import_module(name)

    def import_(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Stands in for `__import__`."""
        is_pallas = "pallas" in name and (is_public(name) or is_internal(name))
        asker = (globals or {}).get("__name__") if is_pallas else None
        if asker is None or level or self is not _installation:
            return self.plain_import(name, globals, locals, fromlist, level)
        module = self.module_for(name, asker)
        if module is sys.modules.get(name):
            return self.plain_import(name, globals, locals, fromlist, level)
        for child in fromlist or ():
            if name in ROOTS and public_spec(f"{name}.{child}"):
                self.module_for(f"{name}.{child}", asker)
        return module if fromlist else jax

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname.rpartition(".")[0] not in ROOTS:
            return None
        if spec := kept_spec(fullname, self.handover):
            return spec
        raise ModuleNotFoundError(f"No module named {fullname!r}", name=fullname)


class _Parent(ModuleType):
    """The class, while we are installed, of a package of JAX's that holds a `pallas`."""

    @property
    def pallas(self) -> ModuleType:
        assert _installation is not None
        asker = sys._getframe(1).f_globals.get("__name__", "")
        return _installation.module_for(f"{self.__name__}.pallas", asker)

    @pallas.setter
    def pallas(self, module: ModuleType) -> None:
        vars(self)["pallas"] = module


_installation: _Installation | None = None


def install(*, upstream_for: Iterable[str] = ()) -> None:
    """Makes `jax.experimental.pallas` and `jax.pallas` be minipallas.

    That includes their `.tpu`, `.tpu_sc` and `.triton`, even on a JAX that has no `.triton`. For
    their chips, SparseCore and Mosaic GPU kernels are handed to upstream Pallas.

    Call it before importing the code that uses them. Modules that have already imported upstream
    Pallas keep it, and a warning names them. Calling it again only adds to `upstream_for`, and
    `uninstall` undoes it.

    Args:
        upstream_for: modules that keep upstream Pallas. A name covers its submodules, and may hold
            the wildcards of `fnmatch`.
    """
    global _installation
    patterns = _patterns(upstream_for)
    with _lock:
        if _installation is not None:
            _installation.patterns += patterns
            served = _installation.adviser.served
            late = set(filter(_installation.stays_upstream, list(served)))
            served -= late
            _warn_too_late(late, "minipallas")
            return
        ours = {suffix: importlib.import_module(_PACKAGE + suffix) for suffix in PUBLIC_SUFFIXES}
        installation = _Installation()
        installation.patterns += patterns
        bound = _modules_bound_to(installation.replaced)
        _warn_too_late([x for x in bound if not installation.stays_upstream(x)], "upstream Pallas")
        _installation = installation
        for name in installation.replaced:
            del sys.modules[name]
        sys.modules.update({root + suffix: ours[suffix] for root in ROOTS for suffix in ours})
        sys.modules.update({name: internal_module(name) for name in removed.MODULES})
        for suffix, module in [*ours.items(), ("", unexported)]:
            replace = functools.partial(installation.handover.member, suffix)
            installation.patches.enter_context(replacing(module, replace))
        for parent in _PARENTS:
            parent.__class__ = _Parent
        sys.meta_path.insert(0, installation)
        builtins.__import__ = installation.import_
        OutOfScopeError.on_creation = installation.adviser.advise


def uninstall() -> None:
    """Gives later imports upstream Pallas again."""
    global _installation
    with _lock:
        if _installation is None:
            return
        OutOfScopeError.on_creation = None
        if builtins.__import__ == _installation.import_:  # Or else a later hook still calls it.
            builtins.__import__ = _installation.plain_import
        sys.meta_path.remove(_installation)
        _installation.patches.close()
        for parent in _PARENTS:
            parent.__class__ = ModuleType
        for name in [name for name in sys.modules if is_public(name) or name in removed.MODULES]:
            del sys.modules[name]
        sys.modules.update(_installation.replaced)
        for name in KEPT:
            vars(sys.modules[_PACKAGE]).pop(name, None)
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
    if _installation is None or name not in KEPT:
        return None
    return importlib.import_module(f"{ROOTS[0]}.{name}")


def _patterns(given: Any) -> list[str]:
    patterns = (
        list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(
            function="install",
            argument="upstream_for",
            problem=f"must hold the names of modules, not {given!r}",
            remedy='Write upstream_for=["library.raw_matmul", "library.*_experimental"].',
        )
    return patterns


def _warn_too_late(modules: Iterable[str], kept: str) -> None:
    if names := sorted(modules):
        listed = ", ".join(names[:8]) + (" and more" if len(names) > 8 else "")
        warnings.warn(
            f"minipallas.install() comes too late for {listed}: {kept} is already imported there, "
            "and stays in use. Call install() before those imports.",
            RuntimeWarning,
            stacklevel=3,
        )


def _modules_bound_to(upstream: dict[str, ModuleType]) -> list[str]:
    """The modules that hold one of upstream's public modules, or its `pallas_call`."""
    names = (root + suffix for root in ROOTS for suffix in PUBLIC_SUFFIXES)
    public = [upstream[name] for name in names if name in upstream]
    held = {id(x) for module in public for x in (module, vars(module).get("pallas_call", module))}
    return [
        name
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
        and any(id(value) in held for value in list(vars(module).values()))
    ]
