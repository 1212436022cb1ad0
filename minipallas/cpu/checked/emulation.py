"""The ways in which `InterpretParams` makes the CPU act as a TPU does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import errors
from ...lowering.analysis.footprints import Footprints
from ...lowering.ir import AccessOp, AllocOp, Kernel, Op, Value
from ...lowering.ir.indexing import Access
from ...lowering.passes.block_checks import revisit_hazard
from ..instrument import Instrumenter
from ..options import FAR_SPACES, Options

_LABEL = "TPU interpret mode"


def tpu_problems(kernel: Kernel, options: Options) -> Iterator[errors.MinipallasError]:
    """What no TPU can do, although the CPU could."""
    # The space in which a ref lives outside the call is not known here.
    captured = {buffer.ref for buffer in kernel.buffers if buffer.origin == "closed over"}
    for op in kernel.body.walk():
        if isinstance(op, AccessOp) and op.ref.root not in captured:
            if op.ref.space in FAR_SPACES:
                remedy = "Copy it to VMEM with pltpu.sync_copy, or use interpret=True."
                yield _out_of_reach(op, op.ref, remedy)
        elif (
            isinstance(op, AllocOp) and op.result.space in FAR_SPACES and not options.allocates_hbm
        ):
            remedy = "Make it an output, or pass allow_hbm_allocation_in_run_scoped=True."
            yield _out_of_reach(op, op.result, remedy)
    footprints = Footprints(kernel)
    for output in kernel.outputs:
        if output.is_windowed and (error := revisit_hazard(footprints, output, _LABEL)):
            yield error


def _out_of_reach(op: Op, ref: Value, remedy: str) -> errors.MinipallasError:
    return errors.MemorySpaceError(
        target=_LABEL,
        access={"alloc": "allocate", "load": "load from"}.get(op.name, "store to"),
        ref=ref.root.name,
        memory_space="HBM",
        remedy=remedy,
        location=op.location,
    )


class FloatSkipping(Instrumenter):
    """Replaces every float that the kernel loads or computes by infinity, which costs nothing."""

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        is_float = all(not x.is_ref and jnp.issubdtype(x.dtype, jnp.floating) for x in op.results)
        if op.effectful or not is_float:
            return self.copy(op, operands)
        return [self.full(result.shape, np.inf, result.dtype) for result in op.results]


class CoreSwitching(Instrumenter):
    """Runs the cores one after another, and starts each with memory of its own."""

    def before_step(self) -> None:
        written = self.kernel.body.refs_written()
        private = [
            buffer
            for buffer in self.kernel.with_role("prefetch", "input", "scratch")
            if buffer.is_whole
            and buffer.ref in written
            and buffer.ref.space not in (*FAR_SPACES, "semaphore")
        ]
        saved = [Access.whole(self.state(b.ref.name, b.ref.shape, b.ref.dtype)) for b in private]
        with self.when(self.apply(lax.eq, self.step_number(), 0)):
            for buffer, copy in zip(private, saved):
                self.store(copy, self.load(Access.whole(buffer.ref)))
        steps_on_core = self.apply(lax.rem, self.step_number(), self.steps_per_core())
        with self.when(self.apply(lax.eq, steps_on_core, 0)):
            for buffer, copy in zip(private, saved):
                self.store(Access.whole(buffer.ref), self.load(copy))
