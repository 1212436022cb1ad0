"""A program's constants and its place in the grid, its hints, and effects that use no ref."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..definition import DEFINITIONS, Definition
from ..definition import Trait as T
from ..nodes import Op, Value, parameter
from .registry import OPAQUE, aligned, define
from .requirements import FLAG, INT32, require, require_arrays, require_result, require_same


class ConstantOp(Op):
    """A constant, whose `value` is a NumPy array. Chips see only scalar ones."""

    __slots__ = ()
    value: np.ndarray = parameter("value")


class GridOp(Op):
    """Asks about the grid's `axis`. The axes that `vmap` added count."""

    __slots__ = ()
    axis: int = parameter("axis")


class ProgramIdOp(GridOp):
    __slots__ = ()


class NumProgramsOp(GridOp):
    __slots__ = ()


class DeviceIdOp(Op):
    """Gives this device's position in the flattened mesh."""

    __slots__ = ()


class HintOp(Op):
    """Returns its `operand`, and promises the compiler something about it."""

    __slots__ = ()
    values: tuple[int, ...] = parameter("values")


class MultipleOfOp(HintOp):
    """In an array, the promise is only about the first of each run of consecutive integers."""

    __slots__ = ()


class BarrierOp(Op):
    """Makes each thread's earlier accesses visible to the other threads of its program."""

    __slots__ = ()


class SubcoreBarrierOp(Op):
    """Waits until all the programs along the grid's last axis have come here."""

    __slots__ = ()


class SubcoreTurnOp(Op):
    """Tells the race checks that what follows is done by the subcore whose number it is given."""

    __slots__ = ()


class PrintOp(Op):
    """Each field of its `template` is the next operand. If it has none, the operands follow it."""

    __slots__ = ()
    template: str = parameter("fmt")


class GeneratorOp(Op):
    """Seeds the chip's own random number generator, or draws bits from it."""

    __slots__ = ()


class HostOp(Op):
    """Calls `function` on NumPy arrays. Only passes make these."""

    __slots__ = ()
    function: Any = parameter("fn")


class ForeignOp(Op):
    """A user's own primitive, or one of JAX's that only XLA compiles. It may do anything."""

    __slots__ = ()

    @property
    def reads(self) -> tuple[Value, ...]:
        return tuple(operand for operand in self.operands if operand.is_ref)

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.reads


def _check_constant(op: ConstantOp) -> None:
    value = op.value
    require(isinstance(value, np.ndarray), "its value is no NumPy array")
    require_result(op, value.shape, value.dtype)
    if op.result.facts and value.size:
        low, high = op.result.facts.bounds
        require(low <= int(value.min()) and int(value.max()) <= high, "it is out of its bounds")


def _gives_an_array(op: Op) -> None:
    require_arrays(op)
    require_same("the number of results", len(op.results), 1)


def _gives_nothing(op: Op) -> None:
    require_arrays(op)
    require(not op.results, "it has a result")


def _check_condition(op: Op) -> None:
    _gives_nothing(op)
    require_same("its condition", op.operand.type, FLAG)


def _define(names: str, operands: str, *traits: T, **fields: Any) -> None:
    define(names, operands, *traits, **{**OPAQUE, **fields})


_position = functools.partial(_define, check=lambda op: require_result(op, (), INT32))
_hint = functools.partial(
    _define,
    notes="values",
    check=lambda op: require_result(op, op.operand.shape),
    dimensions=aligned,
)
_effect = functools.partial(_define, check=_gives_nothing)

_define("constant", "", op_class=ConstantOp, params="value", check=_check_constant)
_define("undefined", "", check=_gives_an_array)  # What a ref held before anything wrote it.
_position("program_id", "", op_class=ProgramIdOp, params="axis")
_position("num_programs", "", op_class=NumProgramsOp, params="axis")
_position("device_id", "", op_class=DeviceIdOp)
_hint("multiple_of", "x", op_class=MultipleOfOp)
_hint("max_contiguous", "x", op_class=HintOp)
# How much of a pipeline's block is copied, and whether its store moves more than `size`.
_define("copied_size", "size room", params="tile granule", check=_gives_an_array)
_define("is_ragged", "size", params="granule", check=_gives_an_array)

_effect("prng_seed", "*words", T.EFFECT, T.STATEFUL, op_class=GeneratorOp)
_define("prng_random_bits", "", T.EFFECT, T.STATEFUL, op_class=GeneratorOp, check=_gives_an_array)
_effect("delay", "nanoseconds", T.EFFECT)
_effect("debug_barrier", "", T.EFFECT, op_class=BarrierOp)
_effect("subcore_barrier", "", T.EFFECT, op_class=SubcoreBarrierOp)
_effect("subcore_turn", "subcore", T.EFFECT, op_class=SubcoreTurnOp)
_effect("debug_print", "*values", T.EFFECT, op_class=PrintOp, params="fmt")
_effect(
    "debug_check",
    "condition",
    T.EFFECT,
    params="message enabled",
    notes="optional",
    check=_check_condition,
)
_effect("trace_value", "value", T.EFFECT, params="label")
_define(
    "host", "*operands", T.EFFECT, T.STATEFUL, op_class=HostOp, params="fn", check=require_arrays
)

_NONE: frozenset[Any] = frozenset()
DEFINITIONS.foreign = Definition(
    "foreign", ForeignOp, ("*operands",), _NONE, _NONE, _NONE, check=lambda op: None, **OPAQUE
)
