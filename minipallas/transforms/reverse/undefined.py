"""Keeps what is undefined out of cotangents.

An undefined element reaches no result, so its cotangent is 0. But it may be a NaN, and a pullback
would multiply the two. So where a pullback multiplies a cotangent by something that may be
undefined, a product with a cotangent of 0 is 0. Nothing that is finite changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.derivatives import has_tangent
from ...lowering.importer.walker import Importer, imports
from ...lowering.ir import Kernel, Op, Region, Value
from ...lowering.rewriter import Rewriter
from .custom import RuleKeeper


def _finite_unless_needed(x: Any, needed: Any) -> Any:
    return lax.select(needed | jnp.isfinite(x), x, jnp.zeros_like(x))


def _only_if_needed(x: Any, needed: Any) -> Any:
    return lax.select(needed, x, jnp.zeros_like(x))


def _drop_undefined(x: Any, needed: Any) -> Any:
    """`x`, with 0 for each element that is neither finite nor `needed`. So are its derivatives."""
    return _drop_undefined_p.bind(x, needed)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    return _drop_undefined(*primals), _drop_undefined(tangents[0], primals[1])


_drop_undefined_p = compat.own_primitive("drop_undefined")
_drop_undefined_p.def_abstract_eval(lambda x, needed: x)
compat.jvp_rules[_drop_undefined_p] = _jvp
compat.transpose_rules[_drop_undefined_p] = lambda cotangent, _, needed: [
    _drop_undefined(compat.instantiate_zeros(cotangent), needed),
    None,
]


@imports("drop_undefined")
def _import(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """A finite element that meets a cotangent of 0 matters only to a further derivative."""
    meaning = _only_if_needed if importer.order == 1 else _finite_unless_needed
    return importer.call(meaning, *operands)


def _guarded_product(product: Any, cotangent: Any) -> Any:
    return _drop_undefined(product, cotangent != 0)


def _guarded_factor(factor: Any, cotangent: Any, *, own: Any, other: Any) -> Any:
    """A side of a dot, without what meets only zeros. Each side has (contracted, batch) axes."""
    shared = dict(zip((*other[0], *other[1]), (*own[0], *own[1])))
    free = [axis for axis in range(cotangent.ndim) if axis not in shared]
    weight = lax.reduce_sum(lax.abs(cotangent).astype(jnp.float32), free)
    spread = lax.broadcast_in_dim(weight, factor.shape, [shared[axis] for axis in sorted(shared)])
    return _drop_undefined(factor, spread != 0)


def guard(kernel: Kernel, pullback: Region, cotangents: Sequence[Value]) -> Region:
    """A copy of `pullback`, a region without arguments, in which products are guarded."""
    return _Guard(kernel, cotangents).rewrite_region(pullback)


class _Guard(Rewriter, RuleKeeper):
    def __init__(self, kernel: Kernel, cotangents: Sequence[Value]) -> None:
        super().__init__(kernel)
        self._linear = set(cotangents)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        linear = [value in self._linear for value in op.operands]
        if any(linear) or op.regions:
            made = (*op.results, *(arg for region in op.regions for arg in region.args))
            self._linear.update(filter(has_tangent, made))
        if op.name == "dot_general":
            sides = list(zip(*op.params["dimension_numbers"]))
            for side in (side for side in (0, 1) if linear[1 - side] and not linear[side]):
                axes = {"own": _tuples(sides[side]), "other": _tuples(sides[1 - side])}
                operands[side] = self.apply(
                    _guarded_factor, operands[side], operands[1 - side], **axes
                )
        results = self.copy(op, operands)
        if op.name in ("mul", "div") and any(linear):
            cotangent, factor = operands if linear[0] else operands[::-1]
            if factor.constant is None:
                return [self.apply(_guarded_product, results[0], cotangent)]
        return results


def _tuples(groups: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, groups))
