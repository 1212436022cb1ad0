"""The definition of every op.

An op keeps the name and the parameters of its JAX primitive. Those under "Kernels" and later are
made by the importer or by a pass.
"""

from __future__ import annotations

from typing import Any

from .definition import Definition
from .definition import Trait as T

DEFINITIONS: dict[str, Definition] = {}

# Any op may have these. The importer sets them to None.
SHARDING_PARAMS = ("sharding", "out_sharding")
_FIRST = slice(1)


def names_with(*traits: T) -> tuple[str, ...]:
    """The ops that have any of `traits`."""
    return tuple(name for name, op in DEFINITIONS.items() if not op.traits.isdisjoint(traits))


def _define(
    names: str, operands: str, *traits: T, params: str = "", notes: str = "", **rest: Any
) -> None:
    for name in names.split():
        assert name not in DEFINITIONS
        DEFINITIONS[name] = Definition(
            name,
            tuple(operands.split()),
            frozenset(traits),
            frozenset(params.split()),
            frozenset((*notes.split(), *SHARDING_PARAMS)),
            **rest,
        )


def _elementwise(names: str, operands: str, *traits: T, **rest: Any) -> None:
    _define(names, operands, T.ELEMENTWISE, *traits, **rest)


# Arithmetic

_elementwise("add", "x y", T.MODULAR, T.COMMUTATIVE)
_elementwise("and or xor", "x y", T.MODULAR, T.COMMUTATIVE, T.BITWISE)
_elementwise("not", "x", T.MODULAR, T.BITWISE)
_elementwise("mul", "x y", T.MODULAR, T.COMMUTATIVE, fixed={"out_dtype": None})
_elementwise("sub", "x y", T.MODULAR)
_elementwise("neg square", "x", T.MODULAR)
_elementwise("integer_pow", "x", T.MODULAR, params="y")
_elementwise("div", "x y", T.EXACT, notes="defined")
_elementwise("rem", "x y", T.EXACT, T.JUMPS, notes="defined")
_elementwise("max min", "x y", T.EXACT, T.COMMUTATIVE)
_elementwise("abs", "x", T.EXACT)
_elementwise("sign", "x", T.EXACT, T.JUMPS)
_elementwise("clamp", "low x high", T.EXACT)
_elementwise("eq ne", "x y", T.EXACT, T.COMPARISON, T.COMMUTATIVE)
_elementwise("lt le gt ge", "x y", T.EXACT, T.COMPARISON)
_elementwise("eq_to lt_to le_to", "x y")
_elementwise("shift_left shift_right_arithmetic", "x amount", T.SHIFT)
_elementwise("shift_right_logical", "x amount", T.SHIFT, T.UNSIGNED)
_elementwise("population_count clz", "x", T.UNSIGNED, T.COUNTS_BITS)
_elementwise("mulhi nextafter", "x y", T.FORMAT_BOUND)
_elementwise("select_n", "which *cases", T.MOVES, data=slice(1, None))
_elementwise("threefry2x32", "key0 key1 x0 x1")

# Functions of floats

_elementwise(
    "exp exp2 expm1 log log2 log1p logistic sqrt rsqrt cbrt sin cos tan tanh erfc",
    "x",
    fixed={"accuracy": None},
)
_elementwise(
    """exp2m1 log2p1 sinh cosh asin acos atan asinh acosh atanh sinpi cospi tanpi asinpi acospi
    atanpi erf erf_inv lgamma digamma one_minus_square""",
    "x",
)
_elementwise("floor ceil", "x", T.JUMPS)
_elementwise("is_finite approx_tanh real imag bessel_i0e bessel_i1e", "x")
_elementwise("pow atan2 atan2pi complex igamma igammac igamma_grad_a zeta polygamma", "x y")
_elementwise("fma fmuladd regularized_incomplete_beta", "a b c")
_elementwise("round", "x", T.JUMPS, params="rounding_method")
_elementwise("reciprocal", "x", notes="approx full_range")
_define("polynomial", "x *coefficients", notes="unroll")

# Changes of type

_elementwise("convert_element_type", "x", T.FORMAT_BOUND, params="new_dtype", notes="weak_type")
_elementwise("reduce_precision", "x", T.FORMAT_BOUND, params="exponent_bits mantissa_bits")
_define("bitcast_convert_type", "x", T.FORMAT_BOUND, T.JUMPS, params="new_dtype")
_define("packed_bitcast", "x", T.FORMAT_BOUND, T.JUMPS, params="ty dim")
_define("pack_elementwise", "*parts", T.FORMAT_BOUND, params="packed_dtype")
_define("unpack_elementwise", "x", T.FORMAT_BOUND, params="index packed_dtype unpacked_dtype")
_define("stochastic_round", "x bits", T.FORMAT_BOUND, params="target_dtype")

