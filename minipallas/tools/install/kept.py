"""The submodules that still load from JAX for code that runs on minipallas, and their changes."""

from __future__ import annotations

import functools
import importlib.machinery
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from ...core.calls.foreign import own_spec
from .handover import Handover
from .translation import Translator
from .upstream import public_spec

# The kernels in `ops` then import minipallas.
KEPT = ("ops", "mosaic_gpu", "fuser")


def kept_spec(name: str, handover: Handover) -> importlib.machinery.ModuleSpec | None:
    child = name.rpartition(".")[2]
    spec = public_spec(name) if child in KEPT else None
    if spec is None or spec.origin is None:
        return None

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            if child == "fuser":
                _translate_specs(module, handover.translate)
            elif child == "mosaic_gpu":
                members = vars(module)
                members.update({x: handover.member_of_mosaic_gpu(x, y) for x, y in members.items()})

    spec.loader = Loader(name, spec.origin)
    return spec


def _translate_specs(fuser: ModuleType, theirs: Translator) -> None:
    """Makes the fuser's functions of block specs take and return ours."""

    def translating(fn: Callable[..., Any], returns_a_function: bool) -> Callable[..., Any]:
        @functools.wraps(fn)
        def translated(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = _map_specs(theirs, (args, kwargs))
            result = fn(*args, **kwargs)
            return (
                translating(result, False) if returns_a_function else _map_specs(own_spec, result)
            )

        return translated

    for name, member in list(vars(fuser).items()):
        if "block_spec" in name and callable(member):
            setattr(fuser, name, translating(member, name.startswith(("pull", "push"))))


def _map_specs(convert: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(convert, tree, is_leaf=callable)
