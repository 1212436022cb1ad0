"""Keeps what a function closes over, so that it can be called after the trace around it has ended.

Tracing a kernel would find its traced arrays and refs, and fix the values of its other variables.
An eager kernel is not traced, so this file looks for them in the function itself.
"""

from __future__ import annotations

import copy
import dataclasses
import dis
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from .. import compat
from ..location import is_user_file

_MOST_DEPTH = 24
_UNBOUND = object()
_JITTED = type(jax.jit(abs))


@dataclasses.dataclass
class _Given:
    """What stands for each captured value, and the objects that have been made from that, by id."""

    values: Sequence[Any]
    made: dict[int, Any] = dataclasses.field(default_factory=dict)


# Gives an object as it was when it was found: the object itself if that will do, or else a copy.
_Recipe = Callable[[_Given], Any]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's code, and that of each function defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _is_captured(value: Any) -> bool:
    if isinstance(value, compat.Tracer):
        return compat.is_live(value)
    return isinstance(value, jax.Ref)


def _entries(container: Any) -> list[Any]:
    is_dict = isinstance(container, dict)
    return [x for pair in container.items() for x in pair] if is_dict else list(container)


def _has_attributes_to_search(value: Any) -> bool:
    if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, jax.custom_jvp | jax.custom_vjp):
        return True
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and is_user_file(file))


class _ListCopy(list[Any]):
    """A list as it was. What the kernel appends also goes to the original, which may be a log."""

    def __init__(self, items: Sequence[Any], original: list[Any]) -> None:
        super().__init__(items)
        self._original = original

    def append(self, item: Any) -> None:
        super().append(item)
        self._original.append(item)


# JAX must take the copy for a list, as when it holds the operands of a loop.
jax.tree_util.register_pytree_node(_ListCopy, lambda x: (list(x), None), lambda _, x: list(x))


