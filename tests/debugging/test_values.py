"""`jax.debug_nans`, `checkify` and `jax.debug.breakpoint` see into a kernel."""

import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from numpy.testing import assert_allclose, assert_array_equal

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt

ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
# A search takes a second or two to compile, so the default tests have a sample of the cases.
long = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
MODES = ["checked", "mosaic", long(False), long("triton")]


def by_rows(kernel, x, steps=None, **options):
    grid, like = steps or pl.cdiv(len(x), 8), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, like, grid=grid, in_specs=[ROWS], out_specs=ROWS, **options)(x)


def ones_but(value, rows=24, at=(19, 5)):
    x = np.ones((rows, 128), np.float32)
    x[at] = value
    return x


def fault(fn, *args, flag=jax.debug_nans):
    with flag(True), pytest.raises(pl.NonFiniteError) as caught:
        fn(*args)
    assert isinstance(caught.value, FloatingPointError)
    return caught.value


def softmax(x_ref, o_ref):
    e = jnp.exp(x_ref[...])
    o_ref[...] = e / e.sum(1, keepdims=True)


def root(x_ref, o_ref):
    o_ref[...] = jnp.sqrt(x_ref[...])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("mode", "wrap"), [("mosaic", lambda f: f), (False, jax.jit)], ids=["plain", "jit"]
)
def test_a_nan_is_named_with_the_infinity_behind_it(mode, wrap):
    error = fault(wrap(lambda x: by_rows(softmax, x, interpret=mode)), ones_but(100))
    assert error.summary == (
        "NaN in the kernel softmax: div float32 made it, in element [3, 5] of its result, "
        "at grid point (2,)"
    )
    assert error.location.text.startswith("o_ref[...] = e /")
    assert "exp float32 made it, in element [3, 5]" in error.remedy
    assert "e = jnp.exp" in error.remedy


def test_an_infinity_is_named():
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.log(x_ref[...]) + jnp.exp(jnp.full((8, 128), -jnp.inf))

    error = fault(lambda x: by_rows(kernel, x), ones_but(0), flag=jax.debug_infs)
    assert error.summary.startswith(
        "infinity in the kernel kernel: log float32 made it, in element [3, 5]"
    )


def test_a_nan_that_is_discarded_is_not_blamed():
    def kernel(x_ref, o_ref):
        harmless = jnp.where(x_ref[...] > 5, jnp.log(x_ref[...] - 5), 0)
        o_ref[...] = harmless + jnp.sqrt(x_ref[...])

    assert "sqrt" in fault(lambda x: by_rows(kernel, x), ones_but(-1)).summary
    with jax.debug_nans(True):
        assert_array_equal(by_rows(kernel, ones_but(1, 20)), np.ones((20, 128)))


def test_a_nan_is_followed_through_loops_scratch_copies_and_dots():
    def kernel(x_ref, o_ref, kept, other):
        @pl.when(pl.program_id(0) == 0)
        def _():
            kept[...] = lax.fori_loop(0, 2, lambda i, x: jnp.log(x), x_ref[...])

        pltpu.sync_copy(kept, other)
        product = jnp.sort(other[...]) @ jnp.ones((128, 128))
        o_ref[...] = jnp.where(pl.program_id(0) == 2, product, 0)

    scratch = [pltpu.VMEM((8, 128), jnp.float32)] * 2
    error = fault(
        lambda x: by_rows(kernel, x, scratch_shapes=scratch), ones_but(0.1, at=(4, 7)) * 3
    )
    assert (
        "log float32 made it, in element [4, 7] of its result, at grid point (0,)" in error.summary
    )


def column_sums(x_ref, o_ref):
    o_ref[...] = x_ref[...] + x_ref[...].sum(0)


def sums_of_a_view(x_ref, o_ref):
    o_ref[...] = x_ref[...] + x_ref.reshape(4, 256)[...].sum()


def masked(x_ref, o_ref):
    o_ref[...] = plt.load(x_ref.at[:, pl.ds(pl.program_id(0) * 28, 128)], mask=jnp.arange(128) < 72)


def stale(x_ref, o_ref):
    pl.when(pl.program_id(0) == 0)(lambda: o_ref.set(x_ref[...]))
    o_ref[...] *= 2


def constant(x_ref, o_ref):
    o_ref[...] = jnp.where(x_ref[...] > 1, jnp.nan, 0)


def atomic(x_ref, o_ref):
    o_ref[...] = x_ref[...]
    plt.atomic_add(o_ref, None, -x_ref[...])


