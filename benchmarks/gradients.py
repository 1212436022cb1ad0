"""Prints the table in docs/gradients.md: `python -m benchmarks.gradients`.

Both sides run the forward kernel of JAX's flash attention for a TPU. One then runs its hand-written
backward kernels, and the other those that are derived from it.
"""

import functools
import importlib

import tests.conftest  # noqa: F401  (it keeps libtpu offline)

# isort: split

import jax
import numpy as np

import minipallas as pl
from benchmarks.timing import milliseconds, text
from minipallas.tools.check import compilers
from minipallas.tools.check.modules import Module
from minipallas.tools.check.verdicts import launches_of

BLOCK, HEADS, WIDTH = 128, 4, 128


def sides(causal):
    """The derived gradient, and the hand-written one."""
    pl.install()
    flash = importlib.import_module("jax.experimental.pallas.ops.tpu.flash_attention")

    def forward_kernel(q, k, v):
        blocks = 1, BLOCK, BLOCK, BLOCK
        return flash._flash_attention_impl(q, k, v, None, None, False, causal, 1.0, *blocks, False)

    def with_value(attention):
        def run(*args):
            out, pull_back = jax.vjp(attention, *args)
            return pull_back(out)

        return jax.jit(run)

    return map(
        with_value, (forward_kernel, functools.partial(flash.flash_attention, causal=causal))
    )


def bundles(fn, args):
    """Those of all its kernels on a v5e, which libtpu counts."""
    target = pl.get_target("v5e")
    modules = (Module.of(launch, target) for launch in launches_of(fn, args))
    return sum(compilers.compile_module(module, target, count=True) for module in modules)


def row(length, causal):
    rng = np.random.default_rng(0)
    args = [rng.standard_normal((1, HEADS, length, WIDTH), np.float32) / 4 for _ in range(3)]
    compiled = [side.lower(*args).compile() for side in sides(causal)]
    for derived, by_hand in zip(*(run(*args) for run in compiled)):
        np.testing.assert_allclose(derived, by_hand, atol=1e-3 * np.abs(by_hand).max())
    times = [milliseconds(run, *jax.device_put(args)) for run in compiled]
    sizes = [run.memory_analysis().temp_size_in_bytes / 2**20 for run in compiled]
    return [f"{length:,}{', causal' if causal else ''}", *map(text, (*times, *sizes))]


if __name__ == "__main__":
    print(
        "| Length | Derived, ms | By hand, ms | Derived, MiB | By hand, MiB |\n" + "|---" * 5 + "|"
    )
    for length in (1024, 4096):
        for causal in (False, True):
            print(f"| {' | '.join(row(length, causal))} |", flush=True)
    if compilers.is_installed(pl.get_target("v5e")):
        args = [jax.ShapeDtypeStruct((1, HEADS, 1024, WIDTH), np.float32)] * 3
        print("TPU bundles, derived and by hand:", *(bundles(side, args) for side in sides(True)))
