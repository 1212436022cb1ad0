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
        assert tpu_sc is minipallas.tpu_sc and mosaic_gpu.Mesh.__module__.startswith("jax.")

        minipallas.uninstall()
        upstream = importlib.import_module("jax.experimental.pallas")
        assert upstream is not minipallas and not hasattr(minipallas.when, "__wrapped__")
        with pytest.raises(minipallas.OutOfScopeError, match=r"(?s)Mosaic GPU.*install"):
            minipallas.pallas_call(lambda o: None, x, compiler_params=mosaic_gpu.CompilerParams())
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


SPELLINGS = """
    import jax.experimental.pallas as a
    import jax.experimental.pallas.tpu as b
    import jax.experimental.pallas.tpu
    from jax.experimental import pallas as c
    from jax.experimental.pallas import tpu as d, pallas_call
    from jax.experimental.pallas.tpu import VMEM
    from jax._src.pallas.core import BlockSpec

    def owners():
        from jax.experimental.pallas import tpu as e
        f = jax.experimental.pallas.tpu
        found = [a.pallas_call, b.roll, c.when, d.roll, pallas_call, type(VMEM), e.load, f.load]
        return {x.__module__.partition(".")[0] for x in [*found, BlockSpec]}

    def double(x):
        def kernel(x_ref, o_ref):
            o_ref[...] = 2 * x_ref[...] + c.program_id(0)
        return pallas_call(kernel, x, grid=(1,), interpret=True)(x)
"""


def test_upstream_for_leaves_those_modules_on_upstream(write, tmp_path):
    (tmp_path / "lib" / "sparse").mkdir(parents=True)
    for name in ("sparse/gather", "sparse_not", "attention_mgpu", "later", "late"):
        write(f"lib/{name}.py", SPELLINGS)
    source = """
        import builtins, jax, numpy as np, pytest, minipallas
        plain_import = builtins.__import__
        minipallas.install(upstream_for=["lib.sparse", "*_mgpu"])
        from lib.sparse import gather
        from lib import attention_mgpu, late, sparse_not
        minipallas.install(upstream_for="lib.later")
        from lib import later
        assert gather.owners() == attention_mgpu.owners() == later.owners() == {"jax"}
        assert sparse_not.owners() == {"minipallas"}
        print(jax.jit(lambda x: gather.double(sparse_not.double(x)))(np.ones(8))[0])

        from jax.experimental.pallas import mosaic_gpu
        from jax._src.pallas.mosaic_gpu import pipeline
        assert getattr(pipeline, "pl", None) is not minipallas
        with pytest.warns(RuntimeWarning, match="too late for lib.late: minipallas"):
            minipallas.install(upstream_for=["lib.late"])
        with pytest.raises(minipallas.ArgumentError, match="names of modules"):
            minipallas.install(upstream_for=[late])
        minipallas.uninstall()
        assert builtins.__import__ is plain_import and type(jax) is type(np)
        assert gather.owners() == {"jax"}
    """
    assert run_source(source, cwd=tmp_path) == "4.0\n"


TRITON_SPELLINGS = """
    import importlib
    import jax.experimental.pallas.triton
    import jax.experimental.pallas.triton as a
    import jax._src.pallas.triton.core as b
    from jax.experimental.pallas import triton as c
    from jax.experimental.pallas.triton import CompilerParams
    from jax._src.pallas import triton as d
    from jax._src.pallas.triton import core as e, lowering
    from jax._src.pallas.triton.primitives import atomic_add

    FOUND = [a, b, c, d.core, e, jax.experimental.pallas.triton, jax._src.pallas.triton.core]
    assert all(module.CompilerParams is CompilerParams for module in FOUND)
    OWNERS = {x.__module__.partition(".")[0] for x in (CompilerParams, atomic_add)}
"""


