"""`as_chip`: what code sees in its block, and that JAX goes on computing there."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import elementwise, ramp

pytestmark = [
    pytest.mark.quick,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU can pose"),
]


@pytest.mark.parametrize(
    ("name", "kind", "cores"), [("v6e", "TPU v6 lite", 1), ("v5p", "TPU v5", 2), ("7x", "TPU7x", 1)]
)
def test_a_tpu(name, kind, cores):
    x = jnp.ones(3)
    with pl.as_chip(name):
        assert jax.default_backend() == "tpu" and jax.device_count("tpu") == jax.device_count()
        for device in (*jax.devices(), *jax.local_devices(backend="tpu"), *x.devices()):
            assert (device.platform, device.device_kind, device.num_cores) == ("tpu", kind, cores)
        info = pltpu.get_tpu_info()
        assert (str(info.chip_version), info.num_cores) == (name, cores)
        assert pltpu.is_tpu_device() and not plt.is_gpu_device()
        assert not hasattr(jax.devices()[0], "compute_capability")
        with pytest.raises(RuntimeError):
            jax.devices("gpu")


@pytest.mark.parametrize(
    ("name", "architecture", "cores"),
    [("sm80", "8.0", 108), ("H100", "9.0", 132), ("b200", "10.0", 148), ("rocm", "gfx942", 304)],
)
def test_a_gpu(name, architecture, cores):
    with pl.as_chip(name, interpret="triton"):
        device = jax.devices("gpu")[0]
        assert jax.default_backend() == device.platform == "gpu"
        assert (device.compute_capability, device.core_count) == (architecture, cores)
        assert plt.get_gpu_info().arch_name == architecture
        assert plt.is_gpu_device() and not pltpu.is_tpu_device()
        np.testing.assert_array_equal(elementwise(jnp.negative)(ramp(8)), -ramp(8))


def test_it_nests_and_leaves_nothing_behind():
    def members():
        return [dict(vars(x)) for x in (jax.Device, jax.sharding.AbstractDevice)], jax.devices

    before, seen = members(), []
    with pytest.raises(ZeroDivisionError), pl.as_chip("v4"):
        for name in ("h100", "cpu"):
            with pl.as_chip(name):
                seen.append(jax.default_backend())
        thread = threading.Thread(target=lambda: seen.append(jax.default_backend()))
        thread.start()
        thread.join()
        seen.append(jax.default_backend())
        raise ZeroDivisionError
    assert seen == ["gpu", "cpu", "cpu", "tpu"]
    assert members() == before and jax.default_backend() == "cpu"


def test_a_jitted_function_is_traced_again_for_each_chip():
    generation = jax.jit(lambda: pltpu.get_tpu_info().generation)
    for name in ("v4", "v6e", "7x"):
        with pl.as_chip(name):
            assert str(generation()) in name


@pytest.mark.parametrize("mode", [None, "checked", "mosaic"])
def test_meshes_are_made_and_used_as_ever(mode):
    def shard(x):
        assert jax.sharding.get_abstract_mesh().abstract_device.device_kind == "TPU v6 lite"
        return elementwise(lambda x: x + pltpu.get_tpu_info().generation)(x)

    x = ramp(32, 128)
    with pl.as_chip("v6e", interpret=mode):
        mesh = jax.make_mesh((jax.device_count(),), ("x",), devices=jax.devices("tpu"))
        sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))
        with jax.set_mesh(mesh):
            fn = jax.shard_map(shard, out_specs=jax.P("x"))
            np.testing.assert_array_equal(jax.jit(fn).lower(sharded).compile()(sharded), x + 6)


def test_the_simulator_refuses_as_that_chip():
    call = elementwise(lambda x: x.astype(jnp.complex64).real)
    with pl.as_chip("v6e", "mosaic"), pytest.raises(pl.UnsupportedDtypeError, match="TPU v6e"):
        call(ramp(8, 128))


def test_an_unknown_chip():
    with pytest.raises(pl.ArgumentError, match="(?s)names no chip.*v6e.*h100"), pl.as_chip("v9"):
        pass


def test_jaxs_helpers_for_tests_see_the_chip():
    from jax._src import test_util, xla_bridge

    with pl.as_chip("7x"):
        assert test_util.is_device_tpu_at_least(7) and test_util.test_device_matches(["tpu"])
        assert xla_bridge.get_backend("tpu").platform == "tpu"
    with pl.as_chip("h100"):
        assert test_util.is_cuda_compute_capability_equal("9.0") and not test_util.is_device_rocm()
        assert (jnp.ones(3) + 1).sum() == 6
    with pl.as_chip("mi300x"):
        assert test_util.test_device_matches(["rocm"])
    assert test_util.test_device_matches(["cpu"]) and not test_util.is_device_cuda()


def test_a_programs_text_names_its_kernels_as_on_a_chip():
    fn = jax.jit(elementwise(jnp.negative, name="minus-one"))
    with pl.as_chip("7x"):
        assert "minus-one" in fn.lower(ramp(8)).as_text()
        assert fn(ramp(8))[1] == -1
