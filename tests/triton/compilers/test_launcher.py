"""The custom call that launches what the triton package has compiled."""

import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import gpu_triton
from jaxlib.mlir import ir

import minipallas as pl
from minipallas import triton as plt
from minipallas.triton.compilers import Compiled, launcher
from minipallas.triton.compilers.offline import offline_gpu
from minipallas.triton.compilers.xla import has_cuda_plugin
from minipallas.triton.ptx import launch
from tests.helpers import copy_kernel
from tests.triton.harness import call_for, compile_for, lower_for

pytestmark = pytest.mark.usefixtures("by_the_package")

X = np.arange(600 * 8, dtype=np.float32).reshape(600, 8)


def adding(**options):
    def kernel(x_ref, y_ref, o_ref):
        o_ref[...] = x_ref[...] + y_ref[...].sum()

    spec = pl.BlockSpec((2, 4), lambda i, j: (i, j))
    options |= dict(compiler_params=plt.CompilerParams(num_warps=2), input_output_aliases={0: 0})
    return pl.pallas_call(kernel, X, grid=(300, 2), in_specs=[spec] * 2, out_specs=spec, **options)


def message_in(lowered):
    found = []

    def visit(op):
        if op.name == "stablehlo.custom_call" and "mhlo.backend_config" in op.attributes:
            found.append(op.attributes["mhlo.backend_config"]["opaque"].value_bytes)
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    [opaque] = found
    return zlib.decompress(opaque)


@pytest.mark.quick
@pytest.mark.skipif(not hasattr(gpu_triton, "TritonKernel"), reason="it needs a GPU's plugin")
@pytest.mark.parametrize("metadata", [None, {"ü": "x" * 200}])
def test_the_message_is_the_one_that_jaxlib_writes(metadata):
    call, code = call_for("sm90", adding(metadata=metadata), X, X), "some code " * 2000
    kernel = gpu_triton.TritonKernel("kernel", 2, 1, 70000, code, "", 90)
    parameters = [gpu_triton.create_array_parameter(0, 16)] * 3
    theirs = gpu_triton.TritonKernelCall(kernel, 300, 2, 1, parameters)
    ours = launcher.kernel_call(call, Compiled(code, 64, 70000), pl.get_target("sm90"))
    assert ours == theirs.to_proto("kernel", call.metadata_text.encode())


@pytest.mark.quick
@pytest.mark.parametrize("chip", ["sm75", "sm90", "sm120"])
def test_xla_builds_the_program(chip):
    """Where JAX has its CUDA plugin, that reads the message and assembles the PTX."""
    compile_for(chip, adding(), X, X)


def test_ptx_mode_runs_the_very_code_that_is_launched(monkeypatch):
    texts, run = [], launch.run
    monkeypatch.setattr(launch, "run", lambda ptx, *rest: texts.append(ptx) or run(ptx, *rest))
    call, x = lambda x: pl.pallas_call(copy_kernel, x)(x), X[:4]
    with pl.force_interpret("ptx"):
        np.testing.assert_array_equal(call(x), x)
    assert texts[0].encode() in message_in(lower_for("sm90", call, x))
    # The launcher passes the two buffers, and then its own pointers.
    assert len(re.findall(r"\.param \.u64", texts[0])) == 2 + launcher.NULL_PARAMETERS


def test_an_alias_and_an_effect_reach_the_call():
    def printing(x_ref):
        pl.debug_print("{}", x_ref[0, 0])

    assert "operand_index = 0" in lower_for("sm90", adding(), X, X).as_text()
    unused = lambda x: (pl.pallas_call(printing, ())(x), x)[1]
    assert "has_side_effect = true" in lower_for("sm90", unused, X).as_text()


def on_amd(kind, fn, *args):
    device = jax.sharding.AbstractDevice(kind, num_cores=None, platform="rocm")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        return jax.jit(fn).trace(*args).lower(lowering_platforms=("rocm",))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "architecture"), [("gfx942", "gfx942"), ("AMD Instinct MI250X", "gfx90a")]
)
def test_rocm_gets_a_code_object_for_its_gpu(kind, architecture):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.exp(x_ref[...] @ x_ref[...])

    x = np.ones((32, 32), np.float32)
    if jax.__version_info__ < launcher.FIRST_JAX_WITH_CODE_OBJECTS:
        with pytest.raises(pl.CompilerError, match="launcher of this JAX cannot take"):
            on_amd(kind, pl.pallas_call(kernel, x), x)
        return
    first, second = (message_in(on_amd(kind, pl.pallas_call(kernel, x), x)) for _ in range(2))
    assert b"\x7fELF" in first and architecture.encode() in first
    assert first == second  # So JAX's persistent cache finds the program again.


@pytest.mark.skipif(not has_cuda_plugin(), reason="needs JAX's CUDA plugin")
@pytest.mark.quick
def test_the_code_is_for_the_gpu_that_holds_the_arguments():
    mesh = jax.sharding.Mesh([offline_gpu(80)], "x")
    x = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=jax.NamedSharding(mesh, jax.P()))
    assert b".target sm_80" in message_in(jax.jit(adding()).lower(x, x))


@pytest.mark.skipif(
    jax.__version_info__ < launcher.FIRST_JAX_WITH_CODE_OBJECTS, reason="no AMD GPU is served"
)
def test_an_amd_gpu_with_narrow_warps_is_refused():
    with pytest.raises(pl.CompilerError, match="32 threads for gfx1100"):
        on_amd("gfx1100", pl.pallas_call(copy_kernel, X), X)
