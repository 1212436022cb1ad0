"""Does an op on a part of its operands, to get that part of its results.

An op's *domain* is the shape of its first result, or of what it accesses. Its definition promises
that along some axes of the domain, each position depends on only the same position of the operands.
Those axes are *free*. An iota and an access also depend on the position itself, and are told it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ...analysis.integers import counter_facts
from ...ir import AccessOp, ArrayType, HintOp, IotaOp, Op, SliceOp, SwapOp, Value
from ...ir.indexing import Access, Index, Range
from ...rewriter import Rewriter


class Window(NamedTuple):
    """`size` positions of one axis. `start` is an int, an int32 value, or a name for a loop."""

    start: Any
    size: int


# A window for each axis of an array.
Box = tuple[Window, ...]


def whole(shape: Sequence[int]) -> Box:
    return tuple(Window(0, size) for size in shape)


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(window.size for window in box)


@dataclasses.dataclass(frozen=True)
class Axes:
    """How an op can be cut. `follows` gives the domain's axis for each axis of each operand."""

    op: Op
    domain: tuple[int, ...]
    free: frozenset[int]
    follows: tuple[tuple[int | None, ...], ...]

    @classmethod
    def of(cls, op: Op) -> Axes:
        if isinstance(op, AccessOp) and op.rule is None:
            return cls._of_access(op)
        domain = op.result.shape if op.results and not op.result.is_ref else ()
        # An op that has a rule already was promised to that rule as it is.
        if op.effectful or op.regions or op.rule is not None or not domain:
            return cls._uncut(op, domain)
        if isinstance(op, SliceOp):
            kept = [a if n == domain[a] else None for a, n in enumerate(op.operand.shape)]
            return cls(op, domain, frozenset(a for a in kept if a is not None), (tuple(kept),))
        follows, repeated = op.dimensions
        free = repeated.union(a for axes in follows for a in axes if a is not None)
        return cls(op, domain, free | {op.axis} if isinstance(op, IotaOp) else free, follows)

    @classmethod
    def _of_access(cls, op: AccessOp) -> Axes:
        index = op.static_index
        # A swap that names an element twice gets the old value both times.
        if op.params.get("volatile") or (isinstance(op, SwapOp) and index.has_arrays):
            return cls._uncut(op, index.shape)
        axes, first = tuple(range(len(index.shape))), index.array_position
        arrays = axes[first : first + len(index.array_shape)]
        fields = [arrays if x.ndim else () for x in op.access.index.flatten()[1]]
        data = [axes] * (len(op.operands) - 1 - len(fields))
        return cls(op, index.shape, frozenset(axes), ((None,) * op.ref.ndim, *fields, *data))

    @classmethod
    def _uncut(cls, op: Op, domain: tuple[int, ...]) -> Axes:
        return cls(op, domain, frozenset(), tuple((None,) * x.ndim for x in op.operands))

    @property
    def is_pointwise(self) -> bool:
        """Whether any part of its result needs only a like part of each operand."""
        pairs = ((x, axes) for x, axes in zip(self.op.operands, self.follows) if not x.is_ref)
        return (
            bool(self.free)
            and all(a in self.free or n == 1 for a, n in enumerate(self.domain))
            and all(a is not None or n == 1 for x, axes in pairs for a, n in zip(axes, x.shape))
        )

    def of_operands(self, box: Box) -> list[Box]:
        """The part of each operand that a `box` of the domain needs."""
        return [
            tuple(Window(0, n) if a is None else box[a] for a, n in zip(axes, x.shape))
            for x, axes in zip(self.op.operands, self.follows)
        ]

    def of_results(self, box: Box) -> list[Box]:
        return [
            tuple(box[a] if a in self.free else Window(0, n) for a, n in enumerate(x.shape))
            for x in self.op.results
        ]


