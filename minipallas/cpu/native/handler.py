"""Registers the handler of native kernels with XLA, and compiles it when XLA first needs it.

An executable from a file is loaded with nothing lowered, so XLA must know the handler as soon as
minipallas is imported. Until it loads a kernel, XLA only asks for the handler's metadata, and
Python answers. The structs are those of `runtime.ll`, up to the last field that is used here.
"""

from __future__ import annotations

import ctypes
import threading
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import jax

from ...core import copies
from . import machines, runtime
from .trampoline import Trampoline

# The first number stands for the layout of `%Program` and for the first line of a module. XLA takes
# each name once, so a further copy of the package in one process adds a second number.
_EARLIER_COPIES = len(copies.earlier_calls())
CUSTOM_CALL_TARGET = "minipallas_native_1" + (f"_{_EARLIER_COPIES}" if _EARLIER_COPIES else "")

_ASKS_FOR_METADATA = 1
_FAILED_PRECONDITION = 9


def _struct(**fields: Any) -> Any:
    """One of XLA's structs, each of which starts with its size."""
    return type("Struct", (ctypes.Structure,), {"_fields_": [("size", c_int64), *fields.items()]})


_Version = _struct(extension=c_void_p, major=c_int32, minor=c_int32)
_Metadata = _struct(version=_Version, traits=c_int32, type_id=c_int64)
_Extension = _struct(type=c_int32, next=c_void_p, metadata=POINTER(_Metadata))
_TypeInfo = _struct(extension=c_void_p, release=c_void_p)
_Error = _struct(extension=c_void_p, message=c_char_p, code=c_int32)
_CreateError = ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
_Api = _struct(extension=c_void_p, version=_Version, internal=c_void_p, create_error=_CreateError)
_Frame = _struct(extension=POINTER(_Extension), api=POINTER(_Api))
_Stage = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))


class _Handler:
    """Owns every object whose address XLA has been given."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._library: Any = None
        self._stand_in = _Stage(self._before_compiling)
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
        extension = frame.contents.extension
        if extension and extension.contents.type == _ASKS_FOR_METADATA:
            metadata = extension.contents.metadata.contents
            metadata.version = _Version(ctypes.sizeof(_Version), None, major=0, minor=3)
            metadata.traits, metadata.type_id = 0, self._type_id.value
            return None
        try:
            self._compile()
        except BaseException as failure:  # Nothing can be raised through XLA.
            message = runtime.load_failure(failure)
            error = _Error(ctypes.sizeof(_Error), None, message, _FAILED_PRECONDITION)
            return frame.contents.api.contents.create_error(error)
        return _Stage(self._library["instantiate"])(frame)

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
