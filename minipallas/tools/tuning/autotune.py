"""`autotune`: a function that finds the fastest of some keywords for itself."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...core.errors import ArgumentError
from ...lowering.target import Target
from ..check.targets import get_target
from . import store
from .ranking import Ranking
from .search import Search, Task

_MOST_CANDIDATES = 10_000


def autotune(
    fn: Callable[..., Any],
    space: Mapping[str, Iterable[Any]],
    target: str | Target | None = None,
    *,
    reference: Callable[..., Any] | None = None,
    file: str | os.PathLike[str] | bool = True,
    progress: bool = True,
) -> Tuned:
    """Returns `fn`, made to use the fastest of some keywords for the types of its arguments.

    Args:
        fn: a function that calls kernels.
        space: the values to try for each keyword. Every combination is a candidate.
        target: a chip's name. If it is not attached, candidates are ranked by `profile`'s
            estimates. By default they are timed on JAX's default device.
        reference: a function of the same arguments, without the keywords, that gives the right
            results. A candidate that differs is passed over. Without one, all have to agree.
        file: where results are kept between runs. True is `$MINIPALLAS_TUNING_FILE`, or else
            `~/.cache/minipallas/tuning.json`. False keeps them only in this object.
        progress: whether a search reports on standard error.
    """
    for name, given in {"fn": fn, "reference": fn if reference is None else reference}.items():
        if not callable(given):
            problem = f"is {given!r}, not a function"
            raise ArgumentError(function="autotune", argument=name, problem=problem)
    if not isinstance(file, str | os.PathLike | bool):
        raise ArgumentError(
            function="autotune", argument="file", problem=f"is {file!r}, not a path"
        )
    path = store.default_path() if file is True else Path(file).expanduser() if file else None
    chip = None if target is None else get_target(target)
    return Tuned(Task(fn, _checked(space), chip, reference, path, progress))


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
    """A function that is called as `fn` is. A keyword that you pass is not searched."""

    def __init__(self, task: Task) -> None:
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
        search = Search(self._task, args, kwargs)
        ranking = None if again else self._found.get(search.identity) or search.kept()
        if ranking is None or (ranking.made_up and not search.makes_up):
            ranking = search.run()
        self._found[search.identity] = ranking
        return ranking
