"""DMAs and semaphores.

A DMA lands as late as it may: when a wait needs its bytes. Until then its target is poison, so a
missing or misplaced wait shows, and its source must not change.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core import errors
from ...lowering import simulation as sim
from .buffers import View
from .dataflow import segments
from .machine import Core, Semaphore, memory_space
from .memory import check_writable
from .races import Clock, Signal, Use
from .routes import check_route, check_tiles

HANDLERS = sim.HandlerTable()

# For each op that can address another core, which of its operand groups holds the device id.
_DEVICE_GROUP = {"tpu.enqueue_dma": 4, "tpu.sem_signal": 2}


def names_a_core(op: sim.Op) -> bool:
    group = _DEVICE_GROUP.get(op.name)
    return group is not None and op.attributes["operandSegmentSizes"][group + 1] > 0


def is_remote_copy(op: sim.Op) -> bool:
    group = _DEVICE_GROUP["tpu.enqueue_dma"]
    return op.name == "tpu.enqueue_dma" and any(op.attributes["operandSegmentSizes"][group:][:2])


def _peer(op: sim.Op, program: sim.Program, core: Core, operands: Sequence[Any]) -> Core:
    """The core that an op addresses: by default, its own."""
    device, index = segments(op, operands)[_DEVICE_GROUP[op.name] :][:2]
    devices = core.machine.devices
    device_id = program.integer(device[0], op, "a device id") if device else core.device
    core_id = program.integer(index[0], op, "a core index") if index else core.index
    if not 0 <= device_id < len(devices):
        raise program.undefined(
            op, f"the mesh has {len(devices)} devices, none with id {device_id}"
        )
    if not 0 <= core_id < len(devices[0]):
        raise program.undefined(op, f"a device has {len(devices[0])} cores, so no core {core_id}")
    return devices[device_id][core_id]


def _in_bounds(op: sim.Op, program: sim.Program, view: View) -> View:
    if view.fault:
        raise program.undefined(op, view.fault, "Keep the index inside the ref.")
    return view


def _semaphore(op: sim.Op, program: sim.Program, core: Core, view: View) -> Semaphore:
    return core.semaphore(_in_bounds(op, program, view))


def _wait(op: sim.Op, core: Core, semaphore: Semaphore, amount: int) -> None:
    def stuck() -> Exception:
        problem = f"is {semaphore.count} and nothing will raise it to the {amount} waited for"
        return errors.SemaphoreError(
            semaphore=semaphore.name, problem=problem, location=op.location
        )

    if not semaphore.reaches(amount):
        core.machine.wait(core, lambda: semaphore.reaches(amount), stuck)
    semaphore.take(amount, core.clock)


def _check_unchanged(op: sim.Op, source: View, at_start: sim.Tensor) -> None:
    changed = sim.unsigned(source.read().data) != sim.unsigned(at_start.data)
    if (changed & (at_start.codes == 0)).any():
        raise errors.RaceError(
            ref=source.buffer.name,
            detail="it is written while a DMA is still reading it",
            remedy="Wait for the copy before reusing its source.",
            location=op.location,
        )


def _signal_of(semaphore: sim.Type, moved: View) -> int:
    """A DMA semaphore counts bytes, and a regular one the copies that have any."""
    return moved.size_in_bytes if "dma" in semaphore.element else min(moved.size_in_bytes, 1)


def _finishing(uses: Sequence[Use], start: np.ndarray) -> Callable[[Clock], None]:
    """Ends a DMA's accesses. If the receiver waits first, the sender's read dates from `start`."""

    def finish(clock: Clock) -> None:
        for use in uses:
            use.finish(clock.now if use.clock is clock else start[use.clock.number])

    return finish


@HANDLERS.handles("tpu.enqueue_dma")
def _start(op: sim.Op, program: sim.Program) -> sim.Step:
    [source_type], sent_types, [target_type], [received_type], *_ = segments(op, op.operand_types)
    spaces = memory_space(source_type), memory_space(target_type)

    def step(frame: sim.Frame, *operands: Any) -> None:
        core = frame.state
        [source], sent, [target], [received], *_ = segments(op, operands)
        peer = _peer(op, program, core, operands)
        check_route(op, program, *spaces)
        if "smem" not in spaces:
            check_tiles(op, program, source, target)
        if core.machine.copies_trap:
            _in_bounds(op, program, source)
        target = _in_bounds(op, program, peer.counterpart(target))
        if source.shape != target.shape:
            raise program.undefined(op, f"a DMA copies shape {source.shape} to {target.shape}")
        check_writable(op, program, target)
        value = source.blame_outside(source.read(), op) if source.fault else source.read()
        machine, reads, writes = core.machine, [], []
        if machine.is_shared(spaces[0]):
            reads.append(machine.races.read(core.clock, source, op.location))
        if machine.is_shared(spaces[1]):
            writes.append(machine.races.write(core.clock, target, value, op.location, peer.clock))
        for use in (*reads, *writes):
            use.begin()
        times = core.clock.release()
        target.expect(1)
        target.buffer.memory.poison[target.addresses] = sim.Poison.IN_FLIGHT.code(op)

        def land() -> Signal:
            if not sent and source.buffer is not target.buffer:
                _check_unchanged(op, source, value)
            target.expect(-1)
            target.write(value)
            return Signal(
                _signal_of(received_type, target), times, _finishing(reads + writes, times)
            )

        arrival = _semaphore(op, program, peer, received)
        if _signal_of(received_type, target):  # A copy of no bytes leaves nothing to wait for.
            arrival.arrivals.append(land)
            arrival.last_signal = op
        for view, type_ in zip(sent, sent_types):
            departure = _semaphore(op, program, core, view)
            departure.add(Signal(_signal_of(type_, source), times, _finishing(reads, times)))
            departure.last_signal = op

    return step


@HANDLERS.handles("tpu.wait_dma", "tpu.wait_dma2")
def _wait_for_dma(op: sim.Op, program: sim.Program) -> sim.Step:
    def step(frame: sim.Frame, *operands: Any) -> None:
        groups = segments(op, operands)
        if op.name == "tpu.wait_dma2":
            [semaphore], _, [moved] = groups[:3]
        elif op.attributes.get("wait_target", True):
            [moved], [semaphore] = groups[2:4]
        else:
            [moved], [semaphore] = groups[:2]
        core = frame.state
        _wait(op, core, _semaphore(op, program, core, semaphore), moved.size_in_bytes)

    return step


@HANDLERS.handles("tpu.sem_signal")
def _signal(op: sim.Op, program: sim.Program) -> sim.Step:
    def step(frame: sim.Frame, *operands: Any) -> None:
        view, amount = operands[:2]
        semaphore = _semaphore(op, program, _peer(op, program, frame.state, operands), view)
        semaphore.add(Signal(program.integer(amount, op, "a signal"), frame.state.clock.release()))
        semaphore.last_signal = op

    return step


@HANDLERS.handles("tpu.sem_wait")
def _wait_for_signal(op: sim.Op, program: sim.Program) -> sim.Step:
    def step(frame: sim.Frame, view: View, amount: sim.Tensor) -> None:
        semaphore = _semaphore(op, program, frame.state, view)
        _wait(op, frame.state, semaphore, program.integer(amount, op, "a wait"))

    return step


@HANDLERS.handles("tpu.sem_read")
def _read(op: sim.Op, program: sim.Program) -> sim.Step:
    def step(frame: sim.Frame, view: View) -> sim.Tensor:
        core = frame.state
        semaphore = _semaphore(op, program, core, view)
        # The kernel may be polling, so the other cores and the DMAs have to get on.
        core.machine.wait(core, lambda: True, RuntimeError)
        semaphore.reaches(math.inf)
        semaphore.observe(core.clock)
        return sim.Tensor(np.int32(semaphore.count))

    return step


@HANDLERS.handles("tpu.sem_barrier")
def _barrier(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame: frame.state.allocation("barrier", "from get_barrier_semaphore", op.type)


@HANDLERS.handles("tpu.device_id")
def _device_id(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame: sim.Tensor(np.int32(frame.state.device))


@HANDLERS.handles("tpu.iteration_bound")
def _iteration_bound(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame: sim.Tensor(np.int32(frame.state.grid[op.attributes["dim"]]))
