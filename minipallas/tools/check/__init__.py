"""Finds what each target makes of a function's kernels, with no hardware."""

from .verdicts import check, launches_of

__all__ = ["check", "launches_of"]
