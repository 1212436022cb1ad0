"""Every atomic at every dtype either gives the right value or is refused."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import triton as plt
from minipallas.core import errors
from minipallas.triton import capabilities
from minipallas.triton.target import TARGETS
from tests.differential.values import assert_same, edge_values
from tests.helpers import like
from tests.triton.harness import compile_for, lower_for

pytestmark = pytest.mark.usefixtures("x64")

MEANINGS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
}


def native_dtypes(kind, capability=90):
    return sorted(dtype.name for dtype in capabilities.matrix(capability).rows[f"atomic ({kind})"])


def updating(kind, dtypes, **options):
    """One kernel that updates an array of each dtype, except where a mask is off."""
    count = len(dtypes)

    def kernel(*refs):
        for values, state, old in zip(refs[count:], refs[2 * count :], refs[3 * count :]):
            mask = jnp.arange(45) != 3
            previous = getattr(plt, f"atomic_{kind}")(state, ..., values[...], mask=mask)
            old[...] = jnp.where(mask, previous, state[...])

    shapes = [jax.ShapeDtypeStruct((45,), dtype) for dtype in dtypes]
    aliases = {number: number for number in range(count)}
    return pl.pallas_call(kernel, shapes * 2, input_output_aliases=aliases, **options)


def arguments(dtypes):
    """The starting values have no NaN, since an atomic minimum cannot be sure to keep one."""
    states = [edge_values(dtype, (45,), seed=0, small=True) for dtype in dtypes]
    states = [np.where(x == x, x, np.ones_like(x)) for x in states]
    return states + [edge_values(dtype, (45,), seed=1, small=True) for dtype in dtypes]


@pytest.mark.parametrize("kind", MEANINGS)
def test_native_cells(run, kind):
    dtypes = native_dtypes(kind, plt.get_gpu_info().compute_capability)
    args, count = arguments(dtypes), len(dtypes)
    results = run(functools.partial(updating, kind, dtypes), *args)
    for before, values, after, old in zip(args, args[count:], results, results[count:]):
        with np.errstate(invalid="ignore"):
            expected = np.where(np.arange(45) != 3, MEANINGS[kind](before, values), before)
        assert_same(after, expected)
        assert_same(old, before)


@pytest.mark.compilers
@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", TARGETS)
@pytest.mark.parametrize("kind", MEANINGS)
def test_native_cells_compile(kind, chip):
    dtypes = native_dtypes(kind, TARGETS[chip].capability)
    compile_for(chip, updating(kind, dtypes), *arguments(dtypes))


@pytest.mark.parametrize("kind", MEANINGS)
def test_the_other_cells_are_refused(kind):
    bitwise = kind in ("and", "or", "xor")
    dtypes = capabilities.DTYPES - capabilities.matrix(80).rows[f"atomic ({kind})"]
    for dtype in (x.name for x in dtypes if not (bitwise and jnp.issubdtype(x, jnp.floating))):
        with pytest.raises(errors.UnsupportedDtypeError, match=f"sm_80 has no {dtype} atomic"):
            lower_for("sm80", updating(kind, [dtype]), *arguments([dtype]))


def test_repeated_indices_from_many_programs(run):
    def kernel(bins, _, counts):
        plt.atomic_add(counts, bins[...], 1)
        jax.ref.addupdate(counts, 0, jnp.int32(100))

    bins = np.random.default_rng(0).integers(0, 5, 50, np.int32)
    spec = pl.BlockSpec((10,), lambda i: (i,))
    zeros = np.zeros(5, np.int32)
    options = dict(grid=(5,), in_specs=[spec, pl.BlockSpec()], input_output_aliases={1: 0})
    counts = run.call(kernel, like(zeros), bins, zeros, **options)
    assert_array_equal(counts, np.bincount(bins) + np.array([500, 0, 0, 0, 0]))


@pytest.mark.parametrize("dtype", sorted(map(str, capabilities.matrix(90).rows["atomic_cas"])))
def test_compare_and_swap(run, dtype):
    def kernel(_, state, old):
        old[...] = plt.atomic_cas(state, jnp.asarray([0, 5, 2], dtype), jnp.full(3, 9, dtype))

    x = np.arange(3).astype(dtype)
    state, old = run.call(kernel, [like(x)] * 2, x, input_output_aliases={0: 0})
    assert (list(state), list(old)) == ([9, 1, 9], [0, 1, 2])


def test_a_lock_makes_accumulation_across_programs_legal(run):
    def kernel(_, __, lock, total):
        lax.while_loop(lambda _: plt.atomic_cas(lock, 0, 1) == 1, lambda x: x, 0)
        total[...] += pl.program_id(0)
        plt.debug_barrier()
        plt.atomic_xchg(lock, (), 0)

    zero = np.int32(0)
    options = dict(grid=(8,), input_output_aliases={0: 0, 1: 1})
    assert run.call(kernel, [like(zero)] * 2, zero, zero, **options) == (0, 28)
