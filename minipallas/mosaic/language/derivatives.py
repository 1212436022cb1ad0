"""The derivatives of the value ops of `pltpu`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jax import lax

from ...core import compat
from .primitives import reciprocal_p, roll_p


def _roll_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    tangent = compat.instantiate_zeros(tangents[0])
    return roll_p.bind(*primals, **params), roll_p.bind(tangent, *primals[1:], **params)


def _roll_back(
    cotangent: Any, x: Any, *traced: Any, distance: int, stride: int, **params: Any
) -> list[Any]:
    size = max(x.aval.shape[params["axis"]], 1)
    shifts = [lax.rem(size - shift, shift.dtype.type(size)) for shift in traced]
    back = {"distance": -distance % size, "stride": -stride % size}
    rolled = roll_p.bind(compat.instantiate_zeros(cotangent), *shifts, **back, **params)
    return [rolled, *(None for _ in traced)]


def _reciprocal_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    result = reciprocal_p.bind(*primals, **params)
    return result, tangents[0] * -(result * result)


compat.jvp_rules[roll_p] = _roll_jvp
compat.transpose_rules[roll_p] = _roll_back
compat.jvp_rules[reciprocal_p] = _reciprocal_jvp
