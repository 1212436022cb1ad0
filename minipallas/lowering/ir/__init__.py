"""The small typed IR that lies between a jaxpr and a target."""

from .definition import Trait
from .nodes import (
    ArrayType,
    Bounds,
    Buffer,
    Facts,
    Kernel,
    Op,
    Ordering,
    RefType,
    Region,
    Step,
    Type,
    Value,
    is_64_bit,
)
from .ops import names_with

__all__ = [
    "ArrayType",
    "Bounds",
    "Buffer",
    "Facts",
    "Kernel",
    "Op",
    "Ordering",
    "RefType",
    "Region",
    "Step",
    "Trait",
    "Type",
    "Value",
    "is_64_bit",
    "names_with",
]
