"""The part of the IR that a user's pass sees."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from ..ir import Kernel, Op, Value


class Graph:
    """A kernel's ops, as a pass reads them. It changes them only by `replace`.

    An op has `name`, `params`, `operands`, `results` and `location`. A value has `shape`, `dtype`,
    the op that is its `producer` if one is, and the number that is its `constant` if it is one.

    Attributes:
        ops: all of them in order, also those in loops and branches.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.ops = tuple(kernel.body.walk())
        self._replacements: dict[Op, tuple[Callable[..., Any], tuple[Value, ...]]] = {}
        self._users: dict[Value, list[Op]] = collections.defaultdict(list)
        for op in self.ops:
            given = (x for region in op.regions for x in region.results)
            for value in dict.fromkeys((*op.operands, *given)):
                self._users[value].append(op)

    def users(self, value: Value) -> list[Op]:
        """The ops that take a value, and the loops and branches whose body returns it.

        Args:
            value: an op's result or operand.
        """
        return list(self._users.get(value, ()))

    def replace(self, op: Op, fn: Callable[..., Any], *values: Value) -> None:
        """Has `fn(*values)` computed in place of an op, once the pass has returned.

        Args:
            op: one that computes arrays, and has no effect and no body.
            fn: a JAX function that returns what the op does.
            values: arrays that exist when the op runs.
        """
        if (
            not isinstance(op, Op)
            or op.effectful
            or op.regions
            or any(x.is_ref for x in op.results)
        ):
            raise ValueError(f"replace cannot take the place of {getattr(op, 'name', op)!r}")
        if not callable(fn) or not all(isinstance(x, Value) and not x.is_ref for x in values):
            raise ValueError("replace takes an op, a function, and arrays of the graph")
        self._replacements[op] = fn, values
