"""`autotune`: a function that finds the fastest of some keywords for itself."""

from __future__ import annotations

import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.dtypes import has_tangent
from ...core.errors import ArgumentError
from ...core.location import kernel_name
from ...lowering.target import Target
from ...transforms.backward_options import call_with_backward
from ...transforms.forward.rules import vjp_by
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
    backward: Mapping[str, Iterable[Any]] | None = None,
    reference: Callable[..., Any] | None = None,
    file: str | os.PathLike[str] | bool = True,
    progress: bool = True,
) -> Tuned:
    """Chooses the fastest values for some of a function's keywords, such as its block sizes.

    Returns a function to call in place of `fn`, without those keywords. It searches when it first
    sees arguments of new shapes or dtypes.

    Args:
        fn: a function that calls kernels.
        space: the values to try for each keyword. Every combination is a candidate.
        target: a chip's name. If it is not attached, candidates are ranked by `profile`'s
            estimates. By default they are timed on JAX's default device.
        backward: the values to try for the keywords of the backward pass, as `with_backward`
            takes them. They are searched when the function is first differentiated.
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
    task = Task(fn, _checked(space, "space"), chip, reference, path, progress)
    if backward is None:
        return Tuned(task)
    of_gradient = task._replace(
        fn=_gradient_of(fn),
        space=_checked(backward, "backward"),
        reference=reference and _gradient_of(reference, without=task.space),
    )
    return Tuned(task, Tuned(of_gradient))


def _gradient_of(fn: Callable[..., Any], without: Collection[str] = ()) -> Callable[..., Any]:
    """Pulls a fixed, uneven cotangent back to all the floats that `fn` is given."""

    @functools.wraps(fn, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten(
            (args, {k: x for k, x in kwargs.items() if k not in without})
        )

        def of_leaves(*leaves: Any) -> list[Any]:
            args, kwargs = tree.unflatten(leaves)
            return list(filter(_holds_floats, jax.tree.leaves(fn(*args, **kwargs))))

        floats = [n for n, leaf in enumerate(leaves) if _holds_floats(leaf)]
        results, pull_back = vjp_by(of_leaves, leaves, floats)
        waves = (jnp.cos(jnp.arange(x.size, dtype=np.float32)) for x in results)
        return pull_back([y.reshape(x.shape).astype(x.dtype) for x, y in zip(results, waves)])

    gradient.__name__ = f"{kernel_name(fn)}_backward"
    return gradient


def _holds_floats(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and has_tangent(leaf)


def _checked(space: Any, argument: str) -> dict[str, list[Any]]:
    def fail(problem: str) -> ArgumentError:
        remedy = 'Give a few values for each keyword, as in {"block": [128, 256]}.'
        return ArgumentError(function="autotune", argument=argument, problem=problem, remedy=remedy)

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
    """A function that is called as `fn` is. A keyword that you pass is not searched.

    Attributes:
        backward: the tuned gradient, if there are keywords to search for that.
    """

    def __init__(self, task: Task, backward: Tuned | None = None) -> None:
        functools.update_wrapper(self, task.fn, updated=())
        self._task, self.backward = task, backward
        self._found: dict[Hashable, Ranking] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        best, backward = self._ranking(args, kwargs, again=False).best, self.backward
        if backward is None:
            return self._task.fn(*args, **kwargs, **best)
        shared = {name: x for name, x in best.items() if name not in backward._task.space}

        def choose(*args: Any, **kwargs: Any) -> Mapping[str, Any]:
            return backward.search(*args, **kwargs, **shared).best

        return call_with_backward(functools.partial(self._task.fn, **best), args, kwargs, choose)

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
