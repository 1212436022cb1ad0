"""Under `jvp`, a constant has no tangent wherever it has been kept.

Each kernel multiplies `x` by the root of a constant that holds zeros. A tangent of zeros for that
constant would give NaN.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import f32
from tests.transforms.reverse.programs import normal

pytestmark = pytest.mark.quick

X = normal(8, 128)
C = np.resize(np.float32([0, 4]), X.shape)
SLOTS, HBM = pltpu.VMEM((2, 8, 128), np.float32), pl.BlockSpec(memory_space=pl.ANY)


def stored(x_ref, c_ref, slots):
    slots[0] = c_ref[...]
    return slots[0]


def beside_a_tangent(x_ref, c_ref, slots):
    slots[0], slots[1] = c_ref[...], x_ref[...]
    return slots[0]


def after_a_tangent(x_ref, c_ref, slots):
    slots[...] = jnp.stack([x_ref[...]] * 2)
    slots[...] = jnp.stack([c_ref[...]] * 2)
    return slots[pl.program_id(0)]


def copied(x_ref, c_ref, slots):
    pltpu.sync_copy((x_ref, c_ref), (slots.at[0], slots.at[1]))
    return slots[1]


def scoped_in_a_loop(x_ref, c_ref, slots):
    def step(_, state):
        def swap_through(first, second):
            first[...], second[...] = state
            return first[...], second[...]

        return pl.run_scoped(swap_through, *[pltpu.VMEM(X.shape, np.float32)] * 2)

    return lax.fori_loop(0, 2, step, (x_ref[...], c_ref[...]))[1]


def in_a_new_ref(x_ref, c_ref, slots):
    return jax.new_ref(c_ref[...])[...]


def without_a_slope(x_ref, c_ref, slots):
    slots[0] = c_ref[...] + jnp.floor(abs(x_ref[...]) / 100)
    return slots[0]


def as_bits(x_ref, c_ref, slots):
    slots.bitcast(np.int32)[0] = lax.bitcast_convert_type(c_ref[...], np.int32)
    return slots[0]


def assert_derivatives(function):
    np.testing.assert_allclose(jax.jvp(function, [X], [X])[1], X * np.sqrt(C))
    np.testing.assert_allclose(jax.vjp(function, X)[1](X)[0], X * np.sqrt(C))


@pytest.mark.parametrize(
    "keep",
    [
        stored,
        beside_a_tangent,
        after_a_tangent,
        copied,
        scoped_in_a_loop,
        in_a_new_ref,
        without_a_slope,
        as_bits,
    ],
)
def test_in_scratch(keep):
    def kernel(x_ref, c_ref, o_ref, slots):
        o_ref[...] = x_ref[...] * jnp.sqrt(keep(x_ref, c_ref, slots))

    call = pl.pallas_call(kernel, X, grid=(2,), scratch_shapes=[SLOTS])
    assert_derivatives(lambda x: call(x, C))


@pytest.mark.parametrize("through", ["input", "output", "written input"])
def test_in_an_operand_that_the_kernel_overwrites(through):
    def kernel(x_ref, c_ref, o_ref):
        o_ref[...] = x_ref[...] * jnp.sqrt((o_ref if through == "output" else c_ref)[...])
        if through == "written input":
            c_ref[...] = x_ref[...]

    rows, aliases = (
        pl.BlockSpec((4, 128), lambda i: (i, 0)),
        {} if through == "written input" else {1: 0},
    )
    call = pl.pallas_call(
        kernel, X, grid=(2,), in_specs=[rows] * 2, out_specs=rows, input_output_aliases=aliases
    )
    assert_derivatives(lambda x: call(x, C))


def test_in_a_result():
    def kernel(x_ref, c_ref, first_ref, second_ref):
        first_ref[...], second_ref[...] = x_ref[...], c_ref[...]

    def function(x):
        first, second = pl.pallas_call(kernel, [X, X])(x, C)
        return first * jnp.sqrt(second)

    assert_derivatives(function)


def test_on_a_tape():
    def function(x, c):
        return lax.fori_loop(0, 3, lambda _, s: (jnp.sin(s[0]) * jnp.sqrt(s[1]), 2 * s[1]), (x, c))[
            0
        ]

    def kernel(x_ref, c_ref, o_ref):
        o_ref[...] = function(x_ref[...], c_ref[...])

    found, wanted = (
        jax.jvp(jax.grad(lambda x, f=f: f(x, C / 4).sum()), [X], [X])[1]
        for f in (pl.pallas_call(kernel, X), function)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-4)


def test_what_an_earlier_step_or_iteration_stored_still_varies():
    def kernel(x_ref, o_ref, slots):
        pl.when(pl.program_id(0) == 0)(lambda: slots.set(jnp.zeros_like(slots)))

        @pl.loop(0, 2)
        def _(_):
            o_ref[...] = slots[0]
            slots[0] = slots[1]
            slots[1] = x_ref[...]

    call = pl.pallas_call(kernel, X, grid=(2,), scratch_shapes=[SLOTS])
    np.testing.assert_array_equal(jax.jvp(call, [X], [C])[1], C)


@pytest.mark.parametrize("mode", [True, "checked", "mosaic"])
def test_one_wait_for_floats_and_integers(mode):
    def kernel(x_ref, n_ref, o_ref, floats, integers, both, done):
        pltpu.async_copy(x_ref, floats, done)
        pltpu.async_copy(n_ref, integers, done)
        pltpu.make_async_copy(both, both, done).wait()
        o_ref[...] = floats[...] * integers[...]

    n = np.arange(X.size, dtype=np.int32).reshape(X.shape)
    scratch = [
        pltpu.VMEM(X.shape, X.dtype),
        pltpu.VMEM(X.shape, n.dtype),
        SLOTS,
        pltpu.SemaphoreType.DMA,
    ]
    call = pl.pallas_call(kernel, X, in_specs=[HBM] * 2, scratch_shapes=scratch, interpret=mode)
    np.testing.assert_allclose(jax.jvp(lambda x: call(x, n), [X], [C])[1], C * n)


def test_an_atomic_max_of_a_constant():
    def kernel(x_ref, _, o_ref, most_ref):
        o_ref[...] = x_ref[...] * np.sqrt(C)
        plt.atomic_max(most_ref, (0,), lax.stop_gradient(x_ref[...]).max())

    call = pl.pallas_call(kernel, [X, f32(1)], input_output_aliases={1: 1})
    assert_derivatives(lambda x: call(x, jnp.zeros(1))[0])


def test_floats_that_are_kept_in_a_ref_of_integers_are_refused():
    def kernel(x_ref, o_ref, words):
        words.bitcast(np.float32)[...] = x_ref[...]
        o_ref[...] = words.bitcast(np.float32)[...]

    call = pl.pallas_call(kernel, X, scratch_shapes=[pltpu.VMEM(X.shape, np.int32)])
    for derivative in (lambda: jax.jvp(call, [X], [X]), lambda: jax.vjp(call, X)[1](X)):
        with pytest.raises(pl.TransformationError, match="bitcast"):
            derivative()


@pytest.mark.parametrize("second", [jax.jacfwd, jax.jacrev])
def test_a_second_derivative_goes_through_the_forward_rule(second):
    """This rule's slope is not the function's, so it shows which of the two was differentiated."""
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda a: (jnp.sin(a), a), lambda a, g: (3 * g * a,))

    def kernel(x_ref, o_ref):
        o_ref[...] = function(x_ref[...]) ** 2

    x = X[0, :4]
    found, wanted = (
        second(jax.grad(lambda x, f=f: jnp.sin(f(x)).sum()))(x)
        for f in (pl.pallas_call(kernel, x), lambda x: function(x) ** 2)
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6)


def test_semaphores_have_no_part_in_a_derivative():
    def kernel(x_ref, o_ref, ready):
        pl.semaphore_signal(ready)
        pl.semaphore_wait(ready)
        o_ref[...] = x_ref[...] * np.sqrt(C)

    assert_derivatives(pl.pallas_call(kernel, X, scratch_shapes=[pltpu.SemaphoreType.REGULAR]))
