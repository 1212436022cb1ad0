"""Sends a small store through a view of a large ref straight to the elements behind the view.

Otherwise the whole ref would be reshaped or repacked, and copied, for every store.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...lowering.importer.indexers import positions
from ...lowering.ir import (
    Kernel,
    Op,
    RefBitcastOp,
    RefIndexOp,
    RefReshapeOp,
    RefTransposeOp,
    StoreOp,
    Value,
)
from ...lowering.ir.indexing import Access, Gather, Index, Point, Range
from ...lowering.rewriter import Rewriter

# Scattering an element costs about as much as copying this many.
_SCATTER_COST = 32


def bypass_views(kernel: Kernel) -> Kernel:
    return _Bypass(kernel).run() if any(map(_is_costly, kernel.body.walk())) else kernel


def _is_costly(op: Op) -> bool:
    if not isinstance(op, StoreOp) or op.operands[0] is op.operands[0].root:
        return False
    access = op.access
    indices = [view.access.index for view in access.ref.views if isinstance(view, RefIndexOp)]
    plain = not any(index.has_arrays or None in index.shape for index in indices)
    return plain and access.ref.size > _SCATTER_COST * math.prod(access.index.shape) > 0


# These map positions in a view to positions in its parent.


def _selected(*operands: Any, index: Index) -> list[Any]:
    return positions(index.fill(iter(operands)))


def _inside(mask: Any, *where: Any, shape: tuple[int, ...]) -> Any:
    for position, size in zip(where, shape):
        mask &= (position >= 0) & (position < size)
    return mask


def _reshaped(*where: Any, view: tuple[int, ...], parent: tuple[int, ...]) -> list[Any]:
    return list(jnp.unravel_index(jnp.ravel_multi_index(where, view, mode="clip"), parent))


def _sliced(*operands: Any, index: Index) -> list[Any]:
    remaining = iter(operands)
    dims, shape = index.fill(remaining).dims, operands[-1].shape
    return [
        dim.start + next(remaining) * dim.stride
        if isinstance(dim, Range)
        else jnp.broadcast_to(jnp.asarray(dim.index, np.int32), shape)  # type: ignore[union-attr]
        for dim in dims
    ]


def _word_rows(mask: Any, *where: Any, parts: int) -> list[Any]:
    """Each word is `parts` adjacent rows of the parent, along a new last axis."""
    mask, *spread = (jnp.repeat(x[..., None], parts, -1) for x in (mask, *where))
    spread[-2] = spread[-2] * parts + np.arange(parts, dtype=np.int32)
    return [mask, *spread]


def _holds_part(mask: Any, row: Any, *, part: int, parts: int) -> Any:
    return mask & (row % parts == part)


def _with_part(words: Any, value: Any, *, part: int) -> Any:
    pieces = lax.bitcast_convert_type(words, value.dtype)
    return lax.bitcast_convert_type(pieces.at[..., part].set(value), words.dtype)


def _at(ref: Value, where: Sequence[Value], **rest: Any) -> Access:
    shape = where[0].shape
    return Access(ref, Index(tuple(map(Gather if shape else Point, where)), shape), **rest)


class _Bypass(Rewriter):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not _is_costly(op):
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        index, dynamic = access.index.flatten()
        where = self.call(_selected, *dynamic, index=index)
        mask = access.mask or self.full(index.shape, True, bool)
        self._store(access.ref, where, access.values[0], mask)
        return ()

    def _store(self, ref: Value, where: list[Value], value: Value, mask: Value) -> None:
        for view in ref.views:
            ref, parent = view.result, view.operands[0]
            mask = self.apply(_inside, mask, *where, shape=ref.shape)
            if isinstance(view, RefReshapeOp):
                where = self.call(_reshaped, *where, view=ref.shape, parent=parent.shape)
            elif isinstance(view, RefTransposeOp):
                where = [where[axis] for axis in np.argsort(view.params["permutation"])]
            elif isinstance(view, RefIndexOp):
                index, dynamic = view.access.index.flatten()
                where = self.call(_sliced, *dynamic, *where, index=index)
            elif isinstance(view, RefBitcastOp) and ref.size > parent.size:
                self._store_parts(parent, ref.size // parent.size, where, value, mask)
                return
            elif isinstance(view, RefBitcastOp):
                value = self.apply(lax.bitcast_convert_type, value, new_dtype=parent.dtype)
                if ref.size < parent.size:
                    mask, *where = self.call(_word_rows, mask, *where, parts=value.shape[-1])
        self.store(_at(ref.root, where, mask=mask), value)

    def _store_parts(
        self, words: Value, parts: int, where: list[Value], value: Value, mask: Value
    ) -> None:
        """Several elements may share a word, so each position within a word has its own turn."""
        rows = [*where[:-2], self.apply(lax.div, where[-2], parts), where[-1]]
        for part in range(parts):
            old = self.load(_at(words, rows))
            own = self.apply(_holds_part, mask, where[-2], part=part, parts=parts)
            self._store(words, rows, self.apply(_with_part, old, value, part=part), own)
