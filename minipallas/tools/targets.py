"""Targets by the names that users give them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from ..core.errors import ArgumentError
from ..core.launch import Launch
from ..lowering.target import Target


def named_targets() -> dict[str, Target]:
    from ..cpu.target import cpu_target
    from ..mosaic import target as mosaic
    from ..triton import target as triton

    tpu, gpu = mosaic.current_target(), triton.current_target("cuda")
    chips = {**mosaic.TARGETS, "tpu7x": mosaic.TARGETS["7x"], **triton.TARGETS}
    return {"cpu": cpu_target(), "tpu": tpu, "mosaic": tpu, "triton": gpu, "gpu": gpu, **chips}


def get_target(name: str | Target) -> Target:
    """The target called cpu, tpu, triton, a TPU (v4 ... 7x) or a GPU (sm80 ... sm100, rocm)."""
    if isinstance(name, Target):
        return name
    targets = named_targets()
    key = str(name).strip().lower().removeprefix("tpu:").removeprefix("tpu-").replace("sm_", "sm")
    if key not in targets:
        raise ArgumentError(
            function="minipallas",
            argument="target",
            problem=f"is {name!r}, which names no target",
            remedy=f"Use one of {', '.join(targets)}.",
        )
    return targets[key]


def chosen_targets(names: str | Target | Iterable[str | Target]) -> dict[str, Target]:
    """Targets by name, from one name, several, or several separated by commas."""
    given = [names] if isinstance(names, str | Target) else list(names)
    split: list[Any] = [x for n in given for x in (n.split(",") if isinstance(n, str) else [n])]
    return {getattr(name, "label", name): get_target(name) for name in split}


def default_names(launch: Launch) -> list[str]:
    """The CPU, and each backend that the kernel's compiler parameters allow."""
    backend = getattr(launch.compiler_params, "backend", None)
    return ["cpu", *{"mosaic": ["tpu"], "triton": ["triton"], None: ["tpu", "triton"]}[backend]]
