"""Bad input gets a catalogued error that names the argument and the user's line."""

import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.core import errors
from minipallas.core.settings import NESTING_LIMIT
from tests.helpers import copy_kernel, every_mode, f32, i32, lowered_text, ramp

X = ramp(16, 128)


def rows(index_map, block=(8, 128)):
    return {"grid": 2, "in_specs": [pl.BlockSpec(block, index_map)], "out_shape": f32(8, 128)}


def indexed(index):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.sum(x_ref[index(pl.program_id(0))]) + jnp.zeros(o_ref.shape)

    return {"kernel": kernel, "grid": 1}


CASES = {
    "too many specs": ({"in_specs": [None, None]}, pl.ArgumentError, "in_specs is a sequence of 2"),
    "a bare spec": ({"in_specs": pl.BlockSpec()}, pl.ArgumentError, "in_specs is a BlockSpec"),
    "a dict of specs": ({"out_specs": {"a": None}}, pl.ArgumentError, "out_specs is a dict"),
    "block rank": (rows(lambda i: i, (8,)), pl.BlockSpecError, r"x_ref \(args\[0\]\).*rank 1"),
    "index map arity": (rows(lambda i, j: (i, j)), pl.BlockSpecError, "missing 1 required"),
    "index map results": (rows(lambda i: i), pl.BlockSpecError, "1 indices for a block of rank 2"),
    "float block index": (rows(lambda i: (i / 2, 0)), pl.BlockSpecError, "returns .*float"),
    "element offsets": (rows(lambda i: (i * 8, 0)), pl.OutOfBoundsError, "not element offsets"),
    "grid too long": (rows(lambda i: (i + 1, 0)), pl.OutOfBoundsError, r"grid point \(1,\)"),
    "block size": (rows(lambda i: (i, 0), (8.0, 128)), pl.ArgumentError, "block_shape holds 8.0"),
    "negative grid": ({"grid": (2, -1)}, pl.ArgumentError, r"grid\[1\] is -1"),
    "float grid": ({"grid": 16 / 8}, pl.ArgumentError, r"grid\[0\] must be an integer"),
    "alias input": ({"input_output_aliases": {1: 0}}, pl.ArgumentError, "has 1 inputs"),
    "alias output": ({"input_output_aliases": {0: 3}}, pl.ArgumentError, "has 1 outputs"),
    "alias type": (
        {"input_output_aliases": {0: 0}, "out_shape": i32(16, 128)},
        pl.ArgumentError,
        r"float32\[16,128\] and the output int32",
    ),
    "arity": ({"kernel": lambda x: None}, pl.KernelSignatureError, "but 2 were given"),
    "returns": ({"kernel": lambda x, o: x[...]}, pl.KernelSignatureError, "must return None"),
    "not loaded": ({"kernel": lambda x, o: 2 * x}, pl.ArgumentError, r"Load it first"),
    "interpret": ({"interpret": "tpu"}, pl.ArgumentError, "interpret is 'tpu'"),
    "out_shape": ({"out_shape": (16, 128)}, pl.ArgumentError, r"out_shape\[0\] is 16"),
    "scratch": ({"scratch_shapes": [3]}, pl.ArgumentError, r"scratch_shapes\[0\] is 3"),
    "params": ({"compiler_params": {"a": 1}}, pl.ArgumentError, "compiler_params"),
    "two grids": ({"grid": 2, "grid_spec": pl.GridSpec(2)}, pl.ArgumentError, "beside grid_spec"),
    "float index": (indexed(lambda i: i / 2), pl.IndexingError, "this one is float32"),
    "mask index": (indexed(lambda i: i < X), pl.IndexingError, "this one is bool"),
    "index rank": (indexed(lambda i: (0, 0, 0)), pl.IndexingError, "the index has 3"),
    "traced slice": (indexed(lambda i: slice(i, i + 1)), pl.IndexingError, "pl.ds"),
    "static index": (indexed(lambda i: 16), pl.OutOfBoundsError, "index 16 .* x_ref"),
    "negative index": (indexed(lambda i: -17), pl.OutOfBoundsError, "index -17"),
    "static slice": (indexed(lambda i: pl.ds(12, 8)), pl.OutOfBoundsError, "slice of 8 from 12"),
    "grid axis": (indexed(lambda i: pl.program_id(1)), pl.ArgumentError, "the grid has 1 axes"),
}


@pytest.mark.quick
@pytest.mark.parametrize(("options", "error", "words"), CASES.values(), ids=CASES)
def test_bad_input(options, error, words):
    with pytest.raises(error, match=words) as caught:
        pl.pallas_call(**{"kernel": copy_kernel, "out_shape": X, **options})(X)
    assert "tests" in caught.value.location.file


