"""Gates the elements that `liveness.py` finds to reach no result.

A cotangent may be anything where its value's conditions fail. So a gate is needed where a use has
more conditions than its value, and before a pullback that would add such elements to others.
"""

from __future__ import annotations

from collections.abc import Sequence

from ....core.dtypes import has_tangent
from ....lowering.ir import Buffer, Kernel, LoadOp, LoopOp, Op, Region, Trait, Value
from ....lowering.rewriter import Rewriter
from ..custom import RuleKeeper, has_own_rule, with_masks
from .conditions import Condition, compute
from .filling import Filled
from .gates import lenient_gate, strict_gate
from .liveness import Liveness, Needs
from .masks import all_of, if_loaded


def add_static_gates(filled: Filled) -> Kernel:
    """Also marks each load whose undefined elements are not all known to reach no result."""
    if not filled.exists and not filled.as_written:
        return filled.kernel
    return _Gating(filled).run()


class _Gating(Rewriter, RuleKeeper):
    def __init__(self, filled: Filled) -> None:
        super().__init__(filled.kernel)
        self._filled, self._liveness = filled, Liveness(filled)
        self._masks: dict[tuple[Condition, tuple[int, ...]], Value] = {}  # Those in scope.

    def rewrite_buffer(self, buffer: Buffer) -> Buffer:
        return buffer

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        live, mixes = self._liveness, _mixes_values(op)
        uses = [live.of_use(op, position) for position in range(len(operands))]
        operands = [
            self._gated(new, needs if mixes else needs - live.of(old))
            for old, new, needs in zip(op.operands, operands, uses)
        ]
        if has_own_rule(op):
            own = [self._mask(needs, value.shape) for value, needs in zip(operands, uses)]
            made = [self._mask(live.hidden_from_rule(op, x), x.shape) for x in op.results]
            results = with_masks(self, op, operands, own, made)
        elif op.regions:
            regions = tuple(self._region(op, region) for region in op.regions)
            results = self.copy(op, operands, regions=regions)
        else:
            results = self.copy(op, operands)
        if isinstance(op, LoadOp) and (defined := self._defined(op)) is not None:
            results = self.call(lenient_gate, *results, defined, is_source=True)
        if op.has(Trait.ELEMENTWISE) and len(results) == 1:
            return results
        return [self._gated(new, live.of(old)) for old, new in zip(op.results, results)]

    def _region(self, op: Op, old: Region) -> Region:
        live, outer = self._liveness, dict(self._masks)
        args = list(map(self.like, old.args))
        with self.region(args) as new:
            self.mapping.update((x, self._gated(y, live.of(x))) for x, y in zip(old.args, args))
            self.rewrite_ops(old.ops)
            if not isinstance(op, LoopOp):
                uses = list(map(live.of, op.results))
            elif old is op.body:
                uses = [live.of_carry(op, number) for number in range(len(op.results))]
            else:
                uses = [frozenset()]
            pairs = zip(old.results, self.lookup(old.results), uses)
            new.results = tuple(self._gated(y, needs - live.of(x)) for x, y, needs in pairs)
        self._masks = outer
        return new

    def _gated(self, value: Value, needs: Needs) -> Value:
        if value.is_ref or not has_tangent(value) or value.constant is not None:
            return value
        mask = self._mask(needs, value.shape)
        return value if mask is None else self.apply(strict_gate, value, mask)

    def _mask(self, needs: Needs, shape: tuple[int, ...]) -> Value | None:
        ordered = sorted(needs, key=lambda x: (x.test.number, x.axes))
        for condition in ordered:
            if (condition, shape) not in self._masks:
                self._masks[condition, shape] = compute(self, condition, shape)
        return all_of(self, (self._masks[condition, shape] for condition in ordered))

    def _defined(self, load: LoadOp) -> Value | None:
        """Where what a load gives is defined. None if all the rest is known to reach no result."""
        tests, written = list(self._filled.exists.get(load, ())), self._filled.as_written.get(load)
        conditions, harmless = self._liveness.conditions, set(self._liveness.of(load.result))
        has_other = written is not None and written.other is not None
        if written is not None and has_other:
            harmless.update(filter(None, conditions.of(written.mask)))
        elif written is not None:
            tests.append(written.mask)
        tests = [x for x in tests if not harmless.issuperset(conditions.of(x))]
        defined = all_of(self, self.lookup(tests))
        if defined is not None and written is not None and has_other:
            return self.apply(if_loaded, defined, *self.lookup([written.mask]))
        return defined


def _mixes_values(op: Op) -> bool:
    """Whether its pullback may add up products of its operands, which therefore must be finite."""
    is_plain = (
        op.has(Trait.ELEMENTWISE) or op.has(Trait.MOVES) or op.regions or op.reads or op.writes
    )
    return not is_plain
