"""A call under JAX's transformations gives what plain JAX gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import (
    copy_kernel,
    elementwise,
    every_mode,
    f32,
    like,
    lowered_text,
    ramp,
    run_source,
    tpu_modes,
)

ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


def plain(x, y):
    return jnp.sin(x) * y + np.arange(16)[:, None] // 8


def blocked(mode, **options):
    def kernel(x_ref, y_ref, o_ref):
        o_ref[...] = jnp.sin(x_ref[...]) * y_ref[...] + pl.program_id(0)

    return pl.pallas_call(
        kernel, f32(16, 128), grid=2, in_specs=[ROWS] * 2, out_specs=ROWS, interpret=mode, **options
    )


def operand(axis, size=3):
    x = ramp(size, 16, 128) / 999
    return x[0] if axis is None else np.moveaxis(x, 0, axis)


close = functools.partial(assert_allclose, rtol=1e-5, atol=1e-5)


@every_mode
@pytest.mark.parametrize("axes", [(0, 0), (1, None), (None, 2)], ids=str)
@pytest.mark.parametrize("aliases", [{}, {0: 0}], ids=["plain", "aliased"])
def test_vmap(mode, axes, aliases):
    args = list(map(operand, axes))
    call = blocked(mode, input_output_aliases=aliases)
    close(jax.vmap(call, axes, 1)(*args), jax.vmap(plain, axes, 1)(*args))


@pytest.mark.quick
@every_mode
def test_nested_vmap(mode):
    def twice(fn):
        return jax.vmap(jax.vmap(fn, (None, 0)), (1, None))

    args = operand(1), operand(0, 2)
    close(twice(blocked(mode))(*args), twice(plain)(*args))


@every_mode
@pytest.mark.parametrize("size", [0, 1, 5])
def test_vmap_with_no_grid(mode, size):
    x = ramp(size, 128)
    assert_array_equal(
        jax.vmap(elementwise(lambda x: x - x.max(), interpret=mode))(x), x - x[:, -1:]
    )


@tpu_modes
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, None, 0), (None, 0, None), (0, None, None)])
def test_vmap_with_prefetch_and_a_dynamic_grid(mode, axes):
    def kernel(order_ref, x_ref, o_ref):
        o_ref[...] = jnp.where(pl.program_id(0) == 0, 0, o_ref[...]) + x_ref[...]

    def call(count, order, x):
        picked = pl.BlockSpec((8, 128), lambda i, order: (order[i], 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (count,), [picked], pl.BlockSpec())
        return pl.pallas_call(kernel, f32(8, 128), grid_spec=spec, interpret=mode)(order, x)

    def reference(count, order, x):
        return jnp.sum(
            jnp.asarray(x).reshape(2, 8, 128)[order], 0, where=jnp.arange(2)[:, None, None] < count
        )

    stacks = np.int32([1, 2, 2]), np.int32([[1, 0], [1, 1], [0, 1]]), ramp(3, 16, 128)
    args = [stack if axis == 0 else stack[1] for stack, axis in zip(stacks, axes)]
    assert_array_equal(jax.jit(jax.vmap(call, axes))(*args), jax.vmap(reference, axes)(*args))


@pytest.mark.quick
@every_mode
def test_jvp(mode):
    primals, tangents = (operand(None), operand(0)[1]), (operand(0)[2], np.ones((16, 128), "f"))
    close(jax.jvp(blocked(mode), primals, tangents), jax.jvp(plain, primals, tangents))


def test_second_derivatives_through_loops_scratch_and_index_arrays():
    def kernel(x_ref, o_ref, scratch):
        scratch[...] = x_ref[jnp.array([3, 0, 2, 1])]

        @pl.loop(0, 2)
        def _(i):
            @pl.when(i < pl.num_programs(0) + 5)
            def _():
                scratch[...] = jnp.tanh(scratch[...])

        o_ref[...] = scratch[...]

    x = ramp(4) / 4
    call = pl.pallas_call(kernel, x, grid=1, scratch_shapes=[like(x)])
    reference = lambda x: jnp.tanh(jnp.tanh(x[np.array([3, 0, 2, 1])]))
    close(jax.jacfwd(jax.jacfwd(call))(x), jax.hessian(reference)(x))


@tpu_modes
def test_jvp_through_dma_scopes_and_prints(mode):
    def kernel(x_ref, o_ref):
        def square(buffer):
            pltpu.sync_copy(x_ref, buffer)
            pl.when(pl.program_id(0) > 0)(lambda: pl.debug_print("{}", buffer[0, 0]))
            return buffer[...] ** 2

        o_ref[...] = pl.run_scoped(square, pltpu.VMEM((8, 128), jnp.float32))

    x, whole = ramp(8, 128), pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, x, grid=1, in_specs=[whole], interpret=mode)
    assert_array_equal(jax.jvp(call, (x,), (x + 1,)), (x * x, 2 * x * (x + 1)))


@pytest.mark.parametrize("mode", [True, "triton"])
def test_jvp_of_an_atomic_sum(mode):
    def total(x, atomic=plt.atomic_add):
        def kernel(x_ref, _, o_ref):
            atomic(o_ref, ..., x_ref[pl.program_id(0)] ** 2)

        call = pl.pallas_call(kernel, f32(8), grid=3, input_output_aliases={1: 0}, interpret=mode)
        return call(x, jnp.zeros(8))

    x = ramp(3, 8)
    assert_array_equal(jax.jvp(total, (x,), (x,))[1], 2 * (x * x).sum(0))
    with pytest.raises(pl.TransformationError, match="atomic_max has no derivative"):
        jax.jvp(functools.partial(total, atomic=plt.atomic_max), (x,), (x,))


@pytest.mark.parametrize("mode", [True, "triton"])
def test_vmap_of_a_masked_load_inside_a_kernel(mode):
    def kernel(x_ref, o_ref):
        row = lambda i: plt.load(x_ref.at[3 - i], mask=jnp.arange(8) <= i, other=0.0)
        o_ref[...] = jax.vmap(row)(jnp.arange(4))

    x = ramp(4, 8)
    assert_array_equal(pl.pallas_call(kernel, x, interpret=mode)(x), np.tril(x[::-1]))


@pytest.mark.quick
@every_mode
@pytest.mark.parametrize("captured", [False, True])
def test_jvp_is_finite_where_only_a_constant_input_has_no_derivative(mode, captured):
    def root(x, y):
        return lax.cond(x[0, 0] > 0, lambda: x * jnp.sqrt(y), lambda: x)

    def call(x, y):
        if captured:
            return elementwise(lambda x: root(x, y), interpret=mode)(x)
        return elementwise(root, interpret=mode)(x, y)

    x, y = ramp(8, 128) + 1, ramp(8, 128)
    jvp = lambda fn: jax.jit(lambda y: jax.jvp(lambda x: fn(x, y), (x,), (x,)))(y)
    close(jvp(call), jvp(root))


@tpu_modes
def test_jvp_is_finite_for_a_constant_input_that_no_dma_reads(mode):
    def kernel(x_ref, copied_ref, zero_ref, o_ref):
        pl.when(pl.program_id(0) == 0)(lambda: pltpu.sync_copy(copied_ref, o_ref))
        o_ref[...] += x_ref[...] * 2 + jnp.sqrt(zero_ref[...])

    x = ramp(8, 128)
    call = pl.pallas_call(kernel, x, grid=2, interpret=mode)
    value, tangent = jax.jvp(lambda y: call(y, x, x * 0), (x,), (x,))
    assert_array_equal(value, x * 5)
    assert_array_equal(tangent, x * 4)


@pytest.mark.parametrize("mode", [True, "triton"])
def test_jvp_of_what_fills_a_masked_load_of_a_constant(mode):
    def kernel(x_ref, y_ref, o_ref):
        @pl.loop(0, 2)
        def _(i):
            o_ref[i] = plt.load(y_ref, mask=jnp.arange(8) < 3, other=x_ref[...]) + y_ref[0]

    x = ramp(8) + 1
    call = lambda v: pl.pallas_call(kernel, f32(2, 8), interpret=mode)(v, x)
    assert_array_equal(jax.jvp(call, (x,), (x,))[1], [np.where(x > 3, x, 0)] * 2)


@pytest.mark.quick
def test_jvp_of_a_custom_vjp_function_is_refused():
    double = jax.custom_vjp(lambda x: 2 * x)
    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))
    x = ramp(8)
    for fn in (double, lambda x: lax.fori_loop(0, 2, lambda _, c: jax.jit(double)(c), x)):
        with pytest.raises(pl.TransformationError, match="calls a custom_vjp function"):
            jax.jvp(elementwise(fn), (x,), (x,))
    of_a_constant = lambda v: elementwise(lambda v, x: v * double(x))(v, x)
    assert_array_equal(jax.jvp(of_a_constant, (x,), (x,))[1], 2 * x * x)


@pytest.mark.quick
def test_jvp_through_a_bitcast_ref():
    def read(x_ref, y_ref, o_ref):
        o_ref[...] = x_ref.bitcast(jnp.int32)[...] * y_ref[...]

    def overwrite(x_ref, y_ref, o_ref):
        o_ref[...] = y_ref[...]
        o_ref.bitcast(jnp.int32)[:4] = x_ref[:4].astype(jnp.int32)

    x = ramp(8, 128)
    close(jax.jvp(pl.pallas_call(read, x), (x, x), (x, x))[1], x.view(np.int32) * x)
    with pytest.raises(pl.TransformationError, match="bitcast view"):
        jax.jvp(pl.pallas_call(overwrite, x), (x, x), (x, x))


@tpu_modes
def test_vmap_with_an_aliased_prefetch_argument(mode):
    def kernel(counts_ref, x_ref, new_counts_ref, o_ref):
        new_counts_ref[0] = counts_ref[0] + x_ref[0]
        new_counts_ref[1] = counts_ref[1]
        o_ref[...] = jnp.full((8, 128), counts_ref[1], jnp.float32)

    smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    picked = pl.BlockSpec((8, 128), lambda _, counts: (counts[1] - 1, 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (1,), [smem], [smem, picked])
    counts, x = np.int32([5, 1]), np.int32([[1], [2], [3]])
    call = pl.pallas_call(
        kernel, (counts, f32(8, 128)), grid_spec=spec, input_output_aliases={0: 0}, interpret=mode
    )
    new_counts, filled = jax.vmap(call, (None, 0))(counts, x)
    assert_array_equal(new_counts, [[6, 1], [7, 1], [8, 1]])
    assert_array_equal(filled, 1)


@pytest.mark.parametrize("aliased", [False, True], ids=["written", "aliased"])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda s, x: jax.vmap(f, (None, 0))(s, jnp.stack([x, -x, 2 * x])),
        lambda f: lambda s, x: jax.vmap(f, (1, None))(jnp.stack([s, -s], 1), x),
        lambda f: lambda s, x: jax.jvp(lambda x: f(s, x), (x,), (x,)),
        lambda f: lambda s, x: jax.jvp(lambda s: f(s, x), (s,), (s,)),
        lambda f: jax.jacfwd(jax.jacfwd(f, 1), 0),
        lambda f: lambda s, x: jax.jacfwd(jax.vmap(f, (None, 0)), 1)(s, jnp.stack([x, -x])),
    ],
    ids=["vmap x", "vmap state", "jvp x", "jvp state", "second derivative", "jacfwd of vmap"],
)
def test_an_input_that_carries_state_between_steps(transform, aliased):
    def kernel(state_ref, x_ref, o_ref, *new_state):
        value = state_ref[...] * x_ref[pl.program_id(0)]
        (new_state[0] if aliased else state_ref)[...] = value
        o_ref[pl.program_id(0)] = value

    def reference(state, x):
        values = state * jnp.cumprod(x, 0)
        return (values, values[-1]) if aliased else (values,)

    state, x = jnp.float32([2, 3]), jnp.asarray(ramp(3, 2) + 1)
    aliases = {0: 1} if aliased else {}
    call = pl.pallas_call(
        kernel, jax.eval_shape(reference, state, x), grid=3, input_output_aliases=aliases
    )
    jax.tree.map(close, transform(call)(state, x), transform(reference)(state, x))


def test_a_collective_over_a_vmap_is_refused():
    call = elementwise(lambda x: lax.psum(x, "batch"))
    with pytest.raises(pl.ArgumentError, match="'batch' is no axis of a shard_map"):
        jax.vmap(call, axis_name="batch")(ramp(2, 8))


@every_mode
def test_jaxs_strictest_settings(mode):
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    call = pl.pallas_call(
        copy_kernel, f32(16, 128), grid=2, in_specs=[ROWS], out_specs=ROWS, interpret=mode
    )
    with strict[0], strict[1], jax.checking_leaks(), jax.enable_checks(True):
        assert_array_equal(call(operand(None)), operand(None))


@pytest.mark.parametrize("mode", [True, "checked"])
def test_an_explicitly_sharded_argument(mode):
    x = operand(None)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])):
        result = jax.jit(blocked(mode))(jax.device_put(x, jax.P("x")), x)
    close(result, plain(x, x))


def test_grad_passes_by_a_call_that_does_not_depend_on_its_argument():
    x = operand(None)
    close(jax.grad(lambda w: (w * blocked(True)(x, x)).sum())(x), plain(x, x))


@every_mode
def test_custom_vjp_under_remat_scan_and_cond(mode):
    @jax.custom_vjp
    def sin(x):
        return elementwise(jnp.sin, interpret=mode)(x)

    backward = elementwise(lambda x, g: jnp.cos(x) * g, interpret=mode)
    sin.defvjp(lambda x: (sin(x), x), lambda x, g: (backward(x, g),))

    def loss(x, sin):
        def step(x, flag):
            return lax.cond(flag, jax.checkpoint(sin), jnp.negative, x), None

        return lax.scan(step, x, np.array([True, False, True]))[0].sum()

    x = operand(None)
    close(jax.grad(loss)(x, sin), jax.grad(loss)(x, jnp.sin))


def test_a_donated_argument_is_updated_in_place():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + 1

    x = jnp.ones((4096, 128))
    call = pl.pallas_call(
        kernel, like(x), grid=512, in_specs=[ROWS], out_specs=ROWS, input_output_aliases={0: 0}
    )
    compiled = jax.jit(call, donate_argnums=0).lower(x).compile()
    assert_array_equal(compiled(x), 2)
    assert x.is_deleted()
    assert compiled.memory_analysis().temp_size_in_bytes == 0


@pytest.mark.parametrize(("platform", "name"), [("tpu", "tpu_custom_call"), ("cuda", "triton")])
def test_a_dead_call_is_dropped_unless_it_has_effects(platform, name):
    def printing(x_ref, o_ref):
        pl.debug_print("alive")
        o_ref[...] = x_ref[...]

    for kernel, kept in ((copy_kernel, False), (printing, True)):
        unused = lambda x: (pl.pallas_call(kernel, x)(x), x)[1]
        assert (name in lowered_text(unused, ramp(8, 128), platform=platform)) == kept


@pytest.mark.quick
def test_one_export_serves_every_platform():
    x = operand(None)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(plt.CUSTOM_CALL_TARGET_NAME)]
    exported = jax.export.export(
        jax.jit(blocked(False, name="waves")),
        platforms=["cpu", "tpu", "cuda"],
        disabled_checks=allowed,
    )(x, x)
    text = exported.mlir_module()
    assert "@tpu_custom_call" in text and plt.CUSTOM_CALL_TARGET_NAME in text and "waves" in text
    close(exported.call(x, x), plain(x, x))


def test_an_export_for_the_cpu_takes_a_symbolic_batch():
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 16, 128"), jnp.float32)
    exported = jax.export.export(jax.jit(jax.vmap(blocked(False))))(batch, batch)
    close(exported.call(operand(0), operand(0)), jax.vmap(plain)(operand(0), operand(0)))


def test_a_kernel_lowers_to_the_same_bytes_in_every_process(tmp_path):
    source = f"""
        import hashlib, os, sys, jax, numpy as np
        from examples.flash_attention import attention
        from tests.helpers import lowered_text
        x = np.ones((1, 256, 64), np.float32)
        for platform in ("cpu", "tpu", "cuda"):
            text = lowered_text(attention, x, x, x, platform=platform)
            print(hashlib.sha256(text.encode()).hexdigest())
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        attention(x, x, x)
        print([name for name in os.listdir({str(tmp_path)!r}) if name.endswith("-cache")])
    """
    first, second = (run_source(source, PYTHONHASHSEED=seed) for seed in "12")
    assert first == second
    assert "jit_attention" in first


def test_shard_map():
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
    )

    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + lax.axis_index("x")

    x, spec = ramp(16, 128), jax.P("x")
    for mode in (True, "checked", "mosaic", "triton"):
        call = pl.pallas_call(kernel, f32(8, 128), interpret=mode)
        result = jax.jit(jax.shard_map(call, mesh=mesh, in_specs=spec, out_specs=spec))(x)
        assert_array_equal(result, x + np.arange(16)[:, None] // 8)
