"""The subprocess in which libtpu compiles: `python -m ... JOB ANSWER`.

It writes the compiler's complaint to ANSWER, or nothing if the module compiled.
"""

from __future__ import annotations

import math
import pickle
import resource
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from ..lowering.vendor import LoweredModule

_TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "7x": "tpu7x:2x2x1",
}


def compile_job(module: LoweredModule, chip: str, axes: Sequence[tuple[Hashable, int]]) -> None:
    devices = list(topologies.get_topology_desc(_TOPOLOGIES[chip], "tpu").devices)
    fn: Any = module.call
    sharding: Any = jax.sharding.SingleDeviceSharding(devices[0])
    if axes:
        # The kernel has its mesh's shape built in; the compiler needs only some other devices.
        count = min(math.prod(size for _, size in axes), len(devices))
        mesh = jax.sharding.Mesh(np.array(devices[:count]), ("devices",))
        sharding = jax.NamedSharding(mesh, jax.P())
        fn = jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with jax.enable_x64(module.needs_x64):
        args = [x.update(sharding=sharding) for x in module.arguments]
        jax.jit(fn, out_shardings=sharding).lower(*args).compile()


def main(job: str, answer: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    complaint = ""
    try:
        compile_job(*pickle.loads(Path(job).read_bytes()))
    except Exception as error:
        complaint = str(error).strip() or type(error).__name__
    Path(answer).write_text(complaint, encoding="utf-8", errors="replace")


if __name__ == "__main__":
    main(*sys.argv[1:])
