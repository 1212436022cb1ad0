"""Leaving JAX while a call is lowered: to hand-written MLIR, or to Python on the host."""

from __future__ import annotations

import collections
import contextlib
import math
import re
import traceback
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import compat
from ..errors import MinipallasError
from ..location import without_caller
from .effects import KernelEffect

_mlir_p = compat.new_primitive(
    "minipallas_mlir", lambda *_, rule, results: (list(results), {KernelEffect()})
)
compat.register_lowering(
    _mlir_p, lambda ctx, *operands, rule, results: rule(ctx, *operands), cacheable=False
)

# XLA turns an exception in a callback into text. A ticket in that text finds the exception again.
_raised: collections.OrderedDict[str, BaseException] = collections.OrderedDict()
_KEPT_ERRORS = 64


class NoRuntimeForCallback(Exception):
    """A host call is lowered for a platform that this process does not run, or for several."""


def mlir_call(
    rule: Callable[..., Sequence[Any]], operands: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Arrays with the shapes and dtypes of `results`, which `rule(ctx, *ir_values)` emits."""
    avals = tuple(compat.ShapedArray(tuple(result.shape), result.dtype) for result in results)
    return _mlir_p.bind(*operands, rule=rule, results=avals)


def host_call(
    fn: Callable[..., Sequence[np.ndarray]], operands: Sequence[Any], results: Sequence[Any]
) -> list[Any]:
    """Calls `fn` on read-only NumPy arrays when the program runs. Every dtype crosses exactly."""
    dtypes = [np.dtype(operand.dtype) for operand in operands]

    def callback(*arrays: np.ndarray) -> list[np.ndarray]:
        try:
            returned = without_caller(fn, *map(_unpack_on_host, arrays, dtypes))
        except MinipallasError as error:
            raise with_ticket(error) from None
        return [_pack_on_host(np.asarray(x, result.dtype)) for x, result in zip(returned, results)]

    def emit(ctx: Any, *values: Any) -> Sequence[Any]:
        if not compat.can_call_back(ctx):
            raise NoRuntimeForCallback
        return compat.emit_callback(ctx, callback, *values)

    packed = mlir_call(
        emit,
        [_pack(operand) for operand in operands],
        [jax.eval_shape(_pack, jax.ShapeDtypeStruct(r.shape, r.dtype)) for r in results],
    )
    return [_unpack(array, np.dtype(result.dtype)) for array, result in zip(packed, results)]


def mesh_host_call(
    fn: Callable[[list[list[np.ndarray]]], Sequence[Sequence[np.ndarray]]],
    operands: Sequence[Any],
    results: Sequence[Any],
    mesh: Sequence[tuple[Hashable, int]],
) -> list[Any]:
    """Like `host_call`, but `fn` maps the operands of every device to the results of every one.

    Devices are in the order of the flattened mesh. Each runs `fn` and keeps its own results.
    """
    names = tuple(name for name, _ in mesh)
    count = math.prod(size for _, size in mesh)
    if count == 1:
        return host_call(lambda *arrays: fn([list(arrays)])[0], operands, results)

    def run(position: np.ndarray, *stacks: np.ndarray) -> Sequence[np.ndarray]:
        return fn([[stack[d, ...] for stack in stacks] for d in range(count)])[int(position)]

    gathered = [lax.all_gather(operand, names) for operand in operands]
    return host_call(run, [lax.axis_index(names), *gathered], results)


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """Turns XLA's report of a catalogued error in a host call back into that error."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as report:
        ticket = re.search(r"\[fault (\w+)\]", str(report))
        if ticket is None or ticket[1] not in _raised:
            raise
        raise _raised[ticket[1]] from None


def with_ticket(error: BaseException, keeps_traceback: bool = False) -> Exception:
    """An exception from whose text `original_errors` finds `error` again."""
    ticket = uuid.uuid4().hex[:8]
    if keeps_traceback:  # It leads into the user's own code.
        text = "".join(traceback.format_exception(error))
    else:
        text = f"minipallas.{type(error).__name__}: {error.with_traceback(None)}\n"
    _raised[ticket] = error
    if len(_raised) > _KEPT_ERRORS:
        _raised.popitem(last=False)
    return compat.CallbackFault(f"{text}[fault {ticket}]")


# JAX narrows 64-bit results of callbacks unless x64 is on for the thread that runs them, and packs
# sub-byte types. Both therefore cross as plain words.


def _is_wide(dtype: np.dtype) -> bool:
    return dtype.itemsize == 8 and dtype.kind != "c"


def _is_narrow(dtype: np.dtype) -> bool:
    return dtype != np.bool_ and compat.itemsize_bits(dtype) < 8


def _carrier(dtype: np.dtype) -> Any:
    return np.int8 if jnp.issubdtype(dtype, jnp.integer) else np.float32


def _pack(array: Any) -> Any:
    if _is_wide(array.dtype):
        return lax.bitcast_convert_type(array, np.uint32)
    return array.astype(_carrier(array.dtype)) if _is_narrow(array.dtype) else array


def _unpack(array: Any, dtype: np.dtype) -> Any:
    return lax.bitcast_convert_type(array, dtype) if _is_wide(dtype) else array.astype(dtype)


def _pack_on_host(array: np.ndarray) -> np.ndarray:
    if _is_wide(array.dtype):
        return np.ascontiguousarray(array[..., None]).view(np.uint32)
    return array.astype(_carrier(array.dtype)) if _is_narrow(array.dtype) else array


def _unpack_on_host(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if _is_wide(dtype):
        return np.ascontiguousarray(array).view(dtype)[..., 0]
    return np.asarray(array).astype(dtype, copy=False)
