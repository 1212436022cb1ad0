"""The dtypes in which native code does each op. Any other is widened, or left to XLA."""

from __future__ import annotations

from ...lowering.ir import Trait, names_with
from ...lowering.matrix import CapabilityMatrix, dtype_set

BOOL = dtype_set("bool")
INTEGERS = dtype_set("int8 int16 int32 int64 uint8 uint16 uint32 uint64")
NIBBLES = dtype_set("int4 uint4")
FLOATS = dtype_set("float32 float64")
HALVES = dtype_set("bfloat16 float16")
FLOAT8 = dtype_set("float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e4m3b11fnuz")
EXPONENT_ONLY = dtype_set("float8_e8m0fnu")

_ROWS = {
    INTEGERS | FLOATS: (
        "add sub mul div rem neg abs max min reduce_sum reduce_prod reduce_max reduce_min "
        "cumsum cumprod cummax cummin " + " ".join(names_with(Trait.COMPARISON))
    ),
    INTEGERS | BOOL: "and or xor not reduce_and reduce_or reduce_xor",
    INTEGERS: "shift_left shift_right_logical shift_right_arithmetic population_count clz",
    FLOATS: "floor ceil round sqrt fma exp exp2 log sin cos pow",
    dtype_set("float32"): "tanh",
    dtype_set("uint32"): "threefry2x32",
}

MATRIX = CapabilityMatrix(
    BOOL | INTEGERS | NIBBLES | FLOATS | HALVES | FLOAT8 | EXPONENT_ONLY,
    {row: dtypes for dtypes, rows in _ROWS.items() for row in rows.split()},
)
