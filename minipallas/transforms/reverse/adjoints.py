"""Accesses to the adjoint of a memory: the ref that holds the cotangent of each of its elements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.language.helpers import next_power_of_2
from ...lowering.analysis.accesses import may_repeat
from ...lowering.analysis.forms import Forms
from ...lowering.importer import Importer
from ...lowering.importer.indexers import positions
from ...lowering.ir import AccessOp, RefBitcastOp, RefType, Value
from ...lowering.ir.indexing import Access, Dim, Gather, Index, Point, Range
from ...lowering.rewriter import Rewriter
from ..export import BY_DMA
from .refusals import refusal

# A store that may name an element twice compares at most this many positions with each other.
_MOST_SCATTERED = 4096
_MOST_AT_ONCE, _TILE_ROWS = 1 << 14, 8


def rebased(builder: Rewriter, view: Value, root: Value) -> Value:
    """Makes of `root` the view that `view` is of its own root, with `builder`'s current indices."""
    for op in reversed(view.views):
        dtype = op.result.dtype if isinstance(op, RefBitcastOp) else root.dtype
        type_ = RefType(op.result.shape, dtype, root.space)
        (root,) = builder.add(op.name, [root, *builder.lookup(op.operands[1:])], [type_], op.params)
    return root


def fill_with_zeros(builder: Importer, ref: Value, done: tuple[Dim, ...] = ()) -> None:
    """In a loop, if no chip would take it as one value."""
    rest, most = ref.shape[len(done) :], 1 if ref.space == "smem" else _MOST_AT_ONCE
    if math.prod(rest) <= most or (len(rest) == 1 and most > 1):
        _store_zeros(builder, Access(ref, Index((*done, *Index.whole(rest).dims))))
        return
    rows = 1
    if len(rest) == 2 and most > 1:
        rows = math.gcd(rest[0], max(next_power_of_2(most // rest[1] + 1) // 2, _TILE_ROWS))
    with builder.counting(builder.constant(rest[0] // rows, np.int32)) as counter:
        if rows == 1:
            fill_with_zeros(builder, ref, (*done, Point(counter)))
        else:
            part = Range(builder.apply(lax.mul, counter, rows), rows), Range(0, rest[1])
            _store_zeros(builder, Access(ref, Index((*done, *part))))


def _store_zeros(builder: Importer, access: Access) -> None:
    notes = {BY_DMA: True} if access.ref.space in ("any", "hbm") else {}
    builder.store(access, builder.constant(0, access.ref.dtype), **notes)


class Place:
    """The elements that `op` accesses, in the memory `root`."""

    def __init__(self, builder: Rewriter, forms: Forms, op: AccessOp, root: Value) -> None:
        self._builder, self._op = builder, op
        self._notes: Mapping[str, Any] = {BY_DMA: True} if BY_DMA in op.params else {}
        self._repeats = may_repeat(forms, op.access)
        view = rebased(builder, op.ref, root)
        access = Access.unpack([view, *builder.lookup(op.operands[1:])], op.params)
        self._access = access.replace(values=(), other=None)

    def read(self) -> Value:
        """Zeros where the mask is off."""
        access = self._access
        if access.mask is not None:
            access = access.replace(other=self._zeros())
        return self._builder.load(access, **self._notes)

    def read_winners(self) -> Value:
        """`read`, for a store. If that names an element twice, the last position gets it all."""
        value, access = self.read(), self._access
        if not self._repeats:
            return value
        shape = access.index.array_shape if access.mask is None else access.index.shape
        if math.prod(shape) > _MOST_SCATTERED:
            raise refusal(
                self._builder.kernel.name,
                f"a store has over {_MOST_SCATTERED} computed indices, which may repeat",
                self._op.location,
                "Store fewer at a time, or add into zeros with plt.atomic_add.",
            )
        static, fields = access.index.flatten()
        masks = [] if access.mask is None else [access.mask]
        return self._builder.apply(_of_winners, value, *fields, *masks, index=static)

    def add(self, value: Value) -> None:
        builder, access = self._builder, self._access
        value = builder.convert(value, access.ref.dtype)
        if self._repeats:
            operands, params = access.replace(values=(value,)).pack()
            builder.add("addupdate", operands, (), params)
        else:
            self.write(builder.apply(jnp.add, self.read(), value))

    def write(self, value: Value) -> None:
        self._builder.store(self._access, value, **self._notes)

    def clear(self) -> None:
        self.write(self._zeros())

    def _zeros(self) -> Value:
        return self._builder.full(self._access.index.shape, 0, self._access.ref.dtype)


def _of_winners(value: Any, *operands: Any, index: Index) -> Any:
    remaining = iter(operands)
    index = index.fill(remaining)
    mask = next(remaining, None)
    if mask is None:
        places = [dim.indices for dim in index.dims if isinstance(dim, Gather)]
        axes = range(index.array_position, index.array_position + len(index.array_shape))
    else:
        places, axes = positions(index), range(value.ndim)
    count = places[0].size
    rows, columns = (lax.broadcasted_iota(np.int32, (count, count), axis) for axis in (0, 1))
    rivals = columns > rows
    for place in places:
        rivals &= place.reshape(count, 1) == place.reshape(1, count)
    if mask is not None:
        rivals &= mask.reshape(1, count)
    losses = lax.reduce_max(rivals.astype(np.int32), (1,)).reshape(places[0].shape)
    return jnp.where(lax.broadcast_in_dim(losses, value.shape, axes) == 0, value, 0)
