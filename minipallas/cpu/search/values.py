"""Follows each NaN or infinity from where it first appears, to find those that reach a result.

An element of a float's shadow is 0 if the element is good. Otherwise it is a code for the step, the
site and the element at which the bad value began. An earlier one has a greater code. Codes are
even, which leaves a bit for `_to_store`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.calls.searches import FINDINGS, Kind, Row, Site, is_bad
from ...lowering.ir import AccessOp, AllocOp, Buffer, ConstantOp, Kernel, LoadOp, Op, StoreOp, Value
from ...lowering.ir.indexing import Access, Index
from ..checked.shadows import Shadowing, element_numbers, if_any, may_overhang, propagate
from ..instrument import INT64
from ..options import ZEROED, Options
from .checks import row_of

_TOP, _MOST_SITES = 1 << 62, 1 << 16
# In memory, a shadow that is no code says what the element is. Padding reads as 0.
_WRITTEN, _GIVEN, _UNWRITTEN = -1, -2, -3
_MASK_IT = "Replace such elements with jnp.where before they meet the others."


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _codes(base: Any, *, shape: tuple[int, ...]) -> Any:
    return base - 2 * jnp.arange(math.prod(shape), dtype=np.int64).reshape(shape)


def _codes_in_ref(base: Any, *operands: Any, index: Index, shape: tuple[int, ...]) -> Any:
    return base - 2 * element_numbers(index.fill(iter(operands)), shape)


def _blamed(value: Any, inherited: Any, own: Any, *, kind: Kind) -> Any:
    return jnp.where(is_bad(value, kind=kind), jnp.where(inherited > 0, inherited, own), 0)


def _read(stored: Any, outside: Any, given: Any, unwritten: Any) -> Any:
    cases = [stored == 0, stored == _GIVEN, stored == _UNWRITTEN]
    return jnp.select(cases, [outside, given, unwritten], stored)


def _to_store(shadow: Any, value: Any, *, kind: Kind) -> Any:
    """In memory, a code's lowest bit says whether its value counts if it is left in a result."""
    return jnp.where(shadow > 0, 2 * (shadow >> 1) + is_bad(value, kind=kind), _WRITTEN)


def _earliest_new(so_far: Any, shadow: Any, inherited: Any) -> Any:
    return jnp.maximum(so_far, jnp.max(jnp.where(inherited > 0, 0, shadow), initial=0))


def _earliest_zero(so_far: Any, divisor: Any, codes: Any) -> Any:
    return jnp.maximum(so_far, jnp.max(jnp.where(divisor == 0, codes, 0), initial=0))


def _earliest_left(so_far: Any, stored: Any) -> Any:
    return jnp.maximum(so_far, jnp.max(jnp.where(stored & 1 == 1, stored, 0), initial=0))


def _finding(code: Any, *sizes: Any, room: int) -> Any:
    rest, element = jnp.divmod((_TOP >> 1) - (code >> 1), room)
    step, site = jnp.divmod(rest, _MOST_SITES)
    point: list[Any] = []
    for size in reversed(sizes):
        step, index = jnp.divmod(step, size)
        point.insert(0, index)
    return jnp.where(code > 0, jnp.stack([site, element, *point]), 0).astype(np.int32)


