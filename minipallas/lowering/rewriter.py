"""The base of passes: copies a kernel op by op, and lets a subclass change what it likes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax import lax

from .analysis.linear import Axis, Linear, Opaque
from .builder import has_effect
from .failures import blame
from .importer import Importer
from .ir import Buffer, Kernel, Op, Region, SwapOp, Type, Value


class Rewriter(Importer):
    """`mapping` takes old values to their replacements. A value that it lacks stands for itself."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel.grid, kernel.mesh, kernel.location)
        self.kernel = kernel
        self.mapping: dict[Value, Any] = {}

    def run(self) -> Kernel:
        buffers = tuple(map(self.rewrite_buffer, self.kernel.buffers))
        return self.kernel.replace(buffers=buffers, body=self.rewrite_region(self.kernel.body))

    def rewrite_op(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        """Appends what replaces `op`, given its new operands, and returns the new results."""
        return self.copy(op, operands)

    def rewrite_type(self, type_: Type) -> Type:
        """The new type of copied results and region arguments."""
        return type_

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        return dataclasses.replace(buffer, index_map=self.rewrite_region(buffer.index_map))

    def rewrite_region(self, region: Region, args: Sequence[Value] | None = None) -> Region:
        if args is None:
            args = [self.like(arg) for arg in region.args]
            self.mapping.update(zip(region.args, args))
        origin = self.origin
        with self.region(args) as new:
            self.rewrite_ops(region.ops)
            new.results = tuple(self.lookup(region.results))
        self.origin = origin
        return new

    def rewrite_ops(self, ops: Sequence[Op]) -> None:
        for op in ops:
            self.location, self.origin = op.location, op.origin
            try:
                results = self.rewrite_op(op, self.lookup(op.operands))
            except Exception as failure:
                blame(failure, op.describe(), op.location)
                raise
            self.mapping.update(zip(op.results, results))

    def lookup(self, values: Sequence[Value]) -> list[Any]:
        return [self.mapping.get(value, value) for value in values]

    def copy(self, op: Op, operands: Sequence[Value], **changes: Any) -> tuple[Value, ...]:
        """Appends `op` with new operands and rewritten regions. `changes` replace its fields."""
        if op.regions and "regions" not in changes:
            changes["regions"] = tuple(map(self.rewrite_region, op.regions))
        results = changes.pop("results", None) or tuple(map(self.like, op.results))
        new = op.with_values(operands, results)
        for field, value in changes.items():
            setattr(new, field, value)
        if new.regions:
            new.effectful = has_effect(new)
        for result in results:
            result.producer = new
        self.ops.append(new)
        return results

    def compute(self, form: Linear, dtype: Any) -> Value:
        """Appends the ops of a sum of grid indices and of values that have been rewritten."""
        total = self.constant(form.constant, dtype)
        for atom, factor in form.terms.items():
            if isinstance(atom, Axis):
                value = self.grid_query("program_id", atom.number)
            else:
                assert isinstance(atom, Opaque)
                (value,) = self.lookup([atom.value])
            term = self.apply(lax.mul, self.convert(value, dtype), factor)
            total = self.apply(lax.add, total, term)
        return total

    def field(self, form: Linear, dtype: Any) -> Value | int:
        """`compute`, for a field of an index, which is an int where it is static."""
        return self.compute(form, dtype) if form.terms else form.constant

    def like(self, value: Value) -> Value:
        """A new value to stand for a copied result or region argument."""
        type_ = self.rewrite_type(value.type)
        return Value(type_, None, value.facts if type_ == value.type else None, value.name)


def drop_dead_ops(region: Region, live: set[Value] | None = None) -> Region:
    """Removes, in place, the ops whose results are unused. An unused swap becomes a store.

    A region that has no such ops, as every recorded one, is left as it is.
    """
    live = set() if live is None else live
    live.update(region.results)
    kept = []
    for op in reversed(region.ops):
        used = not live.isdisjoint(op.results)
        if not used and not op.effectful:
            continue
        if not used and isinstance(op, SwapOp):
            op = op.as_store()
        for inner in op.regions:
            drop_dead_ops(inner, live)
        live.update(op.operands)
        kept.append(op)
    region.ops[:] = kept[::-1]
    return region


def drop_dead_code(kernel: Kernel) -> Kernel:
    for region in (kernel.body, *(buffer.index_map for buffer in kernel.buffers)):
        drop_dead_ops(region)
    return kernel
