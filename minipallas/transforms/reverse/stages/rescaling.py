"""Makes plain sums of sums that are rescaled whenever a running maximum grows.

An online softmax keeps `m = maximum(m, ...)` and `l = l * exp(m_old - m) + exp(s - m).sum()`. So
`l` always equals `sum(exp(s)) / exp(m)`, and `exp(m) * l` only ever gains terms. Call `exp(m)` the
*multiplier* of `l`. If an accumulator is divided by `l` at every step, its multiplier has `l` too.

Let each ref, times its multiplier, gain only free terms (see `scales.py`), and let the results
depend only on those products. Then any numbers can stand for the maxima throughout, and the results
and their derivatives stay the same. The final maxima keep every exponential as small as it was.
They are inputs of the new kernel, as are the final sums that occur in multipliers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from ....core.dtypes import has_tangent
from ....lowering.analysis.dependence import Dependences
from ....lowering.analysis.footprints import Footprint
from ....lowering.analysis.overlap import MOST_PAIRS
from ....lowering.ir import (
    AccessOp,
    AddUpdateOp,
    BroadcastOp,
    Kernel,
    LoadOp,
    Op,
    Region,
    ReshapeOp,
    StoreOp,
    Value,
)
from ....lowering.ir.indexing import Access
from ....lowering.rewriter import Rewriter, drop_dead_code
from ..flow import Flow
from ..stacks import stacked_buffer
from .runs import Run, takes_all
from .scales import (
    Factor,
    Logarithm,
    NotRescaled,
    Powers,
    Scales,
    Sum,
    Symbol,
    Term,
    long_axes,
    product,
    require,
)

# The versions of what a ref holds after the last write of a run, and in a multiplier.
_FINAL, _CURRENT = "final", "current"


class Rescaled(NamedTuple):
    """After the call's operands, `kernel` takes what each of `refs` holds at the end of a run."""

    kernel: Kernel
    refs: list[Value]
    run: Run


def without_running_maxima(kernel: Kernel) -> Rescaled | None:
    scratch = [x.ref for x in kernel.with_role("scratch") if has_tangent(x.ref)]
    stores = (op for op in kernel.body.walk() if isinstance(op, StoreOp))
    maxima = {op.ref for op in stores if op.ref in scratch and _is_a_maximum(op.value)}
    try:
        return _Rescaler(kernel, maxima, scratch).rescaled() if maxima else None
    except NotRescaled:
        return None


def _is_a_maximum(value: Value) -> bool:
    while isinstance(value.producer, BroadcastOp | ReshapeOp):
        value = value.producer.operand
    return value.producer is not None and value.producer.name == "max"


@dataclasses.dataclass
class _Segment:
    """Ops that follow one another with no branch between. All multipliers hold before and after.

    Attributes:
        held: the version that each ref holds, if that is not the segment's own, its first.
        latest: the greatest version of each maximum, which may not have been stored yet.
        rescaled: what each sum has been multiplied by.
    """

    held: dict[Value, object] = dataclasses.field(default_factory=dict)
    latest: dict[Value, object] = dataclasses.field(default_factory=dict)
    rescaled: dict[Value, Powers] = dataclasses.field(default_factory=dict)
    start: object = dataclasses.field(default_factory=object)

    def version(self, ref: Value) -> object:
        return self.held.get(ref, self.start)


