"""The kernel calls of a function, with those of their operands that decide their work."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ..core import compat
from ..core.calls.launch import Launch

# No larger array is computed to find a table or a bound.
_MOST_ELEMENTS = 1 << 20
_CALLS = ("jit", "pjit", "closed_call", "core_call", "remat2", "custom_jvp_call", "custom_vjp_call")
_GUESSES = {
    "while": ("the while_loop around the call has one iteration",),
    "cond": ("the branch that makes the call is taken",),
}
# Gives a value, or None if it cannot be had cheaply.
_Lazy = Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that is made `times` times. `arrays` has its known integer operands, by position."""

    launch: Launch
    times: int = 1
    arrays: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    guesses: tuple[str, ...] = ()


def is_table(aval: Any) -> bool:
    """Whether `aval` is the type of an operand that may decide what a kernel does."""
    return getattr(aval.dtype, "kind", "") in "biu" and aval.size <= _MOST_ELEMENTS


def launch_of(eqn: Any) -> Launch | None:
    """The call that an equation makes, if it makes one. That of a tangent is its `launch`."""
    found = getattr(eqn.params.get("tangent"), "launch", eqn.params.get("launch"))
    return found if isinstance(found, Launch) else None


def calls_of(jaxpr: Any, arrays: Sequence[Any], platform: str) -> list[Call]:
    """The calls that a jaxpr makes on a platform. Values of arguments are followed to them."""
    with compat.outside_any_trace():
        return list(_Walk(jaxpr, list(map(_given, arrays)), platform).calls(1))


def branches_for(platform: str, eqn: Any) -> list[Any] | None:
    """What is left of a `lax.platform_dependent` on a platform. None for any other equation."""
    if (lists := eqn.params.get("branches_platforms")) is None:
        return None
    pairs = list(zip(compat.jaxprs_in_params(eqn.params), lists))
    own = [branch for branch, names in pairs if platform in (names or ())]
    return own or [branch for branch, names in pairs if names is None]


def _given(array: Any) -> _Lazy:
    is_concrete = isinstance(array, jax.Array | np.ndarray | np.generic | int)
    is_concrete &= not isinstance(array, compat.Tracer | jax.Ref)
    return lambda: array if is_concrete else None


class _Walk:
    def __init__(self, closed: Any, args: Sequence[_Lazy] | None, platform: str) -> None:
        self._platform = platform
        self._jaxpr, constants = compat.open_jaxpr(closed)
        variables = [*self._jaxpr.constvars, *self._jaxpr.invars]
        self._args = {} if args is None else dict(zip(variables, [*map(_given, constants), *args]))
        self._makers = {x: eqn for eqn in self._jaxpr.eqns for x in eqn.outvars}
        self._results: dict[int, Sequence[Any]] = {}

    def calls(self, times: int, guesses: tuple[str, ...] = ()) -> Iterator[Call]:
        for eqn in compat.live_equations(self._jaxpr):
            if (launch := launch_of(eqn)) is not None:
                given = eqn.invars[: launch.num_dynamic_bounds + len(launch.inputs)]
                found = {n: self._value(x) for n, x in enumerate(given) if is_table(x.aval)}
                arrays = {n: np.asarray(x) for n, x in found.items() if x is not None}
                yield Call(launch, times, arrays, guesses)
            elif eqn.primitive.name in _CALLS:
                callee = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
                args = [functools.partial(self._value, atom) for atom in eqn.invars]
                yield from _Walk(callee, args, self._platform).calls(times, guesses)
            elif (branches := branches_for(self._platform, eqn)) is not None:
                args = [functools.partial(self._value, atom) for atom in eqn.invars[1:]]
                for branch in branches:
                    yield from _Walk(branch, args, self._platform).calls(times, guesses)
            else:
                repeats = times * eqn.params.get("length", 1)
                more = (*guesses, *_GUESSES.get(eqn.primitive.name, ()))
                for inner in compat.jaxprs_in_params(eqn.params):
                    yield from _Walk(inner, None, self._platform).calls(repeats, more)

    def _value(self, atom: Any) -> Any:
        needed, pending = set(), [atom]
        while pending:
            top = pending.pop()
            eqn = None if isinstance(top, compat.Literal) else self._makers.get(top)
            if eqn is not None and id(eqn) not in needed and id(eqn) not in self._results:
                needed.add(id(eqn))
                pending += eqn.invars if _is_cheap(eqn) else ()
        for eqn in (eqn for eqn in self._jaxpr.eqns if id(eqn) in needed):
            self._results[id(eqn)] = self._evaluate(eqn)
        return self._known(atom)

    def _known(self, atom: Any) -> Any:
        if isinstance(atom, compat.Literal):
            return atom.val
        if (eqn := self._makers.get(atom)) is not None:
            return self._results[id(eqn)][eqn.outvars.index(atom)]
        return self._args[atom]() if atom in self._args else None

    def _evaluate(self, eqn: Any) -> Sequence[Any]:
        operands = list(map(self._known, eqn.invars)) if _is_cheap(eqn) else [None]
        if any(operand is None for operand in operands):
            return [None] * len(eqn.outvars)
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]


def _is_cheap(eqn: Any) -> bool:
    avals = (atom.aval for atom in (*eqn.invars, *eqn.outvars))
    if eqn.effects or launch_of(eqn) or any(getattr(x, "size", 0) > _MOST_ELEMENTS for x in avals):
        return False
    return all(_is_cheap(x) for inner in compat.jaxprs_in_params(eqn.params) for x in inner.eqns)
