"""What an instruction's decoder works with: its modifiers, and its operands as functions."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Literal, TypeVar

import numpy as np

from ...core.errors import SimulatorGapError
from .block import Block
from .memory import LOCAL, SHARED, WINDOW_BITS
from .races import WARP
from .syntax import Statement, gap, members
from .types import PRED, TYPES, U32, U64, Type, literal

Step = Callable[[Block], None]
Reader = Callable[[Block], np.ndarray]
Writer = Callable[[Block, np.ndarray], None]
# Which threads must have reached an instruction before any of them runs it.
Company = Literal["none", "warp", "warpgroup", "block"]
Decoder = TypeVar("Decoder", bound=Callable[["Instruction"], Step])

DECODERS: dict[str, tuple[Callable[[Instruction], Step], Company]] = {}
FLOAT_DECODERS: dict[str, Callable[[Instruction], Step]] = {}

# The window of each state space whose addresses are short. Parameters are kept in local memory.
WINDOWS = {
    **dict.fromkeys(("shared", "shared::cta"), SHARED),
    **dict.fromkeys(("local", "param", "param::entry", "param::func"), LOCAL),
}
SPACES = (*WINDOWS, "global", "const")


def decodes(*opcodes: str, company: Company = "none") -> Callable[[Decoder], Decoder]:
    """Registers a decoder. An opcode may include its first modifiers; the longest match wins."""

    def register(decoder: Decoder) -> Decoder:
        DECODERS.update(dict.fromkeys(opcodes, (decoder, company)))
        return decoder

    return register


def decodes_floats(*opcodes: str) -> Callable[[Decoder], Decoder]:
    """Registers the decoder of `opcodes` for instructions whose type is a float."""

    def register(decoder: Decoder) -> Decoder:
        FLOAT_DECODERS.update(dict.fromkeys(opcodes, decoder))
        return decoder

    return register


@dataclasses.dataclass
class Register:
    """`is_read` is known once the whole kernel has been decoded."""

    slot: int
    dtype: np.dtype
    is_read: bool = False


# A register, or the address of a variable in its state space.
Symbol = Register | int


class Instruction:
    """A decoder takes each modifier that it understands. One that is left over is an error."""

    def __init__(
        self, statement: Statement, lookup: Callable[[str], Symbol | None], threads: int
    ) -> None:
        self.statement, self.operands, self.threads = statement, statement.operands, threads
        self.opcode, *self._modifiers = statement.opcode.split(".")
        self._lookup = lookup

    def decode(self) -> tuple[Step, Company]:
        company: Company
        decoder, company = DECODERS.get(self.opcode, (None, "none"))
        if any(TYPES[x].is_float for x in self._modifiers[-1:] if x in TYPES):
            decoder = FLOAT_DECODERS.get(self.opcode, decoder)
        for count in range(len(self._modifiers), 0, -1):
            if (name := ".".join([self.opcode, *self._modifiers[:count]])) in DECODERS:
                (decoder, company), self.opcode = DECODERS[name], name
                del self._modifiers[:count]
                break
        if decoder is None:
            raise self.gap()
        try:
            step = decoder(self)
        except (IndexError, KeyError, ValueError) as error:  # Other operands or types than known.
            raise self.gap() from error
        if self._modifiers:
            raise self.gap()
        return step, company

    def gap(self, detail: str = "") -> SimulatorGapError:
        what = f"the instruction {self.statement} {detail}"
        return gap(what.strip(), self.statement.location)

    def take(self, *choices: str) -> str | None:
        """The first modifier that is among `choices`."""
        found = next((x for x in self._modifiers if x in choices), None)
        if found is not None:
            self._modifiers.remove(found)
        return found

    def need(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        raise self.gap()

    def take_like(self, pattern: str) -> list[str]:
        found = [x for x in self._modifiers if re.fullmatch(pattern, x)]
        self._modifiers = [x for x in self._modifiers if x not in found]
        return found

    def take_type(self) -> Type:
        return TYPES[self.need(*TYPES)]

    def number(self, operand: str) -> int:
        """An operand that must be a literal."""
        if (bits := literal(operand, U32)) is None:
            raise self.gap(f"with {operand} for a number")
        return bits

    def is_predicate(self, operand: str) -> bool:
        symbol = self._lookup(operand.removeprefix("!"))
        return isinstance(symbol, Register) and symbol.dtype == np.bool_

    def registers(self, vector: str) -> list[Register]:
        return [x for x in map(self._lookup, members(vector)) if isinstance(x, Register)]

    def source(self, operand: str, type_: Type) -> Reader:
        dtype, raw = type_.dtype, type_.raw
        if operand.startswith("!"):
            inverse = self.source(operand[1:], PRED)
            return lambda block: ~inverse(block)
        if operand.startswith("{"):
            parts = members(operand)
            part = TYPES[f"b{type_.bits // len(parts)}"] if len(parts) > 1 else type_
            rows = self.rows(operand, part)
            return lambda block: rows(block).view(dtype).ravel()
        symbol = self._lookup(operand)
        if isinstance(symbol, Register):
            slot, symbol.is_read = symbol.slot, True
            if symbol.dtype == raw:
                return lambda block: block.registers[slot].view(dtype)
            if self.is_predicate(operand) or type_ is PRED:
                raise self.gap(f"with {operand} as {type_.name}")
            return lambda block: block.registers[slot].astype(raw).view(dtype)
        if special := _special_register(operand):
            return lambda block: np.full(block.size, special(block), raw).view(dtype)
        bits = literal(operand, type_) if symbol is None else symbol
        if bits is None:
            raise self.gap(f"with the operand {operand}")
        constant = np.full(self.threads, bits, raw).view(dtype)
        return lambda block: constant

    def destination(self, operand: str, type_: Type) -> Writer:
        """A narrow value is extended to its register."""
        if operand == "_":
            return lambda block, value: None
        if operand.startswith("{"):
            part = TYPES[f"b{type_.bits // len(members(operand))}"]
            return self.row_destination(operand, part)
        register = self._lookup(operand)
        if not isinstance(register, Register):
            raise self.gap(f"with the result {operand}")
        slot, dtype = register.slot, register.dtype
        own = type_.dtype if type_.is_signed and type_.count == 1 else type_.raw

        def write(block: Block, value: np.ndarray) -> None:
            value = value.view(dtype) if dtype == type_.raw else value.view(own).astype(dtype)
            if block.mask is not None:
                value = np.where(block.mask, value, block.registers[slot])
            block.registers[slot] = value

        return write

    def rows(self, vector: str, type_: Type) -> Reader:
        """Reads a vector as a row of elements for each thread."""
        readers = [self.source(member, type_) for member in members(vector)]

        def read(block: Block) -> np.ndarray:
            columns = np.array([reader(block).view(type_.raw) for reader in readers])
            return np.ascontiguousarray(columns.T).view(type_.dtype)

        return read

    def row_destination(self, vector: str, type_: Type) -> Writer:
        writers = [self.destination(member, type_) for member in members(vector)]

        def write(block: Block, rows: np.ndarray) -> None:
            rows = np.ascontiguousarray(rows).view(type_.raw).reshape(block.size, len(writers))
            for writer, column in zip(writers, np.ascontiguousarray(rows.T)):
                writer(block, column)

        return write

    def address(self, operand: str, space: str | None) -> Reader:
        """Reads `[base+offset]` as a generic address."""
        base, _, offset = operand.strip("[]").partition("+")
        window = WINDOWS.get(space or "")
        read = self.source(base, U64 if window is None else U32)
        shift = int(offset or "0", 0)
        if window is None:
            return lambda block: read(block).view(np.int64) + shift
        short, start = np.uint32(shift % 2**32), np.int64(window << WINDOW_BITS)
        return lambda block: (read(block) + short) + start

    def computing(self, function: Callable[..., np.ndarray], result: Type, *types: Type) -> Step:
        """The step of an instruction whose first operand gets a function of the others."""
        write = self.destination(self.operands[0], result)
        readers = [self.source(*pair) for pair in zip(self.operands[1:], types, strict=True)]
        return lambda block: write(block, function(*[read(block) for read in readers]))


def _special_register(name: str) -> Callable[[Block], np.ndarray | int] | None:
    family, _, letter = name.partition(".")
    axis = "xyz".find(letter)
    registers: Mapping[str, Callable[[Block], np.ndarray | int]] = {
        "%tid": lambda block: 0 if axis else block.threads,
        "%ntid": lambda block: 1 if axis else block.size,
        "%ctaid": lambda block: block.index[axis],
        "%nctaid": lambda block: block.dimensions.grid[axis],
        "%clusterid": lambda block: block.index[axis],
        "%laneid": lambda block: block.threads % WARP,
        "%warpid": lambda block: block.threads // WARP,
    }
    return registers.get(family)
