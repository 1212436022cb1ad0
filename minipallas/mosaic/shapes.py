"""Which reshapes libtpu can do in registers."""

from __future__ import annotations

from .chips import LANES

Shape = tuple[int, ...]


def _without_ones(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def relabels(before: Shape, after: Shape) -> bool:
    """Whether a reshape only adds or drops axes of size 1, and leaves the lanes alone."""
    return before[-1:] == after[-1:] and _without_ones(before) == _without_ones(after)


def can_reshape(before: Shape, after: Shape, width: int) -> bool:
    """Whether one op turns a vector of `width`-bit elements from one shape into the other."""
    if before[-1] == after[-1]:
        return True
    if width == 32 and _without_ones(before) == _without_ones(after):
        return True
    wide, narrow = sorted((before, after), key=lambda shape: -shape[-1])
    if len(wide) < 2:
        return False
    whole_registers = wide[-1] % narrow[-1] == narrow[-1] % LANES == 0
    splits_lanes = narrow[:-2] == wide[:-1]
    if whole_registers:
        return splits_lanes or len(wide) == len(narrow) == 2
    return width == 32 and splits_lanes
