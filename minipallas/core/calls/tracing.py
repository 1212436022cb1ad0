"""Checks the arguments of a call, and traces its kernel and index maps into a `Launch`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import compat, settings
from ..dtypes import is_key
from ..errors import ArgumentError, KernelSignatureError, NestingError, OutOfScopeError
from ..language.grid import GridAxis, tracing_grid
from ..language.memory import TpuMemorySpace, scratch_aval
from ..language.refs import KernelRef, is_ref
from ..language.specs import BlockSpec, CostEstimate, GridSpec
from ..language.sync import mesh_axes
from ..location import Location, definition, leaf_names, paths, warn
from . import blocks, eager, shardings
from .launch import OBSERVERS, Captured, Launch, Operand, call_p, written_refs
from .limits import RANK_LIMIT, check_allocation, check_rank, check_static, is_large


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `pallas_call`, and the `spaces` that were asked for the call's own."""

    kernel: Callable[..., None]
    out_shape: Any
    spec: GridSpec
    aliases: Mapping[int, int]
    mode: settings.Mode
    name: str
    compiler_params: Any
    cost_estimate: CostEstimate | None
    metadata: Mapping[str, str] | None
    debug: bool
    location: Location | None
    spaces: tuple[tuple[int, str], ...] = ()

    def bad_argument(self, argument: str, problem: str, remedy: str = "") -> ArgumentError:
        return ArgumentError(
            function="pallas_call",
            argument=argument,
            problem=problem,
            remedy=remedy,
            location=self.location,
        )


def trace_call(request: Request, args: tuple[Any, ...]) -> tuple[Any, Launch]:
    """Binds the call primitive to `args`, and returns the results with the launch."""
    settings.reserve_stack()
    grid, bounds = _grid(request)
    refs = {position: x for position, x in enumerate(jax.tree.leaves(args)) if is_ref(x)}
    args = jax.tree.map(lambda x: x[...] if is_ref(x) else x, args)
    spec = request.spec
    if spec.num_scalar_prefetch > len(args):
        problem = f"is {spec.num_scalar_prefetch}, but the call has {len(args)} arguments"
        raise request.bad_argument("num_scalar_prefetch", problem)
    prefetch, rest = args[: spec.num_scalar_prefetch], args[spec.num_scalar_prefetch :]
    smem = BlockSpec(memory_space=TpuMemorySpace.SMEM)
    specs = [
        *[smem] * len(jax.tree.leaves(prefetch)),
        *blocks.match_specs(spec.in_specs, rest, "in_specs", "the arguments", request.location),
        *blocks.match_specs(
            spec.out_specs, request.out_shape, "out_specs", "out_shape", request.location
        ),
    ]
    arrays = jax.tree.leaves(args)
    origins = [*paths("args", args), *paths("outputs", request.out_shape)]
    avals = [_input_aval(request, x, origin) for x, origin in zip(arrays, origins)]
    out_shapes, out_tree = jax.tree.flatten(request.out_shape)
    avals += [_output_aval(request, x, name) for x, name in zip(out_shapes, origins[len(arrays) :])]
    aliases = _aliases(request, avals[: len(arrays)], avals[len(arrays) :])
    scratch = [
        scratch_aval(leaf, "pallas_call", f"scratch_shapes{jax.tree_util.keystr(path)}")
        for path, leaf in jax.tree.leaves_with_path(spec.scratch_shapes)
    ]

    mode = _mode(request)
    kernel_tree, names = _kernel_signature(request, args)
    tracer = blocks.BlockTracer(grid, prefetch, request.location)
    with tracing_grid(grid):
        described = [
            tracer.describe(*each, [*arrays, *out_shapes][position])
            for position, each in enumerate(zip(names, origins, avals, specs))
        ]
        ref_avals = [*(ref for _, ref in described), *scratch]
        operands = [operand for operand, _ in described]
        flatten = functools.partial(_flat_kernel, request.name, request.location, kernel_tree)
        if isinstance(mode, settings.Eager):
            eager.check_point(mode, grid, request.location)
            pairs = eager.aliases_of(operands, [(a, len(arrays) + b) for a, b in aliases])
            given_refs = eager.Refs(ref_avals, names, pairs)
            jaxpr, constants = eager.trace_eager(
                request.kernel, flatten, mode, request.name, grid, given_refs
            )
        else:
            jaxpr, constants = _trace_kernel(request, flatten(request.kernel), ref_avals)

    for position, space in request.spaces:
        operands[position] = dataclasses.replace(operands[position], result_space=space)
    wanted = [shardings.wanted_by(shape, arrays) for shape in out_shapes]
    for position, each in enumerate(wanted, len(arrays)):
        operands[position] = dataclasses.replace(operands[position], sharding=each.explicit)
    closure = _Closure(jaxpr, constants, len(arrays), len(out_shapes))
    num_inputs = len(arrays) + len(closure.inputs)
    launch = Launch(
        name=request.name,
        jaxpr=jaxpr,
        constants=closure.constants,
        arguments=(*range(len(arrays)), *range(num_inputs, num_inputs + len(out_shapes))),
        grid=grid,
        inputs=(*operands[: len(arrays)], *closure.inputs),
        outputs=(*operands[len(arrays) :], *closure.outputs),
        scratch_names=tuple(names[len(operands) :]),
        num_prefetch=len(jax.tree.leaves(prefetch)),
        aliases=(*aliases, *closure.aliases),
        mode=mode,
        overlay=settings.rule_overlay.value,
        backend_settings=tuple((name, read()) for name, read in settings.BACKEND_SETTINGS.items()),
        mesh=mesh_axes(),
        compiler_params=request.compiler_params,
        cost_estimate=request.cost_estimate,
        metadata=request.metadata,
        debug=request.debug,
        location=request.location,
    )
    _check_values(launch)
    refs = {position: ref for position, ref in refs.items() if position in launch.written_inputs}
    if isinstance(mode, settings.Eager):  # It counts every ref as written.
        refs = {position: ref for position, ref in refs.items() if position not in request.aliases}
    launch = _returning(request, launch, refs) if refs else launch
    given = zip([*arrays, *closure.arrays()], launch.inputs)
    inputs = (shardings.plain_argument(x, launch.name, y.label, launch.location) for x, y in given)
    values = [*bounds, *map(_physical, inputs)]
    for observer in OBSERVERS:
        observer.traced(launch, values)
    results = call_p.bind(*values, launch=launch)
    for ref, result in zip([*closure.refs, *refs.values()], results[len(out_shapes) :]):
        ref[...] = _logical(result, ref)
    outputs = map(_logical, results, avals[len(arrays) :])
    return out_tree.unflatten(each.applied_to(x) for each, x in zip(wanted, outputs)), launch


