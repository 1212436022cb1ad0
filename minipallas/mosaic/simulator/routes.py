"""The DMAs that a TPU cannot make: between some memories, and of rows that cut a tile."""

from __future__ import annotations

from ...lowering import simulation as sim
from .buffers import View


def check_route(op: sim.Op, program: sim.Program, source: str, target: str) -> None:
    if "host" in (source, target) and {source, target} & {"vmem", "smem"}:
        problem = f"no DMA goes from {source} to {target}"
        raise program.undefined(op, problem, "Copy by way of a buffer in HBM.")


def check_tiles(op: sim.Op, program: sim.Program, *ends: View) -> None:
    for view in ends:
        if view.cut_rows:
            problem = f"a DMA takes {view.cut_rows} of {view.buffer.name}, which cuts a tile"
            raise program.undefined(op, problem, "Copy whole tiles.")
