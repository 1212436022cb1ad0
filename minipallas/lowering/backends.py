"""The backends that have registered themselves. The engine knows none by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from ..core.launch import Launch
from ..core.settings import rule_overlay
from .target import Target


@dataclasses.dataclass(frozen=True)
class Backend:
    """Its functions may import the backend's rules, so that only those who need them pay for it.

    Attributes:
        names: what users call it. The first is the key of its rules.
        platforms: those of JAX for which it compiles.
        claim: the target for a launch on a platform, or None if that is another backend's.
        targets: each of its targets, by the name that users give it.
    """

    names: tuple[str, ...]
    platforms: tuple[str, ...]
    claim: Callable[[Launch, str], Target | None]
    targets: Callable[[], Mapping[str, Target]]


BACKENDS: list[Backend] = []


def register(backend: Backend) -> None:
    BACKENDS.append(backend)


def backend_keys() -> dict[str, str]:
    """From each name of a backend to the key of its rules."""
    return {name: backend.names[0] for backend in BACKENDS for name in backend.names}


def target_for(launch: Launch, platform: str) -> Target:
    """The target that runs `launch` when JAX compiles for `platform`. One backend claims it."""
    with rule_overlay(launch.overlay):  # Where JAX names no chip, a target among the rules does.
        [target] = filter(None, (backend.claim(launch, platform) for backend in BACKENDS))
    return target