class Cutter(Rewriter):
    """The base of the passes that cut ops."""

    def cut(self, axes: Axes, operands: Sequence[Value], box: Box) -> Sequence[Value]:
        """Appends an op for a `box` of its domain, given the parts of its operands."""
        op = axes.op
        if box == whole(axes.domain):
            return self.copy(op, operands)
        if isinstance(op, HintOp):  # What it promises of the whole need not hold for a part.
            return operands
        shapes, params = list(map(sizes_of, axes.of_results(box))), dict(op.params)
        if isinstance(op, AccessOp):
            access = Access.unpack(operands, params)
            operands, own = access.replace(index=self._narrowed(access.index, box)).pack()
            params |= own
        elif isinstance(op, SliceOp):
            limits = (box[a].size if a in axes.free else n for a, n in enumerate(op.limits))
            params["limit_indices"] = tuple(limits)
        elif op.definition.shape_param:
            params[op.definition.shape_param] = shapes[0]
        types = [ArrayType(shape, x.dtype) for shape, x in zip(shapes, op.results)]
        results = self.add(op.name, operands, types, params, primitive=op.primitive)
        if isinstance(op, IotaOp) and box[op.axis].start != 0:
            return [self._iota_from(box[op.axis].start, shapes[0], op)]
        return results

    def for_tiles(
        self,
        shape: Sequence[int],
        tile: Sequence[int],
        body: Callable[[Box, list[Value]], Sequence[Value] | None],
        carry: Sequence[Value] = (),
        box: Box = (),
    ) -> list[Value]:
        """Appends `body` for each tile that begins with `box`. It takes and returns the carry.

        Along each axis a loop takes the full tiles, and a smaller tile follows with what is left.
        """
        if len(box) == len(shape):
            return list(body(box, list(carry)) or ())

        def inner(start: Value | int, size: int, carry: Sequence[Value]) -> list[Value]:
            return self.for_tiles(shape, tile, body, carry, (*box, Window(start, size)))

        length, size = shape[len(box)], tile[len(box)]
        if size == length:
            return inner(0, size, carry)
        count, rest = divmod(length, size)
        if count == 1:
            carry = inner(0, size, carry)
        else:
            limits = [self.constant(n, np.int32) for n in (0, count)]
            counter = Value(limits[0].type, facts=counter_facts(*limits))
            args = [Value(x.type) for x in carry]
            with self.region([counter, *args]) as loop:
                loop.results = tuple(inner(self.apply(lax.mul, counter, size), size, args))
            carry = self.add("for", [*limits, *carry], [x.type for x in carry], regions=[loop])
        return inner(count * size, rest, carry) if rest else list(carry)

    def copy_in_tiles(self, source: Value, destination: Value, tile: Sequence[int]) -> None:
        def copy(box: Box, _: list[Value]) -> None:
            self.store(access_to(destination, box), self.load(access_to(source, box)))

        self.for_tiles(source.shape, tile, copy)

    def _iota_from(self, start: Value | int, shape: tuple[int, ...], op: IotaOp) -> Value:
        """Counts in int32, since a sum in a narrow float would be rounded twice."""
        steps = self.apply(
            lax.broadcasted_iota, dtype=np.dtype(np.int32), shape=shape, dimension=op.axis
        )
        first = start if isinstance(start, Value) else self.constant(start, np.int32)
        positions = self.apply(lax.add, steps, self.broadcast(first, shape))
        return self.convert(positions, op.result.dtype)

    def _narrowed(self, index: Index, box: Box) -> Index:
        dims = list(index.dims)
        for position, dim in enumerate(dims):
            if isinstance(dim, Range):
                window = box[index.result_axis(position)]
                dims[position] = Range(self._moved(dim, window.start), window.size, dim.stride)
        arrays = box[index.array_position :][: len(index.array_shape)]
        return Index(tuple(dims), sizes_of(arrays), index.array_position)

    def _moved(self, dim: Range, steps: Value | int) -> Value | int:
        if isinstance(steps, int):
            offset: Value | int = steps * dim.stride
        else:
            dtype = dim.start.dtype if isinstance(dim.start, Value) else np.int32
            offset = self.apply(lax.mul, self.convert(steps, dtype), dim.stride)
        if isinstance(offset, int) and isinstance(dim.start, int):
            return dim.start + offset
        return self.apply(lax.add, dim.start, offset)


def access_to(ref: Value, box: Box) -> Access:
    return Access(ref, Index(tuple(Range(*window) for window in box)))
