"""The only file that imports JAX's private modules. It hides the drift between JAX versions.

A name comes from a public module if every tested release has it there. `jax.extend` does not count,
since importing it loads upstream Pallas. Private names are imported one by one, so that a JAX which
lacks one is refused when minipallas is imported, and not in the middle of a user's program.
"""

# ruff: noqa: F401  (the other files take some of the imported names from here)

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import api_util
from jax._src import config as _config
from jax._src import tree_util as _tree_util
from jax._src import xla_bridge as backends
from jax._src.ad_util import aval_zeros_likers
from jax._src.api import clear_backends
from jax._src.array import ArrayImpl
from jax._src.callback import _callback_op_sharding
from jax._src.checkify import (
    DivisionByZeroError,
    ErrorEffect,
    FailedCheckError,
    NaNError,
    assert_func,
    check_p,
    error_checks,
    get_traceback,
)
from jax._src.config import (
    _check_vma,
    jax_pallas_enable_debug_checks,
    mutable_array_checks,
    trace_context,
)
from jax._src.core import (
    EvalTrace,
    Jaxpr,
    Literal,
    NamedAxisEffect,
    Primitive,
    TraceTag,
    aval_mapping_handlers,
    eval_trace,
    extend_axis_env_nd,
    get_cur_mesh_sharding,
    jaxprs_in_params,
    physical_aval,
    pp_eqn_rules,
    pp_var,
    pp_vars,
    pytype_aval_mappings,
    set_current_trace,
    take_current_trace,
    top_axis_env,
    trace_ctx,
    trace_state_clean,
)
from jax._src.debugging import debug_callback_p, debug_print_p, merge_callback_args
from jax._src.dtypes import ExtendedDType
from jax._src.effects import (
    Effect,
    custom_derivatives_allowed_effects,
    ordered_effects,
    remat_allowed_effects,
)
from jax._src.interpreters.mlir import (
    _lowerings,
    _platform_specific_lowerings,
    custom_call,
    eval_dynamic_shape_as_tensor,
)
from jax._src.interpreters.partial_eval import _default_dce_rule
from jax._src.linear_util import WrappedFun, wrap_init
from jax._src.pretty_printer import text as printed_text
from jax._src.random import prng as _prng
from jax._src.random.prng import (
    PRNGImpl,
    random_bits_impl_base,
    random_fold_in_impl_base,
    random_seed_impl_base,
    random_split_impl_base,
)
from jax._src.sharding_impls import UnspecifiedValue
from jax._src.source_info_util import Scope, raw_frame_to_frame, user_context
from jax._src.state.discharge import run_state
from jax._src.state.indexing import NDIndexer, Slice
from jax._src.state.primitives import broadcast_to, pp_ref_transforms
from jax._src.state.types import (
    BitcastTransform,
    ReadEffect,
    ReshapeTransform,
    TransposeTransform,
    WriteEffect,
)
from jax._src.tree_util import tracing_registry
from jax._src.util import weakref_cache_key_types, weakref_lru_cache
from jax._src.xla_bridge import backends_are_initialized
from jax.experimental import hijax
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from .errors import importing_from_jax
from .location import Location, is_user_file

PRIVATE_PACKAGE = sys.modules["jax._src"]
# JAX's name for the platform that every machine has.
HOST_PLATFORM = "cpu"
Client: TypeAlias = xla.Backend
ShapedArray = jax.core.ShapedArray
Tracer = jax.core.Tracer
Zero = ad.Zero
apply_through_jit = xla.apply_primitive
LoweringContext: TypeAlias = mlir.LoweringRuleContext
JAXPR_TYPES = (Jaxpr, getattr(PRIVATE_PACKAGE.core, "ClosedJaxpr", Jaxpr))
# Immutable parts of a jaxpr whose own equality is exact.
INTERNAL_ATOMS = (Primitive, ShapedArray, ExtendedDType, PRNGImpl, UnspecifiedValue)

AbstractRef = jax.ref.AbstractRef
TransformedRef = hijax.TransformedRef
dslice = jax.ds

aval_method = hijax.aval_method
aval_property = hijax.aval_property
eval_jaxpr = jax.core.eval_jaxpr
extend_axis_env = extend_axis_env_nd
current_sharding = get_cur_mesh_sharding
outside_any_trace = jax.core.eval_context
is_top_level = trace_state_clean
has_started_backends = backends_are_initialized
stop_backends = clear_backends
jit_settings = trace_context
# Holds its first argument weakly, has `jit_settings` in its key, and obeys `jax.clear_caches`.
cache_like_jit = weakref_lru_cache
itemsize_bits = jax.dtypes.itemsize_bits
debug_checks = jax_pallas_enable_debug_checks
poison_buffers = getattr(_config, "jax_pallas_poison_buffers", None)
checks_varying_axes = _check_vma
merge_print_arguments = merge_callback_args

