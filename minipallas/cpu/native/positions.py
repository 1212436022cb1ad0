"""Positions in arrays, as `Linear` forms over registers, and the loops that make them.

A form's bounds prove most accesses to be inside their memory, and its terms tell a vector that lies
in a row from one that must be gathered.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ...core.language.helpers import align_to, next_power_of_2
from ...lowering.analysis.algebra import Algebra
from ...lowering.analysis.linear import Atom, Digit, Lane, Linear
from ...lowering.ir import Bounds
from .assembly import Code, Reg, integer, integers
from .elements import is_signed

Position = tuple[Linear, ...]


class Held(Atom):
    """The number in a 64-bit register."""

    def __init__(self, register: Reg, bounds: Bounds) -> None:
        self.register, self.bounds, self.per_element = register, bounds, register.width > 1


@dataclasses.dataclass(frozen=True)
class Lanes(Atom):
    """The number of a lane in a vector of `width`, of which only the first `count` are in use."""

    width: int = 1
    count: int = 1
    per_element = True

    @property
    def bounds(self) -> Bounds:  # type: ignore[override]
        return 0, self.count - 1

    @property
    def in_use(self) -> Reg | None:
        """The mask of the lanes in use, or None if all are."""
        mask = [lane < self.count for lane in range(self.width)]
        return None if all(mask) else integers(mask, "i1")


def every_position(shape: Sequence[int]) -> Position:
    """The position that stands for any element of an array of `shape`."""
    return tuple(map(_any_index, itertools.count(), shape))


@functools.lru_cache(maxsize=1024)
def _any_index(axis: int, size: int) -> Linear:
    return Linear.of(Lane(axis, (0, max(size - 1, 0))))


def replaced(position: Sequence[Linear], axis: int, form: Linear) -> Position:
    return (*position[:axis], form, *position[axis + 1 :])


def powers_of_two_below(limit: int) -> list[int]:
    return [2**exponent for exponent in range((limit - 1).bit_length())]


def lane_axis(shape: Sequence[int]) -> int | None:
    """The axis along which an array's neighbours in memory lie, or None for a single element."""
    return max((axis for axis, size in enumerate(shape) if size > 1), default=None)


