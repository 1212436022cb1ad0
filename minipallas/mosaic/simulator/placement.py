"""What a call asks of XLA: where its arrays lie, and how much memory it gets."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from ...core.errors import MemoryLimitError
from ...lowering import simulation as sim
from ..chips import MIB, TpuInfo
from .machine import memory_space

_HBM, _VMEM = 0, 1
_SMEM_OF_THE_RUNTIME = 136
_REMEDIES = {
    "vmem": "Raise vmem_limit_bytes, or use smaller blocks.",
    "smem": "Put the larger arrays in VMEM.",
}


@dataclasses.dataclass(frozen=True)
class Placement:
    """`in_hbm` are the numbers of the operands that XLA may put nowhere else."""

    in_hbm: frozenset[int]
    uses_vmem: bool
    vmem_limit: int | None

    @classmethod
    def of(cls, payload: str) -> Placement:
        config = json.loads(payload)
        call = config["custom_call_config"]
        inputs = call.get("input_memory_space_colors", [])
        colors = [
            entry["color"] for entry in (*inputs, *call.get("output_memory_space_colors", []))
        ]
        return cls(
            frozenset(entry["operand_index"] for entry in inputs if entry["color"] == _HBM),
            _VMEM in colors,
            next((scope["size"] for scope in config.get("scoped_memory_configs", [])), None),
        )

    def check_room(self, main: sim.Op, chip: TpuInfo) -> None:
        allowance = self.vmem_limit or (32 if chip.generation >= 6 else 16) * MIB
        limits = {
            "vmem": min(allowance, chip.vmem_capacity_bytes),
            "smem": chip.smem_capacity_bytes - _SMEM_OF_THE_RUNTIME,
        }
        for space, limit in limits.items():
            if (total := _bytes_in(space, main)) > limit:
                raise MemoryLimitError(
                    target=f"TPU {chip.chip_version}",
                    limit=f"{limit:,} bytes",
                    memory=f"{space.upper()} set aside for this kernel",
                    needed=f"{total:,}",
                    detail="its blocks and scratch",
                    remedy=_REMEDIES[space],
                    location=main.location,
                )


def _bytes_in(space: str, main: sim.Op) -> int:
    """Counts only tables, blocks and the scratch in use, without padding, so it is never over."""
    attributes, body = main.attributes, main.regions[0]
    assert body is not None
    bounds = attributes.get("iteration_bounds", ())
    first = len(bounds) + attributes.get("scalar_prefetch", 0)
    scratch = len(body.arguments) - attributes.get("scratch_operands", 0)
    windows: Any = dict(enumerate(attributes.get("window_params", ()), first))
    used = {slot for op in sim.walk(main) for slot in op.operands}
    total = 0
    for position, (slot, type_) in enumerate(zip(body.arguments, body.argument_types)):
        if position < len(bounds) or type_.dtype is None or memory_space(type_) != space:
            continue
        size = math.prod(type_.shape) * sim.bit_width(type_.dtype) // 8
        if position >= scratch:
            total += size if slot in used else 0
        else:
            is_single = "synchronous" in windows.get(position, {}).get("pipeline_mode", "")
            moves = space == "vmem" and any(bound != 1 for bound in bounds)
            total += 2 * size if moves and not is_single else size
    return total
