"""Turns libtpu's report that a kernel ran out of memory into an error with the sizes."""

from __future__ import annotations

import re

from ..core.errors import MemoryLimitError, size_text
from ..core.location import Location
from .hardware import Tpu

_SIZE = r"\d+(?:\.\d+)?[BKMGT]?"
# One for a kernel's allowance, and two for a whole memory.
_REPORTS = (
    rf"allocation with size (?P<needed>{_SIZE}) and limit (?P<limit>{_SIZE})",
    rf"Used (?P<needed>{_SIZE}) of (?P<limit>{_SIZE})",
    r"Allocation \(size=(?P<needed>\d+)\) would exceed memory \(size=(?P<limit>\d+)\)",
)


def _bytes(text: str) -> int:
    number = text.rstrip("BKMGT")
    return round(float(number) * 1024 ** "BKMGT".index(text[len(number) :]))


def bytes_needed(error: MemoryLimitError) -> int:
    """To the four digits of its message."""
    return _bytes(error.needed.removesuffix("iB").replace(" ", ""))


def out_of_memory(
    complaint: str, target: Tpu, location: Location | None
) -> MemoryLimitError | None:
    """The error for libtpu's complaint about memory, or None if it is about something else."""
    space = re.search(r"(?:memory space |space=)([sv]mem)\b", complaint)
    sizes = next(filter(None, (re.search(report, complaint) for report in _REPORTS)), None)
    if not (space and sizes):
        return None
    needed, limit = _bytes(sizes["needed"]), _bytes(sizes["limit"])
    memory, capacity = space[1].upper(), target.info.vmem_capacity_bytes
    remedy = "Use smaller blocks or less scratch."
    if memory == "VMEM" and limit < needed <= capacity and "scoped" in complaint.lower():
        memory = "VMEM set aside for this kernel"
        remedy = (
            f"Pass pltpu.CompilerParams(vmem_limit_bytes=...) with more than that, up to the "
            f"chip's {size_text(capacity)}. Or: {remedy}"
        )
    return MemoryLimitError(
        target=target.label,
        limit=size_text(limit),
        memory=memory,
        needed=size_text(needed),
        detail="libtpu's count of blocks, scratch and the values that it spills",
        remedy=remedy,
        location=location,
    )
