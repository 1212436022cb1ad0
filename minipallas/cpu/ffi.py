"""XLA's interface for custom calls, for handlers that are written in Python.

The structs are those of jaxlib's `xla/ffi/api/c_api.h`, up to the last field that is used here.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from typing import Any

import numpy as np

from ..core import copies

FAILED_PRECONDITION, INTERNAL = 9, 13
_ASKS_FOR_METADATA = 1
_EARLIER_COPIES = len(copies.earlier_calls())


def unique_name(name: str) -> str:
    """XLA takes each name once, so a further copy of the package in one process adds a number."""
    return f"{name}_{_EARLIER_COPIES}" if _EARLIER_COPIES else name


def struct(**fields: Any) -> Any:
    """One of XLA's structs, each of which starts with its size."""
    return type("Struct", (ctypes.Structure,), {"_fields_": [("size", c_int64), *fields.items()]})


_Version = struct(extension=c_void_p, major=c_int32, minor=c_int32)
_Metadata = struct(version=_Version, traits=c_int32, type_id=c_int64)
_Extension = struct(type=c_int32, next=c_void_p, metadata=POINTER(_Metadata))
_Error = struct(extension=c_void_p, message=c_char_p, code=c_int32)
_CreateError = ctypes.CFUNCTYPE(c_void_p, POINTER(_Error))
_Api = struct(extension=c_void_p, version=_Version, internal=c_void_p, create_error=_CreateError)
_Buffer = struct(
    extension=c_void_p, dtype=c_int32, data=c_void_p, rank=c_int64, shape=POINTER(c_int64)
)
_List = struct(
    extension=c_void_p, length=c_int64, types=c_void_p, entries=POINTER(POINTER(_Buffer))
)
_Frame = struct(
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int32,
    operands=_List,
)
# The type of a function that XLA calls. It returns an error, or None.
Stage = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))


def answered_a_question(frame: Any, type_id: int = 0) -> bool:
    """If XLA only asks for a handler's metadata, this fills it in."""
    extension = frame.contents.extension
    if not extension or extension.contents.type != _ASKS_FOR_METADATA:
        return False
    metadata = extension.contents.metadata.contents
    metadata.version = _Version(ctypes.sizeof(_Version), None, major=0, minor=3)
    metadata.traits, metadata.type_id = 0, type_id
    return True


def error(frame: Any, message: bytes, code: int) -> int:
    return frame.contents.api.contents.create_error(
        _Error(ctypes.sizeof(_Error), None, message, code)
    )


def operand(frame: Any, position: int, dtype: Any) -> np.ndarray:
    """A copy of an operand that has one dimension."""
    buffer = frame.contents.operands.entries[position].contents
    size = buffer.shape[0] * np.dtype(dtype).itemsize
    return np.frombuffer(ctypes.string_at(buffer.data, size), dtype)
