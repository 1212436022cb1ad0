"""The `math` dialect. Functions are computed in float64 and rounded once."""

from __future__ import annotations

import math

import numpy as np

from .arith import Function, elementwise
from .bits import bit_width, is_float, rounded, signed, unsigned, wrap
from .interpreter import Handler, HandlerTable

HANDLERS = HandlerTable()


def _round_half_away(x: np.ndarray) -> np.ndarray:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


_CIRCULAR = ("cos", "cosh", "sin", "sinh", "tan", "tanh")
_EXPONENTIAL = ("exp", "exp2", "expm1", "log", "log10", "log1p", "log2", "sqrt", "cbrt")
_EXACT = ("ceil", "floor", "trunc", "copysign")

FLOAT_FUNCTIONS: dict[str, Function] = {
    **{name: getattr(np, name) for name in (*_CIRCULAR, *_EXPONENTIAL, *_EXACT)},
    **{f"a{name}": getattr(np, f"arc{name}") for name in (*_CIRCULAR, "tan2")},
    "absf": np.abs,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "erfc": np.vectorize(math.erfc, otypes=[np.float64]),
    "fma": lambda x, y, z: x * y + z,
    "fpowi": np.power,
    "powf": np.power,
    "round": _round_half_away,
    "roundeven": np.rint,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def _as_float64(data: np.ndarray) -> np.ndarray:
    return (data if is_float(data.dtype) else signed(data)).astype(np.float64)


def in_float64(function: Function) -> Handler:
    return elementwise(function, _as_float64, rounded)


def population_count(data: np.ndarray) -> np.ndarray:
    return np.bitwise_count(unsigned(data))


def leading_zeros(data: np.ndarray) -> np.ndarray:
    bits, width = unsigned(data), bit_width(data.dtype)
    for exponent in range((width - 1).bit_length()):
        bits = bits | bits >> 2**exponent  # Sets every bit below the highest one.
    return width - np.bitwise_count(bits)


def _trailing_zeros(data: np.ndarray) -> np.ndarray:
    bits = unsigned(data)
    return np.minimum(np.bitwise_count(~bits & (bits - 1)), bit_width(data.dtype))


for _name, _function in FLOAT_FUNCTIONS.items():
    HANDLERS[f"math.{_name}"] = in_float64(_function)

HANDLERS["math.absi"] = elementwise(np.abs, signed, wrap)
HANDLERS["math.ctpop"] = elementwise(population_count, np.asarray, wrap)
HANDLERS["math.ctlz"] = elementwise(leading_zeros, np.asarray, wrap)
HANDLERS["math.cttz"] = elementwise(_trailing_zeros, np.asarray, wrap)
for _name in ("isnan", "isinf", "isfinite"):
    HANDLERS[f"math.{_name}"] = elementwise(getattr(np, _name), _as_float64, wrap)
