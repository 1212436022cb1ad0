"""The kernel language means the same on the CPU, in checked mode and in both simulators."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import copy_kernel, every_mode, f32, i32, like, ramp, tpu_modes

ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


@pytest.mark.quick
@every_mode
def test_blocks_that_overhang_the_array(mode):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + pl.program_id(0) * 10 + pl.program_id(1)

    x, spec = ramp(19, 200), pl.BlockSpec((8, 128), lambda i, j: (i, j))
    call = pl.pallas_call(kernel, x, grid=(3, 2), in_specs=[spec], out_specs=spec, interpret=mode)
    rows, columns = np.indices(x.shape)
    assert_array_equal(call(x), x + rows // 8 * 10 + columns // 128)


@every_mode
def test_squeezed_dimensions_and_permuted_axes(mode):
    x = ramp(2, 3, 8, 128)
    call = pl.pallas_call(
        copy_kernel,
        f32(3, 2, 8, 128),
        grid=(2, 3),
        in_specs=[pl.BlockSpec((None, pl.squeezed, 8, 128), lambda i, j: (i, j, 0, 0))],
        out_specs=pl.BlockSpec([None, None, 8, 128], lambda i, j: (j, i, 0, 0)),
        interpret=mode,
    )
    assert_array_equal(call(x), x.swapaxes(0, 1))


@every_mode
def test_element_blocks_overlap(mode):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[:8] + x_ref[8:]

    x = ramp(32, 128)
    window = pl.BlockSpec((pl.Element(16), pl.Element(128)), lambda i: (i * 8, 0))
    call = pl.pallas_call(
        kernel, f32(24, 128), grid=3, in_specs=[window], out_specs=ROWS, interpret=mode
    )
    assert_array_equal(call(x), x[:24] + x[8:])


@pytest.mark.parametrize(("dtype", "filler"), [(np.float32, np.nan), (np.int32, -(2**31))])
def test_padding_and_unwritten_memory_are_conspicuous(dtype, filler):
    def kernel(x_ref, o_ref):
        o_ref[:6] = x_ref[...]

    spec = pl.BlockSpec((pl.Element(6, (1, 2)),), lambda: 0)
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct((7,), dtype), in_specs=[spec])
    assert_array_equal(call(np.full(3, 5, dtype)), [filler, 5, 5, 5, filler, filler, filler])


@every_mode
def test_pytrees_and_loose_arguments(mode):
    def kernel(pair, nothing, extra, out, scratch):
        assert nothing is None
        assert isinstance(pair[0], jax.Ref)
        scratch[0][...] = pair[0][...] + pair[1][...]
        out["sum"][...] = scratch[0][...]
        out["extra"][...] = extra["z"][...]

    x = ramp(8, 128)
    results = pl.pallas_call(
        kernel,
        [{"sum": x, "extra": like(x)}],
        in_specs=[(pl.BlockSpec(), None), None, {"z": pl.BlockSpec()}],
        scratch_shapes=[(like(x),)],
        interpret=mode,
    )((x, 2 * x), None, {"z": -x})
    assert isinstance(results, tuple)
    assert_array_equal(results[0]["sum"], 3 * x)
    assert_array_equal(results[0]["extra"], -x)


@every_mode
def test_named_axes(mode):
    def kernel(o_ref):
        assert lax.axis_size("rows") == pl.num_programs(0) == 3
        o_ref[...] = jnp.full(o_ref.shape, lax.axis_index("rows"))

    call = pl.pallas_call(kernel, i32(24, 128), grid=[("rows", 3)], out_specs=ROWS, interpret=mode)
    assert_array_equal(call(), np.indices((24, 128))[0] // 8)


@tpu_modes
def test_dynamic_grid_with_prefetch_and_carried_scratch(mode):
    def kernel(order_ref, x_ref, o_ref, total_ref):
        @pl.when(pl.program_id(0) == 0)
        def _():
            total_ref[...] = jnp.zeros_like(total_ref)

        total_ref[...] = 2 * total_ref[...] + x_ref[...]

        @pl.when(pl.program_id(0) == pl.num_programs(0) - 1)
        def _():
            o_ref[...] = total_ref[...]

    @jax.jit
    def run(count, order, x):
        spec = pltpu.PrefetchScalarGridSpec(
            1,
            (count,),
            [pl.BlockSpec((None, 8, 128), lambda i, order: (order[i], 0, 0))],
            pl.BlockSpec((8, 128), lambda i, order: (0, 0)),
            [pltpu.VMEM((8, 128), jnp.float32)],
        )
        return pl.pallas_call(kernel, f32(8, 128), grid_spec=spec, interpret=mode)(order, x)

    x, order = ramp(3, 8, 128), np.array([2, 0, 1], np.int32)
    assert_array_equal(run(2, order, x), 2 * x[2] + x[0])
    assert_array_equal(run(3, order, x), 4 * x[2] + 2 * x[0] + x[1])


@tpu_modes
def test_prefetch_refs_keep_what_a_step_writes(mode):
    def kernel(count_ref, o_ref):
        count_ref[0] += 5
        o_ref[...] = jnp.full(o_ref.shape, count_ref[0])

    rows = pl.BlockSpec((8, 128), lambda i, _: (i, 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (3,), [], rows)
    result = pl.pallas_call(kernel, i32(24, 128), grid_spec=spec, interpret=mode)(np.int32([1]))
    assert_array_equal(result[::8, 0], [6, 11, 16])


@every_mode
def test_an_aliased_output_keeps_the_blocks_that_the_grid_skips(mode):
    def kernel(x_ref, o_ref):
        o_ref[...] = -x_ref[...]

    x = ramp(32, 128)
    odd = pl.BlockSpec((8, 128), lambda i: (2 * i + 1, 0))
    call = pl.pallas_call(
        kernel,
        x,
        grid=2,
        in_specs=[odd],
        out_specs=odd,
        input_output_aliases={0: 0},
        interpret=mode,
    )
    assert_array_equal(call(x), np.where(np.indices(x.shape)[0] // 8 % 2, -x, x))


@pytest.mark.quick
@every_mode
def test_control_flow(mode):
    def kernel(x_ref, o_ref):
        i = pl.program_id(0)
        x = lax.fori_loop(0, i + 1, lambda k, x: x + k, x_ref[...])
        x = lax.switch(i, [jnp.negative, jnp.square, lambda x: x + 1], x)
        _, x = lax.while_loop(lambda c: c[0] * c[0] < 5, lambda c: (c[0] + 1, 2 * c[1]), (i, x))
        o_ref[...] = pl.loop(10, 3, step=-3, init_carry=x)(lambda k, x: x - k)

        @pl.loop(0, i, step=2)
        def _(k):
            o_ref[...] += 1

    x = ramp(24, 128) % 7
    call = pl.pallas_call(kernel, x, grid=3, in_specs=[ROWS], out_specs=ROWS, interpret=mode)
    expected = np.concatenate([-x[:8] * 8, (x[8:16] + 1) ** 2 * 4 + 1, (x[16:] + 4) * 2 + 1]) - 21
    assert_array_equal(call(x), expected)


@every_mode
def test_a_loop_may_carry_a_ref(mode):
    def kernel(x_ref, o_ref):
        def step(i, carry):
            total, ref = carry
            return total + lax.cond(i > 0, lambda r: r[i], lambda r: -r[i], ref), ref

        o_ref[...] = lax.fori_loop(0, 3, step, (jnp.zeros(o_ref.shape), x_ref))[0]

    x = ramp(3, 8, 128)
    assert_array_equal(pl.pallas_call(kernel, x[0], interpret=mode)(x), x[1] + x[2] - x[0])


@every_mode
def test_closed_over_arrays_and_nested_jit(mode):
    table = ramp(8, 128)

    @jax.jit
    def scaled(ref, factor):
        return jax.jit(jnp.multiply)(ref[...], factor)

    @jax.jit
    def run(x, traced, factor):
        def kernel(x_ref, o_ref):
            o_ref[...] = scaled(x_ref, factor) + table - traced

        return pl.pallas_call(kernel, x, grid=2, in_specs=[ROWS], out_specs=ROWS, interpret=mode)(x)

    x = ramp(16, 128)
    assert_array_equal(run(x, 3 * table, 2.0), 2 * x - 2 * np.tile(table, (2, 1)))


@pytest.mark.parametrize("mode", [True, "checked", "triton"])
def test_masked_loads_and_stores(mode):
    def kernel(x_ref, o_ref, shifted_ref):
        start = pl.program_id(0) * 16
        part, inside = pl.ds(start, 16), start + jnp.arange(16) < 21
        x = plt.load(x_ref.at[part], mask=inside, other=-1.0)
        shifted_ref[part] = x
        plt.store(o_ref.at[part], 2 * x, mask=inside)

    x = ramp(21)
    doubled, padded = pl.pallas_call(kernel, (x, f32(32)), grid=2, interpret=mode)(x)
    assert_array_equal(doubled, 2 * x)
    assert_array_equal(padded, np.pad(x, (0, 11), constant_values=-1))


@every_mode
def test_run_scoped_and_state(mode):
    def kernel(x_ref, o_ref):
        @pl.with_scoped(like(x_ref))
        def doubled(scratch_ref):
            scratch_ref[...] = 2 * x_ref[...]
            return scratch_ref[...]

        def increment(ref):
            ref[...] += 1

        o_ref[...] = pl.run_state(increment)(doubled())

    x = ramp(8, 128)
    assert_array_equal(pl.pallas_call(kernel, x, interpret=mode)(x), 2 * x + 1)


@every_mode
def test_random_keys_are_operands(mode):
    def kernel(key_ref, o_ref):
        o_ref[...] = jax.random.uniform(jax.random.fold_in(key_ref[...], 3), o_ref.shape)

    key = jax.random.key(7)
    space = pltpu.SMEM if mode == "mosaic" else None
    call = pl.pallas_call(
        kernel, f32(8, 128), in_specs=[pl.BlockSpec(memory_space=space)], interpret=mode
    )
    assert_array_equal(call(key), jax.random.uniform(jax.random.fold_in(key, 3), (8, 128)))


@every_mode
def test_empty_grids_arrays_and_results(mode):
    x = ramp(8, 128)
    kept = pl.pallas_call(copy_kernel, x, grid=0, input_output_aliases={0: 0}, interpret=mode)
    assert_array_equal(kept(x), x)
    assert pl.pallas_call(lambda x_ref: None, (), interpret=mode)(x) == ()
    if mode != "mosaic":
        assert pl.pallas_call(copy_kernel, x[:0], interpret=mode)(x[:0]).shape == (0, 128)


@every_mode
def test_debug_print_follows_the_grid(mode, capfd):
    def kernel(o_ref):
        pl.debug_print("step {}", pl.program_id(0))
        o_ref[...] = jnp.zeros_like(o_ref)

    pl.pallas_call(kernel, f32(24, 128), grid=3, out_specs=ROWS, interpret=mode)()
    jax.effects_barrier()
    lines = capfd.readouterr().out.splitlines()
    assert [line.split()[-1] for line in lines] == ["0", "1", "2"]
    assert all("step" in line for line in lines)


@tpu_modes
def test_pl_kernel_updates_refs_in_place(mode):
    mesh = pltpu.create_tensorcore_mesh("core", num_cores=1)
    scratch = [pltpu.VMEM((8, 128), jnp.float32)]

    @pl.kernel(out_type=f32(8, 128), mesh=mesh, scratch_types=scratch, interpret=mode)
    def call(x_ref, o_ref, buffer):
        pltpu.sync_copy(x_ref, buffer)
        pltpu.sync_copy(buffer, o_ref)
        buffer[...] += 1
        pltpu.sync_copy(buffer, x_ref)

    x = ramp(8, 128)
    ref = jax.new_ref(jnp.asarray(x))
    assert_array_equal(call(ref), x)
    assert_array_equal(ref[...], x + 1)


@pytest.mark.parametrize("mode", [True, "mosaic", "triton", "checked"])
def test_a_false_checkify_check_stops_the_kernel(mode):
    from jax.experimental import checkify

    def call(check):
        def kernel(x_ref, o_ref):
            check(x_ref[0, 0] > 0, "the corner is positive")
            o_ref[...] = x_ref[...]

        return pl.pallas_call(kernel, x, interpret=mode)

    x = ramp(8, 128)
    assert_array_equal(call(checkify.check)(x + 1), x + 1)
    with pytest.raises(pl.MinipallasError, match="the corner is positive"):
        call(checkify.check)(x)
    if mode is True:
        exported = jax.export.export(jax.jit(call(checkify.check)))(x)
        assert_array_equal(exported.call(x + 1), x + 1)
    if mode != "checked":  # As in plain JAX, this one is dropped.
        assert_array_equal(call(checkify.debug_check)(x), x)


def test_repeated_calls_trace_once():
    traces = []

    def kernel(x_ref, o_ref):
        traces.append(x_ref.shape)
        o_ref[...] = x_ref[...] + 1

    call, x = pl.pallas_call(kernel, f32(4)), jnp.zeros(4)
    assert_array_equal(jax.jit(lambda x: call(call(x)))(x), call(call(x)))
    assert traces == [(4,)]
    with jax.disable_jit():
        assert_array_equal(call(x), x + 1)


def test_estimate_cost():
    cost = pl.estimate_cost(lambda a, b: jnp.exp(a @ b) + 1, f32(3, 5), f32(5, 7))
    assert cost == pl.CostEstimate(2 * 3 * 5 * 7 + 21, 21, 4 * (15 + 35 + 21))


def test_helpers():
    assert (pl.cdiv(7, 2), pl.align_to(7, 4), int(pl.cdiv(jnp.int32(8), 3))) == (4, 8, 3)
    assert list(map(pl.next_power_of_2, [0, 1, 5, 8])) == [1, 1, 8, 8]
    assert pl.strides_from_shape((2, 3, 4)) == (12, 4, 1)


@pytest.mark.parametrize("trans_a", [False, True])
def test_dot(trans_a):
    def kernel(a_ref, b_ref, o_ref):
        o_ref[...] = plt.dot(a_ref[...], b_ref[...], trans_a=trans_a, trans_b=True)

    a, b = ramp(16, 16, dtype=jnp.bfloat16), ramp(32, 16, dtype=jnp.bfloat16)
    wide = functools.partial(np.asarray, dtype=np.float32)
    expected = wide(a.T if trans_a else a) @ wide(b).T
    assert_allclose(pl.pallas_call(kernel, f32(16, 32))(a, b), expected, rtol=1e-6)


def test_a_masked_access_prints_as_indexing():
    def kernel(x_ref, out_ref):
        mask = jnp.arange(2) > 0
        plt.store(out_ref.at[:2], plt.load(x_ref.at[2:], mask=mask, volatile=True), mask=mask)

    text = str(jax.make_jaxpr(pl.pallas_call(kernel, np.ones(4)))(np.ones(4)))
    assert re.search(r"<- a\[2:\] mask=\w+ volatile=True\n", text)
    assert re.search(r"b\[:2\] <- b\[:2\], \w+ mask=", text)


def test_a_grid_size_may_be_an_array_of_one_element():
    def count(size):
        return pl.pallas_call(lambda out: out.set(pl.program_id(0)), np.int32(0), grid=(size,))()

    assert count(np.int32([3])) == jax.jit(count)(np.int32([3])) == 2


@pytest.mark.quick
@pytest.mark.parametrize("model", ["ref", "view", "value", "scratch"])
def test_an_empty_ref_like_another(model):
    def kernel(x_ref, o_ref, scratch):
        models = {"ref": x_ref, "view": x_ref.at[:], "value": x_ref[...], "scratch": scratch}
        staging = pl.empty_ref_like(models[model])
        staging[...] = x_ref[...] + 5
        o_ref[...] = staging[...]

    x = np.ones((8, 128), np.float32)
    call = pl.pallas_call(kernel, x, scratch_shapes=[pltpu.VMEM(x.shape, x.dtype)])
    np.testing.assert_array_equal(call(x), x + 5)


@pytest.mark.quick
def test_a_view_of_a_ref_of_keys():
    def kernel(keys_ref, o_ref):
        o_ref[...] = jax.random.key_data(keys_ref.reshape(2, 3).transpose((1, 0))[2, 0])

    keys = jax.random.split(jax.random.key(0), 6)
    found = pl.pallas_call(kernel, np.zeros(2, np.uint32))(keys)
    np.testing.assert_array_equal(found, jax.random.key_data(keys)[2])


def test_a_bitcast_of_a_ref_of_one_dimension_is_refused_with_a_remedy_that_works():
    def copy(view):
        kernel = lambda x_ref, o_ref: view(o_ref).bitcast(np.int32).set(view(x_ref)[...])
        return pl.pallas_call(kernel, np.zeros(8, np.float32))(np.ones(8, np.int32))

    with pytest.raises(pl.IndexingError, match="reshape"):
        copy(lambda ref: ref)
    np.testing.assert_array_equal(copy(lambda ref: ref.reshape(1, ref.size)).view(np.int32), 1)


def test_an_op_that_draws_from_a_key_by_itself_is_refused():
    def kernel(o_ref):
        o_ref[...] = jax.random.gamma(jax.random.key(1), 2.0, o_ref.shape)

    with pytest.raises(pl.OutOfScopeError, match="(?s)random_gamma on a PRNG key.*outside"):
        pl.pallas_call(kernel, np.zeros((1, 2), np.float32), interpret=True)()
