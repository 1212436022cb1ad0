"""The kernels that go through the open layout passes, and which of them those passes reject.

`python -m tests.mosaic.open_passes.corpus` writes the list of rejections anew. Read its diff: a new
line needs a reason to believe that libtpu takes what these older passes do not, such as that it
compiled the same ops on the same shapes.
"""

import functools
import itertools
import random
from pathlib import Path

import jax
import jax.numpy as jnp

import minipallas as pl
from minipallas import tpu as pltpu
from tests.mosaic import accesses, cells, gpu_style, kernels, moves, test_shipped_kernels
from tests.mosaic.harness import CHIPS, lower_without_libtpu
from tests.mosaic.open_passes.passes import OpenPasses
from tests.transforms.reverse import cases as gradients
from tests.transforms.reverse.programs import gradient

REJECTIONS = Path(__file__).with_name("rejections.txt")


def _kernel(name, chip):
    case = kernels.CASES[name](pl, pltpu)
    return lower_without_libtpu(case.call(pl), *case.operands, chip=chip)


def _gpu_style(name, chip):
    call, args, _ = gpu_style.CASES[name]()
    return lower_without_libtpu(call, *args, chip=chip)


def _shipped(name, dtype, chip):
    kernel, _, args = test_shipped_kernels.BUILDERS[name](jnp.dtype(dtype))
    return lower_without_libtpu(kernel, *args, chip=chip)


def _gradient(name, chip):
    program = gradients.CASES[name][0]()
    call = functools.partial(program.call, mode=False)
    return lower_without_libtpu(gradient(call), *program.floats, chip=chip)


def _trial(case):
    return case.trial().lower(case.chip)


def _corpus():
    """Each kernel's chip follows from its name, so that a new kernel changes no other."""
    named = [("kernel", _kernel, (name,)) for name in kernels.CASES]
    named += [("gpu-style", _gpu_style, (name,)) for name in gpu_style.CASES]
    named += [
        ("shipped", _shipped, (build.__name__, dtype))
        for build, dtype in itertools.product(test_shipped_kernels.FORWARD, ("float32", "bfloat16"))
    ]
    named += [
        ("gradient", _gradient, (name,))
        for name, (_, refusing) in gradients.CASES.items()
        if "mosaic" not in refusing
    ]
    for family, lower, words in named:
        name = "-".join((family, *words))
        chip = random.Random(name).choice(CHIPS)
        yield f"{name}-{chip}", (functools.partial(lower, *words, chip), chip)
    drawn = [*cells.sample(130, seed=0), *accesses.sample(40, seed=0), *moves.sample(3, seed=0)]
    for case in drawn:
        yield str(case), (functools.partial(_trial, case), case.chip)


# For each name: a function that lowers the kernel, and the chip.
CORPUS = dict(_corpus())


def complaint_about(name, passes):
    lower, chip = CORPUS[name]
    return passes.complaint(lower(), chip)


def known_rejections():
    return dict(line.split("\t") for line in REJECTIONS.read_text("utf-8").splitlines())


def main():
    lines = []
    with OpenPasses() as passes:
        for number, name in enumerate(sorted(CORPUS)):
            if complaint := complaint_about(name, passes):
                lines.append(f"{name}\t{complaint}\n")
                print(lines[-1], end="", flush=True)
            if number % 50 == 0:
                jax.clear_caches()
    REJECTIONS.write_text("".join(lines), "utf-8")
    print(f"The passes took {len(CORPUS) - len(lines)} of {len(CORPUS)} programs.")


if __name__ == "__main__":
    main()
