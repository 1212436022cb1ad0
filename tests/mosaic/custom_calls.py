"""Reads the kernel's custom call out of a lowered program. It imports neither Pallas."""

import jax
from jaxlib.mlir import ir

from tests.mosaic import kernels

V5E = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")


def custom_call_of(name, pl, pltpu):
    """That of a shared kernel, as the given modules lower it."""
    case = kernels.ALL_CASES[name](pl, pltpu)
    on_mesh = name in kernels.MESH_CASES
    sizes, auto = (kernels.DEVICES if on_mesh else 1,), (jax.sharding.AxisType.Auto,)
    mesh = jax.sharding.AbstractMesh(sizes, ("x",), auto, abstract_device=V5E)
    function = case.sharded_call(pl, mesh) if on_mesh else case.call(pl)
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(function).trace(*case.operands)
        return custom_call(traced.lower(lowering_platforms=("tpu",)))


def custom_call(lowered):
    """The text of each attribute, and of the types of the operands and of the results."""
    found = []

    def visit(op):
        is_call = op.name == "stablehlo.custom_call"
        if is_call and op.attributes["call_target_name"].value == "tpu_custom_call":
            fields = {name: _plain(op.attributes[name]) for name in op.attributes}
            fields["operand_types"] = [str(value.type) for value in op.operands]
            fields["result_types"] = [str(value.type) for value in op.results]
            found.append(fields)
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    [fields] = found
    return fields


def _plain(attribute):
    if isinstance(attribute, ir.DictAttr):
        return {entry.name: _plain(entry.attr) for entry in attribute}
    return attribute.value if isinstance(attribute, ir.StringAttr) else str(attribute)
