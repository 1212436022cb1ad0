"""What one device's kernel can reach on another, and the pass that makes it last for the call."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ...core.errors import MinipallasError, OutOfBoundsError
from ...lowering.ir import (
    AllocOp,
    BarrierSemaphoreOp,
    DmaStartOp,
    DmaWaitOp,
    Kernel,
    Op,
    SemaphoreReadOp,
    SemaphoreSignalOp,
    SemaphoreWaitOp,
    Value,
)
from ..instrument import Instrumenter
from ..options import Options


def no_such_device(devices: int, place: str, device: Any, *_: Any) -> MinipallasError:
    detail = f"it has {devices} devices, {place}"
    return OutOfBoundsError(access=f"device {device}", ref="the mesh", detail=detail)


@dataclasses.dataclass(frozen=True)
class Arrivals:
    """What a kernel sends to other devices, and so also what it receives.

    Attributes:
        senders: the ops that address another device. A device that is alone has none.
        semaphores, targets: the roots that they signal, and those that they copy to.
    """

    devices: int
    senders: tuple[DmaStartOp | SemaphoreSignalOp, ...]
    semaphores: frozenset[Value]
    targets: tuple[Value, ...]

    @classmethod
    def of(cls, kernel: Kernel) -> Arrivals:
        devices = math.prod(size for _, size in kernel.mesh)
        ops = (op for op in kernel.body.walk() if isinstance(op, DmaStartOp | SemaphoreSignalOp))
        senders = tuple(op for op in ops if devices > 1 and op.device is not None)
        targets = dict.fromkeys(op.destination.root for op in senders if isinstance(op, DmaStartOp))
        return cls(devices, senders, frozenset(x.semaphore.root for x in senders), tuple(targets))

    def may_land_in(self, op: Op) -> bool:
        """Whether a copy from another device may be stored while `op` runs."""
        if not self.targets:
            return False
        if isinstance(op, DmaWaitOp | SemaphoreWaitOp | SemaphoreReadOp):
            return op.semaphore.root in self.semaphores
        return any(self.may_land_in(inner) for region in op.regions for inner in region.ops)


class Hoisting(Instrumenter):
    """The barrier, and what other devices signal or copy to, become scratch of the whole call.

    So a signal can arrive before its scope begins.
    """

    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        self.arrivals = Arrivals.of(kernel)
        barrier = None
        for op in kernel.body.walk():
            if isinstance(op, BarrierSemaphoreOp):
                self.mapping[op.result] = barrier = barrier or self._hoist(op.result)
            elif isinstance(op, AllocOp) and self.hoists(op.result):
                self.mapping[op.result] = self._hoist(op.result)

    def hoists(self, ref: Value) -> bool:
        return ref in self.arrivals.semaphores or ref in self.arrivals.targets

    def _hoist(self, ref: Value) -> Value:
        return self.state(ref.name, ref.shape, ref.dtype, ref.space)

    def is_hoisted(self, op: Op) -> bool:
        return isinstance(op, AllocOp | BarrierSemaphoreOp) and op.result in self.mapping

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        return self.lookup(op.results) if self.is_hoisted(op) else self.copy(op, operands)
