"""Lowered StableHLO modules as things to pass between processes, compile and simulate."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from ..core import compat, hostcall
from ..core.launch import Launch, call_p
from ..lowering.ir import ArrayType
from ..lowering.target import Target
from ..triton.payload import CustomCall
from .probes import DTYPES
from .targets import needs_x64, operand_types, platform_of, retarget

Types = Sequence[tuple[tuple[int, ...], str]]


def _structs(types: Types) -> list[Any]:
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape, dtype in types]


def types_of(arrays: Sequence[Any]) -> Types:
    return [(tuple(array.shape), str(array.dtype)) for array in arrays]


def types_from_json(pairs: Sequence[Any]) -> Types:
    return [(tuple(shape), dtype) for shape, dtype in pairs]


@dataclasses.dataclass(frozen=True)
class Module:
    """The text of a module that calls one kernel, with the types of its `main`."""

    text: str
    inputs: Types
    outputs: Types

    @classmethod
    def of(cls, launch: Launch, target: Target) -> Module:
        launch = retarget(launch, target.for_reading())
        inputs = operand_types(launch)
        # Outside its shard_map, a result no longer varies over the mesh.
        plain = [compat.ShapedArray(x.aval.shape, x.aval.dtype) for x in launch.outputs]
        outputs = tuple(dataclasses.replace(x, aval=a) for x, a in zip(launch.outputs, plain))
        call = functools.partial(call_p.bind, launch=dataclasses.replace(launch, outputs=outputs))
        with jax.enable_x64(needs_x64([*inputs, *plain])):
            traced = jax.jit(lambda *arrays: call(*arrays), keep_unused=True).trace(*inputs)
            text = traced.lower(lowering_platforms=(platform_of(target),)).as_text()
        return cls(text, types_of(inputs), types_of(traced.out_info))

    @property
    def arguments(self) -> list[Any]:
        return _structs(self.inputs)

    @property
    def needs_x64(self) -> bool:
        return needs_x64(_structs([*self.inputs, *self.outputs])) or "64>" in self.text

    def call(self, *arrays: Any, simulate: bool = False, ptx_of: Target | None = None) -> list[Any]:
        """Calls the module in a jitted function. With `simulate`, its kernel runs on the CPU.

        That is in a simulator, or as the PTX that it compiles to for the GPU `ptx_of`.
        """

        def emit(ctx: Any, *operands: Any) -> Sequence[Any]:
            outer = ctx.module_context
            inner = ir.Module.parse(self.text)
            name = compat.merge_modules(
                outer.module, "kernel_module", inner, dst_symtab=outer.symbol_table
            )
            for custom_call in list(_kernel_calls(outer.module)) if simulate else ():
                _simulate_in_place(ctx, custom_call, ptx_of)
            results = outer.symbol_table[name].type.results
            return func.CallOp(results, name, list(operands)).results

        return hostcall.mlir_call(emit, arrays, _structs(self.outputs))

    def simulate(
        self, arrays: Sequence[np.ndarray], ptx_of: Target | None = None
    ) -> list[np.ndarray]:
        with jax.enable_x64(self.needs_x64), hostcall.original_errors():
            results = jax.jit(functools.partial(self.call, simulate=True, ptx_of=ptx_of))(*arrays)
            return [np.asarray(result) for result in results]

    def gpu_calls(self) -> list[CustomCall]:
        """Its calls of Triton kernels."""
        with compat.new_mlir_context():
            module = ir.Module.parse(self.text)
            return list(map(_gpu_call, _kernel_calls(module)))

    def kernel_ops(self) -> list[str]:
        """The name of each op in the kernel's own MLIR."""
        from ..mosaic import bindings as mosaic
        from ..mosaic import payload
        from ..triton import bindings as triton

        with compat.new_mlir_context():
            module = ir.Module.parse(self.text)
            payloads = [_payload(op) for op in _kernel_calls(module)]
        names = []
        for each in payloads:
            is_mosaic = isinstance(each, str)
            with (mosaic if is_mosaic else triton).new_context():
                kernel = payload.decode(each) if is_mosaic else ir.Module.parse(each.text)
                names += [op.name for op in _walk(kernel.operation)][1:]
        return names


def _walk(op: Any) -> Iterator[Any]:
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _walk(inner.operation)


def _kernel_calls(module: Any) -> Iterator[Any]:
    for op in _walk(module.operation):
        if op.name == "stablehlo.custom_call":
            name = op.attributes["call_target_name"].value
            if name == "tpu_custom_call" or "triton" in name:
                yield op


def _payload(op: Any) -> Any:
    from ..triton.compilers.xla import payload_in

    if op.attributes["call_target_name"].value == "tpu_custom_call":
        return op.attributes["backend_config"].value
    key = "mhlo.backend_config" if "mhlo.backend_config" in op.attributes else "backend_config"
    return payload_in(ir.DictAttr(op.attributes[key]))


def _array_types(values: Sequence[Any]) -> tuple[ArrayType, ...]:
    dtypes = {str(compat.dtype_to_ir_type(dtype)): dtype for dtype in DTYPES}
    return tuple(ArrayType(tuple(x.type.shape), dtypes[str(x.type.element_type)]) for x in values)


def _aliases(op: Any) -> dict[int, int]:
    from jaxlib.mlir.dialects import stablehlo

    has_aliases = "output_operand_aliases" in op.attributes
    declared = op.attributes["output_operand_aliases"] if has_aliases else ()
    return {
        alias.operand_index: (alias.output_tuple_indices or [0])[0]
        for alias in map(stablehlo.OutputOperandAlias, declared)
    }


def _gpu_call(op: Any) -> CustomCall:
    types = _array_types(op.operands), _array_types(op.results)
    has_effect = "has_side_effect" in op.attributes and op.attributes["has_side_effect"].value
    return CustomCall(_payload(op), *types, tuple(_aliases(op).items()), has_effect)


def _simulate_in_place(ctx: Any, op: Any, ptx_of: Any) -> None:
    from ..mosaic import simulator as mosaic
    from ..triton import simulator as triton
    from ..triton.compilers import Request
    from ..triton.ptx.call import runner

    operands, results = (
        [compat.ShapedArray(x.shape, x.dtype) for x in _array_types(values)]
        for values in (op.operands, op.results)
    )
    payload, aliases = _payload(op), _aliases(op)
    simulator: Any = mosaic if isinstance(payload, str) else triton

    def run(*values: np.ndarray) -> list[np.ndarray]:
        return simulator.run(payload, values, results, aliases)

    if ptx_of is not None:
        run = runner(Request(_gpu_call(op), ptx_of))  # type: ignore[assignment]

    def simulated(*arrays: Any) -> list[Any]:
        return hostcall.host_call(run, arrays, results)

    own = ctx.replace(avals_in=operands, avals_out=results, primitive=None)
    with ir.InsertionPoint(op):
        for old, new in zip(op.results, compat.lower_fun(simulated)(own, *op.operands)):
            old.replace_all_uses_with(new)
    op.erase()
