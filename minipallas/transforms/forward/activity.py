"""Finds what in a kernel has a tangent, so that a constant stays a constant in memory too.

JAX does that for values. For a ref it keeps a tangent of zeros, which gives NaN beside an infinite
slope. So the kernel's jaxpr is run here on *states*, and its accesses are told what they meet.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core import compat
from ...core.dtypes import has_tangent
from .touches import Box, Touch, touches

# A ref with more varying parts than this counts as varying throughout.
_MOST_BOXES = 64
_WITHOUT_SLOPE = ("stop_gradient", "bitcast_convert_type", "sign", "floor", "ceil", "round")
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}


@dataclasses.dataclass(frozen=True)
class State:
    """What is known of a value or a ref at one point of a kernel.

    Attributes:
        boxes: the parts that may vary. The box of no dimensions stands for everything.
        has_tangent_ref: whether the ref has a second one for its tangent.
        is_shared: whether it also changes in ways that are not seen, so no store clears a box.
    """

    boxes: frozenset[Box] = frozenset()
    has_tangent_ref: bool = False
    is_shared: bool = False

    def __or__(self, other: State) -> State:
        boxes = self.boxes | other.boxes
        return State(
            boxes if len(boxes) <= _MOST_BOXES else VARYING.boxes,
            self.has_tangent_ref or other.has_tangent_ref,
            self.is_shared or other.is_shared,
        )

    def varies_in(self, box: Box) -> bool:
        return any(all(a < d and c < b for (a, b), (c, d) in zip(x, box)) for x in self.boxes)

    def cleared(self, box: Box) -> State:
        def is_covered(old: Box) -> bool:
            inside = (c <= a and b <= d for (a, b), (c, d) in zip(old, box))
            return len(old) >= len(box) and all(inside)

        kept = frozenset(x for x in self.boxes if self.is_shared or not is_covered(x))
        return dataclasses.replace(self, boxes=kept)


CONSTANT, WITH_TANGENT_REF = State(), State(has_tangent_ref=True)
VARYING = State(frozenset([()]), has_tangent_ref=True)
SHARED = dataclasses.replace(VARYING, is_shared=True)
States = tuple[State, ...]


class AccessKind(NamedTuple):
    """What an access or a copy has to do with tangents.

    Attributes:
        writes_a_tangent: whether it writes a ref that has a tangent ref.
        has_varying_result: whether what it gives may have a tangent.
        is_mirrored: whether it is a copy, or a wait for one, that has to be repeated as it is.
        is_bitcast: whether it goes through a bitcast view.
    """

    writes_a_tangent: bool
    has_varying_result: bool
    is_mirrored: bool
    is_bitcast: bool


class Outcome(NamedTuple):
    """What a jaxpr or an equation does to states, and what takes its place."""

    results: States
    arguments: States
    rewritten: Any


class Edits:
    """What takes the place of each kind of equation. By default, the equation itself."""

    def access(self, eqn: Any, kind: AccessKind) -> Any:
        return eqn

    def function(self, eqn: Any, varied: list[int]) -> Any:
        """Edits an equation that has a derivative rule of its own, and these varying operands."""
        return eqn

    def control_flow(self, eqn: Any, params: dict[str, Any]) -> Any:
        """Edits a call, branch, loop or scope, given the parameters that hold its new jaxprs."""
        return eqn


class Activity:
    """Runs jaxprs on states. If the kernel `is_remote`, every copy of floats is made twice."""

    def __init__(self, edits: Edits, is_remote: bool) -> None:
        self._edits, self._is_remote = edits, is_remote
        self._known: dict[tuple[int, States], Outcome] = {}

    def run(self, closed: Any, arguments: States) -> Outcome:
        if (key := (id(closed), arguments)) not in self._known:
            self._known[key] = self._run(closed, arguments)
        return self._known[key]

    def _run(self, closed: Any, arguments: States) -> Outcome:
        jaxpr = compat.open_jaxpr(closed)[0]
        states, rewritten = dict(zip(map(id, jaxpr.invars), arguments)), {}

        def read(atoms: Sequence[Any]) -> States:
            return tuple(states.get(id(atom), CONSTANT) for atom in atoms)

        for eqn in jaxpr.eqns:
            results, after, rewritten[id(eqn)] = self._equation(eqn, read(eqn.invars))
            refs = [(id(x), state) for x, state in zip(eqn.invars, after) if _is_ref(x)]
            states.update(refs)
            for key, state in refs:  # A ref may be given twice.
                states[key] |= state
            states.update(zip(map(id, eqn.outvars), results))
        if any(rewritten[id(eqn)] is not eqn for eqn in jaxpr.eqns):
            closed = compat.rebuilt_jaxpr(closed, lambda x: x, lambda eqn: rewritten[id(eqn)])
        return Outcome(read(jaxpr.outvars), read(jaxpr.invars), closed)

    def _equation(self, eqn: Any, given: States) -> Outcome:
        name, refs = eqn.primitive.name, [id(x) for x in eqn.invars if _is_ref(x)]
        if any(map(_is_ref, eqn.outvars)):  # JAX gives a tangent ref to each ref that it makes.
            made = functools.reduce(operator.or_, given, WITH_TANGENT_REF)
            return Outcome(
                tuple(made if has_tangent(x.aval) else CONSTANT for x in eqn.outvars), given, eqn
            )
        if (found := touches(eqn)) is not None:
            return self._access(eqn, given, *found)
        if not refs and not any(state.boxes for state in given):
            return Outcome((CONSTANT,) * len(eqn.outvars), given, eqn)
        if compat.is_built_in(eqn.primitive) and len(set(refs)) == len(refs):
            if name in _CALLS:
                return self._choice(eqn, _CALLS[name], given, first=0)
            if name == "cond":
                return self._choice(eqn, "branches", given, first=1)
            if name == "run_scoped" and "body" in eqn.params:
                return self._scope(eqn, given)
            if name in ("scan", "while") and (outcome := self._loop(eqn, given)):
                return outcome
        return self._opaque(eqn, given)

    def _opaque(self, eqn: Any, given: States) -> Outcome:
        """Anything that it gives or writes may vary with anything that it takes."""
        varied = [position for position, state in enumerate(given) if state.boxes]
        is_flat = eqn.primitive.name in _WITHOUT_SLOPE and compat.is_built_in(eqn.primitive)
        results = _floats(eqn.outvars, VARYING if varied and not is_flat else CONSTANT)
        writes = not all(isinstance(effect, compat.ReadEffect) for effect in eqn.effects)
        if writes and any(state.has_tangent_ref for state in given):
            given = _joined(given, _floats(eqn.invars, VARYING if varied else WITH_TANGENT_REF))
        has_rule = compat.derivative_rules(eqn) or compat.lower_high_level(eqn)
        if has_rule and varied and not any(map(_is_ref, eqn.invars)):
            eqn = self._edits.function(eqn, varied)
        return Outcome(results, given, eqn)

    # Memory

    def _access(self, eqn: Any, given: States, read: Touch | None, write: Touch | None) -> Outcome:
        after = list(given)
        fetched = read is not None and given[read.position].varies_in(read.box)
        brought = any(state.boxes for x, state in zip(eqn.invars, given) if not _is_ref(x))
        is_copy = eqn.primitive.name in ("dma_start", "dma_wait")
        ends = [touch for touch in (read, write) if touch is not None]
        is_mirrored = is_copy and self._is_remote and any(x.is_of_floats for x in ends)
        if write is not None and eqn.primitive.name != "dma_wait":
            if write.replaces and not is_mirrored:
                after[write.position] = given[write.position].cleared(write.box)
            if (fetched if is_copy else brought) and write.is_of_floats:
                stored = State(frozenset([write.box]), has_tangent_ref=True)
                after[write.position] |= SHARED if is_mirrored else stored
            if compat.stops_gradients(eqn.invars[write.position].aval):
                after[write.position] = CONSTANT
        writes_a_tangent = is_mirrored or (
            write is not None and after[write.position].has_tangent_ref
        )
        for touch in ends if is_copy and writes_a_tangent else ():
            after[touch.position] |= WITH_TANGENT_REF
        # A masked access passes a value on, where the mask is off.
        varies = fetched or (brought and eqn.primitive.name.startswith("masked"))
        results = _floats(eqn.outvars, VARYING if varies else CONSTANT)
        kind = AccessKind(
            writes_a_tangent,
            any(state.boxes for state in results),
            is_mirrored,
            any(touch.is_bitcast for touch in ends),
        )
        return Outcome(results, tuple(after), self._edits.access(eqn, kind))

    # Control flow

    def _choice(self, eqn: Any, key: str, given: States, first: int) -> Outcome:
        """A call, or a branch. The jaxprs take the operands from the position `first` on."""
        held = eqn.params[key]
        outcomes = [self.run(x, given[first:]) for x in (held if first else [held])]
        results, after, rewritten = zip(*outcomes)
        new = self._edits.control_flow(eqn, {key: rewritten if first else rewritten[0]})
        return Outcome(_joined(*results), (*given[:first], *_joined(*after)), new)

    def _scope(self, eqn: Any, given: States) -> Outcome:
        body = eqn.params["body"]
        own = (CONSTANT,) * (len(body.invars) - len(given))
        while True:
            results, after, rewritten = self.run(body, given + own)
            found = _joined(own, tuple(map(for_the_start, after[len(given) :])))
            if found == own:
                break
            own = found
        changes = {"body": rewritten, "tangent_refs": tuple(state.has_tangent_ref for state in own)}
        return Outcome(results, after[: len(given)], self._edits.control_flow(eqn, changes))

    def _loop(self, eqn: Any, given: States) -> Outcome | None:
        """None for a loop that takes rows of a ref, or changes one in its condition."""
        params = eqn.params
        if eqn.primitive.name == "scan":
            key, first, (constants, count) = "jaxpr", 0, compat.scan_arity(params)
            if any(map(_is_ref, eqn.invars[constants:])):
                return None
        else:
            key, first, constants = "body_jaxpr", params["cond_nconsts"], params["body_nconsts"]
            count = len(eqn.outvars)
            if not all(isinstance(x, compat.ReadEffect) for x in params["cond_jaxpr"].effects):
                return None
        states = given[first:]
        while True:
            results, after, rewritten = self.run(params[key], states)
            found = _joined(
                states, (*after[:constants], *results[:count], *after[constants + count :])
            )
            if found == states:
                break
            states = found
        results = (*states[constants:][:count], *results[count:])
        return Outcome(
            results, (*given[:first], *states), self._edits.control_flow(eqn, {key: rewritten})
        )


def for_the_start(state: State) -> State:
    """The state of a ref before its first write, given that after its last: only the boxes go."""
    return state if state.is_shared else State(has_tangent_ref=state.has_tangent_ref)


def _is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, compat.AbstractRef)


def _floats(atoms: Sequence[Any], state: State) -> States:
    return tuple(state if has_tangent(atom.aval) else CONSTANT for atom in atoms)


def _joined(*alternatives: States) -> States:
    return tuple(functools.reduce(operator.or_, states) for states in zip(*alternatives))
