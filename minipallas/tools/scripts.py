"""Runs a user's script to find the kernels that it calls, and loads a user's rules."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..core.errors import MinipallasError, ToolError
from ..core.launch import OBSERVERS, Launch, Observer
from ..core.location import is_user_file
from ..lowering.overrides import override
from ..lowering.table import DEFAULT_DEPTH_LIMIT, Overlay, Rule
from ..lowering.target import Target
from .check import distinct
from .install import installed


@dataclasses.dataclass(frozen=True)
class Script:
    """FILE or FILE:FUNCTION, as a command line gives it."""

    path: Path
    function: str | None = None
    arguments: Sequence[str] = ()

    @classmethod
    def parse(cls, text: str, arguments: Sequence[str] = ()) -> Script:
        named = re.fullmatch(r"(.+):([^\W\d]\w*)", text)
        if named and not Path(text).exists():
            return cls(Path(named[1]), named[2], arguments)
        return cls(Path(text), None, arguments)


@dataclasses.dataclass
class Recording(Observer):
    """What a script did.

    Attributes:
        launches: its calls, as they were compiled.
        inputs: if they were asked for, the first operands that each call had, before any `vmap`.
        failure: the catalogued error that stopped the script, if one did.
    """

    script: Script
    keeps_inputs: bool = False
    launches: list[Launch] = dataclasses.field(default_factory=list)
    written: list[Launch] = dataclasses.field(default_factory=list)
    inputs: dict[Launch, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    failure: MinipallasError | None = None
    blanked: bool = False

    def traced(self, launch: Launch, operands: Sequence[Any]) -> None:
        self.written.append(launch)
        if self.keeps_inputs:

            def keep(*arrays: Any) -> None:
                types = [x.dtype for x in map(jax.typeof, operands)]
                self.inputs.setdefault(launch, [np.array(x, t) for x, t in zip(arrays, types)])

            jax.debug.callback(keep, *operands)

    def lowering(self, launch: Launch, refusal: MinipallasError | None) -> bool:
        self.launches.append(launch)
        self.blanked |= refusal is not None
        return True


def require_python_file(path: Path) -> None:
    """Raises a direct error unless `path` is a file that Python can parse."""
    try:
        compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    except OSError as error:
        raise tool_error(path, f"cannot be read ({error.strerror})") from None
    except (SyntaxError, ValueError) as error:
        raise tool_error(path, f"is not valid Python ({error})") from None


def tool_error(subject: Any, problem: str, remedy: str = "") -> ToolError:
    """An error about a command's input, which has no line of the user's to point at."""
    error = ToolError(subject=str(subject), problem=problem, remedy=remedy)
    error.location = None
    return error


@contextlib.contextmanager
def as_program(path: Path, arguments: Sequence[str] = ()) -> Iterator[None]:
    """Sets `sys.argv` and `sys.path` as `python path` would."""
    saved = sys.argv, list(sys.path)
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = saved


def run_file(path: Path, name: str = "__main__") -> dict[str, Any]:
    """By its absolute path, so that its lines are still found if it changes directory."""
    return runpy.run_path(str(path.absolute()), run_name=name)


def record(script: Script, keep_inputs: bool = False) -> Recording:
    """Runs the script on the CPU. What it prints goes to standard error."""
    require_python_file(script.path)
    recording = Recording(script, keep_inputs)
    jax.clear_caches()  # A kernel that is compiled already would not be seen.
    OBSERVERS.append(recording)
    wanted = None
    try:
        quiet = contextlib.redirect_stdout(sys.stderr)
        with installed(), as_program(script.path, script.arguments), quiet:
            wanted = _run(script, recording)
            jax.effects_barrier()
    except MinipallasError as failure:
        if isinstance(failure, ToolError):
            raise
        recording.failure = failure
    except Exception as failure:
        if not recording.blanked:  # Otherwise it is the script's protest at blank results.
            raise _failed(script.path, failure) from None
    finally:
        OBSERVERS.remove(recording)
    jax.clear_caches()
    found = recording.launches or recording.written
    recording.launches = distinct(x for x in found if _belongs(x, wanted))
    kept = distinct(x for x in recording.inputs if _belongs(x, wanted))
    recording.inputs = {launch: recording.inputs[launch] for launch in kept}
    if not recording.launches and recording.failure is None:
        raise tool_error(
            script.path,
            f"no kernel was called{f' by {script.function}' if script.function else ''}",
            "Name a script that calls its kernels, or FILE:FUNCTION for a function that does.",
        )
    return recording


def _run(script: Script, recording: Recording) -> str | None:
    """Returns the function to pick kernels by, if the whole script had to run to call it."""
    if script.function is not None:
        function = run_file(script.path, script.path.stem).get(script.function)
        if not callable(function):
            raise tool_error(script.path, f"has no function called {script.function}")
        if _takes_no_arguments(function):
            for seen in (recording.launches, recording.written, recording.inputs):
                seen.clear()
            jax.clear_caches()
            function()
            return None
    try:
        run_file(script.path)
    except SystemExit as stop:
        if stop.code and not recording.blanked:
            raise tool_error(script.path, f"exited with {stop.code!r}") from None
    return script.function


def _failed(path: Path, failure: Exception) -> ToolError:
    """Shows the traceback of the user's own exception, from their file on."""
    frames = failure.__traceback__
    while frames is not None and not is_user_file(frames.tb_frame.f_code.co_filename):
        frames = frames.tb_next
    traceback.print_exception(type(failure), failure, frames)
    return tool_error(path, f"raised {type(failure).__name__}, as shown above")


