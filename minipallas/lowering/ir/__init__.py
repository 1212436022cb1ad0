"""The small typed IR that lies between a jaxpr and a target."""

from .nodes import (
    VIEW_OPS,
    ArrayType,
    Bounds,
    Buffer,
    Kernel,
    Op,
    RefType,
    Region,
    Step,
    Type,
    Value,
    is_64_bit,
)
