"""Under `install()`, upstream takes the SparseCore and Mosaic GPU kernels of any module."""

import json

import jax
import pytest

from tests.helpers import python, run_source

pytestmark = pytest.mark.quick
START = """
    import importlib.util, json, re, jax, numpy as np, pytest, minipallas
    if {installs}:
        minipallas.install()
    from tests.tools import mixed_library as library
    x = np.arange(16 * 128, dtype=np.float32).reshape(16, 128)

    def named(kind, platform):
        device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=1, platform=platform)
        mesh = jax.sharding.AbstractMesh((1,), ("device",), abstract_device=device)
        return jax.sharding.use_abstract_mesh(mesh)

    def for_a_tpu(fn):
        return jax.jit(fn).trace(x).lower(lowering_platforms=("tpu",)).as_text()
"""


def run(source, installs=True):
    return run_source(START.format(installs=installs) + source)


def test_upstream_gets_the_kernels_that_it_gets_without_us():
    source = """
    library.on_a_tensor_core(x) if library.pl is minipallas else None  # Ours traces `step` first.
    with named("TPU7x", "tpu"):
        kernels = library.on_a_sparse_core, library.counting_on_a_sparse_core
        kernels += (library.adding_on_a_sparse_core,)
        traces = [jax.make_jaxpr(kernel)(x) for kernel in kernels]
        assert "tpu_custom_call" in for_a_tpu(library.on_a_sparse_core)
    with named("NVIDIA H100 80GB HBM3", "cuda"):
        kernels = library.on_mosaic_gpu, library.with_a_gpus_pipeline
        traces += [jax.make_jaxpr(kernel)(x) for kernel in kernels]
        traces.append(jax.make_jaxpr(jax.vmap(library.with_a_gpus_pipeline))(x[None]))
    print(json.dumps([re.sub("0x[0-9a-f]+", "", str(trace)) for trace in traces]))
    """
    assert json.loads(run(source)) == json.loads(run(source, installs=False))


def test_a_cpu_that_poses_both_runs_and_lowers_for_the_chip():
    out = run("""
    both = lambda x: library.on_a_tensor_core(library.on_a_sparse_core(x))
    expected = x[::-1] + np.arange(16)[:, None] // 8
    np.testing.assert_array_equal(both(x), expected)
    with minipallas.as_chip("7x"):
        np.testing.assert_array_equal(both(x), expected)
        np.testing.assert_array_equal(jax.jit(both)(x), expected)
        print(for_a_tpu(both).count("stablehlo.custom_call @tpu_custom_call"))
        assert "tpu_custom_call" in for_a_tpu(library.counting_on_a_sparse_core)
        with pytest.raises(minipallas.OutOfScopeError, match="fetch_and_add"):
            jax.jit(library.counting_on_a_sparse_core)(x)
        np.testing.assert_array_equal(jax.jit(library.adding_on_a_sparse_core)(x), x + 1)
    with minipallas.as_chip("h100"):
        traced = jax.jit(library.on_mosaic_gpu).trace(x)
        if importlib.util.find_spec("jax_cuda13_plugin"):
            assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
        for fn in (library.on_mosaic_gpu, jax.jit(library.on_mosaic_gpu)):
            if jax.__version_info__ < (0, 11):
                pytest.raises(minipallas.OutOfScopeError, fn, x).match("no interpreter")
            else:
                np.testing.assert_array_equal(fn(x), 2 * x)
    """)
    assert out == "2\n"


def test_check_and_profile_list_upstreams_kernels():
    run("""
    both = lambda x: library.on_a_tensor_core(library.on_a_sparse_core(x))
    report = minipallas.check(both, x, targets=["cpu", "7x"])
    assert report["cpu"].ok and len(report["cpu"].results) == 2
    assert not report.ok and not report.problems
    [unchecked] = [result for result in report.results if result.unchecked]
    assert (unchecked.kernel, unchecked.target) == ("reverse", "7x")
    assert "upstream Pallas lowers this SparseCore kernel" in str(report)
    assert unchecked.location.file == library.__file__

    report = minipallas.check(library.on_mosaic_gpu, x, targets="sm90")
    assert not report.ok and "upstream Pallas lowers this Mosaic GPU kernel" in str(report)
    profiles = minipallas.profile(both, x, target="7x")
    assert [x.kernel for x in profiles] == ["add_step"] and "not profiled" in str(profiles)
    assert [x.name for x in profiles.upstream] == ["reverse"]
    """)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only the CPU can pose")
@pytest.mark.parametrize(
    ("kernel", "chip"),
    [("on_a_sparse_core", "7x"), ("counting_on_a_sparse_core", "7x"), ("on_mosaic_gpu", "sm90")],
)
def test_the_commands_list_them_too(write, tmp_path, kernel, chip):
    script = f"""
        import numpy as np
        from tests.tools import mixed_library as library
        library.on_a_tensor_core(library.{kernel}(np.ones((16, 128), np.float32)))
    """
    words = write("script.py", script), "--target", chip
    done = python("-m", "minipallas", "check", *words, cwd=tmp_path, check=False)
    assert done.returncode == 2 and "not checked: upstream Pallas" in done.stdout, done.stderr
    out = python("-m", "minipallas", "profile", *words, cwd=tmp_path).stdout
    assert "add_step" in out and "not profiled, as upstream Pallas" in out


def test_check_sees_the_kernels_of_a_module_that_stays(write, tmp_path):
    theirs = """
        from jax.experimental import pallas as pl
        def copy(x):
            return pl.pallas_call(lambda a, b: b.set(a[...]), x, name="theirs", interpret=True)(x)
    """
    script = """
        import jax.numpy as jnp, minipallas as pl
        pl.install(upstream_for=["theirs"])
        import theirs
        pl.pallas_call(lambda a, b: b.set(a[...]), x := jnp.ones((8, 128)))(theirs.copy(x))
    """
    write("theirs.py", theirs)
    done = python("-m", "minipallas", "check", write("a.py", script), cwd=tmp_path, check=False)
    assert done.returncode == 2 and "not checked: upstream Pallas" in done.stdout, done.stderr


def test_the_plugin_says_what_it_did_not_check(write, tmp_path):
    source = """
        import numpy as np
        from tests.tools import mixed_library as library
        def test_it():
            library.on_a_tensor_core(library.on_a_sparse_core(np.ones((16, 128), np.float32)))
    """
    words = "-p", "minipallas.pytest_plugin", "--as", "7x", "--minipallas-check", "7x"
    out = python("-m", "pytest", *words, write("test_it.py", source), cwd=tmp_path).stdout
    assert "checked 1 call" in out and "did not check reverse" in out
