"""Raises a fault that a running kernel has found, from an executable that holds no Python object.

JAX cannot serialise an executable that has a callback. So the description of the possible faults is
a constant of the program, which gives it to one handler that every process registers.
"""

from __future__ import annotations

import ctypes
import dataclasses
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..core.errors import MinipallasError
from ..core.language.hostcall import with_ticket
from ..core.location import Location
from . import ffi
from .devices.mailbox import Link

# A record is int32s: the number of a fault counted from 1, this many details, and the grid point.
FAULT_DETAILS = 3
_TARGET = ffi.unique_name("minipallas_fault_1")


@dataclasses.dataclass(frozen=True, repr=False)
class Fault:
    """Something that can go wrong, which `error(place, *details)` describes. It can be pickled."""

    error: Callable[..., MinipallasError]
    location: Location | None

    def __repr__(self) -> str:
        return "fault"

    def problem(self, record: np.ndarray, link: Link | None = None) -> MinipallasError:
        details, point = (x.tolist() for x in np.split(record[1:], [FAULT_DETAILS]))
        problem = self.error(place_text(point, link), *details)
        problem.location = self.location
        return problem


def place_text(point: Sequence[Any], link: Link | None) -> str:
    text = f"at grid point {tuple(map(int, point))}"
    return text if link is None else f"{text} on device {link.device}"


def raise_fault(faults: Sequence[Fault], record: Any) -> Any:
    """Ends the running program with the fault that `record` names. It gives an int32 to wait on."""
    description = np.frombuffer(pickle.dumps(list(faults)), np.uint8)
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((), np.int32), has_side_effect=True)
    return call(description, record)


@ffi.Stage
def _execute(frame: Any) -> int | None:
    if ffi.answered_a_question(frame):
        return None
    try:
        description, record = ffi.operand(frame, 0, np.uint8), ffi.operand(frame, 1, np.int32)
        message = str(with_ticket(pickle.loads(description)[record[0] - 1].problem(record)))
    except BaseException as failure:  # Nothing can be raised through XLA.
        message = f"minipallas: a kernel has a fault that cannot be described: {failure!r}"
    return ffi.error(frame, message.encode(errors="replace"), ffi.INTERNAL)


def register() -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_execute))  # XLA keeps its address for good.
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_execute))
