"""Follows an access through its chain of views, to the positions of the elements behind them.

The result is an access with an array of indices for each dimension, and a mask. Any access has
that form, and in it nothing about repeats or bounds is hidden in a view.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.errors import UnsupportedKernelError
from ..analysis.accesses import axes_that_may_leave
from ..importer import Importer
from ..importer.indexers import as_arrays
from ..ir import (
    AccessOp,
    Kernel,
    Op,
    RefBitcastOp,
    RefIndexOp,
    RefReshapeOp,
    RefTransposeOp,
    RefType,
    StoreOp,
    Value,
    ViewOp,
)
from ..ir.indexing import Access, Dim, Gather, Index, Point, Range
from ..rewriter import Rewriter, drop_dead_code

# Scattering an element costs about as much as copying this many.
_SCATTER_COST = 32


def has_gathered_views(kernel: Kernel) -> bool:
    return any(isinstance(op, AccessOp) and _is_gathered(op) for op in kernel.body.walk())


def resolve_gathered_views(kernel: Kernel) -> Kernel:
    """Resolves the accesses through each view that was made with an array of indices.

    Such a view may show one element twice, so it cannot be treated as memory of its own.
    """
    return _resolved(kernel, _is_gathered)


def resolve_views(kernel: Kernel) -> Kernel:
    """Resolves gathered views, and each small store through a view of a large ref.

    Otherwise XLA would reshape or repack the whole ref, and copy it, for every store.
    """
    return _resolved(kernel, lambda op: _is_gathered(op) or _is_costly(op))


def _resolved(kernel: Kernel, is_chosen: Callable[[AccessOp], bool]) -> Kernel:
    chosen = {op for op in kernel.body.walk() if isinstance(op, AccessOp) and is_chosen(op)}
    return drop_dead_code(_Resolver(kernel, chosen).run()) if chosen else kernel


def _is_gathered(op: AccessOp) -> bool:
    """A load through a change of width is left as it is: repeats do no harm to a load."""
    views = _as_far_as_the_last_gather(op.ref)
    is_chosen = bool(op.writes) or not any(map(_changes_width, views))
    return is_chosen and bool(views) and 0 not in op.static_index.shape


def _as_far_as_the_last_gather(ref: Value) -> list[ViewOp]:
    """The views of a ref, from the ref itself to the last one that has an array of indices."""
    views = ref.views
    while views and not (isinstance(views[-1], RefIndexOp) and views[-1].static_index.has_arrays):
        views.pop()
    return views


def _is_costly(op: AccessOp) -> bool:
    if not isinstance(op, StoreOp) or op.ref is op.ref.root:
        return False
    is_static = all(None not in view.result.shape for view in op.ref.views)
    return is_static and op.ref.size > _SCATTER_COST * math.prod(op.static_index.shape) > 0


def _changes_width(view: ViewOp) -> bool:
    return isinstance(view, RefBitcastOp) and view.result.shape != view.parent.shape


def inside_views(builder: Importer, access: Access) -> Value | None:
    """Which elements of `access` exist behind its views. None if that is proved of them all."""
    where, mask = positions_in_ref(builder, access), None
    for view in itertools.takewhile(lambda x: not _changes_width(x), access.ref.views):
        where = _in_parent(builder, view, where, access.index.shape)
        for axis in axes_that_may_leave(view.access) if isinstance(view, RefIndexOp) else ():
            mask = mask or builder.full(access.index.shape, True, bool)
            mask = builder.apply(_inside, mask, where[axis], shape=(view.parent.shape[axis],))
    return mask


def positions_in_root(builder: Importer, access: Access) -> list[Value] | None:
    """Where each element of `access` is behind all its views. None if one changes the width."""
    if any(map(_changes_width, access.ref.views)):
        return None
    where = positions_in_ref(builder, access)
    for view in access.ref.views:
        where = _in_parent(builder, view, where, access.index.shape)
    return where


def unpacked(builder: Importer, access: Access) -> tuple[Access, bool]:
    """An access to the same memory that goes through no change of width, and has no values.

    The flag says whether it takes all of each element that it touches, and not just a part.
    """
    views = access.ref.views
    is_sized = all(None not in view.result.shape for view in views) and 0 not in access.index.shape
    if not (is_sized and any(map(_changes_width, views))):
        return access, True
    where = positions_in_ref(builder, access)
    mask = access.mask or builder.full(access.index.shape, True, bool)
    for view in views:
        size, parent = view.result.size, view.parent.size
        if not _changes_width(view):
            where = _in_parent(builder, view, where, mask.shape)
        elif size > parent:
            where[-2] = builder.apply(lax.div, where[-2], size // parent)
        else:
            mask, *where = builder.call(_word_rows, mask, *where, parts=parent // size)
    is_whole = all(view.result.size <= view.parent.size for view in views if _changes_width(view))
    return _at(access.ref.root, where, mask=mask), is_whole


def positions_in_ref(builder: Importer, access: Access) -> list[Value]:
    """For each dimension of its ref, the position there of each element of `access`."""
    return [dim.start for dim in as_arrays(builder, access.index).dims]


def _in_parent(
    builder: Importer, view: ViewOp, where: list[Value], shape: tuple[int, ...]
) -> list[Value]:
    """Maps positions in a view, which must keep the width, to positions in its parent.

    Positions are an array for each dimension of the ref, each with the `shape` of the access.
    """
    if isinstance(view, RefReshapeOp) and not where:
        return [builder.full(shape, 0, np.int32)] * view.parent.ndim
    if isinstance(view, RefReshapeOp):
        return builder.call(_reshaped, *where, view=view.result.shape, parent=view.parent.shape)
    if isinstance(view, RefTransposeOp):
        return [where[axis] for axis in np.argsort(view.permutation)]
    if isinstance(view, RefIndexOp):
        index, dynamic = view.access.index.flatten()
        return builder.call(_sliced, *dynamic, *where, index=index, shape=shape)
    return where


# Functions of JAX arrays, which the pass traces.


def _inside(mask: Any, *where: Any, shape: tuple[int, ...]) -> Any:
    for position, size in zip(where, shape):
        mask &= (position >= 0) & (position < size)
    return mask


def _reshaped(*where: Any, view: tuple[int, ...], parent: tuple[int, ...]) -> list[Any]:
    flat = sum((x * math.prod(view[axis + 1 :]) for axis, x in enumerate(where)), np.int32(0))
    strides = [math.prod(parent[axis + 1 :]) for axis in range(len(parent))]
    return [flat // stride % size for stride, size in zip(strides, parent)]


def _sliced(*operands: Any, index: Index, shape: tuple[int, ...]) -> list[Any]:
    """`operands` are those of `index`, and then the positions in what it selects."""
    remaining = iter(operands)
    index = index.fill(remaining)
    where = list(remaining)
    in_arrays = tuple(where[index.array_position :][: len(index.array_shape)])

    def position(number: int, dim: Dim) -> Any:
        if isinstance(dim, Range):
            return dim.start + where[index.result_axis(number)] * dim.stride
        if isinstance(dim, Gather):
            return dim.indices.at[in_arrays].get(mode="clip")
        return jnp.broadcast_to(jnp.asarray(dim.index, np.int32), shape)

    return list(itertools.starmap(position, enumerate(index.dims)))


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
    """The access to these positions. The ref must have at least one dimension."""
    shape = where[0].shape
    return Access(ref, Index(tuple(map(Gather if shape else Point, where)), shape), **rest)


class _Resolver(Rewriter):
    def __init__(self, kernel: Kernel, chosen: set[Any]) -> None:
        super().__init__(kernel)
        self._chosen = chosen

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op not in self._chosen:
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        where = positions_in_ref(self, access)
        mask = access.mask or self.full(access.index.shape, True, bool)
        views = _as_far_as_the_last_gather(access.ref)
        if isinstance(op, StoreOp) and (not views or any(map(_changes_width, views))):
            self._store(access.ref, where, access.values[0], mask)
            return ()
        for view in views:
            if _changes_width(view):
                raise self._refusal(op)
            mask = self.apply(_inside, mask, *where, shape=view.result.shape)
            where = _in_parent(self, view, where, mask.shape)
        ref = views[-1].parent
        if ref.dtype != access.ref.dtype:
            (ref,) = self.add(
                "ref_bitcast", [ref], [RefType(ref.shape, access.ref.dtype, ref.space)]
            )
        direct = _at(ref, where, values=access.values, mask=mask, other=access.other)
        operands, params = direct.pack()
        return self.copy(op, operands, params={**op.params, **params})

    def _refusal(self, op: Op) -> UnsupportedKernelError:
        return UnsupportedKernelError(
            target="minipallas",
            kernel=self.kernel.name,
            reason=f"{op.describe()} goes through an array of indices and then a bitcast to "
            "another width",
            remedy="Bitcast the ref first, and then index it.",
            location=op.location,
        )

    def _store(self, ref: Value, where: list[Value], value: Value, mask: Value) -> None:
        for view in ref.views:
            ref, parent = view.result, view.parent
            mask = self.apply(_inside, mask, *where, shape=ref.shape)
            if not isinstance(view, RefBitcastOp):
                where = _in_parent(self, view, where, mask.shape)
            elif ref.size > parent.size:
                self._store_parts(parent, ref.size // parent.size, where, value, mask)
                return
            else:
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
