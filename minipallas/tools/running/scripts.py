"""Finds the kernels that a user's code calls, by running it."""

from __future__ import annotations

import ast
import collections
import contextlib
import dataclasses
import functools
import importlib.util
import inspect
import math
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.calls.foreign import UpstreamKernel
from ...core.calls.launch import OBSERVERS, Launch, Observer
from ...core.errors import MinipallasError, ToolError
from ...core.location import Location
from ...lowering.cost import effort_of
from ..check.targets import needs_x64
from ..check.verdicts import distinct, launches_in, trace_function
from ..install import installed
from ..text import plural, tool_error
from .doubts import is_hidden, watching_reads
from .programs import Program, failed, file_program, module_program, read_file, source_files

# A kernel of more `effort_of` than this is not executed. Looking for faults is slower.
_MOST_EFFORT, _MOST_INTERPRETED_EFFORT = 1e10, 1e9
_TYPE = re.compile(r"(\w+)\[([\d, ]*)\]")
_NO_KERNELS_REMEDY = (
    "Name code that calls its kernels, or FILE:FUNCTION --args 'float32[8,128]' ..."
)
_AT_ZEROS = "perhaps at the zeros of a kernel that was not executed"
_RUN_REMEDY = "Let it execute (small arrays, no --no-run), or check FILE:FUNCTION with --args"
_ABBREVIATIONS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint"}


@dataclasses.dataclass(frozen=True)
class Script:
    """What a command line names. With `args`, `function` is traced for those, and nothing runs."""

    program: Program
    function: str | None = None
    args: Sequence[str] | None = None

    @classmethod
    def parse(
        cls, text: str, arguments: Sequence[str], is_module: bool, args: Sequence[str] | None
    ) -> Script:
        named = None if Path(text).exists() else re.fullmatch(r"(.+):([^\W\d]\w*)", text)
        name, function = named.groups() if named else (text, None)
        if args is not None and function is None:
            raise tool_error("--args", "has no function to go to", "Write FILE:FUNCTION.")
        if is_module:
            return cls(module_program(name, arguments), function, args)
        return cls(file_program(Path(name), arguments), function, args)


def files_to_try(folder: Path) -> Iterator[Path]:
    """The tests in a folder, and the scripts and notebooks that speak of Pallas."""
    for path in source_files([folder], (".py", ".ipynb")):
        if path.name not in ("setup.py", "conftest.py", "__init__.py", "__main__.py"):
            if _is_named_as_tests(path) or b"pallas" in read_file(path):
                yield path
            else:
                print(f"{path} is not run, as it does not have the word pallas.", file=sys.stderr)


def _is_named_as_tests(path: Path) -> bool:
    return bool(re.search(r"(^|_)tests?(_|$)", path.stem))


def has_no_kernels(error: ToolError) -> bool:
    """Whether an error says that the code ran, and called no kernel."""
    return error.remedy == _NO_KERNELS_REMEDY


