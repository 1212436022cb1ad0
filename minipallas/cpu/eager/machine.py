"""A JAX trace that does each op at once. It keeps the refs, and leaves other ops to JAX.

A ref has to be a tracer, since that is what JAX and libraries take for a kernel's ref. Every array
that the kernel sees is concrete.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.calls.eager import needs_others
from ...core.calls.launch import equations_in
from ...core.dtypes import is_key
from ...core.errors import MinipallasError, SemaphoreError, UnsupportedOpError
from ...core.language.effects import PackedView
from ...core.language.memory import dma_semaphore
from ...core.language.refs import describe
from ...core.location import caller, warn
from ...lowering.atomic_updates import ATOMIC_UPDATES
from ...lowering.expansions.dots import by_algorithm, in_dtype
from ...lowering.importer.control import portable_branch
from ...lowering.importer.prints import formatted
from ...lowering.importer.walker import type_of
from ...lowering.passes.generator import draw, seeded
from ...lowering.undefined import filler
from ..hints import failed_debug_check
from ..xla.rules import are_sub_byte_integers, xla_lacks
from .control import as_arrays
from .memory import OUTSIDE, Memory, Window

_HANDLERS: dict[str, Callable[..., Any]] = {}
# These hold jaxprs. JAX runs them, unless there is something of a kernel in them.
_NESTING: dict[str, Callable[..., Any]] = {}
_STALE_REF = "it uses a ref that was kept from an earlier step, as by a jitted helper's trace"


def _handles(*names: str, table: dict[str, Any] = _HANDLERS) -> Callable[[Any], Any]:
    def register(handler: Any) -> Any:
        table.update(dict.fromkeys(names, handler))
        return handler

    return register


def to_numpy(array: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if is_key(jax.typeof(array).dtype) else array)


def from_numpy(data: np.ndarray, dtype: Any) -> Any:
    if is_key(dtype):
        return jax.random.wrap_key_data(data, impl=compat.key_impl(dtype))
    return jax.device_put(data)


class EagerRef(compat.Tracer):
    """A ref of an eager step. Printing it shows what it holds."""

    __slots__ = ("machine", "memory")

    def __init__(self, machine: Machine, aval: Any, memory: Memory) -> None:
        super().__init__(machine, aval)
        self.machine, self.memory = machine, memory

    def __repr__(self) -> str:
        return f"{self.memory.name}, {describe(self)}:\n{self.memory.whole.read()}"

    __str__ = __repr__


compat.register_tracer(EagerRef)


class Machine(compat.EvalTrace):
    """The trace of one step.

    Args:
        point, sizes: those of the grid.
        named_axes: the index along each named axis of the grid and of the mesh.
        generator: the state of the TPU's random number generator.
        raises_checks: whether a false `checkify.check` is raised. If not, `checkify` finds it.
        warned: the lines at which an earlier step has warned.
    """

    def __init__(
        self,
        point: Sequence[int],
        sizes: Sequence[int],
        named_axes: Mapping[Hashable, int],
        generator: np.ndarray,
        raises_checks: bool,
        warned: set[Any],
    ) -> None:
        super().__init__()
        self.place = f"at grid point {tuple(point)}"
        # The point and the sizes of the call's grid, and then of each open `inner_grid`.
        self.grids: list[Sequence[Any]] = [[*point, *sizes]]
        self.named_axes, self.generator, self.raises_checks = named_axes, generator, raises_checks
        self.warned = warned
        self.barrier: EagerRef | None = None

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        if any(isinstance(x, EagerRef) and x.machine is not self for x in args):
            raise _unsupported(primitive.name, _STALE_REF, "Pass the ref as an argument.")
        handler = _HANDLERS.get(primitive.name)
        if primitive.name in _NESTING and _needs_the_machine(args, params):
            handler = _NESTING[primitive.name]
        if handler is None or not compat.is_built_in(primitive):
            return compat.run_primitive(primitive, args, params)
        if (tree := params.get("operand_tree")) is not None:
            args = tree.unflatten(args)
        with compat.set_current_trace(self):
            results = handler(self, *args, **params)
        return [] if results is None and primitive.multiple_results else results

    def process_custom_jvp_call(self, primitive: Any, fun: Any, *rest: Any, **_: Any) -> Any:
        with compat.set_current_trace(self):
            return fun.call_wrapped(*rest[-1])

    process_custom_vjp_call = process_custom_jvp_call

    def allocate(self, aval: Any, name: str) -> EagerRef:
        """A new ref. `run_scoped` asks for these, so that its body need not be traced."""
        type_ = type_of(aval)
        fresh = 0 if type_.space == "semaphore" else filler(type_.dtype)  # type: ignore[union-attr]
        return EagerRef(
            self, aval, Memory(name, aval.shape, np.full(type_.shape, fresh, type_.dtype))
        )

    def window(self, view: PackedView, mask: Any = None) -> Window:
        """What an access reaches. It warns if that leaves the ref."""
        window = view.ref.memory.whole.through(view.transforms).masked(mask)
        if (window.positions == OUTSIDE).any() and (line := caller()) not in self.warned:
            self.warned.add(line)
            name, shape = view.ref.memory.name, view.ref.shape
            warn(f"This access goes outside {name}, of shape {shape}, {self.place}.", line)
        return window


def _needs_the_machine(args: Sequence[Any], params: Mapping[str, Any]) -> bool:
    inner = (eqn for jaxpr in compat.jaxprs_in_params(params) for eqn in equations_in(jaxpr))
    has_refs = any(isinstance(arg, EagerRef) for arg in args)
    donates = any(params.get("donated_invars", ()))  # A kernel ignores that, and JAX would not.
    return has_refs or donates or any(eqn.primitive.name in _HANDLERS for eqn in inner)


def _unsupported(op: str, reason: str, remedy: str = "") -> MinipallasError:
    remedy = remedy or "Run this kernel in another mode, and look into it with pl.debug_print."
    return UnsupportedOpError(target="eager mode", op=op, reason=reason, remedy=remedy)


# The grid


@_handles("program_id")
def _program_id(machine: Machine, *, axis: int) -> Any:
    return jnp.int32(machine.grids[-1][axis])


@_handles("num_programs")
def _num_programs(machine: Machine, *, axis: int) -> Any:
    return jnp.int32(machine.grids[-1][len(machine.grids[-1]) // 2 + axis])


@_handles("enter_grid")
def _enter_grid(machine: Machine, *values: Any, **_: Any) -> None:
    machine.grids.append(values)


@_handles("leave_grid")
def _leave_grid(machine: Machine, **_: Any) -> None:
    machine.grids.pop()


@_handles("axis_index")
def _axis_index(machine: Machine, *, axis_name: Any) -> Any:
    (name,) = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    return jnp.int32(machine.named_axes[name])


# Loads, stores and atomics


def _value(view: PackedView, data: np.ndarray) -> Any:
    return from_numpy(data, view.ref.dtype)


@_handles("get")
def _get(machine: Machine, ref: EagerRef, *indices: Any, tree: Any, **_: Any) -> Any:
    return _load(machine, PackedView(ref, tree.unflatten(indices)), None, None)[0]


@_handles("swap")
def _swap(machine: Machine, ref: EagerRef, value: Any, *indices: Any, tree: Any, **_: Any) -> Any:
    return _store(machine, PackedView(ref, tree.unflatten(indices)), value, None)[0]


@_handles("addupdate")
def _add(machine: Machine, ref: EagerRef, value: Any, *indices: Any, tree: Any, **_: Any) -> None:
    _atomic(machine, PackedView(ref, tree.unflatten(indices)), value, None, kind="add")


@_handles("masked_load")
def _load(machine: Machine, view: PackedView, mask: Any, other: Any, **_: Any) -> list[Any]:
    value = _value(view, machine.window(view, mask).read())
    return [value if other is None else lax.select(mask, value, other)]


@_handles("masked_swap")
def _store(machine: Machine, view: PackedView, value: Any, mask: Any, **_: Any) -> list[Any]:
    window = machine.window(view, mask)
    window.memory.before_write()
    old = _value(view, window.read())
    window.write(to_numpy(value))
    return [old if mask is None else lax.select(mask, old, value)]


@_handles("atomic")
def _atomic(
    machine: Machine, view: PackedView, value: Any, mask: Any, *, kind: str, **_: Any
) -> list[Any]:
    return [_value(view, machine.window(view, mask).update(ATOMIC_UPDATES[kind], to_numpy(value)))]


@_handles("atomic_cas")
def _compare_and_swap(machine: Machine, view: PackedView, *values: Any, **_: Any) -> list[Any]:
    def exchange(old: np.ndarray, expected: np.ndarray, new: np.ndarray) -> np.ndarray:
        bits = f"u{old.itemsize}"
        return np.where(old.view(bits) == expected.view(bits), new, old)

    return [_value(view, machine.window(view).update(exchange, *map(to_numpy, values)))]


@_handles("new_ref")
def _new_ref(machine: Machine, value: Any, **params: Any) -> EagerRef:
    aval = compat.AbstractRef(jax.typeof(value), params.get("memory_space"))
    return EagerRef(machine, aval, Memory("a new ref", aval.shape, to_numpy(value)))


@_handles("empty_ref")
def _empty_ref(machine: Machine, *, ty: Any, memory_space: Any = None, **_: Any) -> EagerRef:
    return machine.allocate(compat.AbstractRef(ty, memory_space), "a new ref")


@_handles("freeze")
def _freeze(machine: Machine, ref: EagerRef, **_: Any) -> Any:
    return from_numpy(ref.memory.whole.read(), ref.dtype)


@_handles("empty", "empty2")
def _empty(machine: Machine, *, dtype: Any, shape: Sequence[int] = (), **_: Any) -> Any:
    return jnp.full(shape, filler(np.dtype(dtype)))


# Values


@_handles("dot_general")
def _dot(machine: Machine, *operands: Any, **params: Any) -> Any:
    """A chip's kernel may ask for a product that XLA lacks on the CPU."""
    if xla_lacks(params["precision"]):
        return by_algorithm(*operands, **{k: x for k, x in params.items() if k != "out_sharding"})
    if are_sub_byte_integers(operands):
        return in_dtype(np.int8, *operands, **params)
    return compat.run_primitive(lax.dot_general_p, operands, params)


