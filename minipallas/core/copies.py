"""Lets one process import the package more than once.

Notebooks and test runners delete modules from `sys.modules`, and import them again. Much of the
package is imported only when it is needed, so a copy that is still in use would then mix its own
modules with new ones. So a second import of the same files gives the first one's modules again.
A copy from other files, such as a vendored one, is separate.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import ModuleType

from . import compat

# Under the name "pallas_call", lowering the call would load upstream Pallas.
CALL_NAME = "minipallas_call"
_PACKAGE = __name__.removesuffix(".core.copies")


def earlier_calls() -> list[compat.Primitive]:
    """The call primitive of each copy so far. JAX keeps them, whatever becomes of `sys.modules`."""
    return [x for x in compat.host_primitives() if x.name == CALL_NAME]


def remember(call: compat.Primitive) -> None:
    """Notes, on this copy's call primitive, that its import has succeeded."""
    call.package = sys.modules[_PACKAGE]


def restore_an_earlier_import() -> None:
    """Puts the modules back in `sys.modules`, if these files have been imported before."""
    file = sys.modules[_PACKAGE].__file__
    for package in (getattr(call, "package", None) for call in earlier_calls()):
        if package and (package.__name__, package.__file__) == (_PACKAGE, file):
            sys.modules.update((module.__name__, module) for module in _with_submodules(package))


def _with_submodules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name, member in list(vars(module).items()):
        if isinstance(member, ModuleType) and member.__name__ == f"{module.__name__}.{name}":
            yield from _with_submodules(member)
