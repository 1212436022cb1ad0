"""Keeps functions that have a derivative rule of their own whole, as one `custom` op."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from ...core import compat
from ...core.dtypes import has_tangent, is_key
from ...core.language.grid import GridAxis, inner_grid, tracing_grid
from ...lowering.importer.walker import Importer, trace, type_of
from ...lowering.ir import Kernel, Op, Region, Value
from ...lowering.rewriter import Rewriter, drop_dead_ops
from .refusals import refusal

LENIENT_GATE = "lenient_gate"
# JAX's rule for a linear solve is like a user's: it cannot be told from the op's parts.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_linear_solve", "stop_gradient")


@dataclasses.dataclass(frozen=True, eq=False)
class Custom:
    """An equation, as a function of its operands, the grid's indices and its dynamic sizes.

    It and its rule may ask about the grid, and must hear of the one that they were written for.

    Attributes:
        masked: the positions, among the equation's operands and then its results, for which the op
            has a mask of the real elements. The masks are its last operands.
        masks_may_err: whether they may be false for an element that is real.
    """

    eqn: Any
    sizes: tuple[int | None, ...]
    masked: tuple[int, ...] = ()
    masks_may_err: bool = False

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], list[Any]]:
        """The equation's own operands, the indices and all the sizes."""
        count, rank = len(self.eqn.invars), len(self.sizes)
        dynamic = iter(operands[count + rank :])
        sizes = [next(dynamic) if size is None else size for size in self.sizes]
        return operands[:count], operands[count : count + rank], sizes

    def apply(self, *arrays: Any) -> list[Any]:
        """The equation alone. In the IR a key is its data."""
        args = [
            jax.random.wrap_key_data(x, impl=compat.key_impl(atom.aval.dtype))
            if is_key(atom.aval.dtype)
            else x
            for x, atom in zip(arrays, self.eqn.invars)
        ]
        primitive = self.eqn.primitive
        results = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params))
        leaves = results if primitive.multiple_results else [results]
        return [jax.random.key_data(x) if is_key(jax.typeof(x).dtype) else x for x in leaves]

    def in_parts(self, *arrays: Any) -> list[Any]:
        """Gives what `apply` does, but spells out a linear solve."""
        if self.name != "custom_linear_solve":
            return self.apply(*arrays)
        solve, args = compat.linear_solver(self.eqn.params, arrays[: len(self.eqn.invars)])
        return compat.eval_jaxpr(*compat.open_jaxpr(solve), *args)

    def __call__(self, *operands: Any) -> list[Any]:
        own, indices, sizes = self.split(operands)
        with inner_grid(indices, sizes):
            return self.apply(*own)


def custom_of(op: Op) -> Custom | None:
    """The function that a `custom` op stands for. Any other op has none."""
    function = op.params.get("function")
    return function if isinstance(function, Custom) else None


def is_custom(op: Op, name: str) -> bool:
    custom = custom_of(op)
    return custom is not None and custom.name == name


def has_own_rule(op: Op) -> bool:
    """Whether `op` is a function with a derivative rule, other than a gate for undefined values."""
    return custom_of(op) is not None and not is_custom(op, LENIENT_GATE)


def needs_whole_cotangent(op: Op) -> bool:
    """Whether an op's rule may not be linear, as one that clips a gradient is not.

    Such an op must stay one op, which runs as often as it did. A `custom_jvp` may call such a rule.
    """
    return has_own_rule(op) and not is_custom(op, "stop_gradient")


def masks_of(op: Op) -> tuple[list[Value | None], list[Value | None]]:
    """For a `custom` op, the mask or None of each of its operands, and that of each result."""
    custom = op.params["function"]
    given, count = dict(zip(custom.masked[::-1], op.operands[::-1])), len(custom.eqn.invars)
    own = [given.get(n) if n < count else None for n in range(len(op.operands))]
    return own, [given.get(count + n) for n in range(len(op.results))]


def with_masks(
    builder: Rewriter,
    op: Op,
    operands: Sequence[Value],
    of_operands: Sequence[Value | None],
    of_results: Sequence[Value | None],
    may_err: bool = False,
) -> Sequence[Value]:
    """Appends a `custom` op with new operands, and with these masks in place of any that it has."""
    custom = op.params["function"]
    every = enumerate([*of_operands[: len(custom.eqn.invars)], *of_results])
    masks = {position: mask for position, mask in every if mask is not None}
    function = dataclasses.replace(custom, masked=tuple(masks), masks_may_err=may_err)
    operands = [*operands[: len(operands) - len(custom.masked)], *masks.values()]
    return builder.copy(op, operands, params={"function": function})


