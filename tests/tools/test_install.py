"""`install`, `minipallas run` and the pytest plugin. Each changes a process, so gets its own."""

import pytest

from tests.helpers import python, run_source

UNEDITABLE = """
    import sys
    import jax, jax.numpy as jnp
    from jax.experimental import pallas as pl

    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(pl.program_id(0) * 8, 8)]

    def test_kernel():
        assert pl.__name__ == "minipallas"
        pl.pallas_call(kernel, jnp.ones(8), grid=2)(jnp.ones(12))

    if __name__ == "__main__":
        test_kernel()
        sys.exit(int(sys.argv[2]))
"""


@pytest.mark.quick
def test_install_is_idempotent_and_reversible_and_loads_jaxs_own_kernels():
    out = run_source("""
        import importlib, sys, warnings, jax, numpy as np, pytest, minipallas
        assert not [name for name in sys.modules if name.startswith("jax") and "pallas" in name]
        warnings.simplefilter("error", RuntimeWarning)
        minipallas.install()
        minipallas.install()
        import jax.experimental.pallas.tpu as pltpu
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import triton as plt
        assert (pl, pltpu, plt, jax.pallas) == (minipallas, pl.tpu, pl.triton, minipallas)

        from jax.experimental.pallas.ops.tpu import matmul
        x = np.ones((128, 128), np.float32)
        assert matmul.pl is minipallas
        assert (matmul.matmul(x, x, block_shape=(128, 128), block_k=128) == 128).all()

        from jax.experimental.pallas import fuser, mosaic_gpu, tpu_sc
        with pytest.raises(minipallas.OutOfScopeError, match="Mosaic GPU"):
            pl.pallas_call(lambda o: None, x, compiler_params=mosaic_gpu.CompilerParams())()
        with pytest.raises(minipallas.OutOfScopeError, match="SparseCore"):
            pl.kernel(lambda o: None, x, mesh=object.__new__(tpu_sc.ScalarSubcoreMesh))

        minipallas.uninstall()
        upstream = importlib.import_module("jax.experimental.pallas")
        assert upstream is not minipallas
        def double(x_ref, o_ref):
            o_ref[...] = 2 * x_ref[...]
        both = [each.pallas_call(double, x, interpret=True) for each in (upstream, minipallas)]
        print(jax.jit(lambda x: both[0](both[1](x)))(x)[0, 0])

        with pytest.warns(RuntimeWarning, match="too late for __main__"):
            minipallas.install()
    """)
    assert out == "4.0\n"


def test_run(write, tmp_path):
    script = write("script.py", UNEDITABLE)
    words = "-m", "minipallas", "run"
    assert python(*words, script, "--code", "7", cwd=tmp_path, check=False).returncode == 7
    done = python(*words, "--interpret", "checked", script, cwd=tmp_path, check=False)
    assert done.returncode == 1 and "OutOfBoundsError" in done.stderr


def test_the_pytest_plugin(write, tmp_path):
    words = "-m", "pytest", "-p", "minipallas.pytest_plugin", write("test_it.py", UNEDITABLE)
    assert "1 passed" in python(*words, cwd=tmp_path).stdout
    done = python(*words, "--minipallas-interpret", "checked", cwd=tmp_path, check=False)
    assert "OutOfBoundsError" in done.stdout
