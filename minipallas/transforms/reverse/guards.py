"""Keeps what is computed from undefined values out of cotangents.

An undefined value reaches no result, so its cotangent is 0. But what is
computed from it may be infinite or a NaN, and a pullback would multiply the two. A pullback is
linear in its cotangent, so all else that it does to one is to move, choose and add, which keep a 0.
Its products are guarded here: with a cotangent of 0 they give 0. Nothing that is finite changes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.calls.derivatives import has_tangent
from ...lowering.importer.walker import Importer, imports, trace
from ...lowering.ir import DotOp, Kernel, Op, Region, Value
from ...lowering.rewriter import Rewriter
from ..export import evaluate
from .custom import RuleKeeper

# Besides `mul`, `div` and `dot_general`, the ops that sum products of their first two operands.
_PRODUCTS = ("conv_general_dilated", "ragged_dot_general")


def _drop_undefined(x: Any, needed: Any) -> Any:
    """`x`, with 0 for each element that is neither finite nor `needed`. So are its derivatives."""
    return _drop_undefined_p.bind(x, needed)


def _meaning(x: Any, needed: Any) -> Any:
    return lax.select(needed | jnp.isfinite(x), x, jnp.zeros_like(x))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    (x, needed), tangent = primals, tangents[0]
    kept = lax.select(needed | jnp.isfinite(x), tangent, jnp.zeros_like(tangent))
    return _drop_undefined(x, needed), _drop_undefined(kept, needed)


_drop_undefined_p = compat.own_primitive("drop_undefined")
_drop_undefined_p.def_abstract_eval(lambda x, needed: x)
compat.jvp_rules[_drop_undefined_p] = _jvp
compat.transpose_rules[_drop_undefined_p] = lambda cotangent, _, needed: [
    _drop_undefined(compat.instantiate_zeros(cotangent), needed),
    None,
]


@imports("drop_undefined")
def _import(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return importer.call(_meaning, *operands)


def _guarded_product(product: Any, cotangent: Any) -> Any:
    return _drop_undefined(product, cotangent != 0)


def _guarded_factor(factor: Any, cotangent: Any, *, own: Any, other: Any) -> Any:
    """A side of a dot, without what meets only zeros. Each side has (contracted, batch) axes."""
    shared = dict(zip((*other[0], *other[1]), (*own[0], *own[1])))
    free = [axis for axis in range(cotangent.ndim) if axis not in shared]
    weight = lax.reduce_sum(lax.abs(cotangent).astype(jnp.float32), free)
    spread = lax.broadcast_in_dim(weight, factor.shape, [shared[axis] for axis in sorted(shared)])
    return _drop_undefined(factor, spread != 0)


def _guarded_operand(*operands: Any, op: Op, side: int) -> Any:
    """The same for any sum of products, whose pullback says which cotangents an element meets."""
    factor, cotangent = operands[side], lax.abs(operands[1 - side])

    def total(x: Any) -> Any:
        pair = (cotangent, x) if side else (x, cotangent)
        return evaluate(op, [*pair, *operands[2:]])[0].real.sum()

    return _drop_undefined(factor, jax.grad(total)(jnp.ones_like(factor)) != 0)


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
        if isinstance(op, DotOp):
            sides = list(zip(op.contracting, op.batch))
            for side in (side for side in (0, 1) if linear[1 - side] and not linear[side]):
                axes = {"own": sides[side], "other": sides[1 - side]}
                operands[side] = self.apply(
                    _guarded_factor, operands[side], operands[1 - side], **axes
                )
        elif op.name in _PRODUCTS and linear[0] != linear[1]:
            guarded = functools.partial(_guarded_operand, op=op, side=int(linear[0]))
            (operands[linear[0]],) = self.splice(
                trace(guarded, [x.type for x in operands]), operands
            )
        results = self.copy(op, operands)
        if op.name in ("mul", "div") and any(linear):
            cotangent, factor = operands if linear[0] else operands[::-1]
            if factor.constant is None:
                return [self.apply(_guarded_product, results[0], cotangent)]
        return results
