"""The Mosaic target, for each TPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..core import errors
from ..core.launch import Launch
from ..lowering.ir import Kernel
from ..lowering.pipeline import Pipeline
from ..lowering.target import Target
from . import call, rules  # noqa: F401  (importing the rules adds them to the table)
from .bindings import ir, new_context
from .blocks import call_problems, params_of
from .capabilities import COMPILED_CHIPS, FLOAT4, INTEGERS_64, matrix_of
from .chips import TpuInfo, get_tpu_info, get_tpu_info_for_chip
from .module import build_module
from .passes import int64  # noqa: F401  (importing the rules adds them to the table)
from .passes.capacity import capacity_problems
from .passes.hazards import hazards
from .passes.reshaped_refs import has_awkward_views, stage_awkward_views


@dataclasses.dataclass(frozen=True, eq=False)
class MosaicTarget(Target):
    """One TPU, which `info` describes. Only a simulated one `allocates_hbm` in a kernel."""

    info: TpuInfo
    allocates_hbm: bool = False

    def dtype_remedy(self, dtype: np.dtype) -> str:
        if dtype in INTEGERS_64:
            return "Use int32 or uint32, or pass pltpu.CompilerParams(emulate_int64=True)."
        if dtype.kind == "c":
            return "Keep the real and imaginary parts in two float32 arrays."
        if dtype in FLOAT4:
            return "Use a float8 type, or TPU 7x."
        return "Use float32." if dtype == np.float64 else super().dtype_remedy(dtype)

    def prepare(self, kernel: Kernel, pipeline: Pipeline) -> Kernel:
        if has_awkward_views(kernel):
            kernel = pipeline.apply("views", stage_awkward_views, kernel)
        emulates = params_of(kernel).emulate_int64
        first = self.with_matrix(int64.widened_matrix(self.matrix)) if emulates else self
        known = len(pipeline.problems)
        lowered = pipeline.legalise(kernel, first)
        problems = [
            *(self._missing_dtypes(kernel, first) if len(pipeline.problems) == known else ()),
            *call_problems(kernel, self),
            *hazards(kernel, self),
            *capacity_problems(kernel, self),
        ]
        for problem in problems:
            pipeline.refuse(problem)
        if emulates:
            lowered = pipeline.legalise(pipeline.apply("int64", int64.split_words, lowered), self)
        return lowered

    def _missing_dtypes(self, kernel: Kernel, holder: Target) -> Iterator[errors.MinipallasError]:
        """For the buffers that no op touches."""
        for buffer in kernel.buffers:
            if not holder.matrix.holds(buffer.array.dtype):
                yield errors.UnsupportedDtypeError(
                    target=self.label,
                    dtype=str(buffer.array.dtype),
                    op=buffer.label,
                    remedy=self.dtype_remedy(buffer.array.dtype),
                    location=buffer.location,
                )

    def emit(self, kernel: Kernel) -> str:
        with new_context(), ir.Location.unknown():
            return str(build_module(kernel, self.info))

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        results = call.launch(kernel, self.info, int64.split_arrays(kernel, arrays), simulate)
        return int64.join_results(kernel, results)


@functools.cache
def target_of(info: TpuInfo) -> MosaicTarget:
    return MosaicTarget("mosaic", f"TPU {info.chip_version}", matrix_of(info), info)


def current_target() -> MosaicTarget:
    """The TPU of the abstract mesh in force, or the one attached, or else a v5e."""
    return target_of(get_tpu_info())


def interpreting_target(launch: Launch) -> MosaicTarget:
    """A TPU to simulate, with as many cores as a call wants."""
    info = dataclasses.replace(get_tpu_info(), num_cores=launch.cooperating_cores)
    allowed = getattr(launch.mode, "allow_hbm_allocation_in_run_scoped", True)
    return dataclasses.replace(target_of(info), allocates_hbm=allowed)


TARGETS: dict[str, Target] = {
    str(chip): target_of(get_tpu_info_for_chip(chip, 2 if chip.supports_megacore else 1))
    for chip in COMPILED_CHIPS
}
