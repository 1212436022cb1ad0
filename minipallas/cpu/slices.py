"""Finds the slices that kernels write as index arrays, such as `ref[start + jnp.arange(n)]`."""

from __future__ import annotations

from collections.abc import Sequence

from jax import lax

from ..lowering.analysis.forms import Forms
from ..lowering.analysis.linear import Lane
from ..lowering.ir import AccessOp, ArrayType, Kernel, Op, Value
from ..lowering.ir.indexing import Access, Dim, Gather, Index, Point, Range
from ..lowering.rewriter import Rewriter


def find_slices(kernel: Kernel) -> Kernel:
    accesses = (op.access for op in kernel.body.walk() if isinstance(op, AccessOp))
    return _SliceFinder(kernel).run() if any(a.index.has_arrays for a in accesses) else kernel


class _SliceFinder(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._forms = Forms(kernel, shallow=True)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, AccessOp):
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
            form = self._forms.of(dim.indices)
            lanes = [atom for atom in form.terms if isinstance(atom, Lane)]
            opaque = any(atom.per_element and atom not in lanes for atom in form.terms)
            if opaque or len(lanes) > 1 or (lanes and form.terms[lanes[0]] < 0):
                return None
            if not lanes:
                dims.append(Point(self.field(form, dim.indices.dtype)))
                continue
            start = self.field(form.without(lanes[0]), dim.indices.dtype)
            dims.append(Range(start, index.array_shape[lanes[0].number], form.terms[lanes[0]]))
            axes.append(index.array_position + lanes[0].number)
        long_axes = [axis for axis, size in enumerate(index.shape) if size != 1]
        same_order = [axis for axis in axes if index.shape[axis] != 1] == long_axes
        return Index(tuple(dims)) if same_order else None
