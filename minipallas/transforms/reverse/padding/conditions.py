"""Conditions on an array's elements that can be computed ahead of the ops that they concern.

One follows from positions, grid indices, loop counters and operands that never change. So it can be
laid over another array, and computed again wherever its counters and loads exist.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax import lax

from ....lowering.analysis.footprints import Footprints
from ....lowering.analysis.linear import Atom, Lane, Linear
from ....lowering.ir import (
    ArrayType,
    BroadcastOp,
    ForOp,
    IotaOp,
    LoadOp,
    Op,
    Region,
    ReshapeOp,
    Trait,
    TransposeOp,
    Value,
)
from ....lowering.rewriter import Rewriter

# No condition is computed again if that takes more ops than this. It also bounds the recursion.
_MOST_OPS = 64
# For each axis of one array, the axis of another that it becomes, or None.
Axes = Sequence[int | None]


@dataclasses.dataclass(frozen=True, eq=False)
class Test:
    """An array of bools, which changes only along `axes`.

    Attributes:
        wanted: the value that an element has where the test holds.
        regions: those in which it can be computed are inside all of these.
        number: puts tests in an order that is the same in every run.
    """

    value: Value
    axes: tuple[int, ...]
    wanted: bool
    regions: frozenset[Region]
    number: int


class Condition(NamedTuple):
    """A test that is laid over an array, so that its axes are these of the array's."""

    test: Test
    axes: tuple[int, ...]

    def moved(self, places: Axes) -> Condition | None:
        """The same condition on an array in which the axes are at `places`, if all of its are."""
        axes = tuple(place for axis in self.axes if (place := places[axis]) is not None)
        return Condition(self.test, axes) if len(axes) == len(self.axes) else None


class Conditions:
    """Finds the conditions in a kernel's masks. Tests that are proved equal are one object."""

    def __init__(self, footprints: Footprints) -> None:
        self._forms = footprints.forms
        written = footprints.written
        self._constant = {ref for ref, memory in footprints.memory.items() if memory not in written}
        self._tests: dict[Hashable, Test] = {}
        self._condition = functools.cache(self._find_condition)
        self._region_of: dict[Value, Region] = {}
        self._counters: set[Value] = set()
        body = footprints.kernel.body
        for region in (body, *(x for op in body.walk() for x in op.regions)):
            made = (result for op in region.ops for result in op.results)
            self._region_of.update(dict.fromkeys((*region.args, *made), region))
            self._counters.update(op.counter for op in region.ops if isinstance(op, ForOp))

    def of(self, mask: Value, wanted: bool = True) -> list[Condition | None]:
        """Conditions that all hold just where `mask` is as `wanted`. None stands for any other."""
        found: list[Condition | None] = []
        pending: list[tuple[Value, Axes, bool]] = [(mask, range(mask.ndim), wanted)]
        while pending and len(found) < _MOST_OPS:
            value, places, wanted = pending.pop()
            op = value.producer
            if op is not None and op.name in ("not", "and" if wanted else "or"):
                pending += ((x, places, wanted != (op.name == "not")) for x in op.operands)
            elif op is not None and _only_relabels(op):
                pending.append((op.operand, _operand_places(op, places), wanted))
            elif value.constant is None or bool(value.constant) != wanted:
                condition = self._condition(value, wanted)
                found.append(condition and condition.moved(places))
        return found + [None] * bool(pending)

    def _find_condition(self, value: Value, wanted: bool) -> Condition | None:
        if (regions := self._regions_needed(value)) is None:
            return None
        form = self._forms.of(value) if wanted else Linear(1) - self._forms.of(value)
        axes = tuple(sorted(_changing_axes(value)))
        leaves = [leaf for leaf in form.leaves() if leaf.per_element]
        lanes: dict[Atom, Linear] = {
            leaf: Linear.of(Lane(axes.index(leaf.number), leaf.bounds))
            for leaf in leaves
            if isinstance(leaf, Lane) and leaf.number in axes
        }
        key: Hashable = value, wanted
        if len(lanes) == len(leaves):
            key = self._forms.substituted(form, lanes), tuple(value.shape[axis] for axis in axes)
        test = Test(value, axes, wanted, regions, len(self._tests))
        return Condition(self._tests.setdefault(key, test), axes)

    def _regions_needed(self, value: Value) -> frozenset[Region] | None:
        """Those of the counters and loads behind a value. None if it cannot be computed again."""
        ops = list(_ops_behind(value))
        is_repeatable = len(ops) <= _MOST_OPS and all(map(self._is_repeatable, ops))
        args = [x for x in (value, *(x for op in ops for x in op.operands)) if x.producer is None]
        if not is_repeatable or not all(x in self._counters or x.is_ref for x in args):
            return None
        loaded = [op.result for op in ops if isinstance(op, LoadOp)]
        return frozenset(self._region_of[x] for x in (*args, *loaded) if not x.is_ref)

    def _is_repeatable(self, op: Op) -> bool:
        if op.effectful or op.regions:
            return False
        return all(ref.root in self._constant for ref in op.reads)


