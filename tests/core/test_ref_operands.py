"""A `jax.Ref` as an operand, and a ref that an index selects."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import copy_kernel, ramp

MODES = [True, "checked", "mosaic", "triton"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_a_ref_is_updated_in_place(mode, wrap):
    def kernel(state_ref, step_ref, before_ref):
        before_ref[...] = state_ref[...]
        state_ref[:4] += step_ref[...]

    x = ramp(24, 128)
    rows, whole = pl.BlockSpec((8, 128), lambda i: (i, 0)), pl.BlockSpec()
    options = dict(grid=3, in_specs=[rows, whole], out_specs=rows, interpret=mode)
    state, step, want = jax.new_ref(x), jax.new_ref(x[:4]), x.copy()
    for _ in range(2):
        np.testing.assert_array_equal(wrap(pl.pallas_call(kernel, x, **options))(state, step), want)
        want.reshape(3, 8, 128)[:, :4] += x[:4]
        np.testing.assert_array_equal(state[...], want)


@pytest.mark.parametrize("mode", MODES)
def test_a_view_as_the_only_effect_under_vmap(mode):
    def double(ref):
        ref[...] *= 2

    def fn(x):
        ref = jax.new_ref(x)
        pl.pallas_call(double, (), interpret=mode)(ref.at[1])
        return ref[...]

    x = ramp(3, 2, 8, 128)
    np.testing.assert_array_equal(jax.vmap(fn)(x), x * np.float32([1, 2])[:, None, None])


def test_a_written_ref_takes_no_alias():
    call = pl.pallas_call(lambda a, b: copy_kernel(b, a), ramp(4), input_output_aliases={0: 0})
    with pytest.raises(pl.ArgumentError, match="updates in place"):
        call(jax.new_ref(ramp(4)))


@pytest.mark.parametrize("mode", MODES)
def test_loads_and_stores_through_a_selected_ref(mode):
    def kernel(which_ref, a_ref, b_ref, c_ref, d_ref):
        c_ref[...] = d_ref[...] = jnp.zeros_like(a_ref)
        which = which_ref[0]
        pl.select_ref(which, c_ref, d_ref).at[4:][...] = pl.select_ref(which, a_ref, b_ref)[:4]

    a = ramp(8, 128)
    specs = [pl.BlockSpec(memory_space=None if mode == "triton" else pltpu.SMEM), None, None]
    call = pl.pallas_call(kernel, (a, a), in_specs=specs, interpret=mode)
    for which, chosen in (-3, 0), (0, 0), (1, 1), (7, 1):
        want = np.zeros((2, 8, 128), np.float32)
        want[chosen, 4:] = (a, -a)[chosen][:4]
        np.testing.assert_array_equal(call(np.int32([which]), a, -a), want)


@pytest.mark.parametrize("mode", [True, "checked", "mosaic"])
def test_a_copy_from_a_selected_ref(mode):
    def kernel(a_ref, b_ref, out_ref, sems):
        i = pl.program_id(0)
        source = pl.select_ref(i // 2, pl.select_ref(i, a_ref.at[:8], a_ref.at[8:]), b_ref)
        pltpu.async_copy(source, out_ref, pl.select_ref(i, sems.at[0], sems.at[1])).wait()

    a, b = ramp(16, 128), -ramp(8, 128)
    got = pl.pallas_call(
        kernel,
        ramp(24, 128),
        grid=3,
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)] * 2,
        out_specs=pl.BlockSpec((8, 128), lambda i: (i, 0)),
        scratch_shapes=[pltpu.SemaphoreType.DMA((2,))],
        interpret=mode,
    )(a, b)
    np.testing.assert_array_equal(got, np.concatenate([a, b]))


def test_selected_refs_must_be_alike():
    call = pl.pallas_call(lambda a, b: pl.select_ref(a[0], a, b), ramp(4))
    with pytest.raises(pl.ArgumentError, match=r"float32\[4\], int32\[4\]"):
        call(ramp(4, dtype=np.int32))


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="only traced refs have views there")
@pytest.mark.parametrize("mode", MODES)
def test_a_view_in_eager_code(mode):
    x = ramp(2, 8, 128)
    ref, negate = jax.new_ref(x), pl.pallas_call(lambda ref: ref.set(-ref[...]), (), interpret=mode)
    for row in 0, 1, 0:
        negate(ref.at[row])
    np.testing.assert_array_equal(ref[...], [x[0], -x[1]])


USES = {
    "methods": lambda ref: (ref.set(ref.swap(ref.get() + 1)), ref.addupdate(ref[...])),
    "sizes": lambda ref: ref.set(ref[...] * (ref.ndim * ref.size // len(ref) // 128)),
    "triton": lambda ref: plt.store(ref, 2 * plt.load(ref), mask=ref[...] > 0),
    "tpu": lambda ref: pltpu.store(ref, 2 * pltpu.load(ref)),
    "atomic": lambda ref: plt.atomic_add(ref, ..., ref[...]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_selected_ref_is_used_like_any_other(use):
    def kernel(which_ref, a_ref, b_ref):
        use(pl.select_ref(which_ref[0], a_ref, b_ref))

    x = np.abs(ramp(8, 128))
    a, b = jax.new_ref(x), jax.new_ref(x)
    pl.pallas_call(kernel, ())(np.int32([1]), a, b)
    np.testing.assert_array_equal([a[...], b[...]], [x, 2 * x])


@pytest.mark.parametrize("mode", [True, "mosaic"])
def test_a_selected_semaphore(mode):
    def kernel(which_ref, out_ref, first, second):
        chosen = pl.select_ref(which_ref[0], first, second)
        pl.semaphore_signal(chosen, 3)
        out_ref[0], out_ref[1] = pl.semaphore_read(first), pl.semaphore_read(chosen)
        pl.semaphore_wait(chosen, 3)

    smem, scratch = pl.BlockSpec(memory_space=pltpu.SMEM), [pltpu.SemaphoreType.REGULAR] * 2
    options = dict(in_specs=[smem], out_specs=smem, scratch_shapes=scratch, interpret=mode)
    got = pl.pallas_call(kernel, np.int32([0, 0]), **options)(np.int32([1]))
    np.testing.assert_array_equal(got, [0, 3])
