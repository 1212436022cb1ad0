"""Copies a function into a file of JAX, with the helpers, constants and imports that it needs."""

from __future__ import annotations

import ast
import builtins
import enum
import functools
import importlib
import inspect
import math
import sys
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ...core import compat
from .files import SourceFile, is_standard
from .layout import lay_out, verbatim
from .sources import Definition, definition_of

_PACKAGE = __name__.removesuffix(".tools.staging.porting")
# Where to look for the public name of something that was imported on its own.
_PUBLIC_MODULES = ("jax.lax", "jax.numpy", "numpy", "jax", "jax.nn", "jax.scipy.special")
_SCOPES = (ast.FunctionDef, ast.ClassDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class NotPortable(Exception):
    """A rule cannot be ported. The message completes "the rule cannot be ported: ..."."""


def port(fn: Any, name: str, file: SourceFile) -> str:
    """Appends `fn` to `file` under a name like `name`, and returns that name."""
    porter = _Porter(file)
    name = file.claim(name)
    if _is_ours(fn):
        porter.define(fn, name)
    else:
        porter.assign(name, fn)
    file.append(lay_out(ast.Module(porter.statements, [])))
    return name


def _is_available(module: str) -> bool:
    """Whether JAX's source may import `module`."""
    return is_standard(module) or module.partition(".")[0] in ("jax", "jaxlib", "numpy")


def _is_ours(value: Any) -> bool:
    """Whether `value` is a function or class whose source has to go into the patch."""
    inner = inspect.unwrap(value) if callable(value) else value
    is_definition = inspect.isfunction(inner) or inspect.isclass(inner)
    return is_definition and not _is_available(inner.__module__ or "")


class _Porter:
    def __init__(self, file: SourceFile) -> None:
        self.file = file
        self.statements: list[ast.stmt] = []
        self._names: dict[Any, str] = {}

    def reference(self, value: Any, name: str) -> str:
        """What to write in place of the variable `name`, which holds `value`."""
        is_data = isinstance(
            value, int | float | str | tuple | list | dict | np.ndarray | jax.Array
        )
        if not is_data and not isinstance(value, functools.partial | np.generic):
            return self.spell(value, name)
        key = name, id(value)
        if key not in self._names:
            self._names[key] = self.file.claim(f"_{name.lstrip('_')}")
            self.assign(self._names[key], value)
        return self._names[key]

    def assign(self, name: str, value: Any) -> None:
        self.statements += ast.parse(f"{name} = {self.spell(value, name)}").body

    def spell(self, value: Any, name: str) -> str:
        """An expression for `value`, which the user knows as `name`."""
        if _is_ours(value):
            if id(value) not in self._names:
                own = value.__name__ if value.__name__.isidentifier() else name
                self.define(value, self.file.claim(f"_{own.lstrip('_')}"))
            return self._names[id(value)]
        if inspect.ismodule(value):
            if not _is_available(value.__name__):
                raise NotPortable(f"it uses {value.__name__}, on which JAX does not depend")
            return self.file.module(value.__name__)
        if spelling := self._spell_data(value, name) or self._public_name(value):
            return spelling
        if isinstance(value, compat.Primitive):
            raise NotPortable(f"it needs the primitive {value.name}, which jax.lax does not have")
        raise NotPortable(f"it uses {name}, a {type(value).__name__} that has no source to copy")

    def _spell_data(self, value: Any, name: str) -> str | None:
        spell = functools.partial(self.spell, name=name)
        if isinstance(value, enum.Enum):
            return f"{spell(type(value))}.{value.name}"
        if isinstance(value, np.dtype):
            return f"{self.file.module('jax.numpy')}.dtype({value.name!r})"
        if isinstance(value, np.ndarray | np.generic | jax.Array):
            array = f"array({spell(value.tolist())}, {value.dtype.name!r})"
            return f"{self.file.module('numpy')}.{array}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, str):
            return repr(value)
        if type(value) in (tuple, list):
            items = "".join(f"{spell(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        if type(value) is dict:
            return "{" + "".join(f"{spell(k)}: {spell(x)}, " for k, x in value.items()) + "}"
        if isinstance(value, functools.partial):
            arguments = [*map(spell, (value.func, *value.args))]
            arguments += [f"{key}={spell(x)}" for key, x in value.keywords.items()]
            return f"{self.file.module('functools')}.partial({', '.join(arguments)})"
        return None

    def _public_name(self, value: Any) -> str | None:
        own = str(getattr(value, "__module__", "")).lstrip("_")
        for module in (*_PUBLIC_MODULES, own) if is_standard(own) else _PUBLIC_MODULES:
            members = vars(importlib.import_module(module))
            for name in (getattr(value, "__name__", ""), *members):
                if members.get(name) is value and not name.startswith("_"):
                    is_builtin = module == "builtins" and name not in self.file.names
                    return name if is_builtin else f"{self.file.module(module)}.{name}"
        return None

    def define(self, value: Any, name: str) -> None:
        self._names[id(value)] = name
        inner = inspect.unwrap(value)
        node = definition_of(inner)
        if node is None:
            raise NotPortable(f"the source of {inner.__name__} cannot be found")
        variables = _variables(inner)
        # A decorator that returned the function itself has only registered it somewhere.
        node.decorator_list = [
            decorator
            for decorator in node.decorator_list
            if (inner is not value or inspect.isclass(inner))
            and not _is_from_minipallas(decorator, variables)
        ]
        node.name = name
        renamed = _Renamer(self, variables).visit(_without_defaults(node))
        if isinstance(node, ast.FunctionDef):
            self._restore_defaults(node.args, inner)
        self.statements.append(renamed)

    def _restore_defaults(self, arguments: ast.arguments, fn: Any) -> None:
        """Defaults come from the live function, as their variables may have changed since."""

        def expression(value: Any) -> ast.expr:
            return ast.parse(self.spell(value, "default"), mode="eval").body

        given = fn.__kwdefaults__ or {}
        arguments.defaults = list(map(expression, fn.__defaults__ or ()))
        arguments.kw_defaults = [
            expression(given[x.arg]) if x.arg in given else None for x in arguments.kwonlyargs
        ]


def _without_defaults(node: Definition) -> Definition:
    if isinstance(node, ast.FunctionDef):
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
    return node


def _variables(definition: Any) -> Mapping[str, Any]:
    """All that a function or class can see from outside itself."""
    if inspect.isclass(definition):
        return ChainMap(vars(sys.modules[definition.__module__]), vars(builtins))
    cells = zip(definition.__code__.co_freevars, definition.__closure__ or ())
    closure = {name: cell.cell_contents for name, cell in cells}
    return ChainMap(closure, definition.__globals__, vars(builtins))


def _is_from_minipallas(decorator: ast.expr, variables: Mapping[str, Any]) -> bool:
    name = next(x.id for x in ast.walk(decorator) if isinstance(x, ast.Name))
    value = getattr(variables.get(name), "func", variables.get(name))
    return str(getattr(value, "__module__", getattr(value, "__name__", ""))).startswith(_PACKAGE)


def _local_names(scope: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.arg):
            yield child.arg
        elif isinstance(child, ast.Name) and isinstance(getattr(child, "ctx", None), ast.Store):
            yield child.id
        elif isinstance(child, ast.alias):
            yield child.asname or child.name.partition(".")[0]
        elif isinstance(name := getattr(child, "name", None), str):
            yield name
        if not isinstance(child, (*_SCOPES, *_COMPREHENSIONS)):
            yield from _local_names(child)


class _Renamer(ast.NodeTransformer):
    """Replaces each variable from outside a definition by its spelling in the patched file."""

    def __init__(self, porter: _Porter, variables: Mapping[str, Any]) -> None:
        self._porter, self._variables = porter, variables
        self._locals: frozenset[str] = frozenset()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global):
            raise NotPortable(f"it assigns the global variable {node.names[0]}")
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
            if getattr(node, "level", 0) or not _is_available(module or ""):
                raise NotPortable(f"one of its functions imports {module} when it is called")
        # Annotations would bring imports and aliases that compute nothing.
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        outer = self._locals
        if isinstance(node, (*_SCOPES, *_COMPREHENSIONS)):
            self._locals = outer.union(_local_names(node))
        result = super().visit(node)
        self._locals = outer
        return result

    def _is_outer(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return self._is_outer(node.value) and self._is_own_module(self._value(node.value))
        return isinstance(node, ast.Name) and node.id in self._variables.keys() - self._locals

    @staticmethod
    def _is_own_module(value: Any) -> bool:
        """Whether `value` is a module of the user's or ours, whose members in use are copied."""
        if not inspect.ismodule(value) or _is_available(value.__name__):
            return False
        file = getattr(value, "__file__", None) or ""
        return value.__name__.startswith(_PACKAGE) or "-packages" not in file

    def _value(self, node: Any) -> Any:
        if isinstance(node, ast.Name):
            return self._variables[node.id]
        return getattr(self._value(node.value), node.attr)

    def _replace(self, node: Any, name: str) -> ast.AST:
        if not self._is_outer(node):
            return self.generic_visit(node)
        return verbatim(self._porter.reference(self._value(node), name))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._replace(node, node.id)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._replace(node, node.attr)
