"""A kernel launch: the operands, the grid, and one pipeline per core."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...lowering import simulation as sim
from .. import payload as payloads
from ..bindings import ir, new_context
from . import arithmetic, dma, memory, vectors
from .buffers import View
from .machine import SHARED_SPACES, Core, Machine, memory_space
from .windows import Window

_HANDLERS = {
    **sim.STANDARD_HANDLERS,
    **arithmetic.HANDLERS,
    **dma.HANDLERS,
    **memory.HANDLERS,
    **vectors.HANDLERS,
}


def run(
    payload: str,
    operands: Sequence[Any],
    results: Sequence[Any],
    aliases: Mapping[int, int] | None = None,
) -> list[np.ndarray]:
    """Returns the custom call's results.

    `results` have a shape and a dtype each; `aliases` maps operand numbers to result numbers.
    """
    return run_on_mesh(payload, [operands], results, aliases)[0]


def run_on_mesh(
    payload: str,
    operands: Sequence[Sequence[Any]],
    results: Sequence[Any],
    aliases: Mapping[int, int] | None = None,
) -> list[list[np.ndarray]]:
    """`run` for devices that may talk to each other, listed in order of logical device id."""
    kernel = _load(payload)
    machine = Machine(len(operands), kernel.cores, kernel.finest_unit)
    devices = [_Device(kernel, arrays, results, dict(aliases or {})) for arrays in operands]
    pipelines = {core: _Pipeline(kernel, devices[core.device], core) for core in machine.cores}
    machine.run(lambda core: pipelines[core].run())
    for core in machine.cores:
        core.check_semaphores()
    for device in devices:
        for index, view in enumerate(device.outputs):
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
    is_parallel = "parallel" in "".join(main.attributes.get("dimension_semantics", ())[:1])
    has_cores = is_parallel and any(map(dma.names_a_core, ops))
    cores = main.attributes["iteration_bounds"][0] if has_cores else 1
    return _Kernel(sim.Program(module, _HANDLERS, "Mosaic"), main, finest_unit, max(cores, 1))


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
        self._outputs: list[Window] = []
        for index, (array, type_) in enumerate(zip(arrays, types, strict=False)):
            if type_.dtype is None:
                raise kernel.program.gap(kernel.main, "with a semaphore as an operand or a result")
            if memory_space(type_) in SHARED_SPACES or index < prefetched:
                core.views[array.buffer.key] = array
                self._refs.append(dataclasses.replace(array, dtype=type_.dtype))
                continue
            is_input = index < len(device.inputs)
            name = f"input {index}" if is_input else f"output {index - len(device.inputs)}"
            self._refs.append(core.allocation(("block", index), f"the block of {name}", type_))
            window = Window(kernel.program, array, self._refs[-1], params[index])
            (self._inputs if is_input else self._outputs).append(window)
        for index, type_ in enumerate(types[len(arrays) :]):
            self._refs.append(core.allocation(("scratch", index), f"scratch {index}", type_))
        self._scalars = self._refs[:prefetched]

    def run(self) -> None:
        core, main = self._core, self._kernel.main.attributes["sym_name"]
        for point in self._points():
            indices = [sim.Tensor(np.int32(index)) for index in point]
            arguments = [*indices, *self._scalars]
            # A double-buffered input arrives before the last step's outputs have left.
            for window in self._inputs:
                if window.is_prefetched:
                    window.fetch(window.locate(arguments, core))
            for window in self._outputs:
                window.move_output(window.locate(arguments, core))
            for window in self._inputs:
                if not window.is_prefetched:
                    window.fetch(window.locate(arguments, core))
            self._kernel.program.call(main, [*indices, *self._refs], core)
        for window in self._outputs:
            window.move_output(None)

    def _points(self) -> Iterator[tuple[int, ...]]:
        axes: list[Sequence[int]] = [range(size) for size in self._core.grid]
        if self._kernel.cores > 1:
            axes[0] = [self._core.index]
        return itertools.product(*axes)
