"""Loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import rounding
from ..block import Block
from ..decoding import SPACES, Instruction, Step, decodes
from ..memory import Access, Kind
from ..syntax import members
from ..types import F32, PRED, U32, U64, Type

_CACHE_HINTS = r"nc|ca|cg|cs|lu|cv|wb|wt|weak|L[12]::\w+"
_SCOPES = r"cta|gpu|sys|cluster"
_ORDERS = ("relaxed", "acquire", "release", "acq_rel", "volatile")


def _common(op: Instruction) -> tuple[Type, str | None, str | None]:
    """The type, the state space and the memory order. A vector's length shows in its operand."""
    op.take_like(f"{_CACHE_HINTS}|{_SCOPES}|v[248]")
    return op.take_type(), op.take(*SPACES), op.take(*_ORDERS)


def _for_all_threads(block: Block, rows: np.ndarray) -> np.ndarray:
    if block.mask is None:
        return rows
    spread = np.zeros((block.size, rows.shape[1]), rows.dtype)
    spread[block.mask] = rows
    return spread


@decodes("ld", "ldu")
def _load(op: Instruction) -> Step:
    type_, space, order = _common(op)
    address, write = op.address(op.operands[1], space), op.row_destination(op.operands[0], type_)
    size = len(members(op.operands[0])) * type_.bits // 8
    is_polling = order is not None and space in (None, "global")

    def step(block: Block) -> None:
        threads = block.active
        rows = np.empty((threads.size, size), np.uint8)
        addresses = address(block)[threads]
        for access, chosen in block.accesses(op.statement, Kind.READ, addresses, size, threads):
            if is_polling:
                access.is_polling = True
                block.poll(access)
                block.between_blocks.acquire(threads)
            block.record(access)
            rows[chosen] = access.read()
        write(block, _for_all_threads(block, rows))

    return step


@decodes("st")
def _store(op: Instruction) -> Step:
    type_, space, _ = _common(op)
    address, read = op.address(op.operands[0], space), op.rows(op.operands[1], type_)

    def step(block: Block) -> None:
        threads = block.active
        rows = read(block)[threads].view(np.uint8)
        block.store(op.statement, address(block)[threads], rows, threads)

    return step


@decodes("createpolicy")
def _cache_policy(op: Instruction) -> Step:
    op.take_like(f"fractional|b64|{_CACHE_HINTS}")
    write = op.destination(op.operands[0], U64)
    return lambda block: write(block, np.zeros(block.size, np.uint64))


_UPDATES: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, most: np.where(old >= most, 0, old + 1),
    "dec": lambda old, most: np.where((old == 0) | (old > most), most, old - 1),
}


def _flushing_sum(old: np.ndarray, value: np.ndarray) -> np.ndarray:
    return rounding.flushed(rounding.flushed(old) + rounding.flushed(value))


@decodes("atom", "red")
def _atomic(op: Instruction) -> Step:
    (type_, space, order), name = _common(op), op.need(*_UPDATES)
    op.take("noftz")
    is_global = space in (None, "global")
    update = _flushing_sum if (name, type_, is_global) == ("add", F32, True) else _UPDATES[name]
    result, place, *operands = op.operands if op.opcode == "atom" else ("", *op.operands)
    readers = [op.rows(operand, type_) for operand in operands[: 2 if name == "cas" else 1]]
    size = len(members(operands[0])) * type_.bits // 8
    address, write = op.address(place, space), result and op.row_destination(result, type_)
    answers = op.registers(result)

    def step(block: Block) -> None:
        threads = block.active
        values = [read(block)[threads] for read in readers]
        old = np.empty_like(values[0])
        addresses = address(block)[threads]
        # A thread that ignores the answer waits for nothing, and learns of no other block.
        listens = is_global and any(register.is_read for register in answers)
        if listens and order in ("acquire", "acq_rel"):
            block.between_blocks.acquire(threads)
        for access, chosen in block.accesses(op.statement, Kind.ATOMIC, addresses, size, threads):
            if listens:
                block.poll(access)
            block.record(access)
            old[chosen] = _in_turns(access, update, [x[chosen] for x in values])
        if order in ("release", "acq_rel"):
            block.between_blocks.release(threads)
        if write:
            write(block, _for_all_threads(block, old))

    return step


def _in_turns(
    access: Access, update: Callable[..., np.ndarray], values: list[np.ndarray]
) -> np.ndarray:
    """Updates memory in rounds in which no address repeats. Returns what each thread found."""
    found, waiting = np.empty_like(values[0]), np.arange(access.offsets.size)
    while waiting.size:
        first = np.unique(access.offsets[waiting], return_index=True)[1]
        rows, waiting = waiting[first], np.delete(waiting, first)
        part = access.part(rows)
        found[rows] = old = part.read().view(found.dtype)
        part.write(update(old, *(x[rows] for x in values)).view(np.uint8))
    return found


@decodes("cp.async")
def _start_copy(op: Instruction) -> Step:
    """A fourth operand says how many bytes to read, or whether to read none. The rest are 0."""
    hints = op.take_like(_CACHE_HINTS)
    target = op.address(op.operands[0], op.need("shared", "shared::cta"))
    source, size = op.address(op.operands[1], op.need("global")), op.number(op.operands[2])
    counts = op.operands[3 : -1 if "L2::cache_hint" in hints else None]
    is_switch = bool(counts) and op.is_predicate(counts[0])
    count = op.source(counts[0] if counts else str(size), PRED if is_switch else U32)

    def step(block: Block) -> None:
        threads = block.active
        addresses, wanted = source(block)[threads], count(block)[threads]
        if is_switch:
            wanted = np.where(wanted, 0, size)
        rows = np.zeros((threads.size, size), np.uint8)
        pieces = [(np.flatnonzero(wanted == size), 0, size)]
        if (is_partial := (wanted > 0) & (wanted < size)).any():
            pieces += [(np.flatnonzero(is_partial & (wanted > n)), n, 1) for n in range(size)]
        for lanes, start, length in pieces:
            where, by = addresses[lanes] + start, threads[lanes]
            for access, chosen in block.accesses(op.statement, Kind.READ, where, length, by):
                block.record(access)
                block.copies.start(access, access.threads)
                rows[lanes[chosen], start : start + length] = access.read()
        for access in block.store(op.statement, target(block)[threads], rows, threads):
            block.copies.start(access, access.threads)

    return step


@decodes("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
def _copy_groups(op: Instruction) -> Step:
    newest = op.number(op.operands[0]) if op.operands else 0

    def step(block: Block) -> None:
        if op.opcode != "cp.async.wait_group":
            block.copies.commit()
        if op.opcode != "cp.async.commit_group":
            block.copies.wait(newest)

    return step
