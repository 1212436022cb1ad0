"""Loads, stores and atomics."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...core.dtypes import is_float
from ...lowering import table
from ...lowering.expansions.numerics import signed_dtype
from ...lowering.guards import only_if
from ...lowering.ir import AccessOp, Op, SwapOp, SyncOp, names_with
from ...lowering.ir.indexing import Access, Index, Range
from ...lowering.passes.local_dma import is_local
from .. import builder as b
from .. import dialect as tt
from ..addressing import Position, Ref, pointer_as
from ..bindings import arith, ir
from ..builder import Value
from ..compilers import compiler_for
from ..module import Context
from ..visibility import barrier
from .arithmetic import compare
from .registry import TARGET, any_dtype_emitter, emitter, reject
from .views import is_in_pieces

_HINTS = {
    "cache_modifier": (".ca", ".cg", ".cv"),
    "eviction_policy": ("evict_normal", "evict_first", "evict_last"),
}


def _locate(ref: Ref, index: Index, source: Index, mask: Value | None) -> tuple[Position, Any]:
    """The offsets of an access, and the mask of the lanes that make it, if not all do."""
    shape = index.shape
    located = ref.locate(ref.positions(index, source))
    masks = [*located.masks, b.real_lanes(shape, range(len(shape))), mask]
    return located.offset, b.all_of(masks, shape)


def _address(op: AccessOp, access: Access) -> tuple[Value, Value | None]:
    """The pointers and the mask of `op`, whose emitted operands are in `access`."""
    offset, mask = _locate(access.ref, access.index, op.access.index, access.mask)
    return access.ref.pointers(offset, access.index.shape), mask


# Loads and stores


def _knows_the_hints(op: Op, target: Any) -> str | None:
    for name, choices in _HINTS.items():
        if op.params.get(name, choices[0]) not in choices:
            return f"{name} is {op.params[name]!r}, and must be one of {', '.join(choices)}"
    return None


def _cache_hints(context: Context, op: Op) -> dict[str, Any]:
    """An access's hints. PTX takes only one: volatile, else the modifier, else the policy."""
    if op.params.get("volatile") or op.params.keys().isdisjoint(_HINTS):
        return {}
    modifier = op.params.get("cache_modifier", "none").removeprefix(".")
    eviction = op.params["eviction_policy"] if modifier == "none" else "evict_normal"
    return tt.cache_hints(modifier, eviction, compiler_for(context.target).takes_one_cache_policy)


def _in_memory(op: Op, value: Value) -> Value:
    return b.resize_integer(value, b.INT8, signed=False) if op.dtype == b.BOOL else value


def _read(
    context: Context, op: Op, pointers: Value, mask: Value | None, other: Value | None = None
) -> Value:
    other = None if mask is None or other is None else _in_memory(op, other)
    volatile = op.params.get("volatile", False)
    value = tt.load(pointers, mask, other, volatile, _cache_hints(context, op))
    return b.compare("ne", value, 0) if op.dtype == b.BOOL else value


@any_dtype_emitter("load", guard=_knows_the_hints)
def _load(context: Context, op: AccessOp, *operands: Any) -> Value:
    access = Access.unpack(operands, op.params)
    if access.ref.packed:
        return _load_nibbles(context, op, access)
    if access.ref.pieces:
        value = _load_pieces(context, op, access)
        return value if access.other is None else arith.select(access.mask, value, access.other)
    pointers, mask = _address(op, access)
    return _read(context, op, pointers, mask, access.other)


def _pieces(op: AccessOp, access: Access) -> Iterator[tuple[Value, Value | None, int]]:
    """For each piece of an access's elements: its pointers, its mask, and its lowest bit."""
    width = 8 * op.ref.dtype.itemsize // len(access.ref.pieces)
    for number, piece in enumerate(access.ref.pieces):
        offset, mask = _locate(piece, access.index, op.access.index, access.mask)
        yield piece.pointers(offset, access.index.shape), mask, number * width


