"""What the Mosaic target's passes and rules know of a TPU."""

from __future__ import annotations

import dataclasses

from ..lowering.target import Target
from .chips import TpuInfo


@dataclasses.dataclass(frozen=True, eq=False)
class Tpu(Target):
    """One TPU, which `info` describes. Only a simulated one `allocates_hbm` in a kernel."""

    info: TpuInfo
    allocates_hbm: bool = False
