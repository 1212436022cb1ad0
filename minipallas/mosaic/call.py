"""The custom call that carries a kernel to libtpu, or to the simulator."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core import compat, errors, settings
from ..core.language.hostcall import host_call, mesh_host_call, mlir_call
from ..lowering.ir import Kernel
from . import payload as payloads
from .bindings import ir, new_context
from .call_params import params_of
from .chips import TpuInfo
from .language.params import SideEffectType
from .layouts import Layout
from .module import build_module, symbol_name
from .scalar_memory import held_as_bits

# XLA's numbers for the memories in which it can place an operand or a result.
_COLORS = {"hbm": 0, "vmem": 1, "semaphore": 2, "smem": 4, "host": 5}
_OPERAND_SPACES = ("hbm", "vmem")
_SWITCHES = ("disable_bounds_checks", "disable_semaphore_checks", "skip_device_barrier")
_FLAG_FIELDS = {bool: "boolean_value", int: "integer_value", float: "double_value"}
# The first version of Mosaic's IR in which a product can be asked to fuse a transposition.
_FIRST_WITH_TRANSPOSE_HINT = 13


def launch(kernel: Kernel, info: TpuInfo, arrays: Sequence[Any], simulate: bool) -> list[Any]:
    count, integers = kernel.num_dynamic_bounds, held_as_bits(kernel)
    inputs, outputs = (
        [Layout.of(buffer, info, buffer.ref in integers) for buffer in buffers]
        for buffers in (kernel.operands, kernel.outputs)
    )
    operands = [jnp.asarray(bound, np.int32) for bound in arrays[:count]]
    operands += [layout.to_device(array) for layout, array in zip(inputs, arrays[count:])]
    call = _Call(kernel, info, inputs, outputs)
    run = call.simulate if simulate else call.on_device
    results = run(operands, [layout.array for layout in outputs])
    return [layout.from_device(result) for layout, result in zip(outputs, results)]


def _without_newer_hints(kernel: Kernel, ir_version: int | None) -> Kernel:
    """Drops what a version of Mosaic's IR cannot say. JAX asks for an old one without libtpu."""
    params = params_of(kernel)
    if ir_version is None or ir_version >= _FIRST_WITH_TRANSPOSE_HINT:
        return kernel
    return kernel.replace(compiler_params=params.replace(fuse_transposed_lhs_in_matmul=False))


