"""The two ways in which a kernel's jaxpr is edited, once it is known what varies in it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ...core import compat
from .activity import AccessKind, Edits
from .rules import mirrored, no_tangents, vjp_by


class NoDerivative(NotImplementedError):
    """A refusal by a rule, whose arguments are the reason, the remedy and the equation."""


class ForResults(Edits):
    """Gives a function that has a rule of its own the value that its rule computes."""

    has_changed = False

    def function(self, eqn: Any, varied: list[int]) -> Any:
        values = jax.jit(lambda *arrays: vjp_by(_binding(eqn), arrays, varied)[0])
        (call,) = compat.trace(values, [atom.aval for atom in eqn.invars])[0].eqns
        self.has_changed = True
        return eqn.replace(primitive=call.primitive, params=call.params)

    def control_flow(self, eqn: Any, params: dict[str, Any]) -> Any:
        return eqn.replace(params={k: params.get(k, x) for k, x in eqn.params.items()})


class ForTangents(Edits):
    """Gives each equation that uses refs a rule for just its case. Only `jvp` can run the jaxpr."""

    def access(self, eqn: Any, kind: AccessKind) -> Any:
        return _with_rule(eqn, functools.partial(_access, eqn, kind))

    def control_flow(self, eqn: Any, params: dict[str, Any]) -> Any:
        edited = eqn.replace(params={**eqn.params, **params})
        return _with_rule(eqn, functools.partial(_control_flow, eqn, edited))


def _binding(eqn: Any) -> Callable[..., list[Any]]:
    def bind(*operands: Any) -> list[Any]:
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
        return results if eqn.primitive.multiple_results else [results]

    return bind


def _as_a_constant(eqn: Any, primals: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    results = _binding(eqn)(*primals)
    return results, no_tangents(results)


def _access(eqn: Any, kind: AccessKind, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    primitive = eqn.primitive
    if not kind.writes_a_tangent and not kind.has_varying_result:
        return _as_a_constant(eqn, primals)
    if kind.is_bitcast and not kind.is_mirrored:
        remedy = "Bitcast the value instead of the ref, or wrap the call in jax.custom_jvp."
        raise NoDerivative("a bitcast view of a ref has no derivative", remedy, eqn)
    rule = mirrored(primitive) if kind.is_mirrored else compat.jvp_rules.get(primitive)
    if rule is None:
        raise NotImplementedError(f"{primitive.name} has no derivative")
    results, found = rule(primals, tangents, **eqn.params)
    if not primitive.multiple_results:
        results, found = [results], [found]
    return results, found if kind.has_varying_result else no_tangents(results)


def _control_flow(eqn: Any, edited: Any, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """JAX does not look into an equation that has no tangents, so that must stay unedited."""
    given = [None if isinstance(tangent, compat.Zero) else tangent for tangent in tangents]
    if all(tangent is None for tangent in given):
        return _as_a_constant(eqn, primals)
    return compat.call_with_tangents(_binding(edited), primals, given)


def _with_rule(eqn: Any, rule: Callable[..., Any]) -> Any:
    return eqn.replace(primitive=_with_rule_p, params={"rule": rule})


_with_rule_p = compat.own_primitive("with_rule")
_with_rule_p.multiple_results = True
_with_rule_p.ref_allocating = True  # So JAX calls the rule even if no operand has a tangent.
compat.jvp_rules[_with_rule_p] = lambda primals, tangents, *, rule: rule(primals, tangents)
