"""Triton's elementwise ops, calls into libdevice and ocml, and printing."""

from __future__ import annotations

import re
from math import lgamma
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...lowering import simulation as sim
from ...lowering.simulation import Frame, Op, Program, Step, Tensor, arith, bits, control_flow, math

HANDLERS = sim.HandlerTable()

_TO_NEAREST_EVEN = 1


def _lgamma(x: float) -> float:
    try:
        return lgamma(x)
    except (ValueError, OverflowError):  # At a pole, or beyond float64.
        return np.inf


_FLOAT_FUNCTIONS: dict[str, arith.Function] = {
    **math.FLOAT_FUNCTIONS,
    "fabs": np.abs,
    "fmod": np.fmod,
    "lgamma": np.vectorize(_lgamma, otypes=[np.float64]),
    "rint": np.rint,
    **dict.fromkeys(("pow", "powi", "pown"), np.power),
}
_LIBRARY: dict[str, sim.Handler] = {
    **{name: math.in_float64(function) for name, function in _FLOAT_FUNCTIONS.items()},
    "nextafter": arith.elementwise(np.nextafter, arith.unchanged, arith.unchanged),
    **dict.fromkeys(("abs", "llabs"), math.HANDLERS["math.absi"]),
    **dict.fromkeys(("popc", "popcll"), math.HANDLERS["math.ctpop"]),
    **dict.fromkeys(("clz", "clzll"), math.HANDLERS["math.ctlz"]),
}
# The approximate PTX instructions, each modelled by the function that it approximates.
_INSTRUCTIONS: dict[str, arith.Function] = {
    **{name: _FLOAT_FUNCTIONS[name] for name in ("tanh", "sin", "cos", "sqrt", "rsqrt")},
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
}


@HANDLERS.handles("tt.extern_elementwise")
def _call_library(op: Op, program: Program) -> Step:
    symbol, spelling = op.attributes["symbol"], op.type.element
    patterns = (
        rf"__nv_(\w+){'f' if spelling == 'f32' else ''}",
        rf"__ocml_(\w+)_{spelling}",
        r"__triton_hip_fast_(\w+)f",
    )
    for match in filter(None, (re.fullmatch(pattern, symbol) for pattern in patterns)):
        if match[1] in _LIBRARY:
            return _LIBRARY[match[1]](op, program)
    raise program.gap(op, f"of {symbol} with a result of type {spelling}")


@HANDLERS.handles("tt.elementwise_inline_asm")
def _inline_assembly(op: Op, program: Program) -> Step:
    text = op.attributes["asm_string"].strip()
    if not text and op.type.dtype is None:  # It only hides a pointer's uses from the compiler.
        return lambda frame, pointer: pointer
    if "minipallas.dot_operand" in op.attributes:  # It rounds to TF32, which is not modelled.
        return lambda frame, x: x
    match = re.fullmatch(r"(\w+)\.approx(\.ftz)?\.b?f\d\d(x2)?\s+\$0,\s*\$1;", text)
    if not match or match[1] not in _INSTRUCTIONS:
        raise program.gap(op, f"with the assembly {text[:80]!r}")
    return math.in_float64(_INSTRUCTIONS[match[1]])(op, program)


@HANDLERS.handles("tt.bitcast")
def _bitcast(op: Op, program: Program) -> Step:
    if op.type.dtype is None:  # A pointer's address does not depend on its type.
        return lambda frame, pointer: pointer
    return arith.HANDLERS["arith.bitcast"](op, program)


@HANDLERS.handles("tt.fp_to_fp")
def _convert_float(op: Op, program: Program) -> Step:
    """NVIDIA's conversions to float8 saturate, where JAX's give NaN or infinity."""
    if op.attributes.get("rounding", _TO_NEAREST_EVEN) != _TO_NEAREST_EVEN:
        raise program.gap(op, "with rounding toward zero")
    dtype = op.type.dtype
    limit = float(jnp.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
    convert = arith.elementwise(lambda x: np.clip(x, -limit, limit), sim.widened, bits.rounded)
    return convert(op, program)


@HANDLERS.handles("tt.mulhiui")
def _multiply_high(op: Op, program: Program) -> Step:
    multiply = arith.HANDLERS["arith.mului_extended"](op, program)
    return lambda frame, x, y: multiply(frame, x, y)[1]


HANDLERS["tt.precise_divf"] = arith.HANDLERS["arith.divf"]
HANDLERS["tt.precise_sqrt"] = math.HANDLERS["math.sqrt"]
HANDLERS["tt.assert"] = control_flow.HANDLERS["cf.assert"]


@HANDLERS.handles("tt.print")
def _print(op: Op, program: Program) -> Step:
    """Prints one line per element, as the GPU does."""
    prefix = op.attributes["prefix"].replace("%%", "%")

    def readable(value: Tensor, is_signed: int) -> Any:
        if bits.is_float(value.data.dtype):
            return np.char.mod("%f", sim.widened(value.data))
        return sim.signed(value.data) if is_signed else sim.unsigned(value.data)

    def step(frame: Frame, *operands: Tensor) -> None:
        program_id = f"pid {tuple(frame.state.program_id)}"
        if not operands:
            print(f"{program_id}{prefix}")
        for number, operand in enumerate(operands):
            label = f"(operand {number}) " if len(operands) > 1 else ""
            for index, element in np.ndenumerate(
                readable(operand, op.attributes["isSigned"][number])
            ):
                print(f"{program_id} idx ({', '.join(map(str, index))}){prefix}{label}{element}")

    return step
