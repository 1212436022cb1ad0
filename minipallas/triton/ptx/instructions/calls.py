"""The functions that CUDA's driver provides: printing, and failed assertions."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from ....core.errors import FailedCheckError
from ....core.location import Location
from ..block import Block, undefined
from ..decoding import Instruction, Step, decodes
from ..memory import WINDOW_BITS, base_of

_FIELD = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(h{0,2}|l{1,2})([diuxXfegcsp%])")


def external_call(op: Instruction, name: str, passed: Sequence[str]) -> Step:
    """`passed` are the parameters that hold its result, if it has one, and its arguments."""
    if name not in ("vprintf", "__assertfail"):
        raise op.gap(f"to {name}")
    places = [op.address(parameter, "param") for parameter in passed]

    def step(block: Block) -> None:
        for thread in block.active:
            caller = _Caller(op, block, int(thread))
            addresses = [int(place(block)[thread]) for place in places]
            if name == "vprintf":
                caller.print(*(caller.read(address, "i8") for address in addresses[1:]))
            else:
                caller.fail(*addresses[:3])

    return step


class _Caller:
    """One thread's view of memory."""

    def __init__(self, op: Instruction, block: Block, thread: int) -> None:
        self._op, self._block, self._thread = op, block, thread

    def read(self, address: int, dtype: str) -> int:
        size, by = np.dtype(dtype).itemsize, np.array([self._thread])
        return (
            self._block.load(self._op.statement, np.array([address]), size, by).view(dtype).item()
        )

    def text(self, address: int) -> str:
        window = address >> WINDOW_BITS
        data = self._block.memories[window].data[address - base_of(window) :]
        return data.tobytes().partition(b"\0")[0].decode(errors="replace")

    def print(self, template: int, arguments: int) -> None:
        def fill(field: re.Match[str]) -> str:
            nonlocal arguments
            flags, length, letter = field.groups()
            if letter == "%":
                return letter
            size = 8 if "l" in length or letter in "fegsp" else 4
            kind = "f" if letter in "feg" else "i" if letter in "di" else "u"
            arguments += -arguments % size + size
            value = self.read(arguments - size, f"{kind}{size}")
            conversion = "%#x" if letter == "p" else f"%{flags}{letter}"
            return conversion % (self.text(value) if letter == "s" else value)

        print(_FIELD.sub(fill, self.text(template)), end="", flush=True)

    def fail(self, message: int, file: int, line: int) -> None:
        path, number = self.text(self.read(file, "i8")), self.read(line, "i4")
        raise FailedCheckError(
            check="a debug_check",
            detail=self.text(self.read(message, "i8")),
            location=Location(path, number, "") if number else None,
        )


@decodes("trap")
def _trap(op: Instruction) -> Step:
    def step(block: Block) -> None:
        problem = f"program {block.index} reaches {op.statement}, which stops the GPU"
        raise undefined(problem, "Please report this kernel.", op.statement.location)

    return step
