"""Changing how ops are lowered: make rules, and put them ahead of the built-in ones."""

from . import expansions  # noqa: F401  (it fills the table)
from .matrix import CapabilityMatrix
from .overrides import override
from .table import Rule, expand, native, reject, widen
from .target import Target

__all__ = ["CapabilityMatrix", "Rule", "Target", "expand", "native", "override", "reject", "widen"]