# Shapes. The dimensions of a broadcast are sorted.

_define("iota", "", T.SPREADS, params="dtype shape dimension")
_define("iota_2x32_shape", "", params="shape")
_define("broadcast_in_dim", "x", T.MOVES, T.SPREADS, params="shape broadcast_dimensions")
_define("reshape", "x", T.MOVES, params="new_sizes", fixed={"dimensions": None})
_define("transpose", "x", T.MOVES, params="permutation")
_define("slice", "x", T.MOVES, params="start_indices limit_indices strides")
_define("rev", "x", T.MOVES, params="dimensions")
_define("pad", "x fill", T.MOVES, params="padding_config")
_define("concatenate", "*parts", T.MOVES, params="dimension")
_define("stack", "*parts", T.MOVES, params="axis")
_define("unstack", "x", T.MOVES, params="axis")
_define("split", "x", T.MOVES, params="sizes axis")
_define("tile", "x", T.MOVES, params="reps")
_define("roll", "x [distance]", T.MOVES, params="axis distance stride stride_axis", data=_FIRST)
_define("take_along", "x indices", T.MOVES, params="axis", data=_FIRST)
_define("dynamic_slice", "x *starts", T.MOVES, T.WINDOW, params="slice_sizes", data=_FIRST)
_define("dynamic_update_slice", "x update *starts", T.MOVES, T.WINDOW, data=slice(2))
_define(  # An element may also be `fill_value`.
    "gather",
    "x indices",
    T.MOVES,
    params="dimension_numbers slice_sizes mode fill_value",
    notes="indices_are_sorted unique_indices",
    data=_FIRST,
)
_define(  # With an `update_jaxpr`, it applies a function.
    "scatter",
    "x indices updates",
    T.REORDERS,
    params="dimension_numbers mode update_jaxpr update_consts",
    notes="indices_are_sorted unique_indices",
    data=slice(0, None, 2),
)
_define(  # The name says what `update_jaxpr` does.
    "scatter-add scatter-sub scatter-mul scatter-min scatter-max",
    "x indices updates",
    T.REORDERS,
    params="dimension_numbers mode",
    notes="indices_are_sorted unique_indices update_jaxpr update_consts",
    data=slice(0, None, 2),
)

# Ops along axes

_ANY_ORDER = {"reduction_order": None}

_define("reduce_sum", "x", T.REDUCTION, T.MODULAR, params="axes", fixed=_ANY_ORDER)
_define("reduce_prod reduce_and reduce_or reduce_xor", "x", T.REDUCTION, params="axes")
_define("reduce_max", "x", T.REDUCTION, T.EXACT, params="axes", fixed=_ANY_ORDER)
_define("reduce_min", "x", T.REDUCTION, T.EXACT, params="axes")
_define("argmax argmin", "x", T.REDUCTION, T.LOCATES, T.EXACT, params="axes index_dtype")
_define(
    "reduce",
    "*arrays_then_initials",
    T.FORMAT_BOUND,
    params="dimensions jaxpr",
    notes="computation",
)
_define("cumsum", "x", T.SCAN, T.MODULAR, params="axis reverse")
_define("cumprod cummax cummin cumlogsumexp", "x", T.SCAN, params="axis reverse")
_define("sort", "*arrays", T.REORDERS, params="dimension num_keys", notes="is_stable")
_define("sort_keys", "*keys", T.REORDERS, params="axis")
_define("top_k", "x", T.REORDERS, params="k axis", notes="is_stable")
_define(
    "approx_top_k",
    "x",
    T.REORDERS,
    params="k reduction_dimension is_max_k",
    notes="recall_target reduction_input_size_override",
    fixed={"aggregate_to_topk": True},
)
_define(
    "dot_general",
    "lhs rhs",
    T.FORMAT_BOUND,
    params="dimension_numbers precision preferred_element_type",
    fixed=_ANY_ORDER,
)
_define(
    "conv_general_dilated",
    "lhs rhs",
    T.FORMAT_BOUND,
    params="window_strides padding lhs_dilation rhs_dilation dimension_numbers "
    "feature_group_count batch_group_count precision preferred_element_type",
)

