"""A NumPy interpreter of MLIR, shared by the Mosaic and the Triton simulator.

`parse` turns a module into plain Python data, `Program` turns each op into a closure through a
table of handlers, and `Program.call` runs a function. A target adds its own dialects to
`STANDARD_HANDLERS`. Nothing here is mutable once built, so one program can run on many threads.
"""

from types import MappingProxyType

from . import arith, control_flow, math
from .bits import (
    bit_width,
    is_float,
    placeholder,
    reinterpret,
    rounded,
    signed,
    unsigned,
    widened,
    wrap,
)
from .interpreter import Frame, Handler, HandlerTable, Program, Step
from .parsing import Block, Module, Op, Type, parse, walk
from .values import Memory, Poison, Tensor, merge_poison, poison_where

STANDARD_HANDLERS = MappingProxyType({**arith.HANDLERS, **math.HANDLERS, **control_flow.HANDLERS})

__all__ = [
    "STANDARD_HANDLERS",
    "Block",
    "Frame",
    "Handler",
    "HandlerTable",
    "Memory",
    "Module",
    "Op",
    "Poison",
    "Program",
    "Step",
    "Tensor",
    "Type",
    "bit_width",
    "is_float",
    "merge_poison",
    "parse",
    "placeholder",
    "poison_where",
    "reinterpret",
    "rounded",
    "signed",
    "unsigned",
    "walk",
    "widened",
    "wrap",
]
