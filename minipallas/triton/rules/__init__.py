"""Triton's entries in the dispatch table, by family of op."""

from . import arithmetic, casts, control, dots, hints, library, memory, reductions, shapes, views

__all__ = [
    "arithmetic",
    "casts",
    "control",
    "dots",
    "hints",
    "library",
    "memory",
    "reductions",
    "shapes",
    "views",
]
