"""The backends that have registered themselves. The engine knows none by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from ..core.calls.launch import Launch
from ..core.settings import BACKEND_SETTINGS, INTERPRETERS, SIMULATORS, rule_overlay
from ..core.subprocesses import OFFLINE_ENVIRONMENT
from .target import Target
from .vendor import DeviceModel, LoweredCall


@dataclasses.dataclass(frozen=True)
class Backend:
    """What a backend says of itself before its rules are imported, which its functions may do.

    The rest is said by each `Target`: its platform, device, compiler and rates.

    Attributes:
        names: what users call it. The first is the key of its rules.
        platforms: those of JAX for which it compiles.
        claim: the target for a launch on a platform, or None if that is another backend's.
        targets: each of its targets, by the name that users give it.
        modes: the values of `interpret` that run a kernel in one of its simulators.
        default: the name of the target that the tools take when they are given none.
        attached: the target for one of JAX's real devices, or None if that is another backend's.
        is_chip: whether a kernel with another backend's compiler parameters is not meant for it.
        interpreters: the values of `interpret` that run a kernel as it is written. The first to be
            registered is what `interpret=True` means.
        settings: by name, functions that read its own switches. A launch records their values.
        offline_environment: variables that keep its vendor's library from looking for a chip.
        canonical_name: turns other spellings of its targets' names into those of `targets`.
        models: devices that `as_chip` can pose as, by names other than those of its targets.
        describers: how the names begin of the modules, JAX's and its own, that describe its chips.
            Under `as_chip` they see the chip, while the rest of both packages sees the host.
        read_call: given the name of a custom call's target and its MLIR op, the call of a kernel
            that it is, or None if that is another backend's.
    """

    names: tuple[str, ...]
    platforms: tuple[str, ...]
    claim: Callable[[Launch, str], Target | None]
    targets: Callable[[], Mapping[str, Target]]
    modes: tuple[str, ...] = ()
    default: str | None = None
    attached: Callable[[Any], Target | None] = lambda device: None
    is_chip: bool = True
    interpreters: tuple[str, ...] = ()
    settings: Mapping[str, Callable[[], Hashable]] = dataclasses.field(default_factory=dict)
    offline_environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    canonical_name: Callable[[str], str] = lambda name: name
    models: Mapping[str, DeviceModel] = dataclasses.field(default_factory=dict)
    describers: tuple[str, ...] = ()
    read_call: Callable[[str, Any], LoweredCall | None] = lambda name, op: None


BACKENDS: list[Backend] = []


def register(backend: Backend) -> None:
    """Makes a backend known to `interpret=`, to rules and to the tools."""
    BACKENDS.append(backend)
    SIMULATORS.extend(backend.modes)
    INTERPRETERS.extend(backend.interpreters)
    BACKEND_SETTINGS.update(backend.settings)
    OFFLINE_ENVIRONMENT.update(backend.offline_environment)


def backend_keys() -> dict[str, str]:
    """From each name of a backend to the key of its rules."""
    return {name: backend.names[0] for backend in BACKENDS for name in backend.names}


def target_for(launch: Launch, platform: str) -> Target:
    """The target that runs `launch` when JAX compiles for `platform`. One backend claims it."""
    chosen = launch.overlay and launch.overlay.chosen
    if chosen and chosen.is_chip and chosen.platform is None:  # No platform would lead to it.
        return chosen
    with rule_overlay(launch.overlay):  # Where JAX names no chip, a target among the rules does.
        [target] = filter(None, (backend.claim(launch, platform) for backend in BACKENDS))
    return target
