"""Functions of floats. In float32 they are polynomials on vectors, and otherwise they call libm.

As in XLA's own code, a subnormal number counts as zero.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from ....lowering.guards import when
from ....lowering.ir import Op
from ..assembly import Code, Reg, integer
from ..elements import number
from .registry import per_element

_LN2 = math.log(2)
_LN2_HIGH = float(np.float32(_LN2))
_MANTISSA = 23
# Added to a float32 of under 2**22, this leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**_MANTISSA
_LEAST_NORMAL = 2.0**-126
# Up to here, an angle is reduced in float64 with bits to spare.
_LARGEST_ANGLE = 2.0**24
_HALF_PI_REST = 6.123233995736766e-17  # What float64 loses of pi / 2.
# tanh(x) / x as a ratio of polynomials in x * x, with the least relative error up to x = 9.
_TANH_ABOVE = (1.0, 0.133826871, 0.00349745743, 2.06358181e-05, 1.33842846e-08)
_TANH_BELOW = (1.0, 0.467160083, 0.02588436, 0.000328851693, 7.79024665e-07)


def _series(terms: Callable[[int], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients, lowest first, of the polynomial that interpolates a power series."""
    exact = np.polynomial.Polynomial([terms(power) for power in range(60)])
    fit = np.polynomial.Chebyshev.interpolate(exact, degree, (low, high))
    return np.real(fit.convert(kind=np.polynomial.Polynomial).coef).tolist()


@functools.cache
def _coefficients() -> dict[str, list[float]]:
    """For each function, the polynomial of what is left after its first, exact, terms."""
    quarter = (math.pi / 4) ** 2
    return {
        "exp": _series(lambda n: 1 / math.factorial(n + 2), -_LN2 / 2, _LN2 / 2, 4),
        "log": _series(lambda n: (-1) ** n / (n + 3), 0.5**0.5 - 1, 2**0.5 - 1, 8),
        "sin": _series(lambda n: -((-1) ** n) / math.factorial(2 * n + 3), 0, quarter, 3),
        "cos": _series(lambda n: -((-1) ** n) / math.factorial(2 * n + 2), 0, quarter, 3),
    }


def _fma(code: Code, x: Reg, y: Reg | float, z: Reg | float) -> Reg:
    return code.intrinsic("fma", x, *(v if isinstance(v, Reg) else number(v, x) for v in (y, z)))


def _with(code: Code, opcode: str, x: Reg, y: float) -> Reg:
    return code.binary(opcode, x, number(y, x))