@dataclasses.dataclass
class Recording(Observer):
    """What a script did.

    Attributes:
        runs_kernels: whether those that are not too large are executed.
        launches: its calls, as they were compiled.
        inputs: if they were asked for, the first operands that each call had, before any `vmap`.
        failure: the catalogued error that stopped the script, if one did.
        gave_zeros: whether some call has given zeros in place of its results.
        reads: where, after that, it took a value from an array and may have acted on it.
        untraced: the name, place and error of each call that could not be traced.
        upstream: the kernels that were left to upstream Pallas.
        unseen: why the script may have calls that were not seen.
    """

    script: Script
    keeps_inputs: bool = False
    runs_kernels: bool = True
    launches: list[Launch] = dataclasses.field(default_factory=list)
    written: list[Launch] = dataclasses.field(default_factory=list)
    inputs: dict[Launch, list[np.ndarray]] = dataclasses.field(default_factory=dict)
    failure: MinipallasError | None = None
    gave_zeros: bool = False
    reads: list[str] = dataclasses.field(default_factory=list)
    untraced: list[tuple[str, Location | None, Exception]] = dataclasses.field(default_factory=list)
    unseen: list[str] = dataclasses.field(default_factory=list)
    upstream: dict[UpstreamKernel, None] = dataclasses.field(default_factory=dict)
    notes: dict[str, None] = dataclasses.field(default_factory=dict)
    _runs: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)

    def traced(self, launch: Launch, operands: Sequence[Any]) -> None:
        self.written.append(launch)
        if self.keeps_inputs:
            jax.debug.callback(functools.partial(self._runs.update, [_as_written(launch)]))
        if self.keeps_inputs and self._is_small(launch):

            def keep(*arrays: Any) -> None:
                types = [x.dtype for x in map(jax.typeof, operands)]
                self.inputs.setdefault(launch, [np.array(x, t) for x, t in zip(arrays, types)])

            jax.debug.callback(keep, *operands)

    def failed(self, name: str, location: Location | None, error: Exception) -> None:
        self.untraced.append((name, location, error))

    def left_to_upstream(self, kernel: UpstreamKernel, can_give_zeros: bool) -> bool:
        self.upstream[kernel] = None
        self.gave_zeros |= can_give_zeros
        return can_give_zeros

    def doubts(self, function: str | None) -> list[str]:
        """Why a script that ran to its end may yet have calls that were not seen."""
        found = [
            f"tracing {name} raised {type(error).__name__}, which the script caught. Let it through"
            " to see why"
            for name, location, error in self.untraced
            if _belongs(name, location, function) and is_hidden(error)
        ]
        for place in self.reads:
            found.append(f"{place} may act on zeros that a kernel gave unexecuted. {_RUN_REMEDY}")
        return list(dict.fromkeys(found))

    def calls_of(self, launch: Launch) -> int:
        """How often a call ran on each device, if inputs were asked for. It is at least 1."""
        return max(self._runs[_as_written(launch)] // math.prod(n for _, n in launch.mesh), 1)

    def skips(self, launch: Launch) -> bool:
        if self.runs_kernels and self._is_small(launch):
            return False
        why = "as it is large" if self.runs_kernels else "because of --no-run"
        self.notes[f"{launch.name} was traced and not executed, {why}. It gave zeros."] = None
        self.launches.append(launch)
        self.gave_zeros = True
        return True

    def lowering(self, launch: Launch, refusal: MinipallasError | None) -> bool:
        self.launches.append(launch)
        self.gave_zeros |= refusal is not None
        return True

    def _is_small(self, launch: Launch) -> bool:
        try:
            effort = effort_of(launch)
        except MinipallasError:  # Lowering will say the same.
            return True
        return effort <= (_MOST_INTERPRETED_EFFORT if launch.is_interpreted else _MOST_EFFORT)

    def forget(self) -> None:
        for seen in (self.launches, self.written, self.inputs, self.untraced, self._runs):
            seen.clear()
        self.upstream.clear()
        jax.clear_caches()  # A kernel that is compiled already would not be seen.


def _as_written(launch: Launch) -> Any:
    """What a call has in common with those that `vmap` makes of it."""
    shapes = tuple(operand.aval.shape for operand in (*launch.inputs, *launch.outputs))
    return launch.location, launch.name, shapes, str(launch.jaxpr)


def record(script: Script, keep_inputs: bool = False, runs_kernels: bool = True) -> Recording:
    """Runs the script on the CPU. What it prints goes to standard error."""
    recording = Recording(script, keep_inputs, runs_kernels)
    name, wanted = script.program.name, None
    recording.forget()
    OBSERVERS.append(recording)
    reads = recording.reads
    try:
        with (
            installed(),
            contextlib.redirect_stdout(sys.stderr),
            watching_reads(lambda: recording.gave_zeros and not reads, reads.append),
        ):
            wanted = _run(script, recording)
            jax.effects_barrier()
        recording.unseen = recording.unseen or recording.doubts(wanted)
    except ToolError:
        raise
    except MinipallasError as failure:
        recording.failure = failure
    except Exception as failure:
        if not recording.gave_zeros:
            raise failed(name, failure) from None
        recording.unseen.append(f"it stopped with {type(failure).__name__}, {_AT_ZEROS}")
    finally:
        OBSERVERS.remove(recording)
    jax.clear_caches()
    found = recording.launches or recording.written
    recording.launches = distinct(x for x in found if _belongs(x.name, x.location, wanted))
    kept = distinct(x for x in recording.inputs if _belongs(x.name, x.location, wanted))
    recording.inputs = {launch: recording.inputs[launch] for launch in kept}
    if recording.upstream:
        return recording
    if not recording.launches and recording.unseen:
        raise tool_error(name, f"no kernel was seen, as {recording.unseen[0]}")
    if not recording.launches and recording.failure is None:
        caller = f" by {script.function}" if script.function else ""
        raise tool_error(name, f"no kernel was called{caller}", _NO_KERNELS_REMEDY)
    return recording


def _run(script: Script, recording: Recording) -> str | None:
    """Returns the function to pick kernels by, if the whole script had to run to call it."""
    program = script.program
    if script.function is not None:
        function = program.run(as_main=False).get(script.function)
        if not callable(function):
            raise tool_error(program.name, f"has no function called {script.function}")
        if script.args is not None or _takes_no_arguments(function):
            recording.forget()
            with program.scope():
                if script.args is None:
                    function()
                else:
                    recording.launches = _traced(function, script.args)
            return None
    tests = program.tests()
    wants_tests = _is_named_as_tests(program.name) and bool(importlib.util.find_spec("pytest"))
    try:
        program.run(as_main=True)
    except SystemExit as stop:
        if stop.code and not recording.gave_zeros:
            raise tool_error(program.name, f"exited with {stop.code!r}") from None
        if stop.code:
            recording.unseen.append(f"it exited with {stop.code!r}, {_AT_ZEROS}")
        wants_tests = False  # It has run them itself.
    except ImportError:  # pytest's settings may add to the path.
        if tests is None or not wants_tests:
            raise
    if tests is not None and (wants_tests or not recording.written):
        tests.run(as_main=True)
        if names := list(dict.fromkeys(tests.failed_tests)):
            more = f" and {plural(len(names) - 1, 'other test')}" if names[1:] else ""
            recording.unseen.append(f"{names[0]}{more} failed")
    return script.function


def _traced(function: Any, words: Sequence[str]) -> list[Launch]:
    args, kwargs = [], {}
    for word in words:
        if named := re.fullmatch(r"([^\W\d]\w*)=(.*)", word):
            kwargs[named[1]] = _argument(named[2])
        else:
            args.append(_argument(word))
    arrays = [x for x in (*args, *kwargs.values()) if isinstance(x, jax.ShapeDtypeStruct)]
    with jax.enable_x64(jax.config.jax_enable_x64 or needs_x64(arrays)):
        return launches_in(*trace_function(function, args, kwargs), None)


def _argument(word: str) -> Any:
    """An array's type, or a Python literal."""
    try:
        if typed := _TYPE.fullmatch(word.strip()):
            name = re.sub(r"^(b?f|i|u)(?=\d)", lambda short: _ABBREVIATIONS[short[0]], typed[1])
            shape = tuple(int(size) for size in typed[2].split(",") if size.strip())
            return jax.ShapeDtypeStruct(shape, jnp.dtype(name))
        return ast.literal_eval(word)
    except (ValueError, TypeError, SyntaxError):
        remedy = "Write an array as 'float32[16,128]', and anything else as a Python literal."
        raise tool_error("--args", f"cannot read {word!r}", remedy) from None


def _takes_no_arguments(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters)


def _belongs(name: str, location: Location | None, function: str | None) -> bool:
    return function in (None, name, location and location.function)
