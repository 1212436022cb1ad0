"""The types of accesses, views, copies and semaphores."""

from __future__ import annotations

from typing import Any

from ....core.specs import Squeezed
from ..definition import Trait
from ..indexing import Gather, Point, Range
from ..nodes import ArrayType, Op, RefType, Value
from .requirements import (
    BOOL,
    COUNTERS,
    INT32,
    INT64,
    WORD,
    checks,
    permuted,
    require,
    require_same,
    types_of,
)


def _indexed(op: Op) -> tuple[tuple[Any, ...], list[Value]]:
    """The shape that the index of `op` selects, and the operands that follow the index's."""
    (ref, *rest), index = op.operands, op.params["index"]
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


def check_strictly(op: Op) -> None:
    ref = op.operands[0]
    require(not ref.producer or ref.producer.name != "ref_index", "its ref is a ref_index")
    for dim, length in zip(op.params["index"].dims, ref.shape):
        if isinstance(dim, Gather) or op.params["masked"]:
            continue
        start, size, stride = _fields(dim)
        if None not in (start, size, length) and size:
            require(0 <= start < length - (size - 1) * stride, "an index is out of bounds")


@checks(Trait.ACCESS)
def _access(op: Op) -> None:
    shape, rest = _indexed(op)
    require(None not in shape, "it has a dynamic size")
    data = ArrayType(shape, op.operands[0].dtype)
    expected = [data] * {"load": 0, "atomic_cas": 2}.get(op.name, 1)
    if op.params["masked"]:
        expected.append(ArrayType(shape, BOOL))
    if op.params["has_other"]:
        require(op.name == "load" and op.params["masked"], "only a masked load has `other`")
        expected.append(data)
    require_same("its values and mask", types_of(rest), expected)
    require_same("results", types_of(op.results), [data] if op.has(Trait.FETCHES) else [])


@checks("alloc get_barrier_semaphore", Trait.VIEW)
def _makes_a_ref(op: Op) -> None:
    require(len(op.results) == 1 and op.result.is_ref, "it gives no ref")


@checks(Trait.VIEW)
def _view(op: Op) -> None:
    ref, view = op.operands[0], op.result
    require(ref.is_ref, "its first operand is no ref")
    shape = view.shape
    if op.name == "ref_index":
        shape, rest = _indexed(op)
        require(not rest, "it has operands beyond its index")
    elif op.name == "ref_block":
        block = op.params["block"]
        require_same("the ranks of its block", (len(block), len(op.operands) - 1), (ref.ndim,) * 2)
        require(all(x.type in COUNTERS for x in op.operands[1:]), "a block index is no integer")
        shape = tuple(dim.block_size for dim in block if not isinstance(dim, Squeezed))
    elif op.name == "ref_transpose":
        shape = permuted(ref.shape, op.params["permutation"])
    elif op.name == "ref_reshape" and None not in (*ref.shape, *shape):
        require_same("the number of elements", view.size, ref.size)
    dtype = view.dtype if op.name == "ref_bitcast" else ref.dtype
    require_same("its view", view.type, RefType(shape, dtype, ref.space))


@checks(Trait.SYNC)
def _sync(op: Op) -> None:
    names = [
        name.strip("[]")
        for name in op.definition.operands
        if name[0] != "[" or op.params[f"has_{name.strip('[]')}"]
    ]
    require_same("the number of operands", len(op.operands), len(names))
    for name, value in zip(names, op.operands):
        if name.endswith("sem"):
            require_same(f"the space of {name}", value.space, "semaphore")
        elif name in ("src", "dst"):
            require(value.is_ref, f"{name} is no ref")
        else:
            require_same(name, value.type, WORD)
