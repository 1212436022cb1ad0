"""The subprocess of `compilers.compile_module`, for libtpu: `python -m ... JOB ANSWER`.

It writes the compiler's complaint to ANSWER, or nothing if the module compiled.
"""

from __future__ import annotations

import math
import pickle
import resource
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from .compilers import Job

_TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "7x": "tpu7x:2x2x1",
}


def offline_devices(chip: str | None) -> list[Any]:
    """The TPUs that JAX can compile for though they are not there, or with no `chip` the CPU."""
    if chip is None:
        return jax.devices("cpu")
    return list(topologies.get_topology_desc(_TOPOLOGIES[chip], "tpu").devices)


def compile_job(job: Job) -> None:
    devices = offline_devices(job.chip)
    fn: Any = job.module.call
    sharding: Any = jax.sharding.SingleDeviceSharding(devices[0])
    if job.chip and job.mesh:
        # The kernel has its mesh's shape built in; the compiler needs only some other devices.
        count = min(math.prod(size for _, size in job.mesh), len(devices))
        mesh = jax.sharding.Mesh(np.array(devices[:count]), ("devices",))
        sharding = jax.NamedSharding(mesh, jax.P())
        fn = jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    with jax.enable_x64(job.module.needs_x64):
        args = [x.update(sharding=sharding) for x in job.module.arguments]
        jax.jit(fn, out_shardings=sharding).lower(*args).compile()


def main(job: str, answer: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    complaint = ""
    try:
        compile_job(pickle.loads(Path(job).read_bytes()))
    except Exception as error:
        complaint = str(error).strip() or type(error).__name__
    Path(answer).write_text(complaint, encoding="utf-8", errors="replace")


if __name__ == "__main__":
    main(*sys.argv[1:])
