"""Runs functions of whole arrays as Triton kernels, and compiles kernels with no GPU."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import minipallas as pl
from minipallas import triton as plt
from minipallas.tools.check.modules import Module
from minipallas.tools.check.targets import device_scope
from minipallas.tools.check.verdicts import launches_of
from minipallas.triton.bindings import ir, new_context
from minipallas.triton.compilers import COMPILERS, Request, compiler_for
from minipallas.triton.compilers.launcher import FIRST_JAX_WITH_CODE_OBJECTS
from minipallas.triton.compilers.offline import COMPILER_OPTIONS, offline_gpu
from minipallas.triton.compilers.xla import calls_in, has_cuda_plugin
from minipallas.triton.target import TARGETS
from tests.differential.values import assert_same, strictly
from tests.helpers import like


def require_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")


def uses_xla():
    """Whether XLA compiles for an H100 in this run, and not the triton package."""
    return compiler_for(TARGETS["sm90"]) is COMPILERS["xla"]


def on_values(fn, **options):
    """`fn`, which returns a pytree, as a kernel that loads its arguments and stores its results."""

    def call(*args):
        leaves, tree = jax.tree.flatten(jax.eval_shape(fn, *args))

        def kernel(*refs):
            results = fn(*(ref[...] for ref in refs[: len(args)]))
            for ref, result in zip(refs[len(args) :], jax.tree.leaves(results), strict=True):
                ref[...] = result

        params = {"compiler_params": plt.CompilerParams(), **options}
        return tree.unflatten(pl.pallas_call(kernel, [like(x) for x in leaves], **params)(*args))

    return call


def reference(fn, *args):
    """What plain JAX computes on the CPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, strictly(fn)(*args))


def targeting(chip):
    """A scope in which kernels are lowered, and so simulated, for `chip`."""
    return device_scope(TARGETS[chip])


def lower_for(chip, fn, *args):
    with targeting(chip):
        return (
            jax.jit(fn)
            .trace(*args)
            .lower(lowering_platforms=("rocm" if chip == "rocm" else "cuda",))
        )


def compile_for(chip, fn, *args):
    """The triton package compiles during lowering. Where it can, XLA then builds the program."""
    target = TARGETS[chip]
    if target.is_rocm and jax.__version_info__ < FIRST_JAX_WITH_CODE_OBJECTS:
        with pl.lowering.override(target := dataclasses.replace(target, compiler="triton")):
            assert (
                COMPILERS["triton"].compile(Request(call_for(chip, fn, *args), target)).code_object
            )
        return
    if target.is_rocm or not has_cuda_plugin():
        with pl.lowering.override(dataclasses.replace(target, compiler="triton")):
            assert COMPILERS["triton"].call_target in lower_for(chip, fn, *args).as_text()
        return
    one_device = getattr(jax.sharding, "make_single_device_sharding", None)
    sharding = (one_device or jax.sharding.SingleDeviceSharding)(offline_gpu(target.capability))
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in args]
    with targeting(chip):
        lowered = jax.jit(fn, out_shardings=sharding).lower(*specs)
        assert plt.CUSTOM_CALL_TARGET_NAME in lowered.as_text()
    lowered.compile(COMPILER_OPTIONS)


def call_for(chip, fn, *args):
    """The only kernel that `fn` calls, as a compiler gets it."""
    with targeting(chip):
        [launch] = launches_of(fn, args)
        [call] = calls_in(Module.of(launch, TARGETS[chip]).text)
    return call


def payload_for(chip, fn, *args):
    return call_for(chip, fn, *args).payload


def triton_ir(fn, *args, chip="sm90"):
    """Without its locations."""
    with new_context():
        return str(ir.Module.parse(payload_for(chip, fn, *args).text))


class Runner:
    """Runs kernels on a GPU, in the simulator, or as the PTX that they compile to."""

    def __init__(self, mode):
        self.mode = mode

    def __call__(self, build, *args):
        """`build(interpret=...)` returns a function of `args`."""
        interpret = {"gpu": False, "simulated": "triton", "compiled": "ptx"}[self.mode]
        return jax.jit(build(interpret=interpret))(*args)

    def call(self, kernel, out_shape, *args, **options):
        return self(functools.partial(pl.pallas_call, kernel, out_shape, **options), *args)

    def check(self, fn, *args, rounds=False):
        """Compares a function of whole arrays, run as a kernel, with plain JAX."""
        actual = self(functools.partial(on_values, fn), *args)
        jax.tree.map_with_path(
            lambda path, x, y: assert_same(x, y, rounds, jax.tree_util.keystr(path)),
            actual,
            reference(fn, *args),
        )
