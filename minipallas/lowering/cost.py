"""Counts the arithmetic of ops, of kernels and of the functions that call them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ..core import compat
from ..core.autodiff import Tangent
from ..core.grid import named_axes
from ..core.launch import Launch
from ..core.specs import CostEstimate
from .analysis.counts import Counts
from .failures import reporting_failures
from .importer import import_kernel
from .ir import DotOp, Kernel, Op, ReductionOp, ScanOp, Trait
from .rewriter import drop_dead_code

_ARITHMETIC = frozenset(
    "add sub mul square div max min and or xor not neg floor ceil round".split()
)
_TRANSCENDENTAL = frozenset(
    """sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh sinpi cospi tanpi exp exp2
    expm1 log log2 log1p logistic sqrt rsqrt cbrt pow erf erfc erf_inv""".split()
)
_DOT_SPEEDUP = 4


class Work(NamedTuple):
    flops: float = 0
    transcendentals: float = 0


def estimate_cost(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> CostEstimate:
    """Counts the arithmetic in a function and its kernels, and the bytes that it takes and gives.

    Args:
        fun: a JAX function.
        args: arrays, or anything with a shape and a dtype.
        kwargs: are passed to `fun` as they are.
    """
    typed = jax.tree.map(lambda x: x if hasattr(x, "shape") else jax.typeof(x), args)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), typed)
    jaxpr, _ = compat.open_jaxpr(jax.make_jaxpr(functools.partial(fun, **kwargs))(*shapes))
    arrays = [*jax.tree.leaves(shapes), *(result.aval for result in jaxpr.outvars)]
    flops, transcendentals = map(round, _of_jaxpr(jaxpr))
    return CostEstimate(flops, transcendentals, sum(x.size * x.dtype.itemsize for x in arrays))


def launch_of(eqn: Any) -> Launch | None:
    """The call that an equation makes, if it makes one."""
    found = eqn.params.get("tangent") or eqn.params.get("launch")
    return (
        found.launch if isinstance(found, Tangent) else found if isinstance(found, Launch) else None
    )


def effort_of(launch: Launch) -> float:
    """Roughly how much a call asks of a CPU, in multiplications and additions of a dot."""

    def effort(op: Op) -> float:
        if isinstance(op, DotOp):
            return work_of(op).flops
        return _DOT_SPEEDUP * max((x.size for x in op.results if not x.is_ref), default=1)

    return sum(runs * effort(op) for runs, op in _runs(launch))


def as_written(launch: Launch) -> Kernel:
    """Its kernel, for no target."""
    with (
        reporting_failures(launch, "an estimate"),
        compat.lowering_scope(False, named_axes(launch.grid)),
    ):
        return drop_dead_code(import_kernel(launch))


def _runs(launch: Launch) -> list[tuple[float, Op]]:
    kernel = as_written(launch)
    counts = Counts(kernel)
    return [(counts.runs(op), op) for op in kernel.body.walk()]


def work_of(op: Op) -> Work:
    """That of one run. The arithmetic of scalar indices is left out."""
    if isinstance(op, ReductionOp | ScanOp):
        return Work(op.operands[0].size)
    if op.has(Trait.UPDATE):
        return Work(math.prod(op.params["index"].shape))
    if not op.results or op.result.is_ref or (op.result.dtype.kind in "biu" and not op.result.ndim):
        return Work()
    return _work(op.name, op.params, op.operands, op.result.size)


def _work(name: str, params: Mapping[str, Any], operands: Sequence[Any], size: int) -> Work:
    """`size` is that of the result."""
    if name in _TRANSCENDENTAL:
        return Work(0, size)
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        return Work(2 * size * math.prod(operands[0].shape[axis] for axis in contracted))
    if name == "conv_general_dilated":
        filters, features = operands[1], params["dimension_numbers"].rhs_spec[0]
        return Work(2 * size * filters.size // max(filters.shape[features], 1))
    if name == "integer_pow" and (power := params["y"]) not in (0, 1):
        # Upstream's count, which is one more than the least.
        squarings = abs(power).bit_length() - 1
        return Work(size * (squarings + power.bit_count() + (power < 0)))
    return Work(size * (name in _ARITHMETIC))


def _sum(terms: Sequence[tuple[float, Work]]) -> Work:
    return Work(*(sum(times * work[field] for times, work in terms) for field in (0, 1)))


def _of_jaxpr(jaxpr: Any) -> Work:
    return _sum([(1, _of_equation(eqn)) for eqn in jaxpr.eqns])


def _of_equation(eqn: Any) -> Work:
    name = eqn.primitive.name
    if (launch := launch_of(eqn)) is not None:
        return _sum([(runs, work_of(op)) for runs, op in _runs(launch)])
    inner = [_of_jaxpr(nested) for nested in _callees(eqn)]
    if name == "cond":
        return Work(*map(max, zip(*inner)))
    if inner or not eqn.outvars:
        return _sum([(eqn.params["length"] if name == "scan" else 1, work) for work in inner])
    operands, result = [atom.aval for atom in eqn.invars], eqn.outvars[0].aval
    return _work(name, eqn.params, operands, getattr(result, "size", 0))


def _callees(eqn: Any) -> list[Any]:
    if (meaning := compat.lower_high_level(eqn)) is not None:
        return [compat.trace(meaning, [atom.aval for atom in eqn.invars])[0]]
    return list(compat.jaxprs_in_params(eqn.params))
