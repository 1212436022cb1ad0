"""Recognises a memory that holds a sum: each element may be set at one step, and is then added to.

The total is then the sum of what any division of the steps gives, if each part starts from zeros.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp

from ....core import compat
from ...analysis.assumptions import Condition
from ...analysis.footprints import Footprint, Footprints
from ...analysis.overlap import MOST_PAIRS, may_come_after, may_follow
from ...ir import (
    AddUpdateOp,
    AtomicOp,
    ConvertOp,
    Kernel,
    LoadOp,
    Op,
    RefBitcastOp,
    ScopeOp,
    SelectOp,
    StoreOp,
    Value,
)
from ...ir.indexing import Access
from ...rewriter import Rewriter, drop_dead_code

# A chain of more additions than this is not followed.
_LONGEST_CHAIN = 256


def given(use: Footprint, conditions: Sequence[Condition]) -> Footprint:
    """The use, at those times at which some more conditions hold."""
    both = (*use.place.conditions, *conditions)
    return use.replace(place=dataclasses.replace(use.place, conditions=both))


def starts_of_sum(
    footprints: Footprints, memory: Value, ops: Collection[Op]
) -> list[Footprint] | None:
    """The writes that set elements, if `ops` make a sum in `memory`; or else None.

    That needs a write that adds. And nothing may read the memory but to add to it, nor set an
    element that an earlier step has written.
    """
    uses = [use for use in footprints.of(memory) if use.op in ops]
    writes = [use for use in uses if use.writes]
    if not _is_summable(memory.dtype) or len(uses) * len(writes) > MOST_PAIRS:
        return None
    refs = (ref for use in uses if use.op for ref in (*use.op.reads, *use.op.writes))
    if any(isinstance(view, RefBitcastOp) for ref in refs for view in ref.views):
        return None
    users = collections.Counter(x for op in ops for x in op.operands)
    users.update(x for op in ops for region in op.regions for x in region.results)
    loads = {use.op: use for use in uses if isinstance(use.op, LoadOp)}
    starts, adds = [], False
    for write in writes:
        if isinstance(write.op, AddUpdateOp):
            adds = True
            continue
        if not isinstance(write.op, StoreOp):
            return None
        for load, dropped in _terms(footprints, write.op.value, users):
            if load in loads and _is_old_value(footprints, loads[load], write, writes):
                del loads[load]
                starts += [given(write, [condition]) for condition in dropped]
                adds = True
                break
        else:
            starts.append(write)
    if loads or not adds or any(may_follow(footprints, x, y) for x in writes for y in starts):
        return None
    return starts


def _is_summable(dtype: jnp.dtype) -> bool:
    """A float of 8 bits would round or overflow quite differently in another order."""
    fewest_bits = 8 if jnp.issubdtype(dtype, jnp.integer) else 16
    return jnp.issubdtype(dtype, jnp.number) and compat.itemsize_bits(dtype) >= fewest_bits


def _terms(
    footprints: Footprints, total: Value, users: collections.Counter[Value]
) -> Iterator[tuple[Op, list[Condition]]]:
    """The ops whose results are terms of `total` and are used for nothing else.

    Each comes with the conditions under any of which a `select` drops the term.
    """
    pending: list[tuple[Value, list[Condition]]] = [(total, [])]
    for _ in range(_LONGEST_CHAIN):
        if not pending:
            return
        value, dropped = pending.pop(0)
        if (op := value.producer) is None or users[value] != 1:
            continue
        yield op, dropped
        if op.name == "add":
            pending += [(term, dropped) for term in op.operands]
        elif op.name == "sub" or (isinstance(op, ConvertOp) and _is_rounding(op)):
            pending.append((op.operands[0], dropped))
        elif isinstance(op, SelectOp) and op.which.dtype == jnp.bool_:
            which = footprints.forms.of(op.which)
            cases = () if which.per_element else enumerate(op.data)
            pending += [(x, [*dropped, (which, 1 - n)]) for n, x in cases]


def _is_rounding(convert: Op) -> bool:
    dtypes = convert.operand.dtype, convert.result.dtype
    return all(jnp.issubdtype(x, jnp.floating) and _is_summable(x) for x in dtypes)


def _is_old_value(
    footprints: Footprints, load: Footprint, store: Footprint, writes: Sequence[Footprint]
) -> bool:
    """Whether the load gives just what the store overwrites."""
    assert isinstance(load.op, LoadOp) and isinstance(store.op, StoreOp)
    old, new = load.op.access, store.op.access
    if old.index != new.index or new.index.has_arrays or old.mask not in (None, new.mask):
        return False
    if load.place.loops != store.place.loops:
        return False
    if old.ref is new.ref:
        between = [x for x in writes if load.position < x.position < store.position]
        return not between and load.position < store.position
    # The input of an aliased pair keeps what it held when the step began.
    if old.ref is not load.ref or new.ref is not store.ref or load.ref is not load.memory:
        return False
    source, output = footprints.buffers[load.ref], footprints.buffers[store.ref]
    is_same_block = source.block == output.block and load.block == store.block
    return is_same_block and not any(may_come_after(footprints, x, store) for x in writes)


def in_plain_accesses(kernel: Kernel) -> Kernel:
    """The same kernel, in the forms in which sums are recognised.

    It has no `scope`. An atomic sum whose result is unused is an `addupdate`. And a total that is
    stored to scratch and used again is loaded for that use.
    """
    return drop_dead_code(_Normaliser(kernel).run())


class _Normaliser(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        ops = list(kernel.body.walk())
        self._used = {x for op in ops for x in op.operands}
        self._used.update(x for op in ops for region in op.regions for x in region.results)
        self._scratch = {buffer.ref for buffer in kernel.with_role("scratch")}
        regions = [kernel.body, *(region for op in ops for region in op.regions)]
        self._regions = {op: region for region in regions for op in region.ops}

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, ScopeOp):
            self.rewrite_ops(op.body.ops)
            return self.lookup(op.body.results)
        if isinstance(op, AtomicOp) and op.kind == "add" and op.result not in self._used:
            self.add("addupdate", operands, (), Access.unpack(operands, op.params).pack()[1])
            return ()
        results = self.copy(op, operands)
        if isinstance(op, StoreOp) and self._stores_a_total(op):
            self.mapping[op.value] = self.load(Access.whole(op.ref))
        return results

    def _stores_a_total(self, op: StoreOp) -> bool:
        total = op.value.producer
        if op.ref not in self._scratch or op.is_masked or total is None or total.name != "add":
            return False
        return self._regions[total] is self._regions[op] and op.access == Access(
            op.ref, Access.whole(op.ref).index, (op.value,)
        )
