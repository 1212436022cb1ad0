"""Copies an MLIR module into plain Python data, which outlives its context and is fast to read."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir

from ...core.location import Location
from .bits import is_float, reinterpret, wrap

_DTYPE_NAMES = {
    "i1": "bool",
    "index": "int64",
    **{f"i{width}": f"int{width}" for width in (2, 4, 8, 16, 32, 64)},
    **{f"f{width}": f"float{width}" for width in (16, 32, 64)},
    "bf16": "bfloat16",
}


@dataclasses.dataclass(frozen=True)
class Type:
    """`dtype` is None unless the elements are numbers; `element` is their MLIR spelling."""

    kind: str  # "scalar" (anything unshaped), "tensor", "vector" or "memref"
    shape: tuple[int, ...]  # -1 for a dynamic size
    element: str
    dtype: Any
    memory_space: str | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Block:
    """A region's only block. Values are numbered slots, and the last op is the terminator."""

    arguments: tuple[int, ...]
    argument_types: tuple[Type, ...]
    ops: tuple[Op, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """Attributes are Python data where MLIR has a built-in kind for them, and text otherwise."""

    name: str
    number: int  # From 1, unique in the module.
    operands: tuple[int, ...]
    results: tuple[int, ...]
    operand_types: tuple[Type, ...]
    result_types: tuple[Type, ...]
    attributes: Mapping[str, Any]
    regions: tuple[Block | None, ...]  # None for an empty region
    location: Location | None

    @property
    def type(self) -> Type:
        return self.result_types[0]


@dataclasses.dataclass(frozen=True, eq=False)
class Module:
    attributes: Mapping[str, Any]
    functions: Mapping[str, Op]
    slot_counts: Mapping[str, int]  # How many values each function defines.
    locations: Mapping[int, Location | None]  # By `Op.number`.


def walk(op: Op) -> Iterator[Op]:
    """An op and all the ops inside it."""
    yield op
    for block in filter(None, op.regions):
        for inner in block.ops:
            yield from walk(inner)


def parse(module: ir.Module) -> Module:
    reader = _Reader()
    functions, slot_counts = {}, {}
    for view in module.body.operations:
        reader.slots = {}
        function = reader.op(view.operation)
        name = function.attributes.get("sym_name", "")
        functions[name], slot_counts[name] = function, len(reader.slots)
    return Module(_attributes(module.operation), functions, slot_counts, reader.locations)


class _Reader:
    def __init__(self) -> None:
        self.slots: dict[ir.Value, tuple[int, Type]] = {}
        self.locations: dict[int, Location | None] = {}
        self.type = functools.cache(_type)

    def define(self, values: Any) -> tuple[tuple[int, ...], tuple[Type, ...]]:
        for value in values:
            self.slots[value] = len(self.slots), self.type(value.type)
        return self.look_up(values)

    def look_up(self, values: Any) -> tuple[tuple[int, ...], tuple[Type, ...]]:
        known = [self.slots[value] for value in values]
        return tuple(slot for slot, _ in known), tuple(type_ for _, type_ in known)

    def op(self, operation: Any) -> Op:
        number = len(self.locations) + 1
        location = self.locations[number] = _location(operation.location)
        operands, operand_types = self.look_up(operation.operands)
        regions = tuple(self.region(region) for region in operation.regions)
        results, result_types = self.define(operation.results)
        attributes = _attributes(operation)
        return Op(
            operation.name,
            number,
            operands,
            results,
            operand_types,
            result_types,
            attributes,
            regions,
            location,
        )

    def region(self, region: ir.Region) -> Block | None:
        # A branch to a further block is an op that no handler models, so those are never reached.
        if not len(region.blocks):
            return None
        block = region.blocks[0]
        arguments, types = self.define(block.arguments)
        return Block(arguments, types, tuple(self.op(view.operation) for view in block.operations))


def element_dtype(spelling: str) -> Any:
    """The NumPy dtype that holds an MLIR element type, or None."""
    if narrow_float := re.fullmatch(r"f(\d)(E\dM\d\w*)", spelling):
        name = f"float{narrow_float[1]}_{narrow_float[2].lower()}"
    else:
        name = _DTYPE_NAMES.get(re.sub(r"^[su](?=i\d)", "", spelling), "")
    return np.dtype(getattr(jnp, name)) if hasattr(jnp, name) else None


def _type(type_: Any) -> Type:
    kinds = {ir.RankedTensorType: "tensor", ir.VectorType: "vector", ir.MemRefType: "memref"}
    kind = kinds.get(type(type_))
    if kind is None:
        return Type("scalar", (), str(type_), element_dtype(str(type_)))
    element = str(type_.element_type)
    space = type_.memory_space if kind == "memref" else None
    shape = tuple(max(size, -1) for size in type_.shape)
    return Type(kind, shape, element, element_dtype(element), None if space is None else str(space))


def _attributes(operation: Any) -> dict[str, Any]:
    return {name: _attribute(operation.attributes[name]) for name in operation.attributes}


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, (ir.BoolAttr, ir.IntegerAttr, ir.FloatAttr, ir.FlatSymbolRefAttr)):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.UnitAttr):
        return True
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(_attribute(element) for element in attribute)
    if isinstance(attribute, (ir.DenseBoolArrayAttr, ir.DenseI32ArrayAttr, ir.DenseI64ArrayAttr)):
        return tuple(attribute)
    if isinstance(attribute, ir.DictAttr):
        entries = (attribute[index] for index in range(len(attribute)))
        return {entry.name: _attribute(entry.attr) for entry in entries}
    if isinstance(attribute, ir.DenseElementsAttr):
        return _dense(attribute)
    return str(attribute)


def from_number(number: Any, dtype: np.dtype) -> np.ndarray:
    """The value of an integer or float attribute, as a 0-d array."""
    if is_float(dtype):
        return np.array(number, np.float64).astype(dtype)
    return wrap(np.array(int(number) % 2**64, np.uint64), dtype)


def _dense(attribute: Any) -> np.ndarray:
    type_ = _type(attribute.type)
    if attribute.is_splat:
        element = from_number(_attribute(attribute.get_splat_value()), type_.dtype)
        return np.broadcast_to(element, type_.shape)
    if type_.dtype.kind in "bif" and type_.dtype.isbuiltin == 1:
        return np.array(attribute).astype(type_.dtype).reshape(type_.shape)
    return _dense_from_text(str(attribute), type_.dtype).reshape(type_.shape)


def _dense_from_text(text: str, dtype: np.dtype) -> np.ndarray:
    """The bindings give no other access to the elements of a type that NumPy lacks."""
    body = text[text.index("<") + 1 : text.index(">")]
    storage = np.dtype(f"u{dtype.itemsize}")
    if body.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(body[3:-1]), storage).view(dtype)

    def element(word: str) -> np.ndarray:
        if word.startswith("0x"):
            return reinterpret(np.array(int(word, 16), storage), dtype)
        return from_number(float(word), dtype)

    return np.stack([element(word) for word in re.findall(r"[^\s,\[\]]+", body)])


def _location(location: Any, function: str = "") -> Location | None:
    """The innermost source line in a location."""
    if isinstance(location, ir.FileLineColLoc):
        return Location(location.filename, location.start_line, function)
    if isinstance(location, ir.NameLoc):
        return _location(location.child_loc, location.name_str)
    if isinstance(location, ir.CallSiteLoc):
        return _location(location.callee, function)
    if isinstance(location, ir.FusedLoc):
        return next(filter(None, map(_location, location.locations)), None)
    return None
