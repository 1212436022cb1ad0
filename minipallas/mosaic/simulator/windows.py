"""Blocks, as the hardware pipelines them between HBM and VMEM."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...core.location import Location
from ...lowering import simulation as sim
from .buffers import View
from .machine import Core

_IN_ORDER = 'Each core moves whole blocks: make the axis along which they share one "arbitrary".'


class Window:
    """One operand's block. It moves only when its index changes, and an output is not read in."""

    def __init__(
        self, program: sim.Program, core: Core, array: View, block: View, params: Mapping[str, Any]
    ):
        self.array, self.block, self._core = array, block, core
        self._is_shared = len(core.machine.devices[0]) > 1
        self.is_prefetched = "synchronous" not in params.get("pipeline_mode", "")
        self._program = program
        self._index_map = params.get("transform_indices", "")
        self._is_read_in = "<any>" in params.get("revisit_mode", "")
        self._padding: list[int] | None = None
        if padding := re.search(r"element_window<(.*)>", params.get("window_kind", "")):
            self._padding, self._high_padding = json.loads(f"[{padding[1]}]")
        self._starts: tuple[int, ...] | None = None

    def index(self, arguments: Sequence[Any]) -> list[int]:
        """What the index map returns for these grid indices and prefetched scalars."""
        program = self._program
        if self._index_map not in program.module.functions:
            return []
        function = program.module.functions[self._index_map]
        return [
            program.integer(index, function, f"the block index of {self.array.buffer.name}")
            for index in program.call(self._index_map, arguments, self._core)
        ]

    def fault(self, problem: str, remedy: str) -> Exception:
        """An error at the index map."""
        function = self._program.module.functions[self._index_map]
        return self._program.undefined(function, problem, remedy)

    def locate(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        """Where the block starts in its array, for these grid indices and prefetched scalars."""
        if not (indices := self.index(arguments)):
            return (0,) * len(self.block.shape)
        if self._padding is None:
            starts = tuple(i * size for i, size in zip(indices, self.block.shape, strict=True))
        else:
            starts = tuple(i - low for i, low in zip(indices, self._padding, strict=True))
        extents = zip(indices, starts, self.array.shape, strict=True)
        if any(index < 0 or start >= max(extent, 1) for index, start, extent in extents):
            problem = self.array.describe(starts, self.block.shape)
            raise self.fault(problem, "Keep the index_map inside the array.")
        if self._padding is not None:
            ends = zip(starts, self.block.shape, self.array.shape, self._high_padding)
            if any(start + size > extent + high for start, size, extent, high in ends):
                problem = self.array.describe(starts, self.block.shape)
                raise self.fault(problem, "Give the pl.Element high padding.")
        return starts

    def fetch(self, starts: tuple[int, ...]) -> None:
        """Moves an input block."""
        if starts != self._starts:
            self._starts = starts
            source = self.array.window(starts, self.block.shape)
            if self._is_shared:
                self._core.machine.races.read(self._core.clock, source, self._location, _IN_ORDER)
            self.block.write(source.read())
            self.block.at(source.in_padding).fill(sim.Poison.PADDING.code())

    def move_output(self, starts: tuple[int, ...] | None) -> None:
        """Writes the block back if it is leaving its place; None ends the pipeline."""
        if starts == self._starts:
            return
        if self._starts is not None:
            self._write_back(self.array.window(self._starts, self.block.shape))
        if self._is_read_in and starts is not None:
            self.fetch(starts)
        else:
            self._starts = starts
            self.block.fill(sim.Poison.UNWRITTEN.code())

    def _write_back(self, place: View) -> None:
        value, core = self.block.read(), self._core
        if self._is_shared:
            core.machine.races.write(core.clock, place, value, self._location, remedy=_IN_ORDER)
        place.write(value)

    @property
    def _location(self) -> Location | None:
        function = self._program.module.functions.get(self._index_map)
        return function.location if function else None