@pytest.mark.quick
@pytest.mark.parametrize(
    "use",
    [
        lambda ref, rows: ref[rows],
        lambda ref, rows: ref.at[rows][...],
        lambda ref, rows: ref.get(rows),
        lambda ref, rows: ref.set(1.0, rows),
        lambda ref, rows: ref.at[:, :64].swap(1.0, (rows, ...)),
        lambda ref, rows: ref.at[rows].get(),
        lambda ref, rows: ref.at[rows].set(ref[:1]),
        lambda ref, rows: ref.at[rows].swap(ref[:1]),
        lambda ref, rows: operator.setitem(ref, rows, 1.0),
        lambda ref, rows: plt.load(ref.at[rows]),
        lambda ref, rows: plt.atomic_add(ref, rows, 1.0),
        lambda ref, rows: plt.atomic_cas(ref.at[rows], 0.0, 1.0),
        lambda ref, rows: ref.at[rows].at[:, :64],
        lambda ref, rows: ref.at[rows].bitcast(jnp.int32),
        lambda ref, rows: ref.at[rows].reshape(-1, 64),
        lambda ref, rows: ref.at[rows].T,
    ],
)
def test_a_slice_of_computed_size_is_only_for_a_dma(use):
    def kernel(x_ref, o_ref):
        use(o_ref, pl.ds(0, pl.program_id(0) + 1))

    with pytest.raises(pl.IndexingError, match="computed size") as caught:
        pl.pallas_call(kernel, X, grid=2)(X)
    assert "tests" in caught.value.location.file


def test_kernel_functions_outside_a_kernel():
    with pytest.raises(pl.ArgumentError, match="outside a kernel"):
        pl.program_id(0)


def test_the_users_own_exceptions_pass_through():
    class OwnError(Exception):
        pass

    def fail(*_):
        raise OwnError

    for options in ({"kernel": fail}, rows(fail)):
        with pytest.raises(OwnError):
            pl.pallas_call(**{"kernel": copy_kernel, "out_shape": X, **options})(X)


def nested(depth):
    def kernel(x_ref, o_ref):
        def descend(level):
            if level == depth:
                return x_ref[...]
            return lax.cond(pl.program_id(0) < 1, lambda: descend(level + 1), lambda: -x_ref[...])

        o_ref[...] = descend(0)

    return pl.pallas_call(kernel, X, grid=2, out_specs=pl.BlockSpec(X.shape, lambda i: (0, 0)))


def test_nesting_up_to_the_limit_works():
    np.testing.assert_array_equal(nested(NESTING_LIMIT)(X), -X)
    assert "tpu_custom_call" in lowered_text(nested(NESTING_LIMIT), X, platform="tpu")


@pytest.mark.parametrize("depth", [NESTING_LIMIT + 1, 100_000])
def test_deeper_nesting_is_refused(depth):
    with pytest.raises(pl.NestingError, match=f"more than {NESTING_LIMIT} deep"):
        nested(depth)(X)


def over_a_named_dynamic_axis(value, mode=True):
    def kernel(o_ref):
        o_ref[...] = jnp.full((8, 128), value(), jnp.int32)

    def call(count):
        spec = pl.BlockSpec((8, 128), lambda _, i: (lax.axis_index("i"), 0))
        grid = ("one", 1), ("i", count)
        return pl.pallas_call(kernel, i32(24, 128), grid=grid, out_specs=spec, interpret=mode)()

    return jax.jit(call)(3)[::8, 0]


@pytest.mark.quick
@pytest.mark.parametrize(
    "size",
    [
        lambda: lax.axis_size("i"),
        lambda: lax.axis_size(("one", "i")),
        lambda: lax.psum(1, "i"),
        lambda: lax.pmean(2.0, "i"),
        jax.jit(lambda: lax.axis_size("i")),
    ],
)
def test_the_size_of_a_named_dynamic_axis_is_refused(size):
    with pytest.raises(
        pl.ArgumentError, match=r"(?s)'i' has a dynamic size.*num_programs\(1\)"
    ) as e:
        over_a_named_dynamic_axis(size)
    assert e.value.location.file == __file__


@pytest.mark.quick
@every_mode
def test_the_index_of_a_named_dynamic_axis_works(mode):
    value = lambda: (
        jax.jit(lambda: lax.axis_index("i"))() + pl.num_programs(1) * lax.axis_size("one")
    )
    np.testing.assert_array_equal(over_a_named_dynamic_axis(value, mode), [3, 4, 5])


def test_a_block_of_symbolic_size_is_refused():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 128"), jnp.float32)
    export = jax.export.export(jax.jit(lambda x: pl.pallas_call(copy_kernel, x)(x)))
    with pytest.raises(pl.ArgumentError, match="no static block along n"):
        export(rows)


@pytest.mark.internal_error
@pytest.mark.parametrize("error", list(errors.catalogue()), ids=lambda error: error.__name__)
def test_each_catalogued_error_is_public_documented_and_picklable(error):
    assert getattr(pl, error.__name__) is error
    assert error.__name__ in pl.__all__
    assert error.__doc__ and any(len(x.__bases__) > 1 for x in error.__mro__)
    raised = error(**{name: f"<{name}>" for name in error.field_names()}, remedy="Mend it.")
    restored = pickle.loads(pickle.dumps(raised))
    assert str(restored) == str(raised)
    assert str(raised).endswith("Mend it.")
    assert all(getattr(restored, name) == f"<{name}>" for name in error.field_names())


@pytest.mark.quick
@pytest.mark.parametrize(
    "returning",
    [
        lambda ref: pl.run_scoped(lambda _: ref, pltpu.VMEM((8,), np.float32)),
        lambda ref: pl.run_scoped(lambda own: own.at[:4], pltpu.VMEM((8,), np.float32)),
        jax.jit(lambda ref: ref),
    ],
)
def test_a_function_that_returns_a_ref(returning):
    def kernel(o_ref):
        returning(o_ref)[...] = jnp.zeros(8)

    with pytest.raises((pl.ArgumentError, pl.KernelSignatureError), match="return(s|ed)"):
        pl.pallas_call(kernel, np.zeros(8, np.float32))()