def _load_pieces(context: Context, op: AccessOp, access: Access) -> Value:
    parts = []
    for pointers, mask, lowest in _pieces(op, access):
        bits = b.resize_integer(
            _read(context, op, pointers, mask), signed_dtype(op.result.dtype), False
        )
        parts.append(arith.shli(bits, b.full_like(bits, lowest)))
    return b.bitcast(functools.reduce(arith.ori, parts), op.result.dtype)


def _store_pieces(context: Context, op: AccessOp, access: Access) -> None:
    dtype = op.ref.dtype
    bits = b.bitcast(access.values[0], signed_dtype(dtype))
    narrow = np.dtype(f"i{dtype.itemsize // len(access.ref.pieces)}")
    for pointers, mask, lowest in _pieces(op, access):
        part = b.resize_integer(arith.shrui(bits, b.full_like(bits, lowest)), narrow, False)
        tt.store(pointers, part, mask, _cache_hints(context, op))


def _load_nibbles(context: Context, op: AccessOp, access: Access) -> Value:
    """Loads 4-bit elements, which XLA packs two to a byte, the first in the low half."""
    ref, index, source = access.ref, access.index, op.access.index
    if ref.as_bytes is not None and access.mask is None and _reads_whole_bytes(index):
        # Reading each byte once keeps the addresses contiguous, so that the load is vectorised.
        halved = _halved(index)
        offset, mask = _locate(ref.as_bytes, halved, _halved(source), None)
        low = _read(context, op, ref.pointers(offset, halved.shape), mask)
        both = tt.join(low, arith.shrui(low, b.full_like(low, 4)))
        return b.low_nibble(b.reshape(both, b.padded(index.shape)), op.result.dtype)
    offset, mask = _locate(ref, index, source, access.mask)
    element = b.broadcast(offset.total(ref.index_dtype), index.shape)
    one = b.full_like(element, 1)
    byte = _read(
        context, op, ref.pointers(Position.of(arith.shrsi(element, one)), index.shape), mask
    )
    is_high = b.compare("ne", arith.andi(element, one), 0)
    nibble = arith.select(is_high, arith.shrui(byte, b.full_like(byte, 4)), byte)
    value = b.low_nibble(nibble, op.result.dtype)
    return value if access.other is None else arith.select(mask, value, access.other)


def _reads_whole_bytes(index: Index) -> bool:
    last = index.dims[-1]
    if not isinstance(last, Range) or not isinstance(last.start, int) or not last.size:
        return False
    if math.prod(index.shape) == 2:  # Joining single elements crashes the compiler.
        return False
    is_last_axis = index.result_axis(len(index.dims) - 1) == len(index.shape) - 1
    return is_last_axis and last.stride == 1 and last.start % 2 == last.size % 2 == 0


