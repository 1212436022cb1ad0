"""A kernel launch: the buffers, and one program per point of the 3-D grid."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.settings import OverReads
from ...lowering import simulation as sim
from ..bindings import ir, new_context
from ..payload import Payload
from . import library, memory, tensors

_HANDLERS = {**sim.STANDARD_HANDLERS, **library.HANDLERS, **memory.HANDLERS, **tensors.HANDLERS}


def run(
    payload: Payload,
    operands: Sequence[Any],
    results: Sequence[Any],
    aliases: Mapping[int, int] | None = None,
    used: int | None = None,
    over_reads: OverReads = None,
    checked: Collection[int] | None = None,
) -> list[np.ndarray]:
    """Returns the custom call's results.

    `results` have a shape and a dtype each; `aliases` maps operand numbers to result numbers.
    With `used`, only so many are returned. Any that are not `checked` may hold undefined values.
    """
    program, takes_turns = _load(payload.text)
    inputs = [
        memory.Buffer.holding(np.asarray(operand), f"input {index}")
        for index, operand in enumerate(operands)
    ]
    donors = {result: inputs[operand] for operand, result in dict(aliases or {}).items()}
    outputs = [
        donors.get(index) or memory.Buffer.fresh(result.shape, result.dtype, f"output {index}")
        for index, result in enumerate(results)
    ]
    # Programs that take turns may share memory in an order that the simulator does not follow.
    gpu = memory.Gpu(
        [*inputs, *outputs],
        payload.grid,
        finds_races=not takes_turns,
        loads_trap=over_reads != "poison",
    )
    pointers = [gpu.pointer_to(index) for index in range(len(gpu.buffers))]
    for z, y, x in itertools.product(*map(range, reversed(payload.grid))):
        gpu.start_program((x, y, z))
        program.call(payload.name, pointers, gpu)
    for index, buffer in enumerate(outputs[:used]):
        if checked is None or index in checked:
            program.check_result(buffer.memory, f"output {index}")
    return [
        buffer.contents(result.shape, result.dtype)
        for buffer, result in zip(outputs[:used], results)
    ]


@functools.lru_cache(maxsize=64)
def _load(text: str) -> tuple[sim.Program, bool]:
    with new_context():
        module = sim.parse(ir.Module.parse(text))
    takes_turns = any(map(memory.may_synchronise, module.functions.values()))
    return sim.Program(module, _HANDLERS, "Triton"), takes_turns
