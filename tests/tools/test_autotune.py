"""`autotune`: what it chooses, what it passes over, and its file."""

import concurrent.futures
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.tools.tuning import store, trials
from tests.helpers import ROOT, f32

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
    monkeypatch.setattr(trials, "_seconds", lambda *_: taken.append(None) or len(taken))
    return taken


def masked(x, rows):
    """It is wrong for 4 rows, beside numbers that dwarf the error."""
    return jnp.where(np.arange(128) < 100, -1e30, doubled(x, rows, 3 if rows == 4 else 2))


@pytest.mark.parametrize("x", [X, 0 * X, f32(64, 128)], ids=["given", "zeros", "made up"])
def test_wrong_and_failing_candidates_are_passed_over(timings, capsys, x):
    ranking = pl.autotune(masked, {"rows": [4, 0, 16, 32]}).search(x)
    assert [x.keywords["rows"] for x in ranking] == [16, 32, 4, 0] and ranking.best == {"rows": 16}
    assert "differ from those of rows=16" in ranking[2].reason and "Zero" in ranking[3].reason
    assert ranking.measured and "[4/4] rows=32" in capsys.readouterr().err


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


def test_no_majority_and_no_survivor_are_errors():
    with pytest.raises(pl.ToolError, match="rows=4 and rows=32 give different results"):
        pl.autotune(masked, {"rows": [4, 32]}).search(X)
    with pytest.raises(pl.ToolError, match="(?s)no candidate works.*TilingError"):
        pl.autotune(doubled, {"rows": [4]}, target="v6e").search(X)


def test_an_absent_chip_is_estimated_for():
    ranking = pl.autotune(doubled, {"rows": [4, 8, 64]}, target="v6e").search(f32(64, 128))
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


def test_a_ref_is_refused():
    with pytest.raises(pl.ArgumentError, match="jax.Ref"):
        pl.autotune(doubled, {"rows": [8]})(jax.new_ref(jnp.asarray(X)))
