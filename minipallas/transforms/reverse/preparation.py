"""Brings a kernel to the few forms that are differentiated. Its results stay, but for padding.

What is left touches memory with `load`, `store` and `addupdate`, and has no `scope`. An aliased
pair of refs is one memory at every moment, and a scratch buffer carries something between steps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.calls.launch import Launch
from ...lowering.analysis.dependence import Dependences
from ...lowering.analysis.footprints import Footprints
from ...lowering.analysis.overlap import MOST_PAIRS, may_come_after, may_follow
from ...lowering.importer import import_kernel
from ...lowering.importer.walker import type_of
from ...lowering.ir import (
    Buffer,
    DmaStartOp,
    ForeignOp,
    Kernel,
    LoadOp,
    Op,
    ScopeOp,
    SemaphoreReadOp,
    SubcoreBarrierOp,
    SwapOp,
    SyncOp,
    Value,
)
from ...lowering.ir.indexing import Access
from ...lowering.passes.copies import lower_copy
from ...lowering.passes.local_dma import lower_local_dma
from ...lowering.passes.simplification import simplify
from ...lowering.passes.snapshots import snapshot_stale_inputs
from ...lowering.passes.sums.updates import with_updates
from ...lowering.passes.views import resolve_gathered_views
from ...lowering.rewriter import Rewriter, drop_dead_code
from ..carried import carried_axes
from ..export import BY_DMA
from .custom import RuleKeeper
from .padding.filling import Padding, fill, pad_arrays
from .padding.overhangs import with_overhangs
from .padding.static_gates import add_static_gates
from .padding.tracking import track_undefined
from .refusals import refusal
from .scans import with_stacks_in_refs


class Prepared(NamedTuple):
    """`kernel` takes and gives arrays that are padded so, by the position of their buffers."""

    kernel: Kernel
    paddings: dict[int, Padding]


def normalise(launch: Launch) -> Kernel:
    """The kernel of a launch, with loads and stores for its other effects on memory."""
    if (operand := launch.symbolic_operand) is not None:
        reason = f"{operand.label} has the shape {operand.aval.shape}, which must be static"
        raise refusal(launch.name, reason, launch.location, "Export it once for each shape.")
    importer = _FirstImporter(launch.grid, launch.mesh, launch.location)
    importer.kernel_name = launch.name
    quiet = dataclasses.replace(launch, order=launch.order or 1)  # No print, and no breakpoint.
    kernel = drop_dead_code(simplify(drop_dead_code(import_kernel(quiet, importer))))
    kernel = _Normaliser(kernel).run()
    if any(isinstance(op, DmaStartOp) for op in kernel.body.walk()):
        kernel = lower_local_dma(kernel)  # Their sizes are computed, so they need masks.
    return with_stacks_in_refs(resolve_gathered_views(kernel))


def prepare(kernel: Kernel) -> Prepared:
    """Finishes a kernel that `normalise` has begun."""
    kernel, extents = pad_arrays(kernel)
    positions = {x.ref: n for n, x in enumerate(kernel.buffers)}
    kernel = snapshot_stale_inputs(_with_own_copies(_with_steady_tables(kernel)))
    filled = fill(with_updates(kernel), extents)
    kernel = drop_dead_code(track_undefined(drop_dead_code(add_static_gates(filled))))
    kernel, extents = with_overhangs(kernel, extents)
    return Prepared(_with_local_scratch(kernel), {positions[x]: n for x, n in extents.items()})


class _FirstImporter(RuleKeeper):
    """Keeps what `pl.empty` gives apart from a NaN that the user wrote."""

    def equation(self, eqn: Any, operands: list[Value]) -> Sequence[Value]:
        if eqn.primitive.name in ("empty", "empty2"):
            return self.add("undefined", (), [type_of(x.aval) for x in eqn.outvars])
        return super().equation(eqn, operands)


def _with_steady_tables(kernel: Kernel) -> Kernel:
    """A prefetched operand that the kernel uses as its own state becomes a plain input."""
    written = kernel.body.refs_written()
    read_by_maps = set[Value]().union(*(x.index_map.refs_read() for x in kernel.buffers))
    for position in range(len(kernel.with_role("prefetch"))):
        table = kernel.buffers[position]
        is_aliased = any(source is table for source, _ in kernel.aliases)
        if is_aliased or (table.ref in written and table.ref in read_by_maps):
            reason = f"it changes the prefetched operand {table.label}"
            remedy = "Keep what changes in SMEM scratch, or in an output of its own."
            raise refusal(kernel.name, reason, kernel.location, remedy)
        if table.ref in written:
            wider = kernel.with_copy_of(table, dataclasses.replace(table, role="input"))
            unused = dataclasses.replace(table, ref=Value(table.ref.type, name=table.ref.name))
            kernel = wider.replace(
                buffers=tuple(unused if x is table else x for x in wider.buffers)
            )
    return kernel


class _Normaliser(Rewriter):
    """A copy happens when it starts, so a kernel of one core has no need of semaphores."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        footprints = Footprints(kernel)
        written = footprints.written
        self._constant = {ref for ref, memory in footprints.memory.items() if memory not in written}
        self._outermost = set(kernel.body.ops)
        self._loaded: dict[Access, Sequence[Value]] = {}

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.params.get("has_device") or op.params.get("has_core"):
            raise refusal(self.kernel.name, f"its {op.name} is for another core", op.location)
        if isinstance(op, SubcoreBarrierOp):
            raise refusal(self.kernel.name, "its subcores meet at a barrier", op.location)
        if isinstance(op, ForeignOp) and any(x.is_ref for x in operands):
            raise refusal(self.kernel.name, f"it gives a ref to {op.name}", op.location)
        if isinstance(op, ScopeOp):
            self.rewrite_ops(op.body.ops)
            return self.lookup(op.body.results)
        if isinstance(op, DmaStartOp) and None in (*operands[0].shape, *operands[1].shape):
            return self.copy(op, operands)
        if isinstance(op, DmaStartOp):
            self._copy_now(operands[0], operands[1], op.params["add"])
            return ()
        if isinstance(op, SemaphoreReadOp):
            raise refusal(self.kernel.name, "it reads a semaphore", op.location)
        if isinstance(op, SyncOp) and not op.results:
            return ()
        if isinstance(op, SwapOp):
            access = Access.unpack(operands, op.params)
            other = None if access.mask is None else access.values[0]
            old = self.load(access.replace(values=(), other=other))
            self.store(access, access.values[0])
            return [old]
        if isinstance(op, LoadOp) and op in self._outermost and operands[0] in self._constant:
            # Two loads of one block are one, so that it has one cotangent to store.
            access = Access.unpack(operands, op.params)
            if access not in self._loaded:
                self._loaded[access] = self.copy(op, operands)
            return self._loaded[access]
        return self.copy(op, operands)

    def _copy_now(self, source: Value, target: Value, adds: bool) -> None:
        lower_copy(self, source, target, adds, notes=_dma_notes)


