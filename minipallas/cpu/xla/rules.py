"""The CPU's entries in the table."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.calls.launch import EAGER_STEP
from ...core.language.hostcall import host_call
from ...lowering.analysis.accesses import may_repeat
from ...lowering.atomic_updates import ATOMIC_UPDATES
from ...lowering.expansions.dots import Preset, by_algorithm, in_dtype
from ...lowering.expansions.integers import threefry2x32
from ...lowering.guards import PASSED_OVER, when
from ...lowering.importer.indexers import positions
from ...lowering.importer.prints import formatted
from ...lowering.ir import (
    AccessOp,
    AtomicCasOp,
    ConstantOp,
    DotOp,
    ForOp,
    GridOp,
    HostOp,
    LoopOp,
    Op,
    PrintOp,
    Region,
    ScopeOp,
    SyncOp,
    ViewOp,
    WhileOp,
    names_with,
)
from ...lowering.ir.indexing import Access, Index, Point
from ...lowering.table import ANY_OP, TABLE, defer, emitter, expand, reject
from ...lowering.target import Target
from ..devices.mailbox import Link
from ..faults import Fault, raise_fault
from ..work import XLA_STEP, region_work
from . import memory
from .evaluator import Evaluator
from .memory import Selection
from .windows import own_copy, read_window, write_window

cpu = functools.partial(emitter, target="cpu", cell=None)

# JAX lowers it for the CPU, and XLA then fails to compile the whole program.
_SCALED_DOT = "dot_general_ext"
_COMBINERS: dict[str, Any] = {
    **ATOMIC_UPDATES,
    "cas": lambda old, expected, new: jnp.where(_bits(old) == _bits(expected), new, old),
}


def _bits(x: Any) -> Any:
    return x if x.dtype == np.bool_ else lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def _xla_has_it(op: Op, target: Target) -> str | None:
    if op.primitive is None or any(operand.is_ref for operand in op.operands):
        return PASSED_OVER
    if op.params.get("ordered") or "Ordered" in type(op.params.get("effect")).__name__:
        return "a callback in a kernel cannot have ordered=True"
    if not compat.lowers_reduction_order(order := op.params.get("reduction_order")):
        return f"it cannot honour reduction_order={order}"
    if op.name == _SCALED_DOT:
        return "XLA has no block scaling or sparsity there. Apply them first, and use a plain dot"
    return None if compat.has_xla_lowering(op.primitive) else "JAX cannot compile it for the CPU"


@cpu(ANY_OP, guard=_xla_has_it)
def xla_op(context: Evaluator, op: Op, *operands: Any) -> Any:
    return op.primitive.bind(*operands, **op.primitive.get_bind_params(op.params))


# JAX's own lowering for the CPU is a loop, which is slower on arrays of random bits.
# Keys stay in XLA's loop, as XLA can take minutes to compile a chain of unrolled derivations.
_MOST_KEY_WORDS = 16
_is_large = when(lambda op: op.result.size > _MOST_KEY_WORDS)
TABLE.add(expand("threefry2x32", threefry2x32, target="cpu", guard=_is_large))


# JAX refuses the other algorithms of a dot on the CPU.
_XLA_ALGORITHMS = (
    *(Preset.DEFAULT, Preset.F16_F16_F16, Preset.F32_F32_F32, Preset.F64_F64_F64),
    *(Preset.BF16_BF16_F32, Preset.BF16_BF16_F32_X3, Preset.BF16_BF16_F32_X6),
)


def xla_lacks(precision: Any) -> bool:
    return isinstance(precision, Preset | lax.DotAlgorithm) and precision not in _XLA_ALGORITHMS


def are_sub_byte_integers(operands: Sequence[Any]) -> bool:
    """Whether all operands are integers of under 8 bits. XLA's verifier rejects some such dots."""
    return all(
        jnp.issubdtype(x.dtype, np.integer) and jnp.iinfo(x.dtype).bits < 8 for x in operands
    )


def _xla_lacks_its_algorithm(op: DotOp) -> bool:
    return xla_lacks(op.precision)


def _has_sub_byte_integers(op: Op) -> bool:
    return are_sub_byte_integers(op.operands)


_in_int8 = functools.partial(in_dtype, np.int8)
TABLE.add(expand("dot_general", by_algorithm, target="cpu", guard=when(_xla_lacks_its_algorithm)))
TABLE.add(expand("dot_general", _in_int8, target="cpu", guard=when(_has_sub_byte_integers)))


def _may_divide_by_zero(op: Op) -> bool:
    is_integer = jnp.issubdtype(op.result.dtype, np.integer)
    return is_integer and not op.operands[1].constant


