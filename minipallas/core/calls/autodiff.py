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

from .. import compat
from ..errors import MinipallasError, TransformationError
from ..language.grid import tracing_grid
from ..language.refs import KernelRef
from .derivatives import has_tangent
from .launch import Captured, Launch, Operand, call_p


@dataclasses.dataclass(frozen=True, eq=False)
class Tangent:
    """The derivative of `source` by the inputs at the positions `varied`.

    The operands of `tangent_p` are those of `source` and a tangent for each of these inputs. Its
    results are the tangents of the float outputs.
    """

    source: Launch
    varied: tuple[int, ...]

    @property
    def outputs(self) -> list[int]:
        return [i for i, operand in enumerate(self.source.outputs) if has_tangent(operand.aval)]

    @functools.cached_property
    def inputs(self) -> list[int]:
        """The positions of those that get a tangent ref."""
        constant = _constant_inputs(self.source, self.varied)
        floats = (i for i, operand in enumerate(self.source.inputs) if has_tangent(operand.aval))
        return [position for position in floats if position not in constant]

    @functools.cached_property
    def launch(self) -> Launch:
        """The call that computes the results and then their tangents."""
        return _with_tangent_refs(self.source, self.inputs, self.outputs)

    def __repr__(self) -> str:
        return f"{self.source.name} by its inputs {self.varied}"


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, launch: Launch) -> tuple[Any, Any]:
    values = call_p.bind(*primals, launch=launch)
    given = enumerate(tangents[launch.num_dynamic_bounds :])
    seeds = {i: x for i, x in given if not isinstance(x, compat.Zero) and has_tangent(x)}
    tangent, found = Tangent(launch, tuple(seeds)), {}
    if seeds and tangent.outputs:
        results = tangent_p.bind(*primals, *seeds.values(), tangent=tangent)
        found = dict(zip(tangent.outputs, results))
    zeros = [compat.Zero(jax.typeof(value).to_tangent_aval()) for value in values]
    return values, [found.get(position, zero) for position, zero in enumerate(zeros)]


def _tangent_types(*avals: Any, tangent: Tangent) -> tuple[list[Any], set[Any]]:
    results, _ = call_p.abstract_eval(*avals[: -len(tangent.varied)], launch=tangent.source)
    return [results[position] for position in tangent.outputs], set()


def _as_call(*operands: Any, tangent: Tangent) -> list[Any]:
    source, count = tangent.source, len(operands) - len(tangent.varied)
    given, arrays = (
        dict(zip(tangent.varied, operands[count:])),
        operands[source.num_dynamic_bounds :],
    )
    seeds = [given[i] if i in given else jnp.zeros_like(arrays[i]) for i in tangent.inputs]
    return call_p.bind(*operands[:count], *seeds, launch=tangent.launch)[len(source.outputs) :]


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


def _constant_inputs(launch: Launch, varied: Sequence[int]) -> set[int]:
    """The inputs that need no tangent ref. A ref of zeros would give NaN beside an infinity."""
    constant = set(range(len(launch.inputs))).difference(varied, launch.changed_inputs)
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


def _with_tangent_refs(launch: Launch, inputs: list[int], outputs: list[int]) -> Launch:
    """These operands and the float scratch buffers get a second ref, which holds their tangent."""
    constant = set(range(len(launch.inputs))).difference(inputs)
    jaxpr, constants = _differentiate_kernel(launch, constant)
    names = [name for name, x in zip(launch.scratch_names, launch.scratch_avals) if has_tangent(x)]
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


tangent_p = compat.new_primitive("minipallas_tangent", _tangent_types)
tangent_p.def_impl(_as_call)
compat.hold_weakly_in_caches(Tangent)
compat.register_lowering(tangent_p, compat.lower_fun(_as_call, multiple_results=True))
compat.batching_rules[tangent_p] = _tangent_batch
compat.jvp_rules[tangent_p] = _tangent_jvp
compat.jvp_rules[call_p] = _jvp
