"""The value ops of `pltpu`. Each is defined by a plain JAX function, which any target can use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from ...core import compat
from ...core.dtypes import is_float
from ...core.errors import ArgumentError
from ...core.language.effects import kernel_primitive
from ...core.language.helpers import is_power_of_two
from ...core.language.memory import as_dtype, space_name
from ...core.language.refs import as_view
from ...lowering.expansions.movement import positions, rotate, take_along, value_primitive
from ...lowering.expansions.numerics import Array, as_signed, bit_width, unsigned_dtype
from ...lowering.importer.memory import kernel_op
from ...lowering.importer.walker import imports
from ...lowering.table import TABLE, expand, expansion
from ..bit_arithmetic import remainder


def _refuse(function: str, argument: str, problem: str) -> NoReturn:
    raise ArgumentError(function=f"pltpu.{function}", argument=argument, problem=problem)


def _tpu_primitive(name: str, meaning: Callable[..., Array]) -> Any:
    """A primitive whose meaning is also its expansion on every target that lacks it."""
    TABLE.add(expand(name, meaning))
    return value_primitive(name, meaning)


def _axis(function: str, argument: str, axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        _refuse(function, argument, f"is out of range: {axis} for an array of rank {rank}")
    return axis % rank


def roll_meaning(
    x: Array, *traced: Array, distance: int, axis: int, stride: int, stride_axis: int | None
) -> Array:
    """The shift is the traced operand if there is one. It is less than the axis is long."""
    if not traced and not stride:
        return rotate(x, distance, axis)
    size = np.int32(x.shape[axis])
    shift = traced[0] if traced else np.int32(distance)
    if stride_axis is not None:
        shift = lax.rem(shift + positions(x.shape, stride_axis) * (stride % int(size)), size)
    sources = positions(x.shape, axis) - shift
    return take_along(x, lax.select(sources < 0, sources + size, sources), axis)


roll_p = _tpu_primitive("roll", roll_meaning)


def roll_within(x: Array, shift: Any, axis: int, stride: int = 0, stride_axis: Any = None) -> Array:
    """`roll` for a shift that is known to be at least 0 and less than the axis is long."""
    traced, static = ([], shift) if isinstance(shift, int) else ([shift], 0)
    return roll_p.bind(
        x, *traced, distance=static, axis=axis, stride=stride, stride_axis=stride_axis
    )


def roll(
    x: Array,
    shift: ArrayLike,
    axis: int,
    *,
    stride: int | None = None,
    stride_axis: int | None = None,
) -> Array:
    """`jnp.roll`. With a stride, slice i along `stride_axis` rolls by `shift + i * stride`.

    Args:
        x: an array.
        axis: the one along which it rolls.
    """
    axis = _axis("roll", "axis", axis, x.ndim)
    if (stride is None) != (stride_axis is None):
        _refuse("roll", "stride", "and stride_axis must be given together")
    if stride is not None and stride_axis is not None:
        stride_axis = _axis("roll", "stride_axis", stride_axis, x.ndim)
        if stride < 0 or stride_axis == axis:
            _refuse("roll", "stride", "must be non-negative, and along another axis than the roll")
    if np.ndim(shift) or not jnp.issubdtype(jnp.result_type(shift), jnp.integer):
        _refuse("roll", "shift", "must be one integer")
    size = max(x.shape[axis], 1)
    if not isinstance(shift, compat.Tracer):
        shift = operator.index(shift) % size  # type: ignore[arg-type]
    elif not is_power_of_two(size):
        shift = (shift if shift.dtype.itemsize >= 4 else shift.astype(np.int32)) % size
        shift = shift.astype(np.int32)
    else:
        shift = remainder(shift.astype(np.int32), size)
    return roll_within(x, shift, axis, stride or 0, stride_axis if stride else None)


def bitcast_meaning(x: Array, *, ty: np.dtype, dim: int) -> Array:
    """Neighbours along `dim` make up a wider element, the first in its low bits."""
    width, new_width = bit_width(x.dtype), bit_width(ty)
    if width == new_width:
        return lax.bitcast_convert_type(x, ty)
    bits = lax.bitcast_convert_type(x, unsigned_dtype(x.dtype))
    if width < new_width:
        count, wide = new_width // width, unsigned_dtype(ty)
        words = bits.astype(wide)
        pieces = [lax.slice_in_dim(words, i, None, count, dim) << (i * width) for i in range(count)]
        return lax.bitcast_convert_type(functools.reduce(lax.bitwise_or, pieces), ty)
    pieces = [bits >> shift for shift in range(0, width, new_width)]
    interleaved = lax.collapse(jnp.stack(pieces, dim + 1), dim, dim + 2)
    return lax.bitcast_convert_type(interleaved.astype(unsigned_dtype(ty)), ty)


_bitcast_p = _tpu_primitive("packed_bitcast", bitcast_meaning)


def bitcast(x: Array, ty: DTypeLike, dim: int = -2) -> Array:
    """Reinterprets bits as the TPU packs them: a change of width scales dimension `dim`.

    Args:
        x: an array.
        ty: the new dtype.
        dim: one of the last two.
    """
    ty = as_dtype(ty)
    if np.bool_ in (x.dtype, ty):
        _refuse("bitcast", "x", "cannot be cast to or from bool, which has no bits in a register")
    dim = _axis("bitcast", "dim", dim, x.ndim)
    if dim < x.ndim - 2:
        _refuse("bitcast", "dim", "must be one of the last two dimensions")
    if x.shape[dim] * bit_width(x.dtype) % bit_width(ty):
        _refuse("bitcast", "x", f"has {x.shape[dim]} {x.dtype}s in dimension {dim}: no whole {ty}s")
    if bit_width(ty) == bit_width(x.dtype):
        return lax.bitcast_convert_type(x, ty)
    return _bitcast_p.bind(x, ty=ty, dim=dim)


def reciprocal_meaning(x: Array, **_: Any) -> Array:
    return jnp.ones_like(x) / x


reciprocal_p = _tpu_primitive("reciprocal", reciprocal_meaning)


def reciprocal(x: Array, *, approx: bool = False, full_range: bool = True) -> Array:
    """1 / x. A TPU is faster with `approx`, or if x and the result are finite and not 0.

    Args:
        x: floats.
        approx: allows a less accurate result.
        full_range: False promises that `x` and the result are finite and not 0.
    """
    if not is_float(jnp.result_type(x)):
        _refuse("reciprocal", "x", f"must be a float, not {jnp.result_type(x)}")
    return reciprocal_p.bind(x, approx=approx, full_range=full_range)


def _packing(function: str, unpacked: np.dtype, packed: np.dtype) -> int:
    """How many `packed` elements fit in the place of one `unpacked` one."""
    integers = all(jnp.issubdtype(dtype, jnp.integer) for dtype in (unpacked, packed))
    floats = (unpacked, packed) == (np.float32, jnp.bfloat16)
    if not (floats or (integers and bit_width(packed) <= bit_width(unpacked))):
        problem = f"is {packed}, but {unpacked} packs only into a narrower integer or bfloat16"
        _refuse(function, "packed_dtype", problem)
    return bit_width(unpacked) // bit_width(packed)


def pack_meaning(*xs: Array, packed_dtype: np.dtype) -> Array:
    wide, narrow = unsigned_dtype(xs[0].dtype), unsigned_dtype(packed_dtype)
    fields = [lax.bitcast_convert_type(x.astype(packed_dtype), narrow).astype(wide) for x in xs]
    shifted = (field << (i * bit_width(narrow)) for i, field in enumerate(fields))
    return functools.reduce(lax.bitwise_or, shifted)


_pack_p = _tpu_primitive("pack_elementwise", pack_meaning)


def pack_elementwise(xs: Sequence[Array], *, packed_dtype: DTypeLike) -> Array:
    """Narrows each array and packs them into unsigned words, the first in the low bits.

    Args:
        xs: as many arrays of one type as fit in a word.
        packed_dtype: a narrower integer, or bfloat16 for float32.
    """
    function, packed = "pack_elementwise", as_dtype(packed_dtype)
    if len({(x.shape, x.dtype) for x in xs}) != 1:
        _refuse(function, "xs", "must be arrays of one shape and dtype")
    if len(xs) != (count := _packing(function, xs[0].dtype, packed)):
        _refuse(function, "xs", f"must be {count} arrays to pack as {packed}, not {len(xs)}")
    return _pack_p.bind(*xs, packed_dtype=packed)


def unpack_meaning(
    x: Array, *, index: int, packed_dtype: np.dtype, unpacked_dtype: np.dtype
) -> Array:
    """Integers are sign-extended, whatever their dtype, as the TPU has no unsigned types."""
    bits, width = as_signed(x), bit_width(packed_dtype)
    spare = bit_width(x.dtype) - width
    highest = bits << (spare - index * width)
    if is_float(packed_dtype):
        return lax.bitcast_convert_type(highest & -(2**spare), unpacked_dtype)
    return lax.bitcast_convert_type(highest >> spare, unpacked_dtype)


_unpack_p = _tpu_primitive("unpack_elementwise", unpack_meaning)


def unpack_elementwise(
    x: Array, *, index: int, packed_dtype: DTypeLike, unpacked_dtype: DTypeLike
) -> Array:
    """Widens field number `index` of each word that `pack_elementwise` made.

    Args:
        x: the words.
        packed_dtype, unpacked_dtype: those of a field and of the result.
    """
    function, packed, unpacked = (
        "unpack_elementwise",
        *map(as_dtype, (packed_dtype, unpacked_dtype)),
    )
    if bit_width(x.dtype) != bit_width(unpacked):
        _refuse(function, "x", f"is {x.dtype}, which is not as wide as {unpacked}")
    if not 0 <= index < (count := _packing(function, unpacked, packed)):
        _refuse(function, "index", f"is out of bounds: {index} for {count} fields")
    return _unpack_p.bind(x, index=index, packed_dtype=packed, unpacked_dtype=unpacked)


def stochastic_round_meaning(x: Array, random_bits: Array, *, target_dtype: np.dtype) -> Array:
    """Adds noise to the bits that will be dropped, and drops them."""
    if jnp.issubdtype(target_dtype, jnp.integer):
        noise = (random_bits >> 8).astype(np.int32).astype(np.float32) * 2.0**-24
        return jnp.floor(x + noise).astype(target_dtype)
    dropped = 2 ** (jnp.finfo(np.float32).nmant - jnp.finfo(target_dtype).nmant) - 1
    bits = (as_signed(x) + (as_signed(random_bits) & dropped)) & ~dropped
    dithered = lax.bitcast_convert_type(bits, np.float32)
    return lax.select(lax.is_finite(x), dithered, x).astype(target_dtype)


_stochastic_round_p = _tpu_primitive("stochastic_round", stochastic_round_meaning)


def stochastic_round(x: Array, random_bits: Array, *, target_dtype: DTypeLike) -> Array:
    """Rounds float32 up or down at random, so that the expected result is `x`.

    Args:
        random_bits: 32 for each element.
        target_dtype: a narrower float.
    """
    function, dtype = "stochastic_round", as_dtype(target_dtype)
    if x.dtype != np.float32 or bit_width(dtype) >= 32:
        _refuse(function, "x", f"must go from float32 to a narrower type, not {x.dtype} to {dtype}")
    if (random_bits.shape, random_bits.dtype) != (x.shape, np.uint32):
        _refuse(function, "random_bits", f"must be uint32 of shape {x.shape}")
    return _stochastic_round_p.bind(x, random_bits, target_dtype=dtype)


def repeat(x: Array, repeats: int, axis: int) -> Array:
    """`repeats` copies of `x`, end to end along an axis."""
    return jnp.concatenate([x] * repeats, axis)


_trace_value = kernel_primitive("trace_value")
imports("trace_value")(kernel_op)


@expansion("trace_value")
def skip_tracing(value: Array) -> None:
    """Drops a traced value, since only a TPU has a profile to attach it to."""


def trace_value(label: str, value: ArrayLike) -> None:
    """Attaches a 32-bit scalar to the profile of the kernel.

    Args:
        label: its name in the profile.
        value: the scalar.
    """
    value = jnp.asarray(value)
    if value.shape or value.dtype not in (np.int32, np.float32):
        _refuse("trace_value", "value", "must be one int32 or float32")
    _trace_value([value], label=label)


def annotate(
    ref: Any,
    *,
    no_store: bool = False,
    no_bank_conflict: bool = False,
    no_hazard: bool = False,
    no_hazard_no_deps: bool = False,
) -> Any:
    """Checks promises about how `ref` is accessed, and returns it. They do not reach libtpu.

    Args:
        no_store, no_hazard, no_hazard_no_deps: at most one may be set, and the last two need VMEM.
        no_bank_conflict: may be set with any of them.
    """
    view = as_view(ref, "pltpu.annotate")
    if no_store + no_hazard + no_hazard_no_deps > 1:
        _refuse("annotate", "no_store,", "no_hazard and no_hazard_no_deps exclude each other")
    in_vmem = space_name(jax.typeof(view.ref).memory_space) in ("vmem", "default")
    if (no_hazard or no_hazard_no_deps) and not in_vmem:
        _refuse("annotate", "ref", "must be in VMEM for no_hazard and no_hazard_no_deps")
    return view


def touch(ref: Any) -> None:
    """Marks a ref as used. minipallas never drops a kernel's operands, so that is all it takes.

    Args:
        ref: a ref or a view.
    """
    as_view(ref, "pltpu.touch")
