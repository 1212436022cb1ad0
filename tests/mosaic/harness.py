"""Compiling for a TPU with none attached, and kernels that come with their right values."""

import contextlib
import dataclasses
import faulthandler
import functools
import sys

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.mosaic.chips import ChipVersion, abstract_device
from tests.differential.values import assert_same, strictly
from tests.helpers import require_compilers

TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "7x": "tpu7x:2x2x1",
}
CHIPS = tuple(TOPOLOGIES)
COMPILE_SECONDS = 120


@functools.cache
def tpu_mesh(chip, size=1):
    require_compilers("tpu")
    devices = topologies.get_topology_desc(TOPOLOGIES[chip], "tpu").devices
    return jax.sharding.Mesh(devices[:size], ("x",))


def lower(function, *args, chip="v5e", devices=1):
    mesh = tpu_mesh(chip, devices)
    sharding = jax.NamedSharding(mesh, jax.P())
    specs = [jax.ShapeDtypeStruct(np.shape(x), x.dtype, sharding=sharding) for x in args]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, out_shardings=sharding).lower(*specs)


def compile_for(function, *args, **where):
    lowered = lower(function, *args, **where)
    assert "tpu_custom_call" in lowered.as_text()
    # libtpu cannot be interrupted, so a compilation that hangs has to end the process.
    faulthandler.dump_traceback_later(COMPILE_SECONDS, exit=True, file=sys.__stderr__)
    try:
        return lowered.compile()
    finally:
        faulthandler.cancel_dump_traceback_later()


def on_chip(chip):
    """Makes kernels lower for `chip`, with no need for libtpu."""
    device = abstract_device(ChipVersion(chip))
    auto = (jax.sharding.AxisType.Auto,)
    return jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((1,), ("x",), auto, abstract_device=device)
    )


def lower_without_libtpu(function, *args, chip="v5e"):
    with on_chip(chip):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",))


COMPILED = pytest.param("compiled", marks=pytest.mark.compilers)
# Checked mode takes seconds to compile, so by default only a few tests use it.
MODES = ["cpu", "mosaic", COMPILED, pytest.param("checked", marks=pytest.mark.exhaustive)]


def check(mode, function, *args, expected, chip="v5e", rounds=False):
    """Compiles `function`, or runs its kernels in an interpret mode and compares its results."""
    if mode == "compiled":
        compile_for(function, *args, chip=chip)
        return
    with on_chip(chip), pl.force_interpret(mode):
        actual = jax.jit(function)(*args)
    for result, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_same(result, wanted, rounds)


def numbers(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums and products are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


@dataclasses.dataclass
class Trial:
    """A kernel on whole arrays, and a plain JAX function of the same arrays that it must match."""

    kernel: object
    reference: object
    args: list
    rounds: bool = False
    options: dict = dataclasses.field(default_factory=dict)

    @classmethod
    def of_values(cls, function, *args, rounds=False, **options):
        def kernel(*refs):
            results = jax.tree.leaves(function(*(ref[...] for ref in refs[: len(args)])))
            for ref, result in zip(refs[len(args) :], results, strict=True):
                ref[...] = result

        return cls(kernel, function, list(args), rounds, options)

    def _scope(self):
        params = self.options.get("compiler_params")
        return jax.enable_x64() if params and params.emulate_int64 else contextlib.nullcontext()

    def call(self, **options):
        shapes = jax.tree.leaves(jax.eval_shape(self.reference, *self.args))
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shapes]
        return pl.pallas_call(self.kernel, shapes, **self.options, **options)

    def simulate(self, chip="v5e", interpret="mosaic"):
        with self._scope():
            expected = jax.tree.leaves(strictly(self.reference)(*self.args))
            with on_chip(chip):
                actual = jax.jit(self.call(interpret=interpret))(*self.args)
            for result, wanted in zip(actual, expected, strict=True):
                assert_same(result, wanted, self.rounds)

    def lower(self, chip="v5e"):
        with self._scope():
            return lower_without_libtpu(self.call(), *self.args, chip=chip)

    def compile(self, chip="v5e"):
        with self._scope():
            compile_for(self.call(), *self.args, chip=chip)


EMULATING = pltpu.CompilerParams(emulate_int64=True)
SMEM = pl.BlockSpec(memory_space=pltpu.SMEM)
HBM = pl.BlockSpec(memory_space=pl.ANY)