# Kernels

_define("constant", "", params="value")  # A NumPy array. Chips see only scalars.
_define("undefined", "")  # What a ref held before anything wrote it.
_define("program_id num_programs", "", T.GRID, params="axis")  # The axes that vmap added count.
_define("device_id", "")  # This device's position in the flattened mesh.
_define("multiple_of max_contiguous", "x", T.HINT, notes="values")
_define("copied_size", "size room", params="tile granule")  # Of a pipeline's block.
_define("is_ragged", "size", params="granule")  # Whether a pipeline's store moves more than `size`.
_define("elementwise_inline_asm", "*args", params="asm constraints pack results")

# Control flow. A region may use any value that is defined before it.

# The region is (i, *carry) -> carry. The step is 1, and i is an int32 or an int64.
_define("for", "lower upper *carry", T.LOOP, data=slice(2, None))
# The regions are (*carry) -> bool and (*carry) -> carry.
_define("while", "*carry", T.LOOP)
# One region for each branch. A bool picks (false, true), and an int32 is in range.
_define("cond", "index", T.PICKS_REGION, data=slice(0))
_define("scope", "", T.PICKS_REGION)  # One region. What it allocates ends with it.

# Memory. The strides of an index are positive.

_INDEX = "index masked has_other"
_CACHING = "eviction_policy cache_modifier volatile what"
_READ: Any = {"reads": (0,)}
_WRITE: Any = {"writes": (0,)}
_UPDATE = (T.EFFECT, T.UPDATE)


def _access(names: str, values: str, *traits: T, params: str = "", **rest: Any) -> None:
    operands = f"ref *index {values} [mask] [other]"
    _define(names, operands, T.ACCESS, *traits, params=f"{_INDEX} {params}", notes=_CACHING, **rest)


_define("alloc", "")  # A new ref, which lives until its region ends.
_access("load", "", T.FETCHES, **_READ)
_access("store", "value", T.EFFECT, **_WRITE)
_access("swap", "value", T.EFFECT, T.FETCHES, **_READ, **_WRITE)
_access("addupdate", "value", *_UPDATE, **_READ, **_WRITE)
_access("atomic", "value", *_UPDATE, T.ATOMIC, T.FETCHES, params="kind", **_READ, **_WRITE)
_access("atomic_cas", "expected new", *_UPDATE, T.ATOMIC, T.FETCHES, **_READ, **_WRITE)
_define("ref_index", "ref *index", T.VIEW, params=_INDEX)
_define("ref_reshape ref_bitcast ref_pad", "ref", T.VIEW)
_define("ref_block", "array *indices", T.VIEW, params="block")  # As a `Buffer`'s, with its padding.
_define("ref_transpose", "ref", T.VIEW, params="permutation")

# DMA and semaphores


def _sync(names: str, operands: str, **rest: Any) -> None:
    _define(names, operands, T.SYNC, T.EFFECT, T.STATEFUL, **rest)


_sync(  # With `add`, it also reads `dst`.
    "dma_start",
    "src dst dst_sem [src_sem] [device] [core]",
    params="has_src_sem has_device has_core add",
    notes="priority",
    reads=(0,),
    writes=(1,),
)
_sync("dma_wait", "src dst sem [device] [core]", params="side has_device has_core")
_sync("semaphore_signal", "sem increment [device] [core]", params="has_device has_core")
_sync("semaphore_wait", "sem value", params="decrement")
_sync("semaphore_read", "sem")
_sync("get_barrier_semaphore", "")

# Other effects

_define("prng_seed", "*words", T.EFFECT, T.STATEFUL)
_define("prng_random_bits", "", T.EFFECT, T.STATEFUL)
_define("delay", "nanoseconds", T.EFFECT)
_define("debug_barrier", "", T.EFFECT)
# Each field of `fmt` is the next value. If it has none, the values follow it.
_define("debug_print", "*values", T.EFFECT, params="fmt")
_define("debug_check", "condition", T.EFFECT, params="message enabled")
_define("trace_value", "value", T.EFFECT, params="label")

# Only the CPU's passes make these.

_define("host", "*operands", T.EFFECT, T.STATEFUL, params="fn")
_define(
    "copy_started",
    "sem position count size ref *index",
    T.EFFECT,
    T.COPY_MARK,
    params=f"{_INDEX} writes",
)
_define("copy_waited", "sem position size", T.EFFECT, T.COPY_MARK)
