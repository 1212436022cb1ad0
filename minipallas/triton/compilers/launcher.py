"""The custom call with which jaxlib launches a kernel that is compiled already.

Its one attribute is a compressed protocol buffer, `TritonAnyKernelCall` of jaxlib's `triton.proto`.
Only the CUDA and ROCm plugins have classes that write one. It is written here, so that a program
can be lowered and exported for a GPU on a machine that has neither.
"""

from __future__ import annotations

import functools
import tempfile
import zlib
from collections.abc import Sequence
from typing import Any

from ..bindings import ir
from ..hardware import Gpu
from ..payload import ALIGNMENT, CustomCall
from .interface import Compiled

CALL_TARGET = "triton_kernel_call_ffi"
# Triton gives every kernel two more pointers, for scratch of its own. The launcher supplies them.
NULL_PARAMETERS = 2

# The fields of a message, each with its number in `triton.proto`.
_Fields = Sequence[tuple[int, int | bytes]]


def bind(call: CustomCall, compiled: Compiled, gpu: Gpu, arrays: Sequence[Any]) -> list[Any]:
    code = _as_a_file(compiled.code_object) if gpu.is_rocm else compiled.assembly
    opaque = zlib.compress(kernel_call(call, compiled, code, gpu))
    return call.bind(arrays, CALL_TARGET, lambda: {"opaque": ir.StringAttr.get(opaque)})


def kernel_call(call: CustomCall, compiled: Compiled, code: str, gpu: Gpu) -> bytes:
    """The serialised message. `code` is PTX, or the path of an AMD code object."""
    name = call.payload.name.encode()
    warps, blocks_in_a_cluster = compiled.threads // gpu.warp_size, 1
    kernel = _message(
        [
            (1, name),
            (2, warps),
            (3, compiled.shared_bytes),
            (4, code.encode()),
            (6, gpu.capability),
            (10, blocks_in_a_cluster),
        ]
    )
    aligned_array = _message([(1, _message([(2, ALIGNMENT)]))])
    parameters = [(5, aligned_array)] * (len(call.operands) + len(call.results))
    launch = _message([(1, kernel), *zip((2, 3, 4), call.payload.grid, strict=True), *parameters])
    return _message([(1, launch), (3, call.metadata_text.encode()), (4, name)])


def _message(fields: _Fields) -> bytes:
    """The wire format of protocol buffers, which leaves out a field that is zero or empty."""
    return b"".join(
        _varint(number << 3) + _varint(value)
        if isinstance(value, int)
        else _varint(number << 3 | 2) + _varint(len(value)) + value
        for number, value in fields
        if value
    )


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _as_a_file(code_object: bytes) -> str:
    """On ROCm the launcher takes the path of a file, which it deletes once it has read it."""
    folder = _code_objects().name
    with tempfile.NamedTemporaryFile(suffix=".hsaco", dir=folder, delete=False) as file:
        file.write(code_object)
    return file.name


@functools.cache
def _code_objects() -> tempfile.TemporaryDirectory[str]:
    """A folder that is removed when this process ends."""
    return tempfile.TemporaryDirectory(prefix="minipallas-")
