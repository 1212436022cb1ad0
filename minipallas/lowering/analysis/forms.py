"""Gives each integer value a `Linear` form, so that equal indices and conditions look equal."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..ir import Kernel, Op, Trait, Value
from ..ir.indexing import Access, all_written
from . import intervals
from .arithmetic import BOOL, IntType, int_type, truncated
from .assumptions import Assumptions
from .integers import bounds_of, grid_index_facts, is_arithmetic
from .linear import Atom, Axis, Computed, Division, Lane, Linear, Opaque

# A value whose form would be larger is opaque. That bounds time, and the depth of recursion.
_DEEPEST, _MOST_TERMS = 32, 32
_ZERO, _ONE = Linear(0), Linear(1)
_KEEPS_LANES = ("broadcast_in_dim", "reshape", "transpose")


class Forms:
    """The forms of one kernel's values, found when they are first asked for.

    With `shallow`, whatever is not a sum is opaque, so that a pass can build any form again.
    """

    def __init__(self, kernel: Kernel, shallow: bool = False) -> None:
        self._kernel, self._shallow = kernel, shallow
        self._forms: dict[Value, Linear] = {}
        self._atoms: dict[Hashable, Any] = {}

    def of(self, value: Value | int) -> Linear:
        if isinstance(value, int):
            return Linear(value)
        pending = [value]
        while pending:
            if (top := pending[-1]) in self._forms:
                pending.pop()
                continue
            sources = self._sources(top)
            if missing := [x for x in sources or () if x not in self._forms]:
                pending += missing
                continue
            form = None if sources is None else self._derive(top, [self._forms[x] for x in sources])
            self._forms[top] = form if form is not None and self._is_usable(form) else _opaque(top)
        return self._forms[value]

    def axis(self, number: int) -> Axis:
        return Axis(number, grid_index_facts(self._kernel.grid[number].size).bounds)

    def is_negative(self, form: Linear) -> Linear:
        """1 where `form` is under 0, and otherwise 0."""
        if (opposite := self._atoms.get(("lt", (form * -1 - 1, _ZERO), BOOL))) is not None:
            return _ONE - Linear.of(opposite)
        return self._computed("lt", (form, _ZERO), BOOL)

    def _is_zero(self, form: Linear) -> Linear:
        low, high = form.bounds
        if low == 0 or high == 0:  # Then `i == 0`, `i > 0` and `i < 1` share their atom.
            return self.is_negative((form if low == 0 else form * -1) - 1)
        known = ("eq", (form * -1, _ZERO), BOOL) in self._atoms
        return self._computed("eq", (form * -1 if known else form, _ZERO), BOOL)

    def _is_usable(self, form: Linear) -> bool:
        deepest = 0 if self._shallow else _DEEPEST
        return len(form.terms) <= _MOST_TERMS and all(x.depth <= deepest for x in form.terms)

    def _intern(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._atoms:
            self._atoms[key] = make()
        return self._atoms[key]

    # From ops to forms

    def _sources(self, value: Value) -> Sequence[Value] | None:
        """The values from whose forms that of `value` follows. None if it is opaque."""
        op = value.producer
        low, high = bounds_of(value)
        if op is None or low == high or not value.size:
            return None
        if op.name in ("cond", "scope"):
            position = op.results.index(value)
            inner = [*op.operands, *(region.results[position] for region in op.regions)]
            return None if self._shallow else inner
        if op.name == "load":
            return op.operands[1:] if self._reads_a_constant(op) else None
        if op.name in ("program_id", "num_programs", "device_id", "iota") or is_arithmetic(op):
            return op.operands
        passes_on = op.name in ("convert_element_type", *_KEEPS_LANES) or op.has(Trait.HINT)
        return op.operands if passes_on and int_type(op.operands[0].dtype) else None

    @functools.cached_property
    def _constant_refs(self) -> set[Value]:
        kernel = self._kernel
        aliased = {source.ref for source, _ in kernel.aliases}
        return {buffer.ref for buffer in kernel.operands} - aliased - all_written(kernel.body)

    def _reads_a_constant(self, load: Op) -> bool:
        is_plain = not (self._shallow or load.effectful or load.result.ndim)
        return is_plain and load.operands[0] in self._constant_refs and not Access.of(load).mask

    def _derive(self, value: Value, args: list[Linear]) -> Linear | None:
        op, type_ = value.producer, int_type(value.dtype)
        assert op is not None and type_ is not None
        if op.name == "program_id":
            return Linear.of(self.axis(op.params["axis"]))
        if op.name == "iota":
            axis = op.params["dimension"]
            return self._wrapped(Linear.of(Lane(axis, (0, value.shape[axis] - 1))), type_)
        if op.name in ("load", "num_programs", "device_id"):
            key = op.name, op.operands[:1], op.params.get("index"), op.params.get("axis"), *args
            return None if self._shallow else self._intern(key, lambda: _opaque(value))
        if op.name in _KEEPS_LANES:
            return _with_moved_lanes(op, args[0])
        if op.name == "scope" or op.has(Trait.HINT):
            return args[0]
        if op.name == "convert_element_type":
            return _ONE - self._is_zero(args[0]) if type_ == BOOL else self._wrapped(args[0], type_)
        if op.has(Trait.COMPARISON):
            return self._comparison(op.name, args[0] - args[1])
        name = "select_n" if op.name == "cond" else op.name
        if (exact := self._exact(name, args, type_)) is not None:
            return self._wrapped(exact, type_)
        if (name, type_) == ("and", BOOL) and not Assumptions().given((x, 1) for x in args):
            return _ZERO  # As in the sign fix of a `//` whose operands are not negative.
        if op.has(Trait.COMMUTATIVE) and (name, tuple(args[::-1]), type_) in self._atoms:
            args.reverse()
        return self._computed(name, tuple(args), type_)

    def _comparison(self, name: str, difference: Linear) -> Linear:
        if name in ("eq", "ne"):
            holds = self._is_zero(difference)
        else:
            holds = self.is_negative(difference if name in ("lt", "ge") else difference * -1)
        return _ONE - holds if name in ("ne", "ge", "le") else holds

    def _exact(self, name: str, args: list[Linear], type_: IntType) -> Linear | None:
        """The op's result before it wraps around, if that is a sum."""
        if name == "select_n":
            which, *cases = args
            if not which.terms:
                return cases[min(max(which.constant, 0), len(cases) - 1)]
            return cases[0] if len(set(cases)) == 1 else None
        if name in ("neg", "not"):
            return args[0] * -1 - (name == "not")
        if name == "abs":
            return args[0] if args[0].bounds[0] >= 0 else None
        if len(args) != 2:
            return None
        x, y = args
        if name in ("add", "sub"):
            return x + y if name == "add" else x - y
        if name in ("max", "min"):
            low, high = (x - y).bounds
            if low < 0 < high:
                return None
            return x if (low >= 0) == (name == "max") else y
        if name in ("mul", "and", "or", "xor") and not x.terms:
            x, y = y, x
        return None if y.terms else self._with_constant(name, x, y.constant, type_)

    def _with_constant(self, name: str, x: Linear, number: int, type_: IntType) -> Linear | None:
        if name == "mul":
            return x * number
        if name in ("or", "xor"):
            inverts = name == "xor" and number == type_.wrap(-1)
            return x * -1 - 1 if inverts else None if number else x
        if name == "and":
            for mask in (number, type_.unsigned(~number)):
                if mask >= 0 and not mask & mask + 1:  # It keeps, or clears, just the low bits.
                    low = self._divided(x, mask + 1)[1]
                    return low if mask == number else x - low
            return None
        if name in ("div", "rem"):
            rounds_down = number > 0 and x.bounds[0] >= 0
            return self._divided(x, number)[name == "rem"] if rounds_down else None
        if not 0 <= number < type_.bits:
            return None
        if name == "shift_left":
            return x * (1 << number)
        reading = IntType(type_.bits, signed=name == "shift_right_arithmetic")
        return self._divided(self._wrapped(x, reading), 1 << number)[0]

    # Atoms

    def _computed(self, name: str, args: tuple[Linear, ...], type_: IntType) -> Linear:
        def make() -> Computed:
            bounds = intervals.transfer(name, [arg.bounds for arg in args], type_)
            return Computed(name, args, type_, bounds)

        return Linear.of(self._intern((name, args, type_), make))

    def _wrapped(self, form: Linear, type_: IntType) -> Linear:
        if type_.holds(form.bounds):
            return form
        least = type_.bounds[0]
        return self._divided(form - least, 1 << type_.bits)[1] + least

    def _divided(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """`divmod(form, divisor)`, for a positive divisor."""
        parts = {atom: truncated(factor, divisor) for atom, factor in form.terms.items()}
        whole = Linear(0, {atom: factor for atom, factor in parts.items() if factor})
        whole += (form - whole * divisor).bounds[0] // divisor
        rest = form - whole * divisor
        if rest.bounds[1] < divisor:
            return whole, rest
        division = self._intern((rest, divisor), lambda: Division(rest, divisor))
        return whole + Linear.of(division.quotient), Linear.of(division.remainder)


def _opaque(value: Value) -> Linear:
    return Linear.of(Opaque(value, bounds_of(value)))


def _with_moved_lanes(op: Op, form: Linear) -> Linear | None:
    if any(atom.per_element and not isinstance(atom, Lane) for atom in form.terms):
        return None
    source, result = op.operands[0].shape, op.result.shape
    if op.name == "broadcast_in_dim":
        moves = dict(enumerate(op.params["broadcast_dimensions"]))
    elif op.name == "transpose":
        moves = {old: new for new, old in enumerate(op.params["permutation"])}
    elif form.per_element:
        before, after = ([i for i, n in enumerate(shape) if n > 1] for shape in (source, result))
        if [source[i] for i in before] != [result[i] for i in after] or op.params["dimensions"]:
            return None
        moves = dict(zip(before, after))

    def moved(atom: Atom) -> Atom:
        return Lane(moves[atom.number], atom.bounds) if isinstance(atom, Lane) else atom

    return Linear(form.constant, {moved(atom): factor for atom, factor in form.terms.items()})
