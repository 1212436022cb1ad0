"""Whole calls: their parameters, memory spaces, batching, cores and payloads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from tests import helpers
from tests.helpers import copy_kernel, elementwise, f32, lowered_text, ramp
from tests.mosaic import harness
from tests.mosaic.harness import CHIPS, COMPILED, HBM, MODES, SMEM, check, compile_for, numbers

X = ramp(16, 128)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
on_the_tpu = pytest.mark.parametrize("mode", ["mosaic", COMPILED])


def copy(**options):
    return pl.pallas_call(copy_kernel, X, grid=2, in_specs=[ROWS], out_specs=ROWS, **options)


@pytest.mark.parametrize("chip", CHIPS)
def test_tpu_info_follows_the_abstract_mesh(chip):
    with harness.on_chip(chip):
        info = pltpu.get_tpu_info()
        assert pltpu.is_tpu_device()
    assert (str(info.chip_version), info.num_cores) == (chip, 1 + (chip in ("v4", "v5p")))


@pytest.mark.parametrize("kind", ["TPU v6", "TPU v9"])
def test_an_unknown_tpu_is_refused_unless_a_known_one_stands_in(kind):
    device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform="tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        assert pltpu.is_tpu_device()
        for ask in (pltpu.get_tpu_info, lambda: lowered_text(copy(), X, platform="tpu")):
            with pytest.raises(
                pl.OutOfScopeError, match=f'TPU "{kind}"(?s:.*)TPU v6 lite'
            ) as error:
                ask()
            assert error.value.location.file in (__file__, helpers.__file__)
        np.testing.assert_array_equal(copy()(X), X)
        with pl.lowering.override(pl.get_target("v6e")):
            assert pltpu.get_tpu_info().generation == 6
            assert "tpu_custom_call" in lowered_text(copy(), X, platform="tpu")


def test_tpu_info_with_no_tpu():
    assert pltpu.get_tpu_info().chip_version is pltpu.ChipVersion.TPU_V5E
    assert not pltpu.is_tpu_device()


@pytest.mark.quick
@pytest.mark.compilers
def test_parameters_reach_the_compiler():
    params = pltpu.CompilerParams(
        dimension_semantics=[pltpu.PARALLEL],
        allow_input_fusion=[True],
        vmem_limit_bytes=1 << 20,
        has_side_effects=True,
        flags={"XLA_TPU_FORCE_LP_LLO_SCHEDULER": True},
        disable_bounds_checks=True,
        disable_semaphore_checks=True,
    )
    cost = pl.CostEstimate(flops=77, transcendentals=0, bytes_accessed=5)
    call = copy(compiler_params=params, cost_estimate=cost, name="my_copy", metadata={"k": "v"})
    compiled = compile_for(lambda x: call(pltpu.with_memory_space_constraint(x, pltpu.HBM)), X)
    assert compiled.cost_analysis()["flops"] == 77
    assert all(part in compiled.as_text() for part in ("%my_copy", str(1 << 20), '"k"'))


@on_the_tpu
@pytest.mark.parametrize("axis", [1, 2])
def test_vmap_over_a_tiled_dimension(mode, axis):
    x = np.stack([X, -X, 2 * X], axis)
    check(mode, jax.vmap(copy(), axis, axis), x, expected=x)


@on_the_tpu
def test_nested_vmap_of_vectors_and_scalars(mode):
    x, scales = numbers(3, 2, 40), numbers(2, 3)
    call = jax.vmap(jax.vmap(elementwise(jnp.multiply)), (0, 1))
    check(mode, call, x, scales, expected=x * scales.T[..., None])


@on_the_tpu
def test_vmap_of_copies_from_hbm(mode):
    def kernel(picks, x, out):
        pltpu.sync_copy(x.at[picks[0]], out)

    call = pl.pallas_call(kernel, f32(8, 128), in_specs=[SMEM, HBM])
    x, picks = ramp(3, 8, 128, 2), np.int32([[2], [0]])
    expected = np.stack([x[2, ..., 0], x[0, ..., 1]])
    check(mode, jax.vmap(call, (0, 3)), picks, x, expected=expected)


@on_the_tpu
def test_windows_that_start_before_their_arrays(mode):
    padded = pl.BlockSpec((pl.Element(8, (3, 5)), 128), lambda i: (8 * i, 0))
    options = dict(grid=3, in_specs=[padded], out_specs=padded, input_output_aliases={0: 0})
    check(mode, elementwise(jnp.negative, **options), X, expected=-X)


@on_the_tpu
def test_an_output_that_may_be_revisited(mode):
    def kernel(x, out):
        out[...] = jnp.where(pl.program_id(0) > 0, out[...], 0) + x[...]

    anytime = pl.Buffered(1, revisit=pl.RevisitMode.ANY)
    call = pl.pallas_call(
        kernel,
        X,
        grid=(3, 2),
        in_specs=[pl.BlockSpec((8, 128), lambda i, j: (j, 0))],
        out_specs=pl.BlockSpec((8, 128), lambda i, j: (j, 0), anytime),
    )
    check(mode, call, X, expected=3 * X)


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_signals_a_regular_semaphore(mode):
    def kernel(x, out, sems):
        pltpu.async_copy(x, out, sems.at[1])
        pl.semaphore_wait(sems.at[1])
        out[...] += 1

    call = pl.pallas_call(
        kernel, X, in_specs=[HBM], scratch_shapes=[pltpu.SemaphoreType.REGULAR(2)]
    )
    check(mode, call, X, expected=X + 1, chip="v6e")


@pytest.mark.parametrize("mode", ["cpu", COMPILED])
def test_a_copy_that_one_call_starts_and_another_waits_for(mode):
    in_flight = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
    start = pl.pallas_call(
        lambda x, out, sem: pltpu.make_async_copy(x, out, sem).start(),
        [X, pltpu.SemaphoreType.DMA],
        in_specs=[HBM],
        out_specs=[HBM, in_flight],
    )
    finish = pl.pallas_call(
        lambda x, out, sem, _: pltpu.make_async_copy(x, out, sem).wait(),
        X,
        in_specs=[HBM, HBM, in_flight],
        out_specs=HBM,
        input_output_aliases={1: 0},
    )
    check(mode, lambda x: finish(x, *start(x)), X, expected=X)


@on_the_tpu
def test_two_cores_meet_at_a_barrier(mode):
    def body(x, first, second, sem):
        own, other = (pl.ds((lax.axis_index("core") ^ flip) * 8, 8) for flip in (0, 1))
        pltpu.sync_copy(x.at[own], first.at[own])
        pltpu.core_barrier(sem, core_axis_name="core")
        pltpu.sync_copy(first.at[other], second.at[own])

    def call(x):
        mesh = pltpu.TensorCoreMesh(axis_name="core")
        return pl.kernel(body, [x, x], mesh=mesh, scratch_types=[pltpu.SemaphoreType.REGULAR])(x)

    check(mode, call, X, expected=[X, np.roll(X, 8, 0)], chip="v5p")


@pytest.mark.parametrize("mode", MODES)
def test_a_kernel_updates_a_ref_in_a_loop(mode):
    @pl.kernel(
        mesh=pltpu.TensorCoreMesh(axis_name="core", num_cores=1),
        scratch_types=[pltpu.VMEM.like(X) @ pltpu.TensorCoreMesh(axis_name="core")],
    )
    def increment(ref, scratch):
        pltpu.sync_copy(ref, scratch)
        scratch[...] += 1
        pltpu.sync_copy(scratch, ref)

    def thrice(x):
        ref = jax.new_ref(x)
        lax.fori_loop(0, 3, lambda *_: increment(ref), ())
        return jax.freeze(ref)

    check(mode, thrice, X, expected=X + 3)


@pytest.mark.parametrize("mode", MODES)
def test_a_branch_guards_an_index_that_is_out_of_bounds(mode):
    def kernel(rows, x, out):
        for i in range(4):

            @pl.when(i < rows[0])
            def _():
                out[i] = x[rows[i + 1]]

    call = pl.pallas_call(kernel, f32(2, 128), in_specs=[SMEM, pl.BlockSpec()])
    check(mode, call, np.int32([2, 9, 4]), X, expected=X[[9, 4]])


@on_the_tpu
@pytest.mark.parametrize(
    "index, shape",
    [(np.s_[:], (64, 32)), (np.s_[:, 8:72], (8, 128)), (np.s_[3:5], (256,))],
    ids=str,
)
def test_reshaped_views_that_cut_across_tiles(mode, index, shape):
    def kernel(x, out):
        out[...] = x[...]
        out.at[index].reshape(shape)[1:3] = -x.at[index].reshape(shape)[2:4]

    expected, part = X.copy(), X[index].reshape(shape).copy()
    part[1:3] = -part[2:4]
    expected[index] = part.reshape(X[index].shape)
    check(mode, pl.pallas_call(kernel, X), X, expected=expected)


@on_the_tpu
def test_empty_parts_of_a_concatenation(mode):
    call = elementwise(lambda x: jnp.concatenate([x[:0] + 1, x[3:], x[:3]]))
    check(mode, call, X, expected=np.roll(X, -3, 0))


@pytest.mark.quick
def test_the_same_kernel_exports_to_the_same_bytes():
    first, second = (jax.export.export(jax.jit(copy()), platforms=["tpu"])(X) for _ in range(2))
    assert "tpu_custom_call" in first.mlir_module()
    assert first.mlir_module_serialized == second.mlir_module_serialized
