"""What XLA's Triton custom call carries: all that the GPU compiler and the simulator are given."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from ..core import compat, hostcall
from ..lowering.ir import ArrayType
from .bindings import ir

CUSTOM_CALL_TARGET_NAME = "__gpu$xla.gpu.triton"


@dataclasses.dataclass(frozen=True)
class Payload:
    name: str
    bytecode: bytes = dataclasses.field(repr=False)
    grid: tuple[int, ...]  # x, y and z
    num_warps: int
    num_stages: int

    def backend_config(self) -> dict[str, ir.Attribute]:
        numbers = {f"grid_{axis}": size for axis, size in zip("xyz", self.grid, strict=True)}
        numbers |= {"num_warps": self.num_warps, "num_stages": self.num_stages}
        int32 = ir.IntegerType.get_signless(32)
        return {
            "name": ir.StringAttr.get(self.name),
            "ir": ir.StringAttr.get(self.bytecode),
            "debug": ir.BoolAttr.get(False),
            **{key: ir.IntegerAttr.get(int32, number) for key, number in numbers.items()},
        }

    @classmethod
    def from_backend_config(cls, config: ir.DictAttr) -> Payload:
        def number(key: str) -> int:
            return ir.IntegerAttr(config[key]).value

        return cls(
            name=ir.StringAttr(config["name"]).value,
            bytecode=ir.StringAttr(config["ir"]).value_bytes,
            grid=tuple(number(f"grid_{axis}") for axis in "xyz"),
            num_warps=number("num_warps"),
            num_stages=number("num_stages"),
        )


@dataclasses.dataclass(frozen=True)
class CustomCall:
    """`aliases` pairs the number of an operand with that of a result."""

    payload: Payload
    operands: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    aliases: tuple[tuple[int, int], ...] = ()
    has_side_effect: bool = False
    metadata: tuple[tuple[str, str], ...] | None = None

    def bind(self, arrays: Sequence[Any]) -> list[Any]:
        return hostcall.mlir_call(self._emit, arrays, self.results)

    def _emit(self, ctx: Any, *operands: Any) -> Sequence[Any]:
        def row_major(arrays: Sequence[ArrayType]) -> list[list[int]]:
            return [list(reversed(range(len(array.shape)))) for array in arrays]

        config = self.payload.backend_config()
        if self.metadata is not None:
            config["serialized_metadata"] = ir.StringAttr.get(json.dumps(dict(self.metadata)))
        return compat.custom_call(
            CUSTOM_CALL_TARGET_NAME,
            result_types=[
                ir.RankedTensorType.get(x.shape, compat.dtype_to_ir_type(x.dtype))
                for x in self.results
            ],
            operands=operands,
            backend_config=config,
            api_version=4,
            has_side_effect=self.has_side_effect,
            operand_layouts=row_major(self.operands),
            result_layouts=row_major(self.results),
            operand_output_aliases=dict(self.aliases),
        ).results
