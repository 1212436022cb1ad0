"""The submodules that still load from JAX for code that runs on minipallas, and their changes."""

from __future__ import annotations

import functools
import importlib.machinery
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax

from ...core.calls.foreign import own_spec, upstream_spec
from ...core.language.deprecation import Unimplemented
from .upstream import ROOTS, UpstreamModules, public_spec

# The kernels in `ops` then import minipallas.
KEPT = ("ops", "mosaic_gpu", "tpu_sc", "fuser")


def kept_spec(name: str, upstream: UpstreamModules) -> importlib.machinery.ModuleSpec | None:
    child = name.rpartition(".")[2]
    spec = public_spec(name) if child in KEPT else None
    if spec is None or spec.origin is None:
        return None

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            if child == "fuser":
                _translate_specs(module, upstream)
            elif child == "mosaic_gpu":
                _refuse_launches(module)

    spec.loader = Loader(name, spec.origin)
    return spec


def _refuse_launches(mosaic_gpu: ModuleType) -> None:
    """The body of such a kernel would mix our ops with upstream's."""
    for name in {"kernel", "pallas_call"} & vars(mosaic_gpu).keys():
        setattr(mosaic_gpu, name, Unimplemented(f"Mosaic GPU (its {name})"))


def _translate_specs(fuser: ModuleType, upstream: UpstreamModules) -> None:
    """Makes the fuser's functions of block specs take and return ours."""

    def theirs(leaf: Any) -> Any:
        return upstream_spec(leaf, upstream.get(ROOTS[0]), upstream.get(f"{ROOTS[0]}.tpu"))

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