class _Rescaler(Rewriter):
    """Proves the kernel's form while it copies it, and raises `NotRescaled` where it cannot."""

    def __init__(self, kernel: Kernel, maxima: set[Value], scratch: list[Value]) -> None:
        super().__init__(kernel)
        dependences = Dependences(kernel)
        self._footprints, flow = dependences.footprints, Flow(dependences.footprints)
        reached = flow.reached_from(maxima)
        self._maxima, self._refs = maxima, [ref for ref in scratch if ref in reached]
        run, *others = {Run.of(dependences, ref) for ref in self._refs}
        if run is None or others or not flow.unset.isdisjoint(self._refs):
            raise NotRescaled
        self._run = run
        self._finals = {ref: Value(ref.type, name=f"final {ref.name}") for ref in self._refs}
        uses = [use for ref in self._refs for use in self._footprints.of(ref)]
        require(len(uses) ** 2 <= MOST_PAIRS and all(x.op and takes_all(x.op) for x in uses))
        self._resets = self._find_resets(uses)
        last_write = max(use.position for use in uses if use.writes)
        ending = (use for use in uses if use.position > last_write and not use.place.loops)
        self._final_loads = {x.op for x in ending if run.is_only_at(run.last, x.assumptions)}
        writes = (x.op for x in uses if x.op not in self._resets and x.ref not in maxima)
        self._stored = {op.value: op for op in writes if isinstance(op, StoreOp)}
        self._scales, self._segments = Scales(), [_Segment()]
        self._terms: dict[Value, tuple[Term, ...]] = {}  # Of each value that is stored.
        self._multipliers: dict[Value, Powers] = {}
        self._signed: set[Value] = set()  # The sums that may have a term which is not positive.

    def _find_resets(self, uses: list[Footprint]) -> set[Op | None]:
        """The stores of constants with which a run begins. A sum must begin as 0."""
        resets: set[Op | None] = set()
        for use in sorted(uses, key=lambda use: use.position):
            if not isinstance(use.op, StoreOp) or (number := use.op.value.constant) is None:
                break
            require(self._run.is_only_at(self._run.first, use.assumptions))
            require(not use.place.loops and (use.ref in self._maxima or number == 0))
            resets.add(use.op)
        return resets

    def rescaled(self) -> Rescaled:
        kernel = self.kernel
        body = self.rewrite_region(kernel.body)
        require(self._signed.isdisjoint(self._scales.guarded))
        for segment in self._segments:
            self._check_multipliers(segment)
        finals = (
            stacked_buffer(kernel, "input", x, self._run.outer) for x in self._finals.values()
        )
        others = (x for x in kernel.with_role("output", "scratch") if x.ref not in self._maxima)
        new = kernel.replace(buffers=(*kernel.operands, *finals, *others), body=body)
        return Rescaled(drop_dead_code(new), self._refs, self._run)

    def rewrite_region(self, region: Region, args: Sequence[Value] | None = None) -> Region:
        """A value's symbols belong to its own segment, so they cancel with none of another's."""
        has_state = any(op.ref in self._finals for op in region.walk() if isinstance(op, AccessOp))
        self._segments += [_Segment()] * has_state
        new = super().rewrite_region(region, args)
        require(not any(x in self._scales.found for x in region.results))
        self._segments += [_Segment()] * has_state
        return new

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, AccessOp) and op.ref in self._finals:
            return self._load(op) if isinstance(op, LoadOp) else self._write(op, operands)
        if op.regions or op.reads or op.writes or op.effectful:
            require(not any(x in self._scales.found for x in op.operands))
            return self.copy(op, operands)
        if op.name == "max" and any(x in self._scales.found for x in op.operands):
            return [self._next_maximum(op)]
        self._scales.follow(op)
        if (store := self._stored.get(op.results[0])) is None:
            return self.copy(op, operands)
        self._terms[op.result] = self._scales.terms(op.result)
        self._name(op.result, store.ref, op.result)
        return [self._final(store)]

    # Symbols

    def _name(self, value: Value, ref: Value, version: object) -> None:
        """Notes that `value` is a version of what `ref` holds."""
        powers = {Symbol(ref, version, long_axes(value)): 1}
        if ref in self._maxima:
            self._scales.found[value] = Logarithm(powers, is_bare=True)
        else:
            self._scales.found[value] = Sum((Term(powers, Factor.ONE),))
            self._scales.origins[value] = ref
            has_gained = isinstance(version, Value) and len(self._terms[version]) > 1
            if version is _FINAL or has_gained:
                self._scales.testable.add(value)

    def _maximum_in(self, value: Value) -> Symbol:
        """The maximum that `value` is, element for element."""
        scale = self._scales.found.get(value)
        if not isinstance(scale, Logarithm) or not scale.is_bare:
            raise NotRescaled
        (symbol, exponent), *others = scale.powers.items()
        require(exponent == 1 and not others and symbol.axes == long_axes(value))
        return symbol

    def _next_maximum(self, op: Op) -> Value:
        old, *others = (x for x in op.operands if x in self._scales.found)
        symbol, segment = self._maximum_in(old), self._segments[-1]
        require(not others and symbol.version is segment.latest.get(symbol.ref, segment.start))
        segment.latest[symbol.ref] = op.result
        self._name(op.result, symbol.ref, op.result)
        return self.mapping[old]

    def _final(self, op: AccessOp) -> Value:
        """Loads the final contents of the ref that `op` accesses."""
        return self.apply(_without_nans, self.load(Access(self._finals[op.ref], op.access.index)))

    # Loads

    def _load(self, op: LoadOp) -> Sequence[Value]:
        is_final = op in self._final_loads
        self._name(op.result, op.ref, _FINAL if is_final else self._segments[-1].version(op.ref))
        if not is_final or op.ref in self._maxima:
            return [self._final(op)]
        (total,) = self.copy(op, op.operands)
        powers: Powers = {}
        for symbol, exponent in self._multiplier(op.ref).items():
            own = {symbol: exponent}
            if symbol.ref not in self._maxima:
                total = self.apply(lax.mul, total, self._correction(symbol, total))
                own = product({}, self._multiplier(symbol.ref), -1)
            powers = product(powers, {x._replace(version=_FINAL): p for x, p in own.items()}, -1)
        del self._scales.found[op.result]
        if powers:
            self._scales.found[op.result] = Sum((Term(powers, Factor.ANY),))
        return [total]

    def _correction(self, divisor: Symbol, total: Value) -> Value:
        """The final divisor over its sum here. That is 1, but has the divisor's derivative."""
        use = self._footprints.of(divisor.ref)[-1]
        assert isinstance(use.op, AccessOp)
        summed = self.load(Access(divisor.ref, use.op.access.index))
        require(summed.ndim == total.ndim and long_axes(summed) == divisor.axes)
        require(self._maxima.issuperset(x.ref for x in self._multiplier(divisor.ref)))
        ratio = self.apply(_ratio, self._final(use.op), summed)
        return self.broadcast(self.convert(ratio, total.dtype), total.shape)

    def _multiplier(self, ref: Value) -> Powers:
        require(ref in self._multipliers)
        return self._multipliers[ref]

    # Writes

    def _write(self, op: AccessOp, operands: list[Value]) -> Sequence[Value]:
        (value,), segment = op.access.values, self._segments[-1]
        if op in self._resets:
            return () if op.ref in self._maxima else self.copy(op, operands)
        if op.ref in self._maxima:
            symbol = self._maximum_in(value)
            require(isinstance(op, StoreOp) and symbol.ref is op.ref)
            segment.held[op.ref] = symbol.version
            return ()
        held = Symbol(op.ref, segment.version(op.ref), long_axes(value))
        if isinstance(op, AddUpdateOp):
            terms, added = self._scales.terms(value), self.mapping.get(value, value)
        else:
            require(self._stored.get(value) is op and value in self._terms)
            terms, added = self._rescale(held, self._terms[value]), self._added(value, held)
        for term in terms:
            self._note_term(op.ref, term)
        segment.held[op.ref] = op if isinstance(op, AddUpdateOp) else value
        if added is not None:
            new_operands, params = op.access.replace(values=(added,)).pack()
            self.add("addupdate", new_operands, (), params)
        return ()

    def _rescale(self, held: Symbol, terms: Sequence[Term]) -> tuple[Term, ...]:
        """Notes what the `held` sum is multiplied by, and gives the other terms."""
        own = [term for term in terms if held in term.powers]
        require(len(own) == 1 and own[0].factor is Factor.ONE and own[0].powers[held] == 1)
        rescaled = self._segments[-1].rescaled
        ratio = product(own[0].powers, {held: 1}, -1)
        rescaled[held.ref] = product(rescaled.get(held.ref, {}), ratio)
        return tuple(term for term in terms if held not in term.powers)

    def _note_term(self, ref: Value, term: Term) -> None:
        """A term, times the multiplier that its sum has by now, must be free."""
        segment = self._segments[-1]
        at_start = product(segment.rescaled.get(ref, {}), term.powers, -1)
        require(all(x.version is segment.start and x.ref is not ref for x in at_start))
        require(all(p > 0 if x.ref in self._maxima else p == 1 for x, p in at_start.items()))
        multiplier = {x._replace(version=_CURRENT): p for x, p in at_start.items()}
        require(not product(self._multipliers.setdefault(ref, multiplier), multiplier, -1))
        if term.factor is Factor.ANY:
            self._signed.add(ref)

    def _check_multipliers(self, segment: _Segment) -> None:
        """Each sum must have been rescaled by just as much as its multiplier has changed."""
        require(all(segment.version(x) is version for x, version in segment.latest.items()))
        for ref in (ref for ref in self._refs if ref not in self._maxima):
            multiplier = self._multiplier(ref).items()
            before = {x._replace(version=segment.start): p for x, p in multiplier}
            after = {x._replace(version=segment.version(x.ref)): p for x, p in multiplier}
            require(not product(product(after, segment.rescaled.get(ref, {})), before, -1))

    def _added(self, value: Value, held: Symbol) -> Value | None:
        """Appends what `value` would be if the `held` sum were 0. None stands for zeros."""
        op = value.producer
        assert op is not None
        carrying = [x for x in op.operands if self._holds(x, held)]
        parts = [
            self.mapping.get(x, x)
            if x not in carrying
            else None
            if x in self._scales.origins
            else self._added(x, held)
            for x in op.operands
        ]
        require(op.name == "add" or len(carrying) == 1)
        if all(parts):
            return self.copy(op, list(filter(None, parts)))[0]
        if op.name == "sub":
            return self.apply(lax.neg, *filter(None, parts))
        return next(filter(None, parts), None) if op.name == "add" else None

    def _holds(self, value: Value, held: Symbol) -> bool:
        scale = self._scales.found.get(value)
        terms = scale.terms if isinstance(scale, Sum) else ()
        return any(x[:2] == held[:2] for term in terms for x in term.powers)


def _without_nans(final: Any) -> Any:
    """Padding may have left a NaN. As infinity, it gives terms of 0 to a cotangent of 0."""
    return lax.select(final != final, jnp.full_like(final, jnp.inf), final)


def _ratio(final: Any, summed: Any) -> Any:
    ones = jnp.ones_like(final)
    return lax.select(final == 0, ones, final) / lax.select(final == 0, ones, summed)
