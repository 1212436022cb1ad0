"""The `scf` and `func` dialects, and `cf.assert`."""

from __future__ import annotations

from typing import Any

from ...core import errors
from .bits import unsigned
from .interpreter import Frame, HandlerTable, Program, Step
from .parsing import Op, from_number
from .values import Tensor

HANDLERS = HandlerTable()


@HANDLERS.handles("scf.for")
def _for(op: Op, program: Program) -> Step:
    body = program.body(op.regions[0])
    dtype = op.operand_types[0].dtype
    is_unsigned = "unsignedCmp" in op.attributes

    def bound(value: Tensor) -> int:
        data = program.defined(value, op, "a loop bound")
        return int(unsigned(data) if is_unsigned else data)

    def step(frame: Frame, lower: Tensor, upper: Tensor, stride: Tensor, *initial: Any) -> Any:
        if bound(stride) <= 0:
            raise program.undefined(op, f"a loop has the step {bound(stride)}")
        carry = list(initial)
        for index in range(bound(lower), bound(upper), bound(stride)):
            carry = body(frame, [Tensor(from_number(index, dtype)), *carry])
        return carry

    return step


@HANDLERS.handles("scf.while")
def _while(op: Op, program: Program) -> Step:
    before, after = map(program.body, op.regions)

    def step(frame: Frame, *initial: Any) -> list[Any]:
        condition, *carry = before(frame, initial)
        while program.integer(condition, op, "a loop's condition"):
            condition, *carry = before(frame, after(frame, carry))
        return carry

    return step


@HANDLERS.handles("scf.if")
def _if(op: Op, program: Program) -> Step:
    then, otherwise = map(program.body, op.regions)

    def step(frame: Frame, condition: Tensor) -> list[Any]:
        return (then if program.integer(condition, op, "a branch") else otherwise)(frame, ())

    return step


@HANDLERS.handles("scf.index_switch")
def _switch(op: Op, program: Program) -> Step:
    default, *bodies = map(program.body, op.regions)
    cases = dict(zip(op.attributes["cases"], bodies, strict=True))

    def step(frame: Frame, index: Tensor) -> list[Any]:
        return cases.get(program.integer(index, op, "a branch"), default)(frame, ())

    return step


@HANDLERS.handles("func.call")
def _call(op: Op, program: Program) -> Step:
    return lambda frame, *arguments: program.call(op.attributes["callee"], arguments, frame.state)


@HANDLERS.handles("cf.assert")
def _assert(op: Op, program: Program) -> Step:
    message = op.attributes.get("msg", op.attributes.get("message", ""))

    def step(frame: Frame, condition: Tensor) -> None:
        if not program.defined(condition, op, "a check").all():
            raise errors.FailedCheckError(check="debug_check", detail=message, location=op.location)

    return step
