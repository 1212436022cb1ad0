"""What XLA's Triton custom call carries: all that the GPU compiler and the simulator are given."""

from __future__ import annotations

import dataclasses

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