@pytest.mark.quick
def test_the_triton_backend_is_there_whether_or_not_jax_has_one(write, tmp_path):
    write("ours.py", TRITON_SPELLINGS)
    write("theirs.py", TRITON_SPELLINGS)
    source = """
        import importlib, sys, jax, numpy as np, pytest, minipallas
        minipallas.install(upstream_for=["theirs"])
        import ours, jax.pallas.triton
        from jax.pallas import triton as plt
        from jax.pallas.triton import load
        assert ours.OWNERS == {"minipallas"} and load is plt.load is jax.pallas.triton.load
        for root in ("jax.pallas", "jax.experimental.pallas"):
            assert importlib.import_module(root + ".triton") is minipallas.triton

        def kernel(x_ref, _, total_ref):
            ours.atomic_add(total_ref, 0, x_ref[...].sum())

        x, total = np.ones(8, np.float32), np.zeros(1, np.float32)
        options = dict(input_output_aliases={1: 0}, compiler_params=ours.CompilerParams())
        print(minipallas.pallas_call(kernel, total, grid=3, **options)(x, total))

        assert ours.lowering.register_lowering(jax.lax.zeta_p)(len) is len
        if jax.__version_info__ < (0, 12, 2):
            import theirs
            assert theirs.OWNERS == {"jax"}
            sys.exit()
        assert importlib.import_module("jax._src.pallas.triton.core") is ours.b
        with pytest.raises(minipallas.OutOfScopeError, match="lowering._add.* no longer") as error:
            ours.lowering._add(1, 2)
        assert "upstream_for" not in str(error.value)
        with pytest.raises(ImportError):
            from jax._src.pallas.triton.core import no_such_name
        with pytest.raises(ModuleNotFoundError, match="triton"):
            import theirs
        minipallas.uninstall()
        with pytest.raises(ModuleNotFoundError):
            import jax._src.pallas.triton
    """
    assert run_source(source, cwd=tmp_path) == "[24.]\n"


@pytest.mark.quick
def test_private_names_are_ours_where_we_have_them():
    out = run_source("""
        import sys, jax, numpy as np, pytest, minipallas
        minipallas.install()
        from jax._src.pallas import core, primitives
        from jax._src.pallas.mosaic.pipeline import BufferType
        from jax._src.pallas.utils import next_power_of_2
        import jax._src.pallas.mosaic.core as tpu_core

        def wait(copy: jax._src.pallas.mosaic.primitives.AsyncCopyDescriptor): ...

        assert BufferType is minipallas.tpu.BufferType and next_power_of_2(5) == 8
        assert tpu_core.MemorySpace is minipallas.tpu.MemorySpace is not core.MemorySpace
        assert "jax._src.pallas" not in sys.modules

        def kernel(x_ref, o_ref):
            x = primitives.load(x_ref, (slice(None),), mask=np.arange(8) < 3, other=5.0)
            primitives.store(o_ref, (slice(None),), x)

        x = np.ones(8, np.float32)
        call = minipallas.pallas_call(kernel, x, in_specs=[core.BlockSpec()], interpret="triton")
        print(call(x).sum())

        assert core.GridMapping.__module__ == "jax._src.pallas.core"
        assert jax._src.pallas.mosaic.error_handling.MosaicError.__module__.startswith("jax")
        with pytest.raises(ImportError):
            from jax._src.pallas.core import no_such_name
        with pytest.raises(ModuleNotFoundError):
            import jax._src.pallas.no_such_module
    """)
    assert out == "28.0\n"


@pytest.mark.quick
def test_an_error_out_of_scope_names_the_module_and_warns_once(write, tmp_path):
    (tmp_path / "lib").mkdir()
    kernels = """
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu

        def with_fallback():
            try:
                return pltpu.matmul_pop()
            except NotImplementedError as error:
                return str(error)
    """
    write("lib/kernels.py", kernels)
    source = """
        import warnings, pytest, minipallas
        minipallas.install()
        from lib import kernels
        advice = "minipallas.install(upstream_for=['lib.kernels'])"
        with warnings.catch_warnings(record=True, action="always") as caught:
            messages = [kernels.with_fallback() for _ in range(3)]
        assert all(advice in message and "jnp.dot" in message for message in messages)
        [warning] = caught
        assert advice in str(warning.message) and warning.filename == kernels.__file__
        with pytest.raises(minipallas.OutOfScopeError) as own:
            minipallas.tpu.matmul_pop()
        print("upstream_for" in str(own.value))
    """
    assert run_source(source, cwd=tmp_path) == "False\n"