@dataclasses.dataclass(frozen=True)
class _Call:
    kernel: Kernel
    info: TpuInfo
    inputs: Sequence[Layout]
    outputs: Sequence[Layout]

    @property
    def aliases(self) -> dict[int, int]:
        """A map from the number of an operand of the custom call to that of its result."""
        first = self.kernel.num_dynamic_bounds
        pairs = enumerate(self.kernel.outputs)
        return {first + out.alias: number for number, out in pairs if out.alias is not None}

    def simulate(self, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        from . import simulator

        payload, aliases = self.payload(None), self.aliases
        checked, fillers = (
            self.kernel.checked_outputs,
            [x.filler for x in (*self.inputs, *self.outputs)],
        )
        rest = results, aliases, self.info, settings.over_reads(), checked, fillers
        if self.kernel.uses_the_mesh:
            mesh = self.kernel.mesh
            return mesh_host_call(
                lambda xs: simulator.run_on_mesh(payload, xs, *rest), operands, results, mesh
            )
        return host_call(lambda *xs: simulator.run(payload, xs, *rest), operands, results)

    def on_device(self, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        return mlir_call(self._custom_call, operands, results)

    def _custom_call(self, ctx: Any, *operands: ir.Value) -> Sequence[ir.Value]:
        kernel = self.kernel
        if compat.spans_unmapped_devices(ctx):
            raise errors.UnsupportedKernelError(
                target=f"TPU {self.info.chip_version}",
                kernel=kernel.name,
                reason="the program spans several devices, and this kernel cannot be shared out",
                remedy="Call it inside jax.shard_map, over every axis of the mesh.",
                location=kernel.location,
            )
        payload = self.payload(compat.mosaic_ir_version(ctx))
        # XLA names the instruction, and so its line in a profile, after the inner location.
        with ir.Location.name("custom_call:", ir.Location.name(symbol_name(kernel))):
            return compat.custom_call(
                payloads.CUSTOM_CALL_TARGET_NAME,
                result_types=[compat.tensor_type(aval) for aval in ctx.avals_out],
                operands=operands,
                result_shapes=compat.symbolic_result_shapes(ctx),
                backend_config=payload,
                api_version=1,
                has_side_effect=kernel.has_side_effects,
                operand_output_aliases=self.aliases,
                operand_layouts=[range(aval.ndim)[::-1] for aval in ctx.avals_in],
                result_layouts=[range(aval.ndim)[::-1] for aval in ctx.avals_out],
                extra_attributes=self._attributes(),
            ).results

    def _attributes(self) -> dict[str, Any]:
        kernel, metadata = self.kernel, dict(self.kernel.metadata or {})
        if kernel.uses_the_mesh and kernel.mesh:
            axes = sorted(str(name) for name, _ in kernel.mesh)
            metadata.setdefault("mesh_axes", json.dumps(axes))
        frontend = {"kernel_metadata": json.dumps(metadata, sort_keys=True)} if metadata else {}
        if params_of(kernel).has_side_effects is SideEffectType.DATAFLOW_SIDE_EFFECTING:
            frontend["xla_allow_dce_side_effecting_op"] = "true"
        attributes: dict[str, Any] = {"kernel_name": ir.StringAttr.get(symbol_name(kernel))}
        if frontend:
            texts: Any = {key: ir.StringAttr.get(text) for key, text in frontend.items()}
            attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(texts)
        return attributes

    def payload(self, ir_version: int | None) -> str:
        call_config = {**self._call_config(), **self._colors()}
        with new_context(), ir.Location.unknown():
            module = build_module(_without_newer_hints(self.kernel, ir_version), self.info)
            module.operation.verify()
            return payloads.encode(module, call_config, self._backend_config(), ir_version)

    def _call_config(self) -> dict[str, Any]:
        params, cost = params_of(self.kernel), self.kernel.cost_estimate
        config = {
            "serialization_format": 1,
            "needs_layout_passes": True,
            "has_communication": self.kernel.communicates or None,
            "collective_id": params.collective_id,
            "cost_estimate": cost and dataclasses.asdict(cost),
            "allow_input_fusion": self._fusible_inputs(),
            "internal_scratch_in_bytes": params.internal_scratch_in_bytes,
            "shape_invariant_numerics": None if params.shape_invariant_numerics else False,
            **{name: getattr(params, name) or None for name in _SWITCHES},
        }
        return {key: value for key, value in config.items() if value is not None}

    def _fusible_inputs(self) -> list[bool] | None:
        """Lowering may have added operands after the user's."""
        given = params_of(self.kernel).allow_input_fusion
        count = self.kernel.num_dynamic_bounds + len(self.inputs)
        return None if given is None else [*map(bool, given), *[False] * count][:count]

    def _colors(self) -> dict[str, Any]:
        """Where XLA must put operands and results. An aliased pair shares its place."""
        operands = enumerate(self.kernel.operands, self.kernel.num_dynamic_bounds)
        operand_spaces: dict[int, str | None] = {
            n: x.result_space for n, x in operands if x.result_space in _OPERAND_SPACES
        }
        result_spaces = {
            number: "semaphore" if out.ref.space == "semaphore" else out.result_space
            for number, out in enumerate(self.kernel.outputs)
        }
        for operand, result in self.aliases.items():
            space = operand_spaces.get(operand) or result_spaces[result]
            operand_spaces[operand] = result_spaces[result] = space
        is_tuple = len(result_spaces) > 1
        colors = {
            "input_memory_space_colors": [
                {"operand_index": number, "color": _COLORS[space]}
                for number, space in operand_spaces.items()
                if space in _OPERAND_SPACES
            ],
            "output_memory_space_colors": [
                {"color": _COLORS[space], **({"shape_index": [number]} if is_tuple else {})}
                for number, space in result_spaces.items()
                if space in _COLORS
            ],
        }
        return {key: entries for key, entries in colors.items() if entries}

    def _backend_config(self) -> dict[str, Any]:
        params, config = params_of(self.kernel), {}
        if params.vmem_limit_bytes is not None:
            scope = {"memory_space": _COLORS["vmem"], "offset": 0, "size": params.vmem_limit_bytes}
            config["scoped_memory_configs"] = [scope]
        if params.flags:
            config["flag_configs"] = [
                {"flag_type": name, "value": {_FLAG_FIELDS[type(value)]: value}}  # type: ignore[dict-item]
                for name, value in params.flags.items()
            ]
        return config
