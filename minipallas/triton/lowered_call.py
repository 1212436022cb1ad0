"""A Triton kernel's custom call, read back from a lowered module for the tools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..lowering.custom_calls import walk
from . import simulator
from .bindings import ir, new_context
from .compilers import Request
from .compilers.xla import read_call


class TritonCall:
    def __init__(self, op: Any) -> None:
        self._call = read_call(op)

    def op_names(self) -> list[str]:
        with new_context():
            module = ir.Module.parse(self._call.payload.text)
            return [op.name for op in walk(module.operation)][1:]

    def simulator(self, results: Sequence[Any], compiled_for: Any) -> Callable[..., list[Any]]:
        call = self._call
        if compiled_for is None or compiled_for.is_rocm:
            return lambda *arrays: simulator.run(call.payload, arrays, results, dict(call.aliases))
        from .ptx.call import runner

        return runner(Request(call, compiled_for))
