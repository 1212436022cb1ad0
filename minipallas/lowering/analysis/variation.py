"""What each value, of any type, may change with."""

from __future__ import annotations

from collections.abc import Iterable

from ..ir import ForOp, Kernel, LoopOp, Op, ProgramIdOp, Region, Value, WhileOp
from .linear import Atom, Axis, Linear, Opaque

# Grid axes, by number; loops; and state, which is written memory or the result of an effect.
Causes = frozenset[int | Op | Value]
_NOTHING: Causes = frozenset()


def memory_of(kernel: Kernel) -> dict[Value, Value]:
    """For the ref of each buffer, one ref that stands for all that share its array."""
    return {x.ref: (x if x.alias is None else kernel.buffers[x.alias]).ref for x in kernel.buffers}


def may_change_along(causes: Causes, axis: int) -> bool:
    return axis in causes or any(isinstance(cause, Value) for cause in causes)


class Variation:
    """A value is the same wherever all its causes are."""

    def __init__(self, kernel: Kernel) -> None:
        self._memory = memory_of(kernel)
        self._written = {self._memory.get(ref, ref) for ref in kernel.body.refs_written()}
        self._causes: dict[Value, Causes] = {}
        self._of_atoms: dict[Atom, Causes] = {}
        for buffer in kernel.buffers:
            self._follow(buffer.index_map, _NOTHING)
            self._causes[buffer.ref] = self.of(buffer.index_map.results)
        self._is_settled = False
        while not self._is_settled:
            self._is_settled = True
            self._follow(kernel.body, _NOTHING)

    def of(self, values: Iterable[Value]) -> Causes:
        return _NOTHING.union(*(self._causes.get(value, _NOTHING) for value in values))

    def of_form(self, form: Linear) -> Causes:
        return _NOTHING.union(*map(self.of_atom, form.terms))

    def of_atom(self, atom: Atom) -> Causes:
        if atom not in self._of_atoms:
            if isinstance(atom, Axis):
                self._of_atoms[atom] = frozenset([atom.number])
            elif isinstance(atom, Opaque):
                self._of_atoms[atom] = self.of([atom.value])
            else:
                self._of_atoms[atom] = _NOTHING.union(*map(self.of_form, atom.args))
        return self._of_atoms[atom]

    def _follow(self, region: Region, loops: Causes) -> None:
        for op in region.ops:
            if isinstance(op, LoopOp):
                self._follow_loop(op, loops)
            elif op.regions:
                for branch in op.regions:
                    self._follow(branch, loops)
                for result, *cases in zip(op.results, *(branch.results for branch in op.regions)):
                    self._causes[result] = self.of([*op.operands, *cases])
            elif isinstance(op, ProgramIdOp):
                self._causes[op.result] = frozenset([op.axis])
            elif op.results:
                causes = self.of(op.operands)
                if state := self._state_read(op):
                    causes = causes.union(state, loops)
                self._causes.update(dict.fromkeys(op.results, causes))

    def _state_read(self, op: Op) -> list[Value]:
        memories = [self._memory.get(view.root, view.root) for view in op.reads]
        state = [memory for memory in memories if memory in self._written]
        return state or ([op.result] if op.effectful else [])

    def _follow_loop(self, loop: LoopOp, outer: Causes) -> None:
        """One more iteration of the loop's carries. They only ever gain causes."""
        body, own, count = loop.body, frozenset([loop]), len(loop.results)
        if isinstance(loop, ForOp):
            self._causes[body.args[0]] = self.of([loop.lower]) | own
        before = [self.of(pair) | own for pair in zip(loop.data, body.results)]
        for region in loop.regions:
            self._causes.update(zip(region.args[len(region.args) - count :], before))
            self._follow(region, outer | own)
        after = [self.of(pair) | own for pair in zip(loop.data, body.results)]
        self._is_settled &= before == after
        length = self.of(deciders(loop))
        self._causes.update(zip(loop.results, ((causes | length) - own for causes in after)))


def deciders(op: Op) -> tuple[Value, ...]:
    """The values that decide whether, and how often, the regions of `op` run."""
    if isinstance(op, WhileOp):
        return op.condition.results
    return op.operands[: len(op.operands) - len(op.data)]
