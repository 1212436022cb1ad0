"""Allocations, accesses and views. The strides of an index are positive."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from ....core.language.specs import BlockDim, Squeezed
from ..definition import Cost
from ..definition import Trait as T
from ..indexing import Access, Gather, Index, Point, Range
from ..nodes import ArrayType, Op, RefType, Value, ViewOp, operand_at, operands_from, parameter
from .registry import by_size, define, free, never, unrelated
from .requirements import BOOL, COUNTERS, INT32, INT64, permuted, require, require_same, types_of

INDEX_PARAMS = "index masked has_other"


class AllocOp(Op):
    """Makes a ref, which lives until its region ends."""

    __slots__ = ()


class IndexedOp(Op):
    """Selects some elements of `ref`: an access, or a view of those."""

    __slots__ = ()
    ref = operand_at(0)
    # Its computed fields are None here. `access.index` has their values.
    static_index: Index = parameter("index")
    is_masked: bool = parameter("masked")

    @property
    def access(self) -> Access:
        return Access.unpack(self.operands, self.params)


class AccessOp(IndexedOp):
    """Reads or writes its `ref`. If it has a result, that is what the ref held."""

    __slots__ = ()
    num_values = 1  # How many arrays it takes, besides a mask.
    fetches = True  # Whether it has a result.

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.operands[:1]

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.operands[:1]


class LoadOp(AccessOp):
    __slots__ = ()
    num_values = 0

    @property
    def writes(self) -> tuple[Value, ...]:
        return ()

    @property
    def leaves_masked_undefined(self) -> bool:
        """Whether the load has a mask, and no value for the elements that it turns off."""
        return self.is_masked and not self.params["has_other"]


class StoreOp(AccessOp):
    __slots__ = ()
    fetches = False

    @property
    def reads(self) -> tuple[Value, ...]:
        return ()

    @property
    def value(self) -> Value:
        return self.access.values[0]


class SwapOp(AccessOp):
    """A load and then a store, of the same elements."""

    __slots__ = ()

    def as_store(self) -> StoreOp:
        """The store that the swap makes, for when nothing uses the old values."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        fields.update(name="store", results=())
        return StoreOp(**fields)


class AddUpdateOp(AccessOp):
    """Adds to its elements. One that it names several times gets every term."""

    __slots__ = ()
    fetches = False


class AtomicOp(AccessOp):
    """An atomic update, whose `kind` is "add", "max", "min", "and", "or", "xor" or "xchg"."""

    __slots__ = ()
    kind: str = parameter("kind")


class AtomicCasOp(AccessOp):
    """An atomic compare-and-swap. Its values are the one that it expects, and the new one."""

    __slots__ = ()
    num_values = 2


class RefIndexOp(IndexedOp, ViewOp):
    """`parent.at[index]`."""

    __slots__ = ()


class RefReshapeOp(ViewOp):
    __slots__ = ()


class RefBitcastOp(ViewOp):
    """As on a TPU, the narrow elements of adjacent rows share a wide one."""

    __slots__ = ()


class RefPadOp(ViewOp):
    """A ref that is longer than its `parent`. What lies beyond that is undefined."""

    __slots__ = ()


class RefTransposeOp(ViewOp):
    __slots__ = ()
    permutation: tuple[int, ...] = parameter("permutation")


class RefBlockOp(ViewOp):
    """The `block` of its `parent` at `indices`. Like a `Buffer`'s, it may overhang."""

    __slots__ = ()
    indices = operands_from(1)
    block: tuple[BlockDim, ...] = parameter("block")


def all_of(view: Value) -> Access:
    """The access to every element of `view`. That of `ref.at[index]` is an access to `ref`."""
    return view.producer.access if isinstance(view.producer, RefIndexOp) else Access.whole(view)


# Type rules. They take an op's operands apart for themselves, since they judge `Access`.


def check_index(operands: Sequence[Value], index: Index) -> tuple[tuple[Any, ...], list[Value]]:
    """The shape that `index` selects of the first operand, and the operands after the index's."""
    ref, *rest = operands
    require(ref.is_ref, "its first operand is no ref")
    require_same("the rank of its index", len(index.dims), ref.ndim)

    def take(shape: tuple[int, ...]) -> None:
        require(rest, "its index lacks an operand")
        value = rest.pop(0)
        require(not value.is_ref and value.dtype in (INT32, INT64), "an index is no int32")
        require_same("the shape of an index", value.shape, shape)

    sizes = []
    for dim in index.dims:
        if isinstance(dim, Gather):
            require(dim.indices is None, "an index array is no operand")
            take(index.array_shape)
            continue
        start, size, stride = _fields(dim)
        for field in (start, size):
            if field is None:
                take(())
            else:
                require(type(field) is int, "a static index is no Python int")
        require(stride > 0, "a stride is not positive")
        if isinstance(dim, Range):
            sizes.append(size)
    has_arrays = any(isinstance(dim, Gather) for dim in index.dims)
    require(has_arrays or not index.array_shape, "it has an array shape but no index array")
    require(0 <= index.array_position <= len(sizes), "its array position is out of range")
    sizes[index.array_position : index.array_position] = index.array_shape
    return tuple(sizes), rest


