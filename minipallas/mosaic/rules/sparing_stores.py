"""Masked stores that write nothing back, for a buffer that a DMA may be filling meanwhile."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import errors
from ...core.language.helpers import align_to
from ...lowering.expansions.numerics import Array, unsigned_dtype
from ...lowering.guards import PASSED_OVER, only_if
from ...lowering.importer import access_op, ir_op
from ...lowering.importer.walker import type_of
from ...lowering.ir import AccessOp, RefType
from ...lowering.ir.indexing import Access, Index, Range
from ...lowering.table import TABLE, reject
from ..bit_arithmetic import floor_divide
from ..capabilities import bits
from ..hardware import buffer_key
from ..language.primitives import bitcast
from .addressing import VMEM_SPACES, awkward_axes
from .registry import BACKEND, expands


def _is_masked_scalar(op: AccessOp, target: Any) -> str | None:
    access = op.access
    is_one = access.mask is not None and not access.index.shape and not access.index.has_arrays
    return only_if(is_one and target.may_be_filling(access.ref))


@expands("store", guard=_is_masked_scalar)
def store_in_a_branch(*operands: Any, **params: Any) -> None:
    access = Access.unpack(operands, params)
    lax.cond(access.mask, lambda: access_op("store", access.replace(mask=None)), lambda: None)


def _is_masked_and_packed(access: Access, target: Any) -> bool:
    """Whether an access is to an aligned box, in which only the mask is beyond the chip."""
    ref, index = access.ref, access.index
    return (
        access.mask is not None
        and ref.space in VMEM_SPACES
        and bits(ref.dtype) < 32
        and target.may_be_filling(ref)
        and all(isinstance(dim, Range) and dim.size for dim in index.dims)
        and not awkward_axes(access, target.info)
    )


def _has_whole_words(op: AccessOp, target: Any) -> str | None:
    ref = op.ref
    if not _is_masked_and_packed(op.access, target):
        return PASSED_OVER
    return only_if(ref.ndim > 1 and ref.shape[-2] * bits(ref.dtype) % 32 == 0)


@expands("store", guard=_has_whole_words)
def store_masked_words(*operands: Any, **params: Any) -> None:
    """A mask can pick among words, and a DMA never fills just a part of one."""
    access = Access.unpack(operands, params)
    ref = type_of(access.ref.aval)
    assert isinstance(ref, RefType)
    *outer, rows, lanes = access.index.dims
    assert isinstance(rows, Range)
    packing = 32 // bits(ref.dtype)
    # A computed start is a multiple of the tile.
    before = rows.start % packing if isinstance(rows.start, int) else 0
    start, size = rows.start - before, align_to(before + rows.size, packing)

    def padded(x: Array) -> Array:
        edges = [(0, 0, 0)] * len(outer) + [(before, size - before - rows.size, 0), (0, 0, 0)]
        return x if size == rows.size else lax.pad(x, np.zeros((), x.dtype), edges)

    old = access_op("load", Access(access.ref, Index((*outer, Range(start, size), lanes))))
    chosen = padded(access.mask.astype(np.int32))
    words = bitcast(jnp.where(chosen != 0, padded(access.values[0]), old), np.uint32)
    changes = bitcast(chosen.astype(unsigned_dtype(ref.dtype)), np.uint32) != 0
    shape = (*ref.shape[:-2], ref.shape[-2] // packing, ref.shape[-1])
    [view] = ir_op("ref_bitcast", [access.ref], [RefType(shape, words.dtype, ref.space)])
    first = floor_divide(start, packing)
    index = Index((*outer, Range(first, size // packing), lanes))
    access_op("store", Access(view, index, (words,), changes))


def _may_undo_a_copy(op: AccessOp, target: Any) -> str | None:
    access = op.access
    is_partial = target.in_flight.get(buffer_key(access.ref))
    return only_if(is_partial and _is_masked_and_packed(access, target))


def _undone_copy(op: AccessOp, target: Any) -> errors.MinipallasError:
    ref = op.ref
    return errors.HazardError(
        target=target.label,
        operand=ref.root.name,
        reason=f"a masked or unaligned store of {ref.dtype} rewrites the elements around it, "
        "which a DMA may be filling",
        remedy="Wait for the copy just before the store, or give the buffer at least two "
        f"dimensions, with a multiple of {32 // bits(ref.dtype)} rows.",
    )


TABLE.add(reject("store", target=BACKEND, guard=_may_undo_a_copy, error=_undone_copy))
