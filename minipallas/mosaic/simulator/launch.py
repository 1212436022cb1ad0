"""A kernel launch: the operands, the grid, and one pipeline per core."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...core.settings import OverReads
from ...lowering import simulation as sim
from .. import payload as payloads
from ..bindings import ir, new_context
from ..chips import TpuInfo
from . import arithmetic, dma, memory, vectors
from .buffers import View
from .machine import SHARED_SPACES, Core, Machine, Semaphore, memory_space
from .placement import Placement
from .races import Signal
from .windows import Window

_HANDLERS = {
    **sim.STANDARD_HANDLERS,
    **arithmetic.HANDLERS,
    **dma.HANDLERS,
    **memory.HANDLERS,
    **vectors.HANDLERS,
}
# The chip knows whether a block moves this many steps before it does.
_STEPS_AHEAD = 2

_Point = tuple[int, ...]


def run(
    payload: str,
    operands: Sequence[Any],
    results: Sequence[Any],
    aliases: Mapping[int, int] | None = None,
    chip: TpuInfo | None = None,
    over_reads: OverReads = None,
    checked: Collection[int] | None = None,
    fillers: Sequence[np.ndarray | None] = (),
) -> list[np.ndarray]:
    """Returns the custom call's results.

    `results` have a shape and a dtype each; `aliases` maps operand numbers to result numbers.
    Without a `chip`, there is one core with any amount of VMEM. `fillers` may have a mask for each
    input and then each output: its elements that stand for the padding of a block.
    """
    options = aliases, chip, over_reads, checked, fillers
    return run_on_mesh(payload, [operands], results, *options)[0]


def run_on_mesh(
    payload: str,
    operands: Sequence[Sequence[Any]],
    results: Sequence[Any],
    aliases: Mapping[int, int] | None = None,
    chip: TpuInfo | None = None,
    over_reads: OverReads = None,
    checked: Collection[int] | None = None,
    fillers: Sequence[np.ndarray | None] = (),
) -> list[list[np.ndarray]]:
    """`run` for devices that may talk to each other, listed in order of logical device id."""
    kernel = _load(payload)
    cores = kernel.cores
    if chip is not None:
        kernel.placement.check_room(kernel.main, chip)
        if chip.is_megacore and cores == 1 and kernel.can_be_halved:
            cores = 2
    if cores > 1 and kernel.placement.uses_vmem:
        problem = "an array is placed in VMEM, and each of the kernel's cores has its own"
        raise kernel.program.undefined(kernel.main, problem, "Leave the array in HBM.")
    machine = Machine(
        len(operands),
        cores,
        kernel.finest_unit,
        loads_trap=over_reads == "raise",
        copies_trap=over_reads == "raise" if over_reads else kernel.checks_copies,
        has_remote_copies=any(map(dma.is_remote_copy, sim.walk(kernel.main))),
    )
    devices = [_Device(kernel, arrays, results, dict(aliases or {})) for arrays in operands]
    filled = [
        view.at(mask)
        for device in devices
        for view, mask in zip([*device.inputs, *device.outputs], fillers)
        if mask is not None
    ]
    for view in filled:
        view.fill(sim.Poison.PADDING.code())
    pipelines = {core: _Pipeline(kernel, devices[core.device], core) for core in machine.cores}
    machine.run(lambda core: pipelines[core].run())
    for core in machine.cores:
        pipelines[core].return_semaphores()
        core.check_semaphores()
    for view in filled:
        view.write(sim.Tensor(np.zeros(view.shape, view.dtype)))
    for device in devices:
        for index, view in enumerate(device.outputs):
            if checked is None or index in checked:
                kernel.program.check_result(view.buffer.memory, f"output {index}")
    return [
        [
            sim.reinterpret(view.read().data, np.dtype(result.dtype))
            for view, result in zip(device.outputs, results, strict=True)
        ]
        for device in devices
    ]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    program: sim.Program
    main: sim.Op
    finest_unit: int
    # More than one if the first grid axis numbers cores that signal each other.
    cores: int
    placement: Placement
    # Whether two cores would share out its steps. The cores of several devices are not modelled.
    can_be_halved: bool
    # Whether the chip halts at a DMA that is out of bounds.
    checks_copies: bool

    @property
    def bounds(self) -> tuple[int, ...]:
        return self.main.attributes.get("iteration_bounds", ())


@functools.lru_cache(maxsize=64)
def _load(payload: str) -> _Kernel:
    with new_context(), ir.Location.unknown():
        module = sim.parse(payloads.decode(payload))
    [main] = [op for op in module.functions.values() if "tpu.core_type" in op.attributes]
    ops = list(sim.walk(main))
    bitcasts = [op for op in ops if op.name == "tpu.memref_bitcast"]
    types = [type_ for op in bitcasts for type_ in (op.type, *op.operand_types)]
    finest_unit = min((sim.bit_width(type_.dtype) for type_ in types), default=32)
    parallel = _parallel_axes(main)
    has_cores = 0 in parallel and any(map(dma.names_a_core, ops))
    cores = main.attributes["iteration_bounds"][0] if has_cores else 1
    config = json.loads(payload)["custom_call_config"]
    is_local = not config.get("has_communication")
    can_be_halved = is_local and any(main.attributes["iteration_bounds"][a] != 1 for a in parallel)
    program = sim.Program(module, _HANDLERS, "Mosaic")
    return _Kernel(
        program,
        main,
        finest_unit,
        max(cores, 1),
        Placement.of(payload),
        can_be_halved,
        checks_copies=not config.get("disable_bounds_checks"),
    )


def _parallel_axes(main: sim.Op) -> list[int]:
    kinds = main.attributes.get("dimension_semantics", ())
    return [axis for axis, kind in enumerate(kinds) if "parallel" in kind]


class _Device:
    """The operands and results of one device, in HBM."""

    def __init__(
        self,
        kernel: _Kernel,
        operands: Sequence[Any],
        results: Sequence[Any],
        aliases: Mapping[int, int],
    ):
        arrays = map(np.asarray, operands)
        self.grid = [
            bound if bound >= 0 else int(next(arrays).item())  # Dynamic bounds come first.
            for bound in kernel.bounds
        ]
        skipped = sum(bound < 0 for bound in kernel.bounds)
        self.inputs = []
        for index, array in enumerate(arrays):
            self.inputs.append(_allocate(f"input {index}", array, kernel))
            self.inputs[-1].write(sim.Tensor(array))
        donors = {result: self.inputs[operand - skipped] for operand, result in aliases.items()}
        # The inputs that XLA takes for read-only, each with whether it must stay in HBM.
        self.lent = {
            index: index + skipped in kernel.placement.in_hbm
            for index in range(len(self.inputs))
            if index + skipped not in aliases
        }
        self.outputs = [
            donors.get(index) or _allocate(f"output {index}", result, kernel)
            for index, result in enumerate(results)
        ]


def _allocate(name: str, like: Any, kernel: _Kernel) -> View:
    return View.allocate(name, name, like.shape, np.dtype(like.dtype), kernel.finest_unit)


class _Pipeline:
    """One core's walk over the grid."""

    def __init__(self, kernel: _Kernel, device: _Device, core: Core):
        self._kernel, self._core = kernel, core
        core.grid = device.grid
        attributes, body = kernel.main.attributes, kernel.main.regions[0]
        assert body is not None
        types = body.argument_types[len(device.grid) :]
        arrays = [*device.inputs, *device.outputs]
        prefetched = attributes.get("scalar_prefetch", 0)
        params: list[Mapping[str, Any]] = [{}] * prefetched
        params += attributes.get("window_params", [{}] * len(arrays))
        self._refs: list[View] = []
        self._inputs: list[Window] = []
        self._semaphores: dict[Hashable, tuple[View, list[Semaphore]]] = {}
        self.outputs: list[Window] = []
        for index, (array, type_) in enumerate(zip(arrays, types, strict=False)):
            if type_.dtype is None:
                self._refs.append(core.allocation(array.buffer.key, array.buffer.name, type_))
                if not core.index:
                    self._lend_semaphores(array, self._refs[-1], index < len(device.inputs))
                continue
            if index < prefetched:
                self._refs.append(core.allocation(("table", index), f"input {index}", type_))
                self._refs[-1].write(dataclasses.replace(array, dtype=type_.dtype).read())
                continue
            if memory_space(type_) in SHARED_SPACES:
                array.buffer.may_be_callers |= index in device.lent
                core.views[array.buffer.key] = array
                self._refs.append(dataclasses.replace(array, dtype=type_.dtype))
                continue
            is_input = index < len(device.inputs)
            name = f"input {index}" if is_input else f"output {index - len(device.inputs)}"
            self._refs.append(core.allocation(("block", index), f"the block of {name}", type_))
            if memory_space(type_) == "vmem":  # Where XLA has put the array, the block is no copy.
                self._refs[-1].buffer.may_be_callers = not device.lent.get(index, True)
            window = Window(kernel.program, core, array, self._refs[-1], params[index])
            (self._inputs if is_input else self.outputs).append(window)
        for index, type_ in enumerate(types[len(arrays) :]):
            self._refs.append(core.allocation(("scratch", index), f"scratch {index}", type_))
        self._scalars = self._refs[:prefetched]

    def _lend_semaphores(self, counts: View, ref: View, is_input: bool) -> None:
        """Between calls, semaphores are an array of their counts. New ones start at zero."""
        semaphores = self._core.semaphores_in(ref)
        self._semaphores[counts.buffer.key] = counts, semaphores
        for semaphore, count in zip(semaphores, counts.read().data.flat if is_input else ()):
            semaphore.add(Signal(int(count), self._core.clock.release()))

    def _land_copies_for_later_calls(self) -> None:
        for _, semaphores in self._semaphores.values():
            for semaphore in semaphores:
                semaphore.reaches(math.inf)

    def return_semaphores(self) -> None:
        self._land_copies_for_later_calls()  # Other devices may have started more.
        for counts, semaphores in self._semaphores.values():
            final = np.array([semaphore.count for semaphore in semaphores], counts.dtype)
            counts.write(sim.Tensor(final.reshape(counts.shape)))
            for semaphore in semaphores:
                semaphore.count = 0

    def run(self) -> None:
        core, main = self._core, self._kernel.main.attributes["sym_name"]
        tables = [table.read() for table in self._scalars]
        for point, *following in _with_following(self._points(), _STEPS_AHEAD):
            indices = _tensors(point)
            arguments = [*indices, *self._scalars]
            # A double-buffered input arrives before the last step's outputs have left.
            for window in self._inputs:
                if window.is_prefetched:
                    window.fetch(window.locate(arguments))
            for window in self.outputs:
                window.move_output(window.locate(arguments))
            for window in self._inputs:
                if not window.is_prefetched:
                    window.fetch(window.locate(arguments))
            self._kernel.program.call(main, [*indices, *self._refs], core)
            if any(table.buffer.is_changed for table in self._scalars):
                self._check_choices(tables, point, following)
                tables = [table.read() for table in self._scalars]
        self._land_copies_for_later_calls()
        for window in self.outputs:
            window.move_output(None)

    def _check_choices(
        self, before: Sequence[sim.Tensor], point: _Point, following: Sequence[_Point]
    ) -> None:
        """Fails if a step has changed the index of a block that is already chosen."""
        old = []
        for table, contents in zip(self._scalars, before):
            table.buffer.is_changed = False
            old.append(View.allocate(None, table.buffer.name, table.shape, table.dtype, 32))
            old[-1].write(contents)
        inputs = itertools.product(self._inputs, following)
        for window, at in (*inputs, *itertools.product(self.outputs, [point, *following])):
            then, now = (window.index([*_tensors(at), *x]) for x in (old, self._scalars))
            if then != now:
                problem = (
                    f"step {point} changes the block index of {window.array.buffer.name} for step "
                    f"{at} from {then} to {now}, after the chip has chosen that block"
                )
                raise window.fault(problem, "Move such blocks with pltpu.sync_copy.")

    def _points(self) -> Iterator[_Point]:
        """Two cores halve the first parallel axis of even size, or else all of them together."""
        core, grid = self._core, self._core.grid
        axes: list[Sequence[int]] = [range(size) for size in grid]
        if self._kernel.cores > 1:
            axes[0] = [core.index]
        if self._kernel.cores > 1 or len(core.machine.devices[0]) == 1:
            return itertools.product(*axes)
        parallel = _parallel_axes(self._kernel.main)
        halved = [axis for axis in parallel if grid[axis] % 2 == 0][:1] or parallel
        sizes = [grid[axis] for axis in halved]
        half = -(-math.prod(sizes) // 2)

        def is_own(point: _Point) -> bool:
            return np.ravel_multi_index([point[a] for a in halved], sizes) // half == core.index

        return filter(is_own, itertools.product(*axes))


def _tensors(point: _Point) -> list[sim.Tensor]:
    return [sim.Tensor(np.int32(index)) for index in point]


def _with_following(points: Iterator[_Point], count: int) -> Iterator[list[_Point]]:
    """Each point, and as many as there are of the `count` after it."""
    window = list(itertools.islice(points, count + 1))
    while window:
        yield window
        window = [*window[1:], *itertools.islice(points, 1)]
