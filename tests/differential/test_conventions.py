"""Habits of existing Pallas code, on the CPU and on Triton, with JAX at its strictest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import triton as plt
from tests.differential.values import assert_same, edge_values
from tests.helpers import like, run_source
from tests.triton.harness import on_values

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _strict_jax():
    with (
        jax.enable_checks(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.legacy_prng_key("error"),
    ):
        yield


@pytest.fixture(params=[True, "triton"])
def call(request):
    return functools.partial(pl.pallas_call, interpret=request.param)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lax.erf_inv, [(8, 128)]),
        (lambda x: x**-3, [(5,)]),
        (lambda x: lax.pow(abs(x), jnp.arange(5)), [(5,)]),
        (functools.partial(jnp.einsum, "ki,kj"), [(128, 256), (128, 256)]),
        (functools.partial(jnp.einsum, "bik,bkj->bij"), [(7, 16, 256), (7, 256, 128)]),
        (functools.partial(jnp.einsum, "bakc,bdke->bacde"), [(1, 2, 128, 64), (1, 2, 128, 64)]),
        (lambda x: jnp.arcsinh(x.astype(jnp.bfloat16)), [(8, 128)]),
        (lambda x: jnp.exp2(x[1].astype(jnp.bfloat16)), [(2,)]),
    ],
)
def test_the_cpu_gives_the_same_bits_as_plain_jax(fn, shapes):
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_same(on_values(fn, interpret=True)(*args), jax.jit(fn)(*args))


NARROW = ["int2", "uint2", "int4", "uint4", "float8_e4m3b11fnuz", "bool"]


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_refs_on_the_cpu(dtype):
    x = np.arange(-32, 32).reshape(8, 8).astype(dtype)

    def casts(x, wide):
        return [x.astype(to) for to in ("bfloat16", "uint32", "int4", "uint2")], wide.astype(dtype)

    args = x, 4 * normal(8, 8)
    jax.tree.map(assert_same, on_values(casts, interpret=True)(*args), jax.jit(casts)(*args))


def test_python_numbers_as_operands(call):
    def kernel(table, row, _, count, picked):
        picked[...] = abs(table[row[()]])
        plt.atomic_cas(count, 3, 4)

    table = jnp.broadcast_to(-1.5, (3, 2))
    shapes = jax.ShapeDtypeStruct([], int), jax.ShapeDtypeStruct([2], float)
    count, picked = call(kernel, shapes, input_output_aliases={2: 0})(table, 1, 3)
    assert (count, list(picked)) == (4, [1.5, 1.5])


def test_scalars_one_at_a_time(call):
    def kernel(x, out):
        for i in range(x.shape[1]):
            out[0, i] = lax.select(x[0, i] < x[...][0, 0], 1, 0)
        out[1, x[0:1, 1:2].reshape(()).astype(int)] = pl.num_programs(0)

    x = np.float16([[2, 1, np.nan, -np.inf]])
    spec = pl.BlockSpec(block_shape=(2, 128), memory_space=None)
    out = call(kernel, jax.ShapeDtypeStruct((2, 128), "int32"), grid=1, out_specs=spec)(x)
    assert (list(out[0, :4]), out[1, 1]) == ([0, 1, 0, 1], 1)


@pytest.mark.parametrize("reduce", [jnp.sum, jnp.argmin])
def test_programs_that_all_store_the_same_result(call, reduce):
    def kernel(x, out):
        out[(jnp.arange(4),)] = reduce(x[jnp.arange(6)[:, None], jnp.arange(4)[None]], 0)

    x = edge_values("uint32", (6, 4))
    assert_array_equal(call(kernel, reduce(x, 0), grid=(4,))(x), reduce(x, 0))


def test_a_masked_swap_that_runs_off_the_end(call):
    def kernel(_, start, state, old):
        mask = start[()] + jnp.arange(4) < 6
        old[...] = pl.swap(state, pl.ds(start[()], 4), -jnp.ones(4), mask=mask)

    x = np.arange(6, dtype=np.float32)
    with pytest.warns(DeprecationWarning):
        state, old = call(kernel, [x, x[:4]], input_output_aliases={0: 0})(x, 4)
    assert (list(state), list(old)) == ([0, 1, 2, 3, -1, -1], [4, 5, -1, -1])


def test_a_padded_row_chosen_by_the_program(call):
    def kernel(x, out):
        index = pl.program_id(0), jnp.arange(8)
        row = plt.load(x.at[index], mask=index[1] < 3, other=-float("inf"))
        plt.store(out.at[index], row - row.max(), mask=index[1] < 3)

    x = normal(5, 3)
    assert_array_equal(call(kernel, x, grid=5)(x), x - x.max(1, keepdims=True))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_atomics_on_a_scalar_and_through_an_index_array(call, dtype):
    def kernel(x, _, __, total, columns):
        plt.atomic_add(total, (), x[pl.program_id(0), 0])
        plt.atomic_add(columns, (jnp.arange(2),), x[pl.program_id(0), jnp.arange(2)])

    x = np.arange(8).reshape(4, 2).astype(dtype)
    zeros = np.zeros((), dtype), np.zeros(2, dtype)
    total, columns = call(kernel, zeros, grid=4, input_output_aliases={1: 0, 2: 1})(x, *zeros)
    assert (total, list(columns)) == (12, [12, 16])


def test_a_matmul_through_arrays_of_indices_with_promises(call):
    def kernel(a, b, out):
        rows = plt.max_contiguous(pl.multiple_of(pl.program_id(0) * 16 + jnp.arange(16), 16), 16)

        def step(i, total):
            inner = i * 16 + jnp.arange(16)
            return total + plt.dot(a[rows[:, None], inner[None]], b[inner])

        out[rows] = lax.fori_loop(0, 2, step, jnp.zeros((16, 16)))

    a, b = (np.round(normal(32, columns, dtype="float16")) for columns in (32, 16))
    expected = (a @ b).astype(np.float32)
    assert_array_equal(call(kernel, expected, grid=2)(a, b), expected)


def test_prints(call, capfd):
    def kernel(x, out):
        pl.debug_print("head:", x[0])
        jax.debug.print("all: {}", x)
        pl.delay(10)

    jax.block_until_ready(call(kernel, like(normal(2)))(np.float32([0.1, 7])))
    jax.effects_barrier()
    printed = capfd.readouterr().out
    assert "head: 0.1" in printed and "all: " in printed and "7." in printed


UPSTREAMS_OWN_PRIMITIVES = """
import jax.numpy as jnp, numpy as np, pytest
import minipallas as pl
from jax._src.pallas import primitives as upstream

def kernel(_, start, state, old):
    mask = start[()] + jnp.arange(4) < 6
    new = upstream.load(state, (slice(1, 5),), mask=jnp.arange(4) > 0, other=9)
    upstream.store(old, ..., upstream.swap(state, pl.ds(start[()], 4), -new, mask=mask))

x = np.arange(6, dtype=np.float32)
for mode in (True, "triton"):
    call = pl.pallas_call(kernel, [x, x[:4]], input_output_aliases={0: 0}, interpret=mode)
    assert [list(y) for y in call(x, 4)] == [[0, 1, 2, 3, -9, -2], [4, 5, -3, -4]]
with pytest.raises(pl.OutOfScopeError, match="own delay primitive"):
    pl.pallas_call(lambda out: upstream.delay(1), x, interpret=True)()
"""


@pytest.mark.quick
def test_masked_accesses_imported_from_upstreams_private_module():
    run_source(UPSTREAMS_OWN_PRIMITIVES)