def _horner(code: Code, x: Reg, coefficients: Sequence[float]) -> Reg:
    total = number(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(code, total, x, coefficient)
    return total


@per_element("exp", "exp2", dtypes="float32")
def exponential(code: Code, op: Op, x: Reg) -> Reg:
    """Computes 2**n * e**rest, for the nearest whole n."""
    unit = _LN2 if op.name == "exp" else 1.0
    can_scale = code.machine.vectors == "AVX-512" and x.width >= code.machine.lanes
    x = _clamped(code, x, 150 * unit) if can_scale else x
    rounded = _fma(code, x, 1 / unit, _ROUNDER)
    n = _with(code, "fsub", rounded, _ROUNDER)
    if op.name == "exp":
        rest = _fma(code, n, _LN2_HIGH - _LN2, _fma(code, n, -_LN2_HIGH, x))
    else:
        rest = _with(code, "fmul", code.binary("fsub", x, n), _LN2)
    power = _horner(code, rest, [1, 1, *_coefficients()["exp"]])
    if can_scale:
        return code.by_register(functools.partial(_scaled, code), power, n)
    exponent = code.binary("shl", code.cast("bitcast", rounded, "i32"), _MANTISSA)
    bits = code.binary("add", code.cast("bitcast", power, "i32"), exponent)
    is_too_small = (
        _with(code, "fcmp ole", x, -126 * unit)
        if op.name == "exp"
        else _with(code, "fcmp olt", x, -126)
    )
    result = code.select(is_too_small, number(0, x), code.cast("bitcast", bits, "float"))
    is_too_large = _with(code, "fcmp uge", x, 128 * unit)  # Or NaN.
    return code.select(is_too_large, _with(code, "fadd", x, math.inf), result)


def _scaled(code: Code, x: Reg, n: Reg) -> Reg:
    """x * 2**n, in one instruction of AVX-512."""
    text = f"call {x.type} @llvm.x86.avx512.mask.scalef.ps.512({x}, {n}, {x}, i16 -1, i32 4)"
    return code.pure(text, "float", x.width, x, n)


def _clamped(code: Code, x: Reg, limit: float) -> Reg:
    """`x`, moved to within `limit` of zero. NaN stays as it is."""
    x = code.select(_with(code, "fcmp olt", x, -limit), number(-limit, x), x)
    return code.select(_with(code, "fcmp ogt", x, limit), number(limit, x), x)


@per_element("tanh")
def hyperbolic_tangent(code: Code, op: Op, x: Reg) -> Reg:
    """A ratio of polynomials. Past its range it is over 1, so the result saturates exactly."""
    x = _clamped(code, x, 10)
    square = code.binary("fmul", x, x)
    above = code.binary("fmul", x, _horner(code, square, _TANH_ABOVE))
    return _clamped(code, code.binary("fdiv", above, _horner(code, square, _TANH_BELOW)), 1)


@per_element("log", dtypes="float32")
def logarithm(code: Code, op: Op, x: Reg) -> Reg:
    """Takes x as 2**n * (1 + f), with 1 + f between the square roots of a half and of 2."""
    bits, root = code.cast("bitcast", x, "i32"), int(np.float32(0.5**0.5).view(np.int32))
    exponent = code.binary("ashr", code.binary("sub", bits, root), _MANTISSA)
    scaled = code.binary("sub", bits, code.binary("shl", exponent, _MANTISSA))
    f = _with(code, "fsub", code.cast("bitcast", scaled, "float"), 1)
    n, series = code.cast("sitofp", exponent, "float"), [-0.5, *_coefficients()["log"]]
    small = _fma(
        code,
        n,
        _LN2 - _LN2_HIGH,
        _fma(code, code.binary("fmul", f, f), _horner(code, f, series), f),
    )
    result = _fma(code, n, _LN2_HIGH, small)
    is_negative = _with(code, "fcmp ole", x, -_LEAST_NORMAL)
    odd = code.select(is_negative, number(math.nan, x), number(-math.inf, x))
    result = code.select(_with(code, "fcmp olt", x, _LEAST_NORMAL), odd, result)
    return code.select(_with(code, "fcmp olt", x, math.inf), result, x)


@per_element("sin", "cos", dtypes="float32")
def sine(code: Code, op: Op, x: Reg) -> Reg:
    wide = code.cast("fpext", x, "double")
    rounded = _fma(code, wide, 2 / math.pi, 1.5 * 2**52)
    turns = _with(code, "fsub", rounded, 1.5 * 2**52)
    reduced = _fma(code, turns, -_HALF_PI_REST, _fma(code, turns, -math.pi / 2, wide))
    rest = code.cast("fptrunc", reduced, "float")
    square = code.binary("fmul", rest, rest)
    cube = code.binary("fmul", square, rest)
    odd = _fma(code, cube, _horner(code, square, _coefficients()["sin"]), rest)
    odd = code.select(_with(code, "fcmp oeq", x, 0), x, odd)
    even = _horner(code, square, [1, *_coefficients()["cos"]])
    quadrant = code.cast("trunc", code.cast("bitcast", rounded, "i64"), "i32")
    if op.name == "cos":  # A cosine is the sine of a quarter turn further on.
        quadrant = code.binary("add", quadrant, 1)
    size = code.cast("bitcast", code.select(code.cast("trunc", quadrant, "i1"), even, odd), "i32")
    sign = code.binary("and", code.binary("shl", quadrant, 30), integer(2**31, "i32"))
    result = code.variable("float", x.width)
    result.set(code.cast("bitcast", code.binary("xor", size, sign), "float"))
    is_moderate = code.every(_with(code, "fcmp ule", code.intrinsic("fabs", x), _LARGEST_ANGLE))
    with code.when(code.negated(is_moderate)):
        result.set(code.impure(f"call {x.type} @llvm.{op.name}({x})", "float", x.width))
    return result.get()


@per_element("floor", "ceil", "fma", "sqrt")
def instruction(code: Code, op: Op, *operands: Reg) -> Reg:
    return code.intrinsic(op.name, *operands)


@per_element("round")
def round_(code: Code, op: Op, x: Reg) -> Reg:
    is_to_even = op.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return code.intrinsic("roundeven" if is_to_even else "round", x)


@per_element(
    *("exp", "exp2", "log", "sin", "cos", "pow"),
    cost=100,
    guard=when(lambda op: op.operands[-1].dtype == op.result.dtype),
)
def library_call(code: Code, op: Op, *operands: Reg) -> Reg:
    return code.intrinsic(op.name, *operands)
