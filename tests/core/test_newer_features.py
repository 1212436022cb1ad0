"""Each thing that the newest JAX and its Pallas added works, or is refused by name."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import copy_kernel, elementwise, every_mode, ramp, tpu_modes

X = ramp(8, 128) % 7
FLOATS, INTS = pltpu.VMEM.like(X), pltpu.VMEM(X.shape, np.int32)
needs_0_12_2 = pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="needs jax 0.12.2")


def through_a_union(x_ref, o_ref, union):
    first, (second, third) = union
    first[...] = x_ref[...] + 1
    value = first[...]
    second[...], third["ints"][...] = 2 * value, value.astype(np.int32)
    o_ref[...] = union[1][0][...] + third["ints"][...]
    assert len(union) == 2


@every_mode
def test_a_union_gives_its_groups(mode):
    union = pl.RefUnion(FLOATS, (FLOATS, {"ints": INTS}))

    def scoped(x_ref, o_ref):
        pl.run_scoped(lambda refs: through_a_union(x_ref, o_ref, refs), union)

    assert_array_equal(pl.pallas_call(scoped, X, interpret=mode)(X), 3 * X + 3)
    call = pl.pallas_call(through_a_union, X, scratch_shapes=[union], interpret=mode)
    assert_array_equal(call(X), 3 * X + 3)


def test_one_group_of_a_union_does_not_hold_what_another_was_given():
    def kernel(x_ref, o_ref, union):
        union[0][...] = x_ref[...]
        o_ref[...] = union[1][...]

    scratch = [pl.RefUnion(FLOATS, FLOATS)]
    with pytest.raises(pl.UninitializedReadError, match=r"union\[1\]"):
        pl.pallas_call(kernel, X, scratch_shapes=scratch, interpret="checked")(X)


@pytest.mark.parametrize("groups", [(), (FLOATS, pltpu.SMEM.like(X)), (FLOATS, X)])
def test_a_union_needs_buffers_in_one_space(groups):
    with pytest.raises(pl.ArgumentError, match="RefUnion: refs must be buffers in one"):
        pl.RefUnion(*groups)


def test_the_host_space_describes_a_buffer():
    assert pl.HOST is jax.memory.Space.Host
    assert pl.HOST((8, 128), np.float32) == pl.MemoryRef(FLOATS.inner_aval, pl.HOST)


def pipelined(body, mode, params=None, **options):
    def kernel(x_ref, o_ref):
        half = pl.BlockSpec((8, 128), lambda i: (i, 0))
        pltpu.emit_pipeline(body, grid=(2,), in_specs=half, out_specs=half, **options)(x_ref, o_ref)

    far, x = pl.BlockSpec(memory_space=pl.ANY), np.vstack([X, X])
    call = dict(in_specs=[far], out_specs=far, interpret=mode, compiler_params=params)
    return pl.pallas_call(kernel, x, **call)(x) - x


@pytest.mark.parametrize(
    "mode", ["mosaic", pltpu.InterpretParams(detect_races=True, exact_dma_clock_slots=1)]
)
def test_options_that_cannot_change_a_value(mode):
    params = pltpu.CompilerParams(use_compiler_pipeline_emitter=True)
    assert_array_equal(pipelined(copy_kernel, mode, params), 0)


@tpu_modes
def test_semaphores_stay_ordered_without_their_write_effect(mode):
    def kernel(o_ref, sem):
        pl.semaphore_signal(sem, 3, _unsafe_no_write_effect=True)
        pl.semaphore_wait(sem, 1, _unsafe_no_write_effect=True)
        o_ref[...] = jnp.full(X.shape, pl.semaphore_read(sem), X.dtype)
        pl.semaphore_wait(sem, 2)

    scratch = [pltpu.SemaphoreType.REGULAR]
    assert_array_equal(pl.pallas_call(kernel, X, scratch_shapes=scratch, interpret=mode)(), 2)


@pytest.fixture
def set_option():
    """Sets one of JAX's options for the length of a test."""
    before = {}

    def set_option(name, value):
        before[name] = getattr(jax.config, name)
        jax.config.update(name, value)

    yield set_option
    for name, value in before.items():
        jax.config.update(name, value)