jvp_rules = ad.primitive_jvps
transpose_rules = ad.primitive_transposes
batching_rules = batching.fancy_primitive_batchers
is_linear_operand = ad.is_undefined_primal
instantiate_zeros = ad.instantiate_zeros
register_lowering = mlir.register_lowering
lower_fun = mlir.lower_fun
new_mlir_context = mlir.make_ir_context
merge_modules = mlir.merge_mlir_modules
dtype_to_ir_type = mlir.dtype_to_ir_type

_GENERATOR_OPS = {
    "random_bits": random_bits_impl_base,
    "random_fold_in": random_fold_in_impl_base,
    "random_seed": random_seed_impl_base,
    "random_split": random_split_impl_base,
    "raw_bits": getattr(_prng, "raw_bits_impl_base", None),  # Only a newer JAX has the primitive.
}
_ACCESS_PLUMBING = ("operand_tree", "results")
# By name, the generators of this package that stand in for upstream's, whose keys are the same.
OWN_GENERATORS: dict[str, PRNGImpl] = {}

# The primitives that are known to be this package's or JAX's.
_built_in: set[Primitive] = set()
_PACKAGES = ("jax.", __name__.removesuffix("core.compat"))


@functools.cache
def is_built_in(primitive: Primitive) -> bool:
    """Whether a primitive is JAX's or ours. JAX keeps no list, but each is in some module."""
    if primitive not in _built_in:
        modules = [x for name, x in sys.modules.copy().items() if x and name.startswith(_PACKAGES)]
        members = (x for module in modules for x in list(vars(module).values()))
        _built_in.update(x for x in members if Primitive in type(x).__mro__)
    return primitive in _built_in


def own_primitive(name: str) -> Primitive:
    """A primitive of this package, as yet with no rules."""
    _built_in.add(primitive := Primitive(name))
    return primitive


def new_primitive(name: str, abstract_eval: Callable[..., Any]) -> Primitive:
    """A primitive with a list of results, whose `abstract_eval` returns (avals, effects)."""
    primitive = own_primitive(name)
    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(abstract_eval)
    return primitive


def inlined_jit(fn: Callable[..., Any]) -> Any:
    """`jit(fn)`, which leaves no trace of itself in an enclosing jaxpr."""
    return jax.jit(fn, inline=jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)


@contextlib.contextmanager
def at_top_level() -> Iterator[None]:
    """A scope that is under no transformation, and has none of their named axes."""
    axes = trace_ctx.axis_env
    trace_ctx.set_axis_env(top_axis_env)
    try:
        with outside_any_trace():
            yield
    finally:
        trace_ctx.set_axis_env(axes)


def register_tracer(kind: type) -> None:
    """Lets JAX's views of refs find the type of such a tracer."""
    pytype_aval_mappings[kind] = lambda tracer: tracer.aval


def current_trace() -> Any:
    with take_current_trace() as trace:
        return trace


def is_live(tracer: Any) -> bool:
    """Whether the trace to which `tracer` belongs is still going on."""
    return tracer._trace.is_valid()


def run_primitive(primitive: Primitive, args: Sequence[Any], params: dict[str, Any]) -> Any:
    """Does an op on concrete arrays, whatever trace is going on."""
    with set_current_trace(eval_trace):
        return eval_trace.process_primitive(primitive, args, params)


def hold_weakly_in_caches(parameter_type: type) -> None:
    """Stops JAX's cache of result types from keeping such parameters of ops alive."""
    weakref_cache_key_types.add(parameter_type)


def expand_before_lowering(
    primitive: Primitive, applies: Callable[..., bool], expansion: Callable[..., Any]
) -> None:
    """Where `applies(*avals, **params)`, JAX puts `expansion` in place of an op before it lowers.

    That is after every transformation. From 0.12.2 on, no lowered op has an unreduced result.
    """
    vars(primitive).update(is_high=applies, to_lojax=expansion)


