"""Counts the PTX instructions of kernels for a TPU, beside their counterparts for Triton.

Run `python -m benchmarks.ported_code`. It needs a GPU compiler, and no GPU.
"""

import functools

import jax

import minipallas as pl
from benchmarks.gpu_kernels import PORTED, WORKLOADS
from minipallas import triton as plt
from minipallas.tools.check.compilers import compile_module
from minipallas.tools.check.modules import Module
from minipallas.tools.check.verdicts import launches_of

SIZE = 4096


def instructions(name, chip="sm90"):
    kernel, _, dtype, shapes = WORKLOADS[name]
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes(SIZE)]
    [launch], target = (
        launches_of(functools.partial(kernel, pl, plt), operands),
        pl.get_target(chip),
    )
    return compile_module(Module.of(launch, target), target, count=True)


if __name__ == "__main__":
    print(f"PTX instructions with jax {jax.__version__}\n")
    print(
        "| Kernel | GPU | Written for a TPU | Written for Triton | Ratio |\n|---|---|---|---|---|"
    )
    for ported, native in PORTED.items():
        for chip in ("sm80", "sm90"):
            ours, theirs = instructions(ported, chip), instructions(native, chip)
            print(f"| {native} | {chip} | {ours:,} | {theirs:,} | {ours / theirs:.2f} |")
