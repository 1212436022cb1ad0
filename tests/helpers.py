"""What many tests share."""

import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.lowering.pipeline import Pipeline
from minipallas.tools.check import compilers
from minipallas.tools.check.verdicts import launches_of

ROOT = Path(__file__).parent.parent
every_mode = pytest.mark.parametrize("mode", [True, "checked", "mosaic", "triton"])
tpu_modes = pytest.mark.parametrize("mode", [True, "checked", "mosaic"])


def like(x, dtype=None):
    return jax.ShapeDtypeStruct(x.shape, dtype or x.dtype)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def i32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def ramp(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def copy_kernel(x_ref, o_ref):
    o_ref[...] = x_ref[...]


def through_a_view(ref):
    """What a ref holds. A TPU cannot serve an odd `pl.Element` window that is used in this way."""
    return ref.reshape(1, *ref.shape)[0]


def windows(block, index_map=lambda *steps: steps):
    """A spec for the same blocks as `pl.BlockSpec(block, index_map)`, in `pl.Element`s."""
    starts = lambda *steps: [index * size for index, size in zip(index_map(*steps), block)]
    return pl.BlockSpec(tuple(map(pl.Element, block)), starts)


def elementwise(fn, **options):
    """`fn` as a kernel call on whole arrays."""

    def call(*arrays):
        def kernel(*refs):
            refs[-1][...] = fn(*(ref[...] for ref in refs[:-1]))

        return pl.pallas_call(kernel, jax.eval_shape(fn, *arrays), **options)(*arrays)

    return call


def lowered_text(fn, *args, platform):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def stages_of(call, *args, target="tpu"):
    """The kernel after each pass, by the pass's name."""
    pipeline = Pipeline(launches_of(call, args)[0], pl.get_target(target))
    pipeline.run()
    return pipeline.stages


def sampled(cases, count):
    """All the cases, of which a seeded sample runs by default."""
    chosen = set(random.Random(0).sample(cases, count))
    return [pytest.param(*c, marks=() if c in chosen else pytest.mark.exhaustive) for c in cases]


def missing_compilers(*targets):
    """The targets whose compilers are not installed. CI must have each, unless its log says not."""
    missing = [name for name in targets if not compilers.is_installed(pl.get_target(name))]
    for name in missing:
        is_excused = name == "tpu" and os.environ.get("WITHOUT_LIBTPU")
        if os.environ.get("CI") and not is_excused:
            pytest.fail(f"the compiler for {name} is not installed")
    return missing


def require_compilers(*targets):
    """Skips without a vendor's compiler."""
    for name in missing_compilers(*targets):
        pytest.skip(f"the compiler for {name} is not installed")


def python(*arguments, cwd=ROOT, path=ROOT, check=True, **variables):
    """Runs this Python in a subprocess that is kept on the CPU."""
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "PYTHONPATH": str(path), **variables}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=int(os.environ.get("SUBPROCESS_SECONDS", 300)),
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def run_source(source, **options):
    return python("-c", textwrap.dedent(source), **options).stdout
