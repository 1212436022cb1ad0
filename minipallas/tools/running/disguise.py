"""`as_chip`: makes the CPU's devices tell libraries that they are a TPU or a GPU.

The devices stay the real objects, so meshes and shardings work as ever. Their attributes answer by
who asks: JAX's own machinery is told the truth, since it must go on compiling for the CPU.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax

from ...core import compat, settings
from ...core.compat import HOST_PLATFORM
from ...core.errors import ArgumentError
from ...core.settings import posed_chip
from ...lowering.backends import BACKENDS
from ...lowering.target import Target
from ...lowering.vendor import DeviceModel
from ..check.targets import get_target
from ..install.upstream import is_shipped_kernel

_PACKAGE = __name__.partition(".tools.")[0]
# The parts of JAX that ask on a library's behalf: upstream Pallas, and the helpers for tests.
_ASKS_FOR_OTHERS = ("jax._src.pallas.", "jax._src.test_util", "jax._src.public_test_util")
_BACKEND_QUERIES = ("devices", "local_devices", "device_count", "local_device_count")
_DEVICE_ATTRIBUTES = [
    "platform",
    "device_kind",
    "core_count",
    "num_cores",
    "core_on_chip",
    "compute_capability",
    "coords",
]
_ABSENT: Any = object()


_lock = threading.Lock()
_users = 0
_questions: list[set[str]] = []
_patches = contextlib.ExitStack()


@contextlib.contextmanager
def as_chip(name: str | Target, interpret: Any = None) -> Iterator[None]:
    """In this block, code on the CPU sees the chip `name` in JAX's devices and default backend.

    Args:
        name: a target, such as "v6e" or "sm90", or one of "t4", "a100", "h100", "b200", "rtx5090"
            and "mi300x".
        interpret: if given, the mode of every kernel, as with `force_interpret`.
    """
    chip = _chip_named(name)
    mode = contextlib.nullcontext() if interpret is None else settings.force_interpret(interpret)
    with _patched(), posed_chip(chip), mode:
        yield


@contextlib.contextmanager
def process_as_chip(name: str | Target) -> Iterator[None]:
    """`as_chip` for every thread."""
    chip = _chip_named(name)
    with _patched():
        posed_chip.set_global(chip)
        try:
            yield
        finally:
            posed_chip.set_global(None)


@contextlib.contextmanager
def counting_questions() -> Iterator[set[str]]:
    """Gives the modules that ask about the chip while one poses."""
    _questions.append(set())
    try:
        yield _questions[-1]
    finally:
        _questions.pop()


def _chip_named(name: str | Target) -> DeviceModel | None:
    if (
        jax.config.jax_platforms != HOST_PLATFORM
        and (default := jax.default_backend()) != HOST_PLATFORM
    ):
        raise ArgumentError(
            function="as_chip",
            argument="JAX's default backend",
            problem=f"is {default!r}, but only the CPU can pose as another chip",
            remedy="Set JAX_PLATFORMS=cpu.",
        )
    models = {key: model for backend in BACKENDS for key, model in backend.models.items()}
    if model := models.get(str(name).lower()):
        return model
    try:
        target = get_target(name)
    except ArgumentError as error:
        remedy = f"{error.remedy.removesuffix('.')}, {', '.join(models)}."
        problem = f"is {name!r}, which names no chip"
        raise ArgumentError(
            function="as_chip", argument="name", problem=problem, remedy=remedy
        ) from None
    return target.device_model()


def _describes_chips(module: str) -> bool:
    return module.startswith(_ASKS_FOR_OTHERS) or any(
        module.startswith(x.describers) for x in BACKENDS
    )


def _seen_from(frame: FrameType) -> DeviceModel | None:
    """The chip that the code of `frame` is to see, if any."""
    if (chip := posed_chip.value) is None and not _questions:
        return None
    if frame.f_code is jax.default_backend.__code__ and frame.f_back is not None:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    is_machinery = f"{module}.".startswith(("jax.", "jaxlib.", f"{_PACKAGE}."))
    if is_machinery and not (_describes_chips(module) or is_shipped_kernel(module)):
        return None
    for askers in _questions:
        askers.add(module)
    return chip


@contextlib.contextmanager
def _patched() -> Iterator[None]:
    """JAX is patched for as long as any thread poses."""
    global _users
    with _lock:
        if not _users:
            _patch_jax()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()


def _patch_jax() -> None:
    attributes = {
        jax.Device: _DEVICE_ATTRIBUTES,
        jax.sharding.AbstractDevice: ["platform", "device_kind", "num_cores"],
        compat.Client: ["platform", "platform_version"],
    }
    for owner, names in attributes.items():
        platform = vars(owner)["platform"]
        for name in names:
            _replace(owner, name, _Attribute(name, vars(owner).get(name), platform))
    for name in _BACKEND_QUERIES:
        _replace(jax, name, _taking_the_chips_backend(getattr(jax, name)))
    for name in (*_BACKEND_QUERIES, "get_backend"):
        query: Any = getattr(compat.backends, name)
        for module in (compat.backends, sys.modules.get("jax.extend.backend")):
            if query is getattr(module, name, _ABSENT):
                _replace(module, name, _taking_the_chips_backend(query))


def _replace(owner: Any, name: str, value: Any) -> None:
    if (old := vars(owner).get(name, _ABSENT)) is _ABSENT:
        _patches.callback(delattr, owner, name)
    else:
        _patches.callback(setattr, owner, name, old)
    setattr(owner, name, value)


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """Stands in for the descriptor `real`, if there is one. Only the CPU's devices pose."""

    name: str
    real: Any
    real_platform: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        chip = _seen_from(sys._getframe(1))
        if chip is not None and self.real_platform.__get__(instance) == HOST_PLATFORM:
            if self.name == "coords" and chip.has_coords:
                return [instance.id, 0, 0]
            if self.name == "platform_version":  # JAX's tests tell GPUs' vendors apart by it.
                return chip.backend
            if (value := getattr(chip, self.name, None)) is not None:
                return value
        if self.real is None:
            raise AttributeError(self.name)
        return self.real.__get__(instance)

    def __set__(self, instance: Any, value: Any) -> None:
        if self.real is None:
            raise AttributeError(self.name)
        self.real.__set__(instance, value)


def _taking_the_chips_backend(query: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `query`, so that `jax.devices("tpu")` gives the devices that pose as TPUs."""

    @functools.wraps(query)
    def answer(*args: Any, **kwargs: Any) -> Any:
        chip = _seen_from(sys._getframe(1))
        names = () if chip is None else (chip.platform, chip.backend)
        real = {key: HOST_PLATFORM if value in names else value for key, value in kwargs.items()}
        return query(*(HOST_PLATFORM if value in names else value for value in args), **real)

    vars(answer).update({x: getattr(query, x) for x in ("cache_clear",) if hasattr(query, x)})
    return answer