# DMA and semaphores. A copy happens as soon as it starts.


def _require_local(op: str, *addresses: Any) -> None:
    if any(address is not None for address in addresses):
        raise needs_others(op)


def _bytes_in(window: Window) -> int:
    bits = 8 if window.dtype == np.bool_ else compat.itemsize_bits(window.dtype)
    return -(-window.positions.size * math.prod(window.memory.data.shape[1:]) * bits // 8)


def _increase(machine: Machine, semaphore: PackedView, amount: Any) -> None:
    window = machine.window(semaphore)
    window.write(np.asarray(int(window.read()) + int(amount)).astype(window.dtype))


@_handles("semaphore_signal")
def _signal(
    machine: Machine, semaphore: PackedView, amount: Any, *addresses: Any, **_: Any
) -> None:
    _require_local("semaphore_signal", *addresses)
    _increase(machine, semaphore, amount)


@_handles("semaphore_read")
def _count(machine: Machine, semaphore: PackedView, **_: Any) -> list[Any]:
    return [jnp.int32(machine.window(semaphore).read())]


@_handles("semaphore_wait")
def _wait(
    machine: Machine, semaphore: PackedView, amount: Any, *, decrement: bool, **_: Any
) -> None:
    if (count := int(machine.window(semaphore).read())) < int(amount):
        raise SemaphoreError(
            semaphore=semaphore.ref.memory.name,
            problem=f"has {count} of the {int(amount)} that this wait needs, and the wait can "
            f"never end, {machine.place}",
        )
    _increase(machine, semaphore, -int(amount) if decrement else 0)


@_handles("get_barrier_semaphore")
def _barrier(machine: Machine, *, results: Sequence[Any], **_: Any) -> list[Any]:
    if machine.barrier is None:
        machine.barrier = machine.allocate(results[0], "the barrier semaphore")
    return [machine.barrier]


@_handles("subcore_barrier")
def _subcore_barrier(machine: Machine, **_: Any) -> None:
    raise needs_others("subcore_barrier")


@_handles("dma_start")
def _start_copy(
    machine: Machine, source: PackedView, destination: PackedView, *rest: Any, add: bool, **_: Any
) -> None:
    *semaphores, device, core = rest
    _require_local("dma_start", device, core)
    origin, target = machine.window(source), machine.window(destination)
    if add:
        target.update(np.add, origin.read())
    else:
        target.write(origin.read())
    size = _bytes_in(origin)
    for semaphore in filter(None, semaphores):
        counts_bytes = semaphore.ref.dtype == dma_semaphore
        _increase(machine, semaphore, size if counts_bytes else min(size, 1))


@_handles("dma_wait")
def _wait_for_copy(
    machine: Machine, source: PackedView, destination: PackedView, *rest: Any, side: str, **_: Any
) -> None:
    view = source if side == "source" else destination
    size = _bytes_in(view.ref.memory.whole.through(view.transforms))
    _wait(machine, rest[0], size, decrement=True)


# Prints, checks and hints


@_handles("kernel_print")
def _print(machine: Machine, *values: Any, fmt: str, **_: Any) -> None:
    print(formatted(fmt, list(map(to_numpy, values))))


@_handles("debug_check")
def _debug_check(machine: Machine, condition: Any, *, message: str, **_: Any) -> None:
    if not condition:
        raise failed_debug_check(message, machine.place)


@_handles("check")
def _checkify_check(machine: Machine, *operands: Any, err_tree: Any, **_: Any) -> None:
    if machine.raises_checks and (message := err_tree.unflatten(operands).get()):
        raise failed_debug_check(message, machine.place)


@_handles("debug_callback", "debug_print")
def _callback(machine: Machine, *operands: Any, **params: Any) -> None:
    primitive = compat.debug_callback_p if "callback" in params else compat.debug_print_p
    # A breakpoint takes the tracers of every frame on the stack, also those of finished traces.
    values = [_freeze(machine, x) if isinstance(x, EagerRef) else x for x in operands]
    values = [np.int32(0) if isinstance(x, compat.Tracer) else x for x in values]
    compat.run_primitive(primitive, values, params)


@_handles(
    *("delay", "debug_barrier", "trace_value", "free_ref"),
    *("pipeline_step", "pipeline_block", "pipeline_end"),
)
def _nothing(machine: Machine, *operands: Any, **_: Any) -> None:
    pass


@_handles("prng_seed")
def _seed(machine: Machine, *words: Any, **_: Any) -> None:
    machine.generator = seeded(*map(jnp.asarray, words))


@_handles("prng_random_bits")
def _random_bits(machine: Machine, *, results: Sequence[Any], **_: Any) -> list[Any]:
    machine.generator, bits = draw(machine.generator, shape=results[0].shape)
    return [bits]


# JAX traces the functions that are given to `checkpoint`, `run_state` and the like.


def _evaluate(closed: Any, *args: Any) -> list[Any]:
    jaxpr, constants = compat.open_jaxpr(closed)
    return as_arrays(compat.eval_jaxpr(jaxpr, constants, *as_arrays(args)))


@_handles("jit", "pjit", "closed_call", "remat2", "checkpoint", "custom_vmap_call", table=_NESTING)
def _call(machine: Machine, *args: Any, **params: Any) -> list[Any]:
    return _evaluate(next(params[x] for x in ("jaxpr", "call_jaxpr", "call") if x in params), *args)


@_handles("custom_linear_solve", table=_NESTING)
def _linear_solve(machine: Machine, *args: Any, **params: Any) -> list[Any]:
    solve, own = compat.linear_solver(params, args)
    return _evaluate(solve, *own)


@_handles("platform_index")
def _platform_index(machine: Machine, *, platforms: Any) -> Any:
    return jnp.int32(portable_branch(platforms))


@_handles("cond", table=_NESTING)
def _cond(machine: Machine, index: Any, *args: Any, branches: Any, **_: Any) -> list[Any]:
    return _evaluate(branches[int(index)], *args)


@_handles("while", table=_NESTING)
def _while(machine: Machine, *args: Any, **params: Any) -> list[Any]:
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]
    carry = list(args[second:])
    while np.any(active := _evaluate(params["cond_jaxpr"], *args[:first], *carry)[0]):
        results = _evaluate(params["body_jaxpr"], *args[first:second], *carry)
        # Under vmap, each lane stops on its own.
        spread = (lax.broadcast_in_dim(active, x.shape, range(np.ndim(active))) for x in results)
        carry = list(map(jnp.where, spread, results, carry))
    return carry


