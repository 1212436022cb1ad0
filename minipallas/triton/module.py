"""Emits a legalised kernel as a Triton module."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

from ..core.location import Location
from ..lowering.emission import emit_op
from ..lowering.ir import Buffer, Kernel, RefBitcastOp, Region, Value
from . import builder as b
from . import dialect as tt
from .addressing import Extent, Position, Ref, block_ref, pointer_type, position_of, window
from .bindings import arith, ir, scf
from .capabilities import FOUR_BITS
from .grid import WORKER, LaunchGrid, unravel
from .hardware import Gpu
from .payload import ALIGNMENT
from .signature import Signature
from .visibility import barrier, expose, keep_in_order

# Words of PTX, and symbols that the compilers put beside the kernel.
_RESERVED_NAME = re.compile(
    r"WARP_SZ|function_name|inlined_at|global_smem|vprintf|(printf|assert)[A-Z][a-z]+_\d+"
)


def function_name(kernel: Kernel) -> str:
    """PTX allows fewer names than Python does."""
    name = re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
    return name if name[:1].isalpha() and not _RESERVED_NAME.fullmatch(name) else f"kernel_{name}"


def build_module(kernel: Kernel, signature: Signature, target: Gpu) -> ir.Module:
    """Needs a context from `bindings.new_context`."""
    context = Context(kernel, signature, target)
    types = [pointer_type(parameter.dtype) for parameter in signature.parameters]
    with context.location(kernel.location):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            entry = tt.function(function_name(kernel), types, ALIGNMENT)
        with ir.InsertionPoint(entry):
            context.emit_kernel(list(entry.arguments))
            tt.return_()
    return module


class Context:
    """The first argument of every emitter. `target` and `emit_region` are for them to use."""

    def __init__(self, kernel: Kernel, signature: Signature, target: Gpu) -> None:
        self.kernel, self.target = kernel, target
        self.program_ids: dict[int, b.Value] = {}
        self.dynamic_sizes: dict[int, b.Value] = {}
        self.device_id: b.Value = None
        self.location = functools.cache(_location)
        self._signature, self._grid = signature, LaunchGrid.of(kernel)
        casts = (op for op in kernel.body.walk() if isinstance(op, RefBitcastOp))
        self._splits_elements = any(op.result.size > op.parent.size for op in casts)
        self._values: dict[Value, Any] = {}

    def emit_region(self, region: Region, args: Sequence[Any] = ()) -> list[Any]:
        """Emits the ops of `region` at the insertion point, and returns its results."""
        values = self._values
        values.update(zip(region.args, args, strict=True))
        for op in region.ops:
            operands = [values[x] for x in op.operands]
            with self.location(op.location):
                results = emit_op(self, op, operands, self.target.label, self.type_of)
            values.update(zip(op.results, results, strict=True))
        return [values[result] for result in region.results]

    def type_of(self, value: Value) -> ir.Type:
        """The padded type that stands for an array."""
        return b.value_type(value.dtype, value.shape)

    def ref_of(self, value: Value) -> Ref:
        """The ref of a buffer, which may be one that the kernel allocates."""
        return self._values[value]

    def emit_kernel(self, pointers: Sequence[b.Value]) -> None:
        for position in self._signature.shared:
            expose(pointers[position], self.target)
        self.program_ids = self._grid.program_ids()
        if self._signature.takes_device:
            self.device_id = tt.load(pointers[len(self._signature.operands) - 1])
        dynamic = [number for number, axis in enumerate(self.kernel.grid) if axis.size is None]
        self.dynamic_sizes = {
            axis: arith.maxsi(tt.load(pointer), b.constant(0, b.INT32))
            for axis, pointer in zip(dynamic, pointers)
        }
        ordered = self.kernel.ordered_axes
        shared = {axis: size for axis, size in self.dynamic_sizes.items() if axis not in ordered}
        if not shared:
            self._emit_if_it_has_steps(pointers)
            return
        points = functools.reduce(arith.muli, shared.values())
        loop = scf.ForOp(self.program_ids[WORKER], points, b.constant(self._grid.workers, b.INT32))
        if self._signature.shared:
            keep_in_order(loop)
        with ir.InsertionPoint(loop.body):
            self.program_ids |= unravel(loop.induction_variable, shared)
            self._emit_if_it_has_steps(pointers)
            if self.kernel.with_role("scratch"):
                barrier()
            scf.yield_([])

    def _emit_if_it_has_steps(self, pointers: Sequence[b.Value]) -> None:
        """The body has a loop for each ordered axis, and takes for granted that it runs."""
        sizes = [x for axis, x in self.dynamic_sizes.items() if axis in self.kernel.ordered_axes]
        if not sizes:
            self._emit_program(pointers)
            return
        branch = scf.IfOp(b.compare("sgt", functools.reduce(arith.minsi, sizes), 0))
        with ir.InsertionPoint(branch.then_block):
            self._emit_program(pointers)
            scf.yield_([])

    def _emit_program(self, pointers: Sequence[b.Value]) -> None:
        for buffer in self.kernel.buffers:
            with self.location(buffer.location):
                self._values[buffer.ref] = self._ref(buffer, pointers)
        self.emit_region(self.kernel.body)

    def _ref(self, buffer: Buffer, pointers: Sequence[b.Value]) -> Ref:
        position = self._signature.positions[buffer]
        pointer, array = pointers[position], self._signature.parameters[position]
        # A block may overhang its array by its own size, and its lanes be padded to twice that.
        reach = math.prod(array.shape) + 2 * math.prod(buffer.block_shape)
        reach *= array.dtype.itemsize if self._splits_elements else 1
        dtype = b.INT32 if reach < 2**31 else b.INT64
        if buffer.role == "scratch":
            number = b.resize_integer(self._grid.program_number(), dtype, signed=True)
            own = Extent(array.shape[0], Position.of(number), squeezed=True)
            return block_ref(
                pointer, [own, *(Extent(n, Position()) for n in array.shape[1:])], dtype
            )
        emitted = self.emit_region(buffer.index_map)
        indices = [position_of(*pair, dtype) for pair in zip(emitted, buffer.index_map.results)]
        return window(pointer, array.shape, array.dtype in FOUR_BITS, buffer.block, indices, dtype)


def _location(location: Location | None) -> ir.Location:
    if location is None:
        return ir.Location.unknown()
    line = ir.Location.file(location.file, location.line, 0)
    return ir.Location.name(location.function, line) if location.function else line
