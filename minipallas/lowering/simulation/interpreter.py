"""Turns parsed ops into closures, and runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...core import errors
from ..simulated import MEANINGS
from .parsing import Block, Module, Op
from .taught import taught_step
from .values import Memory, Poison, Tensor

# Runs one op: `step(frame, *operands)`. It returns the op's only result, or a list of them all
# (None if it has none).
Step = Callable[..., Any]
# Prepares one op, once. Whatever depends only on attributes and types belongs here.
Handler = Callable[[Op, "Program"], Step]
# Runs a block on its arguments, and returns the operands of its terminator.
Body = Callable[["Frame", Sequence[Any]], list[Any]]

_TERMINATORS = ("return", ".yield", ".condition")
_CAUSES = {
    Poison.UNWRITTEN: ("memory that was never written", "Write the ref before reading it."),
    Poison.PADDING: ("the part of a block outside its array", "Mask it with jnp.where."),
    Poison.MASKED_OFF: (
        "a masked-off element of a load",
        "Give the load other=..., or mask the value with jnp.where.",
    ),
    Poison.DIVISION: ("an integer division by zero or overflow", "Guard the divisor."),
    Poison.SHIFT: ("a shift by the full width or more", "Keep the shift below the width."),
    Poison.CONVERSION: ("a float that does not fit its integer type", "Clip the value first."),
    Poison.OUT_OF_RANGE: ("an index that is out of range", "Clip or mask the index."),
    Poison.IN_FLIGHT: (
        "the target of a DMA that has not been waited for",
        "Wait for the copy before reading its target.",
    ),
    Poison.OVER_READ: (
        "a read that is out of bounds",
        "Keep the index inside the ref, or discard the value with jnp.where. To see the index, use "
        'pl.force_interpret(..., over_reads="raise").',
    ),
    Poison.RACE: (
        "memory that another program writes, in a race",
        "Programs run in parallel: give each its own elements, or use an atomic.",
    ),
}


class HandlerTable(dict[str, Handler]):
    """Handlers by op name."""

    def handles(self, *names: str) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.update(dict.fromkeys(names, handler))
            return handler

        return register


class Frame:
    """One running function: its values, and whatever state the target passed to `call`."""

    __slots__ = ("state", "values")

    def __init__(self, size: int, state: Any):
        self.values: list[Any] = [None] * size
        self.state = state


class Program:
    """A module ready to run. Building it fails on the first op that has no handler."""

    def __init__(self, module: Module, handlers: Mapping[str, Handler], target: str):
        self.module, self.target = module, target
        self._handlers = handlers
        self._functions = {
            name: self.body(function.regions[0])
            for name, function in module.functions.items()
            if function.regions and function.regions[0]
        }

    def call(self, function: str, arguments: Sequence[Any], state: Any = None) -> list[Any]:
        frame = Frame(self.module.slot_counts[function], state)
        with np.errstate(all="ignore"):  # Overflow and NaN are ordinary results on a chip.
            return self._functions[function](frame, arguments)

    def body(self, block: Block | None) -> Body:
        """Prepares a region. Handlers of ops with regions call this."""
        if block is None:
            return lambda frame, arguments: []
        *ops, terminator = block.ops
        if not terminator.name.endswith(_TERMINATORS):
            raise self.gap(terminator)
        steps = [(self._step(op), op.operands, op.results) for op in ops]
        parameters, returned = block.arguments, terminator.operands

        def run(frame: Frame, arguments: Sequence[Any]) -> list[Any]:
            values = frame.values
            for slot, argument in zip(parameters, arguments, strict=True):
                values[slot] = argument
            for step, operands, results in steps:
                outcome = step(frame, *[values[slot] for slot in operands])
                if type(outcome) is list:
                    for slot, result in zip(results, outcome, strict=True):
                        values[slot] = result
                elif results:
                    values[results[0]] = outcome
            return [values[slot] for slot in returned]

        return run

    def _step(self, op: Op) -> Step:
        try:
            if op.name not in self._handlers:
                raise self.gap(op)
            return self._handlers[op.name](op, self)
        except errors.SimulatorGapError as gap:
            if op.regions or gap.op not in MEANINGS:
                raise
            return taught_step(gap.op, op, self.target)

    def gap(self, op: Op, detail: str = "") -> errors.SimulatorGapError:
        """The error for an op, or a variant of one, that is not modelled."""
        what = f"{op.name} {detail}".strip()
        return errors.SimulatorGapError(target=self.target, op=what, location=op.location)

    def undefined(self, op: Op, problem: str, remedy: str = "") -> errors.UndefinedBehaviorError:
        return errors.UndefinedBehaviorError(
            target=self.target, problem=problem, remedy=remedy, location=op.location
        )

    def defined(self, value: Tensor, op: Op, use: str) -> np.ndarray:
        """The data of a value that decides something, such as "an address" or "a branch"."""
        if value.poison is not None:
            self.reject_poison(value.poison, f"{use}{_line_of(op)}")
        return value.data

    def integer(self, value: Tensor, op: Op, use: str) -> int:
        return int(self.defined(value, op, use))

    def check_result(self, memory: Memory, name: str) -> None:
        """Fails if an undefined value was stored in a result. Untouched elements are allowed."""
        self.reject_poison(memory.computed_poison(), name)

    def reject_poison(self, poison: np.ndarray | None, use: str) -> None:
        """Fails, at the line where the poison began, if any element is poison."""
        if poison is None or not poison.any():
            return
        reason, number = Poison.decode(int(poison[poison != 0].flat[0]))
        cause, remedy = _CAUSES[reason]
        raise errors.UndefinedBehaviorError(
            target=self.target,
            problem=f"{use} depends on {cause}",
            remedy=remedy,
            location=self.module.locations.get(number),
        )


def _line_of(op: Op) -> str:
    return f" on line {op.location.line}" if op.location else ""
