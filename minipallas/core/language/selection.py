"""`select_ref`: a ref that an index chooses. Each use of it becomes a branch for each choice."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import lax

from ..calls.blocks import is_index
from ..errors import ArgumentError
from .refs import describe, is_ref

_Arguments = ParamSpec("_Arguments")


@dataclasses.dataclass(frozen=True, eq=False)
class SelectedRef:
    index: Any
    refs: tuple[Any, ...]

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.refs[0].shape

    @property
    def dtype(self) -> Any:
        return self.refs[0].dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"the result of select_ref ({describe(self)})"

    @property
    def at(self) -> _Views:
        return _Views(self)

    def viewed(self, view: Callable[[Any], Any]) -> SelectedRef:
        return SelectedRef(self.index, tuple(map(view, self.refs)))

    def reshape(self, *shape: Any) -> SelectedRef:
        return self.viewed(lambda ref: ref.reshape(*shape))

    def bitcast(self, dtype: Any) -> SelectedRef:
        return self.viewed(lambda ref: ref.bitcast(dtype))

    def __getitem__(self, index: Any) -> Any:
        return with_chosen(lambda ref: ref[index], self)

    def __setitem__(self, index: Any, value: Any) -> None:
        with_chosen(lambda ref: ref.__setitem__(index, value), self)

    def get(self, idx: Any = ()) -> Any:
        return self[idx]

    def set(self, value: Any, idx: Any = ()) -> None:
        self[idx] = value

    def swap(self, value: Any, idx: Any = ()) -> Any:
        return with_chosen(lambda ref: jax.ref.swap(ref, idx, value), self)

    def addupdate(self, value: Any, idx: Any = ()) -> None:
        with_chosen(lambda ref: jax.ref.addupdate(ref, idx, value), self)


@dataclasses.dataclass(frozen=True)
class _Views:
    ref: SelectedRef

    def __getitem__(self, index: Any) -> SelectedRef:
        return self.ref.viewed(lambda ref: ref.at[index])


def select_ref(idx: Any, *refs: Any) -> Any:
    """`refs[idx]`, to load, store or copy. As in `lax.switch`, `idx` is clamped."""

    def fail(argument: str, problem: str, remedy: str) -> ArgumentError:
        return ArgumentError(
            function="select_ref", argument=argument, problem=problem, remedy=remedy
        )

    if not is_index(idx):
        raise fail("idx", f"must be an integer scalar, not {idx!r}", "Load it first, or cast it.")
    if not refs or not all(is_ref(ref) or isinstance(ref, SelectedRef) for ref in refs):
        raise fail("refs", "must be one or more refs", "Choose among arrays with lax.select_n.")
    if len(types := {f"{ref.dtype}{list(map(_size, ref.shape))}" for ref in refs}) > 1:
        problem = f"differ in type: {', '.join(sorted(types))}"
        raise fail("refs", problem, "Slice them to one shape with .at[...].")
    if isinstance(idx, int):
        return refs[min(max(idx, 0), len(refs) - 1)]
    return SelectedRef(idx, refs)


def _size(size: Any) -> int | None:
    return size if isinstance(size, int) else None


def with_chosen(fn: Callable[..., Any], *args: Any) -> Any:
    """`fn(*args)`, with the chosen ref in place of each `SelectedRef`."""
    first = next((x for x in args if isinstance(x, SelectedRef)), None)
    if first is None:
        return fn(*args)

    def is_alike(x: Any) -> bool:
        same_index = isinstance(x, SelectedRef) and x.index is first.index
        return same_index and len(x.refs) == len(first.refs)

    def branch(choice: int) -> Any:
        return with_chosen(fn, *(x.refs[choice] if is_alike(x) else x for x in args))

    branches = [functools.partial(branch, choice) for choice in range(len(first.refs))]
    return lax.switch(jnp.asarray(first.index), branches)


def takes_selected_refs(fn: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Lets any argument of an op be a `SelectedRef`."""

    @functools.wraps(fn)
    def op(*args: Any, **kwargs: Any) -> Any:
        def apply(*chosen: Any) -> Any:
            return fn(*chosen[: len(args)], **dict(zip(kwargs, chosen[len(args) :])))

        return with_chosen(apply, *args, *kwargs.values())

    return op
