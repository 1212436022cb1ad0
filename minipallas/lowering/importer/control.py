"""Imports calls, branches and loops. Every loop that counts becomes a `for`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ..analysis.integers import bounds_of, counter_facts
from ..ir import ArrayType, ConvertOp, Region, Value
from ..ir.indexing import Index, Point
from .indexers import as_ref, select
from .walker import Importer, imports, type_of

Body = Callable[[Value, Sequence[Value]], Sequence[Value]]


@imports(
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "xla_metadata_call"),
)
def _call(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    callee = next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)
    # JAX caches the traces of its own functions, with the lines of whoever called them first.
    with importer.nested(compat.is_user_function(compat.open_jaxpr(callee)[0])):
        return importer.inline(callee, operands)


@imports("custom_linear_solve")
def _linear_solve(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    with importer.nested(follows_source=False):
        return importer.inline(*compat.linear_solver(eqn.params, operands))


def _region(
    importer: Importer, args: Sequence[Value], build: Callable[[], Sequence[Value]]
) -> Region:
    with importer.region(args) as region, importer.nested():
        region.results = tuple(build())
    return region


def _fresh(values: Sequence[Value]) -> list[Value]:
    return [Value(value.type) for value in values]


@imports("cond")
def _cond(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    index, *args = operands
    branches = eqn.params["branches"]
    if (platforms := eqn.params.get("branches_platforms")) is not None:
        index = importer.constant(portable_branch(platforms), np.int32)
    if index.constant is not None:
        with importer.nested():
            return importer.inline(branches[min(max(index.constant, 0), len(branches) - 1)], args)
    source = index.producer
    from_bool = isinstance(source, ConvertOp) and source.dtype == np.bool_
    if source and from_bool and len(branches) == 2:
        index = source.operand
    # A branch may guard an index that is written out of bounds, and never be taken.
    outside, importer.defers_bounds = importer.defers_bounds, True
    regions = [
        _region(importer, (), lambda branch=branch: importer.inline(branch, args))  # type: ignore[misc]
        for branch in branches
    ]
    importer.defers_bounds = outside
    types = [type_of(variable.aval) for variable in eqn.outvars]
    return importer.add("cond", [index], types, regions=regions)


def portable_branch(platforms: Sequence[Any]) -> int:
    """The branch of `lax.platform_dependent` that every target takes: the default, or the last."""
    return list(platforms).index(None) if None in platforms else len(platforms) - 1


def counted_loop(
    importer: Importer, lower: Value, upper: Value, carry: Sequence[Value], body: Body
) -> Sequence[Value]:
    counter = Value(ArrayType((), lower.dtype), facts=counter_facts(lower, upper))
    args = _fresh(carry)
    region = _region(importer, [counter, *args], lambda: body(counter, args))
    return importer.add("for", [lower, upper, *carry], [x.type for x in carry], regions=[region])


def _unrolled_loop(
    importer: Importer, first: Value, length: int, unroll: int, carry: Sequence[Value], body: Body
) -> Sequence[Value]:
    def run(start: Value, count: int, carry: Sequence[Value]) -> Sequence[Value]:
        for offset in range(count):
            carry = body(importer.apply(lax.add, start, offset), carry)
        return carry

    def group(number: Value, carry: Sequence[Value]) -> Sequence[Value]:
        start = importer.apply(lax.add, first, importer.apply(lax.mul, number, unroll))
        return run(start, unroll, carry)

    # If the counter might wrap around, the loop counts from 0 and adds `first` in its body.
    if unroll == 1 and length > 1 and bounds_of(first)[1] + length <= np.iinfo(first.dtype).max:
        return counted_loop(importer, first, importer.apply(lax.add, first, length), carry, body)
    groups = length // unroll if 0 < unroll < length else 0
    if groups:
        zero, count = (importer.constant(n, first.dtype) for n in (0, groups))
        carry = counted_loop(importer, zero, count, carry, group)
    with importer.nested():
        return run(importer.apply(lax.add, first, groups * unroll), length - groups * unroll, carry)


def _source(jaxpr: Any, atom: Any) -> tuple[Any, Any]:
    """Looks through changes of weak type, and returns the atom with the equation that made it."""
    for eqn in reversed(jaxpr.eqns):
        if any(atom is variable for variable in eqn.outvars):
            if eqn.primitive is not lax.convert_element_type_p:
                return atom, eqn
            if eqn.invars[0].aval.dtype != atom.aval.dtype:
                return atom, eqn
            atom = eqn.invars[0]
    return atom, None


def _counts(jaxpr: Any, argument: Any, result: Any) -> bool:
    """Whether a loop body returns `argument` plus one as `result`."""
    if argument.aval.shape or argument.aval.dtype not in (np.int32, np.int64):
        return False
    eqn = _source(jaxpr, result)[1]
    if eqn is None or eqn.primitive is not lax.add_p:
        return False
    left, right = (_source(jaxpr, atom)[0] for atom in eqn.invars)
    return left is argument and isinstance(right, compat.Literal) and bool(right.val == 1)


def _row(stack: Any, position: Any) -> Any:
    return lax.dynamic_index_in_dim(stack, position, keepdims=False, allow_negative_indices=False)


def _row_view(importer: Importer, ref: Value, position: Value) -> Value:
    rest = Index.whole(ref.shape[1:]).dims
    return as_ref(importer, select(importer, ref, Index((Point(position), *rest))))


def _with_row(stack: Any, row: Any, position: Any) -> Any:
    return lax.dynamic_update_index_in_dim(stack, row, position, 0, allow_negative_indices=False)


@imports("scan")
def _scan(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """Stacked inputs are sliced, and stacked outputs carried and updated."""
    params = eqn.params
    jaxpr, length = compat.open_jaxpr(params["jaxpr"])[0], params["length"]
    num_constants, num_carry = compat.scan_arity(params)
    constants, inputs = operands[:num_constants], operands[num_constants + num_carry :]
    carry = operands[num_constants : num_constants + num_carry]
    types = [type_of(variable.aval) for variable in eqn.outvars[num_carry:]]
    stacks = [importer.full(stack.shape, 0, stack.dtype) for stack in types]
    # This is how `fori_loop` passes its index.
    counts = bool(carry) and _counts(jaxpr, jaxpr.invars[num_constants], jaxpr.outvars[0])
    first = carry.pop(0) if counts else importer.constant(0, np.int32)

    def body(counter: Value, state: Sequence[Value]) -> Sequence[Value]:
        row = importer.convert(importer.apply(lax.sub, counter, first), np.int32)
        if params["reverse"]:
            row = importer.apply(lax.sub, length - 1, row)
        rows = [
            _row_view(importer, stack, row) if stack.is_ref else importer.apply(_row, stack, row)
            for stack in inputs
        ]
        index = [counter] if counts else []
        args = [*constants, *index, *state[: len(carry)], *rows]
        results = importer.inline(params["jaxpr"], args)[len(index) :]
        updates = zip(state[len(carry) :], results[len(carry) :])
        return [*results[: len(carry)], *(importer.apply(_with_row, *u, row) for u in updates)]

    unroll = length if params["unroll"] is True else int(params["unroll"])
    results = _unrolled_loop(importer, first, length, unroll, [*carry, *stacks], body)
    return [importer.apply(lax.add, first, length), *results] if counts else results


def _keep_finished(active: Any, new: Any, old: Any) -> Any:
    return jnp.where(lax.broadcast_in_dim(active, new.shape, range(active.ndim)), new, old)


@imports("while")
def _while(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    params = eqn.params
    split = params["cond_nconsts"] + params["body_nconsts"]
    test_constants, constants = (
        operands[: params["cond_nconsts"]],
        operands[params["cond_nconsts"] : split],
    )
    carry = operands[split:]
    if (
        counted := _as_counted_loop(importer, params, test_constants, constants, carry)
    ) is not None:
        return counted

    def test(state: Sequence[Value]) -> Value:
        return importer.inline(params["cond_jaxpr"], [*test_constants, *state])[0]

    def step(state: Sequence[Value]) -> Sequence[Value]:
        results = importer.inline(params["body_jaxpr"], [*constants, *state])
        if not params["cond_jaxpr"].out_avals[0].shape:
            return results
        active = test(state)  # Under vmap, each lane stops on its own.
        return [importer.apply(_keep_finished, active, *pair) for pair in zip(results, state)]

    before, after = _fresh(carry), _fresh(carry)
    regions = [
        _region(importer, before, lambda: [importer.apply(jnp.any, test(before))]),
        _region(importer, after, lambda: step(after)),
    ]
    return importer.add("while", carry, [x.type for x in carry], regions=regions)


def _as_counted_loop(
    importer: Importer,
    params: dict[str, Any],
    test_constants: list[Value],
    constants: list[Value],
    carry: list[Value],
) -> Sequence[Value] | None:
    """Imports `while i < limit: ...; i += 1` as a `for`. Returns None for any other loop."""
    test, body = (compat.open_jaxpr(params[key])[0] for key in ("cond_jaxpr", "body_jaxpr"))
    comparison = _source(test, test.outvars[0])[1]
    if comparison is None or comparison.primitive is not lax.lt_p or test.effects:
        return None
    left, right = (_source(test, atom)[0] for atom in comparison.invars)
    tested, arguments = test.invars[len(test_constants) :], body.invars[len(constants) :]
    at = next((i for i, variable in enumerate(tested) if variable is left), None)
    if at is None or not _counts(body, arguments[at], body.outvars[at]):
        return None
    fixed = [i for i, (a, result) in enumerate(zip(arguments, body.outvars)) if a is result]
    invariants = dict(zip(test.invars, test_constants)) | {tested[i]: carry[i] for i in fixed}
    if isinstance(right, compat.Literal):
        limit = importer.array(right.val, right.aval)
    elif right in invariants and not right.aval.shape:
        limit = invariants[right]
    else:
        return None
    moving = [i for i in range(len(carry)) if i != at and i not in fixed]

    def whole_state(counter: Value, state: Sequence[Value]) -> list[Value]:
        changed = {at: counter} | dict(zip(moving, state))
        return [changed.get(i, value) for i, value in enumerate(carry)]

    def step(counter: Value, state: Sequence[Value]) -> Sequence[Value]:
        results = importer.inline(params["body_jaxpr"], [*constants, *whole_state(counter, state)])
        return [results[i] for i in moving]

    state = counted_loop(importer, carry[at], limit, [carry[i] for i in moving], step)
    return whole_state(importer.apply(lax.max, carry[at], limit), state)
