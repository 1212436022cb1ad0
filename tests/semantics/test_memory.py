"""Every target gives a kernel's one value, or refuses it; and pays only where it has to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import copy_kernel, every_mode, i32, require_compilers, stages_of, tpu_modes
from tests.mosaic import harness as mosaic
from tests.semantics.memory_cases import CASES, TILE, A, X, aliased, rows
from tests.triton import harness as triton

pytestmark = pytest.mark.filterwarnings("ignore:.* in order over")
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_right(case, **options):
    jax.tree.map(assert_array_equal, jax.jit(case.call(**options))(*case.args), case.expected)


@pytest.mark.quick
@every_mode
@every_case
def test_value(case, mode):
    if mode in case.refused:
        with pytest.raises(pl.HazardError) as caught:
            case.call(interpret=mode)(*case.args)
        assert caught.value.location.file.endswith("memory_cases.py") and caught.value.remedy
    else:
        assert_right(case, interpret=mode)


@pytest.mark.gpu
@every_case
def test_value_on_a_gpu(case):
    triton.require_gpu()
    assert_right(case)


@pytest.mark.compilers
@every_case
def test_compiles_for_a_tpu(case):
    if "mosaic" not in case.refused:
        mosaic.compile_for(case.call(), *case.args)


@pytest.mark.compilers
@every_case
def test_compiles_for_a_gpu(case):
    require_compilers("triton")
    triton.compile_for("sm90", case.call(), *case.args)


@every_case
def test_a_gpu_keeps_in_order_only_what_it_must(case):
    [result] = pl.check(case.call(), *case.args, targets="triton").results
    assert result.ok
    assert (result.schedule or "").count("in order over") == len(case.ordered)


def scatter(**options):
    def kernel(order, x, o):
        o[order[pl.program_id(0)]] = x[pl.program_id(0)]

    return pl.pallas_call(kernel, X, grid=32, interpret="triton", **options)


def test_an_unknown_dependence_runs_in_order_and_says_so():
    order = np.arange(32, dtype=np.int32) // 2
    with pytest.warns(RuntimeWarning, match="axis 0: its steps may depend on each other through o"):
        assert_array_equal(scatter()(order, X)[:16], X[1::2])


@pytest.mark.filterwarnings("error")
def test_an_unknown_dependence_is_trusted_where_the_axis_is_declared_parallel():
    order = np.arange(32, dtype=np.int32)[::-1]
    assert_array_equal(scatter(compiler_params=plt.CompilerParams())(order, X), X[::-1])


def last_step_writes(x, o):
    pl.when(pl.program_id(1) == 2)(lambda: o.set(x[...] + 1))


def first_step_resets(x, o):
    pl.when(pl.program_id(1) == 0)(lambda: o.set(x[...]))
    o[...] += 1


def loop_fills(x, o):
    @pl.loop(0, 8)
    def _(row):
        o[row] = x[row] + 1


@pytest.mark.parametrize(
    ("kernel", "steps", "targets"),
    [
        (copy_kernel, 1, ["tpu", "triton"]),
        (loop_fills, 1, ["tpu", "triton"]),
        (last_step_writes, 3, ["tpu", "triton"]),
        (first_step_resets, 3, ["tpu"]),
    ],
)
def test_a_sound_alias_costs_nothing(kernel, steps, targets):
    call = pl.pallas_call(kernel, X, **aliased(rows(lambda i, k: i), (4, steps)))
    for target in targets:
        stages = stages_of(call, X, target=target)
        before = list(stages)[list(stages).index("aliases") - 1]
        assert stages["aliases"] is stages[before] and not stages["aliases"].ordered_axes


@pytest.mark.parametrize("size", [4, 300])
def test_a_partly_written_alias_in_smem(size):
    def kernel(x, o):
        o[1] = -1

    x, smem = np.arange(size, dtype=np.int32), pl.BlockSpec(memory_space=pltpu.SMEM)
    call = pl.pallas_call(kernel, x, **aliased(smem, ()), interpret="mosaic")
    assert_array_equal(call(x), np.where(x == 1, -1, x))


def test_a_block_that_comes_back_on_a_dynamic_grid_is_refused_on_a_tpu():
    def call(n):
        spec = rows(lambda i, j: j)
        return pl.pallas_call(copy_kernel, X, grid=(n, 4), in_specs=[spec], out_specs=spec)(X)

    assert "returns to it" in str(pl.check(call, i32(), targets="tpu").problems[0])


@pytest.mark.parametrize("interpret", [True, "mosaic"])
def test_an_alias_that_is_read_back_late_in_a_dynamic_grid(interpret):
    def call(x, n):
        specs = dict(in_specs=[rows(lambda i: 7 - i)], out_specs=rows(lambda i: i))
        options = dict(grid=(n,), input_output_aliases={0: 0}, interpret=interpret)
        return pl.pallas_call(copy_kernel, x, **specs, **options)(x)

    x = np.arange(64 * 128, dtype=np.float32).reshape(8, 8, 128)
    if interpret == "mosaic":
        with pytest.raises(pl.HazardError, match="reads what an earlier step wrote"):
            jax.jit(call)(x.reshape(64, 128), 8)
    else:
        got = jax.jit(call)(x.reshape(64, 128), 8)
        assert_array_equal(got, x[[7, 6, 5, 4, 4, 5, 6, 7]].reshape(64, 128))


@tpu_modes
def test_a_dynamic_axis_is_no_longer_than_its_array_allows(mode):
    def call(n):
        spec = rows(lambda i, j: 2 * i + j)
        options = {"grid": (2, n), "in_specs": [spec], "out_specs": spec, "interpret": mode}
        return pl.pallas_call(copy_kernel, X, **options)(X)

    assert_array_equal(jax.jit(call)(2), X)


@pytest.mark.parametrize(
    ("index_map", "comes_back"),
    [
        (lambda i, j, table: (j, table[0]), True),
        (lambda i, j, table: (j, table[j]), True),
        (lambda i, j, table: (j + table[0], 0), True),
        (lambda i, j, table: (j, table[i]), False),
        (lambda i, j, table: (table[j], 0), False),
    ],
)
def test_a_block_that_comes_back_whatever_the_data_is_refused_on_a_tpu(index_map, comes_back):
    def kernel(table, o):
        o[...] = jnp.full(TILE, pl.program_id(0))

    spec = pltpu.PrefetchScalarGridSpec(1, (2, 2), out_specs=pl.BlockSpec(TILE, index_map))
    call = pl.pallas_call(kernel, i32(32, 256), grid_spec=spec)
    problems = pl.check(call, i32(2), targets="tpu").problems
    assert [type(x) for x in problems] == ([pl.HazardError] if comes_back else [])


@pytest.mark.quick
@pytest.mark.parametrize("height", [8, 64])
@pytest.mark.parametrize("through", ["alias", "scratch", "value"])
def test_a_store_that_is_computed_from_other_rows_of_its_ref(through, height):
    """XLA's CPU fusion would overwrite a reshaped array while it reads it."""

    def kernel(n, x, o, scratch):
        if through == "value":
            v = x[...].reshape(-1, 64)
            o[...] = jax.lax.dynamic_update_slice(v, ~v[:4], (n[0] * 2, 0)).reshape(o.shape)
        elif through == "alias":
            o[pl.ds(n[0], 2)] = ~o[:2]
        else:
            scratch[...] = x[...]
            scratch[pl.ds(n[0], 2)] = ~scratch[:2]
            o[...] = scratch[...]

    x = np.arange(height * 128, dtype=np.int32).reshape(height, 128)
    call = pl.pallas_call(kernel, x, scratch_shapes=[i32(*x.shape)], input_output_aliases={1: 0})
    expected = np.concatenate([x[:1], ~x[:2], x[3:]])
    assert_array_equal(jax.jit(lambda n, x: call(n, x[0]))(np.int32([1]), x[None]), expected)


