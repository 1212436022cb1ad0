"""`autotune`: a function that finds the fastest of some keywords for itself."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import math
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ...core import compat
from ...core.errors import ArgumentError, ToolError
from ...core.language.refs import is_ref
from ...core.location import kernel_name
from ...lowering.target import Target
from ..check.targets import attached_target, get_target
from ..check.verdicts import Signature, tracing_for
from . import store, trials
from .calls import Call, calls_in
from .ranking import Candidate, Ranking, keywords_text, steady_repr
from .shortfall import shortfall

_MOST_CANDIDATES = 10_000


def autotune(
    fn: Callable[..., Any],
    space: Mapping[str, Iterable[Any]],
    target: str | Target | None = None,
    *,
    file: str | os.PathLike[str] | bool = True,
    progress: bool = True,
) -> Tuned:
    """Returns `fn`, made to use the fastest of some keywords for the types of its arguments.

    Args:
        fn: a function that calls kernels.
        space: the values to try for each keyword. Every combination is a candidate.
        target: a chip's name. If it is not attached, candidates are ranked by `profile`'s
            estimates. By default they are timed on JAX's default device.
        file: where results are kept between runs. True is `$MINIPALLAS_TUNING_FILE`, or else
            `~/.cache/minipallas/tuning.json`. False keeps them only in this object.
        progress: whether a search reports on standard error.
    """
    if not callable(fn):
        raise ArgumentError(
            function="autotune", argument="fn", problem=f"is {fn!r}, not a function"
        )
    if not isinstance(file, str | os.PathLike | bool):
        raise ArgumentError(
            function="autotune", argument="file", problem=f"is {file!r}, not a path"
        )
    path = store.default_path() if file is True else Path(file).expanduser() if file else None
    chip = None if target is None else get_target(target)
    return Tuned(_Task(fn, _checked(space), chip, path, progress))


def _checked(space: Any) -> dict[str, list[Any]]:
    def fail(problem: str) -> ArgumentError:
        remedy = 'Give a few values for each keyword, as in {"block": [128, 256]}.'
        return ArgumentError(function="autotune", argument="space", problem=problem, remedy=remedy)

    if not isinstance(space, Mapping) or not space:
        raise fail(f"is {space!r}, not a dict of keywords")
    values = {}
    for name, given in space.items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
        values[name] = list(itertools.islice(given, _MOST_CANDIDATES + 1)) if is_list else []
        if not isinstance(name, str) or not values[name]:
            raise fail(f"has {name!r}: {given!r}")
    if math.prod(map(len, values.values())) > _MOST_CANDIDATES:
        raise fail(f"has over {_MOST_CANDIDATES:,} combinations")
    return values


class _Task(NamedTuple):
    fn: Callable[..., Any]
    space: Mapping[str, Sequence[Any]]
    target: Target | None
    path: Path | None
    progress: bool


class Tuned:
    """A function that is called as `fn` is. A keyword that you pass is not searched."""

    def __init__(self, task: _Task) -> None:
        functools.update_wrapper(self, task.fn, updated=())
        self._task = task
        self._found: dict[Hashable, Ranking] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._task.fn(*args, **kwargs, **self._ranking(args, kwargs, again=False).best)

    def search(self, *args: Any, again: bool = False, **kwargs: Any) -> Ranking:
        """Ranks the candidates for these arguments. Later calls with their types use the best.

        Args:
            args: arrays, or `jax.ShapeDtypeStruct`s.
            again: search even if a result was kept.
            kwargs: are passed to the function.
        """
        return self._ranking(args, kwargs, again)

    def _ranking(self, args: Sequence[Any], kwargs: Mapping[str, Any], again: bool) -> Ranking:
        search = _Search(self._task, args, kwargs)
        ranking = None if again else self._found.get(search.identity) or search.kept()
        if ranking is None or (ranking.made_up and not search.makes_up):
            ranking = search.run()
        self._found[search.identity] = ranking
        return ranking


class _Search:
    """
    Attributes:
        identity: equal for arguments that are tuned alike. Floats are, whatever their values.
        makes_up: whether some array has only a type.
    """

    def __init__(self, task: _Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if any(map(is_ref, jax.tree.leaves((args, dict(kwargs))))):
            problem = "is a jax.Ref, which the trials would change"
            raise ArgumentError(function="autotune", argument="an argument", problem=problem)
        self._task, self._signature = task, Signature(args, kwargs)
        self._space = {name: values for name, values in task.space.items() if name not in kwargs}
        target = task.target
        self._absent = None if target is None or target.label == attached_target().label else target
        self._device = self._absent.label if self._absent else jax.devices()[0].device_kind
        self._parts = ["float" if isinstance(x, float) else x for x in self._signature.parts()]
        self.identity = self._device, *map(_hashable, self._parts)
        self.makes_up = any(map(_has_no_value, self._signature.arrays))

    def run(self) -> Ranking:
        with compat.outside_any_trace():
            choices, short = self._complete_choices()
            if self._absent:
                found = self._estimated(self._reported(choices), self._absent)
            else:
                given = [
                    trials.made_up(x, seed) if _has_no_value(x) or trials.is_all_zeros(x) else x
                    for seed, x in enumerate(self._signature.arrays)
                ]
                found = trials.timed(self._build, self._reported(choices), jax.device_put(given))
        ranking = Ranking.of([*found, *short], self._device, not self._absent, self.makes_up)
        if ranking[0].seconds is None:
            raise ToolError(
                subject=kernel_name(self._task.fn),
                problem=f"no candidate works. {ranking}",
                remedy="Mend those faults, or try other values.",
            )
        self._say(f"best is {keywords_text(ranking.best)}")
        self._keep(ranking)
        return ranking

    def _choices(self) -> list[dict[str, Any]]:
        return [dict(zip(self._space, x)) for x in itertools.product(*self._space.values())]

    def _build(self, keywords: dict[str, Any]) -> Callable[..., Any]:
        return self._signature.of_arrays(functools.partial(self._task.fn, **keywords))

    def _calls(self, keywords: dict[str, Any]) -> list[Call]:
        with tracing_for(self._absent or attached_target()):
            return calls_in(self._build(keywords), list(map(_struct, self._signature.arrays)), {})

    def _complete_choices(self) -> tuple[list[dict[str, Any]], list[Candidate]]:
        """The choices whose grids cover their arrays, and the rest. If none does, all are kept."""
        choices, reasons = self._choices(), {}
        for number, keywords in enumerate(choices):
            with contextlib.suppress(Exception):  # Its trial will say why.
                gaps = (shortfall(call.launch) for call in self._calls(keywords))
                reasons[number] = next(filter(None, gaps), None)
        short = {} if all(reasons.values()) else {n: why for n, why in reasons.items() if why}
        return (
            [keywords for number, keywords in enumerate(choices) if number not in short],
            [Candidate(choices[number], reason=why) for number, why in short.items()],
        )

    def _estimated(self, choices: Iterable[dict[str, Any]], target: Target) -> list[Candidate]:
        given = [_struct(x) if _has_no_value(x) else x for x in self._signature.arrays]
        return trials.estimated(self._build, choices, given, target)

    def _reported(self, choices: Sequence[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        for number, keywords in enumerate(choices, 1):
            self._say(f"[{number}/{len(choices)}] {keywords_text(keywords)}")
            yield keywords

    def _say(self, text: str) -> None:
        if self._task.progress:
            how = f"estimating for {self._device}" if self._absent else "timing"
            print(f"autotune {kernel_name(self._task.fn)}, {how}: {text}", file=sys.stderr)

    # The file

    @property
    def _key(self) -> str:
        function = f"{getattr(self._task.fn, '__module__', '')}.{kernel_name(self._task.fn)}"
        how = "estimated for" if self._absent else "timed on"
        arguments = steady_repr(self._parts)
        return f"{function}{arguments} over {keywords_text(self._space)}, {how} {self._device}"

    def _digest(self, keywords: dict[str, Any]) -> str:
        """A hash of the code that `keywords` give, so that a result does not outlive an edit."""
        with compat.outside_any_trace(), tracing_for(self._absent or attached_target()):
            types = map(_struct, self._signature.arrays)
            code: list[Any] = [jax.make_jaxpr(self._build(keywords))(*types)]
            for launch in (call.launch for call in self._calls(keywords)):
                blocks = [(x.block, x.index_map) for x in (*launch.inputs, *launch.outputs)]
                code += [blocks, launch.aliases, launch.compiler_params]
        return hashlib.sha256(steady_repr(code).encode()).hexdigest()[:16]

    def _keep(self, ranking: Ranking) -> None:
        if (path := self._task.path) is None:
            return
        numbers = {tuple(map(id, x.values())): number for number, x in enumerate(self._choices())}
        rows = [
            {**vars(x), "keywords": keywords_text(x.keywords)}
            | {"number": numbers[tuple(map(id, x.keywords.values()))]}
            for x in ranking
        ]
        entry = {"code": self._digest(ranking.best), "made_up": ranking.made_up, "candidates": rows}
        try:
            store.write(path, self._key, entry)
        except OSError as error:
            text = f"autotune cannot keep its result in {path} ({error.strerror})"
            warnings.warn(text, RuntimeWarning, stacklevel=4)

    def kept(self) -> Ranking | None:
        """The result in the file, if it is for today's code."""
        entry = store.read(self._task.path).get(self._key) if self._task.path else None
        if entry is None:
            return None
        choices = self._choices()
        try:
            rows = [
                Candidate(choices[x["number"]], x["seconds"], x["reason"])
                for x in entry["candidates"]
            ]
            ranking = Ranking.of(rows, self._device, not self._absent, entry["made_up"])
            if entry["code"] != self._digest(ranking.best):
                return None
        except Exception:  # The entry was edited, or the function no longer takes those keywords.
            return None
        if self._absent is None:
            return ranking
        with (
            compat.outside_any_trace()
        ):  # A derived chip has the name of the one that it came from.
            [best] = self._estimated([ranking.best], self._absent)
        return None if best.seconds is None else ranking


def _hashable(part: Any) -> Any:
    try:
        hash(part)
    except TypeError:
        return repr(part)
    return type(part), part


def _has_no_value(array: Any) -> bool:
    return isinstance(array, compat.Tracer | jax.ShapeDtypeStruct)


def _struct(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
