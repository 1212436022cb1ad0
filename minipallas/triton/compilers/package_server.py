"""The subprocess of `package.py`: `python package_server.py DESCRIPTOR`.

It is the one file that imports `triton`. It imports neither JAX nor minipallas, so it starts fast.
"""

from __future__ import annotations

import contextlib
import re
import resource
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler.compiler import make_backend

# By default libdevice flushes subnormal numbers to zero, which it does not under XLA.
_OPTIONS = {"enable_reflect_ftz": False, "enable_fp_fusion": True}


def compile_kernel(
    text: str, architecture: int | str, most_shared: int, most_tensor_memory: int, **options: Any
) -> dict[str, Any]:
    """Compiles Triton IR. A kernel that needs too much of a memory gets its sizes, and no code.

    This runs the stages itself, because `triton.compile` skips the first for a file of IR. That
    stage is the one that makes a dot add to its accumulator in place.
    """
    is_amd = isinstance(architecture, str)
    target = GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", architecture, 32)
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    parsed = backend.parse_options(_OPTIONS | options)
    backend.add_stages(stages, parsed, Language.TRITON)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.ttir")).write_text(text, "utf-8")
        module = ir.parse_mlir_module(str(path), context)
    module.context = context
    metadata = dict(vars(parsed))
    for stage in ("ttir", "ttgir", "llir"):
        module = stages[stage](module, metadata)
    sizes = {"shared": metadata["shared"], "tensor_memory": metadata.get("tmem_size") or 0}
    if sizes["shared"] > most_shared or sizes["tensor_memory"] > most_tensor_memory:
        return sizes
    if metadata.get("global_scratch_size") or metadata.get("profile_scratch_size"):
        raise NotImplementedError("it asks for scratch memory of the compiler's own")
    if is_amd:
        assembly = stages["amdgcn"](module, metadata)
        code_object = stages["hsaco"](assembly, metadata)
    else:
        assembly, code_object = _with_plain_file_names(stages["ptx"](module, metadata)), b""
        stages["cubin"](assembly, metadata)  # XLA does this again, but has no time limit.
    threads = metadata["num_warps"] * target.warp_size
    return {**sizes, "threads": threads, "assembly": assembly, "code_object": code_object.hex()}


def _with_plain_file_names(ptx: str) -> str:
    """ptxas stops at a letter beyond ASCII, even in a comment, and at an escaped quotation mark."""
    ptx = re.sub(r"(?m)^(\s*\.loc\s[^/\n]*?)\s*//.*", r"\1", ptx)

    def in_octal(directive: re.Match[str]) -> str:
        return re.sub(r'\\([\\"])', lambda escape: f"\\{ord(escape[1]):03o}", directive[0])

    return re.sub(r"(?m)^\s*\.file\s.*", in_octal, ptx)


def serve(connection: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            question = connection.recv()
            try:
                answer: dict[str, Any] | str = compile_kernel(**question)
            except Exception as error:
                answer = str(error).strip() or type(error).__name__
            connection.send(answer)


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
