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

from ..triton.capabilities import shared_memory
from .compilers import Job
from .targets import GPU_KINDS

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
    limits = {
        "core_count": 108,
        "fpus_per_core": 64,
        "clock_rate_ghz": 1.4,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared_memory(chip),
        "shared_memory_per_core": shared_memory(chip),
        "l2_cache_size": 40 << 20,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 2 << 40,
    }
    extension = "feature_extension: ACCELERATED_FEATURES" if chip >= 90 else ""
    config = (
        f'platform_name: "CUDA" device_description_str: "{GPU_KINDS.get(chip, "NVIDIA")}" '
        f"gpu_device_info {{ cuda_compute_capability {{ major: {chip // 10} minor: {chip % 10} "
        f"{extension} }} {' '.join(f'{name}: {value}' for name, value in limits.items())} }}"
    )
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x1")
    return list(topology.devices)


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
        options = {"xla_gpu_autotune_level": 0}
        if job.dump:
            options |= {"xla_dump_to": job.dump, "xla_dump_emitter_re": ".*"}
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
