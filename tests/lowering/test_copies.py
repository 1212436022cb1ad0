"""Every target that lowers a DMA to accesses gives it the same meaning."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import ramp, stages_of

ROWS = np.array([1, 1, 0, 5, 1, 7, 7, 2], np.int32)
every_path = pytest.mark.parametrize("path", ["xla", "native", "checked", "triton"])


@contextlib.contextmanager
def taking(path):
    with pl.force_cpu_path(path) if path in ("xla", "native") else pl.force_interpret(path):
        yield


def scatter_rows(x):
    def kernel(x_ref, rows_ref, o_ref):
        o_ref[...] = jnp.ones_like(o_ref)
        pltpu.sync_copy(x_ref, o_ref.at[rows_ref[...]], add=True)

    return pl.pallas_call(kernel, ramp(8, 16))(x, ROWS)


@pytest.mark.parametrize("path", ["xla", "checked", "triton"])
def test_an_adding_copy_sums_repeated_rows(path):
    x = ramp(8, 16)
    with taking(path):
        np.testing.assert_array_equal(scatter_rows(x), jnp.ones_like(x).at[ROWS].add(x))


def test_each_term_of_an_adding_copy_gets_its_gradient():
    weights = ramp(8, 16)
    gradient = jax.grad(lambda x: (scatter_rows(x) * weights).sum())(ramp(8, 16))
    np.testing.assert_array_equal(gradient, weights[ROWS])


@every_path
@pytest.mark.parametrize("add", [False, True])
def test_a_copy_ends_at_its_computed_sizes(path, add):
    def kernel(sizes_ref, x_ref, o_ref):
        o_ref[...] = jnp.ones_like(o_ref)
        rows, columns = pl.ds(1, sizes_ref[0]), pl.ds(0, sizes_ref[1])
        pltpu.sync_copy(x_ref.at[rows, columns], o_ref.at[rows, columns], add=add)

    x = ramp(8, 600)
    with taking(path):
        call = jax.jit(pl.pallas_call(kernel, x))
        for rows, columns in [(0, 4), (3, 5), (2, 257), (7, 600)]:
            expected, part = np.ones_like(x), np.s_[1 : 1 + rows, :columns]
            expected[part] = x[part] + add
            np.testing.assert_array_equal(call(np.int32([rows, columns]), x), expected)


def test_native_code_copies_a_computed_number_of_rows_with_no_mask():
    def kernel(size_ref, x_ref, o_ref):
        rows = pl.ds(0, size_ref[0])
        pltpu.sync_copy(x_ref.at[rows], o_ref.at[rows])

    x = ramp(64, 16)
    lowered = stages_of(pl.pallas_call(kernel, x), np.int32([3]), x, target="native")["sync"]
    stores = (op for op in lowered.body.walk() if op.name == "store")
    [store] = (op for op in stores if op.ref.space != "semaphore")
    assert store.static_index.shape == (1, 16)
    assert not store.is_masked


def test_adding_copies_of_parallel_programs_race():
    def kernel(x_ref, _, o_ref):
        pltpu.sync_copy(x_ref, o_ref, add=True)

    x, far = ramp(8, 128), pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(
        kernel,
        x,
        grid=(2,),
        in_specs=[far, far],
        out_specs=far,
        input_output_aliases={1: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
        interpret="checked",
    )
    with pytest.raises(pl.RaceError):
        call(x, x)
