"""The Triton target: its passes, and the custom call that they end in."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import settings
from ..core.calls.launch import Launch
from ..core.errors import MemoryLimitError, MinipallasError
from ..core.language import hostcall
from ..lowering.ir import Kernel
from ..lowering.passes.axis_splitting import axes_text
from ..lowering.passes.dtype_checks import untouched_dtypes
from ..lowering.passes.generator import lower_generator, uses_the_generator
from ..lowering.passes.grid_loops import loop_over_ordered_axes
from ..lowering.passes.local_dma import has_semaphores, lower_local_dma
from ..lowering.passes.loop_ends import peel_branches, sink_results, trim_idle_iterations
from ..lowering.passes.promotion import promote_scratch
from ..lowering.passes.repeated_lanes import drop_repeated_lanes
from ..lowering.passes.scratch_outputs import give_scratch_to_outputs
from ..lowering.passes.simplification import simplify
from ..lowering.passes.tiling.budget import Budget
from ..lowering.passes.views import has_gathered_views, resolve_gathered_views
from ..lowering.stages import Attempt, Check, Consult, Legalise, Pass, Stage
from ..lowering.table import is_deferred
from ..lowering.target import StageRunner
from ..lowering.vendor import DeviceModel, PeakRates, Toolchain
from . import capabilities, fitting, rules, simulator, sums, tuning  # noqa: F401  (rules fills the table)
from .bindings import new_context
from .block_advice import blocks_for_shared_memory, smaller_blocks
from .compilers import SHARED_MEMORY, Request, compiler_for, xla
from .compilers.toolchain import GpuToolchain
from .grid import LaunchGrid
from .hardware import Gpu
from .language.gpus import get_gpu_info, kind_with
from .language.params import CompilerParams
from .models import model_with
from .module import build_module, function_name
from .passes import limits, ordering
from .passes.aliases import separate_stale_inputs
from .passes.barriers import insert_barriers
from .passes.over_reads import mask_over_reads
from .passes.scratch import has_allocations, hoist_allocations
from .payload import CustomCall, Payload
from .signature import Signature

_LAUNCH_SECONDS = 4e-6
_NOTES_SHOWN = 3  # `explain` shows them all.
# By compute capability: the vendor's dense bfloat16 and float32 FLOP/s, bytes/s, and
# multiprocessors of an A100 (80 GB), an H100 and a B200, all SXM, and an MI300X.
_DATASHEETS = {
    80: (312e12, 19.5e12, 2.04e12, 108),
    90: (989e12, 67e12, 3.35e12, 132),
    100: (2250e12, 75e12, 7.7e12, 148),
    0: (1307e12, 163e12, 5.3e12, 304),
}


@dataclasses.dataclass(frozen=True, eq=False)
class TritonTarget(Gpu):
    """A GPU, with the stages that lower a kernel for it.

    Attributes:
        runs_ptx: whether a simulated kernel is compiled first.
        keeps_ir: whether a lowered call carries the kernel's IR, whichever compiler it is for.
        any_order: whether a derivative may make its sums with atomics. None for any other kernel.
    """

    runs_ptx: bool = False
    keeps_ir: bool = False
    any_order: bool | None = None

    exports_symbolic_shapes = False
    moves_blocks = False

    @property
    def platform(self) -> str:
        return "rocm" if self.is_rocm else "cuda"

    def device(self) -> jax.sharding.AbstractDevice:
        kind = kind_with(self.capability)
        return jax.sharding.AbstractDevice(kind, num_cores=None, platform=self.platform)

    def device_model(self) -> DeviceModel:
        return model_with(self.capability)

    def toolchain(self) -> Toolchain:
        return GpuToolchain(self)

    def rates(self, kernel: Kernel) -> PeakRates | None:
        if self.capability not in _DATASHEETS:
            return None
        half, single, bandwidth, multiprocessors = _DATASHEETS[self.capability]
        return PeakRates(
            {"bfloat16": half, "float32": half / 2, "int8": 2 * half, "float64": single / 2}
            | ({} if self.capability == 80 else {"float8": 2 * half}),
            single / 2,  # The datasheets count a multiply-add as two.
            bandwidth,
            exact_slowdown=half / 2 / single,
            launch_seconds=_LAUNCH_SECONDS,
            programs=multiprocessors,
        )

    def for_launch(self, launch: Launch) -> TritonTarget:
        target = dataclasses.replace(self, runs_ptx=True) if launch.mode == "ptx" else self
        any_order = bool(launch.backend_setting("any_order"))
        return dataclasses.replace(target, any_order=any_order) if launch.order else target

    def for_reading(self) -> TritonTarget:
        return dataclasses.replace(self, keeps_ir=True)

    def for_kernel(self, launch: Launch, kernel: Kernel) -> TritonTarget:
        # One device's share of a call prefetches its origin, which is no table of the user's.
        num_tables = launch.num_prefetch - 1 if launch.origins else launch.num_prefetch
        has_tables = num_tables > 0 and kernel.compiler_params is None
        ports = has_tables or ordering.is_for_a_tpu(kernel)
        return dataclasses.replace(self, ports=True) if ports else self

    def dtype_remedy(self, dtype: np.dtype) -> str:
        if dtype.kind == "c":
            return "Pass the real and imaginary parts as two arrays."
        return "Convert it outside the kernel to a dtype of at least 8 bits, such as bfloat16."

    def better_remedy(self, problem: MinipallasError, kernel: Kernel) -> str | None:
        if isinstance(kernel.compiler_params, CompilerParams):
            return None
        if not isinstance(problem, MemoryLimitError) or problem.memory == limits.SCRATCH_MEMORY:
            return None
        if problem.memory == SHARED_MEMORY:
            needed, available = (int(x.split()[0]) for x in (problem.needed, problem.limit))
            return blocks_for_shared_memory(kernel, needed, available)
        return smaller_blocks(kernel, self)

    def takes(self, compiler_params: Any) -> bool:
        """A TPU's say which axes are parallel. The rest of them tune a TPU, and change no value."""
        return True

    def prepare(self, kernel: Kernel, pipeline: StageRunner) -> Kernel:
        def attempt(budget: Budget | None) -> Attempt:
            return pipeline.attempt(self.stages(kernel, budget), kernel)

        return pipeline.accept(fitting.best_attempt(kernel, self, attempt))

    def stages(self, kernel: Kernel, budget: Budget | None = None) -> list[Stage]:
        """With a `budget`, the kernel is tiled."""

        def is_ordered(kernel: Kernel) -> bool:
            return bool(kernel.ordered_axes)

        def is_ported(kernel: Kernel) -> bool:
            return self.ports or is_ordered(kernel) or budget is not None

        room = 4 * (capabilities.REGISTERS if budget is None else 2 * budget.elements)
        order = Pass("order", ordering.order_axes, when=ordering.has_several_steps)
        multiprocessors = _DATASHEETS.get(self.capability, _DATASHEETS[90])[-1]
        parts = sums.last_stage(multiprocessors)
        legalising: list[Stage] = [parts, Legalise(), order]
        if budget is not None:  # The order is easier to find before the tiling adds its loops.
            legalising = [order, *fitting.stages(budget, parts), Legalise()]
        loops = functools.partial(
            loop_over_ordered_axes, most_bytes=room, keeps_padding=self.ports, budget=budget
        )
        aliases = functools.partial(separate_stale_inputs, over_reads=self.ports)
        programs = functools.partial(limits.programs_with_room, target=self)
        outputs = functools.partial(give_scratch_to_outputs, programs=programs)
        dma = functools.partial(lower_local_dma, takes=lambda op: is_deferred(op, "dma"))
        generator = functools.partial(
            lower_generator, takes=lambda op: is_deferred(op, "generator")
        )
        return [
            Check(limits.check_call),
            Consult(for_pass="generator", when=uses_the_generator),
            Pass("generator", generator, when=uses_the_generator),
            Consult(
                for_pass="dma",
                when=lambda kernel: (
                    self.ports or has_semaphores(kernel) or has_gathered_views(kernel)
                ),
            ),
            Pass("outputs", outputs, when=lambda kernel: self.ports),
            Pass(
                "lanes", drop_repeated_lanes, when=lambda kernel: self.ports, is_optimisation=True
            ),
            Pass("dma", dma, when=has_semaphores),
            Pass("views", resolve_gathered_views, when=has_gathered_views),
            *sums.first_stages(multiprocessors, self.any_order),
            *legalising,
            Check(untouched_dtypes),
            Pass("aliases", aliases, when=lambda kernel: kernel.aliases),
            Pass("loops", loops, when=is_ported),
            Pass("peel", peel_branches, when=is_ordered),
            Pass("trim", trim_idle_iterations, when=is_ordered),
            Pass(
                "promote",
                functools.partial(promote_scratch, most_bytes=room),
                when=is_ported,
                is_optimisation=True,
            ),
            Pass("sink", sink_results, when=is_ordered),
            Pass("simplify", simplify, when=is_ported),
            Pass("masks", mask_over_reads, when=lambda kernel: self.ports),
            Legalise(only_new=True, when=lambda kernel: not all(op.rule for op in kernel.walk())),
            Pass("barriers", functools.partial(insert_barriers, target=self)),
            Pass("scratch", hoist_allocations, when=has_allocations),
            Check(limits.check_sizes),
        ]

    def schedule(self, kernel: Kernel) -> str | None:
        parts = [
            f"in order over {axes_text(kernel.grid, [axis])}: {why.reason}"
            for axis, why in kernel.ordered_axes.items()
        ]
        if notes := list(dict.fromkeys(note.text for note in kernel.tiling)):
            rest = [f"and {len(notes) - _NOTES_SHOWN} more"] if len(notes) > _NOTES_SHOWN else []
            parts.append(f"tiled: {', '.join(notes[:_NOTES_SHOWN] + rest)}")
        return "; ".join(parts) or None

    def warning(self, kernel: Kernel) -> str | None:
        programs = math.prod(LaunchGrid.of(kernel).shape)
        if not kernel.ordered_axes or programs >= capabilities.ENOUGH_PROGRAMS:
            return None
        noun = "program" if programs == 1 else "programs"
        return (
            f"its ordered axes leave {programs} {noun}, and a large GPU "
            f"needs about {capabilities.ENOUGH_PROGRAMS} to be busy. Use smaller blocks along the "
            "other axes, or declare parallel an axis whose steps are independent."
        )

    def fast_memory(self, kernel: Kernel) -> tuple[str, int, int]:
        return "shared memory", tuning.staged_bytes(kernel, self), self.shared_memory

    def emit(self, kernel: Kernel) -> str:
        with new_context():
            return str(build_module(kernel, Signature.of(kernel), self))

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        if any(why.is_avoidable for why in kernel.ordered_axes.values()):
            warnings.warn(
                f"{self.label} runs the kernel {kernel.name} ({kernel.location}) "
                f"{self.schedule(kernel)}. That may be slow. If the steps are independent, pass "
                "plt.CompilerParams() to say so.",
                RuntimeWarning,
                stacklevel=1,
            )
        signature = Signature.of(kernel)
        if signature.takes_device:
            arrays = [*arrays, lax.axis_index(tuple(name for name, _ in kernel.mesh))]
        operands = [
            _as_dtype(x, wanted.dtype) for x, wanted in zip(arrays, signature.operands, strict=True)
        ]
        call = CustomCall(
            self._payload(kernel, signature),
            signature.operands,
            signature.results,
            tuple(signature.aliases.items()),
            kernel.has_side_effects,
            None if kernel.metadata is None else tuple(dict(kernel.metadata).items()),
        )
        if simulate:
            run = self._simulator(kernel, signature, call)
            results = hostcall.host_call(run, operands, signature.results[: len(kernel.outputs)])
        elif self.keeps_ir:
            results = xla.bind(call, operands)
        else:
            results = compiler_for(self).launch(Request(call, self, kernel.location), operands)
        return [_as_dtype(x, output.array.dtype) for x, output in zip(results, kernel.outputs)]

    def _simulator(
        self, kernel: Kernel, signature: Signature, call: CustomCall
    ) -> Callable[..., list[np.ndarray]]:
        if self.runs_ptx:
            from .ptx.call import Legend, runner

            return runner(Request(call, self, kernel.location), Legend.of(kernel, signature))
        rest = call.results, signature.aliases, len(kernel.outputs), settings.over_reads()
        return lambda *arrays: simulator.run(call.payload, arrays, *rest, kernel.checked_outputs)

    def _payload(self, kernel: Kernel, signature: Signature) -> Payload:
        with new_context():
            text = build_module(kernel, signature, self).operation.get_asm(enable_debug_info=True)
        return Payload(
            name=function_name(kernel),
            text=text,
            grid=LaunchGrid.of(kernel).shape,
            num_warps=tuning.num_warps(kernel, self),
            num_stages=tuning.num_stages(kernel, self),
        )


def _as_dtype(x: Any, dtype: np.dtype) -> Any:
    """Converts to or from the bytes in which a kernel writes 4-bit elements, if it must."""
    if x.dtype != dtype and x.dtype in capabilities.FLOAT4:
        return lax.bitcast_convert_type(x, jnp.uint4).astype(dtype)
    if x.dtype != dtype and dtype in capabilities.FLOAT4:
        return lax.bitcast_convert_type(x.astype(jnp.uint4), dtype)
    return x.astype(dtype)


@functools.cache
def for_capability(capability: int) -> TritonTarget:
    label = "ROCm" if capability == capabilities.ROCM else f"sm_{capability}"
    return TritonTarget("triton", f"Triton on {label}", capabilities.matrix(capability), capability)


TARGETS = {
    **{f"sm{capability}": for_capability(capability) for capability in capabilities.COMPILED},
    "rocm": for_capability(capabilities.ROCM),
}


def current_target(platform: str = "cuda") -> TritonTarget:
    """The target for the GPU that JAX is compiling for; an H100 where it names none."""
    return for_capability(
        capabilities.ROCM if platform == "rocm" else get_gpu_info().compute_capability
    )
