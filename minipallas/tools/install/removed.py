"""The private modules of upstream's Triton backend, for a JAX that no longer has them.

Libraries import them, often only for a name that is public too, or to add a rule for a primitive.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core import compat
from ...core.language.deprecation import Unimplemented
from .upstream import spec_in_jax

PACKAGE = f"{compat.PRIVATE_PACKAGE.__name__}.pallas.triton"
_LANGUAGE = ("core", "gpu_info", "primitives")
_COMPILER = ("lowering", "pallas_call_registration")
# Where JAX has the package, its own files serve, and this is empty.
MODULES = (
    () if spec_in_jax(PACKAGE) else (PACKAGE, *(f"{PACKAGE}.{x}" for x in _LANGUAGE + _COMPILER))
)


def stand_in(module: str, name: str) -> Any:
    """What one of `MODULES` has for a name that is not public in `minipallas.triton`."""
    if module.rpartition(".")[2] not in _COMPILER:
        raise AttributeError(f"JAX no longer has {module}, and minipallas has no {name} for it")
    if name == "register_lowering":
        return _register_lowering
    return Unimplemented(
        f"{module}.{name}, which this JAX no longer has",
        "Give a primitive its rule with minipallas.lowering.expand.",
    )


def _register_lowering(primitive: Any) -> Callable[[Any], Any]:
    """A rule for upstream's compiler is never run here, on any JAX.

    So the library still imports, and only a kernel that uses `primitive` is refused.
    """
    return lambda rule: rule
