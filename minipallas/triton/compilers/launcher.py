"""The custom call with which jaxlib launches a kernel that is compiled already.

Its one attribute is a compressed protocol buffer, `TritonAnyKernelCall` of jaxlib's `triton.proto`.
Only the CUDA and ROCm plugins have classes that write one. It is written here, so that a program
can be lowered and exported for a GPU on a machine that has neither.
"""

from __future__ import annotations

import hashlib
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
# An older launcher reads AMD's code from a file and deletes it, so a program could be loaded once.
FIRST_JAX_WITH_CODE_OBJECTS = (0, 11, 2)

# The fields of a message, each with its number in `triton.proto`.
_Fields = Sequence[tuple[int, int | bytes]]


def bind(call: CustomCall, compiled: Compiled, gpu: Gpu, arrays: Sequence[Any]) -> list[Any]:
    opaque = zlib.compress(kernel_call(call, compiled, gpu))
    return call.bind(arrays, CALL_TARGET, lambda: {"opaque": ir.StringAttr.get(opaque)})


def kernel_call(call: CustomCall, compiled: Compiled, gpu: Gpu) -> bytes:
    """The serialised message."""
    name, ptx, module_image = call.payload.name.encode(), compiled.assembly, b""
    if gpu.is_rocm:
        module_image = _message([(1, compiled.code_object), (2, name), (3, compiled.shared_bytes)])
        # The launcher keeps loaded code under its PTX, so that field must tell kernels apart.
        ptx = hashlib.sha256(compiled.code_object).hexdigest()
    warps, blocks_in_a_cluster = compiled.threads // gpu.warp_size, 1
    kernel = _message(
        [
            (1, name),
            (2, warps),
            (3, compiled.shared_bytes),
            (4, ptx.encode()),
            (6, gpu.capability),
            (10, blocks_in_a_cluster),
            (11, module_image),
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
        else _varint((number << 3) | 2) + _varint(len(value)) + value
        for number, value in fields
        if value
    )


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([(number & 127) | 128]) + _varint(number >> 7)
