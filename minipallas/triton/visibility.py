"""Makes one thread's accesses visible to another, whatever the compiler would do to them.

A barrier alone is not enough. Triton's pipeliner issues a loop's loads iterations ahead, past any
barrier. And XLA promises LLVM that nothing else reaches what a parameter points to, so that LLVM
moves and deletes accesses across barriers, and across accesses through an alias.
"""

from __future__ import annotations

from typing import Any

from ..lowering.ir import BarrierOp, Kernel, Region, SwapOp
from . import builder as b
from . import dialect as tt
from .bindings import ir
from .hardware import Gpu


def barrier() -> None:
    """Makes each thread's earlier accesses visible to the other threads of its program."""
    ir.Operation.create("gpu.barrier")


def has_barrier(region: Region) -> bool:
    return any(isinstance(op, BarrierOp | SwapOp) for op in region.walk())


def shares_between_threads(kernel: Kernel) -> bool:
    """Whether a thread may touch what another has. If not, the compiler can do no harm."""
    has_workers = any(
        n is None and x not in kernel.ordered_axes for x, n in enumerate(kernel.sizes)
    )
    return bool(has_workers and kernel.with_role("scratch")) or has_barrier(kernel.body)


def keep_in_order(loop: Any) -> None:
    """Stops the pipelining of an `scf.for`."""
    loop.attributes["tt.num_stages"] = tt.attribute(1)


def expose(pointer: b.Value, target: Gpu) -> None:
    """Hands a pointer to assembly of no instructions. From then on, any barrier may use it."""
    constraints = "=v,v" if target.is_rocm else "=l,l"
    tt.inline_assembly([pointer.type], [pointer], "", constraints, is_pure=False)
