"""Plots CPU time against grid size: `python -m benchmarks.plot_grid docs/grid_size.svg`.

It needs matplotlib, which the `plot` extra brings.
"""

import sys
import timeit

import jax
from jax.experimental import pallas as upstream
from jax.experimental.pallas import tpu  # noqa: F401  (the kernels use `pl.tpu`)
from matplotlib import pyplot

import minipallas
from benchmarks.cpu_kernels import running_total, scale_and_shift

STEPS = [2**power for power in range(5, 15)]
STEPS_AT_SCALE_1 = 2048
LONGEST = 2.0  # A line ends at the first run that takes this many seconds.


def times(build, side):
    for steps in STEPS:
        kernel, plain, args = build(
            upstream if side == "upstream" else minipallas, steps / STEPS_AT_SCALE_1
        )
        fn = jax.jit(plain if side == "plain JAX" else kernel)
        runs = timeit.repeat(lambda: fn(*args).block_until_ready(), number=1, repeat=4)
        yield steps, min(runs)
        if min(runs) > LONGEST:
            return


def main(path):
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "minipallas"})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
    titles = {
        scale_and_shift: "Independent steps (2x + 1)",
        running_total: "Dependent steps (cumsum)",
    }
    for panel, (build, title) in zip(panels, titles.items()):
        for side, style in (("upstream", "C3s-"), ("minipallas", "C0o-"), ("plain JAX", "k.--")):
            panel.loglog(*zip(*times(build, side)), style, label=side, markersize=4)
        panel.set(title=title, xlabel="grid steps, of 4 KiB each")
    panels[0].set_ylabel("seconds")
    panels[0].legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(sys.argv[1])
