"""Finds the slices that kernels write as index arrays, such as `ref[start + jnp.arange(n)]`."""

from __future__ import annotations

from collections.abc import Sequence

from jax import lax

from ...lowering.ir import ArrayType, Kernel, Op, Value
from ...lowering.ir.indexing import ACCESS_OPS, Access, Dim, Gather, Index, Point, Range
from ...lowering.rewriter import Rewriter
from ..affine import Lane, affine


def find_slices(kernel: Kernel) -> Kernel:
    accesses = (Access.of(op) for op in kernel.body.walk() if op.name in ACCESS_OPS)
    return _SliceFinder(kernel).run() if any(a.index.has_arrays for a in accesses) else kernel


class _SliceFinder(Rewriter):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name not in ACCESS_OPS:
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        index = self._as_slices(access.index) if access.index.has_arrays else None
        if index is None:
            return self.copy(op, operands)

        def reshaped(value: Value | None) -> Value | None:
            return value and self.apply(lax.reshape, value, new_sizes=index.shape)

        values = tuple(map(reshaped, access.values))
        sliced = Access(access.ref, index, values, reshaped(access.mask), reshaped(access.other))
        new_operands, params = sliced.pack()
        types = tuple(Value(ArrayType(index.shape, result.dtype)) for result in op.results)
        results = self.copy(op, new_operands, params={**op.params, **params}, results=types)
        return [self.apply(lax.reshape, x, new_sizes=access.index.shape) for x in results]

    def _as_slices(self, index: Index) -> Index | None:
        dims: list[Dim] = []
        axes = []  # The axis of the old result that each new one stands for.
        for position, dim in enumerate(index.dims):
            if not isinstance(dim, Gather):
                dims.append(dim)
                axes += [index.result_axis(position)] if isinstance(dim, Range) else []
                continue
            form = affine(dim.indices)
            lanes = [atom for atom in form.terms if isinstance(atom, Lane)]
            opaque = any(isinstance(atom, Value) and atom.ndim for atom in form.terms)
            if opaque or len(lanes) > 1 or (lanes and form.terms[lanes[0]] < 0):
                return None
            if not lanes:
                dims.append(Point(form.build(self, dim.indices.dtype)))
                continue
            start = form.without(lanes[0]).build(self, dim.indices.dtype)
            dims.append(Range(start, index.array_shape[lanes[0].number], form.terms[lanes[0]]))
            axes.append(index.array_position + lanes[0].number)
        long_axes = [axis for axis, size in enumerate(index.shape) if size != 1]
        same_order = [axis for axis in axes if index.shape[axis] != 1] == long_axes
        return Index(tuple(dims)) if same_order else None