@contextlib.contextmanager
def in_its_grid(importer: Importer, op: Op) -> Iterator[None]:
    """The scope in which to import the function or the rule of an op, if that is a `custom` one."""
    outer = importer.inner_grids
    if custom := custom_of(op):
        _, indices, sizes = custom.split(op.operands)
        sizes = [x if isinstance(x, Value) else importer.constant(x, np.int32) for x in sizes]
        importer.inner_grids = [[*indices, *sizes]]
    yield
    importer.inner_grids = outer


def body_of(kernel: Kernel, op: Op) -> Region:
    """The ops of a `custom` op's function, with an argument for each of its operands."""
    custom, importer = op.params["function"], Importer(kernel.grid, kernel.mesh, op.location)
    args = [Value(operand.type) for operand in op.operands]
    importer.order = 1  # It is not to print.
    with tracing_grid(tuple(map(GridAxis, custom.sizes))):
        traced = trace(custom.in_parts, [arg.type for arg in args])
    with importer.region(args) as body, in_its_grid(importer, op.with_values(args, op.results)):
        body.results = tuple(importer.splice(traced, args))
    return drop_dead_ops(body)


def _accesses_a_ref_without_gradients(eqn: Any) -> bool:
    """A loop or a call only passes its refs on."""
    refs = (x.aval for x in eqn.invars if isinstance(x.aval, compat.AbstractRef))
    return any(map(compat.stops_gradients, refs)) and not any(compat.jaxprs_in_params(eqn.params))


class RuleKeeper(Importer):
    """An importer for a kernel that is to be differentiated."""

    kernel_name = ""

    def equation(self, eqn: Any, operands: list[Value]) -> Sequence[Value]:
        if _accesses_a_ref_without_gradients(eqn):
            return self._without_gradients(eqn, operands)
        if eqn.primitive is jax.lax.bitcast_convert_type_p and has_tangent(eqn.outvars[0].aval):
            # A bitcast has no gradient, even one that keeps the dtype and so is folded away.
            operands = [self.apply(jax.lax.stop_gradient, x) for x in operands]
        if eqn.primitive.name == LENIENT_GATE:
            gate = {"function": Custom(eqn, ())}
            return self.add("custom", operands, [type_of(eqn.outvars[0].aval)], gate)
        has_rule = eqn.primitive.name in _WITH_RULES or compat.lower_high_level(eqn) is not None
        if not has_rule or not any(has_tangent(x.aval) for x in eqn.outvars):
            return super().equation(eqn, operands)
        names = [axis.name for axis in self.grid]
        if any(x.is_ref for x in operands) or set(names).intersection(compat.named_axes_used(eqn)):
            raise refusal(
                self.kernel_name,
                "a function with a derivative rule of its own uses a ref, or a grid axis by name",
                self.location,
                "Load the values first, and pass them to the function.",
            )
        indices, sizes = self._own_grid()
        static = tuple(None if x.constant is None else int(x.constant) for x in sizes)
        operands = [*operands, *indices, *(x for x in sizes if x.constant is None)]
        types = [type_of(variable.aval) for variable in eqn.outvars]
        return self.add("custom", operands, types, {"function": Custom(eqn, static)})

    def _without_gradients(self, eqn: Any, operands: list[Value]) -> Sequence[Value]:
        """What is read from a `jax.new_ref(..., grad=False)` is a constant."""
        if sum(x.is_ref and has_tangent(x) for x in operands) > 1:
            raise refusal(
                self.kernel_name,
                "it copies to or from a ref that was made with grad=False",
                self.location,
                "Load the value, and store it.",
            )
        results = super().equation(eqn, operands)
        return [x if x.is_ref else self.apply(jax.lax.stop_gradient, x) for x in results]

    def _own_grid(self) -> tuple[list[Value], list[Value]]:
        if self.inner_grids:
            values = self.inner_grids[-1]
            return values[: len(values) // 2], values[len(values) // 2 :]
        axes = [number for number, axis in enumerate(self.grid) if not axis.batched]
        sizes = [self.grid_query("num_programs", axis) for axis in axes]
        return list(map(self.index_in_call, axes)), sizes