def _takes_no_arguments(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)


def _belongs(launch: Launch, function: str | None) -> bool:
    return function in (None, launch.name, launch.location and launch.location.function)


@dataclasses.dataclass(frozen=True)
class RulesFile:
    """The `RULES` of a file, which may hold targets, or else the rules at its top level."""

    entries: tuple[Rule | Target, ...] = ()
    depth_limit: int | None = None
    names: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> RulesFile:
        require_python_file(path)
        module = _import_once(path)
        names = dict(vars(module))
        groups = [x if isinstance(x, list | tuple) else [x] for x in names.values()]
        found = [x for group in groups for x in group if isinstance(x, Rule)]
        listed = names.get("RULES")
        entries = tuple(dict.fromkeys(listed if isinstance(listed, list | tuple) else found))
        if not entries:
            remedy = "Keep what expand() and the others return: RULES = [expand(...)]."
            raise tool_error(path, "defines no rules", remedy)
        return cls(entries, names.get("DEPTH_LIMIT"), names)

    @property
    def rules(self) -> list[Rule]:
        return [entry for entry in self.entries if isinstance(entry, Rule)]

    def replacement(self, target: Target) -> Target:
        """The file's own target for the same backend, or else `target`."""
        own = (x for x in self.entries if isinstance(x, Target) and x.name == target.name)
        return next(own, target)

    def removed_from(self, overlay: Overlay | None) -> Overlay:
        """What `overlay` would be without this file."""
        overlay = overlay or Overlay()
        return Overlay(
            rules=tuple(rule for rule in overlay.rules if rule not in self.entries),
            depth_limit=DEFAULT_DEPTH_LIMIT if self.depth_limit else overlay.depth_limit,
            targets=tuple(target for target in overlay.targets if target not in self.entries),
        )

    def scope(self) -> contextlib.AbstractContextManager[None]:
        if not self.entries:
            return contextlib.nullcontext()
        return override(*self.entries, depth_limit=self.depth_limit)


def _import_once(path: Path) -> Any:
    """Imports a file by its name, so that a script that imports it too sees the same module."""
    loader = importlib.machinery.SourceFileLoader(path.stem, str(path.resolve()))
    spec = importlib.util.spec_from_loader(path.stem, loader)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    with as_program(path), contextlib.redirect_stdout(sys.stderr):
        sys.modules.setdefault(path.stem, module)
        try:
            exec(loader.source_to_code(path.read_bytes(), loader.path), vars(module))
        except MinipallasError:
            raise
        except Exception as failure:
            raise _failed(path, failure) from None
    return module
