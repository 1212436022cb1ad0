"""Blocks, as the hardware pipelines them between HBM and VMEM."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...lowering import simulation as sim
from .buffers import View


class Window:
    """One operand's block. It moves only when its index changes, and an output is not read in."""

    def __init__(self, program: sim.Program, array: View, block: View, params: Mapping[str, Any]):
        self.array, self.block = array, block
        self.is_prefetched = "synchronous" not in params.get("pipeline_mode", "")
        self._program = program
        self._index_map = params.get("transform_indices", "")
        self._is_read_in = "<any>" in params.get("revisit_mode", "")
        self._padding: list[int] | None = None
        if low := re.search(r"element_window<(\[.*?\])", params.get("window_kind", "")):
            self._padding = json.loads(low[1])
        self._starts: tuple[int, ...] | None = None

    def locate(self, arguments: Sequence[Any], core: Any) -> tuple[int, ...]:
        """Where the block starts in its array, for these grid indices and prefetched scalars."""
        program = self._program
        if self._index_map not in program.module.functions:
            return (0,) * len(self.block.shape)
        function = program.module.functions[self._index_map]
        indices = [
            program.integer(index, function, f"the block index of {self.array.buffer.name}")
            for index in program.call(self._index_map, arguments, core)
        ]
        if self._padding is None:
            starts = tuple(i * size for i, size in zip(indices, self.block.shape, strict=True))
        else:
            starts = tuple(i - low for i, low in zip(indices, self._padding, strict=True))
        extents = zip(indices, starts, self.array.shape, strict=True)
        if any(index < 0 or start >= max(extent, 1) for index, start, extent in extents):
            problem = self.array.describe(starts, self.block.shape)
            raise program.undefined(function, problem, "Keep the index_map inside the array.")
        return starts

    def fetch(self, starts: tuple[int, ...]) -> None:
        """Moves an input block."""
        if starts != self._starts:
            self._starts = starts
            source = self.array.window(starts, self.block.shape)
            self.block.write(source.read())
            self.block.at(source.in_padding).fill(sim.Poison.PADDING.code())

    def move_output(self, starts: tuple[int, ...] | None) -> None:
        """Writes the block back if it is leaving its place; None ends the pipeline."""
        if starts == self._starts:
            return
        if self._starts is not None:
            self.array.window(self._starts, self.block.shape).write(self.block.read())
        if self._is_read_in and starts is not None:
            self.fetch(starts)
        else:
            self._starts = starts
            self.block.fill(sim.Poison.UNWRITTEN.code())
