"""Copies a traced call, so that a cache can hold it without holding anything of the user's."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import jax
import numpy as np

from .. import compat
from ..calls.launch import Launch, Operand
from ..language.specs import CompilerParams


def detach(jaxpr: Any) -> Any:
    """A jaxpr that compiles like `jaxpr`, which must have a fingerprint, but has no derivative.

    Its arrays are its own, since the user may overwrite or delete the originals, and a small view
    holds its whole base. Derivative rules are dropped, since they may close over anything.
    """
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, compat.JAXPR_TYPES):
            if id(value) not in copies:
                copies[id(value)] = compat.rebuilt_jaxpr(value, copied, copied_equation)
            return copies[id(value)]
        if isinstance(value, compat.Literal):
            return compat.Literal(copied(value.val), value.aval)
        if isinstance(value, np.ndarray | jax.Array):
            return value.copy()
        if isinstance(value, Launch | Operand):
            fields = {x.name: copied(getattr(value, x.name)) for x in dataclasses.fields(value)}
            return dataclasses.replace(value, **fields)
        if type(value) in (tuple, list):
            return type(value)(map(copied, value))
        if type(value) is dict:
            return {key: copied(item) for key, item in value.items()}
        if isinstance(value, CompilerParams):
            return copy.deepcopy(value)
        return value

    def copied_equation(eqn: Any) -> Any:
        placeholders = {
            name: compat.placeholder_rule(eqn.params[name]) for name in compat.derivative_rules(eqn)
        }
        return eqn.replace(
            invars=copied(list(eqn.invars)), params=copied({**eqn.params, **placeholders})
        )

    return copied(jaxpr)