@cpu("div", guard=when(_may_divide_by_zero))
def divide_integers(context: Evaluator, op: Op, x: Any, y: Any) -> Any:
    """XLA defines `x / 0` as all ones, yet folds `0 / y` to 0 in some fusions and not in others."""
    zero = jnp.zeros_like(x)
    return jnp.where(y == zero, lax.bitwise_not(zero), lax.div(x, y))


@cpu("constant")
def constant(context: Evaluator, op: ConstantOp) -> Any:
    return jnp.asarray(op.value)


@cpu("dynamic_slice")
def dynamic_slice(context: Evaluator, op: Op, array: Any, *starts: Any) -> Any:
    return read_window(array, starts, op.result.shape)


@cpu("dynamic_update_slice")
def dynamic_update_slice(context: Evaluator, op: Op, array: Any, update: Any, *starts: Any) -> Any:
    source = op.operand.producer
    is_carried = source is None or isinstance(source, LoopOp) or source.name == op.name
    return write_window(array if is_carried else own_copy(array), update, starts)


@cpu("program_id")
def program_id(context: Evaluator, op: GridOp) -> Any:
    return jnp.asarray(context.point[op.axis])


@cpu("num_programs")
def num_programs(context: Evaluator, op: GridOp) -> Any:
    return jnp.asarray(context.sizes[op.axis], np.int32)


@cpu("device_id")
def device_id(context: Evaluator, op: Op) -> Any:
    names = tuple(name for name, _ in context.kernel.mesh)
    return lax.axis_index(names) if names else jnp.int32(0)


# Control flow


@cpu("for")
def counted_loop(context: Evaluator, op: ForOp, lower: Any, upper: Any, *carry: Any) -> Any:
    def body(counter: Any, state: list[Any]) -> list[Any]:
        return context.run(op.body, [counter, *state])

    return context.repeat(context.changed_by(op.regions), lower, upper, body, list(carry))


@cpu("while")
def while_loop(context: Evaluator, op: WhileOp, *carry: Any) -> Any:
    test, body = op.condition, op.body
    refs = context.changed_by(op.regions)

    # The test may write refs, which XLA's may not, so it runs at the end of the body.
    def step(state: list[Any]) -> tuple[Any, list[Any]]:
        state = context.run(body, state)
        return context.run(test, state)[0], state

    first = context.run(test, carry)[0], list(carry)
    advance = context.threaded(refs, step)
    state, (_, results) = lax.while_loop(
        lambda loop: loop[1][0],
        lambda loop: advance(loop[0], loop[1][1]),
        (context.capture(refs), first),
    )
    context.restore(refs, state)
    return results


@cpu("cond")
def branch(context: Evaluator, op: Op, index: Any) -> Any:
    index = index.astype(np.int32)
    refs = context.changed_by(op.regions)
    if context.large.isdisjoint(refs):
        bodies = [context.threaded(refs, functools.partial(context.run, r)) for r in op.regions]
        state, results = lax.switch(index, bodies, context.capture(refs))
        context.restore(refs, state)
        return results
    # Each branch is a loop of one iteration or none, since XLA's loops work in place.
    results = [jnp.zeros(result.shape, result.dtype) for result in op.results]
    for number, region in enumerate(op.regions):
        if region.ops or region.results:
            results = _at_most_once(context, index == number, region, results)
    return results


def _at_most_once(context: Evaluator, taken: Any, region: Region, default: list[Any]) -> Any:
    refs, count = context.changed_by([region]), taken.astype(np.int32)
    is_costly = region_work(region) >= XLA_STEP

    def body(counter: Any, _: Any) -> list[Any]:
        return context.run_pinned(region, counter) if is_costly else context.run(region)

    return context.repeat(refs, np.int32(0), count, body, default)


@cpu("scope")
def scope(context: Evaluator, op: ScopeOp) -> Any:
    return context.run(op.body)


# Memory


@cpu("alloc")
def allocate(context: Evaluator, op: Op) -> Any:
    ref = op.result
    context.arrays[ref] = jnp.full(ref.shape, context.filler(ref))
    return ref


@cpu(*names_with(ViewOp))
def view(context: Evaluator, op: Op, *operands: Any) -> Any:
    """A view costs nothing until it is accessed."""
    return op.result


@cpu("load")
def load(context: Evaluator, op: AccessOp, *operands: Any) -> Any:
    access = Access.unpack(operands, op.params)
    value = context.load(access.ref, context.selection(op, access))
    return value if access.other is None else lax.select(access.mask, value, access.other)


@cpu("store")
def store(context: Evaluator, op: AccessOp, *operands: Any) -> None:
    access = Access.unpack(operands, op.params)
    write = functools.partial(memory.write, value=access.values[0], mask=access.mask)
    context.update(access.ref, context.selection(op, access), write)


