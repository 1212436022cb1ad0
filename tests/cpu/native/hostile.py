"""Runs kernels with hostile indices, with every array and the workspace between guard pages.

An access outside them kills the process: `python -m tests.cpu.native.hostile FIRST END` prints the
seeds that ran.
"""

import contextlib
import ctypes
import mmap
import sys

import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.cpu.native import machines
from minipallas.cpu.native.compiler import compile_ir, link
from minipallas.cpu.native.schedule import plan
from minipallas.cpu.native.signature import Signature
from minipallas.cpu.native.target import native_target
from minipallas.lowering.pipeline import Pipeline
from minipallas.tools.check.verdicts import launches_of

NUMBERS = 64
HOSTILE = [-(2**31), -(2**30), -70000, -41, -9, -2, -1, 0, 1, 2, 3, 7, 8, 33, 40, 70000, 2**31 - 1]
_libc = ctypes.CDLL(None)
Run = ctypes.CFUNCTYPE(ctypes.c_bool, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 2)
Count = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


def guarded(data, at_end):
    """A copy of `data` that touches a forbidden page at one end, and has one near the other."""
    size = -(-data.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + size):
        assert not _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + start), mmap.PAGESIZE, 0)
    copy = pages[mmap.PAGESIZE + (size - data.nbytes) * at_end :][: data.nbytes]
    copy[:] = data.reshape(-1).view(np.uint8)
    return copy


def hostile_call(rng):
    dtype = jnp.dtype(rng.choice(["float32", "int8", "bfloat16", "int32"]))
    shape = int(rng.choice([8, 24, 38])), int(rng.choice([5, 16, 40]))
    block = int(rng.choice([4, 8])), int(rng.choice([4, 16, 20]))

    def kernel(table, far, near, far_out, near_out, scratch, sem):
        def number():
            return table[rng.integers(NUMBERS)]

        def index(ref, sizes):
            kinds = [
                lambda size: pl.ds(number(), size, int(rng.choice([1, 1, 3]))),
                lambda size: pl.ds(number() * pl.program_id(0) + number(), size),
                lambda size: table[pl.ds(number(), size)],
            ]
            first, last = (kinds[rng.integers(3)](size) for size in sizes)
            both = not isinstance(first, pl.Slice) and not isinstance(last, pl.Slice)
            return ref.at[first[:, None] if both else first, last]

        def view(ref):
            choices = [ref, ref, ref.reshape(ref.shape[1], -1), ref.at[pl.ds(number(), 4)]]
            return choices[rng.integers(4)]

        for _ in range(4):
            source, target = (
                [far, near, scratch][rng.integers(3)],
                [far_out, near_out, scratch][rng.integers(3)],
            )
            sizes = int(rng.integers(1, 3)), int(rng.integers(1, 5))
            sizes = sizes if rng.random() < 0.6 else (2, min(source.shape[1], target.shape[1]))
            value = index(view(source) if sizes[1] < 5 else source, sizes)[...]
            match rng.integers(5):
                case 0 if dtype != jnp.bfloat16:
                    plt.atomic_add(index(target, sizes), ..., value)
                case 1:
                    part = [pl.ds(number(), sizes[1]) for _ in range(2)]
                    rows = number()
                    ends = (x.at[pl.ds(number(), rows), y] for x, y in zip((source, target), part))
                    pltpu.async_copy(*ends, sem)
                case 2:
                    moved = lax.dynamic_update_slice(
                        scratch[...], value[:1, :2], (number(), number())
                    )
                    scratch[...] = jnp.take_along_axis(
                        moved, moved.astype(np.int32) * number(), 1, mode="promise_in_bounds"
                    )
                case 3:
                    words = scratch.bitcast(np.int32)
                    words[pl.ds(number(), 1), :] = (
                        words[pl.ds(number(), 1), :] // number() % number()
                    )
                case _:
                    plt.store(index(target, sizes), value, mask=value > number())

    def spec():
        first, second = rng.integers(NUMBERS - 3, size=2)
        dims = [pl.Element(size, (2, 3)) for size in block] if rng.random() < 0.3 else block
        return pl.BlockSpec(dims, lambda i, table: (table[first + i], table[second + i]))

    x, anywhere = np.zeros(shape, dtype), pl.BlockSpec(memory_space=pl.ANY)
    grid_spec = pltpu.PrefetchScalarGridSpec(
        1,
        (3,),
        [anywhere, spec()],
        [anywhere, spec()],
        [pltpu.VMEM((8, 20), dtype), pltpu.SemaphoreType.DMA],
    )
    call = pl.pallas_call(kernel, [x, x], grid_spec=grid_spec, input_output_aliases={1: 0, 2: 1})
    return call, [np.zeros(NUMBERS, np.int32), x, x]


def run(seed):
    rng = np.random.default_rng(seed)
    machine = machines.AVX2 if seed % 2 and machines.host().vectors != "NEON" else machines.host()
    target = native_target(machine)
    kernel = Pipeline(launches_of(*hostile_call(rng))[0], target).run()
    library = link(compile_ir(target.emit(kernel), machine), ["program"])
    _, code, count, workspace, *_ = (ctypes.c_int64 * 6).from_address(library["program"])
    places = Signature.of(kernel, plan(kernel)).places
    for at_end in [False, True] * 20:
        arrays = {0: np.zeros(1, np.int32), 1: np.zeros(16, np.int32)}
        for buffer, place in places.items():
            arrays[place] = rng.choice(HOSTILE, buffer.array.shape).astype(buffer.array.dtype)
        memory = {place: guarded(array, at_end) for place, array in arrays.items()}
        table = np.array(
            [memory[n].ctypes.data if n in memory else 0 for n in range(max(memory) + 1)]
        )
        space = guarded(np.zeros(workspace, np.uint8), at_end)
        Run(code)(table.ctypes.data, space.ctypes.data, 0, Count(count)(table.ctypes.data))


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        with contextlib.suppress(pl.UnsupportedOpError, pl.UninitializedReadError):
            run(seed)
            print(seed, flush=True)
