"""`autotune`: a function that finds the fastest of some keywords for itself."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from ...core import compat
from ...core.errors import ArgumentError, ToolError
from ...core.location import kernel_name
from ...core.refs import is_ref
from ...lowering.target import Target
from ..check import Signature, tracing_for
from ..targets import attached_target, get_target
from . import store, trials
from .ranking import Candidate, Ranking, keywords_text, steady_repr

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
    path = store.default_path() if file is True else Path(file) if file else None
    return Tuned(
        fn, _checked(space), None if target is None else get_target(target), path, progress
    )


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


class Tuned:
    """Call it as you would `fn`. A keyword that you pass is not searched."""

    def __init__(
        self,
        fn: Callable[..., Any],
        space: Mapping[str, Sequence[Any]],
        target: Target | None,
        path: Path | None,
        progress: bool,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._space, self._target = fn, space, target
        self._path, self._progress = path, progress
        self._found: dict[str, Ranking] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        search = _Search(self, args, kwargs)
        if search.key not in self._found:
            self._found[search.key] = search.kept() or search.run()
        return self._fn(*args, **kwargs, **self._found[search.key].best)

    def search(self, *args: Any, again: bool = False, **kwargs: Any) -> Ranking:
        """Ranks the candidates for these arguments. Later calls with their types use the best.

        Args:
            args: arrays, or `jax.ShapeDtypeStruct`s.
            again: search even if a result was kept.
            kwargs: are passed to the function.
        """
        search = _Search(self, args, kwargs)
        ranking = None if again else self._found.get(search.key) or search.kept()
        if ranking is None or (ranking.made_up and not search.makes_up):
            ranking = search.run()
        self._found[search.key] = ranking
        return ranking


class _Search:
    def __init__(self, tuned: Tuned, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if any(map(is_ref, jax.tree.leaves((args, dict(kwargs))))):
            problem = "is a jax.Ref, which the trials would change"
            raise ArgumentError(function="autotune", argument="an argument", problem=problem)
        self._tuned, self._signature = tuned, Signature(args, kwargs)
        self._space = {name: values for name, values in tuned._space.items() if name not in kwargs}
        target = tuned._target
        self._absent = None if target is None or target.label == attached_target().label else target
        self._device = self._absent.label if self._absent else jax.devices()[0].device_kind
        self.makes_up = any(map(_has_no_value, self._signature.arrays))
        function = f"{getattr(tuned._fn, '__module__', '')}.{kernel_name(tuned._fn)}"
        how = "estimated for" if self._absent else "timed on"
        arguments = steady_repr(self._signature.types())
        self.key = f"{function}{arguments} over {keywords_text(self._space)}, {how} {self._device}"

    def run(self) -> Ranking:
        arrays = self._signature.arrays
        with compat.outside_any_trace():
            if self._absent:
                given = [_struct(x) if _has_no_value(x) else x for x in arrays]
                found = trials.estimated(self._build, self._reported(), given, self._absent)
            else:
                given = [
                    trials.made_up(x, n) if _has_no_value(x) else x for n, x in enumerate(arrays)
                ]
                found = trials.timed(self._build, self._reported(), jax.device_put(given))
        ranking = Ranking.of(found, self._device, not self._absent, self.makes_up)
        if ranking[0].seconds is None:
            raise ToolError(
                subject=kernel_name(self._tuned._fn),
                problem=f"no candidate works. {ranking}",
                remedy="Mend those faults, or try other values.",
            )
        self._say(f"best is {keywords_text(ranking.best)}")
        self._keep(ranking)
        return ranking

    def _choices(self) -> list[dict[str, Any]]:
        return [dict(zip(self._space, x)) for x in itertools.product(*self._space.values())]

    def _build(self, keywords: dict[str, Any]) -> Callable[..., Any]:
        return self._signature.of_arrays(functools.partial(self._tuned._fn, **keywords))

    def _reported(self) -> Iterator[dict[str, Any]]:
        choices = self._choices()
        for number, keywords in enumerate(choices, 1):
            self._say(f"[{number}/{len(choices)}] {keywords_text(keywords)}")
            yield keywords

    def _say(self, text: str) -> None:
        if self._tuned._progress:
            how = f"estimating for {self._device}" if self._absent else "timing"
            print(f"autotune {kernel_name(self._tuned._fn)}, {how}: {text}", file=sys.stderr)

    # The file

    def _digest(self, keywords: dict[str, Any]) -> str:
        """Of the code that these keywords give, so that a result does not outlive an edit."""
        with compat.outside_any_trace(), tracing_for(self._absent or get_target("cpu")):
            jaxpr = jax.make_jaxpr(self._build(keywords))(*map(_struct, self._signature.arrays))
        return hashlib.sha256(steady_repr(jaxpr).encode()).hexdigest()[:16]

    def _keep(self, ranking: Ranking) -> None:
        if (path := self._tuned._path) is None:
            return
        numbers = {tuple(map(id, x.values())): number for number, x in enumerate(self._choices())}
        rows = [
            {**vars(x), "keywords": keywords_text(x.keywords)}
            | {"number": numbers[tuple(map(id, x.keywords.values()))]}
            for x in ranking
        ]
        entry = {"code": self._digest(ranking.best), "made_up": ranking.made_up, "candidates": rows}
        try:
            store.write(path, self.key, entry)
        except OSError as error:
            text = f"autotune cannot keep its result in {path} ({error.strerror})"
            warnings.warn(text, RuntimeWarning, stacklevel=4)

    def kept(self) -> Ranking | None:
        """The result in the file, if it is for today's code."""
        entry = store.read(self._tuned._path).get(self.key) if self._tuned._path else None
        if entry is None:
            return None
        choices = self._choices()
        try:
            rows = [
                Candidate(choices[x["number"]], x["seconds"], x["reason"])
                for x in entry["candidates"]
            ]
            ranking = Ranking.of(rows, self._device, not self._absent, entry["made_up"])
            return ranking if entry["code"] == self._digest(ranking.best) else None
        except Exception:  # The entry was edited, or the function no longer takes those keywords.
            return None


def _has_no_value(array: Any) -> bool:
    return isinstance(array, compat.Tracer | jax.ShapeDtypeStruct)


def _struct(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)
