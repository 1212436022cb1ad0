"""Allocation, views, and the loads and stores that the hardware has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import errors
from ...lowering.analysis.integers import known_multiple
from ...lowering.guards import PASSED_OVER, only_if, when
from ...lowering.ir import AccessOp, LoadOp, Op, RefType, StoreOp, Value, ViewOp, names_with
from ...lowering.ir.indexing import Access, Point, Range
from ...lowering.table import TABLE, reject
from ..bindings import arith, ir, memref, tpu, vector
from ..capabilities import bits, carrier
from ..emitter import Emitter, Ref, word_of
from ..layouts import unit_axes
from .addressing import VMEM_SPACES, as_range, awkward_axes
from .registry import BACKEND, emits

_SPACE_NAMES = {"any": "pl.ANY", "host": "host memory", "semaphore": "semaphore memory"}


def _unreachable(op: AccessOp, target: Any) -> errors.MinipallasError:
    ref = op.ref
    remedy = "Copy it to VMEM with pltpu.sync_copy, or drop memory_space from its BlockSpec."
    if op.is_masked:  # Reverse mode makes such an access of a DMA whose size is computed.
        remedy = (
            "Keep the ref in VMEM. If this is the gradient of a DMA of computed size, as in an "
            "emit_pipeline with ragged blocks, pad the array to whole blocks of a fixed size."
        )
    return errors.MemorySpaceError(
        target=target.label,
        access="load from" if isinstance(op, LoadOp) else "store to",
        ref=ref.root.name,
        memory_space=_SPACE_NAMES.get(ref.space, ref.space.upper()),
        remedy="Use pl.semaphore_read and its kin." if ref.space == "semaphore" else remedy,
    )


_OUT_OF_REACH = when(lambda op: op.ref.space not in (*VMEM_SPACES, "smem"))
TABLE.add(
    *(
        reject(name, target=BACKEND, guard=_OUT_OF_REACH, error=_unreachable)
        for name in names_with(AccessOp)
    ),
    reject("ref_transpose", "a ref cannot be transposed", "Transpose the loaded value.", BACKEND),
)


def _why_not_allocated(op: Op, target: Any) -> str | None:
    spaces = [*VMEM_SPACES, "smem", "semaphore"]
    if target.allocates_hbm:
        spaces += ["any", "hbm"]
    return None if op.result.space in spaces else "it can allocate only VMEM, SMEM and semaphores"


@emits("alloc", cell=None, guard=_why_not_allocated)
def allocate(context: Emitter, op: Op) -> Ref:
    ref = context.stored(op.result)
    added = unit_axes(ref, context.info)
    type_ = context.memref_type(ref, (1,) * added + ref.shape)
    buffer = tpu.sem_alloc(type_) if ref.space == "semaphore" else memref.alloca(type_, [], [])
    return Ref(buffer, tuple(range(added)))


def _starts(context: Emitter, op: AccessOp, access: Access) -> list[ir.Value]:
    """The first position on each axis of the memref, with what is known of its alignment."""
    starts = []
    for known, dim in zip(op.access.index.dims, access.index.dims):
        start = as_range(dim).start
        if isinstance(start, int):
            start = context.constant(start)
        elif (multiple := known_multiple(as_range(known).start)) > 1:
            start = tpu.assume_multiple(start, multiple)
        starts.append(start)
    return access.ref.spread(starts, context.constant(0))


def _box(
    context: Emitter, op: AccessOp, access: Access
) -> tuple[list[ir.Value], list[int], list[int]]:
    """The indices, sizes and strides of an access, for each axis of the memref."""
    indices = [arith.index_cast(ir.IndexType.get(), x) for x in _starts(context, op, access)]
    dims = access.ref.spread([as_range(dim) for dim in access.index.dims], Range(0, 1))
    return indices, [dim.size for dim in dims], [dim.stride for dim in dims]


def _is_scalar_access(op: AccessOp) -> bool:
    access = op.access
    return access.ref.space == "smem" and not access.index.shape and access.mask is None


@emits("load", cell=None, guard=when(_is_scalar_access))
def load_scalar(context: Emitter, op: AccessOp, *operands: Any) -> ir.Value:
    access = Access.unpack(operands, op.params)
    value = memref.load(access.ref.memref, _box(context, op, access)[0])
    return context.narrow(value, (), op.result.dtype) if op.dtype == np.bool_ else value


@emits("store", cell=None, guard=when(_is_scalar_access))
def store_scalar(context: Emitter, op: AccessOp, *operands: Any) -> None:
    access = Access.unpack(operands, op.params)
    [value], dtype = access.values, op.ref.dtype
    value = context.widen(value, (), dtype) if dtype == np.bool_ else value
    memref.store(value, access.ref.memref, _box(context, op, access)[0])


def _is_vector_access(op: AccessOp, target: Any) -> str | None:
    access = op.access
    ref, dims = access.ref, access.index.dims
    if ref.space not in VMEM_SPACES or access.index.has_arrays:
        return PASSED_OVER
    is_words = bits(ref.dtype) == 32
    has_lanes = is_words or (dims and isinstance(dims[-1], Range))
    takes_mask = access.mask is None or (
        isinstance(op, StoreOp) and is_words and access.index.shape
    )
    return only_if((has_lanes or not dims) and takes_mask and not awkward_axes(access, target.info))


@emits("load", cell=None, guard=_is_vector_access)
def load_vector(context: Emitter, op: AccessOp, *operands: Any) -> ir.Value:
    access = Access.unpack(operands, op.params)
    indices, sizes, strides = _box(context, op, access)
    stored = context.stored(op.ref).dtype
    type_ = context.type(sizes, stored)
    if max(strides) > 1:
        value = tpu.strided_load(type_, access.ref.memref, indices, strides)
    else:
        value = vector.load(type_, access.ref.memref, indices)
    shape, dtype = op.result.shape, op.result.dtype
    if not shape:
        word = vector.extract(context.widen(value, sizes, stored), [], [0] * len(sizes))
        return context.narrow(word, (), dtype)
    value = context.reshape(value, shape)
    return (
        context.narrow(value, shape, dtype) if dtype == np.bool_ else context.relabel(value, dtype)
    )


@emits("store", cell=None, guard=_is_vector_access)
def store_vector(context: Emitter, op: AccessOp, *operands: Any) -> None:
    access, stored = Access.unpack(operands, op.params), op.access.values[0]
    indices, sizes, strides = _box(context, op, access)
    [value], mask, shape, dtype = access.values, access.mask, stored.shape, stored.dtype
    if not shape:
        words = vector.broadcast(
            context.type(sizes, word_of(dtype)), context.widen(value, (), dtype)
        )
        value = context.narrow(words, sizes, carrier(dtype))
    else:
        value = context.widen(value, shape, dtype) if dtype == np.bool_ else value
        value = context.reshape(value, sizes)
    value = context.relabel(value, context.stored(op.ref).dtype)
    if mask is not None and tuple(sizes) != shape:
        flag = np.dtype(np.bool_)
        mask = context.narrow(context.reshape(context.widen(mask, shape, flag), sizes), sizes, flag)
    if max(strides) > 1:
        tpu.strided_store(value, access.ref.memref, indices, strides)
    else:
        tpu.vector_store(value, access.ref.memref, indices, mask=mask)


# Views


def _sliced(
    context: Emitter,
    view: RefType,
    source: ir.Value,
    starts: Sequence[ir.Value],
    dims: Sequence[Any],
) -> ir.Value:
    """A memref for `dims` of another, without the axes that are indexed by a point."""
    sizes = [as_range(dim).size for dim in dims]
    static = [size if isinstance(size, int) else None for size in sizes]
    dynamic = [size for size in sizes if not isinstance(size, int)]
    box = tpu.memref_slice(context.memref_type(view, static), source, starts, dynamic)
    kept = [size for size, dim in zip(static, dims) if isinstance(dim, Range)]
    return box if kept == static else tpu.memref_squeeze(context.memref_type(view, kept), box)


def whole_memref(context: Emitter, ref: Ref, like: Value) -> ir.Value:
    """A memref of just the shape that the kernel sees. `like` is the ref's value in our IR."""
    if not ref.hidden:
        return ref.memref
    dims = ref.spread([Range(0, size) for size in like.shape], Point(0))
    if not like.shape:
        dims[-1] = Range(0, 1)  # A DMA needs an axis, which every scalar's buffer has.
    starts = [context.constant(0)] * len(dims)
    return _sliced(context, context.stored(like), ref.memref, starts, dims)


