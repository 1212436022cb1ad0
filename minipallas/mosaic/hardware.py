"""What the Mosaic target's passes and rules know of a TPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..lowering.ir import Kernel, Type, Value
from ..lowering.target import Target
from .chips import ChipVersion, TpuInfo

BufferKey = tuple[str, Type]


def buffer_key(ref: Value) -> BufferKey:
    """What passes keep of a ref's buffer when they copy it. Buffers may share a key."""
    return ref.root.name, ref.root.type


def buffers_on_the_host(kernel: Kernel) -> frozenset[BufferKey]:
    """The buffers in `pl.ANY` whose arrays were asked to be in host memory, and their aliases."""
    found = {x for x in kernel.buffers if x.result_space == "host"}
    found |= {x for pair in kernel.aliases if found.intersection(pair) for x in pair}
    return frozenset(buffer_key(x.ref) for x in found if x.ref.space == "any")


@dataclasses.dataclass(frozen=True, eq=False)
class Tpu(Target):
    """One TPU, which `info` describes.

    Attributes:
        allocates_hbm: whether a kernel may, as only a simulated one does.
        in_flight: while one kernel is legalised, its `copies_in_flight`.
        on_the_host: likewise, its operands and results that were asked to be in host memory.
    """

    info: TpuInfo
    allocates_hbm: bool = False
    in_flight: Mapping[BufferKey, bool] = dataclasses.field(default_factory=dict)
    on_the_host: frozenset[BufferKey] = frozenset()

    memories = ("vmem", "smem", "hbm")

    @property
    def chip(self) -> ChipVersion:
        return self.info.chip_version

    def _resized(self, sizes: Mapping[str, int]) -> Tpu:
        changes: Any = {f"{name}_capacity_bytes": size for name, size in sizes.items()}
        return dataclasses.replace(self, info=dataclasses.replace(self.info, **changes))

    def may_be_filling(self, ref: Value) -> bool:
        return buffer_key(ref) in self.in_flight

    def is_on_the_host(self, ref: Value) -> bool:
        return ref.space == "host" or buffer_key(ref) in self.on_the_host