@cpu("atomic", "atomic_cas", "addupdate")
def read_modify_write(context: Evaluator, op: AccessOp, *operands: Any) -> Any:
    access = Access.unpack(operands, op.params)
    selection = context.selection(op, access)
    kind = op.params.get("kind", "cas" if isinstance(op, AtomicCasOp) else "add")
    if not access.index.has_arrays:
        return _modify(context, access, selection, kind)
    if kind in ("add", "max", "min") and context.used.isdisjoint(op.results):

        def combine(array: Any, selection: Selection) -> Any:
            at = memory.scatter(array, selection, access.mask)
            return getattr(at, kind)(access.values[0], mode="drop")

        return context.update(access.ref, selection, combine)
    modify = _modify_one_by_one if may_repeat(context.forms, op.access) else _modify
    return modify(context, access, selection, kind)


def _modify(context: Evaluator, access: Access, selection: Selection, kind: str) -> Any:
    old = context.load(access.ref, selection)
    new = _COMBINERS[kind](old, *access.values)
    context.update(
        access.ref, selection, functools.partial(memory.write, value=new, mask=access.mask)
    )
    return old


def _modify_one_by_one(context: Evaluator, access: Access, selection: Selection, kind: str) -> Any:
    """Updates the elements in turn, so that a repeated one sees the update before."""
    lanes = jax.tree.map(jnp.ravel, (positions(access.index), access.values, access.mask))
    olds = jnp.zeros(access.values[0].size, access.values[0].dtype)

    def step(lane: Any, olds: Any) -> Any:
        where, values, mask = jax.tree.map(lambda x: x[lane], lanes)
        one = Access(access.ref, Index(tuple(map(Point, where))), values, mask)
        old = _modify(context, one, Selection(one.index, selection.inside, selection.filler), kind)
        return olds.at[lane].set(old)

    olds = context.repeat([access.ref.root], np.int32(0), np.int32(olds.size), step, olds)
    return olds.reshape(access.index.shape)


# The host


@cpu("host")
def host(context: Evaluator, op: HostOp, *operands: Any) -> Any:
    """Calls a function on the host, in program order. Only the CPU's passes make this op."""
    mailbox, function = context.mailbox, op.function
    if isinstance(function, Fault):
        record = lax.optimization_barrier((jnp.stack(operands), context.clock))[0]
        context.clock += raise_fault([function], record).astype(jnp.result_type(context.clock))
        return []
    if mailbox.devices == 1:
        return _in_order(context, functools.partial(function, None), operands, op.results)

    def with_link(device: np.ndarray, *arrays: np.ndarray) -> Any:
        return function(Link(mailbox, int(device)), *arrays)

    return _in_order(context, with_link, [device_id(context, op), *operands], op.results)


def _in_order(context: Evaluator, fn: Any, operands: Sequence[Any], results: Sequence[Any]) -> Any:
    def ticking(clock: np.ndarray, *arrays: np.ndarray) -> list[Any]:
        return [clock, *(fn(*arrays) or ())]

    clock = jnp.asarray(context.clock)
    context.clock, *values = host_call(ticking, [clock, *operands], [clock, *results])
    return values


@cpu("debug_print")
def debug_print(context: Evaluator, op: PrintOp, *operands: Any) -> Any:
    fmt = op.template

    def show(*values: np.ndarray) -> None:
        sys.stdout.write(formatted(fmt, values) + "\n")

    return _in_order(context, show, operands, ())


TABLE.add(
    *(
        reject(
            op,
            "it signals another core, but the call has no parallel first axis to number the cores",
            "Use pl.kernel with a pltpu.TensorCoreMesh.",
            target="cpu",
            guard=when(lambda op: op.may_address_another_core),
        )
        for op in ("semaphore_signal", "dma_start")
    )
)


def _shows_refs(op: Op) -> bool:
    has_refs = any(operand.is_ref for operand in op.operands)
    return op.name == EAGER_STEP or (op.primitive is compat.debug_callback_p and has_refs)


# These need state of their own, so passes turn them into loads, stores and host calls.
_HINTS = ("multiple_of", "max_contiguous", "debug_check", "delay", "prng_seed", "prng_random_bits")
TABLE.add(
    *(defer(op, "sync", "cpu") for op in names_with(SyncOp)),
    *(defer(op, "subcores", "cpu") for op in ("subcore_barrier", "subcore_turn")),
    *(defer(op, "hints", "cpu") for op in _HINTS),
    defer(ANY_OP, "callbacks", "cpu", guard=when(_shows_refs)),
)
