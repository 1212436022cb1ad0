"""DMA and semaphores."""

from __future__ import annotations

import math
from typing import Any

from ..definition import Cost
from ..definition import Trait as T
from ..indexing import Access
from ..nodes import Op, Value, operand_at, parameter
from .memory import INDEX_PARAMS, check_index, require_a_ref
from .registry import OPAQUE, define
from .requirements import WORD, require, require_same

# Stands for a size, or a number of iterations, that only the running kernel knows.
UNKNOWN_SIZE = 16


class SyncOp(Op):
    """Uses semaphores, perhaps those of another `device` or `core`."""

    __slots__ = ()

    @property
    def named_operands(self) -> dict[str, Value]:
        """The operands that it has, by the names in its definition."""
        return dict(zip(_operand_names(self), self.operands))

    @property
    def semaphores(self) -> tuple[Value, ...]:
        """The semaphores that it signals, waits for or reads. A copy's own comes first."""
        return tuple(x for name, x in self.named_operands.items() if name.endswith("sem"))

    @property
    def device(self) -> Value | None:
        return self.named_operands["device"] if self.params.get("has_device") else None

    @property
    def core(self) -> Value | None:
        return self.named_operands["core"] if self.params.get("has_core") else None

    @property
    def is_remote(self) -> bool:
        return self.device is not None or self.core is not None

    @property
    def may_address_another_core(self) -> bool:
        """Whether the op names a core that is not known to be the first."""
        return self.core is not None and self.core.constant != 0


class DmaOp(SyncOp):
    """The start of a copy from `source` to `destination`, or a wait for it."""

    __slots__ = ()
    source, destination, semaphore = map(operand_at, range(3))


class DmaStartOp(DmaOp):
    """Signals `semaphore` when the data has arrived, and `source_semaphore` when it has left.

    If it `adds`, the data is added to what the destination holds.
    """

    __slots__ = ()
    adds: bool = parameter("add")
    priority: int = parameter("priority")

    @property
    def source_semaphore(self) -> Value | None:
        return self.named_operands.get("src_sem")

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source, self.destination) if self.adds else (self.source,)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.destination,)


class DmaWaitOp(DmaOp):
    """Waits until `semaphore` holds the bytes of one end of a copy, and takes those away."""

    __slots__ = ()

    @property
    def awaits_source(self) -> bool:
        return self.params["side"] == "source"

    @property
    def awaited(self) -> Value:
        """The end of the copy for whose bytes it waits."""
        return self.source if self.awaits_source else self.destination


class SemaphoreSignalOp(SyncOp):
    __slots__ = ()
    semaphore, amount = operand_at(0), operand_at(1)


class SemaphoreWaitOp(SyncOp):
    """Waits until its `semaphore` holds `amount`, and takes that away if it `decrements`."""

    __slots__ = ()
    semaphore, amount = operand_at(0), operand_at(1)
    decrements: bool = parameter("decrement")


class SemaphoreReadOp(SyncOp):
    __slots__ = ()
    semaphore = operand_at(0)


class BarrierSemaphoreOp(SyncOp):
    """Gives the one semaphore that all the devices know before their kernels start."""

    __slots__ = ()


class CopyMarkOp(Op):
    """Tells the race checks about a copy of `size` bytes, on the semaphore at `position`."""

    __slots__ = ()
    semaphore, position = operand_at(0), operand_at(1)


class CopyStartedOp(CopyMarkOp):
    """The copy has `access` in use from now on. The semaphore held `count` before it."""

    __slots__ = ()
    count, size = operand_at(2), operand_at(3)
    is_writing: bool = parameter("writes")

    @property
    def access(self) -> Access:
        return Access.unpack(self.operands[4:], self.params)


class CopyWaitedOp(CopyMarkOp):
    __slots__ = ()
    size = operand_at(2)


def _operand_names(op: Op) -> list[str]:
    """An optional operand is there if the parameter `has_NAME` says so."""
    names = ((name.strip("[]"), name[0] == "[") for name in op.definition.operands)
    return [name for name, is_optional in names if not is_optional or op.params[f"has_{name}"]]


def _check_sync(op: SyncOp) -> None:
    require_same("the number of operands", len(op.operands), len(_operand_names(op)))
    for name, value in op.named_operands.items():
        if name.endswith("sem"):
            require_same(f"the space of {name}", value.space, "semaphore")
        elif name in ("src", "dst"):
            require(value.is_ref, f"{name} is no ref")
        else:
            require_same(name, value.type, WORD)


def _check_mark(op: CopyMarkOp) -> None:
    require_same("the space of sem", op.semaphore.space, "semaphore")
    if isinstance(op, CopyStartedOp):
        check_index(op.operands[4:], op.params["index"])


def _copy_cost(op: DmaStartOp) -> Cost:
    return Cost(math.prod(UNKNOWN_SIZE if size is None else size for size in op.source.shape))


def _sync(name: str, op_class: type[Op], operands: str, **rest: Any) -> None:
    rules = {**OPAQUE, "check": _check_sync, **rest}
    define(name, operands, T.EFFECT, T.STATEFUL, op_class=op_class, **rules)


_REMOTE = "has_device has_core"

_sync(
    "dma_start",
    DmaStartOp,
    "src dst dst_sem [src_sem] [device] [core]",
    params=f"has_src_sem add {_REMOTE}",
    notes="priority",
    cost=_copy_cost,
)
_sync("dma_wait", DmaWaitOp, "src dst sem [device] [core]", params=f"side {_REMOTE}")
_sync("semaphore_signal", SemaphoreSignalOp, "sem increment [device] [core]", params=_REMOTE)
_sync("semaphore_wait", SemaphoreWaitOp, "sem value", params="decrement")
_sync("semaphore_read", SemaphoreReadOp, "sem")
_sync("get_barrier_semaphore", BarrierSemaphoreOp, "", check=require_a_ref)

# Only the passes of checked mode make these.
define(
    "copy_started",
    "sem position count size ref *index",
    T.EFFECT,
    op_class=CopyStartedOp,
    params=f"{INDEX_PARAMS} writes",
    check=_check_mark,
    **OPAQUE,
)
define(
    "copy_waited", "sem position size", T.EFFECT, op_class=CopyWaitedOp, check=_check_mark, **OPAQUE
)