def _fields(dim: Point | Range) -> tuple[Any, Any, int]:
    return (dim.index, 1, 1) if isinstance(dim, Point) else (dim.start, dim.size, dim.stride)


def check_strictly(op: IndexedOp) -> None:
    """What holds until a target's own passes begin."""
    require(not isinstance(op.ref.producer, RefIndexOp), "its ref is a ref_index")
    for dim, length in zip(op.static_index.dims, op.ref.shape):
        if isinstance(dim, Gather) or op.is_masked:
            continue
        start, size, stride = _fields(dim)
        if None not in (start, size, length) and size:
            require(0 <= start < length - (size - 1) * stride, "an index is out of bounds")


def _check_access(op: AccessOp) -> None:
    shape, rest = check_index(op.operands, op.static_index)
    require(None not in shape, "it has a dynamic size")
    data = ArrayType(shape, op.ref.dtype)
    expected = [data] * op.num_values
    if op.is_masked:
        expected.append(ArrayType(shape, BOOL))
    if op.params["has_other"]:
        require(isinstance(op, LoadOp) and op.is_masked, "only a masked load has `other`")
        expected.append(data)
    require_same("its values and mask", types_of(rest), expected)
    require_same("results", types_of(op.results), [data] if op.fetches else [])


def require_a_ref(op: Op) -> None:
    require(len(op.results) == 1 and op.result.is_ref, "it gives no ref")


def _require_view(op: ViewOp, shape: Sequence[Any] | None = None, dtype: Any = None) -> None:
    """By default it may have any shape, and must have the dtype of its parent."""
    require_a_ref(op)
    require(op.parent.is_ref, "its first operand is no ref")
    shape = op.result.shape if shape is None else tuple(shape)
    dtype = op.parent.dtype if dtype is None else dtype
    require_same("its view", op.result.type, RefType(shape, dtype, op.parent.space))


def _check_index_view(op: RefIndexOp) -> None:
    shape, rest = check_index(op.operands, op.static_index)
    require(not rest, "it has operands beyond its index")
    _require_view(op, shape)


def _check_reshaped_view(op: ViewOp) -> None:
    _require_view(op)
    if None not in (*op.parent.shape, *op.result.shape):
        require_same("the number of elements", op.result.size, op.parent.size)


def _check_block_view(op: RefBlockOp) -> None:
    require_same("the ranks of its block", (len(op.block), len(op.indices)), (op.parent.ndim,) * 2)
    require(all(x.type in COUNTERS for x in op.indices), "a block index is no integer")
    _require_view(op, [dim.block_size for dim in op.block if not isinstance(dim, Squeezed)])


def _update_cost(op: AccessOp) -> Cost:
    elements = math.prod(op.static_index.shape)
    return Cost(elements, flops=elements)


def _access(name: str, op_class: type[Op], values: str, *traits: T, params: str = "") -> None:
    define(
        name,
        f"ref *index {values} [mask] [other]",
        *traits,
        op_class=op_class,
        params=f"{INDEX_PARAMS} {params}",
        notes="eviction_policy cache_modifier volatile what",
        check=_check_access,
        dimensions=unrelated,
        cost=_update_cost if T.UPDATE in traits else by_size,
        fold=never,
    )


_ref = functools.partial(define, dimensions=unrelated, cost=free, fold=never)

_access("load", LoadOp, "")
_access("store", StoreOp, "value", T.EFFECT)
_access("swap", SwapOp, "value", T.EFFECT)
_access("addupdate", AddUpdateOp, "value", T.EFFECT, T.UPDATE)
_access("atomic", AtomicOp, "value", T.EFFECT, T.UPDATE, T.ATOMIC, params="kind")
_access("atomic_cas", AtomicCasOp, "expected new", T.EFFECT, T.UPDATE, T.ATOMIC)
_ref("alloc", "", op_class=AllocOp, check=require_a_ref)
_ref("ref_index", "ref *index", op_class=RefIndexOp, params=INDEX_PARAMS, check=_check_index_view)
_ref("ref_reshape", "ref", op_class=RefReshapeOp, check=_check_reshaped_view)
_ref("ref_pad", "ref", op_class=RefPadOp, check=_require_view)
_ref("ref_block", "array *indices", op_class=RefBlockOp, params="block", check=_check_block_view)
_ref(
    "ref_bitcast",
    "ref",
    op_class=RefBitcastOp,
    check=lambda op: _require_view(op, dtype=op.result.dtype),
)
_ref(
    "ref_transpose",
    "ref",
    op_class=RefTransposeOp,
    params="permutation",
    check=lambda op: _require_view(op, permuted(op.parent.shape, op.permutation)),
)
