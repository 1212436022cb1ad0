"""The CPU target: its passes, in order."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.settings import Mode
from ..lowering.ir import Kernel
from ..lowering.matrix import CapabilityMatrix
from ..lowering.passes.axis_splitting import split_axis
from ..lowering.pipeline import Pipeline
from ..lowering.target import Target
from .checked.bounds import HINT_OPS, BoundsChecks, HintLowering
from .checked.emulation import CoreSwitching, FloatSkipping, tpu_problems
from .checked.races import CopyChecks, WriteChecks
from .checked.taint import TaintChecks
from .devices.remote import RemoteLowering, mailbox_for
from .devices.sync import SYNC_OPS, SyncLowering
from .options import Options, parallel_axes
from .xla import rules  # noqa: F401  (it fills the table)
from .xla.runner import Runner
from .xla.schedule import Schedule, plan
from .xla.shrinking import without_overhang
from .xla.slices import find_slices
from .xla.unblocking import Flattener, snapshot_inputs
from .xla.views import bypass_views


@dataclasses.dataclass(frozen=True, eq=False)
class ScheduledKernel(Kernel):
    """A flattened kernel, which has a buffer for each of the schedule's layouts."""

    schedule: Schedule | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class CpuTarget(Target):
    options: Options = dataclasses.field(default_factory=Options)

    def prepare(self, kernel: Kernel, pipeline: Pipeline) -> Kernel:
        for problem in tpu_problems(kernel, self.options) if self.options.as_tpu else ():
            pipeline.refuse(problem)
        kernel = pipeline.legalise(kernel)
        mailbox = mailbox_for(kernel)
        for name, lowering in self._instrumenters(kernel, mailbox is not None):
            instrument = functools.partial(_instrument, lowering, self.options, mailbox)
            kernel = pipeline.apply(name, instrument, kernel)
        kernel = pipeline.apply("views", bypass_views, kernel)
        kernel = pipeline.apply("slices", find_slices, kernel)
        kernel = pipeline.apply("snapshots", snapshot_inputs, kernel)
        kernel = pipeline.apply("axes", self._split_axes, kernel)
        kernel = pipeline.apply("rows", self._fit_blocks, kernel)
        kernel = pipeline.apply("flatten", self._flatten, kernel)
        return pipeline.legalise(kernel, only_new=True)

    def _instrumenters(self, kernel: Kernel, remote: bool) -> list[tuple[str, Any]]:
        names, options = {op.name for op in kernel.body.walk()}, self.options
        synchronises = bool(names & SYNC_OPS) or "get_barrier_semaphore" in names
        passes = [
            ("floats", FloatSkipping, options.skips_floats),
            ("cores", CoreSwitching, options.cores > 1),
            ("sync", RemoteLowering if remote else SyncLowering, synchronises),
            ("hints", HintLowering, names & HINT_OPS),
            ("bounds", BoundsChecks, options.checked),
            ("copies", CopyChecks, options.check_copies and synchronises),
            ("races", WriteChecks, options.check_races),
            ("taint", TaintChecks, options.check_unwritten),
        ]
        return [(name, lowering) for name, lowering, wanted in passes if wanted]

    def _plan(self, kernel: Kernel) -> Schedule:
        return plan(kernel, "checked mode follows the grid" if self.options.checked else "")

    def _split_axes(self, kernel: Kernel) -> Kernel:
        def programs_at_once(each: Kernel) -> int:
            return math.prod(each.grid[axis].size or 1 for axis in self._plan(each).vectorised)

        for axis in () if self.options.checked else reversed(range(len(kernel.grid))):
            split = split_axis(kernel, axis)
            if split is not None and programs_at_once(split) > programs_at_once(kernel):
                kernel = split
        return kernel

    def _fit_blocks(self, kernel: Kernel) -> Kernel:
        sizes = (pair for b in kernel.buffers for pair in zip(b.array.shape, b.block_shape))
        if not any(block and length % block for length, block in sizes):
            return kernel
        return without_overhang(kernel, self._plan(kernel).vectorised)

    def _flatten(self, kernel: Kernel) -> Kernel:
        schedule = self._plan(kernel)
        flat = Flattener(kernel, schedule.layouts, self.options.filler).run()
        return ScheduledKernel(**vars(flat), schedule=schedule)

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        assert isinstance(kernel, ScheduledKernel) and kernel.schedule is not None
        order = functools.partial(self._index_at_step, kernel)
        return Runner(kernel, kernel.schedule, self.options.filler, order)(arrays)

    def _index_at_step(self, kernel: Kernel, axis: int, step: Any) -> Any:
        size, seed = kernel.grid[axis].size, self.options.seed
        if seed is None or size is None or axis not in parallel_axes(kernel):
            return step
        # A seed gives the order that it gives in upstream's interpreter.
        key = jax.random.key(seed)
        for _ in range(parallel_axes(kernel).index(axis) + 1):
            key, own = jax.random.split(key)
        return jax.random.permutation(own, jnp.arange(size, dtype=np.int32))[step]


def _instrument(lowering: Any, options: Options, mailbox: Any, kernel: Kernel) -> Kernel:
    return lowering(kernel, options, mailbox).run()


def cpu_target(mode: Mode = "cpu") -> CpuTarget:
    return CpuTarget("cpu", "the CPU", CapabilityMatrix(None, {}), Options.of(mode))
