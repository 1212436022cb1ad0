"""Walks a kernel of native ops, and gives their emitters what they have in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core import compat
from ..core.location import Location
from ..lowering.emission import emit_op
from ..lowering.ir import Kernel, Op, RefType, Region, Value
from .bindings import arith, ir, tpu, vector
from .capabilities import NARROW_FLOATS, as_bits, carrier
from .chips import TpuInfo
from .scalar_memory import held_as_bits, holder
from .shapes import can_reshape

_SPACES = {"default": "vmem", "semaphore": "semaphore_mem"}
# The level of detail at which a profile shows a kernel's own regions.
_TRACE_LEVEL = 10
# For each width, a float whose bitcast from an integer is free.
_FLOATS = {32: "f32", 16: "bf16", 8: "f8E5M2"}


@dataclasses.dataclass(frozen=True)
class Ref:
    """A memref. `hidden` are its axes of size 1 that the kernel does not see."""

    memref: ir.Value
    hidden: tuple[int, ...] = ()

    def spread(self, visible: Sequence[Any], filler: Any) -> list[Any]:
        """Extends an entry for each of the kernel's axes to one for each of the memref's."""
        entries = list(visible)
        for axis in self.hidden:
            entries.insert(axis, filler)
        return entries


class Emitter:
    """The `context` of a native rule.

    Arrays are MLIR vectors, or scalars if they have no dimensions, and refs are `Ref`s. A scalar
    float of fewer than 32 bits is an integer of the same width, which holds its bits.

    Attributes:
        kernel: the prepared kernel.
        info: the chip.
        program_ids: the position on each axis of the grid.
    """

    def __init__(self, kernel: Kernel, info: TpuInfo) -> None:
        self.kernel, self.info = kernel, info
        self.program_ids: Sequence[ir.Value] = ()
        self.values: dict[Value, Any] = {}
        # For a vector that was made by transposing a column, that column.
        self._columns: dict[ir.Value, ir.Value] = {}
        self._constants: dict[Any, ir.Value] = {}
        self._scopes: tuple[str, ...] = ()
        self._held_as_bits = held_as_bits(kernel)
        self.element = functools.cache(_element_type)
        self.location = functools.cache(_location)

    def region(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        """Emits a region's ops at the insertion point, and returns its results."""
        values = self.values
        values.update(zip(region.args, arguments, strict=True))
        outer = self._scopes
        for op in region.ops:
            operands = [values[x] for x in op.operands]
            with self.location(op.location):
                if op.location and _takes_time(op):
                    self._enter(outer + op.location.scopes[len(outer) :])
                results = emit_op(self, op, operands, "the TPU", self.type_of)
            values.update(zip(op.results, results, strict=True))
        self._enter(outer)
        return [values[result] for result in region.results]

    def _enter(self, scopes: tuple[str, ...]) -> None:
        """Closes and opens regions of the profile, until just `scopes` are open."""
        while self._scopes != scopes[: len(self._scopes)]:
            tpu.trace_stop()
            self._scopes = self._scopes[:-1]
        for name in scopes[len(self._scopes) :]:
            tpu.trace_start(message=name, level=_TRACE_LEVEL)
        self._scopes = scopes

    def type(self, shape: Sequence[int], dtype: Any) -> ir.Type:
        dtype = np.dtype(dtype)
        if shape:
            return ir.VectorType.get(list(shape), self.element(dtype))
        return self.element(as_bits(dtype) if dtype in NARROW_FLOATS else dtype)

    def type_of(self, value: Value) -> ir.Type:
        return self.type(value.shape, value.dtype)

    def stored(self, ref: Value) -> RefType:
        """The type of `ref`, with the dtype in which its memref holds the elements."""
        assert isinstance(ref.type, RefType)
        dtype = as_bits(ref.dtype) if holder(ref) in self._held_as_bits else carrier(ref.dtype)
        return dataclasses.replace(ref.type, dtype=dtype)

    def memref_type(self, ref: RefType, shape: Sequence[int | None]) -> ir.Type:
        """The type of a memref that has the space and elements of `ref`."""
        element = self.element(carrier(ref.dtype))
        if ref.space == "semaphore":
            is_dma = ref.dtype == np.uint32
            element = ir.Type.parse("!tpu.dma_semaphore" if is_dma else "!tpu.semaphore")
        space = ir.Attribute.parse(f"#tpu.memory_space<{_SPACES.get(ref.space, ref.space)}>")
        sizes = [ir.ShapedType.get_dynamic_size() if size is None else size for size in shape]
        return ir.MemRefType.get(sizes, element, memory_space=space)

    def constant(self, number: Any, dtype: Any = np.int32, shape: Sequence[int] = ()) -> ir.Value:
        """A scalar, or a vector of one repeated number. Each is made once in a block."""
        array = np.asarray(number, dtype)
        key = ir.InsertionPoint.current.block, array.dtype, array.tobytes(), tuple(shape)
        if key not in self._constants:
            self._constants[key] = self._new_constant(array, shape)
        return self._constants[key]

    def _new_constant(self, array: np.ndarray, shape: Sequence[int]) -> ir.Value:
        if shape and array.dtype in NARROW_FLOATS and array != array:
            # A Python float would not keep the payload of a NaN.
            pattern = self._new_constant(array.view(as_bits(array.dtype)), shape)
            return self.relabel(pattern, array.dtype)
        element = self.element(array.dtype) if shape else self.type((), array.dtype)
        attribute: ir.Attribute
        if isinstance(element, ir.IntegerType):
            width = element.width
            code = int(array.view(f"u{array.itemsize}")) % 2**width
            signed = code - 2**width if code >= 2 ** (width - 1) else code
            attribute = ir.IntegerAttr.get(element, signed)
        else:
            attribute = ir.FloatAttr.get(element, float(array))
        type_ = self.type(shape, array.dtype)
        if shape:
            attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
        return arith.constant(type_, attribute)

    def relabel(self, value: ir.Value, dtype: np.dtype) -> ir.Value:
        """The same bits as another dtype of the same width."""
        is_vector = isinstance(value.type, ir.VectorType)
        type_ = self.type(ir.VectorType(value.type).shape if is_vector else (), dtype)
        if type_ == value.type:
            return value
        return (tpu.bitcast if is_vector else arith.bitcast)(type_, value)

    def opaque(self, value: ir.Value) -> ir.Value:
        """Hides a value behind ops that cost nothing.

        MLIR merges neighbouring ops, at times into one that libtpu cannot compile.
        """
        type_: Any = value.type
        if isinstance(type_, ir.VectorType):
            element: Any = type_.element_type
            is_integer = isinstance(element, ir.IntegerType)
            if (name := _FLOATS.get(element.width) if is_integer else f"i{element.width}") is None:
                return value
            other = ir.Type.parse(name)
            return tpu.bitcast(type_, tpu.bitcast(ir.VectorType.get(type_.shape, other), value))
        region = tpu.RegionOp([type_])
        with ir.InsertionPoint(region.body):
            tpu.yield_([value])
        return region.results[0]

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshapes a vector, apart from any reshapes before it that libtpu could not merge."""
        type_, shape = ir.VectorType(value.type), list(shape)
        if type_.shape == shape:
            return value
        if self.info.generation < 5 and type_.shape[-1] == 1 != shape[-1]:
            return self._column_to_row(self.reshape(value, [*shape, 1]))
        if value in self._columns and shape[-1] == 1:
            return self.reshape(self._columns[value], shape)
        source: Any = value
        while getattr(source.owner, "name", "") == "vector.shape_cast":
            source = source.owner.operands[0]
        width = type_.element_type.width  # type: ignore[attr-defined]
        if source != value and not can_reshape(tuple(source.type.shape), tuple(shape), width):
            value = self.opaque(value)
        return vector.shape_cast(ir.VectorType.get(shape, type_.element_type), value)

    def _column_to_row(self, column: ir.Value) -> ir.Value:
        """Before v5, only a transposition moves elements from sublanes to lanes."""
        type_ = ir.VectorType(column.type)
        *batch, size, _ = type_.shape
        order = [*range(len(batch)), len(batch) + 1, len(batch)]
        row = tpu.transpose(ir.VectorType.get([*batch, 1, size], type_.element_type), column, order)
        row = self.reshape(row, [*batch, size])
        self._columns[row] = column
        return row

    def widen(self, value: ir.Value, shape: Sequence[int], dtype: np.dtype) -> ir.Value:
        """A value's bits in a word, which is all that the scalar unit and control flow can hold."""
        word = self.type(shape, word_of(dtype))
        if word == value.type:
            return value
        if dtype in NARROW_FLOATS:
            value = self.relabel(value, as_bits(dtype))
        wide = arith.extui(word, value)
        return wide if shape or dtype == np.bool_ else self.opaque(wide)

    def narrow(self, value: ir.Value, shape: Sequence[int], dtype: np.dtype) -> ir.Value:
        """The inverse of `widen`."""
        type_ = self.type(shape, dtype)
        if type_ == value.type:
            return value
        if dtype == np.bool_:
            return arith.cmpi(arith.CmpIPredicate.ne, value, self.constant(0, np.int32, shape))
        return self.relabel(arith.trunci(self.type(shape, as_bits(dtype)), value), dtype)


def _takes_time(op: Op) -> bool:
    """Passes move and share scalars and constants, which would chop a profile's regions up."""
    is_array = any(x.ndim and not x.is_ref and x.constant is None for x in op.results)
    return is_array or op.effectful or bool(op.regions)


def is_extension(value: ir.Value) -> bool:
    """Whether an op that widens integers made `value`."""
    return getattr(value.owner, "name", "") in ("arith.extsi", "arith.extui")


def word_of(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32 if dtype == np.float32 else np.int32)


def _element_type(dtype: np.dtype) -> ir.Type:
    if dtype == np.bool_:
        return ir.IntegerType.get_signless(1)
    if jnp.issubdtype(carrier(dtype), jnp.integer):
        return ir.IntegerType.get_signless(jnp.iinfo(carrier(dtype)).bits)
    return compat.dtype_to_ir_type(dtype)


def _location(location: Location | None) -> ir.Location:
    if location is None:
        return ir.Location.unknown()
    line = ir.Location.file(location.file, location.line, 0)
    return ir.Location.name(location.function or "kernel", line)
