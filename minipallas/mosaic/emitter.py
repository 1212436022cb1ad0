"""Walks a kernel of native ops, and gives their emitters what they have in common."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from ..core.location import Location
from ..lowering.ir import Kernel, RefType, Region, Value
from ..lowering.table import Native
from .bindings import arith, ir, tpu, vector
from .capabilities import carrier
from .chips import TpuInfo
from .shapes import can_reshape

_SPACES = {"default": "vmem", "semaphore": "semaphore_mem"}
# For each width, two types between which a bitcast is free.
_TWINS = {"i32": "f32", "f32": "i32", "i16": "bf16", "bf16": "i16"}


@dataclasses.dataclass(frozen=True)
class Ref:
    """A memref. `hidden` are its axes of size 1 that the kernel does not see."""

    memref: ir.Value
    hidden: tuple[int, ...] = ()

    def spread(self, visible: Sequence[Any], filler: Any) -> list[Any]:
        """One entry for each axis of the memref, from one for each of the kernel's."""
        entries = list(visible)
        for axis in self.hidden:
            entries.insert(axis, filler)
        return entries


class Emitter:
    """The `context` of a native rule.

    Arrays are MLIR vectors, or scalars if they have no dimensions, and refs are `Ref`s.

    Attributes:
        kernel: the prepared kernel.
        info: the chip.
        program_ids: the position on each axis of the grid.
    """

    def __init__(self, kernel: Kernel, info: TpuInfo) -> None:
        self.kernel, self.info = kernel, info
        self.program_ids: Sequence[ir.Value] = ()
        self.values: dict[Value, Any] = {}
        self._element = functools.cache(_element_type)
        self.location = functools.cache(_location)

    def region(self, region: Region, arguments: Sequence[Any] = ()) -> list[Any]:
        """Emits a region's ops at the insertion point, and returns its results."""
        values = self.values
        values.update(zip(region.args, arguments, strict=True))
        for op in region.ops:
            assert op.rule is not None
            assert isinstance(op.rule.action, Native)
            with self.location(op.location):
                results = op.rule.action.emit(self, op, *[values[x] for x in op.operands])
            if op.results:
                many = not isinstance(results, ir.Value | Ref)
                values.update(zip(op.results, results if many else [results], strict=True))
        return [values[result] for result in region.results]

    def type(self, shape: Sequence[int], dtype: Any) -> ir.Type:
        element = self._element(np.dtype(dtype))
        return ir.VectorType.get(list(shape), element) if shape else element

    def type_of(self, value: Value) -> ir.Type:
        return self.type(value.shape, value.dtype)

    def memref_type(self, ref: RefType, shape: Sequence[int | None]) -> ir.Type:
        """The type of a memref that has the space and elements of `ref`."""
        element = self._element(carrier(ref.dtype))
        if ref.space == "semaphore":
            is_dma = ref.dtype == np.uint32
            element = ir.Type.parse("!tpu.dma_semaphore" if is_dma else "!tpu.semaphore")
        space = ir.Attribute.parse(f"#tpu.memory_space<{_SPACES.get(ref.space, ref.space)}>")
        sizes = [ir.ShapedType.get_dynamic_size() if size is None else size for size in shape]
        return ir.MemRefType.get(sizes, element, memory_space=space)

    def constant(self, number: Any, dtype: Any = np.int32, shape: Sequence[int] = ()) -> ir.Value:
        """A scalar, or a vector of one repeated number."""
        element, array = self._element(np.dtype(dtype)), np.asarray(number, dtype)
        attribute: ir.Attribute
        if isinstance(element, ir.IntegerType):
            width = element.width
            pattern = int(array.view(f"u{array.itemsize}")) % 2**width
            attribute = ir.IntegerAttr.get(element, pattern - (pattern >> width - 1 << width))
        else:
            attribute = ir.FloatAttr.get(element, float(array))
        type_ = self.type(shape, dtype)
        if shape:
            attribute = ir.DenseElementsAttr.get_splat(type_, attribute)
        return arith.constant(type_, attribute)

    def reshape(self, value: ir.Value, shape: Sequence[int]) -> ir.Value:
        """Reshapes a vector.

        libtpu merges consecutive reshapes, and may then be unable to do the merged one. Two
        bitcasts, which cost nothing, keep them apart.
        """
        type_: Any = value.type
        if tuple(type_.shape) == tuple(shape):
            return value
        element, source = type_.element_type, value
        while getattr(source.owner, "name", "") == "vector.shape_cast":
            source = source.owner.operands[0]  # type: ignore[union-attr]
        first = tuple(ir.VectorType(source.type).shape)
        if source != value and str(element) in _TWINS:
            if not can_reshape(first, tuple(shape), element.width):
                twin = ir.VectorType.get(type_.shape, ir.Type.parse(_TWINS[str(element)]))
                value = tpu.bitcast(type_, tpu.bitcast(twin, value))
        return vector.shape_cast(ir.VectorType.get(list(shape), element), value)

    def to_words(self, value: ir.Value, like: Value) -> ir.Value:
        """Booleans as int32, which is how memory and control flow must hold them."""
        if like.dtype != np.bool_:
            return value
        return arith.extui(self.type(like.shape, np.int32), value)

    def from_words(self, value: ir.Value, like: Value) -> ir.Value:
        if like.dtype != np.bool_:
            return value
        return arith.cmpi(arith.CmpIPredicate.ne, value, self.constant(0, np.int32, like.shape))


def _element_type(dtype: np.dtype) -> ir.Type:
    if dtype == np.bool_:
        return ir.IntegerType.get_signless(1)
    if jnp.issubdtype(carrier(dtype), jnp.integer):
        return ir.IntegerType.get_signless(jnp.iinfo(carrier(dtype)).bits)
    return mlir.dtype_to_ir_type(dtype)


def _location(location: Location | None) -> ir.Location:
    if location is None:
        return ir.Location.unknown()
    line = ir.Location.file(location.file, location.line, 0)
    return ir.Location.name(location.function or "kernel", line)