def _mode(request: Request) -> settings.Mode:
    forced = settings.forced_mode()
    backend = getattr(request.compiler_params, "upstream_backend", None)
    if backend and forced in settings.SIMULATORS:
        text = f"{request.name} runs unsimulated, as no simulator takes a {backend} kernel."
        warn(text, request.location)
        return settings.plain_mode()
    return forced or request.mode


def _returning(request: Request, launch: Launch, positions: Iterable[int]) -> Launch:
    """`launch` with one more output for each of these inputs: what the kernel leaves in it."""
    outputs, aliases = list(launch.outputs), list(launch.aliases)
    for position in positions:
        operand = launch.inputs[position]
        if position in request.aliases:
            problem = f"names {operand.label}, a ref that the kernel updates in place"
            raise request.bad_argument("input_output_aliases", problem, "Drop the alias.")
        aliases.append((position, len(outputs)))
        varying = _output_aval(request, operand.aval, operand.origin)
        outputs.append(dataclasses.replace(operand, aval=varying))
    return dataclasses.replace(launch, outputs=tuple(outputs), aliases=tuple(aliases))


def _check_values(launch: Launch) -> None:
    """Holds the values and refs that the kernel makes to the limits."""
    for eqn in launch.equations():
        for atom in (*eqn.invars, *eqn.outvars):
            if len(getattr(atom.aval, "shape", ())) > RANK_LIMIT:
                location = compat.user_location(eqn) or launch.location
                check_rank(atom.aval.ndim, eqn.primitive.name, "an array", location)
        for aval in (atom.aval for atom in eqn.outvars):
            is_ref = isinstance(aval, compat.AbstractRef)
            if is_ref or is_large(aval):
                location = compat.user_location(eqn) or launch.location
                array, what = (aval.inner_aval, "the ref") if is_ref else (aval, "an array")
                check_static(array, eqn.primitive.name, what, location)
                check_allocation(array, eqn.primitive.name, what, location)


