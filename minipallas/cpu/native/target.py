"""The native target: its passes, in order."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

from ...core.calls.launch import Launch
from ...core.errors import MinipallasError, UnsupportedKernelError
from ...lowering.ir import DmaOp, Kernel, RefIndexOp
from ...lowering.passes.axis_splitting import split_axes
from ...lowering.passes.repeated_lanes import drop_repeated_lanes
from ...lowering.passes.scratch_outputs import give_scratch_to_outputs
from ...lowering.passes.snapshots import snapshot_stale_inputs
from ...lowering.passes.sums.parts import is_derived
from ...lowering.passes.views import has_gathered_views, resolve_gathered_views
from ...lowering.stages import Consult, Legalise, Pass, Stage
from ...lowering.table import has_ops_for
from ...lowering.target import Target
from ..devices.remote import lower_sync
from ..hints import HintLowering
from ..options import Options
from ..slices import find_slices
from . import call, rules  # noqa: F401  (the rules fill the table)
from .capabilities import MATRIX
from .handler import why_unavailable
from .machines import AVX2, Machine, host
from .module import build_module
from .padding import keep_used_padding
from .schedule import count_programs, plan, with_sums_in_parts


@dataclasses.dataclass(frozen=True, eq=False)
class NativeTarget(Target):
    """Native code for `machine`. After a refusal, `fallback(reason)` makes the next target."""

    machine: Machine = AVX2
    fallback: Callable[[str], Target] | None = None

    is_chip: ClassVar[bool] = False
    exports_symbolic_shapes: ClassVar[bool] = False

    def after_refusal(self, problem: MinipallasError) -> Target | None:
        return self.fallback and self.fallback(problem.summary)

    def for_kernel(self, launch: Launch, kernel: Kernel) -> Target:
        if launch.cooperating_cores > 1:
            raise UnsupportedKernelError(
                target=self.label,
                kernel=kernel.name,
                reason="its cores signal each other, and so must run side by side",
                remedy='Ask for the target "cpu", which simulates them.',
                location=kernel.location,
            )
        return self

    def stages(self, kernel: Kernel) -> Iterator[Stage]:
        sync = functools.partial(lower_sync, options=Options(), for_native=True)
        yield Consult()
        yield Consult(for_pass="sync", when=_has_gathered_copies)
        yield Pass("sync", sync, _has_gathered_copies)
        yield Pass("views", resolve_gathered_views, has_gathered_views)
        yield Pass("slices", find_slices, is_optimisation=True)
        yield Pass("snapshots", snapshot_stale_inputs)
        yield Pass("outputs", lambda kernel: give_scratch_to_outputs(kernel, count_programs))
        yield Pass("lanes", drop_repeated_lanes, is_optimisation=True)
        yield Pass("axes", lambda kernel: split_axes(kernel, count_programs))
        yield Pass("parts", with_sums_in_parts, is_derived)
        yield Pass("padding", keep_used_padding)
        yield Legalise()
        yield Pass("sync", sync, has_ops_for("sync"))
        yield Pass("hints", HintLowering.as_pass(), has_ops_for("hints"))
        yield Legalise(only_new=True, when=_has_new_ops)

    def schedule(self, kernel: Kernel) -> str:
        return str(plan(kernel))

    @property
    def path(self) -> str:
        path, problem = f"native code for {self.machine.vectors}", why_unavailable()
        return f"{path}, which cannot run here, as {problem}" if problem else path

    def emit(self, kernel: Kernel) -> str:
        return build_module(kernel, plan(kernel), self.machine).text

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        return call.launch(kernel, plan(kernel), self.machine, arrays)


def _has_gathered_copies(kernel: Kernel) -> bool:
    """Native code has no view through an array of indices, so such a copy must go early."""
    copies = (op for op in kernel.body.walk() if isinstance(op, DmaOp))
    views = (view for op in copies for end in (op.source, op.destination) for view in end.views)
    return any(isinstance(x, RefIndexOp) and x.static_index.has_arrays for x in views)


def _has_new_ops(kernel: Kernel) -> bool:
    return any(op.rule is None for op in kernel.walk())


def native_target(machine: Machine | None = None) -> NativeTarget:
    return NativeTarget("native", "the CPU's native code", MATRIX, machine or host() or AVX2)