def on_unused_results(primitive: Primitive, rule: Callable[..., dict[str, Any]]) -> None:
    """When JAX removes dead code, `rule(used, **params)` gives a surviving op's new parameters."""

    def dce_rule(used: list[bool], *rest: Any) -> Any:
        used_operands, eqn = _default_dce_rule(used, *rest)
        return used_operands, eqn and eqn.replace(params=rule(used, **eqn.params))

    partial_eval.dce_rules[primitive] = dce_rule


def allow_effect_everywhere(effect: type) -> None:
    for allowed in (
        mlir.lowerable_effects,
        hijax.control_flow_allowed_effects,
        remat_allowed_effects,
        custom_derivatives_allowed_effects,
    ):
        allowed.add_type(effect)


def register_ref_subclasses(aval: type, view: type) -> None:
    """Makes JAX treat subclasses of `AbstractRef` and `TransformedRef` as it treats those."""
    aval_mapping_handlers[aval] = aval_mapping_handlers[AbstractRef]
    aval_zeros_likers[aval] = aval_zeros_likers[AbstractRef]
    # A view is a pytree to jit and to control flow, but a leaf to `jax.tree.map`.
    tracing_registry.register_dataclass_node(view, ["ref", "transforms"], [])
    if hasattr(_tree_util, "_registry"):  # Up to 0.12.1, JAX keeps a second registry in Python.
        _tree_util._registry[view] = _tree_util._RegistryEntry(
            lambda x: ((x.ref, x.transforms), None), lambda _, children: view(*children)
        )


def print_as_indexing(primitive: Primitive) -> None:
    """Has jaxprs show an access as `result <- ref[index]`, and then its other operands."""

    def rule(eqn: Any, context: Any, settings: Any) -> Any:
        view, *others = eqn.params["operand_tree"].unflatten(eqn.invars)
        place = pp_ref_transforms(context, view.ref, view.transforms).format()
        result = pp_vars(eqn.outvars, context, print_shapes=settings.print_shapes).format()
        names = ["_" if x is None else pp_var(x, context) for x in others]
        if primitive.name == "masked_load":
            text, optional = f"{result} <- {place}", dict(zip(("mask", "other"), names))
        else:
            text, optional = f"{result}, {place} <- {place}, {names[0]}", {"mask": names[1]}
        given = {key: value for key, value in eqn.params.items() if key not in _ACCESS_PLUMBING}
        notes = [f" {key}={x}" for key, x in {**optional, **given}.items() if x and x != "_"]
        return printed_text(text + "".join(notes))

    pp_eqn_rules[primitive] = rule


