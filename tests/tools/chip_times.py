"""Times that others have measured on real TPUs, each with a kernel that does the same work.

Those of a v4, at 1,050 MHz, are from github.com/ayaka14732/pallas-tpu-tutorial. Those of a v5e are
from the matrix multiplication notebook of JAX's Pallas manual. The kernels here are our own.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu

Shape, CYCLE, HBM = jax.ShapeDtypeStruct, 1 / 1050e6, pl.BlockSpec(memory_space=pl.ANY)


class Row(NamedTuple):
    work: str
    seconds: float
    estimate: Callable[[], float]


def matmul(size, rows, depth, columns):
    def kernel(a_ref, b_ref, o_ref, total_ref):
        pl.when(pl.program_id(2) == 0)(lambda: total_ref.set(jnp.zeros_like(total_ref)))
        total_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=np.float32)
        is_last = pl.program_id(2) == size // depth - 1
        pl.when(is_last)(lambda: o_ref.set(total_ref[...].astype(o_ref.dtype)))

    x = Shape((size, size), jnp.bfloat16)
    call = pl.pallas_call(
        kernel,
        x,
        grid=(size // rows, size // columns, size // depth),
        in_specs=[
            pl.BlockSpec((rows, depth), lambda i, j, k: (i, k)),
            pl.BlockSpec((depth, columns), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((rows, columns), np.float32)],
    )
    return pl.profile(call, x, x, target="v5e")[0].seconds


def copy_in_and_out(kibibytes):
    """The chip's cycles were counted inside the kernel, so the cost of its one step is left out."""

    def kernel(x_ref, o_ref, near):
        pltpu.sync_copy(x_ref, near)
        pltpu.sync_copy(near, o_ref)

    def seconds(body):
        scratch = [pltpu.VMEM(x.shape, x.dtype)]
        call = pl.pallas_call(body, x, in_specs=[HBM], out_specs=HBM, scratch_shapes=scratch)
        return pl.profile(call, x, target="v4")[0].seconds

    x = Shape((2 * kibibytes, 128), np.float32)
    return seconds(kernel) - seconds(lambda *refs: None)


def to_the_next_chip():
    def kernel(x_ref, o_ref, sent, received):
        to = ((lax.axis_index("ring") + 1) % 4,)
        pltpu.async_remote_copy(x_ref, o_ref, sent, received, device_id=to).wait()

    call = pl.pallas_call(
        kernel, Shape((2048, 128), np.float32), scratch_shapes=[pltpu.SemaphoreType.DMA] * 2
    )
    mesh, rows = (
        jax.sharding.AbstractMesh((4,), ("ring",), (jax.sharding.AxisType.Auto,)),
        jax.P("ring"),
    )
    ring = jax.shard_map(call, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    return pl.profile(ring, Shape((8192, 128), np.float32), target="v4")[0].seconds


def vector_work(function, dtype=np.float32, shape=(1024, 128), registers=128):
    """The time of a function's ops and of the store of its result, divided by `registers`."""
    x = Shape(shape, dtype)
    call = pl.pallas_call(lambda x, o: o.set(function(x[...])), jax.eval_shape(function, x))
    return sum(line.seconds for line in pl.profile(call, x, target="v4")[0].lines) / registers


EACH_REGISTER = [
    ("scale", 1, lambda x: 2 * x, np.float32),
    ("exp", 2, jnp.exp, np.float32),
    ("log", 2, jnp.log, np.float32),
    ("tanh", 2, jnp.tanh, np.float32),
    ("row sum", 4, lambda x: x.sum(1, keepdims=True), np.float32),
    ("sqrt", 6, jnp.sqrt, np.float32),
    ("divide", 7, lambda x: x / x[:1], np.float32),
    ("sigmoid", 8.6, lax.logistic, np.float32),
    ("int32 multiply", 16.5, lambda x: x * x, np.int32),
    ("sin", 98.5, jnp.sin, np.float32),
    ("int32 divide", 198, lambda x: x // x[:1], np.int32),
]
ROWS = [
    Row("v5e: matmul of 4,096, blocks of 128", 11.8e-3, lambda: matmul(4096, 128, 128, 128)),
    Row("v5e: matmul of 8,192, blocks of 128", 91.8e-3, lambda: matmul(8192, 128, 128, 128)),
    Row("v5e: matmul of 4,096, large blocks", 0.889e-3, lambda: matmul(4096, 512, 1024, 1024)),
    Row("v5e: matmul of 8,192, large blocks", 6.10e-3, lambda: matmul(8192, 512, 1024, 1024)),
    Row("v4: 4 KiB in and out", 0.82e-6, lambda: copy_in_and_out(4)),
    Row("v4: 256 KiB in and out", 1.36e-6, lambda: copy_in_and_out(256)),
    Row("v4: 4 MiB in and out", 9.19e-6, lambda: copy_in_and_out(4096)),
    Row("v4: 1 MiB to the next chip", 2**20 / 43e9, to_the_next_chip),
    Row(
        "v4: transpose of 256×256",
        357 * CYCLE,
        lambda: vector_work(jnp.transpose, shape=(256, 256), registers=1),
    ),
    *(
        Row(f"v4: {name}, for a register", cycles * CYCLE, functools.partial(vector_work, *rest))
        for name, cycles, *rest in EACH_REGISTER
    ),
]

if __name__ == "__main__":
    for row in ROWS:
        print(f"{row.work}: {row.seconds:.3g} s, {row.estimate() / row.seconds:.2f}")
