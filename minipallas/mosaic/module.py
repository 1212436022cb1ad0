"""The Mosaic module of a kernel: its function, and one more for each index map."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.language.specs import Element
from ..lowering.ir import Kernel
from .bindings import arith, func, ir
from .call_params import buffer_count, dimension_semantics
from .chips import TpuInfo
from .emitter import Emitter, Ref
from .layouts import Layout, high_padding


def symbol_name(kernel: Kernel) -> str:
    return re.sub(r"[^\w.-]", "_", kernel.name, flags=re.ASCII)


def build_module(kernel: Kernel, info: TpuInfo) -> ir.Module:
    """Builds a kernel's Mosaic module in the current MLIR context."""
    context = Emitter(kernel, info)
    layouts = [Layout.of(buffer, info) for buffer in kernel.buffers]
    prefetch = layouts[: len(kernel.with_role("prefetch"))]
    scratch = len(kernel.with_role("scratch"))
    with context.location(kernel.location):
        module = ir.Module.create()
        module.operation.attributes["sym_name"] = ir.StringAttr.get(symbol_name(kernel))
        with ir.InsertionPoint(module.body):
            main = _function(context, "main", layouts, 0)
            with ir.InsertionPoint(main.entry_block):
                func.return_(context.region(kernel.body))
            attributes = _call_attributes(kernel, len(prefetch), scratch)
            if kernel.grid:
                windowed = enumerate(layouts[len(prefetch) : len(layouts) - scratch])
                windows = [_window(context, f"transform_{i}", x, prefetch) for i, x in windowed]
                attributes["window_params"] = ir.ArrayAttr.get(windows)
        for name, attribute in attributes.items():
            main.attributes[name] = attribute
    return module


def _function(context: Emitter, name: str, layouts: Sequence[Layout], results: int) -> Any:
    """Starts a function of the grid position and some refs, and binds those in `context`."""
    index, rank = context.type((), np.int32), len(context.kernel.grid)
    refs = []
    for layout in layouts:
        refs.append(context.memref_type(context.stored(layout.buffer.ref), layout.block_shape))
    function = func.FuncOp(name, ([index] * rank + refs, [index] * results))
    arguments = list(function.add_entry_block().arguments)
    context.program_ids = arguments[:rank]
    for layout, argument in zip(layouts, arguments[rank:]):
        context.values[layout.buffer.ref] = Ref(argument, layout.hidden)
    return function


def _call_attributes(kernel: Kernel, prefetch: int, scratch: int) -> dict[str, ir.Attribute]:
    int64 = ir.IntegerType.get_signless(64)
    kinds = [f"#tpu.dimension_semantics<{kind}>" for kind in dimension_semantics(kernel)]
    attributes: dict[str, ir.Attribute] = {
        "tpu.core_type": ir.Attribute.parse("#tpu.core_type<tc>"),
        "dimension_semantics": ir.ArrayAttr.get([ir.Attribute.parse(kind) for kind in kinds]),
        "scalar_prefetch": ir.IntegerAttr.get(int64, prefetch),
        "scratch_operands": ir.IntegerAttr.get(int64, scratch),
    }
    if kernel.grid:
        dynamic = ir.ShapedType.get_dynamic_size()
        bounds = [dynamic if axis.size is None else axis.size for axis in kernel.grid]
        attributes["iteration_bounds"] = ir.DenseI64ArrayAttr.get(bounds)
    return attributes


def _window(context: Emitter, name: str, layout: Layout, prefetch: Sequence[Layout]) -> ir.DictAttr:
    """Emits an operand's index map, and returns the parameters of its pipeline."""
    buffer = layout.buffer
    if not buffer.is_windowed:
        return ir.DictAttr.get({})
    # Either every index of a window counts elements, or none does.
    counts_elements = any(isinstance(dim, Element) for dim in buffer.block)
    with context.location(buffer.location):
        function = _function(context, name, prefetch, len(layout.axes))
        with ir.InsertionPoint(function.entry_block):
            indices = context.region(buffer.index_map)
            if counts_elements:
                indices = [_in_elements(context, *pair) for pair in zip(indices, buffer.block)]
            func.return_(layout.arrange(indices, context.constant(0)))
    texts = {}
    if counts_elements:
        # libtpu cuts such a window off at the array's end only where it is told of padding.
        high = layout.arrange(high_padding(buffer), 0)
        texts["window_kind"] = f"#tpu.element_window<{[0] * len(high)}, {high}>"
    if buffer.pipeline_mode or (buffer.is_whole and buffer.ref.space != "smem"):
        mode = "synchronous" if buffer_count(buffer) == 1 else "double_buffered"
        texts["pipeline_mode"] = f"#tpu.pipeline_mode<{mode}>"
    if buffer.pipeline_mode and buffer.pipeline_mode.revisit:
        texts["revisit_mode"] = f"#tpu.revisit_mode<{buffer.pipeline_mode.revisit.value}>"
    return ir.DictAttr.get(
        {
            "window_bounds": ir.DenseI64ArrayAttr.get(layout.block_shape),
            "transform_indices": ir.FlatSymbolRefAttr.get(name),
            **{key: ir.Attribute.parse(text) for key, text in texts.items()},
        }
    )


def _in_elements(context: Emitter, index: ir.Value, dim: Any) -> ir.Value:
    return (
        index if isinstance(dim, Element) else arith.muli(index, context.constant(dim.block_size))
    )
