"""A launch: its blocks run one after another, on the buffers that the kernel's parameters name."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from ...core.errors import UndefinedBehaviorError
from .block import Block, Dimensions
from .linking import Program, link
from .memory import FIRST_GLOBAL, GARBAGE, LOCAL, SHARED, Memory, base_of
from .scheduling import run_block
from .syntax import gap


@functools.lru_cache(maxsize=16)
def load(ptx: str, threads: int) -> Program:
    """Raises if the kernel has an instruction that is not modelled, even one that never runs."""
    return link(ptx, threads)


def run(ptx: str, dimensions: Dimensions, parameters: Sequence[Memory], nulls: int = 0) -> None:
    """Changes the buffers in place, and passes `nulls` null pointers after them.

    A buffer that is listed twice is passed at the same address.
    """
    program = load(ptx, dimensions.threads)
    if len(parameters) + nulls != len(program.parameters):
        raise gap(f"a kernel of {len(program.parameters)} parameters for {len(parameters)} buffers")
    first = FIRST_GLOBAL + len(program.constants)
    windows = {buffer: window for window, buffer in enumerate(parameters, first)}
    shared = np.empty(program.static_shared_bytes + dimensions.shared_bytes, np.uint8)
    local = np.full((dimensions.threads, program.local_bytes), GARBAGE, np.uint8)
    addresses = [base_of(windows[buffer]) for buffer in parameters] + [0] * nulls
    for offset, address in zip(program.parameters, addresses):
        local.view(np.uint64)[:, offset // 8] = address
    memories = {
        SHARED: Memory("shared memory", shared),
        LOCAL: Memory("local memory", local.reshape(-1)),
        **program.constants,
        **{window: buffer for buffer, window in windows.items()},
    }
    block = Block(dimensions, memories)
    with np.errstate(all="ignore"):
        for z, y, x in itertools.product(*map(range, reversed(dimensions.grid))):
            shared.fill(GARBAGE)
            block.start((x, y, z), program.registers)
            try:
                run_block(program.code, block)
            except UndefinedBehaviorError:
                block.barrier()  # A race that came first may be the cause.
                raise
            block.end()
