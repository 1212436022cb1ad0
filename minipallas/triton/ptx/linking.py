"""Turns a module into one list of decoded instructions. Calls are inlined, as nothing recurses."""

from __future__ import annotations

import collections
import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from . import instructions, syntax
from .decoding import Company, Instruction, Reader, Register, Step, Symbol
from .memory import FIRST_GLOBAL, GARBAGE, SHARED_START, Memory, base_of
from .syntax import Function, Label, Scope, Statement, Variable, gap, members
from .types import PRED, TYPES, U32, literal

_ALIGNMENT = 16


@dataclasses.dataclass
class Place:
    """A position in the code, which is known once it has been passed."""

    index: int = -1


@dataclasses.dataclass(frozen=True)
class Code:
    """One instruction. Without a `step` it branches: to `targets[choice]`, or the only target."""

    statement: Statement
    guard: Reader | None
    step: Step | None = None
    company: Company = "none"
    targets: tuple[Place, ...] = ()
    choice: Reader | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """A kernel that is ready to run.

    Attributes:
        registers: what each holds at the start.
        parameters: the offset of each in a thread's local memory.
        constants: the module's own arrays, by window.
    """

    code: list[Code]
    registers: list[np.ndarray]
    parameters: list[int]
    local_bytes: int
    static_shared_bytes: int
    constants: dict[int, Memory]


@dataclasses.dataclass(frozen=True)
class _Names:
    """What is in scope. A family of registers is under its prefix, until one of them is used."""

    symbols: collections.ChainMap[str, Symbol | Variable]
    labels: collections.ChainMap[str, tuple[Place, ...]]
    exit: Place


def link(ptx: str, threads: int) -> Program:
    return _Linker(syntax.parse(ptx), threads).program()


class _Linker:
    def __init__(self, module: syntax.Module, threads: int) -> None:
        self._module, self._threads = module, threads
        self._code: list[Code] = []
        self._registers: list[np.ndarray] = []
        self._constants: dict[int, Memory] = {}
        self._local_bytes = self._shared_bytes = 0
        self._calling: list[Function] = []
        # Shared memory whose size the launch gives comes last.
        variables = sorted(module.variables, key=lambda variable: variable.length is None)
        self._globals = {variable.name: self._declare(variable) for variable in variables}

    def program(self) -> Program:
        entry = self._module.entry
        parameters = {x.name: self._allocate(x) for x in entry.parameters}
        self._inline(entry, parameters)
        return Program(
            self._code,
            self._registers,
            list(parameters.values()),
            self._local_bytes,
            self._shared_bytes,
            self._constants,
        )

    def _declare(self, variable: Variable) -> Symbol | Variable:
        if variable.space != "reg":
            return self._allocate(variable)
        return self._register(variable) if variable.family is None else variable

    def _register(self, variable: Variable) -> Register:
        if variable.type not in TYPES:
            raise gap(f"registers of the type {variable.type}")
        dtype = TYPES[variable.type].raw
        garbage = np.full(self._threads * dtype.itemsize, GARBAGE, np.uint8)
        self._registers.append(garbage != 0 if variable.type == "pred" else garbage.view(dtype))
        return Register(len(self._registers) - 1, dtype)

    def _allocate(self, variable: Variable) -> int:
        type_, length = TYPES[variable.type], variable.length or 0
        size = -(-length * type_.bits // 8 // _ALIGNMENT) * _ALIGNMENT
        if variable.space == "shared":
            self._shared_bytes += size
            return SHARED_START + self._shared_bytes - size
        if variable.space in ("local", "param"):
            self._local_bytes += size
            return self._local_bytes - size
        values = [literal(text, type_) for text in variable.initial]
        if None in values:
            raise gap(f"the initial value of {variable.name}")
        data = np.array(values + [0] * (length - len(values)), type_.raw).view(np.uint8)
        window = FIRST_GLOBAL + len(self._constants)
        self._constants[window] = Memory(variable.name, data, writable=False)
        return base_of(window)

    def _inline(self, function: Function, arguments: Mapping[str, Symbol]) -> None:
        if function in self._calling:
            raise gap(f"the recursion of {function.name}")
        self._calling.append(function)
        symbols = collections.ChainMap[str, Symbol | Variable](dict(arguments), self._globals)
        names = _Names(symbols, collections.ChainMap(), Place())
        self._scope(function.body, names)
        names.exit.index = len(self._code)
        self._calling.pop()

    def _scope(self, scope: Scope, outer: _Names) -> None:
        labels: dict[str, tuple[Place, ...]] = {
            x.name: (Place(),) for x in scope.items if isinstance(x, Label)
        }
        names = _Names(outer.symbols.new_child(), outer.labels.new_child(labels), outer.exit)
        for before, item in zip([None, *scope.items], scope.items):
            if isinstance(item, Variable):
                name = item.name if item.family is None else f"{item.name}<>"
                names.symbols[name] = self._declare(item)
            elif isinstance(item, Label):
                names.labels[item.name][0].index = len(self._code)
            elif isinstance(item, Scope):
                self._scope(item, names)
            elif item.opcode == ".branchtargets" and isinstance(before, Label):
                names.labels[before.name] = tuple(names.labels[x][0] for x in item.operands)
            else:
                self._statement(item, names)

    def _lookup(self, names: _Names, name: str) -> Symbol | None:
        family = re.sub(r"\d+$", "<>", name)
        for symbols in names.symbols.maps:
            declared = symbols.get(family)
            if name not in symbols and isinstance(declared, Variable):
                symbols[name] = self._register(declared)
            if isinstance(found := symbols.get(name), Register | int):
                return found
        return None

    def _statement(self, statement: Statement, names: _Names) -> None:
        instruction = Instruction(statement, lambda x: self._lookup(names, x), self._threads)
        guard = instruction.source(statement.guard, PRED) if statement.guard else None
        opcode, operands = statement.opcode.removesuffix(".uni"), statement.operands
        if opcode == "call":
            self._call(instruction, guard, names)
        elif opcode == "ret" or (opcode == "exit" and len(self._calling) == 1):
            self._code.append(Code(statement, guard, targets=(names.exit,)))
        elif opcode in ("bra", "brx.idx"):
            choice = instruction.source(operands[0], U32) if opcode == "brx.idx" else None
            targets = names.labels[operands[-1]]
            self._code.append(Code(statement, guard, targets=targets, choice=choice))
        else:
            self._code.append(Code(statement, guard, *instruction.decode()))

    def _call(self, instruction: Instruction, guard: Reader | None, names: _Names) -> None:
        statement = instruction.statement
        [name] = (x for x in statement.operands if not x.startswith("("))
        passed = [x for operand in statement.operands if operand != name for x in members(operand)]
        function = self._module.functions.get(name)
        if function is None:
            step = instructions.external_call(instruction, name, passed)
            self._code.append(Code(statement, guard, step))
            return
        after = Place()
        if guard is not None:
            self._code.append(Code(statement, lambda block: ~guard(block), targets=(after,)))
        formal = [x.name for x in (*function.results, *function.parameters)]
        actual = [found for x in passed if (found := self._lookup(names, x)) is not None]
        if len(actual) != len(formal):
            raise instruction.gap()
        self._inline(function, dict(zip(formal, actual)))
        after.index = len(self._code)
