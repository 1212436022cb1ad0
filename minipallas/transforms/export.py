"""From the IR back to a `Launch`, which JAX can transform like any that a user wrote."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from ..core import compat
from ..core.calls.launch import Launch, Operand
from ..core.language import access as masked
from ..core.language.control import run_scoped
from ..core.language.effects import KERNEL_PRIMITIVES
from ..core.language.grid import num_programs, program_id, tracing_grid
from ..core.language.memory import MemoryRef, TpuMemorySpace
from ..core.language.refs import View, array_position, as_view, pad_ref
from ..core.language.sync import sync_copy
from ..lowering.importer.indexers import positions
from ..lowering.importer.walker import aval_of, trace
from ..lowering.ir import (
    AccessOp,
    AllocOp,
    ArrayType,
    Buffer,
    CondOp,
    ConstantOp,
    DeviceIdOp,
    ForOp,
    IndexedOp,
    Kernel,
    LoadOp,
    NumProgramsOp,
    Op,
    ProgramIdOp,
    RefBitcastOp,
    RefIndexOp,
    RefPadOp,
    RefTransposeOp,
    Region,
    StoreOp,
    Type,
    Value,
    ViewOp,
    is_64_bit,
)
from ..lowering.ir.indexing import Access, Index, Point, Range

# A note on a load or store: its ref is in HBM, which a TPU reaches only with a DMA.
BY_DMA = "by_dma"
_INT32 = ArrayType((), np.dtype(np.int32))


def export(kernel: Kernel, source: Launch) -> Launch:
    """A call that runs `kernel`, with the settings and the source lines of `source`.

    The kernel has no `scope`, no extras and no axis that is marked as batched.
    """
    equations = {compat.user_location(eqn): eqn for eqn in source.equations()}
    x64 = any(is_64_bit(x.dtype) for op in kernel.walk() for x in (*op.operands, *op.results))
    like = source.outputs[0].aval  # In a `shard_map`, it says on which devices a result differs.
    sharding = like.sharding.update(spec=jax.P())
    prefetch = [buffer.ref for buffer in kernel.with_role("prefetch")]

    def traced(region: Region, refs: Sequence[Value], rank: int = 0) -> Any:
        def run(*args: Any) -> list[Any]:
            exporter = _Exporter(kernel, region, equations, args[:rank])
            exporter.values.update(zip(refs, args[rank:]))
            return exporter.region(region)

        types: list[Type] = [*[_INT32] * rank, *(ref.type for ref in refs)]
        with tracing_grid(kernel.grid), compat.extend_axis_env(kernel.mesh):
            return trace(run, types, x64)

    def operand(buffer: Buffer) -> Operand:
        index_map = None
        if not buffer.is_whole:
            index_map = traced(buffer.index_map, prefetch, len(kernel.grid)).jaxpr
        return Operand(
            name=buffer.ref.name,
            origin=buffer.origin,
            aval=like.update(shape=buffer.array.shape, dtype=buffer.array.dtype, sharding=sharding),
            block=buffer.block,
            space=buffer.ref.space,
            index_map=index_map,
            pipeline_mode=buffer.pipeline_mode,
            location=buffer.location,
            stacked_dims=buffer.batch_dims,
            discarded=buffer.discarded,
        )

    body = traced(kernel.body, [buffer.ref for buffer in kernel.buffers])
    params = source.compiler_params
    return dataclasses.replace(
        source,
        name=kernel.name,
        jaxpr=body.jaxpr,
        constants=tuple(body.constants),
        arguments=tuple(range(len(kernel.operands) + len(kernel.outputs))),
        grid=kernel.grid,
        inputs=tuple(map(operand, kernel.operands)),
        outputs=tuple(map(operand, kernel.outputs)),
        scratch_names=tuple(buffer.ref.name for buffer in kernel.with_role("scratch")),
        num_prefetch=len(prefetch),
        aliases=tuple((x.alias, n) for n, x in enumerate(kernel.outputs) if x.alias is not None),
        compiler_params=params and params._derived([bool(x.independent) for x in kernel.grid]),
        cost_estimate=kernel.cost_estimate,
        origins=(),
    )


def evaluate(op: Op, operands: Sequence[Any]) -> list[Any]:
    """What an op that has a primitive, or a `function` as its parameter, gives in JAX."""
    if op.primitive is None:
        return op.params["function"](*operands)
    results = op.primitive.bind(*operands, **op.primitive.get_bind_params(dict(op.params)))
    return results if op.primitive.multiple_results else [results]


class _Exporter:
    """Traces one region of a kernel. In an index map, the grid's `point` is given."""

    def __init__(
        self, kernel: Kernel, region: Region, equations: dict[Any, Any], point: Sequence[Any]
    ) -> None:
        self.values: dict[Value, Any] = {}
        self._kernel, self._equations, self._point = kernel, equations, point
        self._copies = _copies(region)
        self._copied = set(self._copies.values())

    def region(self, region: Region, *args: Any) -> list[Any]:
        self.values.update(zip(region.args, args))
        allocated = [op.result for op in region.ops if isinstance(op, AllocOp)]
        names = {f"{ref.name} #{number}": ref for number, ref in enumerate(allocated)}

        def run(**refs: Any) -> list[Any]:
            self.values.update((names[name], ref) for name, ref in refs.items())
            for op in region.ops:
                if not isinstance(op, AllocOp) and op not in self._copied:
                    eqn = self._equations.get(op.location)
                    with compat.as_if_from(eqn) if eqn else contextlib.nullcontext():
                        self.values.update(zip(op.results, self._op(op)))
            return self._lookup(region.results)

        types: dict[str, Any] = {name: _memory(ref.type) for name, ref in names.items()}
        return run_scoped(run, **types) if types else run()

    def _lookup(self, values: Sequence[Value]) -> list[Any]:
        return [self.values[value] for value in values]

    def _op(self, op: Op) -> Sequence[Any]:
        if isinstance(op, StoreOp) and op in self._copies:
            sync_copy(self._selected(self._copies[op]), self._selected(op))
            return []
        operands = self._lookup(op.operands)
        if op.regions:
            return self._control_flow(op, operands)
        if isinstance(op, AccessOp):
            return _access(op, self._selected(op), Access.unpack(operands, op.params))
        if isinstance(op, ViewOp):
            return [self._selected(op) if isinstance(op, RefIndexOp) else _view(op, operands[0])]
        if isinstance(op, ConstantOp):
            return [_constant(op)]
        if isinstance(op, ProgramIdOp):
            return [self._point[op.axis] if self._point else program_id(**op.params)]
        if isinstance(op, NumProgramsOp):
            return [num_programs(**op.params)]
        if isinstance(op, DeviceIdOp):
            return [self._device_id()]
        if op.name in KERNEL_PRIMITIVES:
            tree, types = jax.tree.structure(operands), tuple(aval_of(x.type) for x in op.results)
            return KERNEL_PRIMITIVES[op.name].bind(*operands, operand_tree=tree, results=types)
        return evaluate(op, operands)

    def _device_id(self) -> Any:
        number: Any = np.int32(0)
        for name, size in self._kernel.mesh:
            number = number * np.int32(size) + lax.axis_index(name)
        return number

    def _control_flow(self, op: Op, operands: list[Any]) -> Sequence[Any]:
        regions: list[Callable[..., Any]] = [functools.partial(self.region, x) for x in op.regions]
        if isinstance(op, CondOp) and op.index.dtype == np.bool_:
            return lax.cond(operands[0], regions[1], regions[0])
        if isinstance(op, CondOp):
            return lax.switch(operands[0], regions)
        if isinstance(op, ForOp):
            lower, upper, *carry = operands
            return lax.fori_loop(lower, upper, lambda i, state: regions[0](i, *state), carry)
        return lax.while_loop(lambda x: regions[0](*x)[0], lambda x: regions[1](*x), operands)

    def _selected(self, op: IndexedOp) -> View:
        """The part of its ref that an op with an index names."""
        ref, *fields = self._lookup(op.operands[: 1 + len(op.access.index.flatten()[1])])
        # A literal would be taken for an index that the user wrote, which has to be in bounds.
        computed = (x if isinstance(x, compat.Tracer) else lax.max(x, x) for x in fields)
        index: Index = op.static_index.fill(computed)
        if index.is_whole(op.ref.shape):
            return as_view(ref)
        is_range = [isinstance(dim, Range) for dim in index.dims]
        if index.has_arrays and array_position(is_range) != index.array_position:
            return as_view(ref).at[tuple(positions(index))]
        return as_view(ref).at[tuple(map(_term, index.dims))]


