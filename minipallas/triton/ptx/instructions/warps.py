"""What threads do together: barriers, and exchanges within a warp."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .. import rounding
from ..block import Block
from ..decoding import Instruction, Step, decodes
from ..races import WARP
from ..types import F32, PRED, U32
from .floats import extreme

_LANES = np.arange(WARP, dtype=np.uint32)


@decodes("bar.sync", "bar.cta.sync", "barrier.sync", "barrier.cta.sync", company="block")
def _barrier(op: Instruction) -> Step:
    op.take("aligned")
    if any(op.number(count) != op.threads for count in op.operands[1:]):
        raise op.gap("for a part of the block")
    return Block.barrier


@decodes("bar.warp.sync", company="warp")
def _warp_barrier(op: Instruction) -> Step:
    return lambda block: block.between_threads.warp_barrier()


@decodes("fence", "membar")
def _fence(op: Instruction) -> Step:
    """A fence that reaches other blocks makes the atomics around it acquire and release."""
    op.take_like(r"proxy|async|shared::cta|global|sc|acq_rel|acquire|release|cta")
    if not op.take("gpu", "gl", "sys"):
        return lambda block: None

    def step(block: Block) -> None:
        block.between_blocks.release(block.active)
        block.between_blocks.acquire(block.active)

    return step


@decodes("griddepcontrol.wait", "griddepcontrol.launch_dependents", "nanosleep.u32")
def _timing(op: Instruction) -> Step:
    return lambda block: None


@decodes("shfl.sync", company="warp")
def _shuffle(op: Instruction) -> Step:
    mode, _ = op.need("up", "down", "bfly", "idx"), op.need("b32")
    value, distance, bounds = (op.source(operand, U32) for operand in op.operands[1:4])
    result, _, flag = op.operands[0].partition("|")
    write, write_flag = op.destination(result, U32), op.destination(flag or "_", PRED)
    lane = np.arange(op.threads) % WARP

    def step(block: Block) -> None:
        b, c = distance(block) & 31, bounds(block)
        segment = (c >> 8) & 31
        limit = (lane & segment) | (c & 31 & ~segment)
        if mode == "idx":
            source = (lane & segment) | (b & ~segment)
        else:
            source = lane ^ b if mode == "bfly" else lane - b if mode == "up" else lane + b
        is_valid = source >= limit if mode == "up" else source <= limit
        write(block, value(block)[block.threads + np.where(is_valid, source - lane, 0)])
        write_flag(block, is_valid)

    return step


def _of_members(op: Instruction) -> Callable[[Block, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Each thread's view of its warp's values, and of which of them the member mask names."""
    member_mask = op.source(op.operands[-1], U32)

    def gather(block: Block, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_member = ((member_mask(block)[:, None] >> _LANES) & 1) == 1
        if block.mask is not None:
            is_member &= block.mask.reshape(-1, WARP).repeat(WARP, 0)
        return values.reshape(-1, WARP).repeat(WARP, 0), is_member

    return gather


_FOLDS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@decodes("redux.sync", company="warp")
def _reduce(op: Instruction) -> Step:
    name, type_ = op.need(*_FOLDS), op.take_type()
    if type_ is F32:
        return _reduce_floats(op, name)
    limits = np.iinfo(type_.dtype)
    neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)
    read, write = op.source(op.operands[1], type_), op.destination(op.operands[0], type_)
    gather = _of_members(op)

    def step(block: Block) -> None:
        values, is_member = gather(block, read(block))
        write(block, _FOLDS[name].reduce(values, 1, type_.dtype, initial=neutral, where=is_member))

    return step


def _reduce_floats(op: Instruction, name: str) -> Step:
    """The least or the greatest. A NaN is passed over, unless the instruction says otherwise."""
    if name not in ("min", "max"):
        raise op.gap()
    takes_magnitudes, keeps_nan = op.take("abs"), bool(op.take("NaN"))
    read, write = op.source(op.operands[1], F32), op.destination(op.operands[0], F32)
    gather = _of_members(op)

    def step(block: Block) -> None:
        values, is_member = gather(block, np.abs(read(block)) if takes_magnitudes else read(block))
        some_member = np.take_along_axis(values, is_member.argmax(1)[:, None], 1)
        values = np.where(is_member, values, some_member)
        while half := values.shape[1] // 2:
            values = extreme(name, values[:, :half], values[:, half:], keeps_nan)
        write(block, rounding.canonical(values[:, 0]))

    return step


@decodes("vote.sync", company="warp")
def _vote(op: Instruction) -> Step:
    mode, type_ = op.need("all", "any", "uni", "ballot"), op.take_type()
    read, write = op.source(op.operands[1], PRED), op.destination(op.operands[0], type_)
    gather = _of_members(op)

    def step(block: Block) -> None:
        votes, is_member = gather(block, read(block))
        ayes = ((votes & is_member) << _LANES).sum(1, dtype=np.uint32)
        no_noes = (votes | ~is_member).all(1)
        results = {"ballot": ayes, "any": ayes != 0, "all": no_noes, "uni": no_noes | (ayes == 0)}
        write(block, results[mode])

    return step


@decodes("elect.sync", company="warp")
def _elect(op: Instruction) -> Step:
    number, flag = op.operands[0].split("|")
    write, write_flag = op.destination(number, U32), op.destination(flag, PRED)
    gather = _of_members(op)

    def step(block: Block) -> None:
        leader = gather(block, block.threads)[1].argmax(1)
        write(block, leader.astype(np.uint32))
        write_flag(block, leader == block.threads % WARP)

    return step