def _ops_behind(value: Value) -> Iterator[Op]:
    """The ops that a value comes from, each after those that it needs. It stops at too many."""
    done: set[Op] = set()
    pending = [value.producer] if value.producer else []
    while pending and len(done) <= _MOST_OPS:
        op = pending[-1]
        if missing := [x.producer for x in op.operands if x.producer and x.producer not in done]:
            pending += missing
        elif pending.pop() not in done:
            done.add(op)
            yield op


def _only_relabels(op: Op) -> bool:
    """Whether `op` just adds, drops or reorders axes along which its operand does not change."""
    if not isinstance(op, BroadcastOp | ReshapeOp | TransposeOp):
        return False
    sizes = zip(op.operand.shape, op.dimensions.follows[0])
    return all(size == 1 or place is not None for size, place in sizes)


def _operand_places(op: Op, places: Axes) -> Axes:
    return [None if axis is None else places[axis] for axis in op.dimensions.follows[0]]


def _changing_axes(value: Value) -> set[int]:
    found: dict[Value, set[int]] = {}

    def of(x: Value) -> set[int]:
        return {axis for axis in found.get(x, range(x.ndim)) if x.shape[axis] > 1}

    for op in _ops_behind(value):
        if isinstance(op, IotaOp):
            found[op.result] = {op.axis}
        elif op.has(Trait.ELEMENTWISE):
            found.update(dict.fromkeys(op.results, set().union(*map(of, op.operands))))
        elif _only_relabels(op):
            places = (op.dimensions.follows[0][axis] for axis in of(op.operand))
            found[op.result] = {place for place in places if place is not None}
    return of(value)


def compute(builder: Rewriter, condition: Condition, shape: tuple[int, ...]) -> Value:
    """Appends the ops of a condition. They work in `shape` from the start, which suits a chip."""
    test, outer = condition.test, builder.mapping
    builder.mapping = collections.ChainMap({}, outer)  # type: ignore[assignment]
    for op in _ops_behind(test.value):
        builder.mapping.update(zip(op.results, builder.copy(op, builder.lookup(op.operands))))
    done: dict[Hashable, Value] = {}

    def spread(value: Value, places: Axes) -> Value:
        if (key := (value, tuple(places))) not in done:
            done[key] = spread_anew(value, places)
        return done[key]

    def spread_anew(value: Value, places: Axes) -> Value:
        op = value.producer
        if isinstance(op, IotaOp) and (axis := places[op.axis]) is not None:
            return builder.apply(_iota, dtype=value.dtype, shape=shape, axis=axis)
        if op is not None and _only_relabels(op):
            return spread(op.operand, _operand_places(op, places))
        if op is not None and value.ndim and op.has(Trait.ELEMENTWISE) and len(op.results) == 1:
            operands = [spread(operand, places) for operand in op.operands]
            type_ = ArrayType(shape, value.dtype)
            return builder.fold(op.name, operands, type_, op.params, op.primitive)
        return builder.apply(laid_over, *builder.lookup([value]), places=tuple(places), shape=shape)

    own = dict(zip(test.axes, condition.axes))
    mask = spread(test.value, [own.get(axis) for axis in range(test.value.ndim)])
    builder.mapping = outer
    return mask if test.wanted else builder.apply(lax.bitwise_not, mask)


def _iota(*, dtype: Any, shape: tuple[int, ...], axis: int) -> Any:
    return lax.broadcasted_iota(dtype, shape, axis)


def laid_over(x: Any, *, places: Axes, shape: tuple[int, ...]) -> Any:
    """Broadcasts `x` with its axes at `places`. An axis that has no place must have the size 1."""
    moves = sorted((place, axis) for axis, place in enumerate(places) if place is not None)
    kept = [axis for _, axis in moves]
    x = lax.reshape(x, [x.shape[axis] for axis in sorted(kept)])
    x = lax.transpose(x, [sorted(kept).index(axis) for axis in kept])
    return lax.broadcast_in_dim(x, shape, [place for place, _ in moves])
