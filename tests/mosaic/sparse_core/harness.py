"""Runs SparseCore kernels on each of the CPU's paths."""

import jax
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import tpu_sc as plsc
from tests.helpers import like

LANES = 16
every_path = pytest.mark.parametrize("path", ["native", "xla", "checked"])


def subcores(cores=2, each=4):
    names = {"core_axis_name": "core", "subcore_axis_name": "subcore"}
    return plsc.VectorSubcoreMesh(**names, num_cores=cores, num_subcores=each)


def run(path, body, out, *args, mesh=None, **options):
    call = pl.kernel(body, out, mesh=mesh or subcores(), **options)
    chosen = pl.force_interpret(path) if path == "checked" else pl.force_cpu_path(path)
    with chosen, jax.numpy_rank_promotion("raise"):
        return call(*args)


def in_vmem(path, body, outs, *args):
    """Runs `body` on one subcore, with a copy in VMEM of each argument and each output."""

    def with_copies(*refs):
        arrays, copies = refs[: len(refs) // 2], refs[len(refs) // 2 :]
        pltpu.sync_copy(arrays[: len(args)], copies[: len(args)])
        body(*copies)
        pltpu.sync_copy(copies[len(args) :], arrays[len(args) :])

    scratch = [pltpu.VMEM.like(x) for x in (*args, *outs)]
    outs = tuple(map(like, outs))
    return run(path, with_copies, outs, *args, mesh=subcores(1, 1), scratch_types=scratch)


def on_vectors(path, fn, *args):
    """`fn`, which returns a list of vectors, as a kernel."""

    def body(*refs):
        for ref, result in zip(refs[len(args) :], fn(*(x[...] for x in refs[: len(args)]))):
            ref[...] = result

    return in_vmem(path, body, jax.eval_shape(fn, *args), *args)
