"""Prints the table of CPU kernels in docs/performance.md: `python -m benchmarks.cpu_table`."""

import concurrent.futures
import ctypes
import os
import re

import tests.conftest  # noqa: F401  (it keeps libtpu offline)

os.environ["JAX_NUM_CPU_DEVICES"] = "1"

import jax
import numpy as np
from jax.experimental import pallas as upstream
from jax.experimental.pallas import tpu, triton  # noqa: F401  (kernels reach them through `pl`)

import minipallas
from benchmarks import numba_kernels
from benchmarks.cpu_kernels import KERNELS
from benchmarks.timing import milliseconds, text
from minipallas.cpu.native import machines
from minipallas.cpu.native.assembly import Code, integer
from minipallas.cpu.native.compiler import compile_ir, link
from minipallas.cpu.native.elements import literal

CORES = len(os.sched_getaffinity(0))
POOL = concurrent.futures.ThreadPoolExecutor(CORES)
FLOPS = {"matmul": 2 * 1024**3, "attention": 4 * 4 * 1024**2 * 64}
HEADER = (
    "Kernel|Plain JAX|Native|XLA path|Upstream|Numba|Share of peak|Workspace|Plain, 10×|Native, 10×"
)


def peak_flops():
    """Of a loop of independent multiply-adds in registers, on every core."""
    machine, rounds, chains = machines.host(), 10**7, 12
    code = Code(machine)
    with code.function("void @spin", "ptr") as (place,):
        sums = [code.variable("float", machine.lanes) for _ in range(chains)]
        factor = code.impure(
            f"load <{machine.lanes} x float>, {place}, align 1", "float", machine.lanes
        )
        for number, total in enumerate(sums):
            total.set(literal(number, np.dtype(np.float32)))
        with code.loop(integer(0), integer(rounds)):
            for total in sums:
                total.set(code.intrinsic("fma", factor, factor, total.get()))
        for total in sums:
            code.line(f"store volatile {total.get()}, {place}, align 1")
        code.line("ret void")
    attributes = '\nattributes #0 = {"prefer-vector-width"="512"}'
    library = link(compile_ir(code.text() + attributes, machine), ["spin"])
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["spin"])
    places = np.ones((CORES, 64), np.float32)
    taken = milliseconds(lambda: list(POOL.map(spin, [x.ctypes.data for x in places])), pick=min)
    return 2 * CORES * rounds * chains * machine.lanes / taken


def copy_time(size):
    """The least time in which all cores together read half that many bytes and write as many."""
    parts = np.ones((2, CORES, size // (2 * CORES)), np.uint8)
    return milliseconds(lambda: list(POOL.map(np.copyto, *parts)), rounds=200, pick=min)


def timed(fn, args, expected, **options):
    np.testing.assert_allclose(fn(*args), expected, rtol=1e-2, atol=1e-2)
    return milliseconds(fn, *args, **options)


def row(build, flops_per_millisecond):
    name, (kernel, plain, args) = build.__name__, build(minipallas, 1)
    expected = jax.jit(plain)(*args)
    times = [timed(jax.jit(fn), args, expected) for fn in (plain, kernel)]
    workspace = re.search(r"ptr @count, i64 (\d+)", jax.jit(kernel).lower(*args).as_text())
    with minipallas.force_cpu_path("xla"):
        times.append(timed(jax.jit(kernel), args, expected))
    times.append(timed(jax.jit(build(upstream, 1)[0]), args, expected, rounds=1))
    by_hand = getattr(numba_kernels, name, None)
    times.append(by_hand and timed(by_hand, list(map(np.asarray, args)), expected))
    if name in FLOPS:
        share = f"{FLOPS[name] / flops_per_millisecond / times[1]:.0%} of FLOP/s"
    else:
        share = f"{copy_time(sum(x.nbytes for x in (*args, expected))) / times[1]:.0%} of a copy"
    kernel, plain, args = build(minipallas, 10)
    expected = jax.jit(plain)(*args)
    large = [timed(jax.jit(fn), args, expected) for fn in (plain, kernel)]
    cells = [*map(text, times), share, f"{-(-int(workspace[1]) // 1024):,} KiB", *map(text, large)]
    return [name.replace("_", " "), *cells]


if __name__ == "__main__":
    peak = peak_flops()
    print(f"Peak: {peak / 1e6:.0f} GFLOP/s on {CORES} cores\n")
    print(f"| {HEADER.replace('|', ' | ')} |\n{'|---' * (HEADER.count('|') + 1)}|")
    for build in KERNELS:
        print(f"| {' | '.join(row(build, peak))} |", flush=True)