def trace(fn: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> tuple[Jaxpr, list[Any]]:
    """Traces a function of flat arguments and results, uncached, to (jaxpr, constants).

    The jaxpr takes the constants as its first arguments.
    """
    info = api_util.debug_info("minipallas", fn, tuple(avals), {})
    info = info._replace(arg_names=None, result_paths=None)
    wrapped = wrap_init(fn, debug_info=info)
    with mutable_array_checks(False), _check_vma(False):
        jaxpr, _, constants = partial_eval.trace_to_jaxpr_dynamic(wrapped, list(avals))
    if jaxpr.constvars:
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
    return jaxpr, list(constants)


def is_about_a_returned_ref(failure: ValueError) -> bool:
    """Whether JAX, at the end of a trace, has found a use of a ref whose origin it has lost."""
    return "does not have a corresponding jaxpr input" in str(failure)


def open_jaxpr(jaxpr: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """Splits a jaxpr parameter, which may or may not be closed, into (jaxpr, constants)."""
    inner = jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr
    return inner, getattr(jaxpr, "consts", None) or ()


def rebuilt_jaxpr(closed: Any, value: Callable[[Any], Any], equation: Callable[[Any], Any]) -> Any:
    """A jaxpr, closed or not, with these applied to its constants and results, and equations."""
    jaxpr, constants = open_jaxpr(closed)
    rebuilt = jaxpr.replace(
        eqns=list(map(equation, jaxpr.eqns)),
        outvars=list(map(value, jaxpr.outvars)),
        debug_info=jaxpr.debug_info,
    )
    if jaxpr is closed and not constants:
        return rebuilt
    return type(closed)(rebuilt, list(map(value, constants)))


def live_equations(jaxpr: Jaxpr) -> list[Any]:
    """The equations that have an effect or lead to a result."""
    live, needed = [], {id(x) for x in jaxpr.outvars}
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(id(x) in needed for x in eqn.outvars):
            live.append(eqn)
            needed.update(map(id, eqn.invars))
    return live[::-1]


def derivative_rules(eqn: Any) -> tuple[str, ...]:
    """The names of the parameters of `eqn` that only differentiation reads."""
    if eqn.primitive is jax.custom_derivatives.custom_jvp_call_p:
        return ("jvp_jaxpr_fun",)
    if eqn.primitive is jax.custom_derivatives.custom_vjp_call_p:
        return ("fwd_jaxpr_thunk", "bwd", "out_trees")
    return ()


def placeholder_rule(rule: Any) -> Any:
    """A placeholder for a derivative's rule, which prints as the rule does and cannot be called."""
    if not isinstance(rule, WrappedFun):
        return None
    return wrap_init(_no_rule, debug_info=rule.debug_info)


def _no_rule(*args: Any) -> Any:
    raise AssertionError("a shared program is never differentiated")


def is_flat_tree(value: Any) -> bool:
    """Whether `value` is one of the plain objects in which a newer `scan` keeps its arity."""
    return type(value).__module__ == "jax._src.flattree"


def call_with_tangents(
    fn: Callable[..., Sequence[Any]], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """Like `jax.jvp` of a flat function. It takes refs, and a tangent may be None.

    A result that has no tangent gets a `Zero`.
    """
    with take_current_trace() as parent:
        jvp_trace = ad.JVPTrace(parent, TraceTag())
        args = [
            x if t is None else ad.JVPTracer(jvp_trace, x, t) for x, t in zip(primals, tangents)
        ]
        with set_current_trace(jvp_trace):
            pairs = [jvp_trace.to_primal_tangent_pair(result) for result in fn(*args)]
    return [x for x, _ in pairs], [t for _, t in pairs]


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """A scan's numbers of constants and of carried values."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def user_location(eqn: Any) -> Location | None:
    """The innermost line of user code that was running when `eqn` was traced."""
    stack = eqn.source_info.traceback
    if stack is None:
        return None
    for code, offset in zip(*stack.raw_frames()):
        if is_user_file(code.co_filename):
            return _location(code, offset)
        if code is trace.__code__:
            break
    return None


def as_if_from(eqn: Any) -> Any:
    """A scope in which whatever is traced gets the source lines of `eqn`."""
    return user_context(eqn.source_info.traceback)


def named_scopes(eqn: Any) -> tuple[str, ...]:
    """The scopes that were opened around `eqn` while its own jaxpr was traced."""
    stack = eqn.source_info.name_stack.stack
    return tuple(x.name for x in stack if isinstance(x, Scope))


@functools.lru_cache(maxsize=4096)
def _code_location(file: str, code: Any, offset: int) -> Location:
    return Location(file, raw_frame_to_frame(code, offset).start_line, code.co_name)


def _location(code: Any, offset: int) -> Location:
    # Code objects from different files can compare equal, so the file is part of the key.
    return _code_location(code.co_filename, code, offset)


def is_user_function(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` was traced from a function that the user wrote."""
    file = jaxpr.debug_info.func_filename
    return file is not None and is_user_file(file)


def has_xla_lowering(primitive: Primitive) -> bool:
    """Whether plain JAX can compile `primitive` for the CPU."""
    return primitive in _lowerings or primitive in _platform_specific_lowerings[HOST_PLATFORM]


def named_axes_used(eqn: Any) -> list[Any]:
    return [effect.name for effect in eqn.effects if isinstance(effect, NamedAxisEffect)]


def key_impl(dtype: Any) -> PRNGImpl:
    """The generator behind a PRNG key dtype."""
    return dtype._impl


def lower_high_level(eqn: Any) -> Callable[..., Any] | None:
    """The plain-JAX meaning of a "hijax" equation, or None for an ordinary one."""
    avals = (atom.aval for atom in eqn.invars)
    if not eqn.primitive.is_high(*avals, **eqn.params):
        return None
    return functools.partial(eqn.primitive.to_lojax, **eqn.params)


def can_call_back(ctx: LoweringContext) -> bool:
    """Whether the program is for one platform, whose runtime is here to take a Python callback."""
    try:
        return ctx.module_context.get_backend(optional=True) is not None
    except RuntimeError:
        return False


def emit_callback(ctx: LoweringContext, fn: Callable[..., Any], *operands: Any) -> Sequence[Any]:
    """Emits a call of `fn` on NumPy arrays, which XLA neither drops nor merges with another."""
    results, _, wrapper = mlir.emit_python_callback(
        ctx,
        fn,
        None,
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=True,
        returns_token=False,
        sharding=_callback_op_sharding(ctx.module_context.axis_context, None, ctx.avals_out),
    )
    if wrapper is not None:  # A TPU keeps its callbacks in another way.
        ctx.module_context.host_callbacks[-1] = functools.partial(_without_traceback, wrapper)
    return results


class CallbackFault(RuntimeError):
    """Raised by a callback, it reaches XLA's report as its message alone."""


def _without_traceback(fn: Callable[..., Any], *args: Any) -> Any:
    try:
        return fn(*args)
    except CallbackFault as fault:
        fault.__traceback__ = None
        raise  # A bare raise adds no frame.


@contextlib.contextmanager
def lowering_scope(x64: bool, axes: Iterable[tuple[Any, int]] = ()) -> Iterator[None]:
    """Shields tracing during lowering from the user's settings, so that types alone decide."""
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
        jax.disable_jit(False),
        jax.check_tracer_leaks(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        _check_vma(False),
        extend_axis_env(axes),
    ):
        yield


def generator_op(name: str, first: Any, data: Sequence[Any], params: dict[str, Any]) -> Any:
    """What a primitive of `jax.random` does to keys' data. `first` types its first operand."""
    implementation = _GENERATOR_OPS[name]
    generator = params["impl"] if name == "random_seed" else key_impl(first.dtype)
    generator = OWN_GENERATORS.get(generator.name, generator)
    if name == "random_seed":
        return implementation(*data, **{**params, "impl": generator})
    keys = first.shape if name == "random_fold_in" else first.ndim
    params = {key: value for key, value in params.items() if key != "out_sharding"}
    return implementation(generator, *data, keys, **params)


def key_data(keys: Any) -> Any:
    """The data inside concrete keys."""
    return keys._base_array


def linear_solver(params: Any, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """The jaxpr that gives the value of a `custom_linear_solve`, and its arguments."""
    counts = params["const_lengths"]
    constants = operands[counts.matvec + counts.vecmat :][: counts.solve]
    return params["jaxprs"].solve, [*constants, *operands[sum(counts) :]]


def implementation_cell(function: Any) -> Any:
    """The closure cell through which one of JAX's public functions calls its implementation."""
    return next(x for x in function.__closure__ if x.cell_contents is function.__wrapped__)


def is_checkify_check(params: Any) -> bool:
    """Whether these are the parameters of a `checkify.check`."""
    return "err_tree" in params


def checkify_conditions(err_tree: Any, operands: Sequence[Any]) -> list[tuple[Any, str]]:
    """The operands of a `checkify.check` that are true on failure, each with its message."""
    error = err_tree.unflatten(operands)
    messages = [
        getattr(tree.unflatten([None] * tree.num_leaves), "fmt_string", "a check failed")
        for tree in error._metadata.values()
    ]
    return list(zip(error._pred.values(), messages))


class CheckifyState:
    """The error value that `checkify` carries through a program, and the kinds that it wants."""

    def __init__(self, context: Sequence[Any], error: Any, enabled: Any) -> None:
        self._context, self.error, self.enabled = context, error, enabled

    def add(self, has_failed: Any, exception: Any) -> None:
        self.error = assert_func(*self._context, self.error, has_failed, exception)

    def add_check(self, eqn: Any, operands: Sequence[Any], place: str, **values: Any) -> None:
        """Adds a `checkify.check`, with the format `place` of `values` after its message."""
        error = eqn.params["err_tree"].unflatten(operands)
        if len(error._metadata) == len(error._pred) == 1:
            (effect,), (tree,) = error._pred, error._metadata.values()
            own = tree.unflatten(error._payload[effect])
            if type(own) is FailedCheckError and FailedCheckError in self.enabled:
                head = own.traceback_info, own.fmt_string + place
                self.add(
                    error._pred[effect], FailedCheckError(*head, *own.args, **own.kwargs, **values)
                )
                return
        rule = error_checks[check_p]
        self.error, _ = rule(*self._context, self.error, self.enabled, *operands, **eqn.params)


def on_checkify(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Under `checkify`, `rule(state, *operands, **params)` gives the results of an op."""
    # From 0.11 on, JAX's rules take a context ahead of the error.
    extra = len(inspect.signature(assert_func).parameters) - 3

    def checked(*args: Any, **params: Any) -> tuple[Any, Any]:
        state = CheckifyState(args[:extra], *args[extra : extra + 2])
        results = rule(state, *args[extra + 2 :], **params)
        return state.error, results

    error_checks[primitive] = checked


def mosaic_ir_version(ctx: LoweringContext) -> int | None:
    """The Mosaic IR version that the libtpu in use, or an export, needs. None is the newest."""
    with importing_from_jax():  # It loads Mosaic's dialect, which only a TPU's kernel needs.
        from jax._src.tpu_custom_call import get_ir_version

    return get_ir_version(ctx)


def spans_unmapped_devices(ctx: LoweringContext) -> bool:
    """Whether XLA would have to partition this op, as no `shard_map` covers every device."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        manual = {*axes.manual_axes, *axes.mesh.manual_axes}
        return any(size > 1 and name not in manual for name, size in axes.mesh.shape.items())
    return device_count(ctx) > 1


def device_count(ctx: LoweringContext) -> int:
    """How many devices a program has, asked from outside any `shard_map`."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def is_for_export(ctx: LoweringContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def uses_shardy() -> bool:
    return jax.config.jax_use_shardy_partitioner


def tensor_type(aval: Any) -> Any:
    dynamic = mlir.ir.ShapedType.get_dynamic_size()
    shape = [dynamic if jax.export.is_symbolic_dim(size) else size for size in aval.shape]
    return mlir.ir.RankedTensorType.get(shape, mlir.dtype_to_ir_type(aval.dtype))


def emit_note(text: str) -> None:
    """Puts `text` into the program that is being lowered, on an op that nothing uses."""
    unused = mlir.ir_constant(np.zeros((), np.int32)).owner
    unused.attributes["minipallas.note"] = mlir.ir.StringAttr.get(text)


def symbolic_result_shapes(ctx: LoweringContext) -> list[Any] | None:
    """What `custom_call` needs to know of its results, if `jax.export` left their shapes open."""
    if not any(jax.export.is_symbolic_dim(size) for x in ctx.avals_out for size in x.shape):
        return None
    return [eval_dynamic_shape_as_tensor(ctx, aval.shape) for aval in ctx.avals_out]


def program_notes(ctx: LoweringContext) -> dict[Any, Any]:
    """A dictionary that all the rules which lower one program share. Use a key of your own.

    It is one of JAX's own caches, borrowed because it lives exactly as long as the lowering.
    """
    return ctx.module_context.cached_primitive_lowerings


def first_device(ctx: LoweringContext) -> Any:
    """The first device of the backend that holds the program's arguments. None in an export."""
    backend = ctx.module_context.backend
    return None if backend is None else (backend.local_devices() or backend.devices())[0]


def lower_enclosing_program() -> Any:
    """From inside a lowering rule, lowers the rule's whole program to a second MLIR module.

    JAX tells a rule nothing of the program around it, and has no hook there. Reading its arguments
    from the stack needs no change to JAX. Returns None if no whole program is being lowered.
    """
    lower = inspect.unwrap(mlir.lower_jaxpr_to_module)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    given = next((frame.f_locals for frame in frames if frame.f_code is lower.__code__), None)
    if given is None:
        return None
    arguments = {name: given[name] for name in inspect.signature(lower).parameters if name in given}
    # JAX has consumed these two by now. Donation has no bearing on how arrays are sharded.
    arguments.update(donated_args=[False] * len(given["in_avals"]), input_output_aliases=None)
    return lower(**arguments).module


def host_primitives() -> list[Primitive]:
    """The primitives that have a lowering rule of their own for the CPU."""
    return list(_platform_specific_lowerings[HOST_PLATFORM])


def lowers_reduction_order(order: Any) -> bool:
    """Whether plain JAX compiles a reduction in this order. From 0.12.2 on, none is fixed."""
    is_free = order is None or getattr(order, "name", None) == "unordered"
    return is_free or jax.__version_info__ < (0, 12, 2)


def keeps_subnormals() -> bool:
    """Whether the user has told XLA not to flush subnormal numbers to zero on the CPU."""
    return not getattr(jax.config, "jax_cpu_flush_subnormals", True)


def passes_pipeline_steps() -> bool:
    """Whether the user has told JAX to give a `PipelineStep` to the body of every pipeline."""
    return getattr(jax.config, "jax_pallas_tpu_pipeline_explicit_indices", False)


def stops_gradients(ref_type: Any) -> bool:
    """Whether a ref was made with `grad=False`, or with the older spelling of that."""
    return ref_type.kind == "no_grad_no_remat" or not getattr(ref_type.kind, "grad", True)