def in_units(form: Linear, unit: int) -> tuple[Linear, Linear] | None:
    """`divmod(form, unit)`, if each of its terms belongs plainly to one of the two."""
    whole = {atom: factor // unit for atom, factor in form.terms.items() if not factor % unit}
    quotient = Linear(form.constant // unit, whole)
    rest = form - quotient * unit
    return (quotient, rest) if rest.bounds[0] >= 0 and rest.bounds[1] < unit else None


class Positions(Algebra):
    """The algebra of one module's positions, which also makes their code."""

    def __init__(self, code: Code) -> None:
        super().__init__()
        self.code = code

    # Forms

    def divided(self, form: Linear, divisor: int) -> tuple[Linear, Linear]:
        """A vector that starts at a multiple of its width stays within one quotient."""
        for unit in (atom.width for atom in form.terms if isinstance(atom, Lanes)):
            if not divisor % unit and (parts := in_units(form, unit)):
                quotient, remainder = super().divided(parts[0], divisor // unit)
                return quotient, remainder * unit + parts[1]
        return super().divided(form, divisor)

    def reshaped(self, position: Position, shape: Sequence[int], source: Sequence[int]) -> Position:
        """The position in an array of the shape `source` of the same element in row-major order."""
        flat, digits = Linear(0), []
        for form, size in zip(position, shape):
            flat = flat * size + form
        for size in reversed(source):
            flat, digit = self.divided(flat, max(size, 1))
            digits.append(digit)
        return tuple(reversed(digits))

    def held(self, x: Reg, dtype: np.dtype, bounds: Bounds, useful: Bounds) -> Linear:
        """The integer `x`, which is within `bounds`, moved to the nearest number in `useful`."""
        code, (low, high) = self.code, bounds
        if low == high or high <= useful[0] or low >= useful[1]:
            return Linear(min(max(low, useful[0]), useful[1]))
        x = code.resize(x, "i64", is_signed(dtype))
        if high > useful[1]:
            x = code.intrinsic("smin" if low < 0 else "umin", x, integer(useful[1]))
        if low < useful[0]:
            x = code.intrinsic("smax", x, integer(useful[0]))
        return Linear.of(Held(x, (max(low, useful[0]), min(high, useful[1]))))

    def unrolled(self, number: int) -> Linear:
        """A constant that is added to an address last, where it costs no register."""
        register = integer(number)._replace(depth=self.code.depth)
        return Linear(0, {Held(register, (number, number)): 1})

    # Code

    def terms(self, form: Linear, kind: str = "i64") -> list[Reg]:
        """What `form` is the sum of: scalars before vectors, and the outermost first."""
        parts = [integer(form.constant, kind)] if form.constant or not form.terms else []
        for atom, factor in form.terms.items():
            if isinstance(atom, Lanes):
                parts.append(integers([lane * factor for lane in range(atom.width)], kind))
                continue
            term = self.code.resize(self._atom(atom), kind, signed=True)
            parts.append(term if factor == 1 else self.code.binary("mul", term, factor))
        return sorted(parts, key=lambda part: (part.width, part.depth))

    def compute(self, form: Linear, kind: str = "i64") -> Reg:
        total, *others = self.terms(form, kind)
        for term in others:
            total = self.code.binary("add", total, term)
        return total

    def is_below(self, form: Linear, limit: int) -> Reg:
        """Whether `0 <= form < limit`."""
        is_short = form.per_element and max(*map(abs, form.bounds), limit) < 2**31
        return self.code.binary("icmp ult", self.compute(form, "i32" if is_short else "i64"), limit)

    def _atom(self, atom: Atom) -> Reg:
        if isinstance(atom, Held):
            return atom.register
        assert isinstance(atom, Digit)
        dividend = self.compute(atom.division.dividend)  # The algebra leaves none negative.
        return self.code.binary(
            "udiv" if atom.is_quotient else "urem", dividend, atom.division.divisor
        )

    # Loops. Each yields inside the loop that it opens, so the caller's body is the loop's.

    def steps(self, count: int) -> Iterator[Linear]:
        if count == 1:
            yield Linear(0)
        elif count:
            with self.code.loop(integer(0), integer(count)) as counter:
                yield Linear.of(Held(counter, (0, count - 1)))

    def tiles(self, size: int, tile: int) -> Iterator[tuple[Linear, int]]:
        """The start and the size of each whole tile, and then of what is left."""
        for number in self.steps(size // tile):
            yield number * tile, tile
        if size % tile:
            yield Linear(size - size % tile), size % tile

    def points(self, shape: Sequence[int]) -> Iterator[Position]:
        if not shape:
            yield ()
            return
        for first in self.steps(shape[0]):
            for rest in self.points(shape[1:]):
                yield first, *rest

    def vectors(
        self, shape: Sequence[int], width: int, edge: int | None = None
    ) -> Iterator[tuple[Position, Lanes]]:
        """Covers an array with vectors along its `lane_axis`.

        Those before an `edge`, and those after it, get loops of their own, which need no mask.
        """
        axis = lane_axis(shape)
        for outer in self.points([1 if a == axis else size for a, size in enumerate(shape)]):
            if axis is None:
                yield outer, Lanes()
                continue
            cuts = [] if edge is None else [edge // width * width, align_to(edge, width)]
            ends = sorted({0, shape[axis], *(cut for cut in cuts if 0 < cut < shape[axis])})
            for first, end in itertools.pairwise(ends):
                for start, count in self.tiles(end - first, width):
                    lanes = Lanes(width, count)
                    yield replaced(outer, axis, start + first + Linear.of(lanes)), lanes

    def width_for(self, shape: Sequence[int], registers: int = 1) -> int:
        """How many lanes the vectors of an array have, if each may take so many `registers`."""
        axis = lane_axis(shape)
        size = 1 if axis is None else shape[axis]
        return min(self.code.machine.lanes * registers, next_power_of_2(size))


def rejoined(form: Linear) -> Linear:
    """`form`, with each quotient and remainder that make up their dividend replaced by it."""
    while True:
        for atom, factor in form.terms.items():
            if isinstance(atom, Digit) and not atom.is_quotient:
                division = atom.division
                if form.terms.get(division.quotient) == factor * division.divisor:
                    form += division.identity * factor
                    break
        else:
            return form
