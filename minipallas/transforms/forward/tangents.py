"""Forward-mode derivatives of a call.

`jvp` of a call is the call itself, and a `tangent_p`, which is linear in the tangents. So JAX can
take the two apart. A `tangent_p` that is not transposed becomes a call with tangent refs.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ...core import compat
from ...core.calls.launch import Captured, Launch, Operand, call_p
from ...core.dtypes import has_tangent
from ...core.errors import MinipallasError, TransformationError
from ...core.language.grid import tracing_grid
from .edits import ForResults, ForTangents, NoDerivative
from .steps import copies, is_remote, ref_avals, run_step, settled_states


@dataclasses.dataclass(frozen=True, eq=False)
class Tangent:
    """The derivative of `source` by the inputs at the positions `varied`.

    The operands of `tangent_p` are those of `source`, the totals that the call has `kept` for its
    backward pass, and a tangent for each of these inputs. Its results are the tangents of the
    outputs that vary.

    Attributes:
        kept: the numbers of the scratch refs from which those totals come.
    """

    source: Launch
    varied: tuple[int, ...]
    kept: tuple[int, ...] = ()

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], ...]:
        """The three kinds of operand."""
        stop = len(operands) - len(self.varied)
        start = stop - len(self.kept)
        return operands[:start], operands[start:stop], operands[stop:]

    @functools.cached_property
    def refs(self) -> list[int]:
        """The positions, among the inputs, outputs and scratch, of the refs that get a tangent."""
        states = settled_states(self.source, self.varied)
        avals = ref_avals(self.source)
        return [
            n for n, state in enumerate(states) if state.has_tangent_ref and has_tangent(avals[n])
        ]

    @property
    def inputs(self) -> list[int]:
        """The positions of the inputs that get a tangent ref."""
        return [position for position in self.refs if position < len(self.source.inputs)]

    @property
    def outputs(self) -> list[int]:
        """The positions of the outputs that have a tangent."""
        first, count = len(self.source.inputs), len(self.source.outputs)
        return [position - first for position in self.refs if 0 <= position - first < count]

    @functools.cached_property
    def launch(self) -> Launch:
        """The call that computes the results and then their tangents."""
        return _with_tangent_refs(self)

    def __repr__(self) -> str:
        return f"{self.source.name} by its inputs {self.varied}"


def _tangent_types(*avals: Any, tangent: Tangent) -> tuple[list[Any], set[Any]]:
    results, _ = call_p.abstract_eval(*tangent.split(avals)[0], launch=tangent.source)
    return [results[position] for position in tangent.outputs], set()


def tangent_operands(*operands: Any, tangent: Tangent) -> list[Any]:
    """The operands of `tangent.launch`, from those of a `tangent_p`."""
    source, (primals, _, tangents) = tangent.source, tangent.split(operands)
    given, arrays = dict(zip(tangent.varied, tangents)), primals[source.num_dynamic_bounds :]
    seeds = [given[i] if i in given else jnp.zeros_like(arrays[i]) for i in tangent.inputs]
    return [*primals, *seeds]


def _as_call(*operands: Any, tangent: Tangent) -> list[Any]:
    results = call_p.bind(*tangent_operands(*operands, tangent=tangent), launch=tangent.launch)
    return results[len(tangent.source.outputs) :]


def _tangent_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, tangent: Tangent) -> Any:
    given = [None if isinstance(x, compat.Zero) else x for x in tangents]
    return compat.call_with_tangents(functools.partial(_as_call, tangent=tangent), primals, given)


def _tangent_batch(axis: Any, args: Sequence[Any], dims: Sequence[Any], *, tangent: Tangent) -> Any:
    call = functools.partial(_as_call, tangent=tangent)
    if all(dim is None for dim in dims):
        return tangent_p.bind(*args, tangent=tangent), [None] * len(tangent.outputs)
    return jax.vmap(call, tuple(dims), axis_size=axis.size)(*args), [0] * len(tangent.outputs)


def _tangents(operands: Iterable[Operand]) -> list[Operand]:
    return [dataclasses.replace(x, name=f"tangent of {x.name}") for x in operands]


@compat.cache_like_jit
def forward_pass(launch: Launch, varied: tuple[int, ...]) -> Launch | None:
    """The call that gives the results while it is differentiated, if that is not `launch` itself.

    As in plain JAX, a function with a rule of its own then gets its value from that rule.
    """
    edits = ForResults()
    with tracing_grid(launch.grid):
        jaxpr = run_step(launch, settled_states(launch, varied), edits).rewritten
    return dataclasses.replace(launch, jaxpr=jaxpr) if edits.has_changed else None


def _with_tangent_refs(tangent: Tangent) -> Launch:
    """The refs that may vary each get a second one, which holds their tangent."""
    launch, inputs, outputs = tangent.source, tangent.inputs, tangent.outputs
    jaxpr, constants = _differentiate_kernel(tangent)
    first_scratch = len(launch.inputs) + len(launch.outputs)
    names = [launch.scratch_names[n - first_scratch] for n in tangent.refs if n >= first_scratch]
    num_inputs, num_outputs = len(launch.inputs) + len(inputs), len(launch.outputs) + len(outputs)
    derived = dataclasses.replace(
        launch,
        name=f"{launch.name}_jvp",
        jaxpr=jaxpr,
        constants=tuple(constants),
        arguments=tuple(range(num_inputs + num_outputs)),
        inputs=(*launch.inputs, *_tangents(launch.inputs[i] for i in inputs)),
        outputs=(*launch.outputs, *_tangents(launch.outputs[i] for i in outputs)),
        scratch_names=(*launch.scratch_names, *(f"tangent of {name}" for name in names)),
        aliases=launch.aliases
        + tuple(
            (len(launch.inputs) + inputs.index(a), len(launch.outputs) + outputs.index(b))
            for a, b in launch.aliases
            if a in inputs
        ),
        cost_estimate=launch.cost_estimate and launch.cost_estimate.scaled(2),
        order=launch.order + 1,
        linear=frozenset(range(len(launch.inputs), num_inputs)),
    )
    _check_derivative(launch, derived)
    return derived


def _check_derivative(launch: Launch, derived: Launch) -> None:
    """Refuses what JAX has differentiated without complaint, but wrongly or not at all."""
    for eqn in derived.equations():
        if eqn.primitive.name == "custom_lin":
            raise _no_jvp(
                launch,
                "it calls a custom_vjp function, which has no forward derivative",
                "Give that function a jax.custom_jvp, or wrap the call in jax.custom_jvp.",
                eqn,
            )
    # Copies of floats are made twice, so a wait must be for floats alone, or for none.
    if is_remote(launch):
        _check_waits(launch)


def _check_waits(launch: Launch) -> None:
    def copied(eqn: Any) -> tuple[Any, ...]:
        target = eqn.params["operand_tree"].unflatten(eqn.invars)[1]
        aval = functools.reduce(
            lambda x, each: each.transform_type(x), target.transforms, target.ref.aval.inner_aval
        )
        return has_tangent(aval), str(aval)

    started = {copied(eqn) for eqn in copies(launch) if eqn.primitive.name == "dma_start"}
    for eqn in copies(launch) if len({is_float for is_float, _ in started}) > 1 else ():
        if copied(eqn) not in started:
            reason = "beside its remote copies, one wait may be for both floats and integers"
            raise _no_jvp(launch, reason, "Wait for each copy by itself.", eqn)


def _differentiate_kernel(tangent: Tangent) -> tuple[Any, list[Any]]:
    """A kernel that takes inputs, outputs and scratch, each group followed by its tangents."""
    launch = tangent.source
    jaxpr = run_step(launch, settled_states(launch, tangent.varied), ForTangents()).rewritten
    avals = ref_avals(launch)
    first_scratch = len(launch.inputs) + len(launch.outputs)

    def kernel(*refs: Any) -> list[Any]:
        constants = [_captured(refs, *x) for x in zip(launch.constants, launch.constant_avals)]
        args = [refs[position] for position in launch.arguments]
        return compat.eval_jaxpr(jaxpr, (), *constants, *args, *refs[first_scratch:])

    edges = (0, len(launch.inputs), first_scratch, len(avals))
    layout = [
        (is_tangent, position)
        for start, stop in itertools.pairwise(edges)
        for is_tangent in (False, True)
        for position in range(start, stop)
        if not is_tangent or position in tangent.refs
    ]

    def differentiated(*refs: Any) -> list[Any]:
        found, positions = dict(zip(layout, refs)), range(len(avals))
        primals, tangents = ([found.get((kind, p)) for p in positions] for kind in (False, True))
        return compat.call_with_tangents(kernel, primals, tangents)[0]

    try:
        with tracing_grid(launch.grid):
            return compat.trace(
                differentiated, [avals[position].update() for _, position in layout]
            )
    except NoDerivative as failure:
        raise _no_jvp(launch, *failure.args) from None
    except NotImplementedError as failure:
        reason = str(failure).partition("\n")[0] or "an op in it has no derivative"
        remedy = "Wrap the call in jax.custom_jvp or jax.custom_vjp."
        raise _no_jvp(launch, reason, remedy) from None


def _captured(refs: Sequence[Any], constant: Any, aval: Any) -> Any:
    if not isinstance(constant, Captured):
        return constant
    ref = refs[constant.position]
    return ref if hasattr(aval, "inner_aval") else ref[...]


def _no_jvp(launch: Launch, reason: str, remedy: str, eqn: Any = None) -> MinipallasError:
    return TransformationError(
        transformation="jvp",
        kernel=launch.name,
        reason=reason,
        remedy=remedy,
        location=(eqn and compat.user_location(eqn)) or launch.location,
    )


tangent_p = compat.new_primitive("minipallas_tangent", _tangent_types)
tangent_p.def_impl(_as_call)
compat.hold_weakly_in_caches(Tangent)
compat.register_lowering(tangent_p, compat.lower_fun(_as_call, multiple_results=True))
compat.batching_rules[tangent_p] = _tangent_batch
compat.jvp_rules[tangent_p] = _tangent_jvp
