"""A C function whose code can be replaced after its address has been handed out.

XLA takes a handler's address once and for all. Forwarding each call through Python would make every
kernel wait for the interpreter's lock, so the address is that of an indirect jump.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct


class Trampoline:
    """A call of `address` goes to `target.value`. Raises OSError where that cannot be arranged."""

    def __init__(self, target: int) -> None:
        self.target = ctypes.c_void_p(target)
        code = _jump_through(ctypes.addressof(self.target))
        self._page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self._page.write(code)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._page))
        protect = ctypes.CDLL(None, use_errno=True).mprotect
        protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        if protect(self.address, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this process may not make memory executable")


def _jump_through(slot: int) -> bytes:
    """Machine code that jumps to the address that is stored at `slot`."""
    processor = platform.machine() if os.name == "posix" else None
    if processor == "x86_64":
        return b"\x48\xb8" + struct.pack("<Q", slot) + b"\xff\x20"  # movabs rax, slot; jmp [rax]
    if processor in ("aarch64", "arm64"):
        # ldr x16, (the last word); ldr x16, [x16]; br x16; nop
        return struct.pack("<4IQ", 0x58000090, 0xF9400210, 0xD61F0200, 0xD503201F, slot)
    raise OSError("native code is not made for this machine")
