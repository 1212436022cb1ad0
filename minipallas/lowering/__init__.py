"""Changing how ops are lowered: make rules, and put them ahead of the built-in ones."""

from . import expansions  # noqa: F401  (it fills the table)
from .matrix import CapabilityMatrix
from .overrides import override
from .rewrites.graph import Graph
from .rewrites.rules import ir_pass, rewrite
from .simulated import simulate
from .table import Rule, expand, native, reject, widen
from .target import Target

__all__ = [
    "CapabilityMatrix",
    "Graph",
    "Rule",
    "Target",
    "expand",
    "ir_pass",
    "native",
    "override",
    "reject",
    "rewrite",
    "simulate",
    "widen",
]
