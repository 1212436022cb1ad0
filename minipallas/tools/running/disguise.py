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
from ...core.errors import ArgumentError
from ...lowering.target import Target
from ..check.targets import get_target
from ..install.upstream import is_shipped_kernel

_PACKAGE = __name__.partition(".tools.")[0]
# The parts of JAX and of this package whose job is to describe the chip.
_DESCRIBERS = (
    "jax._src.gpu_info",
    "jax._src.pallas.",
    "jax._src.tpu_info",
    f"{_PACKAGE}.mosaic.chips",
    f"{_PACKAGE}.mosaic.language.",
    f"{_PACKAGE}.triton.language.",
)
_BACKEND_QUERIES = ("devices", "local_devices", "device_count", "local_device_count")
_ABSENT: Any = object()


@dataclasses.dataclass(frozen=True)
class _Chip:
    """What its devices say. None is an attribute that they lack."""

    platform: str
    backend: str
    device_kind: str
    core_count: int
    num_cores: int | None = None
    core_on_chip: int | None = None
    compute_capability: str | None = None


def _gpu(backend: str, kind: str, capability: str, cores: int) -> _Chip:
    return _Chip("gpu", backend, kind, cores, compute_capability=capability)


_GPUS = {
    "t4": _gpu("cuda", "Tesla T4", "7.5", 40),
    "a100": _gpu("cuda", "NVIDIA A100-SXM4-80GB", "8.0", 108),
    "h100": _gpu("cuda", "NVIDIA H100 80GB HBM3", "9.0", 132),
    "b200": _gpu("cuda", "NVIDIA B200", "10.0", 148),
    "rtx5090": _gpu("cuda", "NVIDIA GeForce RTX 5090", "12.0", 170),
    "mi300x": _gpu("rocm", "AMD Instinct MI300X", "gfx942", 304),
}
_GPU_OF_CAPABILITY = {75: "t4", 80: "a100", 90: "h100", 100: "b200", 120: "rtx5090", 0: "mi300x"}

# It is part of jit's cache key, so a function that was traced for another chip is traced again.
_chip = jax.make_user_context(None)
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
    with _patched(), _chip(chip), mode:
        yield


@contextlib.contextmanager
def process_as_chip(name: str | Target) -> Iterator[None]:
    """`as_chip` for every thread."""
    chip = _chip_named(name)
    with _patched():
        _chip.set_global(chip)
        try:
            yield
        finally:
            _chip.set_global(None)


@contextlib.contextmanager
def counting_questions() -> Iterator[set[str]]:
    """Gives the modules that ask about the chip while one poses."""
    _questions.append(set())
    try:
        yield _questions[-1]
    finally:
        _questions.pop()


def _chip_named(name: str | Target) -> _Chip | None:
    if jax.config.jax_platforms != "cpu" and (backend := jax.default_backend()) != "cpu":
        raise ArgumentError(
            function="as_chip",
            argument="JAX's default backend",
            problem=f"is {backend!r}, but only the CPU can pose as another chip",
            remedy="Set JAX_PLATFORMS=cpu.",
        )
    if gpu := _GPUS.get(str(name).lower()):
        return gpu
    try:
        target = get_target(name)
    except ArgumentError as error:
        remedy = f"{error.remedy.removesuffix('.')}, {', '.join(_GPUS)}."
        problem = f"is {name!r}, which names no chip"
        raise ArgumentError(
            function="as_chip", argument="name", problem=problem, remedy=remedy
        ) from None
    if (device := target.device()) is None:
        return None
    if device.platform in ("cuda", "rocm"):
        return _GPUS[_GPU_OF_CAPABILITY[getattr(target, "capability", 0)]]
    platform, cores = str(device.platform), device.num_cores or 1
    return _Chip(platform, platform, device.device_kind, cores, cores, 0)


def _seen_from(frame: FrameType) -> _Chip | None:
    """The chip that the code of `frame` is to see, if any."""
    if (chip := _chip.value) is None and not _questions:
        return None
    if frame.f_code is jax.default_backend.__code__ and frame.f_back is not None:
        frame = frame.f_back
    module = frame.f_globals.get("__name__", "")
    is_machinery = f"{module}.".startswith(("jax.", "jaxlib.", f"{_PACKAGE}."))
    if is_machinery and not (module.startswith(_DESCRIBERS) or is_shipped_kernel(module)):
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
    of_devices = [field.name for field in dataclasses.fields(_Chip) if field.name != "backend"]
    attributes = {
        jax.Device: [*of_devices, "coords"],
        jax.sharding.AbstractDevice: ["platform", "device_kind", "num_cores"],
        compat.Client: ["platform"],
    }
    for owner, names in attributes.items():
        platform = vars(owner)["platform"]
        for name in names:
            _replace(owner, name, _Attribute(name, vars(owner).get(name), platform))
    for name in _BACKEND_QUERIES:
        _replace(jax, name, _taking_the_chips_backend(getattr(jax, name)))


def _replace(owner: Any, name: str, value: Any) -> None:
    if (old := vars(owner).get(name, _ABSENT)) is _ABSENT:
        _patches.callback(delattr, owner, name)
    else:
        _patches.callback(setattr, owner, name, old)
    setattr(owner, name, value)


@dataclasses.dataclass(frozen=True)
class _Attribute:
    """Stands in for the descriptor `real`, if there is one. Only what is the CPU's poses."""

    name: str
    real: Any
    real_platform: Any

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        chip = _seen_from(sys._getframe(1))
        if chip is not None and self.real_platform.__get__(instance) == "cpu":
            if self.name == "coords" and chip.platform == "tpu":
                return [instance.id, 0, 0]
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
    """So that `jax.devices("tpu")` gives the devices that pose as TPUs."""

    @functools.wraps(query)
    def answer(*args: Any, **kwargs: Any) -> Any:
        chip = _seen_from(sys._getframe(1))
        names = () if chip is None else (chip.platform, chip.backend)
        real = {key: "cpu" if value in names else value for key, value in kwargs.items()}
        return query(*("cpu" if value in names else value for value in args), **real)

    return answer