@pytest.mark.parametrize(
    ("kernel", "x", "steps", "text"),
    [
        (
            column_sums,
            ones_but(1, 20),
            3,
            "read of padding: element [4, 0] of x_ref is past the edge",
        ),
        (sums_of_a_view, ones_but(1, 20), 3, "read of padding: element [2, 0] of a view of x_ref"),
        (
            root,
            ones_but(np.nan),
            3,
            "the input has it already, in element [3, 5] of x_ref, at grid point (2,)",
        ),
        (masked, ones_but(1), 3, "of x_ref, which the load's mask turns off"),
        (
            stale,
            ones_but(1),
            3,
            "element [0, 0] of o_ref, which nothing has written, at grid point (1,)",
        ),
        (root, ones_but(1), 2, "no step writes element [16, 0] of the result o_ref"),
        (constant, ones_but(2), 3, "it is a constant in the kernel's code"),
        (atomic, ones_but(np.inf), 3, "made it, in element [3, 5] of its update"),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_other_origins(kernel, x, steps, text):
    error = fault(lambda x: by_rows(kernel, x, steps), x)
    assert text in error.summary
    assert error.location.file == __file__


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_checked_mode_calls_padding_that(dtype):
    with pytest.raises(
        pl.PaddingReadError, match=r"padding of x_ref .*\[4, 0\] at grid point \(2,\)"
    ):
        by_rows(column_sums, np.ones((20, 128), dtype), interpret="checked")


def test_a_backward_kernel_names_the_line_that_it_differentiates():
    def length(x_ref, o_ref):
        o_ref[...] = jnp.sqrt(x_ref[...] * x_ref[...])

    gradient = jax.jit(jax.grad(lambda x: by_rows(length, x).sum()))
    error = fault(gradient, ones_but(0, 20))
    assert error.kernel == "length_backward"
    assert "element [3, 5]" in error.summary
    assert "jnp.sqrt" in error.location.text
    checked = jax.jit(checkify.checkify(gradient, checkify.float_checks))
    assert "length_backward" in checked(ones_but(0, 20))[0].get()
    with jax.debug_nans(True):
        assert_allclose(gradient(ones_but(1, 20)), np.ones((20, 128)))
    assert checked(ones_but(1, 20))[0].get() is None


def test_nan_in_the_padding_of_a_kept_total_is_no_fault():
    def kernel(x_ref, o_ref, total_ref):
        pl.when(pl.program_id(1) == 0)(lambda: total_ref.set(jnp.zeros((8, 128))))
        total_ref[...] += x_ref[...]
        pl.when(pl.program_id(1) == 1)(lambda: o_ref.set(jnp.sin(total_ref[...])))

    specs = {
        "in_specs": [pl.BlockSpec((8, 128), lambda i, j: (i, j))],
        "out_specs": pl.BlockSpec((8, 128), lambda i, j: (i, 0)),
    }
    scratch = [pltpu.VMEM((8, 128), jnp.float32)]
    call = pl.pallas_call(kernel, ones_but(1, 20), grid=(3, 2), scratch_shapes=scratch, **specs)
    with jax.debug_nans(True):
        assert_allclose(
            jax.grad(lambda x: call(x).sum())(jnp.ones((20, 256))), np.cos(2), rtol=1e-6
        )


def test_a_grid_point_counts_the_axes_of_vmap_and_dynamic_ones():
    batch = np.stack([ones_but(1), ones_but(-1)])
    error = fault(jax.jit(jax.vmap(lambda x, n: by_rows(root, x, (n,)), (0, None))), batch, 3)
    assert "at grid point (1, 2)" in error.summary


def test_prints_are_not_repeated_by_a_search(capsys):
    def kernel(x_ref, o_ref):
        pl.debug_print("step {}", pl.program_id(0))
        jax.debug.callback(lambda: print("called"))
        root(x_ref, o_ref)

    error, _ = checkify.checkify(lambda x: by_rows(kernel, x), checkify.float_checks)(ones_but(-1))
    jax.effects_barrier()
    assert "sqrt" in error.get()
    assert sorted(capsys.readouterr().out.splitlines()) == ["called"] * 3 + [
        f"step {n}" for n in range(3)
    ]


# checkify


@pytest.mark.parametrize("mode", MODES)
def test_float_checks(mode):
    call = jax.jit(
        checkify.checkify(lambda x: by_rows(root, x, interpret=mode), checkify.float_checks)
    )
    error, result = call(ones_but(1))
    assert error.get() is None
    assert_array_equal(result, ones_but(1))
    error, _ = call(ones_but(-1))
    with pytest.raises(
        checkify.JaxRuntimeError, match=r"(?s)nan .* kernel root: sqrt .*\[3, 5\].*\(2,\).*jnp.sqrt"
    ):
        error.throw()


@pytest.mark.parametrize("errors", [checkify.nan_checks, checkify.div_checks])
@pytest.mark.parametrize("value", [long(-1), 0, long(1)])
def test_float_checks_agree_with_plain_jax(errors, value):
    def f(x):
        return jnp.where(x > 0, jnp.sqrt(x) + jnp.divide(1, x), 0)

    def call(x):
        return by_rows(lambda x_ref, o_ref: o_ref.set(f(x_ref[...])), x)

    ours, plain = (checkify.checkify(g, errors)(ones_but(value))[0].get() for g in (call, f))
    assert (ours is None) == (plain is None)


def test_what_happens_in_idle_lanes_is_no_error():
    def kernel(x_ref, o_ref):
        rows = lax.broadcasted_iota(jnp.int32, (8, 128), 0) + 8 * pl.program_id(0)
        x = jnp.where(rows < 20, x_ref[...], 0)
        o_ref[...] = x / x.sum(1, keepdims=True)

    call = jax.jit(checkify.checkify(lambda x: by_rows(kernel, x), checkify.float_checks))
    assert call(ones_but(1, 20))[0].get() is None
    assert "divides element [3, 0] by zero" in call(ones_but(0, 20, at=19))[0].get()


def positive(x_ref, o_ref):
    @pl.loop(0, 8)
    def _(row):
        least = x_ref[pl.ds(row, 1), :].min()
        checkify.check(least > 0, "row {} has {least}", row, least=least)

    checkify.check(x_ref[...].max() < 9, "it is small")
    o_ref[...] = x_ref[...] * x_ref[...]


@pytest.mark.parametrize("mode", MODES)
def test_a_false_check_gives_an_error_value(mode):
    call = jax.jit(checkify.checkify(lambda x: by_rows(positive, x, interpret=mode)))
    assert call(ones_but(2))[0].get() is None
    x = ones_but(-2)
    x[21, 0] = -3
    error, result = call(x)
    assert error.get().startswith("row 3 has -2.0, in the kernel positive at grid point (2,)")
    assert_array_equal(result, x * x)
    x[9, 0] = 10
    assert call(x)[0].get().startswith("it is small, in the kernel positive at grid point (1,)")


@pytest.mark.parametrize(
    "around",
    [
        lambda f: lambda x: lax.scan(lambda _, x: (None, f(x)), None, x[None])[1],
        lambda f: lambda x: lax.cond(x[0, 0] > 0, f, lambda x: x, x),
        lambda f: (
            lambda x: lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, f(s[1])), (0, x))
        ),
        lambda f: lambda x: jax.vmap(f)(x[None].repeat(2, 0)),
        lambda f: jax.grad(lambda x: f(x).sum()),
        lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    ],
    ids=["scan", "cond", "while", "vmap", "grad", "jvp"],
)
def test_checks_inside_other_transformations(around):
    call = jax.jit(checkify.checkify(around(lambda x: by_rows(positive, x))))
    assert call(ones_but(2))[0].get() is None
    assert "row 3 has -2.0" in call(ones_but(-2))[0].get()


