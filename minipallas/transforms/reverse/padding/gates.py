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
    """`x` itself, whose derivatives are `made_finite` where the mask is false.

    A pullback that is linear gives 0 or NaN for a cotangent of 0, so this is as good as a strict
    gate there. But if the mask is too cautious, it changes no value and no finite derivative.

    Args:
        is_source: says that `x` is undefined where the mask is false. Then it may be an integer.
    """
    return _lenient_gate_p.bind(x, mask, is_source=is_source, changes_value=False)


def made_finite(x: Any, mask: Any) -> Any:
    """Where the mask is false, puts zeros for what is not finite, in `x` and in its derivatives."""
    return _lenient_gate_p.bind(x, mask, is_source=False, changes_value=True)


def is_source_of_undefined(op: Op) -> bool:
    custom = custom_of(op)
    return custom is not None and custom.name == LENIENT_GATE and custom.eqn.params["is_source"]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: bool) -> tuple[Any, Any]:
    (x, mask), tangent = primals, tangents[0]
    return _lenient_gate_p.bind(x, mask, **params), made_finite(tangent, mask)


def _transpose(cotangent: Any, _: Any, mask: Any, **params: bool) -> list[Any]:
    return [made_finite(compat.instantiate_zeros(cotangent), mask), None]


_lenient_gate_p = compat.own_primitive(LENIENT_GATE)
_lenient_gate_p.def_abstract_eval(lambda x, mask, **params: x)
compat.jvp_rules[_lenient_gate_p] = _jvp
compat.transpose_rules[_lenient_gate_p] = _transpose


def _finite(x: Any, mask: Any) -> Any:
    return strict_gate(x, mask | jnp.isfinite(x))


@imports(LENIENT_GATE)
def _import(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return importer.call(_finite, *operands) if eqn.params["changes_value"] else operands[:1]
