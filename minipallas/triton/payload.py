"""An emitted kernel and its call: all that a GPU compiler or the simulator is given."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

from ..core import compat
from ..core.language import hostcall
from ..lowering.ir import ArrayType
from .bindings import ir

ALIGNMENT = 16  # Bytes; XLA aligns every buffer at least this well.


@dataclasses.dataclass(frozen=True)
class Payload:
    """`text` is a module of Triton IR, which holds one function, called `name`."""

    name: str
    text: str = dataclasses.field(repr=False)
    grid: tuple[int, ...]  # x, y and z
    num_warps: int
    num_stages: int


@dataclasses.dataclass(frozen=True)
class CustomCall:
    """`aliases` pairs the number of an operand with that of a result."""

    payload: Payload
    operands: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    aliases: tuple[tuple[int, int], ...] = ()
    has_side_effect: bool = False
    metadata: tuple[tuple[str, str], ...] | None = None

    @property
    def metadata_text(self) -> str:
        """The user's `metadata` as JSON, or nothing if there is none."""
        return "" if self.metadata is None else json.dumps(dict(self.metadata))

    def bind(
        self, arrays: Sequence[Any], name: str, config: Callable[[], dict[str, ir.Attribute]]
    ) -> list[Any]:
        """Calls XLA's custom call `name` on JAX arrays, with the attributes that `config` makes."""

        def row_major(types: Sequence[ArrayType]) -> list[list[int]]:
            return [list(reversed(range(len(type_.shape)))) for type_ in types]

        def emit(ctx: Any, *operands: Any) -> Sequence[Any]:
            return compat.custom_call(
                name,
                result_types=list(map(compat.tensor_type, self.results)),
                operands=operands,
                backend_config=config(),
                api_version=4,
                has_side_effect=self.has_side_effect,
                operand_layouts=row_major(self.operands),
                result_layouts=row_major(self.results),
                operand_output_aliases=dict(self.aliases),
            ).results

        return hostcall.mlir_call(emit, arrays, self.results)
