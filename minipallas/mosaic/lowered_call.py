"""A Mosaic kernel's custom call, read back from a lowered module for the tools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..lowering.custom_calls import aliases_of, walk
from . import payload, simulator
from .bindings import new_context


class MosaicCall:
    def __init__(self, op: Any) -> None:
        self._payload, self._aliases = op.attributes["backend_config"].value, aliases_of(op)

    def op_names(self) -> list[str]:
        with new_context():
            module = payload.decode(self._payload)
            return [op.name for op in walk(module.operation)][1:]

    def simulator(self, results: Sequence[Any], compiled_for: Any) -> Callable[..., list[Any]]:
        return lambda *arrays: simulator.run(self._payload, arrays, results, self._aliases)
