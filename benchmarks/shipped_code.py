"""Counts the PTX instructions of the Triton kernels that JAX shipped, for an H100.

Run `python -m benchmarks.shipped_code` with jax 0.11.2, the last release that has those kernels.
It needs both GPU compilers, and no GPU.
"""

import dataclasses
import importlib
import warnings

import jax
import jax.numpy as jnp

import minipallas as pl
from minipallas.core.subprocesses import DEFAULT_TIMEOUT
from minipallas.lowering.vendor import Job
from minipallas.tools.check.modules import Module
from minipallas.tools.check.verdicts import launches_of
from minipallas.tools.install import installed
from minipallas.tools.workbench.upstream_ir import text_of
from minipallas.triton.compilers.package import installed_version
from tests.triton.harness import lower_for


def halves(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes]


def integers(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]


def gradient(fn):
    return jax.grad(lambda *args: fn(*args).astype(jnp.float32).sum(), (0, 1, 2))


def workloads():
    """Each with the kernel's own default blocks, from whichever Pallas an import now gives."""

    def shipped(name):
        return importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")

    def attention(q, k, v):
        return shipped("attention").mha(q, k, v, None, causal=True)

    heads, rows = halves(*[(2, 1024, 8, 64)] * 3), halves((8, 512, 1024), (1024,), (1024,))
    pages = [*halves((8, 16, 64), *[(2, 512, 16, 64)] * 2), *integers((8, 64), (8,))]
    layer_norm = shipped("layer_norm").layer_norm
    return {
        "attention": (attention, heads),
        "attention, gradient": (gradient(attention), heads),
        "decode attention": (
            shipped("decode_attention").mqa,
            halves((8, 16, 64), *[(8, 2048, 64)] * 2),
        ),
        "paged attention": (shipped("paged_attention").paged_attention, pages),
        "layer norm": (layer_norm, rows),
        "layer norm, gradient": (gradient(layer_norm), rows),
        "softmax": (shipped("softmax").softmax, halves((4096, 1024))),
    }


def instructions(modules, gpu):
    jobs = (Job(module, (), DEFAULT_TIMEOUT, None) for module in modules)
    kernels = (x for job in jobs for x in gpu.toolchain().kernels(job))
    return sum(kernel.instructions for kernel in kernels)


def main():
    by_package, by_xla = (
        dataclasses.replace(pl.get_target("sm90"), compiler=name) for name in ("triton", "xla")
    )
    rows = {}
    with installed():
        for name, (fn, args) in workloads().items():
            launches = launches_of(fn, args)
            rows[name] = [
                instructions([Module.of(launch, gpu) for launch in launches], gpu)
                for gpu in (by_package, by_xla)
            ]
    for name, (fn, args) in workloads().items():
        module = Module(text_of(lower_for("sm90", fn, *args)), (), ())
        rows[name].append(instructions([module], by_xla))
    print(f"jax {jax.__version__}, triton {installed_version()}\n")
    print("| Kernel | The triton package | XLA's call | Upstream |\n|---|---|---|---|")
    for name, counts in rows.items():
        print(f"| {name} | {' | '.join(f'{count:,}' for count in counts)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
