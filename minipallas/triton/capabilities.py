"""What Triton's compiler does natively on each generation of GPU."""

from __future__ import annotations

import functools

import numpy as np

from ..lowering.ir import Trait, names_with
from ..lowering.matrix import CapabilityMatrix, DTypes, dtype_set

BOOL = dtype_set("bool")
# These live in 8-bit registers, and are widened for all arithmetic.
NIBBLES = dtype_set("int4 uint4")
FLOAT4 = dtype_set("float4_e2m1fn")
FOUR_BITS = NIBBLES | FLOAT4
WORDS = dtype_set("int32 uint32 int64 uint64")
INTEGERS = dtype_set("int8 uint8 int16 uint16") | WORDS
# Triton has types for these two. The other 8-bit floats are moved as bytes.
FLOAT8 = dtype_set("float8_e4m3fn float8_e5m2")
OPAQUE_FLOAT8 = dtype_set(
    "float8_e4m3 float8_e3m4 float8_e4m3fnuz float8_e5m2fnuz float8_e4m3b11fnuz"
)
EXPONENT_ONLY = dtype_set("float8_e8m0fnu")
OPAQUE_FLOATS = OPAQUE_FLOAT8 | EXPONENT_ONLY | FLOAT4
HALVES = dtype_set("float16 bfloat16")
FULL_FLOATS = dtype_set("float32 float64")
FLOATS = HALVES | FULL_FLOATS
NUMBERS = INTEGERS | FLOATS
DTYPES = BOOL | NIBBLES | NUMBERS | FLOAT8 | OPAQUE_FLOATS

LIBRARY_OPS = (
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "cbrt", "pow"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "lgamma"),
    *("floor", "ceil", "round", "nextafter"),
)
MOST_ELEMENTS = 1 << 20
REGISTERS = 1 << 16  # Of 32 bits each, for all the threads of a program.
# About one for each multiprocessor: an A100 has 108, and an H100 132.
ENOUGH_PROGRAMS = 100
ROCM = 0  # In place of a compute capability.
# The generations on which the tests hold every cell against the compilers.
COMPILED = (75, 80, 90, 100, 120)
OLDEST = 75


def shared_memory(capability: int) -> int:
    """The bytes of shared memory that one program may use."""
    kibibytes = {ROCM: 64, 75: 64, 80: 163, 87: 163, 90: 227}.get(capability, 99)
    return 1024 * (227 if 100 <= capability < 120 else kibibytes)


def cast_row(source: np.dtype) -> str:
    return f"convert_element_type (from {source})"


def _casts(float8: DTypes, is_rocm: bool) -> dict[str, DTypes]:
    integers = INTEGERS | NIBBLES
    # On ROCm, a conversion between 16 and 64 bits has to go by way of float32.
    halves_to_float64 = frozenset() if is_rocm else HALVES
    rows = {cast_row(source): integers | FULL_FLOATS for source in integers | BOOL}
    rows |= {cast_row(source): dtype_set("float32") for source in HALVES | float8}
    rows |= {cast_row(source): FULL_FLOATS for source in halves_to_float64}
    rows[cast_row(np.dtype("float32"))] = integers | FLOATS | float8
    rows[cast_row(np.dtype("float64"))] = integers | FULL_FLOATS | halves_to_float64
    return rows


def has_tensor_cores(capability: int) -> bool:
    """A T4 has some, but Triton does not use them."""
    return capability == ROCM or capability >= 80


def _ops(trait: Trait) -> str:
    return " ".join(names_with(trait))


@functools.cache
def matrix(capability: int) -> CapabilityMatrix:
    float8 = FLOAT8 if capability >= 89 else frozenset()
    bfloat16 = dtype_set("bfloat16") if capability >= 90 else frozenset()
    narrow_dots = HALVES | float8 | dtype_set("int8") if has_tensor_cores(capability) else set()
    integer_dots = dtype_set("int32 int64") if capability != ROCM else set()
    groups = {
        "add sub mul neg max min": NUMBERS,
        "abs": FLOATS | dtype_set("int8 int16 int32 int64"),
        _ops(Trait.COMPARISON): NUMBERS | BOOL,
        _ops(Trait.BITWISE): INTEGERS | BOOL,
        _ops(Trait.SHIFT): INTEGERS,
        "div rem": INTEGERS | FULL_FLOATS,
        "population_count clz": WORDS if capability != ROCM else frozenset(),
        " ".join((*LIBRARY_OPS, "fma")): FULL_FLOATS,
        "approx_tanh": dtype_set("float32 float16") | bfloat16
        if capability != ROCM
        else frozenset(),
        "iota": INTEGERS,
        "take_along": DTYPES - BOOL,
        "reduce_sum reduce_prod cumsum cumprod": INTEGERS | FULL_FLOATS,
        "reduce_max reduce_min cummax cummin": NUMBERS,
        "reduce_and reduce_or reduce_xor": INTEGERS,
        "dot_general": FULL_FLOATS | integer_dots | narrow_dots,
        "debug_print": WORDS | FULL_FLOATS,
        "atomic_cas": WORDS | FULL_FLOATS,
    }
    rows = {op: dtypes for ops, dtypes in groups.items() for op in ops.split()}
    rows["atomic (add)"] = WORDS | FULL_FLOATS | dtype_set("float16") | bfloat16
    rows |= {f"atomic ({kind})": WORDS | FULL_FLOATS for kind in ("max", "min", "xchg")}
    rows |= {f"atomic ({kind})": WORDS for kind in ("and", "or", "xor")}
    rows |= _casts(float8, capability == ROCM)
    return CapabilityMatrix(DTYPES, rows, compiled=capability in (*COMPILED, ROCM))
