"""The custom call that carries a kernel's module to the handler."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.language.hostcall import host_call
from ...lowering.ir import Buffer, Kernel
from ..devices.remote import connected_devices
from ..faults import FAULT_DETAILS, raise_fault
from ..options import Options
from . import handler
from .elements import is_nibble, is_signed
from .links import Caller, add_caller, remove_caller
from .machines import Machine
from .module import Module, build_module
from .padding import PaddedBuffer
from .schedule import Schedule
from .signature import Signature

_WORK_OF_A_REAL_PROGRAM = 2048


def launch(
    kernel: Kernel, schedule: Schedule, machine: Machine, arrays: Sequence[Any]
) -> list[Any]:
    module, signature = build_module(kernel, schedule, machine), Signature.of(kernel, schedule)
    bounds = [jnp.asarray(bound, np.int32) for bound in arrays[: kernel.num_dynamic_bounds]]
    names = tuple(name for name, _ in kernel.mesh)
    needs_device = kernel.uses_the_mesh or module.services
    device = lax.axis_index(names) if names and needs_device else np.int32(0)
    if module.services:
        device = _connect(connected_devices(kernel), module, device)
    record = _costly_zeros()
    operands = itertools.zip_longest(signature.given, arrays[len(bounds) :])
    given = [_as_given(x, array, x in signature.packed) for x, array in operands]
    types = [
        jax.ShapeDtypeStruct(x.array.shape, _carrier(x.array.dtype)) for x in signature.returned
    ]
    call = jax.ffi.ffi_call(
        handler.CUSTOM_CALL_TARGET, [record, *types], input_output_aliases=signature.aliases
    )
    record, *results = call(*bounds, device, record, *given, module=module.text)
    if module.services:
        _disconnect(device, record)
    elif module.faults:
        record = record[: 1 + FAULT_DETAILS + len(kernel.grid)]
        lax.cond(record[0] != 0, lambda: raise_fault(module.faults, record), lambda: np.int32(0))
    return list(map(_as_returned, kernel.outputs, results))


def _costly_zeros() -> Any:
    """Room for the record of a fault, as zeros that XLA takes for real work.

    XLA counts no work for a custom call, and runs a program of little work on Python's thread. That
    would block the caller, and the system then tends to wake our other threads on its core. So the
    array is longer than the record, and each zero is computed, as the sign bit of its position.
    """
    return lax.shift_right_logical(lax.iota(np.int32, _WORK_OF_A_REAL_PROGRAM), np.int32(31))


def _as_given(buffer: Buffer, array: Any, stays_packed: bool) -> Any:
    """The array that the call is given for a buffer. For an output, `array` is None."""
    filler = Options().filler(buffer.ref)
    if array is None:
        array = jnp.full(buffer.array.shape, filler)
    elif isinstance(buffer, PaddedBuffer):
        margins = [(0, new - old, 0) for new, old in zip(buffer.array.shape, array.shape)]
        array = lax.pad(array, filler, margins)
    return array if stays_packed else array.astype(_carrier(array.dtype))


def _as_returned(buffer: Buffer, array: Any) -> Any:
    if isinstance(buffer, PaddedBuffer):
        array = lax.slice(array, [0] * array.ndim, buffer.unpadded)
    return array.astype(buffer.array.dtype)


def _carrier(dtype: np.dtype) -> np.dtype:
    """The dtype in which the code writes an array. XLA packs 4-bit integers, and it does not."""
    return np.dtype(np.int8 if is_signed(dtype) else np.uint8) if is_nibble(dtype) else dtype


def _connect(devices: int, module: Module, device: Any) -> Any:
    """The device's number, and the ticket of a new `Caller`."""

    def connect(number: np.ndarray) -> list[np.ndarray]:
        return [np.array([number, add_caller(Caller(int(number), devices, module.services))])]

    return host_call(connect, [device], [jax.ShapeDtypeStruct((2,), np.int32)])[0]


def _disconnect(connection: Any, record: Any) -> None:
    """Raises the caller's failure, if any. The `record` only makes this come after the kernel."""

    def disconnect(numbers: np.ndarray, _: np.ndarray) -> list[np.ndarray]:
        if failure := remove_caller(int(numbers[1])).failure:
            raise failure
        return []

    host_call(disconnect, [connection, record], [])
