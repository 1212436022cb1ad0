"""Finds where a kernel computes a JAX function, whatever it broadcasts on the way.

The pattern is first traced for example types, and laid on the kernel by the names of its ops. That
suggests its arguments. It is then traced for just those, and has to be the very same expression.
Neither it nor the replacement may broadcast into a sum in a way that it does not for the examples.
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
                axes = tuple(places[dims[axis]] for axis in _long_axes(op.operand))
            elif not isinstance(op, ReshapeOp) or _long_sizes(op.operand) != _long_sizes(value):
                break
            value = op.operand
        return Spread(value, axes, self.rank)

    @property
    def type(self) -> ArrayType:
        return ArrayType(self.shape, self.value.dtype)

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

    def broadcasts_like(self, example: _Expression | Exception) -> bool:
        """Whether its inner broadcasts are those of the same function for the example's types.

        What holds for arrays of one shape need not hold for others: a column has another sum.
        """
        arguments, ops = self.inner_broadcasts()
        if isinstance(example, Exception):
            return not arguments
        expected_arguments, expected_ops = example.inner_broadcasts()
        return arguments == expected_arguments and ops <= expected_ops

    def inner_broadcasts(self) -> tuple[set[tuple[int, tuple[int, ...]]], set[str]]:
        """Finds what is broadcast on its way into a sum, a dot or the like.

        Returns the position and axes of each such argument, and the names of the ops that compute
        the other such values.
        """
        arguments, ops, seen = set(), set(), set()
        start = Spread.of(self.result)
        # Each value comes with the axes of the operand that it goes into, if that is of such an op.
        pending: list[tuple[Spread, tuple[int, ...] | None]] = [(start, None)]
        while pending:
            if (top := pending.pop()) in seen:
                continue
            seen.add(top)
            place, whole = top
            is_broadcast = whole not in (None, place.axes)
            if (op := place.value.producer) is None:
                if is_broadcast and place.value in self.args:
                    axes = tuple(axis - place.rank for axis in place.axes)
                    arguments.add((self.args.index(place.value), axes))
            elif op.has(Trait.ELEMENTWISE):
                pending += [(operand, whole) for operand in _operands(place)]
            elif whole is not None or not _is_elementwise_inside(op):
                if is_broadcast and op.operands:
                    ops.add(op.name)
                inputs = [*op.operands, *(x for region in op.regions for x in region.results)]
                pending += [(Spread.of(x), _long_axes(x)) for x in inputs]
            else:
                pending += [(Spread.of(x), None) for x in op.operands]
        return arguments, ops


def _is_elementwise_inside(op: Op) -> bool:
    """Whether `op` is a loop or a branch that computes each position alone."""
    inner = (x for region in op.regions for x in region.walk())
    return bool(op.regions) and all(
        x.has(Trait.ELEMENTWISE) or x.regions or isinstance(x, BroadcastOp | ConstantOp)
        for x in inner
    )


Bindings = dict[Value, Spread]


class Pattern:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._traced: dict[tuple[bool, tuple[ArrayType, ...]], _Expression | Exception] = {}
        self._tries = 0

    def problem(self) -> Exception | None:
        """Why it is no pattern for any of the usual dtypes, if it is none."""
        sketches = [self._expression(types) for types in self._examples(np.dtype(np.float32))]
        return None if any(isinstance(x, _Expression) for x in sketches) else sketches[0]  # type: ignore[return-value]

    def arguments(self, op: Op) -> list[Spread] | None:
        """The arguments for which the pattern gives the result of `op`, if there are any."""
        self._tries, place = 0, Spread.of(op.result)
        sketches = map(self._expression, self._examples(op.result.dtype))
        for sketch in (x for x in sketches if isinstance(x, _Expression)):
            own = Spread.of(sketch.result)
            if isinstance(op, BroadcastOp) and own.value is sketch.result:
                continue  # Only a pattern that ends in a broadcast, as with keepdims, ends here.
            for found in self._match(own, place, {}, exact=False):
                args = [found[arg] for arg in sketch.args]
                if self._is_exactly(sketch, args, place) and self._can_replace(sketch, args):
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
        exact = self._expression(tuple(x.type for x in args))
        if not isinstance(exact, _Expression) or exact.result.ndim not in (0, place.rank):
            return False
        return exact.broadcasts_like(sketch) and any(
            all(found[own].value is given.value for own, given in zip(exact.args, args))
            for found in self._match(Spread.of(exact.result), place, {}, exact=True)
        )

    def _can_replace(self, sketch: _Expression, args: Sequence[Spread]) -> bool:
        """Whether the replacement broadcasts these arguments as it does those of the sketch."""
        exact = self._expression(tuple(x.type for x in args), is_replacement=True)
        if isinstance(exact, Exception):
            return True  # Applying the rule reports this failure.
        if self._rewrite.like is None and not any(exact.inner_broadcasts()):
            return True
        types = tuple(ArrayType(x.shape, x.dtype) for x in sketch.args)
        return exact.broadcasts_like(self._expression(types, is_replacement=True))

    def _expression(
        self, types: tuple[ArrayType, ...], is_replacement: bool = False
    ) -> _Expression | Exception:
        if (key := (is_replacement, types)) not in self._traced:
            try:
                self._traced[key] = self._trace(types, is_replacement)
            except MinipallasError:
                raise
            except Exception as failure:  # It does not take such arrays.
                self._traced[key] = failure
        return self._traced[key]

    def _trace(self, types: tuple[ArrayType, ...], is_replacement: bool) -> _Expression:
        importer, args = Importer(), list(map(Value, types))
        fn = self._rewrite.fn if is_replacement else self._rewrite.pattern
        results = importer.splice(trace(fn, types), args)
        if is_replacement:
            return _Expression(args, results[0])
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
    """The operands of an op. Only an elementwise op's are broadcast along with its result."""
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
