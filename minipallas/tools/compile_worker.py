"""The subprocess of `compilers.compile_module`: `python -m ... JOB ANSWER`.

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

from ..triton.offline import COMPILER_OPTIONS, offline_gpu
from .compilers import Job

_TOPOLOGIES = {
    "v4": "v4:2x2x1",
    "v5e": "v5e:2x2",
    "v5p": "v5p:2x2x1",
    "v6e": "v6e:2x2",
    "7x": "tpu7x:2x2x1",
}


def offline_devices(platform: str, chip: Any) -> list[Any]:
    """Devices that JAX can compile for, though they are not there."""
    if platform == "tpu":
        return list(topologies.get_topology_desc(_TOPOLOGIES[chip], "tpu").devices)
    if platform == "cpu":
        return jax.devices("cpu")
    return [offline_gpu(chip)]


def compile_job(job: Job) -> None:
    devices = offline_devices(job.platform, job.chip)
    fn: Any = job.module.call
    sharding: Any = jax.sharding.SingleDeviceSharding(devices[0])
    if job.platform == "tpu" and job.mesh:
        # The kernel has its mesh's shape built in; the compiler needs only some other devices.
        count = min(math.prod(size for _, size in job.mesh), len(devices))
        mesh = jax.sharding.Mesh(np.array(devices[:count]), ("devices",))
        sharding = jax.NamedSharding(mesh, jax.P())
        fn = jax.shard_map(fn, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    options: dict[str, Any] = {}
    if job.platform == "cuda":
        options = dict(COMPILER_OPTIONS)
        if job.dump:
            options |= {"xla_dump_to": job.dump, "xla_dump_emitter_re": "ptx"}
    with jax.enable_x64(job.module.needs_x64):
        args = [x.update(sharding=sharding) for x in job.module.arguments]
        jax.jit(fn, out_shardings=sharding).lower(*args).compile(options)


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
