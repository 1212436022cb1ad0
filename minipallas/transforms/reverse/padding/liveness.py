"""Finds, for each value, conditions that an element has to meet if it is to reach a result.

They come from the places where elements are dropped: the padding of an output, the mask of a store,
and a `select` that tests for padding. They go backwards along the axes that ops keep apart, and
hold for a value if they do for each of its uses.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from ....lowering.analysis.dependence import Dependences
from ....lowering.ir import (
    AccessOp,
    AllocOp,
    LoadOp,
    LoopOp,
    Op,
    PrintOp,
    Region,
    SelectOp,
    Value,
)
from ....lowering.ir.indexing import Access
from ...carried import carried_axes
from ..custom import body_of, has_own_rule, is_custom
from .axes import followed_axes, inverse, whole_axes
from .conditions import Axes, Condition, Conditions
from .filling import Filled
from .origins import Origins

Needs = frozenset[Condition]


class Liveness:
    """The conditions of one kernel's values. A scratch ref has those of what it holds.

    Attributes:
        conditions: the finder that they come from, whose tests can be compared.
    """

    def __init__(self, filled: Filled) -> None:
        self._filled, kernel = filled, filled.kernel
        self._dependences = Dependences(kernel)
        self.conditions = Conditions(self._dependences.footprints)
        self._carried = functools.cache(functools.partial(carried_axes, self._dependences))
        self._scratch = {buffer.ref for buffer in kernel.with_role("scratch")}
        masks = [x for tests in filled.exists.values() for x in tests]
        masks += (x.mask for op, x in filled.as_written.items() if isinstance(op, LoadOp))
        self._tests_for_padding = {condition.test for condition in self._known(masks)}
        self._bodies = {op: body_of(kernel, op) for op in kernel.body.walk() if has_own_rule(op)}
        self._origins = Origins(filled, self.conditions, self._bodies)
        self._around: dict[Value, frozenset[Region]] = {}
        self._note_places(kernel.body, frozenset())
        self._around.update(dict.fromkeys(self._scratch, frozenset([kernel.body])))
        # A value that is absent has no use, or none that has been seen yet.
        self._needs: dict[Value, Needs] = {}
        self._uses: dict[tuple[Op, int], Needs] = {}
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            self._go_back(kernel.body)

    def of(self, value: Value) -> Needs:
        return self._needs.get(value, frozenset())

    def of_use(self, op: Op, position: int) -> Needs:
        """The conditions under which an element of an operand reaches a result through `op`."""
        return self._uses.get((op, position), frozenset())

    def of_carry(self, loop: LoopOp, number: int) -> Needs:
        return self.of_use(loop, len(loop.operands) - len(loop.results) + number)

    def hidden_from_rule(self, op: Op, value: Value) -> Needs:
        """Those conditions of a `custom` op's result or argument that only padding fails."""
        if is_custom(op, "stop_gradient"):
            return self.of(value)
        return frozenset(x for x in self.of(value) if self._origins.is_padding(value, x))

    def _known(self, masks: Iterable[Value], wanted: bool = True) -> Needs:
        return frozenset(x for mask in masks for x in self.conditions.of(mask, wanted) if x)

    def _note_places(self, region: Region, outer: frozenset[Region]) -> None:
        around = outer | {region}
        self._around.update(dict.fromkeys(region.args, around))
        for op in region.ops:
            self._around.update(dict.fromkeys(op.results, around))
            for inner in [self._bodies[op]] if op in self._bodies else op.regions:
                self._note_places(inner, around)

    # Going backwards

    def _need(self, value: Value, needs: Needs | None) -> None:
        if needs is None:
            return
        around = self._around.get(value, frozenset())
        needs = frozenset(
            x for x in needs & self._needs.get(value, needs) if x.test.regions <= around
        )
        self._is_settled &= self._needs.get(value) == needs
        self._needs[value] = needs

    def _use(self, op: Op, position: int, needs: Needs | None) -> None:
        if needs is not None and not op.operands[position].is_ref:
            self._uses[op, position] = needs
            self._need(op.operands[position], needs)

    def _common(self, values: Iterable[Value]) -> Needs | None:
        known = [self._needs[value] for value in values if value in self._needs]
        return functools.reduce(frozenset.intersection, known) if known else None

    def _go_back(self, region: Region) -> None:
        for op in reversed(region.ops):
            if isinstance(op, AccessOp):
                self._access(op)
            elif op.regions:
                self._control_flow(op)
            elif op in self._bodies:
                self._function(op, self._bodies[op])
            elif not isinstance(op, PrintOp):
                self._value(op)

    def _value(self, op: Op) -> None:
        if op.effectful or any(value.is_ref for value in (*op.operands, *op.results)):
            for position in range(len(op.operands)):
                self._use(op, position, frozenset())
        elif (needs := self._common(op.results)) is not None:
            rank = max(result.ndim for result in op.results)
            for position, places in enumerate(followed_axes(op)):
                own = _moved(needs, inverse(places, rank))
                self._use(op, position, own | self._if_chosen(op, position))

    def _if_chosen(self, op: Op, position: int) -> Needs:
        """Only a test for padding counts. Any other leaves a cotangent of 0, as in plain JAX."""
        if not isinstance(op, SelectOp) or op.which.dtype != bool or not position:
            return frozenset()
        chosen = self._known([op.which], wanted=position == len(op.cases))
        return frozenset(x for x in chosen if x.test in self._tests_for_padding)

    def _function(self, op: Op, body: Region) -> None:
        """A rule may mix elements that its function does not, and use what that ignores."""
        for result, inner in zip(op.results, body.results):
            if result in self._needs:
                self._need(inner, self.hidden_from_rule(op, result))
        self._go_back(body)
        if self._common(op.results) is not None:
            for position, arg in enumerate(body.args):
                self._use(op, position, self.hidden_from_rule(op, arg))

    def _control_flow(self, op: Op) -> None:
        first = len(op.operands) - len(op.data)
        for position in range(first):
            self._use(op, position, frozenset())
        if isinstance(op, LoopOp):
            for value in op.deciders:
                self._need(value, frozenset())
            for number, result in enumerate(op.results):
                needs = self._common([result, *(op.carry_in(x)[number] for x in op.regions)])
                if needs is not None:
                    needs = frozenset(x for x in needs if x.test.regions <= self._around[result])
                self._use(op, first + number, needs)
                self._need(op.body.results[number], needs)
        else:
            for region in op.regions:
                for result, inner in zip(op.results, region.results):
                    self._need(inner, self._needs.get(result))
        for region in op.regions:
            self._go_back(region)

    # Memory

    def _access(self, op: AccessOp) -> None:
        root, written = op.ref.root, self._filled.as_written.get(op)
        is_tracked = root in self._scratch or isinstance(root.producer, AllocOp)
        places = whole_axes(op)
        needs: Needs | None = frozenset()
        if op.results and is_tracked:
            held = self._needs.get(op.result) if isinstance(op, LoadOp) else frozenset()
            rank = op.result.ndim
            self._need(
                root, held and self._same_between_steps(root, _moved(held, inverse(places, rank)))
            )
        if not op.results:
            masks = [*self._filled.exists.get(op, ()), *([written.mask] if written else ())]
            held = self._needs.get(root) if is_tracked else frozenset()
            needs = None if held is None else _moved(held, places) | self._known(masks)
        for position in range(len(op.operands)):
            is_stored = not op.results and position == _stored_position(op)
            self._use(op, position, needs if is_stored else frozenset())

    def _same_between_steps(self, ref: Value, needs: Needs) -> Needs:
        """Drops the conditions that may change between a store to scratch and a load from it."""
        if ref not in self._scratch or not needs:
            return needs
        variation, carried = self._dependences.footprints.variation, self._carried(ref)
        return frozenset(x for x in needs if carried.isdisjoint(variation.of([x.test.value])))


def _stored_position(op: AccessOp) -> int:
    """Which operand of a store is its value."""
    return Access.unpack(range(len(op.operands)), op.params).values[0]


def _moved(needs: Needs, places: Axes) -> Needs:
    return frozenset(x for condition in needs if (x := condition.moved(places)))
