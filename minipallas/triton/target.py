"""The Triton target: its passes, and the custom call that they end in."""

from __future__ import annotations

import dataclasses
import functools
import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ..core import compat, hostcall
from ..lowering.ir import Kernel
from ..lowering.pipeline import Pipeline
from ..lowering.target import Target
from . import capabilities, rules, simulator, tuning  # noqa: F401  (rules fills the table)
from .bindings import ir, new_context
from .grid import LaunchGrid
from .language.gpus import get_gpu_info
from .module import build_module, function_name
from .passes import limits  # noqa: F401  (rules fills the table)
from .passes.barriers import insert_barriers
from .passes.hazards import find_hazards
from .passes.scratch import hoist_allocations
from .payload import CUSTOM_CALL_TARGET_NAME, Payload
from .signature import Signature


@dataclasses.dataclass(frozen=True, eq=False)
class TritonTarget(Target):
    """`capability` is CUDA's compute capability, such as 90, or `capabilities.ROCM`."""

    capability: int

    @property
    def is_rocm(self) -> bool:
        return self.capability == capabilities.ROCM

    @property
    def shared_memory(self) -> int:
        return capabilities.shared_memory(self.capability)

    def dtype_remedy(self, dtype: np.dtype) -> str:
        if dtype.kind == "c":
            return "Pass the real and imaginary parts as two arrays."
        return "Convert it outside the kernel to a dtype of at least 8 bits, such as bfloat16."

    def prepare(self, kernel: Kernel, pipeline: Pipeline) -> Kernel:
        for problem in limits.check_call(kernel, self):
            pipeline.refuse(problem)
        kernel = hoist_allocations(pipeline.legalise(kernel))
        for problem in limits.check_dtypes(kernel, self):
            pipeline.refuse(problem)
        for problem in (*limits.check_sizes(kernel, self), *find_hazards(kernel, self)):
            pipeline.refuse(problem)
        return pipeline.apply("barriers", insert_barriers, kernel)

    def emit(self, kernel: Kernel) -> str:
        with new_context():
            return str(build_module(kernel, Signature.of(kernel), self))

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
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
            grid=LaunchGrid.of(kernel.grid).shape,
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
