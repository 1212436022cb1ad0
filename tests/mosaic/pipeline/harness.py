"""Kernels whose operands stay in HBM, for a pipeline to move."""

import jax

import minipallas as pl
from tests.mosaic.harness import HBM

TILE = (8, 128)


def rows(*, height=8, **options):
    return pl.BlockSpec((height, 128), lambda i: (i, 0), **options)


def in_hbm(kernel, like, in_specs=None, **options):
    """A function of the kernel's inputs. `like` has the shapes and dtypes of its outputs."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
    out_specs = jax.tree.map(lambda _: HBM, like)

    def call(*args):
        specs = in_specs or jax.tree.map(lambda _: HBM, args)
        return pl.pallas_call(kernel, shapes, in_specs=specs, out_specs=out_specs, **options)(*args)

    return call


def add_one(x, out):
    out[...] = x[...] + 1
