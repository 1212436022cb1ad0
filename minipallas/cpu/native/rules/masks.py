"""Comparisons and selections. A mask that only positions decide costs nothing where it is known.

Kernels for a GPU pad a row to a power of two, and mask the rest with `jnp.arange(size) < length`.
Loops are cut where such a mask changes, so that on each side it is a literal.
"""

from __future__ import annotations

import dataclasses

from ....core.dtypes import is_float
from ....lowering.analysis.arithmetic import int_type
from ....lowering.analysis.linear import Lane, Linear
from ....lowering.guards import when
from ....lowering.ir import Op, Trait, names_with
from ....lowering.table import own_row
from ..arrays import Array, Point, chosen, mapped
from ..assembly import Reg, truth
from ..elements import is_signed
from ..emitter import Emitter
from ..positions import lane_axis
from .registry import emits

# For each ordering, the factor and the addend that make "difference < 0" of it.
_AS_LESS = {"lt": (1, 0), "le": (1, -1), "gt": (-1, 0), "ge": (-1, -1)}


@emits(*names_with(Trait.COMPARISON), cell=own_row)
def compare(context: Emitter, op: Op, x: Array, y: Array) -> Array:
    dtype = op.operand.dtype
    if is_float(dtype):
        opcode = "fcmp une" if op.name == "ne" else f"fcmp o{op.name}"
    else:
        order = "" if op.name in ("eq", "ne") else "s" if is_signed(dtype) else "u"
        opcode = f"icmp {order}{op.name}"
    computed = mapped(lambda a, b: context.code.binary(opcode, a, b), op.result.dtype, [x, y])
    form = None if computed.reads else _negative_where_true(context, op)
    return computed if form is None else _folded(computed, form)


def _negative_where_true(context: Emitter, op: Op) -> Linear | None:
    """A form in the positions of the result's elements, if those alone decide the comparison."""
    if op.name not in _AS_LESS or op.result.size < 2 or not int_type(op.operand.dtype):
        return None
    factor, addend = _AS_LESS[op.name]
    form = (context.forms.of(op.lhs) - context.forms.of(op.rhs)) * factor + addend
    return form if all(isinstance(atom, Lane) for atom in form.terms) else None


def _folded(computed: Array, form: Linear) -> Array:
    factors = {atom.number: x for atom, x in form.terms.items() if isinstance(atom, Lane)}

    def recipe(point: Point) -> Reg:
        terms = (point.position[axis] * factor for axis, factor in factors.items())
        low, high = sum(terms, Linear(form.constant)).bounds
        return truth(high < 0) if high < 0 or low >= 0 else computed.at(point)

    edges: frozenset[int] = frozenset()
    if list(factors) == [lane_axis(computed.shape)] and set(factors.values()) <= {1, -1}:
        edges = frozenset([-form.constant if 1 in factors.values() else form.constant + 1])
    return dataclasses.replace(computed, recipe=recipe, edges=edges)


@emits("select_n", guard=when(lambda op: len(op.cases) == 2 and op.which.dtype == bool))
def select(context: Emitter, op: Op, which: Array, if_false: Array, if_true: Array) -> Array:
    return chosen(context.code, which, if_true, if_false)
