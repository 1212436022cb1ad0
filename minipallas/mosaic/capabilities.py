"""What libtpu compiles on each chip, for every version of it that minipallas supports.

A row is native at any shape that its rule's guard admits. Whatever is missing here is reached
by widening to 32 bits or by an expansion.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core import compat
from ..lowering.ir import Op, Trait, names_with
from ..lowering.matrix import CapabilityMatrix, DTypes, dtype_set
from .chips import ChipVersion, TpuInfo

BOOL = dtype_set("bool")
FLOAT32 = dtype_set("float32")
BFLOAT16 = dtype_set("bfloat16")
INT32 = dtype_set("int32")
INTEGERS_32 = dtype_set("int32 uint32")
INTEGERS_16 = dtype_set("int16 uint16")
INTEGERS_8 = dtype_set("int8 uint8")
INTEGERS_4 = dtype_set("int4 uint4")
INTEGERS_64 = dtype_set("int64 uint64")
INTEGERS = INTEGERS_32 | INTEGERS_16 | INTEGERS_8 | INTEGERS_4
WORDS = FLOAT32 | INTEGERS_32
FLOAT8 = dtype_set("float8_e4m3fn float8_e5m2 float8_e4m3b11fnuz")
FLOAT4 = dtype_set("float4_e2m1fn")
# Mosaic has no type for these. They travel as integers, and are converted in software.
SOFTWARE_FLOATS = dtype_set("float16 float8_e4m3 float8_e3m4 float8_e4m3fnuz float8_e5m2fnuz")
EXPONENT_ONLY = dtype_set("float8_e8m0fnu")
CARRIED_AS_BITS = SOFTWARE_FLOATS | EXPONENT_ONLY
# Narrowing float32 to one of these may change a subnormal number or a NaN, so they move as bits.
NARROW_FLOATS = BFLOAT16 | FLOAT8 | FLOAT4 | CARRIED_AS_BITS

COMPILED_CHIPS = tuple(map(ChipVersion, ("v4", "v5e", "v5p", "v6e", "7x")))
COMPARISONS = names_with(Trait.COMPARISON)
SHIFTS = names_with(Trait.SHIFT)
FLOAT_FUNCTIONS = "exp exp2 log log1p sqrt rsqrt tanh sin cos tan erf floor ceil round".split()


def bits(dtype: Any) -> int:
    """The bits that an element takes in memory, where a bool is a whole word."""
    return 32 if dtype == np.bool_ else compat.itemsize_bits(dtype)


def carrier(dtype: np.dtype) -> np.dtype:
    """The dtype in which Mosaic holds `dtype` in memory."""
    return as_bits(dtype) if dtype == np.bool_ or dtype in CARRIED_AS_BITS else dtype


def as_bits(dtype: np.dtype) -> np.dtype:
    """The signed integer that takes as much memory as `dtype`."""
    return jnp.dtype(f"int{bits(dtype)}")


def by_shape(op: Op) -> tuple[str, Any]:
    """The cell of an elementwise op: scalars have their own unit, and so their own rows."""
    return op.name if op.result.ndim else f"{op.name} (scalar)", op.dtype


def _of_width(dtypes: DTypes, width: int) -> DTypes:
    return frozenset(dtype for dtype in dtypes - BOOL if bits(dtype) == width)


def _elementwise_rows(generation: int) -> dict[str, DTypes]:
    # Older chips have no 16-bit arithmetic, and libtpu widens for them as we would.
    floats = FLOAT32 | BFLOAT16 if generation >= 5 else FLOAT32
    halves = INTEGERS_16 if generation >= 6 else frozenset()
    rows: dict[str, DTypes] = {}

    def add(names: Any, vector: DTypes, scalar: DTypes | None = None) -> None:
        for name in names.split() if isinstance(names, str) else names:
            rows[name] = vector
            rows[f"{name} (scalar)"] = vector & (WORDS | BOOL) if scalar is None else scalar

    add(("add", "sub", "mul", *COMPARISONS), floats | INTEGERS_32 | halves)
    add("div", floats | INTEGERS_32)
    add("rem", WORDS)
    add("max min abs", floats | INT32)
    add("neg", floats)
    add(FLOAT_FUNCTIONS, floats)
    add("atan2", FLOAT32)
    add("pow", FLOAT32, frozenset())
    add("reciprocal", FLOAT32, frozenset())
    add(names_with(Trait.BITWISE), BOOL | INTEGERS_32 | halves)
    add((*SHIFTS, "clz"), INTEGERS_32)
    add("population_count", INTEGERS_32, frozenset())
    return rows


def _movement_rows(generation: int, held: DTypes) -> dict[str, DTypes]:
    # Before v5 there are no masks finer than a word, so packed rows cannot be picked apart.
    packed = _of_width(held, 16) | _of_width(held, 8) if generation >= 5 else frozenset()
    return {
        "select_n": WORDS | packed,
        "select_n (scalar)": WORDS | BOOL,
        "broadcast_in_dim": WORDS | packed,
        "broadcast_in_dim (scalar)": WORDS | BOOL,
        "reshape": WORDS | _of_width(packed, 16),
        "reshape (scalar)": WORDS,
        "slice": WORDS | packed,
        "concatenate": WORDS | packed,
        "transpose": WORDS | packed,
        "iota": INTEGERS_32,
        "roll": WORDS,
        "take_along": WORDS,
        "bitcast_convert_type": held - BOOL,
        "bitcast_convert_type (scalar)": WORDS,
        "packed_bitcast": held - BOOL if generation >= 5 else WORDS | _of_width(held, 16),
        "pack_elementwise": WORDS if generation >= 5 else frozenset(),
        "unpack_elementwise": WORDS if generation >= 5 else frozenset(),
        "reduce_sum": WORDS,
        "reduce_max": FLOAT32 | INT32,
        "reduce_min": FLOAT32 | INT32,
    }


def _conversion_rows(generation: int, narrow_floats: DTypes) -> dict[str, DTypes]:
    """The dtypes in a row are those converted from."""
    to_bfloat16 = FLOAT8 | dtype_set("int8") if generation >= 5 else frozenset()
    return {
        **{f"convert_element_type (to {dtype})": INTEGERS for dtype in INTEGERS},
        **{f"convert_element_type (to {dtype})": FLOAT32 for dtype in narrow_floats},
        "convert_element_type (to bfloat16)": FLOAT32 | to_bfloat16,
        "convert_element_type (to float32)": narrow_floats | INT32,
        "convert_element_type (to int32)": INTEGERS | BOOL | FLOAT32,
        "convert_element_type (to uint32)": INTEGERS | BOOL,
        "stochastic_round": BFLOAT16 if generation >= 5 else frozenset(),
    }


def _dot_rows(generation: int) -> dict[str, DTypes]:
    """A row named after a left operand's dtype holds the right operands that may differ from it."""
    floats = FLOAT32 | BFLOAT16
    quantised: DTypes = frozenset()
    if generation >= 5:
        quantised = dtype_set("float8_e4m3fn float8_e5m2 int8")
    return {
        "dot_general": floats | quantised | (dtype_set("int4") if generation >= 5 else frozenset()),
        "dot_general (float32 by)": BFLOAT16,
        "dot_general (bfloat16 by)": FLOAT32 | quantised,
    }


@functools.cache
def matrix_of(info: TpuInfo) -> CapabilityMatrix:
    generation = info.generation
    narrow_floats = BFLOAT16 | FLOAT8 | (FLOAT4 if generation >= 7 else frozenset())
    held = BOOL | INTEGERS | FLOAT32 | narrow_floats | CARRIED_AS_BITS
    rows = {
        **_elementwise_rows(generation),
        **_movement_rows(generation, held),
        **_conversion_rows(generation, narrow_floats),
        **_dot_rows(generation),
    }
    return CapabilityMatrix(held, dict(sorted(rows.items())), info.chip_version in COMPILED_CHIPS)
