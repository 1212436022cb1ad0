"""Static questions about a parsed module."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

from ...lowering import simulation as sim

_STORES = ("tpu.vector_store", "tpu.strided_store", "vector.store", "memref.store")
_MOVES = frozenset(
    "arith.select arith.extf arith.truncf arith.extsi arith.extui arith.trunci tpu.bitcast "
    "tpu.transpose tpu.concatenate vector.shape_cast vector.extract_strided_slice".split()
)
_PICKS = (
    "vector.extract_strided_slice",
    "tpu.dynamic_rotate",
    "tpu.dynamic_gather",
    "arith.select",
)


def segments(op: sim.Op, operands: Sequence[Any]) -> list[Sequence[Any]]:
    """Groups the operands of an op that has several optional or variadic ones."""
    groups, start = [], 0
    for size in op.attributes["operandSegmentSizes"]:
        groups.append(operands[start : start + size])
        start += size
    return groups


@functools.lru_cache(maxsize=8)
def write_backs(module: sim.Module) -> frozenset[int]:
    """The numbers of the loads whose elements are only ever stored back into the same buffer.

    That is how a kernel updates part of a tile, so it does not count as using what it reads.
    """
    found = set()
    for function in module.functions.values():
        ops = list(sim.walk(function))
        users = collections.defaultdict(list)
        origins: dict[int, int] = {}
        for op in ops:
            for slot in op.operands:
                users[slot].append(op)
            if op.name.startswith("tpu.memref_"):
                origins[op.results[0]] = origins.get(op.operands[0], op.operands[0])
        for op in ops:
            if op.name.endswith("load") and _returns_home(op, users, origins):
                found.add(op.number)
    return frozenset(found)


@functools.lru_cache(maxsize=8)
def partial_loads(module: sim.Module) -> frozenset[int]:
    """The numbers of the loads of which an op then picks some elements, and may drop the rest.

    That is how a kernel reads part of a tile.
    """
    found = set()
    for function in module.functions.values():
        loads: dict[int, set[int]] = collections.defaultdict(set)
        for op in sim.walk(function):
            moved = {load for slot in op.operands for load in loads[slot]}
            if op.name in _PICKS:
                found |= moved
            elif op.name in _MOVES:
                loads[op.results[0]] = moved
            elif op.name.endswith("load"):
                loads[op.results[0]] = {op.number}
    return frozenset(found)


def _returns_home(load: sim.Op, users: dict[int, list[sim.Op]], origins: dict[int, int]) -> bool:
    home = origins.get(load.operands[0], load.operands[0])
    pending, seen = list(load.results), set()
    while pending:
        for user in users[pending.pop()]:
            if user.name in _STORES:
                if origins.get(user.operands[1], user.operands[1]) != home:
                    return False
            elif user.name not in _MOVES:
                return False
            elif user.number not in seen:
                seen.add(user.number)
                pending.extend(user.results)
    return True
