"""GPUs that XLA's CUDA plugin can compile for, though they are not there."""

from __future__ import annotations

import functools
from typing import Any

from jax.experimental import topologies

from ..capabilities import shared_memory
from ..language.gpus import kind_with

COMPILER_OPTIONS = {"xla_gpu_autotune_level": 0}  # Tuning would need the GPU.


@functools.cache
def offline_gpu(capability: int) -> Any:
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
        "shared_memory_per_block_optin": shared_memory(capability),
        "shared_memory_per_core": shared_memory(capability),
        "l2_cache_size": 40 << 20,
        "device_memory_size": 80 << 30,
        "memory_bandwidth": 2 << 40,
    }
    extension = "feature_extension: ACCELERATED_FEATURES" if capability >= 90 else ""
    major, minor = divmod(capability, 10)
    config = (
        f'platform_name: "CUDA" device_description_str: "{kind_with(capability)}" '
        f"gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} "
        f"{extension} }} {' '.join(f'{name}: {value}' for name, value in limits.items())} }}"
    )
    topology = topologies.get_topology_desc("gpu", "cuda", target_config=config, topology="1x1x1")
    return topology.devices[0]
