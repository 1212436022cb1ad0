"""`interpret="ptx"` as a user meets it: the ways to ask for it, and its errors."""

import linecache
import os
import textwrap

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import triton as plt
from minipallas.tools.cli import main
from minipallas.triton.ptx import launch
from tests.helpers import python
from tests.triton.harness import targeting, uses_xla

X = np.arange(8, dtype=np.float32)


def double(x_ref, o_ref):
    o_ref[...] = 2 * x_ref[...]


def doubled(x, **options):
    return pl.pallas_call(double, x, **options)(x)


@pytest.fixture
def launched(monkeypatch):
    """The PTX of each launch from now on."""
    texts, run = [], launch.run
    monkeypatch.setattr(launch, "run", lambda ptx, *rest: texts.append(ptx) or run(ptx, *rest))
    return texts


@pytest.mark.quick
@pytest.mark.compilers
class TestSwitchingItOn:
    @pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap])
    def test_the_argument(self, transform, launched):
        np.testing.assert_array_equal(transform(lambda x: doubled(x, interpret="ptx"))(X), 2 * X)
        assert len(launched) == 1

    def test_force_interpret(self, launched):
        with pl.force_interpret("ptx"):
            np.testing.assert_array_equal(doubled(X), 2 * X)
        assert len(launched) == 1

    def test_the_environment_variable(self, launched, monkeypatch):
        monkeypatch.setenv("MINIPALLAS_INTERPRET", "ptx")
        np.testing.assert_array_equal(doubled(X), 2 * X)
        assert len(launched) == 1

    @pytest.mark.parametrize("chip, product", [("sm80", "mma.sync"), ("sm90", "wgmma")])
    def test_the_gpu_is_chosen_as_in_other_modes(self, chip, product, launched):
        def kernel(x_ref, o_ref):
            o_ref[...] = x_ref[...] @ x_ref[...]

        x = np.roll(np.eye(64, dtype=np.float16), 1, 0)
        with targeting(chip):
            np.testing.assert_array_equal(pl.pallas_call(kernel, x, interpret="ptx")(x), x @ x)
        assert product in launched[0]


OUT_OF_BOUNDS = textwrap.dedent("""
    import numpy as np
    from jax.experimental import pallas as pl

    def kernel(x_ref, start_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(start_ref[0], 4)]

    def test_it():
        x = np.arange(8, dtype=np.float32)
        pl.pallas_call(kernel, x[:4])(x, np.int32([6]))
""")


@pytest.mark.exhaustive
@pytest.mark.compilers
def test_the_pytest_plugin(tmp_path):
    (tmp_path / "test_it.py").write_text(OUT_OF_BOUNDS)
    words = "-m", "pytest", "-p", "minipallas.pytest_plugin", "--minipallas-interpret", "ptx"
    assert "the PTX simulator: element 8" in python(*words, cwd=tmp_path, check=False).stdout


@pytest.mark.compilers
def test_diff(tmp_path, capsys, monkeypatch):
    script, rules = tmp_path / "script.py", tmp_path / "rules.py"
    script.write_text(
        OUT_OF_BOUNDS.replace("from jax.experimental import pallas", "import minipallas")
    )
    rules.write_text('from minipallas import lowering\nRULES = [lowering.expand("abs", abs)]')
    monkeypatch.setattr(os, "environ", os.environ.copy())
    options = "-t sm80 --interpret ptx --no-compile".split()
    platforms = jax.config.jax_platforms
    main(["diff", f"{script}:test_it", "--rules", str(rules), *options])
    jax.config.update("jax_platforms", platforms)
    assert capsys.readouterr().out.count("the PTX simulator: element 8") == 2


@pytest.mark.quick
@pytest.mark.compilers
class TestFaults:
    def test_the_one_line_that_makes_such_an_access(self):
        def kernel(x_ref, start_ref, o_ref):
            o_ref[...] = x_ref[pl.ds(start_ref[0], 4)]  # fault

        with pytest.raises(pl.UndefinedBehaviorError, match="element 8 of x_ref") as caught:
            pl.pallas_call(kernel, X[:4], interpret="ptx")(X, np.int32([6]))
        assert "# fault" in caught.value.location.text

    def test_one_of_several_lines(self):
        def kernel(x_ref, start_ref, o_ref):
            first = x_ref[:4]
            o_ref[...] = first + x_ref[pl.ds(start_ref[0], 4)]

        line = kernel.__code__.co_firstlineno + 1
        assert "first =" in linecache.getline(__file__, line)
        # XLA strips the PTX of its lines, so there every candidate is named.
        words = f"for line {line} or {line + 1}" if uses_xla() else f"test_mode.py:{line + 1}"
        with pytest.raises(pl.UndefinedBehaviorError, match=words):
            pl.pallas_call(kernel, X[:4], interpret="ptx")(X, np.int32([6]))

    def test_a_counter_hides_no_race(self):
        def kernel(where_ref, _, __, total_ref, count_ref):
            plt.atomic_add(count_ref, 0, 1)
            total_ref[where_ref[pl.program_id(0)]] += 1
            plt.atomic_add(count_ref, 1, 1)

        zeros = np.zeros(2, np.int32)
        options = dict(input_output_aliases={1: 0, 2: 1}, compiler_params=plt.CompilerParams())
        call = pl.pallas_call(kernel, (zeros, zeros), grid=(2,), **options, interpret="ptx")
        np.testing.assert_array_equal(call(np.int32([1, 0]), zeros, zeros), [[1, 1], [2, 2]])
        with pytest.raises(pl.RaceError, match="total_ref"):
            call(zeros, zeros, zeros)


@pytest.mark.quick
@pytest.mark.compilers
@pytest.mark.parametrize("prints", [False, True])
def test_a_result_with_no_elements(prints):
    def kernel(x_ref, o_ref):
        if prints:
            pl.debug_print("{}", x_ref[0])

    assert pl.pallas_call(kernel, X[:0], interpret="ptx")(X).shape == (0,)


def test_there_is_no_ptx_for_rocm():
    with targeting("rocm"), pytest.raises(pl.CompilerError, match='interpret="triton"'):
        doubled(X, interpret="ptx")
