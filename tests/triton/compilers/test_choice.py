"""Which compiler a kernel gets, and what is said when that one cannot serve."""

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import triton as plt
from minipallas.core import subprocesses
from minipallas.triton.compilers import COMPILERS, ENVIRONMENT_VARIABLE, compiler_for, package
from tests.helpers import copy_kernel, run_source
from tests.triton.harness import lower_for

X = np.arange(8, dtype=np.float32)


@pytest.mark.parametrize(
    ("version", "word", "chip", "name"),
    [
        ((0, 12, 1), "", "sm90", "xla"),
        ((0, 12, 1), "", "rocm", "xla"),
        ((0, 12, 1), "", "sm75", "triton"),
        ((0, 12, 1), " Triton ", "sm90", "triton"),
        ((0, 12, 2), "", "sm90", "triton"),
        ((0, 13, 0), "", "rocm", "triton"),
        ((0, 12, 2), "xla", "sm90", "xla"),
    ],
)
def test_the_choice(version, word, chip, name, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, word)
    assert compiler_for(pl.get_target(chip)) is COMPILERS[name]


def test_an_unknown_word_is_refused(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "nvcc")
    with pytest.raises(pl.ArgumentError, match=f"{ENVIRONMENT_VARIABLE}.*nvcc"):
        lower_for("sm90", pl.pallas_call(copy_kernel, X), X)


@pytest.mark.quick
def test_the_program_has_the_call_that_the_language_names(server):
    text = lower_for("sm90", pl.pallas_call(copy_kernel, X), X).as_text()
    name = "triton_kernel_call_ffi" if server is package.SERVER else "__gpu$xla.gpu.triton"
    assert name == plt.CUSTOM_CALL_TARGET_NAME and f"@{name}(" in text


def test_xla_is_not_asked_for_a_t4(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "xla")
    [problem] = pl.check(pl.pallas_call(copy_kernel, X), X, targets="sm75").problems
    assert "XLA compiles no Triton" in str(problem) and "extra triton" in problem.remedy


@pytest.mark.parametrize(("version", "words"), [(None, "not installed"), ("3.5.1", "least 3.6")])
class TestWithoutThePackage:
    @pytest.fixture(autouse=True)
    def _has_that_version(self, version, monkeypatch):
        monkeypatch.setenv(ENVIRONMENT_VARIABLE, "triton")
        monkeypatch.setattr(package, "installed_version", lambda: version)

    def test_lowering_names_the_extra(self, words):
        with pytest.raises(pl.CompilerError, match=words) as caught:
            lower_for("sm90", pl.pallas_call(copy_kernel, X), X)
        assert '".[triton]"' in caught.value.remedy and caught.value.location.file == __file__

    def test_the_simulator_and_check_still_work(self, words):
        np.testing.assert_array_equal(pl.pallas_call(copy_kernel, X, interpret="triton")(X), X)
        call = pl.pallas_call(copy_kernel, X)
        assert pl.check(call, X, targets="sm90")
        assert words in str(pl.check(call, X, targets="sm90", compile=True))


def test_ptx_without_the_cuda_plugin_names_its_extra(monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, "xla")
    monkeypatch.setattr(subprocesses, "has_compiler", lambda *packages: False)
    with pytest.raises(pl.CompilerError, match=r"pip install.*\[gpu-compiler\]") as caught:
        pl.pallas_call(copy_kernel, X, interpret="ptx")(X)
    assert caught.value.location.file == __file__


@pytest.mark.quick
def test_this_process_loads_neither_triton_nor_jaxlibs_bindings(by_the_package):
    source = """
        import sys, jax, numpy as np
        jax.devices()  # The CUDA plugin of jax 0.10.2 loads those bindings for itself.
        before = set(sys.modules)
        import minipallas as pl
        x = np.ones(8, np.float32)
        for mode in "triton", "ptx":
            assert pl.pallas_call(lambda x, o: o.set(x[...] + 1), x, interpret=mode)(x)[0] == 2
        print([x for x in set(sys.modules) - before if x.startswith(("triton", "jaxlib.triton"))])
    """
    assert run_source(source) == "[]\n"
