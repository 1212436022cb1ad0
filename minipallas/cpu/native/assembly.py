"""Writes LLVM IR as text. Equal instructions are shared, and so are equal loop nests."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .machines import Machine

# The number of a register or a label. No two in a module have the same.
_NUMBER = re.compile(r"(%[vb]|\nb)(\d+)")


class Reg(NamedTuple):
    """A register or a literal: one element of LLVM's type `kind`, or a vector of `width`.

    `depth` is that of the scope in which it is defined.
    """

    text: str
    kind: str
    width: int = 1
    depth: int = 0

    @property
    def type(self) -> str:
        return type_text(self.kind, self.width)

    @property
    def is_literal(self) -> bool:
        return not self.text.startswith("%")

    def __str__(self) -> str:
        return f"{type_text(self.kind, self.width)} {self.text}"


def type_text(kind: str, width: int) -> str:
    return kind if width == 1 else f"<{width} x {kind}>"


@functools.lru_cache(maxsize=4096)
def integer(number: int, kind: str = "i64") -> Reg:
    """A literal. `number` is wrapped around to the signed range of `kind`."""
    bits = int(kind[1:])
    return Reg(str((number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)), kind)


def truth(holds: bool) -> Reg:
    return integer(holds, "i1")


def integers(numbers: Sequence[int], kind: str) -> Reg:
    return Reg(f"<{', '.join(str(integer(n, kind)) for n in numbers)}>", kind, len(numbers))


@dataclasses.dataclass
class _Scope:
    """A stretch of code that runs as a whole. `known` holds its pure instructions, by text."""

    lines: list[str] = dataclasses.field(default_factory=list)
    known: dict[str, Reg] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Variable:
    """A place on the stack for one register, which LLVM turns back into registers."""

    code: Code
    pointer: Reg
    kind: str
    width: int

    def get(self) -> Reg:
        text = f"load {type_text(self.kind, self.width)}, {self.pointer}"
        return self.code.impure(text, self.kind, self.width)

    def set(self, value: Reg) -> None:
        self.code.line(f"store {self.code.splat(value, self.width)}, {self.pointer}")


class Code:
    """The functions of one module, of which one at a time is being written."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._numbers = itertools.count()
        self._definitions: list[str] = []
        self._nests: dict[str, str] = {}
        self._types: dict[str, str] = {}
        self._scopes: list[_Scope] = []
        self._stack_slots: list[str] = []
        self._nest_depth: int | None = None

    @property
    def depth(self) -> int:
        return len(self._scopes) - 1

    def text(self) -> str:
        return "\n\n".join(self._definitions)

    # Instructions

    def line(self, text: str) -> None:
        self._scopes[-1].lines.append(f"  {text}")

    def impure(self, text: str, kind: str, width: int = 1) -> Reg:
        """Adds an instruction that stays where it is, such as a load."""
        result = self._register(kind, width, self.depth)
        self.line(f"{result.text} = {text}")
        return result

    def pure(self, text: str, kind: str, width: int, *operands: Reg) -> Reg:
        """Adds an instruction that cannot trap, as far out in a nest as its operands allow."""
        floor, depth = 0, self.depth
        if self._nest_depth is not None:
            # A scalar may even leave the nest, whose text is then free of particular offsets.
            is_scalar = width == 1 and all(x.width == 1 for x in operands)
            floor = 0 if is_scalar else self._nest_depth
            outermost = self._nest_depth - 1 if is_scalar else self._nest_depth
            depth = max(outermost, *(x.depth for x in operands))
        for scope in self._scopes[floor:]:
            if text in scope.known:
                return scope.known[text]
        scope = self._scopes[depth]
        result = scope.known[text] = self._register(kind, width, depth)
        scope.lines.append(f"  {result.text} = {text}")
        return result

    def splat(self, x: Reg, width: int) -> Reg:
        if x.width == width:
            return x
        assert x.width == 1
        if x.is_literal:
            return Reg(f"splat ({x})", x.kind, width, x.depth)
        text = f"insertelement {type_text(x.kind, width)} poison, {x}, i32 0"
        first = self.pure(text, x.kind, width, x)
        return self.shuffle(first, first, [0] * width)

    def alike(self, *operands: Reg) -> list[Reg]:
        """The operands, with scalars repeated to the width of any vector among them."""
        width = max(x.width for x in operands)
        return [self.splat(x, width) for x in operands]

    def binary(self, opcode: str, x: Reg, y: Reg | int) -> Reg:
        if opcode == "and" and isinstance(y, Reg) and {x, y} & {truth(True), truth(False)}:
            return y if x == truth(True) or y == truth(False) else x
        x, y = self.alike(x, integer(y, x.kind) if isinstance(y, int) else y)
        kind = "i1" if "cmp" in opcode else x.kind
        return self.pure(f"{opcode} {x}, {y.text}", kind, x.width, x, y)

    def select(self, condition: Reg, if_true: Reg, if_false: Reg) -> Reg:
        x, y, _ = self.alike(if_true, if_false, condition)
        return self.pure(f"select {condition}, {x}, {y}", x.kind, x.width, condition, x, y)

    def cast(self, opcode: str, x: Reg, kind: str, width: int | None = None) -> Reg:
        width = width or x.width
        if (kind, width) == (x.kind, x.width):
            return x
        return self.pure(f"{opcode} {x} to {type_text(kind, width)}", kind, width, x)

    def resize(self, x: Reg, kind: str, signed: bool) -> Reg:
        """An integer in another width."""
        is_longer = int(kind[1:]) > int(x.kind[1:])
        return self.cast(("sext" if signed else "zext") if is_longer else "trunc", x, kind)

    def intrinsic(self, name: str, *operands: Reg, flag: str = "") -> Reg:
        """Calls one of LLVM's functions whose operands and result have one type."""
        x, *_ = alike = self.alike(*operands)
        arguments = ", ".join(filter(None, [*map(str, alike), flag]))
        return self.pure(f"call {x.type} @llvm.{name}({arguments})", x.kind, x.width, *alike)

    def shuffle(self, x: Reg, y: Reg, lanes: Sequence[int]) -> Reg:
        """Picks `lanes` from those of `x` followed by those of `y`."""
        if len(lanes) == 1:
            return self.pure(f"extractelement {x}, i32 {lanes[0]}", x.kind, 1, x)
        text = f"shufflevector {x}, {y}, {integers(lanes, 'i32')}"
        return self.pure(text, x.kind, len(lanes), x, y)

    def by_register(self, function: Callable[..., Reg], *operands: Reg) -> Reg:
        """Applies an instruction that takes just one register of 32-bit lanes to longer vectors."""
        operands, lanes = tuple(self.alike(*operands)), self.machine.lanes
        if (width := operands[0].width) == lanes:
            return function(*operands)
        low, high = (
            self.by_register(function, *(self.shuffle(x, x, half) for x in operands))
            for half in (range(width // 2), range(width // 2, width))
        )
        return self.shuffle(low, high, range(width))

    def negated(self, condition: Reg) -> Reg:
        return self.binary("xor", condition, 1)

    def every(self, conditions: Reg) -> Reg:
        """Whether a condition holds in all lanes."""
        if conditions.width == 1:
            return conditions
        return self.pure(f"call i1 @llvm.vector.reduce.and({conditions})", "i1", 1, conditions)

    def advance(self, pointer: Reg, offset: Reg) -> Reg:
        text = f"getelementptr i8, {pointer}, {offset}"
        return self.pure(text, "ptr", offset.width, pointer, offset)

    def variable(self, kind: str, width: int = 1) -> Variable:
        pointer = self._register("ptr", 1, self.depth)
        self._stack_slots.append(f"  {pointer.text} = alloca {type_text(kind, width)}")
        return Variable(self, pointer, kind, width)

    # Control flow

    @contextlib.contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        with self._scope() as lines:
            yield
        taken, end = self._labels(2)
        self.line(f"br {condition}, label %{taken}, label %{end}")
        self._scopes[-1].lines += [f"{taken}:", *lines, f"  br label %{end}", f"{end}:"]

    @contextlib.contextmanager
    def branch(self, condition: Reg) -> Iterator[list[contextlib.AbstractContextManager[None]]]:
        """Gives a context for the code that runs if `condition` holds, and one for the rest."""
        arms: list[list[str]] = [[], []]

        @contextlib.contextmanager
        def arm(number: int) -> Iterator[None]:
            with self._scope() as arms[number]:
                yield

        yield [arm(0), arm(1)]
        *starts, end = self._labels(3)
        self.line(f"br {condition}, label %{starts[0]}, label %{starts[1]}")
        for start, lines in zip(starts, arms):
            self._scopes[-1].lines += [f"{start}:", *lines, f"  br label %{end}"]
        self._scopes[-1].lines.append(f"{end}:")

    @contextlib.contextmanager
    def loop(self, lower: Reg, upper: Reg) -> Iterator[Reg]:
        """Gives a counter that runs from `lower` up to `upper`, which are signed."""
        with self._scope() as lines:
            counter, following = (self._register(lower.kind, 1, self.depth) for _ in range(2))
            yield counter
        before, body, latch, end = self._labels(4)
        goes_on = self._register("i1", 1, self.depth)
        is_entered = lower.is_literal and upper.is_literal and int(lower.text) < int(upper.text)
        enters = truth(True) if is_entered else self.binary("icmp slt", lower, upper)
        self.line(f"br {enters}, label %{before}, label %{end}")
        self._scopes[-1].lines += [
            f"{before}:\n  br label %{body}\n{body}:",
            f"  {counter.text} = phi {lower.kind} [{lower.text}, %{before}],"
            f" [{following.text}, %{latch}]",
            *lines,
            f"  br label %{latch}\n{latch}:",
            f"  {following.text} = add nsw {counter}, 1",
            f"  {goes_on.text} = icmp slt {following}, {upper.text}",
            f"  br {goes_on}, label %{body}, label %{end}\n{end}:",
        ]

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        """Gives the instruction that ends the loop, for `leave`."""
        start, end = self._labels(2)
        with self._scope() as lines:
            yield f"br label %{end}"
        again = f"  br label %{start}"
        self._scopes[-1].lines += [again, f"{start}:", *lines, again, f"{end}:"]

    def leave(self, jump: str) -> None:
        """Ends the present block with a `br` or a `ret`. What follows in it is never reached."""
        self._scopes[-1].lines += [f"  {jump}", f"{self._labels(1)[0]}:"]

    # Functions

    def define(self, text: str) -> None:
        self._definitions.append(text)

    @contextlib.contextmanager
    def function(self, head: str, *kinds: str) -> Iterator[list[Reg]]:
        """Gives the parameters. `head` is what stands between `define` and them."""
        parameters = [self._register(kind, 1, 0) for kind in kinds]
        self._stack_slots = []
        with self._scope() as lines:
            yield parameters
        self.define(_definition(head, map(str, parameters), [*self._stack_slots, *lines]))

    @contextlib.contextmanager
    def nest(self) -> Iterator[None]:
        """Code that leaves its results in memory. If it has loops, it becomes a function.

        LLVM takes far longer over one large function than over many small ones, and the nests of
        an unrolled kernel are mostly the same.
        """
        if self._nest_depth is not None:
            yield
            return
        outer_slots, self._stack_slots, self._nest_depth = self._stack_slots, [], self.depth + 1
        with self._scope() as lines:
            yield
        slots, self._stack_slots, self._nest_depth = self._stack_slots, outer_slots, None
        if any(" = phi " in line for line in lines):
            self._outline("\n".join([*slots, *lines, "  ret void"]))
        else:
            self._stack_slots += slots
            self._scopes[-1].lines += lines

    def _outline(self, body: str) -> None:
        defined = set(re.findall(r"(%v\d+) = ", body))
        free = [name for name in dict.fromkeys(re.findall(r"%v\d+", body)) if name not in defined]
        arguments = [f"{self._types[name]} {name}" for name in free]
        text = _renumbered(_definition("internal void @nest", arguments, [body]))
        if text not in self._nests:
            self._nests[text] = f"@nest{len(self._nests)}"
            self.define(text.replace("@nest", self._nests[text], 1))
        self.line(f"call void {self._nests[text]}({', '.join(arguments)})")

    @contextlib.contextmanager
    def _scope(self) -> Iterator[list[str]]:
        self._scopes.append(_Scope())
        yield self._scopes[-1].lines
        self._scopes.pop()

    def _register(self, kind: str, width: int, depth: int) -> Reg:
        register = Reg(f"%v{next(self._numbers)}", kind, width, depth)
        self._types[register.text] = register.type
        return register

    def _labels(self, count: int) -> list[str]:
        return [f"b{next(self._numbers)}" for _ in range(count)]


def _renumbered(text: str) -> str:
    """A function with its registers and labels counted from 0, so that equal ones look equal."""
    parts = _NUMBER.split(text)
    numbers = {old: str(new) for new, old in enumerate(dict.fromkeys(parts[2::3]))}
    parts[2::3] = [numbers[old] for old in parts[2::3]]
    return "".join(parts)


def _definition(head: str, parameters: Iterator[str] | Sequence[str], lines: Sequence[str]) -> str:
    return "\n".join([f"define {head}({', '.join(parameters)}) #0 {{", *lines, "}"])
