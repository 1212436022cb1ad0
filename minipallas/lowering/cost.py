"""Counts the arithmetic of ops, of kernels and of the functions that call them."""

from __future__ import annotations

import collections
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from ..core import compat
from ..core.calls.launch import Launch
from ..core.language.grid import named_axes
from ..core.language.specs import CostEstimate
from .analysis.counts import Counts
from .calls import branches_for, calls_of, launch_of
from .failures import reporting_failures
from .importer import import_kernel
from .ir import ArrayType, ConvolutionOp, DotOp, Kernel, Op, Trait, Value, names_with
from .ir.definition import Cost
from .rewriter import drop_dead_code

# For each call of a launch, in order, those of its integer operands that are known.
_Known = Mapping[Launch, list[Mapping[int, Any]]]


class Work(NamedTuple):
    """The arithmetic of many runs of many ops."""

    flops: float = 0
    transcendentals: float = 0


def estimate_cost(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> CostEstimate:
    """Counts the arithmetic in a function and its kernels, and the bytes that it takes and gives.

    Args:
        fun: a JAX function.
        args: arrays, or anything with a shape and a dtype. Integers that have values are followed
            to the grids and tables of kernels.
        kwargs: are passed to `fun` as they are.
    """
    typed = jax.tree.map(lambda x: x if hasattr(x, "shape") else jax.typeof(x), args)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), typed)
    traced = jax.make_jaxpr(functools.partial(fun, **kwargs))(*shapes)
    jaxpr, known = compat.open_jaxpr(traced)[0], collections.defaultdict(list)
    for call in calls_of(traced, jax.tree.leaves(args), jax.default_backend()):
        known[call.launch].append(call.arrays)
    arrays = [*jax.tree.leaves(shapes), *(result.aval for result in jaxpr.outvars)]
    flops, transcendentals = map(round, _of_jaxpr(jaxpr, known))
    return CostEstimate(flops, transcendentals, sum(x.size * x.dtype.itemsize for x in arrays))


def effort_of(launch: Launch) -> float:
    """Roughly how much a call asks of a CPU, in the unit of `Cost.effort`."""
    return sum(runs * op.cost.effort for runs, op in _runs(launch, {}))


def as_written(launch: Launch) -> Kernel:
    """The kernel of a launch, before any target has changed it."""
    with (
        reporting_failures(launch, "an estimate"),
        compat.lowering_scope(False, named_axes(launch.grid)),
    ):
        return drop_dead_code(import_kernel(launch))


def _runs(launch: Launch, arrays: Mapping[int, Any]) -> list[tuple[float, Op]]:
    kernel = as_written(launch)
    counts = Counts(kernel, arrays)
    return [(counts.runs(op), op) for op in kernel.body.walk()]


def _sum(terms: Sequence[tuple[float, Work | Cost]]) -> Work:
    return Work(
        sum(times * each.flops for times, each in terms),
        sum(times * each.transcendentals for times, each in terms),
    )


def _of_jaxpr(jaxpr: Any, known: _Known) -> Work:
    return _sum([(1, _of_equation(eqn, known)) for eqn in jaxpr.eqns])


def _of_equation(eqn: Any, known: _Known) -> Work:
    name = eqn.primitive.name
    if (launch := launch_of(eqn)) is not None:
        arrays = known[launch].pop(0) if known.get(launch) else {}
        if not arrays.keys() >= set(range(launch.num_dynamic_bounds)):
            text = f"estimate_cost counts one step where {launch.name}'s grid has no size yet"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return _sum([(runs, op.cost) for runs, op in _runs(launch, arrays)])
    callees = branches_for(jax.default_backend(), eqn) or _callees(eqn)
    inner = [_of_jaxpr(nested, known) for nested in callees]
    if name == "cond":
        return Work(*map(max, zip(*inner)))
    if inner or not eqn.outvars:
        return _sum([(eqn.params["length"] if name == "scan" else 1, work) for work in inner])
    # Reductions outside a kernel are left out, as they are upstream.
    if name not in names_with(Trait.ELEMENTWISE, DotOp, ConvolutionOp):
        return Work()
    operands, results = (
        tuple(Value(ArrayType(atom.aval.shape, atom.aval.dtype)) for atom in atoms)
        for atoms in (eqn.invars, eqn.outvars)
    )
    return _sum([(1, Op.make(name, operands, results, eqn.params).cost)])


def _callees(eqn: Any) -> list[Any]:
    if (meaning := compat.lower_high_level(eqn)) is not None:
        return [compat.trace(meaning, [atom.aval for atom in eqn.invars])[0]]
    return list(compat.jaxprs_in_params(eqn.params))
