"""The IR of a kernel that is written as a user would write it."""

import jax

import minipallas as pl
from minipallas.lowering.importer import import_kernel
from minipallas.lowering.rewriter import drop_dead_code
from minipallas.tools.check.verdicts import launches_of
from tests.helpers import i32


def imported(body, out_shape, *arrays, grid=(), **options):
    """None in `grid` stands for a dynamic size."""

    def call(size, *arrays):
        sizes = tuple(size if x is None else x for x in grid)
        return pl.pallas_call(body, out_shape, grid=sizes, **options)(*arrays)

    with jax.enable_x64(False):
        return drop_dead_code(import_kernel(launches_of(call, (i32(), *arrays))[0]))