@_handles("scan", table=_NESTING)
def _scan(machine: Machine, *args: Any, **params: Any) -> list[Any]:
    constants, carried = compat.scan_arity(params)
    carry, stacks = list(args[constants : constants + carried]), args[constants + carried :]
    length, outputs = params["length"], compat.open_jaxpr(params["jaxpr"])[0].outvars[carried:]
    if not length:
        return [*carry, *(jnp.zeros((0, *x.aval.shape), x.aval.dtype) for x in outputs)]
    made, order = [], slice(None, None, -1 if params["reverse"] else 1)
    for row in range(length)[order]:
        results = _evaluate(params["jaxpr"], *args[:constants], *carry, *(x[row] for x in stacks))
        carry = results[:carried]
        made.append(results[carried:])
    return [*carry, *map(jnp.stack, zip(*made[order]))]


@_handles("run_scoped")
def _run_scoped(machine: Machine, *args: Any, body: Any, names: Sequence[str], **_: Any) -> Any:
    refs = [machine.allocate(x.aval, name) for x, name in zip(body.invars[len(args) :], names)]
    return _evaluate(body, *args, *refs)


@_handles("run_state")
def _run_state(
    machine: Machine, *args: Any, jaxpr: Any, is_initialized: Any, **_: Any
) -> list[Any]:
    given, refs = iter(args), []
    for variable, has_value in zip(jaxpr.invars, is_initialized):
        value = next(given) if has_value else machine.allocate(variable.aval, "a new ref")
        refs.append(value if isinstance(value, EagerRef) else _new_ref(machine, value))
    _evaluate(jaxpr, *refs)
    pairs = zip(args, (ref for ref, has_value in zip(refs, is_initialized) if has_value))
    return [ref if ref is arg else _freeze(machine, ref) for arg, ref in pairs]


def _refuses(reason: str, *names: str) -> None:
    for name in names:

        def refuse(*args: Any, op: str = name, **params: Any) -> None:
            raise _unsupported(op, reason)

        _HANDLERS[name] = refuse


_refuses("it is assembly for a GPU", "elementwise_inline_asm")
_refuses("XLA has no block scaling or sparsity on the CPU", "dot_general_ext")
_COLLECTIVES = "psum", "psum_invariant", "pmax", "pmin", "ppermute", "all_gather", "all_to_all"
_refuses("it combines devices, and an eager step runs alone", *_COLLECTIVES)
