"""Keeps what a function closes over, so that it can be called after the trace around it has ended.

Tracing a kernel would find its traced arrays and refs, and fix the values of its other variables.
An eager kernel is not traced, so this file looks for them in the function itself.
"""

from __future__ import annotations

import copy
import dataclasses
import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from .. import compat
from ..location import is_user_file

# Makes an object anew, given what stands for each of the captured values.
_Recipe = Callable[[Sequence[Any]], Any]
_MOST_DEPTH = 24
_JITTED = type(jax.jit(abs))


def split_closure(function: Any) -> tuple[list[Any], _Recipe]:
    """The tracers and refs that `function` can reach, and a way to make it with others for them.

    In the new function, each variable of an enclosing function has the value that it has now,
    unless the function assigns to it with `nonlocal`.
    """
    walk = _Walk()
    recipe = walk.recipe(function, 0)
    return walk.captured, recipe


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


def _may_hold_variables(value: Any) -> bool:
    """Whether `value` is a function, or a container of functions, whose closure may yet change."""
    functions = types.FunctionType | functools.partial
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(isinstance(item, functions) for item in items)
    return type(value) is tuple or isinstance(value, functions)


def _has_attributes_to_search(value: Any) -> bool:
    if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, jax.custom_jvp | jax.custom_vjp):
        return True
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (file is not None and is_user_file(file))


class _Walk:
    def __init__(self) -> None:
        self.captured: list[Any] = []
        # By identity: each object, its recipe, and whether it holds a captured value.
        self._seen: dict[int, tuple[Any, _Recipe, bool]] = {}
        self._uses = 0
        self._assigned_cells: set[int] = set()

    def recipe(self, value: Any, depth: int) -> _Recipe:
        def unchanged(_: Sequence[Any]) -> Any:
            return value

        if id(value) not in self._seen and depth < _MOST_DEPTH:
            self._seen[id(value)] = value, unchanged, False  # This ends a circle of references.
            before = self._uses
            made = self._new_recipe(value, depth + 1)
            holds = self._uses > before
            # A list or an object keeps its identity if it can, so that the kernel can log to it.
            if made is not None and (holds or _may_hold_variables(value)):
                self._seen[id(value)] = value, made, holds
        _, recipe, holds = self._seen.get(id(value), (value, unchanged, False))
        self._uses += holds
        return recipe

    def _new_recipe(self, value: Any, depth: int) -> _Recipe | None:
        def of(*parts: Any, make: Callable[..., Any]) -> _Recipe:
            recipes = [self.recipe(part, depth) for part in parts]
            return lambda given: make(*(recipe(given) for recipe in recipes))

        if _is_captured(value):
            position = len(self.captured)
            self.captured.append(value)
            self._uses += 1
            return lambda given: given[position]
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

    def _function(self, function: types.FunctionType, depth: int) -> _Recipe | None:
        code, cells = function.__code__, function.__closure__ or ()
        names = {name for each in _codes(code) for name in each.co_names}
        scope = function.__globals__
        globals_ = {
            x: self.recipe(scope[x], depth) for x in sorted(names) if _is_captured(scope.get(x))
        }
        defaults = self.recipe((function.__defaults__, function.__kwdefaults__), depth)
        if not (cells or globals_ or function.__defaults__ or function.__kwdefaults__):
            return None
        steps = (step for each in _codes(code) for step in dis.get_instructions(each))
        assigned = {step.argval for step in steps if step.opname == "STORE_DEREF"}
        self._assigned_cells |= {
            id(x) for name, x in zip(code.co_freevars, cells) if name in assigned
        }
        contents = [self._contents(cell, depth) for cell in cells]
        shared = self._assigned_cells  # It is complete by the time that the recipe is used.

        def make(given: Sequence[Any]) -> Any:
            closure = tuple(
                cell if recipe is None or id(cell) in shared else types.CellType(recipe(given))
                for cell, recipe in zip(cells, contents)
            )
            replaced = {name: recipe(given) for name, recipe in globals_.items()}
            new = types.FunctionType(code, scope | replaced if replaced else scope, closure=closure)
            new.__defaults__, new.__kwdefaults__ = defaults(given)
            new.__dict__ = function.__dict__
            return new

        return make

    def _contents(self, cell: types.CellType, depth: int) -> _Recipe | None:
        try:
            value = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            return None
        return self.recipe(value, depth)


def _with_attributes(original: Any, attributes: dict[str, Any]) -> Any:
    new = copy.copy(original)
    vars(new).update(attributes)
    return new
