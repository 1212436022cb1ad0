"""What importing does to a process, and what it survives. Each test has a process of its own."""

import ast
import shutil
import textwrap

import pytest

from minipallas.core import releases
from tests.helpers import ROOT, python, run_source

KERNELS = """
    import jax, numpy as np
    X = np.arange(32 * 128, dtype=np.float32).reshape(32, 128)

    def doubled(pl, x=X, **options):
        def kernel(x_ref, o_ref):
            o_ref[...] = 2 * x_ref[...]
        rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(kernel, X, grid=4, in_specs=[rows], out_specs=rows, **options)(x)

    def sharded():
        mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
        return jax.device_put(X, jax.NamedSharding(mesh, jax.P("x")))

    def assert_works(pl):
        assert (doubled(pl) == 2 * X).all() and (doubled(pl, interpret="mosaic") == 2 * X).all()
        with pl.force_cpu_path("native"):
            result = doubled(pl, sharded())
        assert (result == 2 * X).all() and not result.is_fully_replicated
"""


def run_with_kernels(source, **options):
    return run_source(textwrap.dedent(KERNELS) + textwrap.dedent(source), **options)


@pytest.mark.quick
def test_nothing_in_jax_is_replaced_by_importing_or_by_running_kernels():
    out = run_with_kernels("""
        import sys, types

        def definitions():
            modules = [x for name, x in sys.modules.items() if name.startswith("jax")]
            classes = [x for m in modules for x in vars(m).values() if isinstance(x, type)]
            return {
                (owner, name): value
                for owner in modules + classes
                for name, value in vars(owner).items()
                if isinstance(value, types.FunctionType | property)
            }

        def assert_unchanged():
            owners, now = {owner for owner, _ in before}, definitions()
            changed = [key for key in now if key[0] in owners and now[key] is not before.get(key)]
            assert not changed, changed
            assert options.items() <= jax.config.values.items()

        before, options, limit = definitions(), dict(jax.config.values), sys.getrecursionlimit()
        import minipallas, minipallas.tpu, minipallas.triton
        assert_unchanged()
        assert sys.getrecursionlimit() == limit
        jax.numpy.ones(3).block_until_ready()
        print("llvmlite" in sys.modules)
        assert_works(minipallas)
        assert_unchanged()
        print("llvmlite" in sys.modules)
    """)
    assert out == "False\nTrue\n"


@pytest.mark.quick
def test_other_programs_keep_their_text_and_their_cache_keys(tmp_path):
    source = """
        import os
        from jax.experimental.compilation_cache import compilation_cache
        if {with_kernels}:
            import minipallas
            assert_works(minipallas)
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()
        lowered = jax.jit(lambda x: jax.lax.cumsum(x * x)).lower(sharded())
        lowered.compile()
        print(lowered.as_text(debug_info=True))
        print([name for name in os.listdir("cache") if "lambda" in name])
    """
    alone, beside = (run_with_kernels(source.format(with_kernels=x), cwd=tmp_path) for x in (0, 1))
    assert alone == beside and "-cache" in alone and "<string>" in alone


def test_a_second_import_gives_the_first_ones_modules():
    run_with_kernels("""
        import gc, importlib, pkgutil, sys
        def forget():
            names = [x for x in sys.modules if "minipallas" in x]
            ids = {name: id(sys.modules.pop(name)) for name in names}
            gc.collect()
            return ids

        importlib.import_module("minipallas")  # Nothing of ours refers to it when JAX starts.
        forget()
        import minipallas as first
        forget()
        assert_works(first)  # It has yet to import its targets.

        for found in pkgutil.walk_packages(first.__path__, "minipallas."):
            if not found.name.endswith(("__main__", "worker", "server")):
                importlib.import_module(found.name)
        before = forget()
        import minipallas as second
        jax.clear_caches()
        assert_works(second)
        assert forget() == before and len(before) > 300
    """)


def test_a_vendored_copy_works_beside_an_installed_one(tmp_path):
    shutil.copytree(ROOT / "minipallas", tmp_path / "vendor" / "minipallas")
    source = """
        import minipallas, vendor.minipallas
        assert_works(vendor.minipallas)
        assert_works(minipallas)
        with minipallas.force_cpu_path("native"), vendor.minipallas.force_cpu_path("native"):
            both = jax.jit(lambda x: doubled(minipallas, doubled(vendor.minipallas, x)))
            print((both(sharded()) == 4 * X).all())
    """
    assert run_with_kernels(source, cwd=tmp_path) == "True\n"


@pytest.mark.parametrize(
    ("version", "cause"),
    [("0.44.0", "llvmlite 0.44.0 is installed, and native code needs 0.50"), ("0.50.0", "no LLVM")],
)
def test_an_llvmlite_that_cannot_be_used(version, cause, tmp_path):
    (tmp_path / "llvmlite").mkdir()
    (tmp_path / "llvmlite" / "__init__.py").write_text(f"__version__ = {version!r}")
    (tmp_path / "llvmlite" / "binding.py").write_text("raise OSError('no LLVM')")
    source = """
        import warnings, minipallas as pl
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert (doubled(pl) == 2 * X).all() and not caught
            with pl.force_cpu_path("native"):
                assert (doubled(pl) == 2 * X).all()
        print(caught[0].filename, caught[0].message)
        print(pl.check(lambda x: doubled(pl, x), X, targets="cpu,native"))
    """
    out = run_with_kernels(source, cwd=tmp_path)
    assert out.startswith("<string>") and out.count(cause) == 3 and ".[native]" in out


def private_imports():
    """Each (module, name) that `compat` takes from JAX's private modules when it is imported."""
    tree = ast.parse((ROOT / "minipallas" / "core" / "compat.py").read_text(encoding="utf-8"))
    nodes = (x for x in tree.body if isinstance(x, ast.ImportFrom))
    return [(x.module, y.name) for x in nodes if x.module.startswith("jax._src") for y in x.names]


@pytest.mark.quick
def test_a_jax_that_lacks_any_name_that_we_need_is_one_direct_error():
    names = [*private_imports(), ("jax.interpreters.ad", "primitive_jvps"), ("jax.core", "Tracer")]
    assert len(names) > 50
    source = f"""
        import importlib, sys, types, jax, jax.experimental.hijax
        jax.__version__ = "0.99.0"
        for module, name in {names}:
            members = vars(importlib.import_module(module))
            if isinstance(members[name], types.ModuleType):
                continue  # `compat` only looks there for what some releases lack.
            removed = members.pop(name)
            try:
                import minipallas
            except ImportError as error:
                assert name in str(error) and error.__suppress_context__, error
                message = f"{{type(error).__name__}}: {{error}}"
            else:
                sys.exit(f"it was imported without {{name}}")
            members[name] = removed
            for loaded in [x for x in sys.modules if x.startswith("minipallas")]:
                del sys.modules[loaded]
        print(message)
    """
    out = run_source(source)
    assert out.startswith("JaxVersionError") and "<string>:10" in out
    assert all(version in out for version in ("0.99.0", *releases.TESTED))


def test_a_newer_jax_that_works_is_used_without_a_word():
    source = textwrap.dedent(KERNELS) + textwrap.dedent("""
        jax.__version__, jax.__version_info__ = "0.99.0", (0, 99, 0)
        import minipallas
        assert_works(minipallas)
    """)
    done = python("-W", "error", "-c", source)
    assert done.stdout + done.stderr == ""
