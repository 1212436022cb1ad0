"""The Triton target: its passes, and the custom call that they end in."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ..core import compat, hostcall
from ..lowering.ir import Kernel
from ..lowering.passes.axis_splitting import axes_text
from ..lowering.passes.dtype_checks import untouched_dtypes
from ..lowering.stages import Check, Legalise, Pass, Stage
from . import capabilities, rules, simulator, tuning  # noqa: F401  (rules fills the table)
from .bindings import ir, new_context
from .grid import LaunchGrid
from .hardware import Gpu
from .language.gpus import get_gpu_info
from .module import build_module, function_name
from .passes import limits, ordering
from .passes.barriers import insert_barriers
from .passes.scratch import has_allocations, hoist_allocations
from .payload import CUSTOM_CALL_TARGET_NAME, Payload
from .signature import Signature


@dataclasses.dataclass(frozen=True, eq=False)
class TritonTarget(Gpu):
    def dtype_remedy(self, dtype: np.dtype) -> str:
        if dtype.kind == "c":
            return "Pass the real and imaginary parts as two arrays."
        return "Convert it outside the kernel to a dtype of at least 8 bits, such as bfloat16."

    def stages(self, kernel: Kernel) -> list[Stage]:
        return [
            Check(limits.check_call),
            Legalise(),
            Check(untouched_dtypes),
            Check(ordering.accumulators, when=ordering.has_several_steps),
            Pass("order", ordering.order_axes, when=ordering.has_several_steps),
            Pass("aliases", ordering.separate_stale_inputs, when=lambda kernel: kernel.aliases),
            Legalise(only_new=True, when=lambda kernel: not all(op.rule for op in kernel.walk())),
            Pass("barriers", insert_barriers),
            Pass("scratch", hoist_allocations, when=has_allocations),
            Check(limits.check_sizes),
        ]

    def schedule(self, kernel: Kernel) -> str | None:
        reasons = kernel.ordered_axes.items()
        parts = [f"in order over {axes_text(kernel.grid, [axis])}: {why}" for axis, why in reasons]
        return "; ".join(parts) or None

    def emit(self, kernel: Kernel) -> str:
        with new_context():
            return str(build_module(kernel, Signature.of(kernel), self))

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        if schedule := self.schedule(kernel):
            warnings.warn(
                f"{self.label} runs the kernel {kernel.name} ({kernel.location}) {schedule}. That "
                "is slow. If the steps are independent, pass plt.CompilerParams() to say so.",
                RuntimeWarning,
                stacklevel=1,
            )
        signature = Signature.of(kernel)
        if signature.takes_device:
            arrays = [*arrays, lax.axis_index(tuple(name for name, _ in kernel.mesh))]
        operands = [
            x.astype(wanted.dtype) for x, wanted in zip(arrays, signature.operands, strict=True)
        ]
        payload, used = self._payload(kernel, signature), len(kernel.outputs)
        if simulate:
            run = functools.partial(_simulate, payload, signature, used)
            results = hostcall.host_call(run, operands, signature.results[:used])
        else:
            rule = functools.partial(_custom_call, payload, signature, kernel)
            results = hostcall.mlir_call(rule, operands, signature.results)
        return [x.astype(output.array.dtype) for x, output in zip(results, kernel.outputs)]

    def _payload(self, kernel: Kernel, signature: Signature) -> Payload:
        bytecode = io.BytesIO()
        with new_context():
            build_module(kernel, signature, self).operation.write_bytecode(bytecode)
        return Payload(
            name=function_name(kernel),
            bytecode=bytecode.getvalue(),
            grid=LaunchGrid.of(kernel).shape,
            num_warps=tuning.num_warps(kernel, self),
            num_stages=tuning.num_stages(kernel, self),
        )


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


def _simulate(payload: Payload, signature: Signature, used: int, *operands: Any) -> list[Any]:
    return simulator.run(payload, operands, signature.results, signature.aliases, used)


def _custom_call(
    payload: Payload, signature: Signature, kernel: Kernel, ctx: Any, *operands: Any
) -> Sequence[Any]:
    def row_major(arrays: Sequence[Any]) -> list[list[int]]:
        return [list(reversed(range(len(array.shape)))) for array in arrays]

    config = payload.backend_config()
    if kernel.metadata is not None:
        config["serialized_metadata"] = ir.StringAttr.get(json.dumps(dict(kernel.metadata)))
    return compat.custom_call(
        CUSTOM_CALL_TARGET_NAME,
        result_types=[
            ir.RankedTensorType.get(x.shape, compat.dtype_to_ir_type(x.dtype))
            for x in signature.results
        ],
        operands=operands,
        backend_config=config,
        api_version=4,
        has_side_effect=kernel.has_side_effects,
        operand_layouts=row_major(signature.operands),
        result_layouts=row_major(signature.results),
        operand_output_aliases=signature.aliases,
    ).results