def _halved(index: Index) -> Index:
    last: Any = index.dims[-1]
    return dataclasses.replace(
        index, dims=(*index.dims[:-1], Range(last.start // 2, last.size // 2))
    )


def _is_one_access(op: AccessOp, target: Any) -> str | None:
    return _has_whole_elements(op, target) or _knows_the_hints(op, target)


@any_dtype_emitter("store", guard=_knows_the_hints)
@any_dtype_emitter("swap", guard=_is_one_access)
def _store(context: Context, op: AccessOp, *operands: Any) -> Value | None:
    access = Access.unpack(operands, op.params)
    if access.ref.pieces:
        _store_pieces(context, op, access)
        return None
    pointers, mask = _address(op, access)
    [value], old = access.values, None
    if isinstance(op, SwapOp):
        old = _read(context, op, pointers, mask, value)
        barrier()  # Several threads may hold one element, and all must read it first.
    tt.store(pointers, _in_memory(op, value), mask, _cache_hints(context, op))
    return old


def _barrier(context: Context, op: Op) -> None:
    barrier()


BARRIER = table.native("debug_barrier", _barrier, TARGET)
table.TABLE.add(BARRIER)


# Atomics


def _kind(op: Op) -> str:
    return op.params.get("kind", "add")


def _atomic_cell(op: Op) -> tuple[str, Any]:
    return f"atomic ({_kind(op)})", op.dtype


def _has_whole_elements(op: AccessOp, target: Any) -> str | None:
    reason = "it goes through a view whose elements are made of several narrower ones"
    return only_if(not is_in_pieces(op.ref), reason)


@emitter("atomic", "addupdate", cell=_atomic_cell, guard=_has_whole_elements)
def _atomic(context: Context, op: AccessOp, *operands: Any) -> Value:
    access = Access.unpack(operands, op.params)
    pointers, mask = _address(op, access)
    [value], kind, dtype = access.values, _kind(op), op.ref.dtype
    if not is_float(dtype):
        unsigned = "u" if kind in ("max", "min") and not b.is_signed(dtype) else ""
        return tt.atomic_rmw(unsigned + kind, pointers, value, mask)
    if kind == "add":
        return tt.atomic_rmw("fadd", pointers, value, mask)
    integer = signed_dtype(dtype)
    pointers, bits = pointer_as(pointers, integer), b.bitcast(value, integer)
    if kind == "xchg":
        return b.bitcast(tt.atomic_rmw("xchg", pointers, bits, mask), dtype)
    # Positive floats are ordered like signed integers, and negative ones against unsigned ones.
    # The NaN with every bit set wins each minimum, and the same without its sign each maximum.
    winning_nan = b.full_like(bits, np.iinfo(integer).max if kind == "max" else -1)
    bits = arith.select(compare("ne", dtype, value, value), winning_nan, bits)
    positive, negative = b.compare("sge", bits, 0), b.compare("slt", bits, 0)
    opposite, shape = "umin" if kind == "max" else "umax", access.index.shape
    old = arith.select(
        positive,
        tt.atomic_rmw(kind, pointers, bits, b.all_of([mask, positive], shape)),
        tt.atomic_rmw(opposite, pointers, bits, b.all_of([mask, negative], shape)),
    )
    return b.bitcast(old, dtype)


@emitter("atomic_cas", guard=_has_whole_elements)
def _compare_and_swap(context: Context, op: AccessOp, *operands: Any) -> Value:
    access = Access.unpack(operands, op.params)
    pointers, mask = _address(op, access)
    integer = signed_dtype(op.result.dtype)
    expected, new = (b.bitcast(value, integer) for value in access.values)
    if mask is not None:
        # The instruction has no mask, so idle lanes offer the first element a 0 for a 0.
        pointers = arith.select(mask, pointers, b.broadcast(access.ref.pointer, op.result.shape))
        expected, new = (arith.select(mask, x, b.full_like(x, 0)) for x in (expected, new))
    old = tt.atomic_cas(pointer_as(pointers, integer), expected, new)
    return b.bitcast(old, op.result.dtype)


# Allocations, and what only a TPU has


@any_dtype_emitter("alloc")
def _allocate(context: Context, op: Op) -> Ref:
    return context.ref_of(op.result)


@any_dtype_emitter("undefined")
def _undefined(context: Context, op: Op) -> Value:
    """Zeros, marked for the simulator. A compiler may do too much with a true poison value."""
    value = b.constant(0, op.result.dtype, op.result.shape)
    value.owner.attributes["minipallas.undefined"] = ir.UnitAttr.get()
    return value


def _addresses_a_core(op: SyncOp, target: Any) -> str | None:
    return only_if(op.core is not None and op.device is None)


def _is_local(op: Op, target: Any) -> str | None:
    return only_if(is_local(op))


table.TABLE.add(*(table.defer(op, "dma", TARGET, guard=_is_local) for op in names_with(SyncOp)))
reject(
    *names_with(SyncOp),
    guard=_addresses_a_core,
    reason="it addresses another core, and a GPU's programs cannot wait for each other",
    remedy="Use a mesh of one core, or split the kernel into two calls where its cores meet.",
)
reject(
    *names_with(SyncOp),
    reason="only a TPU's kernels reach other devices, with remote DMA and semaphores",
    remedy="Move the data outside the kernel, with lax.ppermute, lax.all_gather or lax.psum.",
)
