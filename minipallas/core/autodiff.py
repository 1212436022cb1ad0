"""Forward-mode derivatives of a call, and the refusal of reverse mode."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from . import compat
from .derivatives import has_tangent
from .errors import MinipallasError, TransformationError
from .grid import tracing_grid
from .launch import Captured, Launch, Operand, call_p
from .refs import KernelRef

_CUSTOM_VJP = "Wrap the call in jax.custom_vjp, and write a kernel for the backward pass."


def _tangents(launch: Launch, operands: Iterable[Operand]) -> list[Operand]:
    number = 1 + max((n for x in launch.inputs for n in x.derivatives), default=0)
    return [
        dataclasses.replace(x, name=f"tangent of {x.name}", derivatives=x.derivatives | {number})
        for x in operands
    ]


def _constant_inputs(launch: Launch, tangents: Sequence[Any]) -> set[int]:
    """The inputs that need no tangent ref. A ref of zeros would give NaN beside an infinity."""
    zero = {i for i, tangent in enumerate(tangents) if isinstance(tangent, compat.Zero)}
    constant = zero - launch.changed_inputs
    if "dma_start" not in launch.primitive_names:
        return constant
    return {position for position in constant if not _is_copied(launch, position)}


def _is_copied(launch: Launch, position: int) -> bool:
    """Whether a DMA reads this input's floats, and so needs a source for their tangent too."""
    if not has_tangent(launch.inputs[position].aval):
        return False
    try:
        _differentiate_kernel(launch, {position})
    except TransformationError:  # If that has another cause, the real derivative meets it again.
        return True
    return False


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, launch: Launch) -> tuple[Any, Any]:
    """Float operands and scratch buffers get a second ref, which holds their tangent."""
    tangents = tangents[launch.num_dynamic_bounds :]
    constant = _constant_inputs(launch, tangents)
    inputs = [i for i, x in enumerate(launch.inputs) if has_tangent(x.aval) and i not in constant]
    outputs = [i for i, operand in enumerate(launch.outputs) if has_tangent(operand.aval)]
    jaxpr, constants = _differentiate_kernel(launch, constant)
    names = [name for name, x in zip(launch.scratch_names, launch.scratch_avals) if has_tangent(x)]
    num_inputs, num_outputs = len(launch.inputs) + len(inputs), len(launch.outputs) + len(outputs)
    derived = dataclasses.replace(
        launch,
        name=f"{launch.name}_jvp",
        jaxpr=jaxpr,
        constants=tuple(constants),
        arguments=tuple(range(num_inputs + num_outputs)),
        inputs=(*launch.inputs, *_tangents(launch, (launch.inputs[i] for i in inputs))),
        outputs=(*launch.outputs, *_tangents(launch, (launch.outputs[i] for i in outputs))),
        scratch_names=(*launch.scratch_names, *(f"tangent of {name}" for name in names)),
        aliases=launch.aliases
        + tuple(
            (len(launch.inputs) + inputs.index(a), len(launch.outputs) + outputs.index(b))
            for a, b in launch.aliases
            if a in inputs
        ),
        cost_estimate=launch.cost_estimate and launch.cost_estimate.scaled(2),
    )
    _check_derivative(launch, derived)
    seeds = [compat.instantiate_zeros(tangents[i]) for i in inputs]
    results = call_p.bind(*primals, *seeds, launch=derived)
    values = results[: len(launch.outputs)]
    found = dict(zip(outputs, results[len(values) :]))
    zeros = [compat.Zero(jax.typeof(value).to_tangent_aval()) for value in values]
    return values, [found.get(position, zero) for position, zero in enumerate(zeros)]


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
    # An access that the derivative repeats takes a tangent's bits for the tangent of the bits.
    bitcasts = _bitcast_accesses(launch.jaxpr)
    if bitcasts and len(_bitcast_accesses(derived.jaxpr)) > len(bitcasts):
        raise _no_bitcast(launch, bitcasts[0])


def _bitcast_accesses(jaxpr: Any) -> list[Any]:
    """The ops, at any depth, that reach floats through a bitcast view of a ref."""

    def has_bitcast(tree: Any) -> bool:
        kind, _ = tree.node_data() or (None, None)
        return kind is compat.BitcastTransform or any(map(has_bitcast, tree.children()))

    found = []
    for eqn in jaxpr.eqns:
        trees = [eqn.params[name] for name in ("tree", "operand_tree") if name in eqn.params]
        if any(map(has_bitcast, trees)) and any(has_tangent(x.aval) for x in eqn.invars):
            found.append(eqn)
        for inner in compat.jaxprs_in_params(eqn.params):
            found += _bitcast_accesses(inner)
    return found


def _ref_avals(launch: Launch) -> list[Any]:
    """The type of the ref to each input, output and scratch buffer."""
    operands = (*launch.inputs, *launch.outputs)
    avals = [variable.aval for variable in launch.jaxpr.invars[len(launch.constants) :]]
    known = dict(zip(launch.arguments, avals))
    for constant, aval in zip(launch.constants, launch.constant_avals):
        if isinstance(constant, Captured):
            known[constant.position] = aval if hasattr(aval, "inner_aval") else KernelRef(aval)
    refs = [known.get(position) or KernelRef(x.aval) for position, x in enumerate(operands)]
    return [KernelRef(x.inner_aval, x.memory_space) for x in refs + launch.scratch_avals]


def _differentiate_kernel(launch: Launch, constant_inputs: set[int]) -> tuple[Any, list[Any]]:
    """A kernel that takes inputs, outputs and scratch, each group followed by its tangents."""
    for eqn in _bitcast_accesses(launch.jaxpr):
        if not all(isinstance(effect, compat.ReadEffect) for effect in eqn.effects):
            raise _no_bitcast(launch, eqn)
    avals = _ref_avals(launch)
    first_scratch = len(launch.inputs) + len(launch.outputs)

    def kernel(*refs: Any) -> list[Any]:
        constants = [_captured(refs, *x) for x in zip(launch.constants, launch.constant_avals)]
        args = [refs[position] for position in launch.arguments]
        return compat.eval_jaxpr(launch.jaxpr, (), *constants, *args, *refs[first_scratch:])

    edges = (0, len(launch.inputs), first_scratch, len(avals))
    layout = [
        (is_tangent, position)
        for start, stop in itertools.pairwise(edges)
        for is_tangent in (False, True)
        for position in range(start, stop)
        if not is_tangent or (has_tangent(avals[position]) and position not in constant_inputs)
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


def _no_bitcast(launch: Launch, eqn: Any) -> MinipallasError:
    remedy = "Bitcast the value instead of the ref, or wrap the call in jax.custom_jvp."
    return _no_jvp(launch, "a bitcast view of a ref has no derivative", remedy, eqn)


def _no_reverse_mode(launch: Launch) -> MinipallasError:
    return TransformationError(
        transformation="reverse-mode differentiation (jax.grad, jax.vjp)",
        kernel=launch.name,
        reason="a kernel has no automatic transpose",
        remedy=_CUSTOM_VJP,
        location=launch.location,
    )


def _refuse(*args: Any, launch: Launch, **_: Any) -> Any:
    raise _no_reverse_mode(launch)


compat.jvp_rules[call_p] = _jvp
compat.linearize_rules[call_p] = _refuse
compat.transpose_rules[call_p] = _refuse