# What can mean nothing


@every_mode
def test_a_kernel_that_writes_only_an_input_is_refused(mode):
    def kernel(x, total, o):
        total[...] += x[...]

    with pytest.raises(pl.KernelSignatureError, match="writes its input total") as caught:
        pl.pallas_call(kernel, A, interpret=mode)(A, A)
    assert caught.value.location.text == "total[...] += x[...]"


def sum_into_an_output(x, o, scratch):
    o[...] += x[...]


def sum_through_a_conversion(x, o, scratch):
    o[...] = (o[...].astype(jnp.float32) + x[...]).astype(jnp.int32)


def sum_into_scratch(x, o, scratch):
    scratch[0] += x[...]
    o[...] = scratch[0] - 1


def sum_into_the_slot_that_is_not_reset(x, o, scratch):
    scratch[0] = x[...]
    scratch[1] += scratch[0]
    o[...] = scratch[1]


def sum_into_scratch_after_resetting_the_output(x, o, scratch):
    o[...] = x[...]
    scratch[0] += x[...]
    o[...] = scratch[0]


def atomic_into_an_output(x, o, scratch):
    plt.atomic_max(o, ..., x[...])


@every_mode
@pytest.mark.parametrize(
    "kernel",
    [
        sum_into_an_output,
        sum_through_a_conversion,
        sum_into_scratch,
        sum_into_the_slot_that_is_not_reset,
        sum_into_scratch_after_resetting_the_output,
        atomic_into_an_output,
    ],
)
def test_a_sum_into_nothing_is_refused_before_it_runs(kernel, mode):
    call = pl.pallas_call(kernel, A, scratch_shapes=[i32(2, *TILE)], interpret=mode)
    with pytest.raises(pl.UninitializedReadError, match="nothing gives it a first value"):
        jax.jit(call).lower(A)


@pytest.mark.parametrize("finish", [jnp.sqrt, jnp.log, lambda total: -jnp.tanh(total)])
def test_a_function_of_a_sum_into_nothing_is_refused(finish):
    def kernel(x, o, total):
        total[...] += x[...]
        o[...] = finish(total[...])

    x = jnp.ones((8, 128))
    with pytest.raises(pl.UninitializedReadError, match="nothing gives it a first value"):
        pl.pallas_call(kernel, x, scratch_shapes=[jax.ShapeDtypeStruct(x.shape, x.dtype)])(x)


def sum_that_is_not_selected(x, o, scratch):
    scratch[...] += x[...]
    o[...] = jnp.where(x[...] < 0, scratch[...], x[...])


def sum_that_is_overwritten(x, o, scratch):
    scratch[...] += x[...]
    o[...] = scratch[...]
    pl.when(pl.program_id(0) == 1)(lambda: o.set(x[...]))


@tpu_modes
@pytest.mark.parametrize("kernel", [sum_that_is_not_selected, sum_that_is_overwritten])
def test_a_sum_that_reaches_no_result_is_accepted(kernel, mode):
    call = pl.pallas_call(kernel, A, grid=2, scratch_shapes=[i32(*TILE)], interpret=mode)
    assert_array_equal(call(A), A)


def test_a_sum_into_memory_that_was_asked_to_be_zero_is_accepted():
    mode = pltpu.InterpretParams(uninitialized_memory="zero")
    call = pl.pallas_call(sum_into_an_output, A, scratch_shapes=[i32(1)], interpret=mode)
    assert_array_equal(call(A), A)