@needs_0_12_2
def test_jaxs_option_gives_pipelines_their_step(set_option):
    def body(step, x_ref, o_ref):
        o_ref[...] = x_ref[...] + step.index[0]

    set_option("jax_pallas_tpu_pipeline_explicit_indices", True)
    assert_array_equal(pipelined(body, True)[::8, 0], [0, 1])
    assert_array_equal(pipelined(copy_kernel, True, _explicit_indices=False), 0)


@needs_0_12_2
def test_subnormal_numbers_are_kept_if_jax_keeps_them(set_option):
    set_option("jax_cpu_flush_subnormals", False)
    x = np.full(X.shape, 1e-40, np.float32)
    with pl.force_cpu_path("native"), pytest.warns(RuntimeWarning, match="subnormal numbers"):
        assert_array_equal(elementwise(jnp.log)(x), jnp.log(x))
        assert_array_equal(elementwise(lambda x: x + x)(x), x + x)


@pytest.mark.quick
def test_no_gradient_passes_through_a_ref_that_was_made_without():
    newer = jax.__version_info__ >= (0, 12, 2)

    def fn(x):
        ref = jax.new_ref(2 * x, **({"grad": False} if newer else {"kind": "no_grad_no_remat"}))
        ref[...] += x
        total = lax.fori_loop(0, 2, lambda _, total: total + ref[...] * x, x)
        return total + jax.ref.freeze(ref)

    assert_array_equal(jax.grad(lambda x: elementwise(fn)(x).sum())(X), 1 + 6 * X)


@pytest.mark.parametrize("name", ["BF16_BF16_F32_X9", "TF32_TF32_F32", "F16_F16_F32"])
def test_the_cpu_spells_out_a_dot_algorithm_that_xla_lacks(name):
    dot = elementwise(lambda x: lax.dot(x, x.T, precision=lax.DotAlgorithmPreset[name]))
    assert_allclose(dot(X), X @ X.T)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint4])
def test_the_cpu_multiplies_matrices_of_4_bit_integers(dtype):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.dot(x_ref[...], x_ref[...], preferred_element_type=jnp.int32)

    x = np.arange(64 * 64, dtype=np.int32).reshape(64, 64) % 15 + jnp.iinfo(dtype).min
    with pl.force_cpu_path("xla"):
        np.testing.assert_array_equal(pl.pallas_call(kernel, x)(x.astype(dtype)), x @ x)


@needs_0_12_2
@every_mode
def test_a_dot_with_block_scaling_is_refused(mode):
    def dot(x):
        scaling = lax.BlockScaling(jnp.ones((8, 4)))
        return lax.dot_general_ext(x, x, (((1,), (1,)), ((), ())), lhs_block_scaling=scaling)

    with pytest.raises(pl.UnsupportedOpError, match="dot_general_ext") as caught:
        elementwise(dot, interpret=mode)(X)
    assert "lax.dot_general_ext" in caught.value.location.text


@needs_0_12_2
def test_random_bits_in_a_tiled_order_are_refused():
    from jax._src import rng_order
    from jax._src.random import prng

    def bits(_):
        return prng.random_bits(jax.random.key(0), 32, X.shape, order=rng_order.Tiled(X.shape))[0]

    with pytest.raises(pl.OutOfScopeError, match="random bits in the order Tiled"):
        elementwise(bits)(X)


@needs_0_12_2
@tpu_modes
def test_a_loop_over_blocks_of_a_value(mode):
    def fn(x):
        def step(i, result):
            return lax.block_update(
                result, lax.block_slice(x, (8, 128), (8 * i, 0)) * i, (8 * i, 0)
            )

        return lax.nd_loop((2,), step, x)

    x = np.vstack([X, X])
    assert_array_equal(elementwise(fn, interpret=mode)(x), jax.jit(fn)(x))
