"""Makes an axis of the grid of a kernel's main loop, and scratch of the loop's carries.

A kernel for a GPU loops where one for a TPU has one more axis. Both then get the same stages. The
results stay the same, since the ops before the loop, which every step repeats, change no memory.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from ....core.language.grid import GridAxis
from ....core.language.specs import Blocked
from ....lowering.analysis.footprints import Footprints
from ....lowering.analysis.integers import bounds_of
from ....lowering.analysis.linear import Linear
from ....lowering.importer.kernel import whole_buffer
from ....lowering.importer.memory import read_whole, write_whole
from ....lowering.ir import (
    Buffer,
    DotOp,
    ForOp,
    Kernel,
    LoadOp,
    Op,
    RefType,
    Region,
    Value,
)
from ....lowering.ir.indexing import Access, Range
from ....lowering.passes.simplification import simplify
from ....lowering.rewriter import Rewriter, drop_dead_code
from ..custom import needs_whole_cotangent
from ..tapes import most_iterations

# A TPU's tile, in the last two dimensions.
_TILE = 8, 128


def with_loop_as_axis(kernel: Kernel) -> Kernel:
    loops = [op for op in kernel.body.ops if isinstance(op, ForOp)]
    if len(loops) != 1 or kernel.with_role("scratch") or not all(kernel.sizes):
        return kernel
    (loop,), footprints = loops, Footprints(kernel)
    position, (low, high) = kernel.body.ops.index(loop), bounds_of(loop.counter)
    so_far = Region((), kernel.body.ops[: position + 1], ())
    read = {footprints.memory.get(ref) for ref in so_far.refs_read()}
    if any(op.effectful for op in so_far.ops) or not read.isdisjoint([None, *footprints.written]):
        return kernel
    if any(map(needs_whole_cotangent, Region((), so_far.ops[:-1], ()).walk())):
        return kernel
    has_dots = any(isinstance(op, DotOp) for op in loop.body.walk())
    # The axis has every value that the counter may take, and at most half of that is to be idle.
    is_dense = 0 < high - low < min(2 * (most_iterations(footprints.forms, loop) or 0), 1 << 16)
    if not has_dots or not is_dense or not all(value.ndim for value in loop.results):
        return kernel
    unrolled = drop_dead_code(simplify(_Unroller(kernel, loop, position).unrolled()))
    return drop_dead_code(_Narrower(unrolled).run())


class _Unroller(Rewriter):
    def __init__(self, kernel: Kernel, loop: ForOp, position: int) -> None:
        self._low, high = bounds_of(loop.counter)
        super().__init__(kernel.replace(grid=(*kernel.grid, GridAxis(high - self._low + 1))))
        self._loop, self._position, self._last = loop, position, high - self._low
        types = (RefType(value.shape, value.dtype) for value in loop.results)
        self._scratch = [whole_buffer("scratch", type_, "carry", "scratch") for type_ in types]

    def unrolled(self) -> Kernel:
        loop, ops = self._loop, self.kernel.body.ops
        with self.region() as body:
            self.rewrite_ops(ops[: self._position])
            self.location, step = loop.location, self.grid_query("program_id", len(self.grid) - 1)
            self._when(self.apply(lax.eq, step, 0), lambda: self._write(loop.carry))
            counter = self.apply(lax.add, self.convert(step, loop.counter.dtype), self._low)
            self.mapping[loop.counter] = counter
            self._when(self.apply(_is_between, counter, *self.lookup(loop.deciders)), self._iterate)
            self._when(self.apply(lax.eq, step, self._last), self._finish)
        return self.kernel.replace(buffers=(*self.kernel.buffers, *self._scratch), body=body)

    def _when(self, condition: Value, build: Callable[[], None]) -> None:
        with self.region() as otherwise, self.region() as then:
            build()
        self.add("cond", [condition], (), regions=[otherwise, then])

    def _read(self, values: Sequence[Value]) -> None:
        self.mapping.update((x, read_whole(self, y.ref)) for x, y in zip(values, self._scratch))

    def _write(self, values: Sequence[Value]) -> None:
        for buffer, value in zip(self._scratch, self.lookup(values)):
            write_whole(self, buffer.ref, value)

    def _iterate(self) -> None:
        self._read(self._loop.carried)
        self.rewrite_ops(self._loop.body.ops)
        self._write(self._loop.body.results)

    def _finish(self) -> None:
        self._read(self._loop.results)
        self.rewrite_ops(self.kernel.body.ops[self._position + 1 :])


def _is_between(counter: Any, lower: Any, upper: Any) -> Any:
    return (lower <= counter) & (counter < upper)


class _Narrower(Rewriter):
    """If each step along the last axis loads its own slice of an input, that becomes the block."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._footprints, self._axis = Footprints(kernel), len(kernel.grid) - 1
        self._slices: dict[Value, tuple[int, int]] = {}  # For each old ref: its axis, and a size.

    def _slice_of(self, buffer: Buffer) -> tuple[int, int] | None:
        footprints, steps = self._footprints, self.kernel.sizes[-1] or 0
        ops = [use.op for use in footprints.of(footprints.memory[buffer.ref])]
        loads = [op for op in ops if isinstance(op, LoadOp) and op.ref is buffer.ref]
        if buffer.role != "input" or not buffer.is_windowed or not loads or len(loads) < len(ops):
            return None
        step = Linear.of(footprints.forms.axis(self._axis))
        for axis, dim in enumerate(buffer.visible_dims):
            size, rest = divmod(buffer.ref.shape[axis], steps)
            unit = (*[1] * len(buffer.block), *_TILE)[dim + 2]
            if rest or size % unit or buffer.block[dim] != Blocked(buffer.array.shape[dim]):
                continue
            parts = (op.access.index.dims[axis] for op in loads)
            if all(
                isinstance(x, Range)
                and (footprints.forms.of(x.start), x.size, x.stride) == (step * size, size, 1)
                for x in parts
            ):
                return axis, size
        return None

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        if (found := self._slice_of(buffer)) is None:
            return buffer
        self._slices[buffer.ref] = axis, size = found
        dim, old = buffer.visible_dims[axis], buffer.ref
        type_ = RefType(_replaced(old.shape, axis, size), old.dtype, old.space)
        ref = self.mapping[old] = Value(type_, name=old.name)
        with self.region() as index_map:
            self.rewrite_ops(buffer.index_map.ops)
            step = self.grid_query("program_id", self._axis)
            index_map.results = _replaced(self.lookup(buffer.index_map.results), dim, step)
        block = _replaced(buffer.block, dim, Blocked(size))
        return dataclasses.replace(buffer, ref=ref, block=block, index_map=index_map)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, LoadOp) or op.ref not in self._slices:
            return self.copy(op, operands)
        access, (axis, size) = Access.unpack(operands, op.params), self._slices[op.ref]
        dims = _replaced(access.index.dims, axis, Range(0, size))
        operands, params = access.replace(index=dataclasses.replace(access.index, dims=dims)).pack()
        return self.copy(op, operands, params={**op.params, **params})


def _replaced(items: Sequence[Any], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])