def _physical(array: Any) -> Any:
    """What the call takes for an array: plain data."""
    return jax.random.key_data(array) if is_key(jax.typeof(array).dtype) else array


def _logical(array: Any, aval: Any) -> Any:
    if is_key(aval.dtype):
        return jax.random.wrap_key_data(array, impl=compat.key_impl(aval.dtype))
    return array


def _grid(request: Request) -> tuple[tuple[GridAxis, ...], list[Any]]:
    check_rank(len(request.spec.grid), "pallas_call", "grid", request.location)
    axes, bounds = [], []
    names = request.spec.grid_names or [None] * len(request.spec.grid)
    for position, (size, name) in enumerate(zip(request.spec.grid, names)):
        if isinstance(size, np.ndarray | jax.Array) and size.shape == (1,):
            size = size[0]
        is_integer = isinstance(size, int | np.integer | np.ndarray | jax.Array) and (
            jnp.issubdtype(jnp.result_type(size), jnp.integer) and not np.ndim(size)
        )
        if not is_integer and not jax.export.is_symbolic_dim(size):
            raise request.bad_argument(
                f"grid[{position}]",
                f"must be an integer, not {size!r}",
                "Count blocks with pl.cdiv(length, block), or // instead of /.",
            )
        if isinstance(size, compat.Tracer) or not is_integer:
            bounds.append(jnp.asarray(size).astype(jnp.int32))
            axes.append(GridAxis(None, name))
        elif not 0 <= operator.index(size) < 2**31:
            problem = f"is {size}, but must be neither negative nor over 2**31 - 1"
            raise request.bad_argument(f"grid[{position}]", problem)
        else:
            axes.append(GridAxis(operator.index(size), name))
    return tuple(axes), bounds


def _input_aval(request: Request, array: Any, origin: str) -> Any:
    aval = _plain(request, jax.typeof(array))
    return _static_aval(request, aval.shape, aval.dtype, origin)


def _plain(request: Request, aval: Any) -> Any:
    if getattr(aval, "is_high", False) and not isinstance(aval, compat.ShapedArray):
        raise OutOfScopeError(
            feature=f"operands of hijax types, such as {type(aval).__name__}",
            remedy="Pass the arrays that the value consists of, as a pytree.",
            location=request.location,
        )
    return aval


def _static_aval(request: Request, shape: Sequence[Any], dtype: Any, origin: str) -> Any:
    fixed = [size for size in shape if not jax.export.is_symbolic_dim(size)]
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in fixed):
        problem = f"has the shape {tuple(shape)}, but sizes must be static and not negative"
        raise request.bad_argument(origin, problem, "Compute the shape with Python ints.")
    aval = compat.ShapedArray(tuple(shape), dtype)
    check_rank(compat.physical_aval(aval).ndim, "pallas_call", origin, request.location)
    return aval


def _output_aval(request: Request, shape: Any, origin: str) -> Any:
    if hasattr(_plain(request, shape), "get_array_aval"):
        shape = shape.get_array_aval()
    if not (hasattr(shape, "shape") and hasattr(shape, "dtype")):
        raise request.bad_argument(
            origin.replace("outputs", "out_shape"),
            f"is {shape!r}, which has no shape and dtype",
            "Use jax.ShapeDtypeStruct(shape, dtype).",
        )
    dtype = jax.dtypes.canonicalize_dtype(shape.dtype, allow_extended_dtype=True)
    aval = _static_aval(request, shape.shape, dtype, origin)
    check_allocation(aval, "pallas_call", origin, request.location)
    if not compat.checks_varying_axes.value:
        return aval
    # Unless the user says otherwise, a result may differ on every device.
    varying = getattr(shape, "manual_axis_type", None) or jax.sharding.ManualAxisType(
        varying=frozenset(name for name, _ in mesh_axes())
    )
    return aval.update(sharding=compat.current_sharding(), manual_axis_type=varying)


