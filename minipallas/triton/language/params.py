"""The options of the Triton compiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from ...core import errors

MOST_WARPS = 32


@dataclasses.dataclass(frozen=True)
class CompilerParams:
    """Options for a GPU kernel. Passing them also declares the steps of its grid independent.

    Attributes:
        num_warps: how many warps run each program; a power of two up to 32. The default is 4, or
            more for a kernel with very large values. ROCm gets at most 16.
        num_stages: at most how many iterations of a loop have their loads in flight at once. The
            default is 3 on CUDA and 1 on ROCm.
    """

    backend: ClassVar[str] = "triton"

    num_warps: int | None = None
    num_stages: int | None = None

    def __post_init__(self) -> None:
        warps, stages = self.num_warps, self.num_stages
        if warps is not None and warps not in (2**n for n in range(MOST_WARPS.bit_length())):
            _refuse("num_warps", f"must be a power of two up to {MOST_WARPS}, not {warps!r}")
        if stages is not None and not (hasattr(stages, "__index__") and stages >= 0):
            _refuse("num_stages", f"must be a whole number, not {stages!r}")

    def _parallel_axes(self, count: int) -> range:
        return range(count)

    def _derived(self, parallel: Sequence[bool]) -> CompilerParams:
        return self


def _refuse(argument: str, problem: str) -> None:
    raise errors.ArgumentError(function="CompilerParams", argument=argument, problem=problem)
