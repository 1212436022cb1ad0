"""Prints the table in docs/tuning.md: `python -m benchmarks.tuning`.

It tunes the blocks of the flash attention and the grouped matmul that JAX ships for the TPU.
"""

import importlib

import tests.conftest  # noqa: F401  (it keeps libtpu offline)

# isort: split

import numpy as np

import minipallas as pl
from benchmarks.timing import text

SIZES = [128, 256, 512, 1024]  # The first is the default of every block.
rng = np.random.default_rng(0)


def shipped(name):
    pl.install()
    return importlib.import_module(f"jax.experimental.pallas.ops.tpu.{name}")


def normal(*shape):
    return rng.standard_normal(shape, np.float32) / 4


def attention(q, k, v, block_q, block_k):
    flash = shipped("flash_attention")
    sizes = flash.BlockSizes(block_q=block_q, block_k_major=block_k, block_k=block_k, block_b=1)
    return flash.flash_attention(q, k, v, causal=True, block_sizes=sizes)


def grouped_matmul(lhs, rhs, groups, m, kn):
    return shipped("megablox.gmm").gmm(lhs, rhs, groups, tiling=(m, kn, kn))


WORKLOADS = [
    (attention, ["block_q", "block_k"], [normal(1, 4, 2048, 128) for _ in range(3)]),
    (
        grouped_matmul,
        ["m", "kn"],
        [normal(4096, 1024), normal(8, 1024, 1024), np.int32(rng.multinomial(4096, [1 / 8] * 8))],
    ),
]

if __name__ == "__main__":
    print("| Kernel | On | Default, ms | Tuned, ms | Gain | Best |\n" + "|---" * 6 + "|")
    for fn, names, args in WORKLOADS:
        for target, place in ((None, "CPU, measured"), ("v6e", "v6e, estimated")):
            ranking = pl.autotune(fn, dict.fromkeys(names, SIZES), target, file=False).search(*args)
            default = next(x for x in ranking if set(x.keywords.values()) == {SIZES[0]})
            times = [1000 * x.seconds for x in (default, ranking[0])]
            best = ", ".join(f"{name}={size}" for name, size in ranking.best.items())
            cells = [fn.__name__.replace("_", " "), place, *map(text, times)]
            print(f"| {' | '.join(cells)} | {text(times[0] / times[1])}× | {best} |", flush=True)
