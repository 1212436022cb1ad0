"""Compiles the handler, and loads the programs that it asks for.

The handler's source is `runtime.c`. What is compiled here is `runtime.ll`, the IR made from that.

A call carries its module as text. So an executable that comes from the persistent cache, or was
serialised, needs nothing but the handler.
"""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import importlib.resources
import threading
from collections.abc import Sequence
from typing import Any

from . import machines
from .compiler import compile_ir, link
from .links import call_host
from .machines import Machine

# So many programs stay loaded though no executable uses them.
KEPT_UNUSED = 32


@dataclasses.dataclass
class _Program:
    library: Any
    executables: int = 0

    @property
    def is_used(self) -> bool:
        return ctypes.c_int64.from_address(self.library["program"]).value < self.executables


_programs: dict[bytes, _Program] = {}  # The most recently asked for come last.
_lock = threading.Lock()
_this_thread = threading.local()


def program_text(machine: Machine, code: str, workspace: int, filled: int, threads: int) -> str:
    """A module for the handler, from `code` that defines `@run` and `@count`.

    Its `@program` is the struct `Kernel` of `runtime.c`.
    """
    fields = f"i64 0, ptr @run, ptr @count, i64 {workspace}, i64 {filled}, i64 {threads}"
    return (
        f"; {machine.triple} {machine.cpu} {machine.features}\n\n{code}\n\n"
        f"@program = global {{i64, ptr, ptr, i64, i64, i64}} {{{fields}}}\n"
        'attributes #0 = {nounwind "prefer-vector-width"="512"}\n'
    )


def loaded_programs() -> int:
    return len(_programs)


def _load(text: bytes) -> int:
    key = hashlib.sha256(text).digest()
    with _lock:
        program = _programs.pop(key, None) or _Program(_link(text.decode()))
        program.executables += 1
        _programs[key] = program
        unused = [key for key, each in _programs.items() if not each.is_used]
        for key in unused[: max(len(unused) - KEPT_UNUSED, 0)]:
            _programs.pop(key).library.close()
        return program.library["program"]


def _link(text: str) -> Any:
    wanted, host = Machine(*text.partition("\n")[0].split(" ")[1:]), machines.host()
    assert host is not None
    if lacking := wanted.extensions - host.extensions:
        raise RuntimeError(
            f"it was made for a processor with {', '.join(sorted(lacking))}, which this one lacks. "
            "Compile the function again on this machine."
        )
    return link(compile_ir(text, wanted), ["program"], {"call_host": address_of(call_host)})


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.POINTER(ctypes.c_char_p))
def _load_program(text: int, length: int, message: Any) -> int | None:
    try:
        return _load(ctypes.string_at(text, length))
    except BaseException as failure:  # Nothing can be raised through XLA.
        _this_thread.message = load_failure(failure)
        message[0] = _this_thread.message
        return None


def load_failure(failure: BaseException) -> bytes:
    """The message with which XLA refuses an executable."""
    reason = str(failure)[:500] or type(failure).__name__
    return f"minipallas cannot load a native kernel: {reason}".encode()


def compile_handler(exports: Sequence[str]) -> Any:
    """Gives the address of each export by its name. The code is freed with the result."""
    if (machine := machines.host()) is None:
        raise RuntimeError(machines.llvmlite_problem())
    text = importlib.resources.files(__package__).joinpath("runtime.ll").read_text("utf-8")
    imports = {"load_program": address_of(_load_program)}
    return link(compile_ir(text, machine, optimise=False), exports, imports)