def _aliases(request: Request, inputs: list[Any], outputs: list[Any]) -> list[tuple[int, int]]:
    def fail(pair: tuple[Any, Any], problem: str) -> ArgumentError:
        return request.bad_argument(
            "input_output_aliases",
            f"maps {pair[0]!r} to {pair[1]!r}, but {problem}",
            "Map an input's position among the flattened arguments to that of an equal output.",
        )

    pairs = list(request.aliases.items())
    for pair in pairs:
        source, result = pair
        if source not in range(len(inputs)):
            raise fail(pair, f"the call has {len(inputs)} inputs")
        if result not in range(len(outputs)):
            raise fail(pair, f"the call has {len(outputs)} outputs")
        a, b = inputs[source], outputs[result]
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise fail(pair, f"the input is {a.str_short()} and the output {b.str_short()}")
        if sum(other == result for _, other in pairs) > 1:
            raise fail(pair, "another input maps to the same output")
    return [(int(source), int(result)) for source, result in pairs]


def _kernel_signature(request: Request, args: tuple[Any, ...]) -> tuple[Any, list[str]]:
    """The tree of the kernel's (args, kwargs), and the kernel's name for each leaf."""
    outputs, scratch = request.out_shape, request.spec.scratch_shapes
    positional = [*args, *(outputs if isinstance(outputs, tuple | list) else [outputs])]
    keywords = dict(scratch) if isinstance(scratch, Mapping) else {}
    if not isinstance(scratch, Mapping | None):
        positional += scratch if isinstance(scratch, Sequence) else [scratch]
    if mismatch := blocks.arity_mismatch(request.kernel, len(positional), keywords):
        raise KernelSignatureError(
            kernel=request.name,
            problem=f"cannot take {len(positional)} refs as its arguments ({mismatch})",
            remedy="It gets one for each argument of the call, each output and each scratch shape.",
            location=definition(request.kernel) or request.location,
        )
    names = leaf_names(request.kernel, positional, keywords)
    return jax.tree.structure((positional, keywords)), names


def _flat_kernel(name: str, location: Location | None, tree: Any, kernel: Any) -> eager.FlatKernel:
    """`kernel` as a function of the leaves of its (args, kwargs), which have this `tree`."""

    def flat_kernel(*refs: Any) -> list[Any]:
        args, kwargs = tree.unflatten(refs)
        if kernel(*args, **kwargs) is not None:
            raise KernelSignatureError(
                kernel=name,
                problem="returns a value, but must return None",
                remedy="Write the result to an output ref: o_ref[...] = value.",
                location=definition(kernel) or location,
            )
        return []

    flat_kernel.__wrapped__ = kernel  # type: ignore[attr-defined]  # For JAX's errors.
    return flat_kernel


def _trace_kernel(
    request: Request, flat_kernel: eager.FlatKernel, avals: list[KernelRef]
) -> tuple[Any, list[Any]]:
    try:
        return compat.trace(flat_kernel, avals)
    except RecursionError:
        location = definition(request.kernel) or request.location
        raise NestingError(limit=settings.NESTING_LIMIT, location=location) from None
    except ValueError as failure:
        if not compat.is_about_a_returned_ref(failure):
            raise
        raise KernelSignatureError(
            kernel=request.name,
            problem="uses a ref that a jitted or checkpointed function has returned",
            remedy="Return what the ref holds, ref[...], or use the ref by its own name.",
            location=definition(request.kernel) or request.location,
        ) from None


class _Closure:
    """Turns the traced arrays and the refs that a kernel closes over into operands.

    Concrete arrays stay in the kernel, where lowering can fold them or make inputs of them. A ref
    that the kernel may write is also an output, and one of `refs`.
    """

    def __init__(self, jaxpr: Any, constants: list[Any], num_inputs: int, num_outputs: int) -> None:
        self._values = [x for x in constants if is_ref(x) or isinstance(x, compat.Tracer)]
        written = written_refs(jaxpr)
        self.refs = [x for x, variable in zip(constants, jaxpr.invars) if variable in written]
        self.inputs: list[Operand] = []
        self.outputs: list[Operand] = []
        self.aliases: list[tuple[int, int]] = []
        positions = {}
        for number, value in enumerate(self._values):
            operand = blocks.whole_operand(f"captured[{number}]", value)
            positions[id(value)] = num_inputs + number
            self.inputs.append(operand)
            if any(value is ref for ref in self.refs):
                result = num_outputs + len(self.outputs)
                self.outputs.append(operand)
                self.aliases.append((num_inputs + number, result))
                positions[id(value)] = num_inputs + len(self._values) + result
        self.constants = tuple(
            Captured(positions[id(x)]) if id(x) in positions else x for x in constants
        )

    def arrays(self) -> list[Any]:
        return [value[...] if is_ref(value) else value for value in self._values]
