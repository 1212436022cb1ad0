"""The two kinds of gate: functions that stop a cotangent where a mask is false."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ....core import compat
from ....lowering.importer.walker import Importer, imports
from ....lowering.ir import Op, Value
from ..custom import LENIENT_GATE, custom_of


def strict_gate(x: Any, mask: Any) -> Any:
    """Zeros where the mask is false, in `x` and in its derivatives."""
    return lax.select(mask, x, jnp.zeros_like(x))


def lenient_gate(x: Any, mask: Any, *, is_source: bool = False) -> Any:
    """Where the mask is false, puts zeros for what is not finite, in `x` and in its derivatives.

    A pullback that is linear gives 0 or NaN for a cotangent of 0, so this is as good as a strict
    gate there. Unlike that, it changes no finite number if the mask is too cautious.

    Args:
        is_source: says that `x` is undefined where the mask is false. Then it may be an integer.
    """
    return _lenient_gate_p.bind(x, mask, is_source=is_source)


def is_source_of_undefined(op: Op) -> bool:
    custom = custom_of(op)
    return custom is not None and custom.name == LENIENT_GATE and custom.eqn.params["is_source"]


def _meaning(x: Any, mask: Any) -> Any:
    return strict_gate(x, mask | jnp.isfinite(x)) if jnp.issubdtype(x.dtype, jnp.inexact) else x


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, is_source: bool) -> tuple[Any, Any]:
    (x, mask), tangent = primals, tangents[0]
    return lenient_gate(x, mask, is_source=is_source), lenient_gate(tangent, mask)


def _transpose(cotangent: Any, _: Any, mask: Any, *, is_source: bool) -> list[Any]:
    return [lenient_gate(compat.instantiate_zeros(cotangent), mask), None]


_lenient_gate_p = compat.own_primitive(LENIENT_GATE)
_lenient_gate_p.def_abstract_eval(lambda x, mask, is_source: x)
compat.jvp_rules[_lenient_gate_p] = _jvp
compat.transpose_rules[_lenient_gate_p] = _transpose


@imports(LENIENT_GATE)
def _import(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return importer.call(_meaning, *operands)