def _dma_notes(view: Value) -> dict[str, bool]:
    """Marks an access to memory that a TPU reaches only by DMA."""
    return {BY_DMA: True} if view.space in ("any", "hbm", "host") else {}


def _with_own_copies(kernel: Kernel) -> Kernel:
    """An aliased input that never sees a write loses its alias, to a copy that nothing uses."""
    for position in range(len(kernel.aliases)):
        source, output = kernel.aliases[position]
        footprints = Footprints(kernel)
        reads = footprints.through(source.ref)
        writes = [use for use in footprints.through(output.ref) if use.writes]
        if not reads or any(use.writes for use in reads) or len(reads) * len(writes) > MOST_PAIRS:
            continue
        if not any(
            may_follow(footprints, write, read)
            or (not source.is_windowed and may_come_after(footprints, write, read))
            for write in writes
            for read in reads
        ):
            kernel = _aliased_to_a_copy(kernel, source, output)
    return kernel


def _aliased_to_a_copy(kernel: Kernel, source: Buffer, output: Buffer) -> Kernel:
    ref = Value(output.ref.type, name=source.ref.name)
    copy = dataclasses.replace(output, role="input", ref=ref, origin=source.origin, alias=None)
    moved = dataclasses.replace(output, alias=len(kernel.operands))
    wider = kernel.with_copy_of(source, copy)
    return wider.replace(buffers=tuple(moved if x is output else x for x in wider.buffers))


def _with_local_scratch(kernel: Kernel) -> Kernel:
    """Scratch that carries nothing from one step to another is allocated by each."""
    dependences, rewriter = Dependences(kernel), Rewriter(kernel)
    local = [x for x in kernel.with_role("scratch") if not carried_axes(dependences, x.ref)]
    with rewriter.region() as body:
        for buffer in local:
            (ref,) = rewriter.add("alloc", (), [buffer.ref.type])
            ref.name, rewriter.mapping[buffer.ref] = buffer.ref.name, ref
        rewriter.rewrite_ops(kernel.body.ops)
    return kernel.replace(buffers=tuple(x for x in kernel.buffers if x not in local), body=body)