class ValueSearch(Shadowing):
    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        assert options.search and options.search.follows
        self._search, self._kind = options.search, options.search.follows
        values = (x for op in kernel.body.walk() for x in (*op.operands, *op.results))
        self._room = max((math.prod(size or 1 for size in x.shape) for x in values), default=1)

    def _is_followed(self, ref: Value) -> bool:
        buffer = self._buffers.get(ref.root)
        is_own = ref.root.space == ZEROED or (buffer is not None and buffer.origin == FINDINGS)
        return _is_float(ref) and _is_float(ref.root) and not is_own

    def before_step(self) -> None:
        self._step = self.convert(self.step_number(), INT64)
        self._earliest = {row: Access.whole(self.state(row.name, (), INT64)) for row in Row}
        buffers = [x for x in self.kernel.buffers if self._is_followed(x.ref) and x.ref.size]
        with self.when(self.apply(lax.eq, self._step, 0)):
            for buffer in (x for x in buffers if x.alias is None):
                mark = _UNWRITTEN if buffer.role in ("output", "scratch") else _GIVEN
                self.store(self._whole_twin(buffer), self.constant(mark, INT64))

    def _whole_twin(self, buffer: Buffer) -> Access:
        self.twin("origins", Access.whole(buffer.ref), INT64, follows_aliases=True)
        return Access.whole(self.whole_twin("origins", buffer))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.regions:
            return self.control_flow(op, operands)
        results = self.copy(op, operands)
        if isinstance(op, AccessOp):
            self._access(op, Access.unpack(operands, op.params), results)
        elif isinstance(op, AllocOp) and self._is_followed(op.result):
            if twin := self.twin("origins", Access.whole(results[0]), INT64):
                self.store(twin, self.constant(_UNWRITTEN, INT64))
        elif not any(x.is_ref for x in (*operands, *results)):
            self._compute(op, operands, results)
        return results

    def after_step(self) -> None:
        with self.when(self.is_last_step()):
            for buffer in self.kernel.outputs:
                if self._is_followed(buffer.ref) and buffer.ref.size and not buffer.discarded:
                    self._note(Row.REACHED, _earliest_left, self.load(self._whole_twin(buffer)))
            for row in (x for x in Row if x is not Row.CHECK):
                code, sizes = self.load(self._earliest[row]), self.grid_sizes()
                self.store(
                    row_of(self.kernel, row), self.apply(_finding, code, *sizes, room=self._room)
                )

    def _note(self, row: Row, earliest: Any, *operands: Value) -> None:
        so_far = self._earliest[row]
        self.store(so_far, self.apply(earliest, self.load(so_far), *operands))

    def _base(self, text: str, shape: tuple[int, ...], remedy: str = "") -> Value:
        """The code of the first element at a site, in this step."""
        number = self._search.number_of(Site(text, shape, self.location, remedy))
        position = self.apply(lax.add, self.apply(lax.mul, self._step, _MOST_SITES), number)
        return self.apply(lax.sub, _TOP, self.apply(lax.mul, position, 2 * self._room))

    def _own_codes(self, text: str, shape: tuple[int, ...], remedy: str = "") -> Value:
        return self.apply(_codes, self._base(text, shape, remedy), shape=shape)

    # Ops on values

    def _compute(self, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
        if op.name == "div" and self._search.notes_ops and not operands[1].constant:
            codes = self._own_codes(
                f"{op.describe()} divides ELEMENT by zero, at POINT", op.result.shape
            )
            row = Row.FLOAT_DIVISION if _is_float(op.result) else Row.INTEGER_DIVISION
            self._note(row, _earliest_zero, operands[1], codes)
        if not any(map(_is_float, results)):
            return
        if isinstance(op, ConstantOp) and np.isfinite(op.value.astype(np.complex128)).all():
            return
        inherited: Sequence[Value | None] = [None] * len(results)
        if any(x in self.shadows for x in operands):
            inherited = propagate(self, op, operands, self.shadow, if_any)
        elif results[0].constant is not None and not isinstance(op, ConstantOp):
            return
        for result, shadow in zip(results, inherited):
            if _is_float(result) and result.size:
                self._blame(op, result, shadow or self.full(result.shape, 0, INT64))

    def _blame(self, op: Op, result: Value, inherited: Value) -> None:
        if isinstance(op, ConstantOp):
            text = "it is a constant in the kernel's code, used at POINT"
        else:
            text = f"{op.describe()} made it, in ELEMENT of its result, at POINT"
        own = self._own_codes(text, result.shape)
        self.shadows[result] = self.apply(_blamed, result, inherited, own, kind=self._kind)
        if self._search.notes_ops and not isinstance(op, ConstantOp):
            self._note(Row.MADE, _earliest_new, self.shadows[result], inherited)

    # Memory

    def _access(self, op: AccessOp, access: Access, results: Sequence[Value]) -> None:
        if not _is_float(access.ref) or not math.prod(access.index.shape):
            return
        twin = None
        if self._is_followed(access.ref):
            twin = self.twin("origins", access, INT64, follows_aliases=True)
        if results:
            self.shadows[results[0]] = self._fetched(access, twin, results[0])
        if isinstance(op, LoadOp) or twin is None:
            return
        value, shadow = access.values[-1], self.shadow(access.values[-1])
        if not isinstance(op, StoreOp) and op.name != "swap":  # It combines the old with the new.
            value = self.load(access.replace(values=()))
            inherited = self.apply(lax.max, shadow, self._in_memory(access, twin))
            own = self._own_codes(
                f"{op.describe()} made it, in ELEMENT of its update, at POINT", value.shape
            )
            shadow = self.apply(_blamed, value, inherited, own, kind=self._kind)
        self.store(twin, self.apply(_to_store, shadow, value, kind=self._search.ends_in))

    def _fetched(self, access: Access, twin: Access | None, value: Value) -> Value:
        """The shadow of what an access has read."""
        own = self._in_ref(access, "it was read from ELEMENT of REF, at POINT")
        shadow = own if twin is None else self._in_memory(access, twin)
        if access.mask is not None:
            if kept := access.other or next(iter(access.values), None):
                otherwise = self.shadow(kept)
            else:
                text = "it is ELEMENT of REF, which the load's mask turns off, at POINT"
                otherwise = self._in_ref(access, text, "Give the load `other`.")
            shadow = self.apply(lax.select, access.mask, shadow, otherwise)
        return self.apply(_blamed, value, shadow, own, kind=self._kind)

    def _in_memory(self, access: Access, twin: Access) -> Value:
        """What each element is to be blamed on, should it be bad."""
        buffer = self._buffers.get(access.ref.root)
        if buffer is not None and may_overhang(buffer):
            outside = (
                "it is a read of padding: ELEMENT of REF is past the edge of the array, at POINT"
            )
        else:
            outside = "it is a read outside REF, at POINT"
        return self.apply(
            _read,
            self.load(twin),
            self._in_ref(access, outside, _MASK_IT),
            self._in_ref(
                access,
                "the input has it already, in ELEMENT of REF, at POINT",
                "Look at what made this argument.",
            ),
            self._in_ref(
                access,
                "it is a read of ELEMENT of REF, which nothing has written, at POINT",
                "Write the ref first.",
            ),
        )

    def _in_ref(self, access: Access, text: str, remedy: str = "") -> Value:
        """Codes that blame the elements of a ref that an access selects."""
        ref, (index, dynamic) = access.ref, access.index.flatten()
        name = ref.root.name if ref is ref.root else f"a view of {ref.root.name}"
        base = self._base(text.replace("REF", name), ref.shape, remedy)
        return self.apply(_codes_in_ref, base, *dynamic, index=index, shape=ref.shape)
