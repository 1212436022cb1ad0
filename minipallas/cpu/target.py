"""The CPU target: its passes, in order."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..core.calls.launch import Launch
from ..lowering.backends import target_for
from ..lowering.ir import Kernel
from ..lowering.matrix import CapabilityMatrix
from ..lowering.passes.axis_splitting import split_axes
from ..lowering.passes.snapshots import snapshot_stale_inputs
from ..lowering.passes.views import resolve_views
from ..lowering.stages import Check, Legalise, Pass, Stage
from ..lowering.table import Overlay, has_ops_for
from ..lowering.target import Target
from .callbacks import CallbackLowering
from .checked.bounds import BoundsChecks
from .checked.emulation import CoreSwitching, FloatSkipping, tpu_problems
from .checked.programs import ProgramChecks
from .checked.races import CopyChecks, CoreChecks, has_copies
from .checked.subcores import SubcoreChecks, SubcoreCopyChecks, has_barriers
from .checked.taint import TaintChecks
from .devices.remote import ConnectedKernel, connected_devices, lower_sync
from .hints import HintLowering
from .native.target import NativeTarget, native_target
from .options import Options
from .paths import warn_if_native_was_asked_for, why_not_native
from .search.checks import CheckRecording
from .search.values import ValueSearch
from .slices import find_slices
from .xla import rules  # noqa: F401  (it fills the table)
from .xla.runner import Runner
from .xla.schedule import Schedule, plan
from .xla.shrinking import without_overhang
from .xla.unblocking import Unblocker


@dataclasses.dataclass(frozen=True, eq=False)
class ScheduledKernel(ConnectedKernel):
    """A kernel without blocks, which has a buffer for each of the schedule's layouts."""

    plan: Schedule | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class CpuTarget(Target):
    """The target that goes through XLA. `reason` says why a kernel does, once that is known."""

    options: Options = dataclasses.field(default_factory=Options)
    reason: str | None = None

    is_chip: ClassVar[bool] = False
    is_plain_jax: ClassVar[bool] = True

    def portable(self) -> Target:
        return self._portable("callback")

    def for_export(self) -> Target:
        return self._portable("unseen")

    def _portable(self, stuck_waits: Any) -> Target:
        options = dataclasses.replace(self.options, stuck_waits=stuck_waits)
        return dataclasses.replace(self, options=options, reason="as the code must be portable")

    def for_kernel(self, launch: Launch, kernel: Kernel) -> Target:
        def through_xla(reason: str) -> Target:
            warn_if_native_was_asked_for(launch, f"through XLA, {reason}")
            return self._because(reason)

        if reason := self.reason or why_not_native(launch, kernel):
            return through_xla(reason)
        given = (x for x in (launch.overlay or Overlay()).targets if isinstance(x, NativeTarget))
        native = next(given, None) or native_target()
        return dataclasses.replace(native, fallback=lambda why: through_xla(f"as {why}"))

    def _because(self, reason: str) -> Target:
        return dataclasses.replace(self, reason=reason)

    def for_launch(self, launch: Launch) -> Target:
        if launch.cooperating_cores > 1:
            mode = "cpu" if isinstance(launch.mode, str) else launch.mode
            return target_for(dataclasses.replace(launch, mode=mode), "cpu")  # type: ignore[arg-type]
        options = Options.of(launch.mode, launch.search)
        options = dataclasses.replace(options, stuck_waits=self.options.stuck_waits)
        return dataclasses.replace(self, options=options)

    def stages(self, kernel: Kernel) -> Iterator[Stage]:
        options = self.options

        if options.as_tpu:
            yield Check(lambda kernel, _: tpu_problems(kernel, options))
        if options.search:
            yield Pass("findings", CheckRecording.as_pass(options))
        yield Legalise()
        if options.skips_floats:
            yield Pass("floats", FloatSkipping.as_pass(options))
        if options.cores > 1:
            yield Pass("cores", CoreSwitching.as_pass(options))
        yield Pass("sync", functools.partial(lower_sync, options=options), has_ops_for("sync"))
        yield Pass("hints", HintLowering.as_pass(options), has_ops_for("hints"))
        if options.checked:
            yield Pass("bounds", BoundsChecks.as_pass(options))
        copy_checks = SubcoreCopyChecks if has_barriers(kernel) else CopyChecks
        yield Pass("copies", copy_checks.as_pass(options), has_copies)
        yield Pass("subcores", SubcoreChecks.as_pass(options), has_ops_for("subcores"))
        if options.check_races:
            checks = CoreChecks if options.as_tpu else ProgramChecks
            yield Pass("races", checks.as_pass(options))
        if options.check_unwritten:
            yield Pass("taint", TaintChecks.as_pass(options))
        if options.search and options.search.follows:
            yield Pass("origins", ValueSearch.as_pass(options))
        yield Pass("callbacks", CallbackLowering.as_pass(options), has_ops_for("callbacks"))
        yield Pass("views", resolve_views)
        yield Pass("slices", find_slices, is_optimisation=True)
        yield Pass("snapshots", snapshot_stale_inputs)
        yield Pass("axes", self._split_axes)
        yield Pass("rows", self._fit_blocks)
        yield Pass("flatten", self._unblock)
        yield Legalise(only_new=True)

    def schedule(self, kernel: Kernel) -> str:
        assert isinstance(kernel, ScheduledKernel)
        return str(kernel.plan)

    @property
    def path(self) -> str:
        return ", ".join(filter(None, ["through XLA", self.reason]))

    def _plan(self, kernel: Kernel) -> Schedule:
        if any(buffer.symbolic_shape for buffer in kernel.buffers):
            return plan(kernel, "its shapes are symbolic")
        return plan(kernel, "checked mode follows the grid" if self.options.in_order else "")

    def _split_axes(self, kernel: Kernel) -> Kernel:
        def programs_at_once(each: Kernel) -> int:
            return math.prod(each.grid[axis].size or 1 for axis in self._plan(each).vectorised)

        return kernel if self.options.in_order else split_axes(kernel, programs_at_once)

    def _fit_blocks(self, kernel: Kernel) -> Kernel:
        sizes = (pair for b in kernel.buffers for pair in zip(b.array.shape, b.block_shape))
        is_symbolic = any(buffer.symbolic_shape for buffer in kernel.buffers)
        if is_symbolic or not any(block and length % block for length, block in sizes):
            return kernel
        return without_overhang(kernel, self._plan(kernel).vectorised)

    def _unblock(self, kernel: Kernel) -> Kernel:
        schedule = self._plan(kernel)
        flat = Unblocker(kernel, schedule.layouts, self.options.filler).run()
        fields = {field.name: getattr(flat, field.name) for field in dataclasses.fields(Kernel)}
        return ScheduledKernel(**fields, devices=connected_devices(kernel), plan=schedule)

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        assert isinstance(kernel, ScheduledKernel) and kernel.plan is not None
        order = functools.partial(self._index_at_step, kernel)
        return Runner(kernel, kernel.plan, self.options.filler, order)(arrays)

    def _index_at_step(self, kernel: Kernel, axis: int, step: Any) -> Any:
        size, seed = kernel.grid[axis].size, self.options.seed
        if seed is None or size is None or axis not in kernel.parallel_axes:
            return step
        # A seed gives the order that it gives in upstream's interpreter.
        key = jax.random.key(seed)
        for _ in range(kernel.parallel_axes.index(axis) + 1):
            key, own = jax.random.split(key)
        return jax.random.permutation(own, jnp.arange(size, dtype=np.int32))[step]


def cpu_target() -> CpuTarget:
    return CpuTarget("cpu", "the CPU", CapabilityMatrix(None, {}))
