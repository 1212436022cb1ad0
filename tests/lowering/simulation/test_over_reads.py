"""A read out of bounds is poison where the chip does not trap, and an error at once elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import f32, i32, ramp

pytestmark = pytest.mark.quick
SMEM, ANY = pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)


def shifted(keep):
    """Rows 8 to 24 of an array of 16, of which the first `keep` are used."""

    def kernel(start_ref, x_ref, o_ref):
        rows = x_ref[pl.ds(pl.multiple_of(start_ref[0], 8), 16)]
        o_ref[...] = jnp.where(jax.lax.broadcasted_iota(int, rows.shape, 0) < keep, rows, -1)

    return pl.pallas_call(kernel, f32(16, 128))(np.int32([8]), ramp(16, 128))


SHIFTED = np.concatenate([ramp(16, 128)[8:], np.full((8, 128), -1)])


@pytest.mark.parametrize(
    ("mode", "choice"), [(True, None), ("mosaic", None), ("mosaic", "poison"), ("triton", "poison")]
)
def test_a_discarded_over_read_is_harmless(mode, choice):
    with pl.force_interpret(mode, over_reads=choice):
        np.testing.assert_array_equal(shifted(8), SHIFTED)


@pytest.mark.parametrize(("mode", "choice"), [("mosaic", None), ("triton", "poison")])
def test_a_used_one_is_an_error_at_the_read(mode, choice):
    words = "output 0 depends on a read that is out of bounds"
    with pl.force_interpret(mode, over_reads=choice):
        with pytest.raises(pl.UndefinedBehaviorError, match=words) as caught:
            shifted(9)
        assert "rows = x_ref" in caught.value.location.text


@pytest.mark.parametrize(("mode", "choice"), [("mosaic", "raise"), ("triton", None)])
def test_it_can_be_an_error_at_once(mode, choice):
    stops = pytest.raises(pl.UndefinedBehaviorError, match="out of bounds(:| for) ")
    with pl.force_interpret(mode, over_reads=choice), stops:
        shifted(8)


def test_the_environment_chooses_too(monkeypatch):
    monkeypatch.setenv("MINIPALLAS_OVER_READS", "never")
    with pl.force_interpret("triton"), pytest.raises(pl.ArgumentError, match="OVER_READS"):
        jax.jit(lambda: shifted(8))()
    monkeypatch.setenv("MINIPALLAS_OVER_READS", "poison")
    with pl.force_interpret("triton"):
        np.testing.assert_array_equal(jax.jit(lambda: shifted(8))(), SHIFTED)


def test_the_next_entry_of_a_table_may_be_read_but_decides_nothing():
    def differences(is_guarded):
        def kernel(table_ref, o_ref):
            i = pl.program_id(0)
            step = table_ref[i + 1] - table_ref[i]
            o_ref[i] = 0

            @pl.when((jnp.where(i < 3, step, 0) if is_guarded else step) > 0)
            def _():
                o_ref[i] = step

        options = {"grid": 4, "in_specs": [SMEM], "out_specs": SMEM, "interpret": "mosaic"}
        return pl.pallas_call(kernel, i32(4), **options)(np.int32([1, 2, 4, 8]))

    np.testing.assert_array_equal(differences(True), [1, 2, 4, 0])
    with pytest.raises(pl.UndefinedBehaviorError, match="a branch.*a read that is out of bounds"):
        differences(False)


def test_a_dma_halts_the_chip_unless_its_checks_are_off():
    def fetch(keep, unchecked):
        def kernel(start_ref, x_ref, o_ref, buffer):
            pltpu.sync_copy(x_ref.at[pl.ds(pl.multiple_of(start_ref[0], 8), 16)], buffer)
            o_ref[...] = buffer[:keep]

        return pl.pallas_call(
            kernel,
            f32(keep, 128),
            in_specs=[SMEM, ANY],
            scratch_shapes=[pltpu.VMEM((16, 128), np.float32)],
            compiler_params=pltpu.CompilerParams(disable_bounds_checks=unchecked),
            interpret="mosaic",
        )(np.int32([8]), ramp(16, 128))

    np.testing.assert_array_equal(fetch(8, True), SHIFTED[:8])
    with pytest.raises(pl.UndefinedBehaviorError, match="depends on a read that is out of bounds"):
        fetch(16, True)
    with pytest.raises(pl.UndefinedBehaviorError, match="out of bounds for input 1"):
        fetch(8, False)


@pytest.mark.parametrize("mode", ["mosaic", "triton"])
def test_a_write_out_of_bounds_is_always_an_error(mode):
    def kernel(start_ref, o_ref):
        o_ref[pl.ds(pl.multiple_of(start_ref[0], 8), 16)] = jnp.ones((16, 128))

    stops = pytest.raises(pl.UndefinedBehaviorError, match="out of bounds")
    with pl.force_interpret(mode, over_reads="poison"), stops:
        pl.pallas_call(kernel, f32(16, 128))(np.int32([8]))


@pytest.mark.parametrize("mode", ["checked", "mosaic", "triton"])
def test_under_jit_the_fault_comes_first_in_xlas_report(mode):
    with pl.force_interpret(mode), pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.block_until_ready(jax.jit(lambda: shifted(9))())
    first, second, *_ = str(caught.value).splitlines()
    assert "minipallas." in first and "out of bounds" in first and "test_over_reads.py" in second
    assert "Traceback" not in str(caught.value)