@pytest.mark.quick
def test_the_fuser_takes_and_gives_our_block_specs():
    out = run_source("""
        import jax, jax.numpy as jnp, numpy as np, minipallas
        minipallas.install()
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import fuser, tpu as pltpu

        @fuser.fusible
        def plus_one(x, epilogue):
            fn, values, _ = fuser.get_fusion_values(x)
            rows = pl.BlockSpec((pl.Blocked(8), 128), lambda i: (i, 0), memory_space=pltpu.VMEM)
            handler = fuser.make_scalar_prefetch_handler()
            pull = fuser.pull_block_spec(fn, rows, scalar_prefetch_handler=handler, grid_len=1)
            fn, (specs,), _ = pull(values)
            assert all(isinstance(spec, pl.BlockSpec) for spec in specs)

            def kernel(refs, o_ref):
                o_ref[...] = fn((pl.program_id(0),), (), tuple(ref[...] for ref in refs)) + 1

            out = jax.ShapeDtypeStruct(x.shape, x.dtype)
            options = dict(grid=(2,), in_specs=[specs], out_specs=rows, interpret="mosaic")
            result = pl.pallas_call(kernel, out, **options)(values)
            return result if epilogue is None else epilogue(result)

        x = jnp.arange(32 * 128.0).reshape(32, 128)
        print((fuser.fuse(lambda x: plus_one(2 * x[16:]))(x) == 2 * x[16:] + 1).all())
    """)
    assert out == "True\n"


@pytest.mark.quick
def test_upstreams_block_specs_are_taken():
    out = run_source("""
        import numpy as np, pytest, minipallas as pl
        from jax.experimental import pallas as up
        from jax.experimental.pallas import tpu as uptpu

        x = np.arange(2 * 16 * 128, dtype=np.float32).reshape(2, 16, 128)
        block = up.squeezed, up.Element(8), up.Element(128)
        theirs = up.BlockSpec(block, lambda i: (1, 8 - 8 * i, 0), memory_space=uptpu.VMEM)
        rows = up.BlockSpec((8, 128), lambda i: (i, 0), pipeline_mode=up.Buffered(2))
        far = up.BlockSpec(memory_space=up.ANY)

        def copy(x_ref, o_ref):
            o_ref[...] = x_ref[...]

        def pipelined(x_ref, o_ref):
            pl.tpu.emit_pipeline(copy, grid=(2,), in_specs=[rows], out_specs=[rows])(x_ref, o_ref)

        y = pl.pallas_call(copy, x[0], grid=2, in_specs=[theirs], out_specs=rows)(x)
        y = pl.pallas_call(pipelined, y, in_specs=[far], out_specs=far, interpret="mosaic")(y)
        print((y == np.roll(x[1], 8, 0)).all())
        with pytest.raises(pl.ArgumentError, match="upstream's PrefetchScalarGridSpec"):
            pl.pallas_call(copy, x, grid_spec=uptpu.PrefetchScalarGridSpec(0))
    """)
    assert out == "True\n"


POSING = """
    import threading, jax
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu
    import theirs

    KIND = jax.devices()[0].device_kind

    def test_chip():
        seen = []
        thread = threading.Thread(target=lambda: seen.append(jax.default_backend()))
        thread.start()
        thread.join()
        assert (KIND, seen, pltpu.get_tpu_info().generation) == ("TPU v6 lite", ["tpu"], 6)
        assert theirs.pltpu is not pltpu and theirs.pltpu.get_tpu_info().generation == 6

    if __name__ == "__main__":
        test_chip()
"""


def test_run_and_the_plugin_take_a_chip_and_modules_for_upstream(write, tmp_path):
    script = write("test_it.py", POSING)
    write("theirs.py", "from jax.experimental.pallas import tpu as pltpu")
    write("conftest.py", "import jax, theirs\nassert jax.default_backend() == 'tpu'")
    run = "-m", "minipallas", "run", "--upstream-for", "theirs", "--as"
    python(*run, "v6e", script, cwd=tmp_path)
    assert "names no chip" in python(*run, "v9", script, cwd=tmp_path, check=False).stderr
    test = "-m", "pytest", "-p", "minipallas.pytest_plugin", "--minipallas-upstream-for=theirs"
    assert "1 passed" in python(*test, "--as", "v6e", cwd=tmp_path).stdout
    assert "names no chip" in python(*test, "--as=v9", cwd=tmp_path, check=False).stderr
