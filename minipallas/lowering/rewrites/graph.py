"""The part of the IR that a user's pass sees, which it can read but not change."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..ir import Kernel, Op, Region, Value

# What a pass may read of each kind of node.
_ATTRIBUTES = {
    Op: "name params operands results result dtype location primitive effectful regions".split(),
    Value: "shape dtype ndim size type is_ref name producer constant".split(),
    Region: "args ops results".split(),
}


class Graph:
    """A kernel's ops, as a pass reads them. They are read-only: it changes them only by `replace`.

    An op has `name`, `params`, `operands`, `results` and `location`. A value has `shape`, `dtype`,
    the op that is its `producer` if one is, and the number that is its `constant` if it is one.

    Attributes:
        ops: all of them in order, also those in loops and branches.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._proxies: dict[Op | Value | Region, _Proxy] = {}
        self._nodes: dict[_Proxy, Any] = {}
        self._replacements: dict[Op, tuple[Callable[..., Any], tuple[Value, ...]]] = {}
        self._users: dict[Value, list[Op]] = collections.defaultdict(list)
        ops = tuple(kernel.body.walk())
        for op in ops:
            given = (x for region in op.regions for x in region.results)
            for value in dict.fromkeys((*op.operands, *given)):
                self._users[value].append(op)
        self.ops = self._read_only(ops)

    def users(self, value: Any) -> list[Any]:
        """The ops that take a value, and the loops and branches whose body returns it.

        Args:
            value: an op's result or operand.
        """
        return [self._read_only(op) for op in self._users.get(self._node(value), ())]

    def replace(self, op: Any, fn: Callable[..., Any], *values: Any) -> None:
        """Has `fn(*values)` computed in place of an op, once the pass has returned.

        Args:
            op: one that computes arrays, and has no effect and no body.
            fn: a JAX function that returns what the op does.
            values: arrays that exist when the op runs.
        """
        old, arrays = self._node(op), tuple(map(self._node, values))
        if (
            not isinstance(old, Op)
            or old.effectful
            or old.regions
            or any(x.is_ref for x in old.results)
        ):
            raise ValueError(f"replace cannot take the place of {getattr(op, 'name', op)!r}")
        if not callable(fn) or not all(isinstance(x, Value) and not x.is_ref for x in arrays):
            raise ValueError("replace takes an op, a function, and arrays of the graph")
        self._replacements[old] = fn, arrays

    def _node(self, proxy: Any) -> Any:
        """The op or value behind a proxy of this graph, or None for anything else."""
        return self._nodes.get(proxy) if isinstance(proxy, _Proxy) else None

    def _read_only(self, part: Any) -> Any:
        """A stand-in for a part of the IR, through which nothing can be changed at any depth."""
        if isinstance(part, Op | Value | Region):
            if part not in self._proxies:
                self._proxies[part] = _Proxy(self)
                self._nodes[self._proxies[part]] = part
            return self._proxies[part]
        if isinstance(part, Mapping):
            return types.MappingProxyType({key: self._read_only(x) for key, x in part.items()})
        if isinstance(part, tuple | list):
            return getattr(part, "_make", tuple)(map(self._read_only, part))
        if isinstance(part, np.ndarray):
            part = part.copy()  # The owner of an array can make it writeable again.
            part.flags.writeable = False
        return part


class _Proxy:
    """Stands for an op, a value or a region. Each has one proxy, so `is` compares them."""

    __slots__ = ("_graph",)
    _graph: Graph

    def __init__(self, graph: Graph) -> None:
        object.__setattr__(self, "_graph", graph)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        node = self._graph._node(self)
        kind = next(kind for kind in _ATTRIBUTES if isinstance(node, kind))
        if name not in _ATTRIBUTES[kind]:
            known = ", ".join(_ATTRIBUTES[kind])
            raise AttributeError(f"{kind.__name__} has no attribute {name!r}, only {known}")
        return self._graph._read_only(getattr(node, name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"the attribute {name!r} is read-only")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"the attribute {name!r} is read-only")

    def __repr__(self) -> str:
        node = self._graph._node(self)
        return f"<{node.describe() if isinstance(node, Op) else getattr(node, 'type', 'region')}>"
