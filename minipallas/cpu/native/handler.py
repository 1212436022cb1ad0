"""Registers the handler of native kernels with XLA, and compiles it when XLA first needs it.

An executable from a file is loaded with nothing lowered, so XLA must know the handler as soon as
minipallas is imported. Until it loads a kernel, XLA only asks for the handler's metadata, and
Python answers.
"""

from __future__ import annotations

import ctypes
import threading
from ctypes import c_int64, c_void_p
from typing import Any

import jax

from .. import ffi
from . import machines, runtime
from .trampoline import Trampoline

# The number stands for the layout of `Kernel` in runtime.c, and for the first line of a module.
CUSTOM_CALL_TARGET = ffi.unique_name("minipallas_native_1")
_TypeInfo = ffi.struct(extension=c_void_p, release=c_void_p)


class _Handler:
    """Owns every object whose address XLA has been given."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._library: Any = None
        self._stand_in = ffi.Stage(self._before_compiling)
        start = runtime.address_of(self._stand_in)
        self._functions = {x: Trampoline(start) for x in ("instantiate", "execute", "release")}
        self._type_id = c_int64(0)  # XLA fills it in.
        self._type_info = _TypeInfo(
            ctypes.sizeof(_TypeInfo), None, self._functions["release"].address
        )

    def register(self) -> None:
        state: Any = {
            "type_id": jax.ffi.pycapsule(ctypes.addressof(self._type_id)),
            "type_info": jax.ffi.pycapsule(ctypes.addressof(self._type_info)),
        }
        stages: Any = {
            name: jax.ffi.pycapsule(self._functions[name].address)
            for name in ("instantiate", "execute")
        }
        # XLA may release a kernel after Python has cleared its modules, so this is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        jax.ffi.register_ffi_type(CUSTOM_CALL_TARGET, state)
        jax.ffi.register_ffi_target(CUSTOM_CALL_TARGET, stages)

    def _before_compiling(self, frame: Any) -> int | None:
        """Answers a question, or else is the first `instantiate`, which precedes all else."""
        if ffi.answered_a_question(frame, self._type_id.value):
            return None
        try:
            self._compile()
        except BaseException as failure:  # Nothing can be raised through XLA.
            return ffi.error(frame, runtime.load_failure(failure), ffi.FAILED_PRECONDITION)
        return ffi.Stage(self._library["instantiate"])(frame)

    def _compile(self) -> None:
        with self._lock:
            if self._library is None:
                self._library = library = runtime.compile_handler(["type_id", *self._functions])
                c_int64.from_address(library["type_id"]).value = self._type_id.value
                # No kernel may be instantiated before it can be run and released.
                for name in ("release", "execute", "instantiate"):
                    self._functions[name].target.value = library[name]


# The registered handler, or why there is none.
_handler: _Handler | str = "the handler of native code is not registered"


def register() -> None:
    global _handler
    try:
        _handler = _Handler()
    except OSError as failure:
        _handler = failure.args[-1]
    else:
        _handler.register()


def why_unavailable() -> str | None:
    """Why this process cannot run native code, or None if it can. This imports llvmlite."""
    return _handler if isinstance(_handler, str) else machines.llvmlite_problem()