def _is_box(op: AccessOp) -> bool:
    dims = op.access.index.dims
    return all(isinstance(dim, Point) or getattr(dim, "stride", 0) == 1 for dim in dims)


@emits(
    "ref_index",
    cell=None,
    guard=when(_is_box, "a DMA or a reshaped view cannot have a step or an index array"),
)
def view(context: Emitter, op: AccessOp, *operands: Any) -> Ref:
    access, result = Access.unpack(operands, op.params), context.stored(op.result)
    dims = access.ref.spread(access.index.dims, Point(0))
    for known, axis in zip(op.access.index.dims, _visible_axes(access.ref, len(dims))):
        if isinstance(known, Range) and not isinstance(known.size, int):
            size = tpu.assume_multiple(dims[axis].size, known_multiple(known.size))
            dims[axis] = Range(dims[axis].start, size)
    keeps_one = not result.shape and result.space != "semaphore"
    if keeps_one:
        dims[-1] = as_range(dims[-1])
    box = _sliced(context, result, access.ref.memref, _starts(context, op, access), dims)
    return Ref(box, (0,) if keeps_one else ())


def _visible_axes(ref: Ref, rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in ref.hidden]


def _reinterpreted(context: Emitter, op: ViewOp, ref: Ref, build: Any) -> Ref:
    type_ = context.memref_type(context.stored(op.result), op.result.shape)
    source = whole_memref(context, ref, op.parent)
    return Ref(source if source.type == type_ else build(type_, source))


def _why_not_reshaped(op: ViewOp, target: Any) -> str | None:
    if min(op.parent.ndim, op.result.ndim) < 2:
        return "a ref that is reshaped must have at least two dimensions, before and after"
    return None


@emits("ref_reshape", cell=None, guard=_why_not_reshaped)
def reshape_ref(context: Emitter, op: ViewOp, ref: Ref) -> Ref:
    return _reinterpreted(context, op, ref, tpu.memref_reshape)


@emits(
    "ref_bitcast",
    cell=None,
    guard=when(
        lambda op: op.result.ndim and np.bool_ not in (op.dtype, op.result.dtype),
        "a ref of bools, or of one element, has no bits to reinterpret",
    ),
)
def bitcast_ref(context: Emitter, op: ViewOp, ref: Ref) -> Ref:
    return _reinterpreted(context, op, ref, tpu.memref_bitcast)


@emits(
    "ref_pad",
    cell=None,
    guard=when(lambda op: hasattr(tpu, "memref_pad"), "pad_ref needs JAX 0.12 or later"),
)
def pad_ref(context: Emitter, op: ViewOp, ref: Ref) -> Ref:
    return _reinterpreted(context, op, ref, tpu.memref_pad)
