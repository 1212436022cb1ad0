"""Brings the last step of a run to one form: it reads totals from scratch, and changes none.

Kernels often sum in an output, and finish in place, as in `o_ref[...] = relu(o_ref[...])`.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax import lax

from ....lowering.analysis.assumptions import Assumptions
from ....lowering.analysis.dependence import Dependences
from ....lowering.analysis.footprints import Footprints
from ....lowering.analysis.forms import Forms
from ....lowering.analysis.index_maps import has_a_block_for_each_run, resting_axes
from ....lowering.importer.kernel import whole_buffer
from ....lowering.importer.memory import read_whole
from ....lowering.ir import CondOp, Kernel, LoadOp, Op, StoreOp, Value
from ....lowering.ir.indexing import Access, Index
from ....lowering.rewriter import Rewriter
from ..sweeps import memory_used
from .runs import Run, takes_all


def with_state_in_scratch(kernel: Kernel) -> Kernel:
    """An output that a run loads from is kept in scratch, and stored at the run's last step."""
    footprints, rewriter = Footprints(kernel), Rewriter(kernel)
    runs: dict[Value, Run] = {}
    for output in kernel.outputs:
        is_loaded = any(isinstance(use.op, LoadOp) for use in footprints.through(output.ref))
        if is_loaded and output.alias is None and output.ref.space in ("default", "vmem"):
            run = Run.along(kernel, resting_axes(footprints, output))
            if run is not None and has_a_block_for_each_run(footprints, output):
                runs[output.ref] = run
    if not runs:
        return kernel
    scratch = [whole_buffer("scratch", ref.type, ref.name, "scratch") for ref in runs]
    rewriter.mapping.update((ref, buffer.ref) for ref, buffer in zip(runs, scratch))
    with rewriter.region() as body:
        rewriter.rewrite_ops(kernel.body.ops)
        for ref, run in runs.items():
            with rewriter.region() as otherwise, rewriter.region() as at_last:
                total = read_whole(rewriter, rewriter.mapping[ref])
                rewriter.store(Access(ref, Index.whole(ref.shape)), total)
            is_last = run.test_for(rewriter, run.last)
            rewriter.add("cond", [is_last], (), regions=[otherwise, at_last])
    return kernel.replace(buffers=(*kernel.buffers, *scratch), body=body)


def with_epilogue_on_values(kernel: Kernel) -> tuple[Kernel, set[Value]]:
    """What a run stores to scratch at its very end becomes values. Also gives those refs.

    No later step can see such a store, since the scratch carries nothing beyond the run.
    """
    dependences = Dependences(kernel)
    runs = {x.ref: Run.of(dependences, x.ref) for x in kernel.with_role("scratch")}
    for run in dict.fromkeys(filter(None, runs.values())):
        ending = _ending(kernel, dependences.footprints.forms, run)
        ops = [op for cond in ending for op in cond.regions[1].ops]
        refs = {op.ref for op in ops if isinstance(op, StoreOp) and runs.get(op.ref) == run}
        uses = (op for cond in ending for op in cond.regions[1].walk() if memory_used(op) in refs)
        if refs and all(op in ops and takes_all(op) for op in uses):
            return _Promoter(kernel, ending, refs).run(), refs
    return kernel, set()


def _ending(kernel: Kernel, forms: Forms, run: Run) -> list[Op]:
    """The branches for just the last step, after which the body touches no memory."""
    found, at_last = list[Op](), Assumptions().given(run.conditions(run.last))
    for op in reversed(kernel.body.ops):
        if isinstance(op, CondOp) and op.index.dtype == bool and not op.results:
            taken = forms.of(op.index), 1
            is_taken = at_last is not None and at_last.imply(taken) and not op.regions[0].ops
            if is_taken and run.is_only_at(run.last, Assumptions().given([taken])):
                found.insert(0, op)
                continue
        if op.regions or op.effectful or op.reads:
            break
    return found


class _Promoter(Rewriter):
    """Joins the branches of `ending`, in the place of the last."""

    def __init__(self, kernel: Kernel, ending: list[Op], refs: set[Value]) -> None:
        super().__init__(kernel)
        self._ending, self._refs = ending, refs
        self._held: dict[Value, Value] | None = None

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op is self._ending[-1]:
            with self.region() as otherwise, self.region() as at_last:
                self._held = {}
                self.rewrite_ops([x for cond in self._ending for x in cond.regions[1].ops])
            return self.copy(op, operands, regions=(otherwise, at_last))
        if op in self._ending:
            return ()
        ref = memory_used(op)
        if self._held is None or ref is None or ref not in self._refs:
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        if isinstance(op, StoreOp):
            self._held[ref] = access.values[0]
            return ()
        if ref not in self._held:
            return self.copy(op, operands)
        held = self.apply(lax.reshape, self._held[ref], new_sizes=access.index.shape)
        if isinstance(op, LoadOp):
            return [held]
        self._held[ref] = self.apply(lax.add, held, access.values[0])
        return ()
