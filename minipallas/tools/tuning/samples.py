"""The data on which candidates are compared: the caller's, or made up where that tells nothing."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core import compat
from ...core.dtypes import has_tangent, is_key
from ...lowering.analysis.footprints import Footprints
from ...lowering.calls import Call
from ...lowering.cost import as_written
from ...lowering.ir import ArrayType, ChoiceOp, IndexedOp, LoopOp, Op, Value
from ...transforms.reverse.flow import Flow


class Draw(enum.Enum):
    """How data is made up. The others are for integers, and for functions that give NaNs."""

    WIDE = "normal floats, and integers up to the longest axis"
    FULL = "normal floats, and integers that equal the longest axis, as a full length does"
    GENTLE = "floats between 0 and 1, and integers that are 0 or 1"


def has_no_value(array: Any) -> bool:
    return isinstance(array, compat.Tracer | jax.ShapeDtypeStruct)


def type_of(array: Any) -> Any:
    """What stands for an array in a trace. It keeps a weak type and an explicit sharding."""
    if not isinstance(array, jax.Array):
        return jax.ShapeDtypeStruct(array.shape, array.dtype)
    aval = jax.typeof(array)
    sharding = aval.sharding if any(aval.sharding.spec) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def is_integer(array: Any) -> bool:
    return not has_tangent(array) and not is_key(array.dtype)


class Sample:
    """Gives a value to each array and ref that a trial takes, the same one for every candidate.

    Args:
        longest: the longest axis of any array.
        keeps_integers: whether the caller's integers stay even if they are all the same.
    """

    def __init__(self, draw: Draw, longest: int, keeps_integers: bool) -> None:
        self._draw, self._longest, self._keeps_integers = draw, longest, keeps_integers
        self._values: dict[tuple[int, int], tuple[Any, Any]] = {}
        self.is_made_up = self.has_made_up_integers = False

    def value_of(self, source: Any, is_argument: bool, repeats: int = 0) -> Any:
        """What a function closes over is kept if it has a value, since it may be a constant.

        `repeats` counts the earlier arguments that are the same object as `source`.
        """
        key = id(source), repeats
        if key not in self._values:
            value = _contents(source)
            if has_no_value(value) or (is_argument and self._tells_nothing(value, repeats > 0)):
                value, self.is_made_up = self._made_up(value, len(self._values)), True
                self.has_made_up_integers |= is_integer(value)
            self._values[key] = source, value  # The source is held, so its id is its own.
        return self._values[key][1]

    def _tells_nothing(self, array: Any, is_repeated: bool) -> bool:
        """Whether it would hide a mix-up: its elements are all equal, or it was passed before."""
        if is_key(array.dtype) or (is_integer(array) and self._keeps_integers):
            return False
        values = np.asarray(array)
        return is_repeated or (array.size > 1 and bool(np.all(values == values.flat[0])))

    def _made_up(self, like: Any, seed: int) -> Any:
        rng, is_wide = np.random.default_rng(seed), self._draw is not Draw.GENTLE
        if is_key(like.dtype):
            return jax.random.split(
                jax.random.key(seed, impl=compat.key_impl(like.dtype)), like.shape
            )
        if is_integer(like):
            most = 1 if like.dtype == bool or not is_wide else jnp.iinfo(like.dtype).max
            highest = min(most, max(self._longest - 1, 1))
            numbers = rng.integers(0, highest, like.shape, endpoint=True)
            if self._draw is Draw.FULL:
                numbers = np.full(like.shape, min(most, self._longest))
        elif is_wide:
            numbers = rng.standard_normal(like.shape, np.float32)
        else:
            numbers = 0.1 + 0.8 * rng.random(like.shape, np.float32)
        return np.asarray(numbers).astype(like.dtype)


def _contents(source: Any) -> Any:
    """An array, or the type of one that has no value yet."""
    if isinstance(source, compat.Tracer):
        return jax.ShapeDtypeStruct(source.shape, source.dtype)
    return source[...] if isinstance(source, jax.Ref) else source


def steering_operands(call: Call) -> set[int]:
    """The positions of the integer operands that decide a call's grid, branches or indices."""
    kernel, bounds = as_written(call.launch), call.launch.num_dynamic_bounds
    flow = Flow(Footprints(kernel))
    deciding = {value for op in kernel.body.walk() for value in _deciders(op)}
    deciding.update(*(buffer.index_map.refs_read() for buffer in kernel.buffers))
    return {*range(bounds)} | {
        bounds + position
        for position, buffer in enumerate(kernel.operands[: len(call.launch.inputs)])
        if is_integer(buffer.ref) and not deciding.isdisjoint(flow.reached_from([buffer.ref]))
    }


def has_narrow_floats(call: Call) -> bool:
    """Whether a kernel computes with floats of under 32 bits, whatever its operands are."""
    values = (x for op in as_written(call.launch).body.walk() for x in op.results)
    return any(isinstance(x.type, ArrayType) and is_narrow_float(x) for x in values)


def is_narrow_float(array: Any) -> bool:
    return has_tangent(array) and array.dtype.itemsize < 4


def _deciders(op: Op) -> Iterable[Value]:
    if isinstance(op, IndexedOp):
        return op.access.index.flatten()[1]
    return op.deciders if isinstance(op, LoopOp | ChoiceOp) else ()