def _term(dim: Any) -> Any:
    if isinstance(dim, Range):
        return compat.Slice(dim.start, dim.size, dim.stride)
    return dim.index if isinstance(dim, Point) else dim.indices


def _memory(type_: Type) -> MemoryRef:
    aval = aval_of(type_)
    return MemoryRef(aval.inner_aval, aval.memory_space)


def _constant(op: Op) -> Any:
    value, type_ = op.params["value"], op.result.type
    assert isinstance(type_, ArrayType)
    if value.ndim:
        return value
    # Lowering narrows what is 64 bits wide only by default.
    return value.item() if type_.weak and is_64_bit(value.dtype) else value[()]


def _view(op: Op, ref: Any) -> View:
    if isinstance(op, RefTransposeOp):
        return as_view(ref).transpose(op.permutation)
    if isinstance(op, RefBitcastOp):
        return as_view(ref).bitcast(op.result.dtype)
    if isinstance(op, RefPadOp):
        return pad_ref(ref, op.result.shape)
    return as_view(ref).reshape(op.result.shape)


def _copies(region: Region) -> dict[Op, LoadOp]:
    """For each store that is one DMA together with the load just before it, that load."""
    regions = [region, *(inner for op in region.walk() for inner in op.regions)]
    uses = collections.Counter(x for op in region.walk() for x in op.operands)
    uses.update(x for each in regions for x in each.results)
    found: dict[Op, LoadOp] = {}
    for each in regions:
        accesses = [op for op in each.ops if op.effectful or op.regions or isinstance(op, AccessOp)]
        for load, store in itertools.pairwise(accesses):
            if not (isinstance(load, LoadOp) and isinstance(store, StoreOp)):
                continue
            if load.is_masked or store.is_masked:
                continue
            is_moved = store.access.values == load.results and uses[load.result] == 1
            if is_moved and (BY_DMA in load.params or BY_DMA in store.params):
                found[store] = load
    return found


def _access(op: Op, view: View, access: Access) -> list[Any]:
    if BY_DMA not in op.params:
        return _direct_access(op.name, view, access)

    def staged(block: Any) -> list[Any]:
        if not isinstance(op, StoreOp) or access.mask is not None:
            sync_copy(view, block)
        results = _direct_access(op.name, as_view(block), access)
        if not isinstance(op, LoadOp):
            sync_copy(block, view)
        return results

    return run_scoped(staged, TpuMemorySpace.VMEM(view.shape, view.dtype))


def _direct_access(name: str, view: View, access: Access) -> list[Any]:
    """An op of this name is a load, a store or an addupdate."""
    if name == "load" and access.mask is None:
        return [view[...]]
    if name == "load":
        return [masked.load(view, mask=access.mask, other=access.other)]
    if access.mask is not None:
        write = masked.store if name == "store" else masked.atomic_add
        write(view, None, *access.values, mask=access.mask)
    elif name == "store":
        view[...] = access.values[0]
    elif access.index.has_arrays:
        jax.ref.addupdate(view, None, *access.values)
    else:
        view[...] += access.values[0]
    return []
