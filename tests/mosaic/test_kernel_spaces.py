"""`pl.kernel` finds each operand in the memory that was asked for it."""

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import ramp, require_compilers, tpu_modes

ARGS = np.int32([3]), ramp(8, 128, dtype=np.int32)


def body(n_ref, tree, o_ref, buffer):
    buffer[...] = tree["x"][...] + n_ref[0]
    pltpu.sync_copy(buffer, o_ref)


def added(place, n, x):
    mesh, scratch = pltpu.TensorCoreMesh(axis_name="core"), [pltpu.VMEM(x.shape, x.dtype)]
    call = pl.kernel(body, x, mesh=mesh, scratch_types=scratch)
    return call(place(n, memory_space=pltpu.SMEM), {"x": place(x, memory_space=pltpu.VMEM)})


each_way = pytest.mark.parametrize("place", [pltpu.with_memory_space_constraint, jax.new_ref])


@pytest.mark.quick
@tpu_modes
@each_way
def test_values(place, mode):
    with pl.force_interpret(mode):
        np.testing.assert_array_equal(jax.jit(added, static_argnums=0)(place, *ARGS), ARGS[1] + 3)


@pytest.mark.quick
def test_eagerly_only_the_constrained_array_moves():
    n, x = map(jax.numpy.asarray, ARGS)
    with pl.force_interpret("mosaic"):
        np.testing.assert_array_equal(added(pltpu.with_memory_space_constraint, n, x), x + 3)
        with pytest.raises(pl.MemorySpaceError):
            added(lambda x, memory_space: x, n, x)


@pytest.mark.compilers
@each_way
def test_it_compiles(place):
    require_compilers()
    assert pl.check(lambda *args: added(place, *args), *ARGS, targets=["v5e"], compile=True).ok
