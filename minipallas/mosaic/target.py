"""The Mosaic target, for each TPU."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ..core.calls.launch import Launch
from ..lowering.ir import Kernel
from ..lowering.passes.dtype_checks import untouched_dtypes
from ..lowering.stages import Check, Consult, Legalise, Pass, Stage
from ..lowering.target import Target
from ..lowering.vendor import DeviceModel, PeakRates, Toolchain
from . import call, rules  # noqa: F401  (importing the rules adds them to the table)
from .bindings import ir, new_context
from .call_params import has_foreign_params, params_of
from .capabilities import COMPILED_CHIPS, FLOAT4, INTEGERS_64, matrix_of
from .chips import TpuInfo, abstract_device, get_tpu_info, get_tpu_info_for_chip
from .hardware import Tpu, buffers_on_the_host
from .libtpu import Libtpu
from .module import build_module
from .passes import int64
from .passes.adaptations import without_gpu_params
from .passes.aliases import join_aliases, with_alike_layouts
from .passes.atomics import atomics_between_cores, has_atomics, order_atomics
from .passes.block_layouts import lay_out_blocks
from .passes.blocks import call_problems, has_unfit_blocks
from .passes.capacity import ask_for_all_vmem, capacity_problems, outgrows_allowance, vmem_use
from .passes.carries import align_carries, carries_integers
from .passes.copies_in_flight import copies_in_flight
from .passes.cores import runs_on_two_cores, separate_cores, shared_block_hazards
from .passes.enclosing_tiles import fetch_enclosing_tiles
from .passes.hazards import hazards
from .passes.large_operands import keep_in_hbm, overfills_vmem
from .passes.merged_steps import merge_steps
from .passes.order import guard_order, guard_warning, has_doubtful_order
from .passes.reshaped_refs import has_awkward_views, stage_awkward_views
from .passes.slots import check_slots_once, has_shared_slots
from .passes.tables import changes_a_table, table_hazards
from .passes.written_inputs import protect_written_inputs, without_spares, written_inputs
from .rates import peak_rates


@dataclasses.dataclass(frozen=True, eq=False)
class MosaicTarget(Tpu):
    @property
    def platform(self) -> str:
        return "tpu"

    def device(self) -> jax.sharding.AbstractDevice:
        return abstract_device(self.info.chip_version)

    def device_model(self) -> DeviceModel | None:
        model = super().device_model()
        return model and dataclasses.replace(model, has_coords=True)

    def toolchain(self) -> Toolchain:
        return Libtpu(self)

    def rates(self, kernel: Kernel) -> PeakRates:
        return peak_rates(kernel, self.info)

    def dtype_remedy(self, dtype: np.dtype) -> str:
        if dtype in INTEGERS_64:
            return "Use int32 or uint32, or pass pltpu.CompilerParams(emulate_int64=True)."
        if dtype.kind == "c":
            return "Keep the real and imaginary parts in two float32 arrays."
        if dtype in FLOAT4:
            return "Use a float8 type, or TPU 7x."
        return "Use float32." if dtype == np.float64 else super().dtype_remedy(dtype)

    def takes(self, compiler_params: Any) -> bool:
        return True

    def stages(self, kernel: Kernel) -> Iterator[Stage]:
        emulates, info = params_of(kernel).emulate_int64, self.info
        matrix = int64.widened_matrix(self.matrix) if emulates else self.matrix
        first = dataclasses.replace(
            self,
            matrix=matrix,
            in_flight=copies_in_flight(kernel),
            on_the_host=buffers_on_the_host(kernel),
        )
        on_two_cores = functools.partial(runs_on_two_cores, info=info)
        yield Pass("params", without_gpu_params, when=has_foreign_params)
        yield Check(atomics_between_cores, when=has_atomics)
        yield Consult(first, when=has_atomics)
        yield Pass("carries", align_carries, when=carries_integers)
        yield Check(lambda kernel, _: untouched_dtypes(kernel, first))
        yield Pass("pairs", functools.partial(with_alike_layouts, info=info), lambda x: x.aliases)
        is_unfit = functools.partial(has_unfit_blocks, info=info)
        yield Pass("tiles", functools.partial(fetch_enclosing_tiles, info=info), when=is_unfit)
        yield Pass("layouts", functools.partial(lay_out_blocks, info=info), when=is_unfit)
        yield Pass(
            "hbm",
            functools.partial(keep_in_hbm, info=info),
            when=functools.partial(overfills_vmem, info=info),
        )
        yield Pass("merge", merge_steps, when=lambda x: x.tiling, is_optimisation=True)
        yield Pass("atomics", order_atomics, when=has_atomics)
        yield Check(call_problems)
        yield Check(hazards)
        yield Check(table_hazards, when=changes_a_table)
        yield Check(shared_block_hazards, when=on_two_cores)
        yield Pass("cores", functools.partial(separate_cores, info=info), when=on_two_cores)
        yield Pass("order", functools.partial(guard_order, target=self), when=has_doubtful_order)
        yield Pass("aliases", join_aliases, when=lambda kernel: kernel.aliases)
        yield Consult(first, when=has_awkward_views)
        yield Pass("views", stage_awkward_views, when=has_awkward_views)
        yield Pass("slots", check_slots_once, when=has_shared_slots)
        yield Check(capacity_problems)
        yield Legalise(first)
        if emulates:
            yield Pass("int64", int64.split_words)
            yield Legalise()
        yield Pass(
            "vmem",
            functools.partial(ask_for_all_vmem, info=info),
            when=functools.partial(outgrows_allowance, info=info),
        )
        yield Pass("inputs", protect_written_inputs, when=written_inputs)

    def schedule(self, kernel: Kernel) -> str | None:
        return "; ".join(note.text for note in kernel.tiling) or None

    def warning(self, kernel: Kernel) -> str | None:
        return guard_warning(kernel)

    def fast_memory(self, kernel: Kernel) -> tuple[str, int, int]:
        return "VMEM", *vmem_use(kernel, self.info)

    def emit(self, kernel: Kernel) -> str:
        with new_context(), ir.Location.unknown():
            return str(build_module(kernel, self.info))

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        results = call.launch(kernel, self.info, int64.split_arrays(kernel, arrays), simulate)
        return int64.join_results(kernel, without_spares(kernel, results))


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
