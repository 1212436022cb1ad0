"""Runs a block's threads through the code, together wherever they are at the same instruction."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .block import Block, undefined
from .linking import Code
from .races import WARP

_TEAMS = {"warp": WARP, "warpgroup": 4 * WARP}


def run_block(code: Sequence[Code], block: Block) -> None:
    """Runs a block. Of threads that have parted the hindmost go first, so they meet again."""
    waiting: dict[int, np.ndarray] = {0: np.ones(block.size, np.bool_)}
    while waiting:
        position = _next_to_run(code, waiting, block)
        if position is None:
            continue
        threads = waiting.pop(position)
        for target, chosen in _run(code, block, position, threads, waiting):
            if target < len(code) and chosen.any():
                waiting[target] = waiting[target] | chosen if target in waiting else chosen


def _next_to_run(code: Sequence[Code], waiting: dict[int, np.ndarray], block: Block) -> int | None:
    """The position to run next, or None after threads at different barriers are released."""
    if len(waiting) == 1:
        return next(iter(waiting))
    alive = np.logical_or.reduce(list(waiting.values()))
    for position in sorted(waiting):
        if _has_company(code[position], waiting[position], alive):
            return position
    if all(code[position].company == "block" for position in waiting):
        block.barrier()
        released = {position + 1: threads for position, threads in waiting.items()}
        waiting.clear()
        waiting.update((at, threads) for at, threads in released.items() if at < len(code))
        return None
    first, second = (code[position].statement for position in sorted(waiting)[:2])
    raise undefined(
        f"threads of program {block.index} wait for each other, at {first} and at {second}",
        "Make every thread take the same branches around these.",
        first.location,
    )


def _has_company(instruction: Code, threads: np.ndarray, alive: np.ndarray) -> bool:
    if instruction.company == "none":
        return True
    team = min(_TEAMS.get(instruction.company, threads.size), threads.size)
    present, absent = (x.reshape(-1, team).any(1) for x in (threads, alive & ~threads))
    return not (present & absent).any()


def _run(
    code: Sequence[Code],
    block: Block,
    start: int,
    threads: np.ndarray,
    others: dict[int, np.ndarray],
) -> list[tuple[int, np.ndarray]]:
    """Runs `threads` until they branch, or may have to wait. Returns where they go on."""
    mask = None if threads.all() else threads
    for position in range(start, len(code)):
        instruction = code[position]
        if others and position > start and (position in others or instruction.company != "none"):
            return [(position, threads)]
        block.mask = mask
        if instruction.guard is not None:
            chosen = instruction.guard(block) & threads
            if not chosen.any():
                continue
            block.mask = None if chosen.all() else chosen
        if instruction.step is not None:
            instruction.step(block)
            continue
        chosen = threads if block.mask is None else block.mask
        choice = 0 if instruction.choice is None else instruction.choice(block)
        jumps = [(x.index, chosen & (choice == n)) for n, x in enumerate(instruction.targets)]
        return [*jumps, (position + 1, threads & ~chosen)]
    return []
