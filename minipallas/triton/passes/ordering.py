"""A GPU runs the steps of a grid together. This finds the axes along which it must not."""

from __future__ import annotations

from collections.abc import Iterator

from ...lowering.analysis.dependence import Dependences, Verdict
from ...lowering.analysis.locks import Locks
from ...lowering.ir import AllocOp, Kernel, Ordering, Value
from ...lowering.passes.sums.parts import is_derived

_PLAIN_SPACES = ("", "default", "any")


def has_several_steps(kernel: Kernel) -> bool:
    return any(size != 1 for size in kernel.sizes) and 0 not in kernel.sizes


def _has_tpu_params(kernel: Kernel) -> bool:
    return getattr(kernel.compiler_params, "backend", None) == "mosaic"


def is_for_a_tpu(kernel: Kernel) -> bool:
    """Whether a kernel has a TPU's compiler parameters, or names one of a TPU's memories."""
    refs = [x.ref for x in kernel.buffers if x.role != "prefetch"]
    refs += [op.result for op in kernel.body.walk() if isinstance(op, AllocOp)]
    return _has_tpu_params(kernel) or any(ref.space not in _PLAIN_SPACES for ref in refs)


def order_axes(kernel: Kernel) -> Kernel:
    dependences, orderings = Dependences(kernel), dict[int, Ordering]()

    def is_avoidable(memory: Value, verdict: Verdict) -> bool:
        """Whether `plt.CompilerParams` would settle the doubt."""
        is_shared = not dependences.is_scratch(memory) and not is_derived(kernel)
        return verdict is Verdict.UNKNOWN and is_shared and not is_for_a_tpu(kernel)

    for memory, axis, verdict in _doubts(dependences):
        name = next(x.ref.name for x in dependences.footprints.of(memory) if x.writes)
        verb = "depend" if verdict is Verdict.CARRIED else "may depend"
        found = Ordering(
            f"its steps {verb} on each other through {name}", is_avoidable(memory, verdict)
        )
        if axis not in orderings or (orderings[axis].is_avoidable and not found.is_avoidable):
            orderings[axis] = found
    return kernel.replace(ordered_axes=dict(sorted(orderings.items()))) if orderings else kernel


def _doubts(dependences: Dependences) -> Iterator[tuple[Value, int, Verdict]]:
    """Each memory through which the steps along an axis must be kept in order."""
    kernel = dependences.kernel
    locks = Locks(dependences.footprints)
    for memory in dependences.memories:
        is_scratch = dependences.is_scratch(memory)
        declared = _declared_parallel(dependences, memory)
        for axis, along in enumerate(kernel.grid):
            if along.batched and is_scratch:  # To each member of a batch, scratch starts undefined.
                continue
            if not is_scratch and locks.protects(memory, axis):
                continue
            verdict = dependences.through(memory, axis).verdict
            if verdict is Verdict.CARRIED or (verdict is Verdict.UNKNOWN and axis not in declared):
                yield memory, axis, verdict


def _declared_parallel(dependences: Dependences, memory: Value) -> list[int]:
    """The axes along which the user has promised that no step depends on another's `memory`."""
    kernel = dependences.kernel
    if _has_tpu_params(kernel):
        # Each of a TPU's cores has scratch of its own, as a program has. But it also has its own
        # copy of an input that it writes, which programs share.
        private = {x.ref for x in kernel.operands} - {x.ref for x, _ in kernel.aliases}
        batched = [axis for axis, along in enumerate(kernel.grid) if along.batched]
        return batched if memory in private else kernel.parallel_axes
    return [] if dependences.is_scratch(memory) else kernel.parallel_axes
