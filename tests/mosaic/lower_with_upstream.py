"""Writes the payload that upstream Pallas gives each shared kernel. Run as a subprocess."""

import pickle
import sys
import warnings

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxlib.mlir import ir

from tests.mosaic import kernels

V5E = jax.sharding.AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")


def payload_of(function, args, mesh):
    with jax.sharding.use_abstract_mesh(mesh):
        module = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).compiler_ir()
    found = []

    def visit(op):
        is_call = op.name == "stablehlo.custom_call"
        if is_call and op.attributes["call_target_name"].value == "tpu_custom_call":
            found.append(op.attributes["backend_config"].value)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    [payload] = found
    return payload


def lower_all():
    for name, build in {**kernels.CASES, **kernels.MESH_CASES}.items():
        on_mesh = name in kernels.MESH_CASES
        devices = kernels.DEVICES if on_mesh else 1
        auto = (jax.sharding.AxisType.Auto,)
        mesh = jax.sharding.AbstractMesh((devices,), ("x",), auto, abstract_device=V5E)
        case = build(pl, pltpu)
        function = case.sharded_call(pl, mesh) if on_mesh else case.call(pl)
        aliases = case.options.get("input_output_aliases", {})
        yield (
            name,
            (payload_of(function, case.operands, mesh), case.operands, case.expected, aliases),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with open(sys.argv[1], "wb") as file:
        pickle.dump(dict(lower_all()), file)
