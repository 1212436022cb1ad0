"""Ops on memrefs: views, loads, stores and allocation."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import errors
from ...lowering import simulation as sim
from .buffers import Packed, View
from .dataflow import partial_loads, segments, write_backs
from .machine import SHARED_SPACES, Core, memory_space

HANDLERS = sim.HandlerTable()

_KEEP_INSIDE = "Keep the index inside the ref, or mask the access."


def _integers(op: sim.Op, program: sim.Program, values: Sequence[sim.Tensor]) -> list[int]:
    return [program.integer(value, op, "an address") for value in values]


@HANDLERS.handles("tpu.memref_slice")
def _slice(op: sim.Op, program: sim.Program) -> sim.Step:
    def step(frame: sim.Frame, *operands: Any) -> View:
        [view], starts, dynamic_sizes = segments(op, operands)
        remaining = iter(_integers(op, program, dynamic_sizes))
        sizes = [size if size >= 0 else next(remaining) for size in op.type.shape]
        if min(sizes, default=0) < 0:
            raise program.undefined(op, f"a slice has the shape {tuple(sizes)}")
        return view.part(_integers(op, program, starts), sizes)

    return step


@HANDLERS.handles("tpu.memref_squeeze", "tpu.memref_reshape")
def _reshape(op: sim.Op, program: sim.Program) -> sim.Step:
    source = op.operand_types[0].shape

    def step(frame: sim.Frame, view: View) -> View:
        dynamic = (size for size, static in zip(view.shape, source, strict=True) if static < 0)
        return view.reshape([size if size >= 0 else next(dynamic) for size in op.type.shape])

    return step


@HANDLERS.handles("tpu.memref_pad")
def _pad(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame, view: view.slice([0] * len(view.shape), op.type.shape)


@HANDLERS.handles("tpu.memref_bitcast")
def _bitcast(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame, view: view.bitcast(op.type.dtype)


@HANDLERS.handles("tpu.annotate", "memref.memory_space_cast")
def _same_view(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame, view: view


@HANDLERS.handles("memref.alloca", "tpu.sem_alloc")
def _allocate(op: sim.Op, program: sim.Program) -> sim.Step:
    name = f"from run_scoped on line {op.location.line}" if op.location else "from run_scoped"
    name = name if op.type.dtype is None else f"the buffer {name}"

    def step(frame: sim.Frame) -> View:
        view = frame.state.allocation(op.number, name, op.type)
        if memory_space(op.type) not in SHARED_SPACES:  # Another core may be using it already.
            view.fill(sim.Poison.UNWRITTEN.code())
        return view

    return step


@HANDLERS.handles("tpu.region", "tpu.trace")
def _region(op: sim.Op, program: sim.Program) -> sim.Step:
    body = program.body(op.regions[0])
    return lambda frame: body(frame, ())


def _accessed(
    op: sim.Op,
    program: sim.Program,
    view: View,
    indices: Sequence[sim.Tensor],
    shape: Sequence[int],
    mask: np.ndarray | None = None,
    traps: bool = True,
) -> View:
    """The elements that a load or a store touches. Only a load may reach into a tile's padding.

    An access out of bounds is an error if it `traps`. Otherwise the result has a fault.
    """
    starts = _integers(op, program, indices)
    sizes = [1] * (len(starts) - len(shape)) + list(shape)
    box = view.slice(starts, sizes, op.attributes.get("strides", ())).reshape(shape)
    if mask is None and op.name.endswith("load") and shape:
        is_outside = bool(box.fault)
    else:
        is_outside = bool((box.in_padding if mask is None else box.in_padding & mask).any())
    if not is_outside:
        return box
    fault = view.fault or view.describe(starts, sizes)
    if traps:
        raise program.undefined(op, fault, _KEEP_INSIDE)
    return dataclasses.replace(box, fault=fault)


def _check_reachable(op: sim.Op, program: sim.Program, memref: sim.Type) -> None:
    if memory_space(memref) not in ("vmem", "smem"):
        raise program.gap(op, f"on a memref in {memory_space(memref)}")


@HANDLERS.handles("vector.load", "tpu.vector_load", "tpu.strided_load", "memref.load")
def _load(op: sim.Op, program: sim.Program) -> sim.Step:
    _check_reachable(op, program, op.operand_types[0])
    rank = len(op.operand_types[0].shape)
    blamed = None if op.number in write_backs(program.module) else op
    is_used = blamed is not None and op.number not in partial_loads(program.module)
    space = memory_space(op.operand_types[0])

    def step(frame: sim.Frame, view: View, *rest: sim.Tensor) -> sim.Tensor:
        mask = None if len(rest) == rank else program.defined(rest[rank], op, "a mask")
        machine = frame.state.machine
        box = _accessed(op, program, view, rest[:rank], op.type.shape, mask, machine.loads_trap)
        if is_used and machine.is_shared(space):
            machine.races.read(
                frame.state.clock, box if mask is None else box.at(mask), op.location
            )
        value = box.read(blamed)
        if box.fault and blamed:
            value = box.blame_outside(value, op)
        if mask is None:
            return value
        masked_off = sim.poison_where(~mask, sim.Poison.MASKED_OFF, op)
        return sim.Tensor(value.data, sim.merge_poison(masked_off, value.poison))

    return step


def check_writable(op: sim.Op, program: sim.Program, view: View) -> None:
    if view.buffer.may_be_callers and view.addresses.size:
        problem = f"{view.buffer.name} has no alias, so a write to it may change the caller's array"
        raise program.undefined(op, problem, "Alias it to an output.")


def _write(op: sim.Op, program: sim.Program, core: Core, box: View, value: sim.Tensor) -> None:
    check_writable(op, program, box)
    if box.is_expected:
        raise errors.RaceError(
            ref=box.buffer.name,
            detail="a store writes elements that a DMA is still filling",
            remedy="Wait for the copy first.",
            location=op.location,
        )
    if core.machine.is_shared(memory_space(op.operand_types[1])):
        core.machine.races.write(core.clock, box, value, op.location)
    box.write(value)


@HANDLERS.handles("vector.store", "tpu.vector_store", "tpu.strided_store", "memref.store")
def _store(op: sim.Op, program: sim.Program) -> sim.Step:
    _check_reachable(op, program, op.operand_types[1])
    if op.attributes.get("add"):
        raise program.gap(op, "that adds")
    rank, shape = len(op.operand_types[1].shape), op.operand_types[0].shape

    def step(frame: sim.Frame, value: sim.Tensor, view: View, *rest: sim.Tensor) -> None:
        if len(rest) == rank:
            _write(op, program, frame.state, _accessed(op, program, view, rest, shape), value)
            return
        # Where the mask is undefined, so is what the element holds afterwards.
        mask = rest[rank]
        box = _accessed(op, program, view, rest[:rank], shape, mask.data & (mask.codes == 0))
        if isinstance(value, Packed) and box.buffer.unit <= sim.bit_width(value.narrow.data.dtype):
            count, value = value.narrow.data.size // value.data.size, value.narrow
            box, mask = box.bitcast(value.data.dtype), mask.rearrange(lambda x: x.repeat(count, -2))
        stored = mask.data | (mask.codes != 0)
        value = sim.Tensor(value.data, sim.merge_poison(mask.poison, value.poison))
        value = value.rearrange(lambda array: array[stored])
        _write(op, program, frame.state, box.at(stored), value)

    return step


@HANDLERS.handles("tpu.log_buffer")
def _log_buffer(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame, view: print(f"{op.attributes['tag']}{view.read().data}", flush=True)