def test_vmap_of_checkify_has_an_error_for_each_member():
    call = checkify.checkify(lambda x: by_rows(root, x), checkify.float_checks)
    text = jax.vmap(call)(np.stack([ones_but(1), ones_but(-1)]))[0].get()
    assert text.startswith("at mapped index 1: nan generated in the kernel root")


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.* gathers an operand")
@pytest.mark.parametrize("is_mapped", [False, True])
def test_checks_on_several_devices(is_mapped):
    call = lambda x: by_rows(positive, x)
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    if is_mapped:
        call = jax.shard_map(call, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    x = jax.device_put(ones_but(-2, 32), jax.NamedSharding(mesh, jax.P("x")))
    error, _ = jax.jit(checkify.checkify(call, checkify.all_checks))(x)
    assert "row 3 has -2.0" in error.get()


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:Python iterable type")  # JAX flattens pytest's frames.
@pytest.mark.parametrize("mode", [False, "checked", "eager"])
def test_jaxs_breakpoint_shows_values_and_refs(mode):
    said = io.StringIO()

    def kernel(x_ref, o_ref, sem):
        twice = 2 * x_ref[...]

        @pl.when(pl.program_id(0) == 2)
        def _():
            commands = io.StringIO("p float(twice[3, 5]), float(x_ref[3, 5])\nc\n")
            jax.debug.breakpoint(backend="cli", stdin=commands, stdout=said)
            o_ref[...] = twice + 0 * x_ref[...] + pl.semaphore_read(sem)

        o_ref[...] = twice

    call = jax.jit(
        lambda x: by_rows(kernel, x, scratch_shapes=[pltpu.SemaphoreType.REGULAR], interpret=mode)
    )
    assert_array_equal(call(ones_but(7.5)), 2 * ones_but(7.5))
    jax.effects_barrier()
    assert "(15.0, 7.5)" in said.getvalue()


@pytest.mark.filterwarnings("ignore:Python iterable type")
def test_jaxs_breakpoint_stops_once_under_grad():
    said = io.StringIO()

    def kernel(x_ref, o_ref):
        key = jax.random.key(pl.program_id(0))  # noqa: F841  (the debugger is given every variable)
        commands = io.StringIO("p float(x_ref[3, 5])\nc\n")
        jax.debug.breakpoint(backend="cli", num_frames=1, stdin=commands, stdout=said)
        o_ref[...] = x_ref[...] ** 2

    x = ones_but(7.5, 8, (3, 5))
    assert_array_equal(jax.grad(lambda x: by_rows(kernel, x).sum())(x), 2 * x)
    jax.effects_barrier()
    assert said.getvalue().count("7.5") == 1
