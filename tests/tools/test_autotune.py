"""`autotune`: what it chooses, what it passes over, and its file."""

import concurrent.futures
import functools
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.tools.tuning import store, trials
from tests.helpers import ROOT, f32, through_a_view, windows

X = np.arange(64 * 128, dtype=np.float32).reshape(64, 128)


def doubled(x, rows, factor=2):
    """A number of rows that does not divide the array leaves some undone."""
    spec = pl.BlockSpec((rows, 128), lambda i: (i, 0))
    kernel = lambda x_ref, o_ref: o_ref.set(x_ref[...] * factor)
    return pl.pallas_call(kernel, x, grid=(len(x) // rows,), in_specs=[spec], out_specs=spec)(x)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(store.ENVIRONMENT_VARIABLE, str(tmp_path / "cache" / "tuning.json"))
    return store.default_path()


@pytest.fixture
def timings(monkeypatch):
    """The clock says that each candidate is slower than the one before."""
    taken = []
    monkeypatch.setattr(trials, "median_seconds", lambda *_: taken.append(None) or len(taken))
    return taken


def masked(x, rows):
    """It is wrong for 4 rows, beside numbers that dwarf the error."""
    return jnp.where(np.arange(128) < 100, -1e30, doubled(x, rows, 3 if rows == 4 else 2))


def row_sums(x, step, fn=lambda x: x):
    """It drops the columns after the last whole step."""

    def kernel(x_ref, o_ref):
        o_ref[...] = sum(
            fn(x_ref[:, n : n + step]).sum(1, keepdims=True)
            for n in range(0, x.shape[1] - step + 1, step)
        )

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((len(x), 1), x.dtype))(x)


@pytest.mark.parametrize("x", [X, 0 * X, f32(64, 128)], ids=["given", "zeros", "made up"])
def test_a_reference_passes_over_wrong_candidates(timings, capsys, x):
    ranking = pl.autotune(
        masked, {"rows": [4, 0, 16, 32]}, reference=lambda x: masked(x, 8)
    ).search(x)
    assert [x.keywords["rows"] for x in ranking] == [16, 32, 0, 4] and ranking.best == {"rows": 16}
    assert "Zero" in ranking[2].reason and "differ from the reference" in ranking[3].reason
    assert ranking.measured and "[4/4] rows=32" in capsys.readouterr().err


@pytest.mark.parametrize("target", [None, "v6e"])
@pytest.mark.parametrize(
    ("x", "fn"),
    [
        (np.ones((8, 640), np.float32), lambda x: x),
        (np.zeros((8, 640), np.int32), lambda x: x),
        (jax.ShapeDtypeStruct((8, 640), np.int32), lambda x: x),
        (f32(8, 640), jnp.log),
    ],
    ids=["ones", "integer zeros", "made-up integers", "NaNs"],
)
def test_a_majority_decides_nothing(target, x, fn):
    tuned = pl.autotune(functools.partial(row_sums, fn=fn), {"step": [128, 256, 512]}, target)
    with pytest.raises(pl.ToolError, match=r"disagree.*\n.*step=128\n.*step=256; .*step=512\n"):
        tuned.search(x)


def test_results_that_tell_nothing_are_an_error():
    tuned = pl.autotune(functools.partial(row_sums, fn=lambda x: 0 * x), {"step": [128, 256]})
    with pytest.raises(pl.ToolError, match="cannot tell"):
        tuned.search(f32(8, 384))


def test_integers_that_decide_the_work_must_be_real(timings):
    def first_rows(x, count, rows):
        spec, kernel = (
            pl.BlockSpec((rows, 128), lambda i: (i, 0)),
            lambda x_ref, o_ref: o_ref.set(x_ref[...]),
        )
        return pl.pallas_call(kernel, x, grid=(count // rows,), in_specs=[spec], out_specs=spec)(x)

    tuned = pl.autotune(first_rows, {"rows": [8, 16]})
    with pytest.raises(pl.ToolError, match="no values yet"):
        jax.jit(tuned)(X, jnp.int32(64))
    tuned.search(X, jnp.int32(64))
    np.testing.assert_array_equal(jax.jit(tuned)(X, jnp.int32(64)), X)


@pytest.mark.parametrize("target", [None, "v6e"])
def test_a_grid_that_falls_short_never_wins(timings, target):
    tuned = pl.autotune(doubled, {"rows": [24, 48, 56, 128, 8]}, target)
    np.testing.assert_array_equal(jax.jit(tuned)(np.int32(X)), 2 * X)
    reasons = [x.reason for x in tuned.search(jax.ShapeDtypeStruct(X.shape, np.int32))]
    assert "miss the last 16 of x_ref" in reasons[1] and "no steps" in reasons[4]


def test_arguments_are_told_apart_whatever_they_print(timings):
    @jax.tree_util.register_pytree_node_class
    class Box:
        def __init__(self, x):
            self.x, self.length = x, x.shape[0]

        tree_flatten = lambda self: ((self.x,), None)
        tree_unflatten = classmethod(lambda cls, _, leaves: cls(*leaves))

    class Part:
        def __init__(self, length):
            self.length = length

    tuned = pl.autotune(
        lambda box, part, rows: doubled(box.x[: part.length], rows), {"rows": [32, 8]}
    )
    whole = Part(64)
    for x, part in (X, whole), (X[:40], whole), (X, Part(40)):
        np.testing.assert_array_equal(tuned(Box(x), part), 2 * x[: part.length])


def test_a_derived_chip_does_not_get_a_result_that_it_refuses():
    chip, space = pl.get_target("v6e"), {"rows": [8, 64]}
    assert pl.autotune(doubled, space, chip).search(X).best == {"rows": 64}
    assert pl.autotune(doubled, space, chip.with_memory(vmem=1 << 15)).search(X).best == {"rows": 8}


def doubled_in_windows(x, rows):
    kernel, spec = lambda x, o: o.set(through_a_view(x) * 2), windows((rows, 128), lambda i: (i, 0))
    return pl.pallas_call(kernel, x, grid=(len(x) // rows,), in_specs=[spec], out_specs=spec)(x)


def test_no_survivor_is_an_error():
    with pytest.raises(pl.ToolError, match="(?s)no candidate works.*TilingError"):
        pl.autotune(doubled_in_windows, {"rows": [4]}, target="v6e").search(X)


def test_an_absent_chip_is_estimated_for():
    ranking = pl.autotune(doubled_in_windows, {"rows": [4, 8, 64]}, target="v6e").search(
        f32(64, 128)
    )
    assert ranking.best == {"rows": 64} and "TilingError" in ranking[2].reason
    assert not ranking.measured and "Estimated for TPU v6e" in str(ranking)


@pytest.mark.quick
def test_under_transformations_and_for_each_type(timings):
    tuned = pl.autotune(doubled, {"rows": [8, 16]}, progress=False)
    np.testing.assert_array_equal(jax.jit(tuned)(X), 2 * X)
    np.testing.assert_array_equal(jax.vmap(jax.grad(lambda x: tuned(x).sum()))(X[None]), 2)
    assert len(timings) == 2
    np.testing.assert_array_equal(tuned(X[:32], factor=3), 3 * X[:32])
    assert len(timings) == 4
    assert not tuned.search(X).made_up and len(timings) == 6


def test_a_result_is_kept_until_the_code_changes(timings, file):
    def tuned(factor):
        return pl.autotune(lambda x, rows: doubled(x, rows, factor), {"rows": [8, 16]})

    first = tuned(2).search(X)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert tuned(2).search(X) == first and len(timings) == 2
    tuned(3)(X)
    assert len(timings) == 4
    tuned(3).search(X, again=True)
    assert len(timings) == 6


def test_a_file_of_version_1_opens(file):
    file.parent.mkdir()
    shutil.copy(ROOT / "tests/tools/tuning_version_1.json", file)
    [search] = store.read(file).values()
    assert [x["keywords"] for x in search["candidates"]] == ["rows=64", "rows=8", "rows=4"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ("[1]", "not a tuning file"),
        ('{"minipallas_tuning": 2}', "version 2"),
    ],
)
def test_another_file_is_named_and_left_alone(file, text, words):
    file.parent.mkdir()
    file.write_text(text)
    with pytest.raises(pl.ToolError, match=words):
        pl.autotune(doubled, {"rows": [8]})(X)
    assert file.read_text() == text


def test_writers_lose_nothing_and_a_killed_one_does_no_harm(file, monkeypatch):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: store.write(file, str(n), {}), range(32)))
    monkeypatch.setattr(json, "dump", lambda _, out, **__: (out.write("{"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        store.write(file, "killed", {})
    assert set(store.read(file)) == set(map(str, range(32)))


@pytest.mark.parametrize("space", [{}, {"rows": 8}, {"rows": []}, {"a": range(10**9)}, [8]])
def test_a_bad_space(space):
    with pytest.raises(pl.ArgumentError, match="space"):
        pl.autotune(doubled, space)


@pytest.mark.quick
@pytest.mark.parametrize("how", ["argument", "under jit", "closed over", "closed over by a jit"])
def test_trials_leave_a_ref_alone(timings, how):
    def increment(ref, rows):
        spec, kernel = (
            pl.BlockSpec((rows, 128), lambda i: (i, 0)),
            lambda x_ref: x_ref.set(x_ref[...] + 1),
        )
        pl.pallas_call(kernel, (), grid=(64 // rows,), in_specs=[spec], out_specs=())(ref)

    ref, space = jax.new_ref(jnp.asarray(X)), {"rows": [8, 16]}
    if how.startswith("closed over"):
        wrap = functools.partial(jax.jit, static_argnames="rows") if "jit" in how else lambda f: f
        pl.autotune(wrap(lambda rows: increment(ref, rows)), space)()
    else:
        tuned = pl.autotune(increment, space)
        (jax.jit(tuned) if how == "under jit" else tuned)(ref)
    np.testing.assert_array_equal(ref[...], X + 1)
    assert len(timings) == 2


def test_what_candidates_leave_in_a_ref_is_compared():
    def fill(ref, rows):
        ref[...] = doubled(ref[...], 8, rows)

    with pytest.raises(pl.ToolError, match="disagree"):
        pl.autotune(fill, {"rows": [8, 16]})(jax.new_ref(jnp.asarray(X)))


@pytest.mark.quick
@pytest.mark.parametrize("target", [None, "v6e"])
@pytest.mark.parametrize("check_vma", [False, True])
def test_in_a_shard_map_and_with_a_closure_over_tracers(timings, target, check_vma):
    def share(x, scale):
        def scaled(x, rows):
            return doubled(x * scale, rows) + jax.lax.axis_index("a")

        return pl.autotune(scaled, {"rows": [8, 16]}, target)(x)

    mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P("a"), jax.P()), "out_specs": jax.P("a")}
    mapped = jax.jit(jax.shard_map(share, mesh=mesh, **specs, check_vma=check_vma))
    np.testing.assert_array_equal(mapped(X, 3.0), 6 * X + np.arange(64)[:, None] // 32)


def test_the_winner_has_a_gradient_if_any_candidate_has():
    def sines(x, rows):
        spec, kernel = (
            pl.BlockSpec((rows, 128), lambda i: (i, 0)),
            lambda x_ref, o_ref: o_ref.set(jnp.sin(x_ref[...])),
        )
        return pl.pallas_call(kernel, x, grid=(64 // rows,), in_specs=[spec], out_specs=spec)(x)

    # The forward kernel has four buffers of a block each, and the backward one has six.
    chip = pl.get_target("v6e").with_memory(vmem=5 * 32 * 128 * 4)
    ranking = pl.autotune(sines, {"rows": [8, 32]}, chip).search(X)
    assert ranking.best == {"rows": 8} and "gradient is refused" in ranking[1].reason


def test_a_winner_that_a_majority_chose_is_compared_again(timings, file):
    def tuned(**options):
        return pl.autotune(row_sums, {"step": [256, 512, 128]}, **options)

    x = np.ones((8, 640), np.float32)
    tuned(reference=lambda x: row_sums(x, 256)).search(x)
    contents = json.loads(file.read_text())
    for search in contents["searches"].values():
        del search["compared"]
    file.write_text(json.dumps(contents))
    with pytest.raises(pl.ToolError, match="disagree"):
        tuned()(x)


def test_the_file_keeps_its_permissions(file):
    file.parent.mkdir()
    file.touch()
    file.chmod(0o660)
    store.write(file, "key", {})
    assert file.stat().st_mode & 0o777 == 0o660
