"""Builders of the ops of Triton's `tt` dialect.

jaxlib has no bindings for this dialect, so each op is built as an unregistered one, from its name,
operands, attributes and types. It prints in MLIR's generic form, which both compilers parse.
MLIR cannot infer or check their types, so each builder here works out those of its results.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from .bindings import ir

Value = Any  # An `ir.Value`, whose stubs differ between versions of jaxlib.


class Precision(enum.IntEnum):
    """How a dot multiplies float32 operands."""

    TF32 = 0
    TF32X3 = 1
    IEEE = 2


# The numbers that stand for these words in the IR.
_UPDATES = {"and": 1, "or": 2, "xor": 3, "add": 4, "fadd": 5}
_UPDATES |= {"max": 6, "min": 7, "umax": 8, "umin": 9, "xchg": 10}
_CACHE_MODIFIERS = {"none": 1, "ca": 2, "cg": 3, "cv": 7}
_EVICTION_POLICIES = {"evict_normal": 1, "evict_first": 2, "evict_last": 3}
_ACQUIRE_AND_RELEASE_ON_THE_GPU = {"sem": 4, "scope": 1}
_TO_NEAREST_EVEN = 1


def attribute(value: Any) -> ir.Attribute:
    """The attribute for a bool, a 32-bit integer, a string, or a tuple of such integers."""
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(32), int(value))
    if isinstance(value, str):
        return ir.StringAttr.get(value.encode(errors="backslashreplace"))
    return ir.DenseI32ArrayAttr.get(list(value)) if isinstance(value, tuple) else value


def _op(
    name: str,
    results: Sequence[ir.Type],
    operands: Sequence[Value | None],
    regions: int = 0,
    /,
    **attributes: Any,
) -> Any:
    return ir.Operation.create(
        f"tt.{name}",
        list(results),
        [operand for operand in operands if operand is not None],
        {key: attribute(value) for key, value in attributes.items()},
        regions=regions,
    )


# Types


def shape_of(value: Value) -> tuple[int, ...]:
    type_ = value.type
    return tuple(type_.shape) if isinstance(type_, ir.RankedTensorType) else ()


def element_of(value: Value) -> Any:
    type_ = value.type
    return type_.element_type if isinstance(type_, ir.RankedTensorType) else type_


def tensor_or_scalar(element: ir.Type, shape: Sequence[int]) -> ir.Type:
    return ir.RankedTensorType.get(list(shape), element) if shape else element


def _reshaped(value: Value, shape: Sequence[int]) -> ir.Type:
    return tensor_or_scalar(element_of(value), shape)


def pointer_to(element: ir.Type) -> ir.Type:
    """The type of a pointer into global memory."""
    return ir.OpaqueType.get("tt", f"ptr<{element}>")


def _pointee(pointers: Value) -> ir.Type:
    spelling = ir.OpaqueType(element_of(pointers)).data
    return ir.Type.parse(spelling.removeprefix("ptr<").removesuffix(">"))


# The function, and a program's place in the grid


def function(name: str, parameters: Sequence[ir.Type], alignment: int) -> ir.Block:
    """Makes a kernel whose pointers have `alignment` in bytes, and returns its empty body."""
    aligned = ir.DictAttr.get({"tt.divisibility": attribute(alignment)})
    attributes = {
        "sym_name": name,
        "sym_visibility": "public",
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(list(parameters), [])),
        "arg_attrs": ir.ArrayAttr.get([aligned] * len(parameters)),
    }
    return _op("func", [], [], 1, **attributes).regions[0].blocks.append(*parameters)


def return_() -> None:
    _op("return", [], [])


def get_program_id(axis: int) -> Value:
    return _op("get_program_id", [ir.IntegerType.get_signless(32)], [], axis=axis).result


# Making and moving elements


def make_range(size: int) -> Value:
    type_ = tensor_or_scalar(ir.IntegerType.get_signless(32), [size])
    return _op("make_range", [type_], [], start=0, end=size).result


def splat(scalar: Value, shape: Sequence[int]) -> Value:
    return _op("splat", [_reshaped(scalar, shape)], [scalar]).result


def unsplat(tensor: Value) -> Value:
    """The only element of a tensor."""
    return _op("unsplat", [element_of(tensor)], [tensor]).result


def broadcast(tensor: Value, shape: Sequence[int]) -> Value:
    return _op("broadcast", [_reshaped(tensor, shape)], [tensor]).result


def expand_dims(tensor: Value, axis: int) -> Value:
    old = shape_of(tensor)
    type_ = _reshaped(tensor, (*old[:axis], 1, *old[axis:]))
    return _op("expand_dims", [type_], [tensor], axis=axis).result


def reshape(tensor: Value, shape: Sequence[int]) -> Value:
    return _op("reshape", [_reshaped(tensor, shape)], [tensor]).result


def trans(tensor: Value, order: Sequence[int]) -> Value:
    old = shape_of(tensor)
    type_ = _reshaped(tensor, [old[axis] for axis in order])
    return _op("trans", [type_], [tensor], order=tuple(map(int, order))).result


def join(first: Value, second: Value) -> Value:
    """Stacks two tensors along a new last axis."""
    return _op("join", [_reshaped(first, (*shape_of(first), 2))], [first, second]).result


def split(tensor: Value) -> list[Value]:
    """Undoes `join`."""
    return list(_op("split", [_reshaped(tensor, shape_of(tensor)[:-1])] * 2, [tensor]).results)


def gather(source: Value, indices: Value, axis: int) -> Value:
    type_ = _reshaped(source, shape_of(indices))
    return _op("gather", [type_], [source, indices], axis=int(axis)).result


# Computing


def bitcast(type_: ir.Type, value: Value) -> Value:
    return _op("bitcast", [type_], [value]).result


def extend_float8(type_: ir.Type, value: Value) -> Value:
    return _op("fp_to_fp", [type_], [value]).result


def round_to_float8(type_: ir.Type, value: Value) -> Value:
    """Rounds to the nearest number, and saturates."""
    return _op("fp_to_fp", [type_], [value], rounding=_TO_NEAREST_EVEN).result


def call_library(type_: ir.Type, symbol: str, operands: Sequence[Value]) -> Value:
    """Applies a function of libdevice or ocml to each element."""
    attributes = {"libname": "", "libpath": "", "symbol": symbol, "pure": True}
    return _op("extern_elementwise", [type_], operands, **attributes).result


def inline_assembly(
    types: Sequence[ir.Type],
    operands: Sequence[Value],
    text: str,
    constraints: str,
    pack: int = 1,
    is_pure: bool = True,
) -> list[Value]:
    """Runs `text` on `pack` elements at a time."""
    attributes = {"asm_string": text, "constraints": constraints, "packed_element": int(pack)}
    return list(_op("elementwise_inline_asm", types, operands, **attributes, pure=is_pure).results)


def dot(x: Value, y: Value, accumulator: Value, precision: Precision) -> Value:
    attributes = {"inputPrecision": precision, "maxNumImpreciseAcc": 0}
    return _op("dot", [accumulator.type], [x, y, accumulator], **attributes).result


def reduce(tensors: Sequence[Value], axis: int) -> Any:
    """A `tt.reduce` op, whose region is still empty."""
    old = shape_of(tensors[0])
    types = [_reshaped(tensor, old[:axis] + old[axis + 1 :]) for tensor in tensors]
    return _op("reduce", types, tensors, 1, axis=int(axis))


def scan(tensors: Sequence[Value], axis: int, reverse: bool) -> Any:
    """A `tt.scan` op, whose region is still empty."""
    return _op("scan", [x.type for x in tensors], tensors, 1, axis=int(axis), reverse=bool(reverse))


def end_combiner(op: Any, results: Sequence[Value]) -> None:
    """Ends the region of a `reduce` or a `scan`."""
    _op(f"{op.name.removeprefix('tt.')}.return", [], results)


# Memory


def addptr(pointers: Value, offsets: Value) -> Value:
    return _op("addptr", [pointers.type], [pointers, offsets]).result


def cache_hints(modifier: str, eviction: str, as_one_policy: bool) -> dict[str, Any]:
    """The attributes of a load or a store. Newer compilers take both hints as one policy."""
    if not as_one_policy:
        return {"cache": _CACHE_MODIFIERS[modifier], "evict": _EVICTION_POLICIES[eviction]}
    policy = f"#tt.cache_policy<cache_modifier = {modifier}, eviction_policy = {eviction}>"
    return {"cachePolicy": ir.Attribute.parse(policy)}


def load(
    pointers: Value,
    mask: Value | None = None,
    other: Value | None = None,
    is_volatile: bool = False,
    hints: Mapping[str, Any] = {},
) -> Value:
    operands = pointers, mask, other
    type_ = tensor_or_scalar(_pointee(pointers), shape_of(pointers))
    given = tuple(int(operand is not None) for operand in operands)
    attributes = {"isVolatile": bool(is_volatile), "operandSegmentSizes": given, **hints}
    return _op("load", [type_], operands, **attributes).result


def store(pointers: Value, value: Value, mask: Value | None, hints: Mapping[str, Any]) -> None:
    _op("store", [], [pointers, value, mask], **hints)


def atomic_rmw(update: str, pointers: Value, value: Value, mask: Value | None) -> Value:
    attributes = {"atomic_rmw_op": _UPDATES[update], **_ACQUIRE_AND_RELEASE_ON_THE_GPU}
    return _op("atomic_rmw", [value.type], [pointers, value, mask], **attributes).result


def atomic_cas(pointers: Value, expected: Value, new: Value) -> Value:
    operands = pointers, expected, new
    return _op("atomic_cas", [new.type], operands, **_ACQUIRE_AND_RELEASE_ON_THE_GPU).result


# Debugging


def print_(prefix: str, values: Sequence[Value], are_signed: Sequence[bool]) -> None:
    _op("print", [], values, prefix=prefix, hex=False, isSigned=tuple(map(int, are_signed)))


def assert_(condition: Value, message: str) -> None:
    _op("assert", [], [condition], message=message)
