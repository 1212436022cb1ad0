"""Loads and stores of one vector. Outside a window's limits, they touch none of its memory."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from ...lowering.analysis.linear import Linear
from .assembly import Code, Reg, integer, type_text
from .elements import from_memory, memory_kind, to_memory
from .positions import Lanes, Position, Positions
from .windows import Limit, Memory, Window

# Room for the widest vector. An access that is wholly outside goes there instead.
SPARE_BYTES = 512
# The size and the alignment of a non-temporal store.
_STREAM_BYTES = 32
_UINT8 = np.dtype(np.uint8)
_NOWHERE = Reg("@nowhere", "ptr")
NOWHERE_DEFINITION = f'@nowhere = internal constant [{SPARE_BYTES} x i8] c"' + (
    "\\FF" * SPARE_BYTES + '"'
)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where to load or store: at one element, at a row of `width`, or at a vector of pointers."""

    pointer: Reg
    width: int
    mask: Reg | None


@dataclasses.dataclass(frozen=True)
class Accessor:
    """Emits loads and stores. `bin` points to `SPARE_BYTES` aligned bytes that nothing reads."""

    positions: Positions
    bin: Reg

    @property
    def code(self) -> Code:
        return self.positions.code

    def read(self, window: Window, position: Position, lanes: Lanes) -> Reg:
        """Loads a vector, or a scalar if all lanes agree. A missing element has all bits set."""
        code, element = self.code, window.view(self.positions, (), position)
        if element.is_outside:
            ones = code.cast("bitcast", integer(-1, _bits(window)), memory_kind(window.dtype))
            return from_memory(code, ones, window.dtype)
        if window.memory.is_packed:
            return from_memory(code, self._unpacked(element, lanes), window.dtype)
        kind, size = _piece(window)
        pieces = [
            self._load(self._place(element, offset, size, lanes, [], _NOWHERE), kind, size)
            for offset in element.offsets
        ]
        value = pieces[0]
        for number, piece in enumerate(pieces[1:], 1):
            value, piece = (code.cast("zext", x, _bits(window)) for x in (value, piece))
            value = code.binary("or", value, code.binary("shl", piece, 8 * size * number))
        value = code.cast("bitcast", value, memory_kind(window.dtype))
        return from_memory(code, value, window.dtype)

    def _unpacked(self, element: Window, lanes: Lanes) -> Reg:
        """Reads packed memory, into the low half of a byte for each element.

        Lanes that pair up are loaded as whole bytes. So a missing element that shares its byte with
        one that exists has the bits that lie there, and not all bits set.
        """
        code, positions, (offset,) = self.code, self.positions, element.offsets
        in_bytes = dataclasses.replace(element, memory=Memory(element.memory.base), dtype=_UINT8)
        forms = [offset, *(limit.form for limit in element.limits if limit.form.per_element)]
        if lanes.count < 4 or not all(_starts_a_pair(form, lanes) for form in forms):
            byte, half = positions.divided(offset, 2)
            value = self.read(dataclasses.replace(in_bytes, offsets=(byte,)), (), lanes)
            return code.binary("lshr", value, positions.compute(half * 4, "i8"))
        pairs = Lanes(lanes.width // 2, -(-lanes.count // 2))

        def of_pairs(form: Linear) -> Linear:
            return form.without(lanes) + Linear.of(pairs) * 2 if form.per_element else form

        limits = tuple(Limit(of_pairs(form), size) for form, size in element.limits)
        byte, _ = positions.divided(of_pairs(offset), 2)
        value = self.read(dataclasses.replace(in_bytes, offsets=(byte,), limits=limits), (), pairs)
        wide = code.cast("zext", value, "i16")
        spread = code.binary("or", code.binary("and", wide, 15), code.binary("shl", wide, 4))
        return code.cast("bitcast", spread, "i8", lanes.width)

    def write(
        self,
        window: Window,
        position: Position,
        lanes: Lanes,
        value: Reg,
        mask: Reg | None = None,
        streams: bool = False,
    ) -> None:
        """Stores a vector. If it `streams`, a whole one goes past the cache where it can."""
        code, element = self.code, window.view(self.positions, (), position)
        kind, size = _piece(window)
        value, masks = to_memory(code, value, window.dtype), [mask] if mask else []
        for number, offset in enumerate(() if element.is_outside else element.offsets):
            piece = value
            if len(element.offsets) > 1:
                bits = code.cast("bitcast", value, _bits(window))
                piece = code.cast("trunc", code.binary("lshr", bits, 8 * size * number), kind)
            place = self._place(element, offset, size, lanes, masks, self.bin, value.width > 1)
            if streams and _is_aligned(place, offset.without(lanes), size):
                self._stream(place, code.splat(piece, place.width), element.memory)
            else:
                self._store(place, code.splat(piece, place.width), size)

    def pointer(self, base: Reg, offset: Linear) -> Reg:
        return functools.reduce(self.code.advance, self.positions.terms(offset), base)

    def _place(
        self,
        element: Window,
        offset: Linear,
        size: int,
        lanes: Lanes,
        masks: list[Reg],
        spare: Reg,
        by_lane: bool = False,
    ) -> _Place:
        tests = [*masks, *(self.positions.is_below(*limit) for limit in element.limits)]
        by_lane = by_lane or offset.per_element or any(test.width > 1 for test in tests)
        if by_lane and lanes.in_use:
            tests.append(lanes.in_use)
        start, base = offset.without(lanes), element.memory.base
        if by_lane and (start.per_element or offset.terms.get(lanes) != size):
            pointers = self.code.splat(self.pointer(base, offset), lanes.width)
            mask = self.code.splat(self._all_of(tests) or integer(1, "i1"), lanes.width)
            return _Place(pointers, lanes.width, mask)
        pointer = self.pointer(base, start)
        if is_inside := self._all_of([test for test in tests if test.width == 1]):
            pointer = self.code.select(is_inside, pointer, spare)
        mask_of_lanes = self._all_of([test for test in tests if test.width > 1])
        return _Place(pointer, lanes.width if by_lane else 1, mask_of_lanes)

    def _all_of(self, tests: list[Reg]) -> Reg | None:
        both = functools.partial(self.code.binary, "and")
        return functools.reduce(both, sorted(tests, key=lambda x: x.depth)) if tests else None

    def _load(self, place: _Place, kind: str, size: int) -> Reg:
        code, type_ = self.code, type_text(kind, place.width)
        if place.mask is None:
            return code.impure(f"load {type_}, {place.pointer}, align 1", kind, place.width)
        ones = code.cast("bitcast", code.splat(integer(-1, f"i{8 * size}"), place.width), kind)
        name = "load" if place.pointer.width == 1 else "gather"
        text = f"call {type_} @llvm.masked.{name}({_aligned(place, size)}, {place.mask}, {ones})"
        if not self._is_emulated(place, size):
            return code.impure(text, kind, place.width)
        result = code.variable(kind, place.width)
        with code.branch(code.every(place.mask)) as (whole, partial):
            with whole:
                result.set(self._load(dataclasses.replace(place, mask=None), kind, size))
            with partial:
                result.set(code.impure(text, kind, place.width))
        return result.get()

    def _store(self, place: _Place, value: Reg, size: int) -> None:
        code = self.code
        if place.mask is None:
            return code.line(f"store {value}, {place.pointer}, align 1")
        name = "store" if place.pointer.width == 1 else "scatter"
        text = f"call void @llvm.masked.{name}({value}, {_aligned(place, size)}, {place.mask})"
        if not self._is_emulated(place, size):
            return code.line(text)
        with code.branch(code.every(place.mask)) as (whole, partial):
            with whole:
                self._store(dataclasses.replace(place, mask=None), value, size)
            with partial:
                code.line(text)

    def _stream(self, place: _Place, value: Reg, memory: Memory) -> None:
        """The instruction faults unless it is aligned, and XLA does not promise that of a base.

        The store is volatile so that LLVM cannot merge it with the ordinary one.
        """
        code = self.code
        low_bits = code.binary("and", code.cast("ptrtoint", memory.base, "i64"), _STREAM_BYTES - 1)
        with code.branch(code.binary("icmp eq", low_bits, 0)) as (aligned, unaligned):
            with aligned:
                hints = f"align {_STREAM_BYTES}, !nontemporal !{{i32 1}}"
                code.line(f"store volatile {value}, {place.pointer}, {hints}")
            with unaligned:
                self._store(place, value, 1)

    def _is_emulated(self, place: _Place, size: int) -> bool:
        """Whether LLVM would test each lane of a row in turn."""
        is_row = place.pointer.width == 1 and place.mask is not None and not place.mask.is_literal
        return is_row and not self.code.machine.masks(size)


def _starts_a_pair(form: Linear, lanes: Lanes) -> bool:
    """Whether a form goes up by one with each lane, from an even number."""
    start = form.without(lanes)
    is_even = not any(x % 2 for x in (start.constant, *start.terms.values()))
    return form.terms.get(lanes) == 1 and not start.per_element and is_even


def _is_aligned(place: _Place, start: Linear, size: int) -> bool:
    """Whether a store has no mask and covers whole units of `_STREAM_BYTES` from its base."""
    numbers = place.width * size, start.constant, *start.terms.values()
    return place.mask is None and not any(x % _STREAM_BYTES for x in numbers)


def _aligned(place: _Place, size: int) -> str:
    return f"{place.pointer.type} align {size} {place.pointer.text}"


def _bits(window: Window) -> str:
    return f"i{8 * window.dtype.itemsize}"


def _piece(window: Window) -> tuple[str, int]:
    """The kind and the bytes of what lies at each of a window's offsets."""
    size = window.dtype.itemsize // len(window.offsets)
    return memory_kind(window.dtype) if len(window.offsets) == 1 else f"i{8 * size}", size
