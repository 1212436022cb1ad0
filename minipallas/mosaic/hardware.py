"""What the Mosaic target's passes and rules know of a TPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from ..lowering.ir import Type, Value
from ..lowering.target import Target
from .chips import ChipVersion, TpuInfo

BufferKey = tuple[str, Type]


def buffer_key(ref: Value) -> BufferKey:
    """What passes keep of a ref's buffer when they copy it. Buffers may share a key."""
    return ref.root.name, ref.root.type


@dataclasses.dataclass(frozen=True, eq=False)
class Tpu(Target):
    """One TPU, which `info` describes.

    Attributes:
        allocates_hbm: whether a kernel may, as only a simulated one does.
        in_flight: while one kernel is legalised, its `copies_in_flight`.
    """

    info: TpuInfo
    allocates_hbm: bool = False
    in_flight: Mapping[BufferKey, bool] = dataclasses.field(default_factory=dict)

    memories = ("vmem", "smem", "hbm")

    @property
    def chip(self) -> ChipVersion:
        return self.info.chip_version

    def _resized(self, sizes: Mapping[str, int]) -> Tpu:
        changes: Any = {f"{name}_capacity_bytes": size for name, size in sizes.items()}
        return dataclasses.replace(self, info=dataclasses.replace(self.info, **changes))

    def may_be_filling(self, ref: Value) -> bool:
        return buffer_key(ref) in self.in_flight
