"""Makes one `addupdate` of a load, an addition and a store to the same place."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from ...analysis.dependence import Dependences
from ...analysis.variation import memory_of
from ...ir import AccessOp, AtomicOp, Kernel, LoadOp, Op, Region, StoreOp, Value
from ...ir.indexing import Access
from ...rewriter import Rewriter, drop_dead_code
from .parts import Machine, count_programs, shared_outputs
from .recognition import starts_of_sum


def with_updates(kernel: Kernel, refs: Collection[Value] | None = None) -> Kernel:
    """Changes the sums in all memory, or just in `refs`."""
    return drop_dead_code(_Sums(kernel, refs).run())


def in_any_order(kernel: Kernel, machine: Machine) -> Kernel:
    """Lets programs add to an output together, if it gets its first values from an input."""
    dependences, ops = Dependences(kernel), set(kernel.body.walk())
    if count_programs(dependences) >= machine.programs:
        return kernel
    footprints, axes = dependences.footprints, range(len(kernel.grid))
    shared = {x for axis in axes for x in shared_outputs(dependences, axis) or ()}
    aliased = (x.ref for x in shared if x.alias is not None)
    refs = [ref for ref in aliased if starts_of_sum(footprints, footprints.memory[ref], ops) == []]
    return with_updates(kernel, refs) if refs else kernel


class _Sums(Rewriter):
    def __init__(self, kernel: Kernel, refs: Collection[Value] | None) -> None:
        super().__init__(kernel)
        self._memory, self._refs = memory_of(kernel), refs
        regions = [kernel.body, *(x for op in kernel.body.walk() for x in op.regions)]
        self._uses = collections.Counter(x for op in kernel.body.walk() for x in op.operands)
        self._uses.update(x for region in regions for x in region.results)
        self._terms: dict[Op, Value] = {}
        for region in regions:
            self._find_terms(region)

    def _find_terms(self, region: Region) -> None:
        fresh: dict[Value, LoadOp] = {}  # The loads whose memory has not been written since.
        for op in region.ops:
            if isinstance(op, LoadOp) and (self._refs is None or op.ref.root in self._refs):
                fresh[op.result] = op
            elif isinstance(op, StoreOp) and (total := op.access.values[0].producer):
                terms = total.operands if total.name == "add" else ()
                for old, term in zip(terms, terms[::-1]):
                    if old in fresh and _is_same_place(fresh[old], op):
                        self._terms[op] = term
            written = {view.root for view in op.writes}.union(*map(Region.refs_written, op.regions))
            if stale := {self._memory.get(ref, ref) for ref in written}:
                fresh = {x: load for x, load in fresh.items() if self._read_by(load) not in stale}

    def _read_by(self, load: LoadOp) -> Value:
        return self._memory.get(load.ref.root, load.ref.root)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        is_atomic_sum = isinstance(op, AtomicOp) and op.params["kind"] == "add"
        if op not in self._terms and not (is_atomic_sum and not self._uses[op.result]):
            return self.copy(op, operands)
        access = Access.unpack(operands, op.params)
        if op in self._terms:
            access = access.replace(values=tuple(self.lookup([self._terms[op]])))
        new_operands, params = access.pack()
        self.add("addupdate", new_operands, (), {**op.params, **params})
        return ()


def _is_same_place(load: AccessOp, store: AccessOp) -> bool:
    old, new = load.access, store.access
    is_plain = old.mask is None and new.mask is None and not new.index.has_arrays
    return is_plain and old.ref is new.ref and old.index == new.index
