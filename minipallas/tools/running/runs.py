"""Runs the code that a command names as often as its targets need: each sees its own chip."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import jax

from ...core import compat
from ...core.errors import ToolError
from ...core.language.grid import is_in_a_kernel
from ...lowering.target import Target
from ..check.targets import host_target, platform_of
from .disguise import counting_questions, process_as_chip
from .scripts import Recording, Script, has_no_kernels, record

Run = tuple[Recording, dict[str, Target]]


def runs_of(
    script: Script, targets: Mapping[str, Target], restarts: bool = False, **options: bool
) -> list[Run]:
    """Each recording, with the targets that it stands for. `options` are those of `record`.

    Code that never asks which chip it has is run once. If it fails or calls no kernel for one chip,
    what it does for another stands in. A failure also gives that chip an empty recording,
    which says that something is unseen.

    With `restarts`, only the tool has used JAX's devices so far. They are let go, so that the code
    can still set their number.
    """
    runs: list[Run] = []
    unserved: dict[str, Target] = {}
    failures: list[tuple[ToolError, str]] = []
    names = list(targets)
    for number, name in enumerate(names):
        is_first = number == 0
        result, said, has_asked = _run_as(
            script, targets[name], options, is_first, restarts and is_first
        )
        served = {x: targets[x] for x in ([name] if has_asked else names[number:])}
        if isinstance(result, Recording):
            runs.append((result, served))
        else:
            unserved |= served
            failures.append((result, said))
        if not has_asked:
            break
    if not runs and has_asked and all(target.is_chip for target in targets.values()):
        result, _, _ = _run_as(script, None, options, is_first=False)
        runs += [(result, {})] if isinstance(result, Recording) else []
    if not runs:
        raise failures[0][0]
    for (failure, said), name in zip(failures, unserved):
        label = targets[name].label
        print(f"{said}As {label}, {failure.summary}. Another run stands in.", file=sys.stderr)
        if not has_no_kernels(failure):
            runs.append(
                (Recording(script, unseen=[failure.fields["problem"]]), {name: targets[name]})
            )
    runs[0][1].update(unserved)
    for note in {note: None for recording, _ in runs for note in recording.notes}:
        print(note, file=sys.stderr)
    return runs


def _run_as(
    script: Script,
    target: Target | None,
    options: Mapping[str, bool],
    is_first: bool,
    restarts: bool = False,
) -> tuple[Recording | ToolError, str, bool]:
    """Runs the script as one chip.

    It returns the recording, what a run other than the first printed, and whether the code asked
    about its chip.
    """
    said = io.StringIO()
    with (
        contextlib.nullcontext() if is_first else contextlib.redirect_stderr(said),
        _forgetting_imports(script.program.name),
        process_as_chip(target or host_target()),
        counting_questions() as questions,
        _taking_the_branches_of(platform_of(target or host_target()), questions),
    ):
        if restarts:
            compat.stop_backends()
        try:
            result: Recording | ToolError = record(script, **options)
        except ToolError as failure:
            result = failure
        return result, said.getvalue(), bool(questions)


@contextlib.contextmanager
def _taking_the_branches_of(platform: str, questions: set[str]) -> Iterator[None]:
    """Makes `lax.platform_dependent` choose for `platform`, though JAX lowers for the CPU."""
    real = jax.lax.platform_dependent

    def choose(*args: Any, default: Any = None, **branches: Any) -> Any:
        if is_in_a_kernel() or (branch := branches.get(platform, default)) is None:
            return real(*args, default=default, **branches)
        questions.add("platform_dependent")
        return branch(*args)

    with mock.patch.object(jax.lax, "platform_dependent", choose):
        yield


@contextlib.contextmanager
def _forgetting_imports(path: Path) -> Iterator[None]:
    """The user's own modules may ask about the chip as they load, so each run loads them anew."""
    before, folders = set(sys.modules), (Path.cwd(), path.resolve().parent)
    yield
    for name in set(sys.modules) - before:
        file = Path(vars(sys.modules[name]).get("__file__") or "/")
        is_own = any(map(file.is_relative_to, folders)) and "site-packages" not in file.parts
        if is_own and file.suffix == ".py" and not name.startswith(__name__.partition(".")[0]):
            del sys.modules[name]
