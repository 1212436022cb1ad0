"""A GPU runs the steps of a grid together. This finds the axes along which it must not."""

from __future__ import annotations

from collections.abc import Iterator

from ...lowering.analysis.dependence import Dependences, Verdict, takes_locks
from ...lowering.ir import AllocOp, Kernel, Ordering, Trait, Value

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
        is_shared = not dependences.is_scratch(memory)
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
    has_locks = takes_locks(kernel) and not _has_tpu_params(kernel)
    for memory in dependences.memories:
        is_scratch = dependences.is_scratch(memory)
        if has_locks and not is_scratch:
            continue
        declared = _declared_parallel(dependences, memory)
        for axis, along in enumerate(kernel.grid):
            if along.batched and is_scratch:  # To each member of a batch, scratch starts undefined.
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
    if dependences.is_scratch(memory):
        return []
    # Only a GPU has atomics, so a kernel that uses one was written to run in parallel.
    has_atomics = any(op.has(Trait.ATOMIC) for op in kernel.body.walk())
    is_derived = any(axis.independent is not None for axis in kernel.grid)
    return list(range(len(kernel.grid))) if has_atomics and not is_derived else kernel.parallel_axes
