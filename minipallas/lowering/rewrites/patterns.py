"""Finds where a kernel computes a JAX function, whatever it broadcasts on the way.

The pattern is first traced for example types, and laid on the kernel by the names of its ops. That
suggests its arguments. It is then traced for just those, and has to be the very same expression.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...core.errors import MinipallasError
from ..importer import Importer, trace
from ..ir import ArrayType, BroadcastOp, ConstantOp, Op, ReshapeOp, Trait, Value
from ..table import Rewrite

_EXAMPLE_SHAPE = (8, 8)
# At most this many ways to lay a pattern on one op are tried.
_MOST_TRIES = 4096


class Spread(NamedTuple):
    """A value as it is broadcast: its axes of other sizes than 1 lie along `axes` of `rank`."""

    value: Value
    axes: tuple[int, ...]
    rank: int

    @classmethod
    def of(cls, value: Value) -> Spread:
        return cls(value, _long_axes(value), value.ndim).source()

    def source(self) -> Spread:
        """The same, of the value before any broadcasts, and reshapes that only add or drop 1s."""
        value, axes = self.value, self.axes
        while (op := value.producer) is not None:
            if isinstance(op, BroadcastOp):
                places = dict(zip(_long_axes(value), axes))
                dims = op.params["broadcast_dimensions"]
                axes = tuple(places[dims[axis]] for axis in _long_axes(op.operands[0]))
            elif not isinstance(op, ReshapeOp) or _long_sizes(op.operands[0]) != _long_sizes(value):
                break
            value = op.operands[0]
        return Spread(value, axes, self.rank)

    @property
    def shape(self) -> tuple[int, ...]:
        """The least that broadcasts as it does."""
        sizes = dict(zip(self.axes, _long_sizes(self.value)))
        return tuple(sizes.get(axis, 1) for axis in range(self.rank if self.value.ndim else 0))


def _long_axes(value: Value) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(value.shape) if size != 1)


def _long_sizes(value: Value) -> list[int]:
    return [size for size in value.shape if size != 1]


@dataclasses.dataclass(frozen=True)
class _Expression:
    args: Sequence[Value]
    result: Value

    def inner_broadcasts(self) -> set[tuple[int, tuple[int, ...]]]:
        """Each argument that is broadcast on its way into a sum, a dot or the like, and its axes.

        What holds for arrays of one shape need not hold for those: a column has another sum.
        """
        found, seen = set(), set()
        start = Spread.of(self.result)
        pending: list[tuple[Spread, tuple[int, ...] | None]] = [(start, None)]
        while pending:
            if (top := pending.pop()) in seen:
                continue
            seen.add(top)
            place, whole = top
            if (op := place.value.producer) is None:
                if whole not in (None, place.axes):
                    axes = tuple(axis - place.rank for axis in place.axes)
                    found.add((self.args.index(place.value), axes))
            elif op.has(Trait.ELEMENTWISE):
                pending += [(operand, whole) for operand in _operands(place)]
            else:
                pending += zip(_operands(place), map(_long_axes, op.operands))
        return found


Bindings = dict[Value, Spread]


class Pattern:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._traced: dict[tuple[ArrayType, ...], _Expression | Exception] = {}
        self._tries = 0

    def problem(self) -> Exception | None:
        """Why it is no pattern for any of the usual dtypes, if it is none."""
        sketches = [self._expression(types) for types in self._examples(np.dtype(np.float32))]
        return None if any(isinstance(x, _Expression) for x in sketches) else sketches[0]  # type: ignore[return-value]

    def arguments(self, op: Op) -> list[Spread] | None:
        """Those for which the pattern gives the result of `op`, if there are any."""
        self._tries, place = 0, Spread.of(op.result)
        sketches = map(self._expression, self._examples(op.result.dtype))
        for sketch in (x for x in sketches if isinstance(x, _Expression)):
            own = Spread.of(sketch.result)
            if isinstance(op, BroadcastOp) and own.value is sketch.result:
                continue  # Only a pattern that ends in a broadcast, as with keepdims, ends here.
            for found in self._match(own, place, {}, exact=False):
                args = [found[arg] for arg in sketch.args]
                if self._is_exactly(sketch, args, place):
                    return args
        return None

    def _examples(self, dtype: np.dtype) -> list[tuple[ArrayType, ...]]:
        like, count = self._rewrite.like, self._rewrite.arity
        if like is not None:
            return [tuple(ArrayType(x.shape, np.dtype(x.dtype)) for x in like)]
        dtypes = dict.fromkeys([dtype, np.dtype(np.float32), np.dtype(np.int32)])
        alike = [(ArrayType(_EXAMPLE_SHAPE, each),) * count for each in dtypes]
        mask = ArrayType(_EXAMPLE_SHAPE, np.dtype(np.bool_))
        return [*alike, *((*alike[0][:n], mask, *alike[0][n + 1 :]) for n in range(count))]

    def _is_exactly(self, sketch: _Expression, args: Sequence[Spread], place: Spread) -> bool:
        exact = self._expression(tuple(ArrayType(x.shape, x.value.dtype) for x in args))
        if not isinstance(exact, _Expression) or exact.result.ndim not in (0, place.rank):
            return False
        return exact.inner_broadcasts() == sketch.inner_broadcasts() and any(
            all(found[own].value is given.value for own, given in zip(exact.args, args))
            for found in self._match(Spread.of(exact.result), place, {}, exact=True)
        )

    def _expression(self, types: tuple[ArrayType, ...]) -> _Expression | Exception:
        if types not in self._traced:
            try:
                self._traced[types] = self._trace(types)
            except MinipallasError:
                raise
            except Exception as failure:  # It does not take such arrays.
                self._traced[types] = failure
        return self._traced[types]

    def _trace(self, types: tuple[ArrayType, ...]) -> _Expression:
        importer, args = Importer(), list(map(Value, types))
        results = importer.splice(trace(self._rewrite.pattern, types), args)
        needed = set(results)
        for op in reversed(importer.ops):
            if not needed.isdisjoint(op.results):
                if op.regions:
                    raise ValueError("a pattern cannot have a loop or a branch")
                needed.update(op.operands)
        if len(results) != 1 or Spread.of(results[0]).value in args or not needed.issuperset(args):
            raise ValueError("a pattern has to compute one array, from all of its arguments")
        return _Expression(args, results[0])

    def _match(self, own: Spread, its: Spread, found: Bindings, exact: bool) -> Iterator[Bindings]:
        """Each way to extend `found` so that the pattern's `own` is the kernel's `its`.

        For a sketch only the ops' names count. If `exact`, so do types, layouts and parameters.
        """
        self._tries += 1
        mine, theirs = own.value.producer, its.value.producer
        is_alike = (own.axes, own.value.dtype) == (its.axes, its.value.dtype)
        if self._tries > _MOST_TRIES or (exact and not is_alike):
            return
        if exact and _long_sizes(own.value) != _long_sizes(its.value):
            return
        if mine is None:
            if found.get(own.value, its).value is its.value:
                yield {own.value: its, **found}
        elif (
            theirs is None
            or mine.name != theirs.name
            or theirs.regions
            or theirs.effectful
            or mine.results.index(own.value) != theirs.results.index(its.value)
        ):
            return
        elif len(mine.operands) == len(theirs.operands) and (not exact or _agree(mine, theirs)):
            for order in (1, -1) if mine.has(Trait.COMMUTATIVE) else (1,):
                pairs = list(zip(_operands(own), _operands(its)[::order]))
                yield from self._match_all(pairs, found, exact)

    def _match_all(
        self, pairs: Sequence[tuple[Spread, Spread]], found: Bindings, exact: bool
    ) -> Iterator[Bindings]:
        if not pairs:
            yield found
            return
        for more in self._match(*pairs[0], found, exact):
            yield from self._match_all(pairs[1:], more, exact)


def _operands(result: Spread) -> list[Spread]:
    """Those of an elementwise op lie where its result does. Any other's stand by themselves."""
    op = result.value.producer
    assert op is not None
    if op.has(Trait.ELEMENTWISE):
        return [result._replace(value=operand).source() for operand in op.operands]
    return list(map(Spread.of, op.operands))


def _agree(mine: Op, theirs: Op) -> bool:
    """Whether two ops of one name compute the same function."""
    if isinstance(mine, ConstantOp):
        a, b = mine.params["value"], theirs.params["value"]
        return a.tobytes() == b.tobytes()
    shapes = [[x.shape for x in op.operands] for op in (mine, theirs)]
    if not mine.has(Trait.ELEMENTWISE) and shapes[0] != shapes[1]:
        return False
    names = {*mine.params, *theirs.params} - mine.definition.notes
    return all(mine.params.get(name) == theirs.params.get(name) for name in names)
