"""Uses what is known of integers to fold, share and hoist work. No value changes.

- An integer whose form is a constant, or the form of a value at hand, is replaced by that. This
  removes the sign fixes, clamps and masks that can never act.
- An op that has no effect and repeats an earlier one, on the same operands, is replaced by it.
- Such an op on scalars moves out of every loop that it does not depend on. All of them are total,
  so it does no harm if the loop never runs. Arrays stay: out there they would fill registers.
- A branch that is never taken and a loop with no iterations are dropped.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ..analysis.arithmetic import int_type
from ..analysis.forms import Forms
from ..analysis.integers import counter_facts, known_multiple, stays_inside
from ..ir import (
    AccessOp,
    CondOp,
    ForeignOp,
    ForOp,
    HintOp,
    Kernel,
    LoadOp,
    LoopOp,
    Op,
    Region,
    SelectOp,
    Value,
)
from ..ir.indexing import Access
from ..rewriter import Rewriter


def simplify(kernel: Kernel) -> Kernel:
    return _Simplifier(kernel).run()


@dataclasses.dataclass
class _Scope:
    """A region that is being built. `known` are its values, by what they compute."""

    ops: list[Op]
    constants: dict[Any, Value]
    is_loop: bool
    known: dict[Hashable, Sequence[Value]] = dataclasses.field(default_factory=dict)


class _Simplifier(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._forms = Forms(kernel)
        self._scopes: list[_Scope] = []
        self._depths: dict[Value, int] = {}
        # A promise is attached to the op that makes its operand, so that op stays where it is.
        self._promised = {op.operand for op in kernel.walk() if isinstance(op, HintOp)}

    def rewrite_region(
        self, region: Region, args: Sequence[Value] | None = None, is_loop: bool = False
    ) -> Region:
        args = [self.like(arg) for arg in region.args] if args is None else args
        self.mapping.update(zip(region.args, args))
        self._depths.update(dict.fromkeys(args, len(self._scopes)))
        with self.region(args) as new:
            self._scopes.append(_Scope(self.ops, self._constants, is_loop))
            self.rewrite_ops(region.ops)
            new.results = tuple(self.lookup(region.results))
            self._scopes.pop()
        return new

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.regions:
            results = self._control_flow(op, operands)
        elif isinstance(op, AccessOp):
            results = self._access(op, Access.unpack(operands, op.params))
        elif _is_pure(op) and self._promised.isdisjoint(op.results):
            results = self._value(op, operands)
        else:
            results = self._rebuild(op, operands)
        for result in results:
            self._depths.setdefault(result, len(self._scopes) - 1)
        return results

    def _rebuild(self, op: Op, operands: Sequence[Value], **changes: Any) -> Sequence[Value]:
        """A copy, with facts that are inferred afresh."""
        results = self.copy(op, operands, **changes)
        self.infer_facts(self.ops[-1])
        return results

    # Values

    def _value(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        keys = [] if (key := _key(op, operands)) is None else [key]
        if len(op.results) == 1 and int_type(op.result.dtype) and op.result.size:
            form = self._forms.of(op.result)
            if not form.terms and op.result.constant is None:
                with self._inside(self._depth_for(op, ())):
                    return [self.full(op.result.shape, form.constant, op.result.dtype)]
            for old, new in zip(op.operands, operands):
                if self._can_replace(op.result, new) and self._forms.of(old) == form:
                    return [new]
            if not op.result.ndim:
                keys.append((form, op.result.type))
        if isinstance(op, SelectOp) and (which := operands[0].constant) is not None:
            return [operands[1 + min(max(int(which), 0), len(operands) - 2)]]
        if found := self._find(op, keys):
            return found
        depth = self._depth_for(op, operands)
        with self._inside(depth):
            results = self._rebuild(op, operands)
        self._scopes[depth].known.update(dict.fromkeys(keys, results))
        return results

    def _find(self, op: Op, keys: Sequence[Hashable]) -> Sequence[Value] | None:
        """Values in scope that can stand for the results of `op`."""
        candidates = (scope.known.get(key) for scope in self._scopes for key in keys)
        usable = (x for x in candidates if x and all(map(self._can_replace, op.results, x)))
        return next(usable, None)

    def _can_replace(self, old: Value, new: Value) -> bool:
        return new.type == old.type and known_multiple(new) >= known_multiple(old)

    def _depth_for(self, op: Op, operands: Sequence[Value]) -> int:
        """The scope just outside the outermost loop that `op` can leave, or else its own."""
        own = len(self._scopes) - 1
        if any(value.ndim for value in (*operands, *op.results)):
            return own
        needed = max((self._depths[operand] for operand in operands), default=0)
        return next((d for d in range(needed, own) if self._scopes[d + 1].is_loop), own)

    @contextlib.contextmanager
    def _inside(self, depth: int) -> Iterator[None]:
        """Sends new ops to an enclosing region, ahead of the op that is being built in it."""
        saved, scope = (self.ops, self._constants), self._scopes[depth]
        self.ops, self._constants, known = scope.ops, scope.constants, len(scope.ops)
        yield
        self._depths.update((x, depth) for op in scope.ops[known:] for x in op.results)
        self.ops, self._constants = saved

    # Memory

    def _access(self, op: Op, access: Access) -> Sequence[Value]:
        mask = None if access.mask is None else access.mask.constant
        if mask is not None and not mask and not op.results:
            return ()
        if mask is not None and not mask and isinstance(op, LoadOp) and access.other is not None:
            return [access.other]
        if mask and _fits_where_static(access):
            access = access.replace(mask=None, other=None)
        operands, params = access.pack()
        key = None
        if isinstance(op, LoadOp) and not op.result.ndim and int_type(op.result.dtype):
            # Two loads have the same form only if nothing writes their ref.
            key = self._forms.of(op.result), op.result.type
            if self._promised.isdisjoint(op.results) and (found := self._find(op, [key])):
                return found
        results = self._rebuild(op, operands, params={**op.params, **params})
        if key:
            self._scopes[-1].known[key] = results
        return results

    # Control flow

    def _control_flow(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if isinstance(op, CondOp) and (index := operands[0].constant) is not None:
            taken = op.regions[min(max(int(index), 0), len(op.regions) - 1)]
            self.rewrite_ops(taken.ops)
            return self.lookup(taken.results)
        if not isinstance(op, ForOp):
            regions = [self.rewrite_region(x, is_loop=isinstance(op, LoopOp)) for x in op.regions]
        elif (self._forms.of(op.upper) - self._forms.of(op.lower)).bounds[1] <= 0:
            return self.lookup(op.carry)
        else:
            counter, *carry = map(self.like, op.body.args)
            counter.facts = counter_facts(*operands[:2])
            regions = [self.rewrite_region(op.body, [counter, *carry], is_loop=True)]
        return self._rebuild(op, operands, regions=tuple(regions))


def _fits_where_static(access: Access) -> bool:
    """An access needs this to do without a mask."""
    return all(
        isinstance(dim.start, Value) or (size is not None and stays_inside(dim, size))
        for dim, size in zip(access.index.dims, access.ref.shape)
    )


def _is_pure(op: Op) -> bool:
    """Whether its results follow from its operands alone, and it may run anywhere."""
    if op.effectful or isinstance(op, ForeignOp | HintOp):
        return False
    return not any(value.is_ref for value in (*op.operands, *op.results))


def _key(op: Op, operands: Sequence[Value]) -> Hashable | None:
    """Equal for two ops only if they compute the same."""
    params = tuple((name, _exactly(value)) for name, value in op.params.items())
    key = op.name, *operands, params, *(result.type for result in op.results)
    try:
        hash(key)
    except TypeError:
        return None
    return key


def _exactly(parameter: Any) -> Any:
    """A number as its bits, since 0.0 equals -0.0."""
    if isinstance(parameter, float | complex | np.generic | np.ndarray):
        return np.asarray(parameter).dtype, np.asarray(parameter).tobytes()
    return parameter
