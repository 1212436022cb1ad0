"""Follows undefined values with masks, and puts a gate wherever they meet real ones.

A result is real if all that it comes from is. Masks go beside their values through branches and
loops. A memory that may hold undefined values gets a *shadow*, which counts them for each element.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ....core.dtypes import has_tangent
from ....lowering.analysis.footprints import Footprints
from ....lowering.ir import (
    AccessOp,
    AllocOp,
    ArrayType,
    Buffer,
    Kernel,
    LoadOp,
    LoopOp,
    Op,
    RefBitcastOp,
    RefType,
    Region,
    SelectOp,
    Trait,
    Value,
)
from ....lowering.ir.indexing import Access
from ....lowering.rewriter import Rewriter
from ..adjoints import rebased
from ..custom import RuleKeeper, body_of, has_own_rule, masks_of, with_masks
from ..flow import Flow
from . import masks as rules
from .conditions import laid_over
from .gates import is_source_of_undefined, lenient_gate, made_finite
from .masks import Mask, all_of, explicit

_COUNT = np.dtype(np.int32)


def track_undefined(kernel: Kernel) -> Kernel:
    flow = Flow(Footprints(kernel))
    marked = [op.result for op in kernel.body.walk() if is_source_of_undefined(op)]
    if not marked and not flow.unset:
        return kernel
    return Tracker(kernel, flow, flow.reached_from([*marked, *flow.unset])).tracked()


class Tracker(Rewriter, RuleKeeper):
    """Rewrites a kernel, in which only the values and memories in `doubted` may be undefined.

    Attributes:
        masks: by new value. One that is absent is real throughout.
    """

    gate: Any = staticmethod(lenient_gate)

    def __init__(self, kernel: Kernel, flow: Flow, doubted: set[Value]) -> None:
        super().__init__(kernel)
        self.masks: dict[Value, Value] = {}
        self._flow, self._doubted = flow, doubted
        self._shadows: dict[Value, Value] = {}  # By old memory.

    def tracked(self) -> Kernel:
        kernel, shadows = self.kernel, self._shadow_buffers()
        outputs, scratch = (
            [x for x in shadows if x.role == role] for role in ("output", "scratch")
        )
        buffers = (
            *kernel.operands,
            *kernel.outputs,
            *outputs,
            *kernel.with_role("scratch"),
            *scratch,
        )
        return kernel.replace(buffers=buffers, body=self.rewrite_region(kernel.body))

    def gated(self, value: Value, mask: Mask) -> Value:
        """`value` through a gate. It keeps its own mask."""
        if mask is None or not has_tangent(value) or value.constant == 0:
            return value
        return self.with_mask(self.apply(self.gate, value, mask), self.masks.get(value))

    def with_mask(self, value: Value, mask: Mask) -> Value:
        if mask is not None:
            self.masks[value] = mask
        return value

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.regions:
            return self._control_flow(op, operands)
        if isinstance(op, AccessOp):
            return self._access(op, operands)
        if isinstance(op, AllocOp) and op.result in self._doubted:
            (self._shadows[op.result],) = self.add("alloc", (), [_shadow_type(op.result)])
        if is_source_of_undefined(op):
            value, defined = operands[:2]
            mask = all_of(self, [self.masks.get(value), defined])
            return [self.with_mask(self.apply(lenient_gate, value, defined), mask)]
        is_plain = not op.results or any(value.is_ref for value in (*operands, *op.results))
        if is_plain or not any(map(self.masks.get, operands)):
            return self.copy(op, operands)
        return self.compute_masked(op.with_values(operands, op.results))

    # Values. Here an op has its new operands.

    def compute_masked(self, op: Op) -> Sequence[Value]:
        masks = list(map(self.masks.get, op.operands))
        if has_own_rule(op):
            return self._function(op, masks)
        if op.has(Trait.ELEMENTWISE):
            mask = rules.of_elementwise(self, op, masks)
            # A select passes no cotangent to what it does not choose.
            met = masks[0] if isinstance(op, SelectOp) else mask
            operands = [
                x if own is met else self.gated(x, met) for x, own in zip(op.operands, masks)
            ]
            return [self.with_mask(result, mask) for result in self.copy(op, operands)]
        return self._move(op, masks) if rules.only_moves(op) else self.combine(op, masks)

    def _move(self, op: Op, masks: list[Mask]) -> Sequence[Value]:
        """What an undefined index chooses is undefined, though it is real where it came from."""
        data = range(len(masks))[op.definition.data]
        of_indices = [None if position in data else mask for position, mask in enumerate(masks)]
        chosen = rules.along_axes(self, op, of_indices, needs_all=True)
        moved = rules.of_movement(self, op, masks)
        results = map(self.gated, self.copy(op, op.operands), chosen)
        return [self.with_mask(x, all_of(self, pair)) for x, *pair in zip(results, chosen, moved)]

    def combine(self, op: Op, masks: list[Mask]) -> Sequence[Value]:
        """Appends an op that makes each of its results of several elements."""
        found: list[Mask] = [rules.of_windows(self, op, masks)]
        operands = list(op.operands)
        if rules.multiplies_across(op):
            operands = [
                self.apply(made_finite, x, mask) if mask and has_tangent(x) else x
                for x, mask in zip(operands, masks)
            ]
        if found[0] is None:
            found = rules.along_axes(self, op, masks, needs_all=True)
            first = explicit(self, found[0], op.result)
            masks = [rules.feeding(self, op, n, first) for n in range(len(masks))]
        results = self.copy(op, list(map(self.gated, operands, masks)))
        return [self.with_mask(self.gated(x, mask), mask) for x, mask in zip(results, found)]

    def _function(self, op: Op, masks: list[Mask]) -> Sequence[Value]:
        """A function with a rule of its own takes the masks along, for `own_rules.py`."""
        body = body_of(self.kernel, op)
        self._doubted.update(body.args, *(x.results for x in body.walk()))
        self.mapping.update(zip(body.args, op.operands))
        self.rewrite_ops(body.ops)
        found = list(map(self.masks.get, self.lookup(body.results)))
        own, made = (
            [all_of(self, pair) for pair in zip(known, new)]
            for known, new in zip(masks_of(op), (masks, found))
        )
        operands = list(map(self.gated, op.operands, masks))
        results = with_masks(self, op, operands, own, made, may_err=True)
        return [self.with_mask(self.gated(x, mask), mask) for x, mask in zip(results, found)]

    # Control flow

    def _control_flow(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        is_loop = isinstance(op, LoopOp)
        ends = zip(op.results, op.carry_in(op.body)) if isinstance(op, LoopOp) else zip(op.results)
        numbers = [n for n, values in enumerate(ends) if not self._doubted.isdisjoint(values)]
        carry = operands[len(operands) - len(op.results) :] if is_loop else []
        starts = [explicit(self, self.masks.get(carry[n]), carry[n]) for n in numbers if is_loop]
        regions = [self._region(op, region, numbers) for region in op.regions]
        types = [result.type for result in op.results]
        types += [_mask_type(op.results[n]) for n in numbers]
        results = self.add(op.name, [*operands, *starts], types, op.params, regions=regions)
        self.masks.update(zip((results[n] for n in numbers), results[len(op.results) :]))
        return results[: len(op.results)]

    def _region(self, op: Op, old: Region, numbers: list[int]) -> Region:
        args = list(map(self.like, old.args))
        self.mapping.update(zip(old.args, args))
        if isinstance(op, LoopOp):
            carry = self.lookup(op.carry_in(old))
            args += (self.masks.setdefault(carry[n], Value(_mask_type(carry[n]))) for n in numbers)
        with self.region(args) as new:
            self.rewrite_ops(old.ops)
            results = self.lookup(old.results)
            is_test = isinstance(op, LoopOp) and old is not op.body
            ends = [] if is_test else [results[n] for n in numbers]
            new.results = (*results, *(explicit(self, self.masks.get(x), x) for x in ends))
        return new

    # Memory. An element is real if its shadow's count is 0. Every shadow starts as zeros, so where
    # the ref starts undefined, the shadow holds each count less 1.

    def _shadow_buffers(self) -> list[Buffer]:
        footprints, found = self._flow.footprints, []
        for memory in footprints.written:
            uses = footprints.of(memory)
            refs = list(dict.fromkeys(use.ref for use in uses))
            is_read = any(isinstance(use.op, LoadOp) for use in uses)
            has_one_block = len({footprints.whole_block(ref).block for ref in refs}) == 1
            if memory in self._doubted & footprints.buffers.keys() and is_read and has_one_block:
                found.append(_shadow_of(footprints.buffers[refs[0]]))
                self._shadows[memory] = found[-1].ref
        return found

    def _access(self, op: AccessOp, operands: list[Value]) -> Sequence[Value]:
        access, memory = Access.unpack(operands, op.params), self._flow.memory(op.ref)
        shadow, start = None, int(memory in self._flow.unset)
        if memory in self._shadows and not any(isinstance(x, RefBitcastOp) for x in op.ref.views):
            shadow = access.replace(ref=rebased(self, op.ref, self._shadows[memory]), other=None)
        results = self.copy(op, operands)
        if isinstance(op, LoadOp):
            mask = self._loaded_mask(op, access, shadow, start)
            return [self.with_mask(self.gated(results[0], mask), mask)]
        if shadow is not None and not results:
            (value,) = access.values
            count = self.apply(_count, explicit(self, self.masks.get(value), value))
            count = self.apply(lax.sub, count, start) if not op.reads else count
            shadowed, params = shadow.replace(values=(count,)).pack()
            self.copy(op, shadowed, params={**op.params, **params})
        return results

    def _loaded_mask(self, op: LoadOp, access: Access, shadow: Access | None, start: int) -> Mask:
        index, masks = access.index, [self.masks.get(access.mask)]
        if shadow is not None:
            other = None if access.mask is None else self.full(index.shape, 0, _COUNT)
            shadowed, params = shadow.replace(other=other).pack()
            (count,) = self.add(
                op.name, shadowed, [ArrayType(index.shape, _COUNT)], {**op.params, **params}
            )
            masks.append(self.apply(lax.eq, count, -start))
        for dim in index.dims:
            if (own := self.masks.get(dim.start)) is not None:
                places = range(index.array_position, index.array_position + own.ndim)
                masks.append(self.apply(laid_over, own, places=tuple(places), shape=index.shape))
        mask = all_of(self, masks[1:])
        if access.mask is not None and (mask or access.other in self.masks):
            cases = (explicit(self, x, op.result) for x in (mask, self.masks.get(access.other)))
            mask = self.apply(lax.select, access.mask, *cases)
        return all_of(self, [masks[0], mask])


def _mask_type(value: Value) -> ArrayType:
    return ArrayType(value.shape, np.dtype(np.bool_))


def _shadow_type(ref: Value) -> RefType:
    return RefType(ref.shape, _COUNT, ref.space)


def _shadow_of(buffer: Buffer) -> Buffer:
    return Buffer(
        role="scratch" if buffer.role == "scratch" else "output",
        ref=Value(_shadow_type(buffer.ref), name=f"shadow of {buffer.ref.name}"),
        origin=buffer.origin,
        array=ArrayType(buffer.array.shape, _COUNT),
        block=buffer.block,
        index_map=buffer.index_map,
        location=buffer.location,
        batch_dims=buffer.batch_dims,
    )


def _count(mask: Any) -> Any:
    return (~mask).astype(_COUNT)
