"""The instructions, by family. Each module registers its decoders."""

from . import bits, conversions, floats, integers, selection, tensor_cores, transfers, warps
from .calls import external_call

__all__ = [
    "bits",
    "conversions",
    "external_call",
    "floats",
    "integers",
    "selection",
    "tensor_cores",
    "transfers",
    "warps",
]