class Closure:
    """A function as it was when a call was made.

    Each variable of an enclosing function keeps the value that it had then, unless the function
    assigns to it with `nonlocal`. So does each entry of a list or a dict, and each attribute, that
    is edited before `settle`. Whatever needs no change is not copied, so a kernel can compare it
    with `is`, or log to it.

    Attributes:
        captured: the tracers and refs that the function can reach.
    """

    def __init__(self, function: Any) -> None:
        self.captured: list[Any] = []
        # By id, each object and its recipe. An object that is never copied has None.
        self._seen: dict[int, tuple[Any, _Recipe | None]] = {}
        self._assigned_cells: set[int] = set()
        self._containers: dict[int, tuple[Any, list[Any]]] = {}  # With their entries at the time.
        self._edited: set[int] | None = None
        self._root = self._recipe(function, 0)

    def function(self, values: Sequence[Any]) -> Any:
        """The function, with `values` in place of what it has captured."""
        return self._root(_Given(values))

    def settle(self) -> None:
        """Says that the program has been traced. Later edits are taken to be the kernel's own."""
        self._edited = set(filter(self._is_edited, self._containers))

    def _is_edited(self, identity: int) -> bool:
        if self._edited is not None or identity not in self._containers:
            return identity in (self._edited or ())
        container, entries = self._containers[identity]
        now = _entries(container)
        if isinstance(container, dict):  # New keys are taken to be a log.
            now = now[: len(entries)]
        return len(now) != len(entries) or any(map(operator.is_not, entries, now))

    def _find(self, value: Any, depth: int) -> bool:
        """Looks through `value`, and says whether it may need a copy."""
        if id(value) not in self._seen and depth < _MOST_DEPTH:
            self._seen[id(value)] = value, None  # This ends a circle of references.
            self._seen[id(value)] = value, self._new_recipe(value, depth + 1)
        return self._seen.get(id(value), (value, None))[1] is not None

    def _recipe(self, value: Any, depth: int) -> _Recipe:
        make = self._seen[id(value)][1] if self._find(value, depth) else None

        def once(given: _Given) -> Any:
            if make is not None and id(value) not in given.made:
                given.made[id(value)] = make(given)
            return value if make is None else given.made[id(value)]

        return once

    def _new_recipe(self, value: Any, depth: int) -> _Recipe | None:
        def of(*parts: Any, make: Callable[..., Any]) -> _Recipe:
            recipes = {
                n: self._recipe(x, depth) for n, x in enumerate(parts) if self._find(x, depth)
            }

            def recipe(given: _Given) -> Any:
                new = {n: each(given) for n, each in recipes.items()}
                if all(x is parts[n] for n, x in new.items()) and not self._is_edited(id(value)):
                    return value
                return make(*(new.get(n, x) for n, x in enumerate(parts)))

            return recipe

        if _is_captured(value):
            position = len(self.captured)
            self.captured.append(value)
            return lambda given: given.values[position]
        if isinstance(value, dict | list):
            self._containers[id(value)] = value, _entries(value)
        if isinstance(value, types.FunctionType):
            return self._function(value, depth)
        if isinstance(value, functools.partial):
            parts = value.func, value.args, value.keywords
            return of(*parts, make=lambda f, args, named: functools.partial(f, *args, **named))
        if isinstance(value, types.MethodType):
            return of(value.__func__, value.__self__, make=types.MethodType)
        if isinstance(value, _JITTED):
            return of(getattr(value, "__wrapped__", None), make=lambda function: function)
        if isinstance(value, dict):
            keys = list(value)
            return of(*value.values(), make=lambda *items: dict(zip(keys, items)))
        if type(value) is list:
            return of(*value, make=functools.partial(self._list_like, value))
        if isinstance(value, tuple | list):
            kind: Any = getattr(type(value), "_make", type(value))
            return of(*value, make=lambda *items: kind(items))
        if isinstance(value, compat.TransformedRef):
            return of(value.ref, value.transforms, make=type(value))
        if isinstance(value, compat.NDIndexer | compat.Slice):
            leaves, tree = jax.tree.flatten(value)
            return of(leaves, make=tree.unflatten)
        if _has_attributes_to_search(value):
            return of(vars(value), make=functools.partial(_with_attributes, value))
        return None

    def _list_like(self, original: list[Any], *items: Any) -> list[Any]:
        return _ListCopy(items, original) if self._is_edited(id(original)) else list(items)

    def _function(self, function: types.FunctionType, depth: int) -> _Recipe | None:
        code, cells = function.__code__, function.__closure__ or ()
        names = {name for each in _codes(code) for name in each.co_names}
        scope = function.__globals__
        globals_ = {
            x: self._recipe(scope[x], depth) for x in sorted(names) if _is_captured(scope.get(x))
        }
        own_defaults = function.__defaults__, function.__kwdefaults__
        defaults = self._recipe(own_defaults, depth)
        if not (cells or globals_ or function.__defaults__ or function.__kwdefaults__):
            return None
        steps = (step for each in _codes(code) for step in dis.get_instructions(each))
        assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
        self._assigned_cells |= {
            id(x) for name, x in zip(code.co_freevars, cells) if name in assigned
        }
        found = list(map(_held_by, cells))
        contents = [None if x is _UNBOUND else self._recipe(x, depth) for x in found]
        shared = self._assigned_cells  # It is complete by the time that the recipe is used.

        # JAX never rebinds its variables, though an eager step does that to its loops.
        is_jaxs = scope.get("__name__", "").startswith("jax.")

        def make(given: _Given) -> Any:
            kept = {n: x(given) for n, x in enumerate(contents) if x and id(cells[n]) not in shared}
            now = found if is_jaxs else list(map(_held_by, cells))
            is_current = all(x is now[n] for n, x in kept.items())
            if is_current and not globals_ and defaults(given) is own_defaults:
                return function
            closure = tuple(
                types.CellType(kept[n]) if n in kept else x for n, x in enumerate(cells)
            )
            replaced = {name: recipe(given) for name, recipe in globals_.items()}
            new = types.FunctionType(code, scope | replaced if replaced else scope, closure=closure)
            new.__defaults__, new.__kwdefaults__ = defaults(given)
            new.__dict__ = function.__dict__
            return new

        return make


def _held_by(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return _UNBOUND


def _with_attributes(original: Any, attributes: dict[str, Any]) -> Any:
    new = copy.copy(original)
    vars(new).update(attributes)
    return new
