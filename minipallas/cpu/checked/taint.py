"""Follows values from memory that was never written, to see whether one reaches an output.

A tracked value has a shadow of its shape. An element of that is 0 if the value's is defined, and
otherwise tells which read it came from. In memory, 0 means untouched and -1 means defined.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.errors import MinipallasError, PaddingReadError, UninitializedReadError
from ...core.location import Location
from ...lowering.analysis.footprints import block_start
from ...lowering.importer.indexers import positions
from ...lowering.ir import (
    AccessOp,
    AllocOp,
    Kernel,
    LoadOp,
    Op,
    StoreOp,
    Value,
)
from ...lowering.ir.indexing import Access, Index
from ...lowering.passes.axis_splitting import axes_text
from ..instrument import INT32, INT64, index_text, is_foreign
from ..options import ZEROED, Options
from .programs import private_memories
from .shadows import Shadowing, element_numbers, may_overhang, propagate

# A read is (step, site, element), subtracted from `_TOP` so that the earliest is the greatest.
_ELEMENT_BITS, _SITE_BITS, _STEP_BITS = 26, 16, 20
_TOP = 1 << (_ELEMENT_BITS + _SITE_BITS + _STEP_BITS)


@dataclasses.dataclass(frozen=True)
class _Site:
    """A read. `cause` says why it is undefined, unless that is just that nothing wrote there."""

    name: str
    shape: tuple[int, ...]
    location: Location | None
    cause: str = ""
    remedy: str = ""
    error: type[UninitializedReadError] = UninitializedReadError


def _read_code(step: Any, site: Any, *operands: Any, index: Index, shape: tuple[int, ...]) -> Any:
    element = element_numbers(index.fill(iter(operands)), shape)
    code = (jnp.minimum(step, (1 << _STEP_BITS) - 1) << _SITE_BITS) + site
    return _TOP - (code << _ELEMENT_BITS) - jnp.minimum(element, (1 << _ELEMENT_BITS) - 1)


def _in_padding(*operands: Any, index: Index, sizes: tuple[int, ...]) -> Any:
    """Which elements are padding. The operands are the block's starts, and then the index's."""
    where = positions(index.fill(iter(operands[len(sizes) :])))
    outside = jnp.full(index.shape, False)
    for start, position, size in zip(operands, where, sizes):
        outside |= (start + position < 0) | (start + position >= size)
    return outside


def _loaded(stored: Any, fresh_is_undefined: Any, code: Any) -> Any:
    return jnp.where((stored == 0) & fresh_is_undefined, code, jnp.maximum(stored, 0))


def _if_untouched(is_padding: Any, stored: Any, code: Any, shadow: Any) -> Any:
    return jnp.where(is_padding & (stored == 0), code, shadow)


def _where_on(mask: Any, shadow: Any) -> Any:
    return jnp.where(mask, shadow, 0)


def _unless_foreign(shadow: Any, code: Any, owner: Any, own: Any) -> Any:
    return jnp.where(is_foreign(owner, own), code, shadow)


def _stored(shadow: Any) -> Any:
    return jnp.where(shadow > 0, shadow, -1)


class TaintChecks(Shadowing):
    """Reports an undefined value that reaches an output, a branch, a loop bound or an index."""

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        self._sites: list[_Site] = []
        self._written = kernel.body.refs_written()
        self._private = private_memories(kernel)

    def before_step(self) -> None:
        self._step = self.convert(self.linear(self.grid_point(), self.grid_sizes()), INT64)
        for buffer in self.kernel.buffers:
            self.rewrite_ops(buffer.index_map.ops)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.regions:
            return self.control_flow(op, operands)
        results = self.copy(op, operands)
        if isinstance(op, AccessOp):
            self._access(op, Access.unpack(operands, op.params), results)
        elif isinstance(op, AllocOp) and (
            twin := self.twin("shadow", Access.whole(results[0]), INT64)
        ):
            self.store(twin, self.constant(0, INT64))
        elif op.primitive is not None and any(x in self.shadows for x in operands):
            self.shadows.update(zip(results, propagate(self, op, operands, self.shadow)))
        return results

    # Memory

    def _access(self, op: AccessOp, access: Access, results: Sequence[Value]) -> None:
        if access.ref.root.space in ("semaphore", ZEROED):
            return
        for operand in access.index.flatten()[1] if not isinstance(op, LoadOp) else ():
            self._require_placed(access, operand)
        is_written = op.ref.root in self._written
        twin = self.twin("shadow", access, INT64) if is_written else None
        if is_written and twin is None:
            if not isinstance(op, LoadOp):
                self._mark_repacked(access.ref)
            return
        old = None if isinstance(op, StoreOp) else self._read(access, twin)
        if results and old is not None:
            self.shadows[results[0]] = old
        if not isinstance(op, LoadOp) and twin is not None:
            shadow = self.shadow(access.values[-1])
            if old is not None and op.params.get("kind") != "xchg":
                shadow = self.apply(lax.max, shadow, old)
            self.store(twin, self.apply(_stored, shadow))
            if owners := self._owners(access):
                self.store(owners, self.program_number(self._private[op.ref.root]))

    def _owners(self, access: Access) -> Access | None:
        """Which program wrote each element, of memory that programs need not share."""
        return self.twin("owners", access, INT32) if access.ref.root in self._private else None

    def _require_placed(self, access: Access, index: Value) -> None:
        """A write must know where it goes, but for the elements that its mask turns off."""
        if index in self.shadows:
            shadow = self._spread(access.index, index)
            if access.mask is not None:
                shadow = self.apply(_where_on, access.mask, shadow)
            if shadow.size:
                self._require_defined(shadow, "the index of a write")

    def _spread(self, index: Index, operand: Value) -> Value:
        """The shadow of one of an index's operands, for each element that the index selects."""
        dims = range(index.array_position, index.array_position + operand.ndim)
        return self.broadcast(self.shadows[operand], index.shape, dims)

    def _mark_repacked(self, ref: Value) -> None:
        """A write through a repacking view counts for all that the view covers."""
        while (twin := self.twin("shadow", Access.whole(ref), INT64)) is None and ref.views:
            ref = ref.views[0].parent
        if twin is not None:
            self.store(twin, self.constant(-1, INT64))
            if owners := self._owners(Access.whole(ref)):
                self.store(owners, self.program_number(self._private[ref.root]))

    def _read(self, access: Access, twin: Access | None) -> Value | None:
        is_fresh, padding = self._starts_undefined(access), self._padding(access)
        shadow = None
        if twin is not None or is_fresh or padding is not None:
            shape, code = access.index.shape, self._code(access)
            stored = self.full(shape, 0, INT64) if twin is None else self.load(twin)
            shadow = self.apply(_loaded, stored, self.constant(is_fresh, bool), code)
            if padding is not None:
                code = self._code(access, ", which is past the edge", error=PaddingReadError)
                shadow = self.apply(_if_untouched, padding, stored, code, shadow)
            if owners := self._owners(access):
                shadow = self._without_foreign(access, shadow, self.load(owners))
        if access.mask is not None:
            kept = shadow or self.full(access.index.shape, 0, INT64)
            if access.other is None and not access.values:
                code = self._code(access, ", which a mask turns off", "Give the load `other`.")
                shadow = self.apply(lax.select, access.mask, kept, code)
            elif access.other is not None and (shadow or access.other in self.shadows):
                shadow = self.apply(lax.select, access.mask, kept, self.shadow(access.other))
        for operand in access.index.flatten()[1]:
            if operand in self.shadows:
                address = self._spread(access.index, operand)
                if access.mask is not None:
                    address = self.apply(_where_on, access.mask, address)
                shadow = address if shadow is None else self.apply(lax.max, shadow, address)
        return shadow

    def _code(
        self,
        access: Access,
        cause: str = "",
        remedy: str = "",
        error: type[UninitializedReadError] = UninitializedReadError,
    ) -> Value:
        """The shadow that blames this read, for each element of it."""
        site = self.constant(min(len(self._sites), (1 << _SITE_BITS) - 1), INT64)
        ref, (index, dynamic) = access.ref, access.index.flatten()
        self._sites.append(_Site(ref.root.name, ref.shape, self.location, cause, remedy, error))
        return self.apply(_read_code, self._step, site, *dynamic, index=index, shape=ref.shape)

    def _without_foreign(self, access: Access, shadow: Value, owners: Value) -> Value:
        """`shadow`, with what another program wrote counted as undefined."""
        axes = self._private[access.ref.root]
        code = self._code(
            access,
            f", which was written at another index of the parallel {axes_text(self.grid, axes)}",
            'Write it first at each index of that axis, or make the axis "arbitrary".',
        )
        return self.apply(_unless_foreign, shadow, code, owners, self.program_number(axes))

    def _starts_undefined(self, access: Access) -> bool:
        buffer = self._buffers.get(access.ref.root)
        return buffer is None or (buffer.role in ("output", "scratch") and buffer.alias is None)

    def _padding(self, access: Access) -> Value | None:
        """Which of the elements are padding. None if none is, or if that cannot be told."""
        buffer = self._buffers.get(access.ref.root)
        if buffer is None or access.ref is not buffer.ref or not may_overhang(buffer):
            return None
        indices = self.lookup(buffer.index_map.results)
        starts = [self.apply(_start, indices[d], dim=buffer.block[d]) for d in buffer.visible_dims]
        sizes = tuple(buffer.array.shape[d] for d in buffer.visible_dims)
        index, dynamic = access.index.flatten()
        return self.apply(_in_padding, *starts, *dynamic, index=index, sizes=sizes)

    def after_step(self) -> None:
        outputs = [buffer for buffer in self.kernel.outputs if not buffer.discarded]
        aliased = [self.kernel.operands[b.alias] for b in outputs if b.alias is not None]
        with self.when(self.is_last_step()):
            for buffer in (*outputs, *aliased):
                if (twin := self.whole_twin("shadow", buffer)) is not None and twin.size:
                    self._require_defined(self.load(Access.whole(twin)), buffer.label)

    def _require_defined(self, shadow: Value, output: str) -> None:
        sites = self._sites

        def error(place: str, code: Any, *sizes: Any) -> MinipallasError:
            rest, element = divmod(_TOP - int(code), 1 << _ELEMENT_BITS)
            step, number = divmod(rest, 1 << _SITE_BITS)
            site, point = sites[number], np.unravel_index(step, tuple(map(int, sizes)))
            where = index_text(np.unravel_index(element, site.shape))
            return site.error(
                ref=site.name,
                output=output,
                detail=f"{where} at grid point {tuple(map(int, point))}{site.cause}",
                remedy=site.remedy,
                location=site.location,
            )

        wrong = self.apply(lax.gt, shadow, 0)
        self.report(wrong, error, lambda: [self.apply(jnp.max, shadow), *self.grid_sizes()])

    def sees_decision(self, condition: Value) -> None:
        if condition in self.shadows:
            self._require_defined(self.shadows[condition], "a branch or a loop bound")


def _start(index: Any, *, dim: Any) -> Any:
    return block_start(dim, index)
