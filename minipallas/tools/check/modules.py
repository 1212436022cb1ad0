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

from ...core import compat
from ...core.calls.launch import Launch, call_p
from ...core.language import hostcall
from ...lowering.backends import BACKENDS
from ...lowering.custom_calls import array_types, custom_calls
from ...lowering.target import Target
from ...lowering.vendor import LoweredCall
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

    def call(
        self, *arrays: Any, simulate: bool = False, compiled_for: Target | None = None
    ) -> list[Any]:
        """Calls the module in a jitted function. With `simulate`, its kernel runs on the CPU.

        A simulator then runs its IR or, where it can, its code for the target `compiled_for`.
        """

        def emit(ctx: Any, *operands: Any) -> Sequence[Any]:
            outer = ctx.module_context
            inner = ir.Module.parse(self.text)
            name = compat.merge_modules(
                outer.module, "kernel_module", inner, dst_symtab=outer.symbol_table
            )
            for op, call in list(_kernel_calls(outer.module)) if simulate else ():
                _simulate_in_place(ctx, op, call, compiled_for)
            results = outer.symbol_table[name].type.results
            return func.CallOp(results, name, list(operands)).results

        return hostcall.mlir_call(emit, arrays, _structs(self.outputs))

    def simulate(
        self, arrays: Sequence[np.ndarray], compiled_for: Target | None = None
    ) -> list[np.ndarray]:
        with jax.enable_x64(self.needs_x64), hostcall.original_errors():
            results = jax.jit(
                functools.partial(self.call, simulate=True, compiled_for=compiled_for)
            )(*arrays)
            return [np.asarray(result) for result in results]

    def kernel_ops(self) -> list[str]:
        """The name of each op in the kernel's own MLIR."""
        with compat.new_mlir_context():
            module = ir.Module.parse(self.text)
            calls = [call for _, call in _kernel_calls(module)]
        return [name for call in calls for name in call.op_names()]


def _kernel_calls(module: Any) -> Iterator[tuple[Any, LoweredCall]]:
    """Each custom call of a kernel: its MLIR op, and what its backend reads in it."""
    for name, op in custom_calls(module):
        for backend in BACKENDS:
            if call := backend.read_call(name, op):
                yield op, call


def _simulate_in_place(ctx: Any, op: Any, call: LoweredCall, compiled_for: Target | None) -> None:
    operands, results = (
        [compat.ShapedArray(x.shape, x.dtype) for x in array_types(values)]
        for values in (op.operands, op.results)
    )
    run = call.simulator(results, compiled_for)

    def simulated(*arrays: Any) -> list[Any]:
        return hostcall.host_call(run, arrays, results)

    own = ctx.replace(avals_in=operands, avals_out=results, primitive=None)
    with ir.InsertionPoint(op):
        for old, new in zip(op.results, compat.lower_fun(simulated)(own, *op.operands)):
            old.replace_all_uses_with(new)
    op.erase()
