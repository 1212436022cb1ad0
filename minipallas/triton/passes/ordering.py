"""A GPU runs the steps of a grid together. This finds the axes along which it must not."""

from __future__ import annotations

from collections.abc import Iterator

from ...lowering.analysis.dependence import Dependences, Verdict, takes_locks
from ...lowering.ir import Kernel, Trait, Value

_PLAIN_SPACES = ("", "default", "any")
_VERBS = {Verdict.CARRIED: "depend", Verdict.UNKNOWN: "may depend"}


def has_several_steps(kernel: Kernel) -> bool:
    return any(size != 1 for size in kernel.sizes) and 0 not in kernel.sizes


def _has_tpu_params(kernel: Kernel) -> bool:
    return getattr(kernel.compiler_params, "backend", None) == "mosaic"


def is_for_a_tpu(kernel: Kernel) -> bool:
    """Whether it has a TPU's compiler parameters, or names one of a TPU's memories."""
    refs = [x.ref for x in kernel.buffers if x.role != "prefetch"]
    refs += [op.result for op in kernel.body.walk() if op.name == "alloc"]
    return _has_tpu_params(kernel) or any(ref.space not in _PLAIN_SPACES for ref in refs)


def order_axes(kernel: Kernel) -> Kernel:
    dependences, reasons = Dependences(kernel), dict[int, str]()
    # A proved dependence is the better reason, as no declaration would overrule it.
    doubts = sorted(_doubts(dependences), key=lambda doubt: doubt[2] is not Verdict.CARRIED)
    for memory, axis, verdict in doubts:
        name = next(x.ref.name for x in dependences.footprints.of(memory) if x.writes)
        reasons.setdefault(axis, f"its steps {_VERBS[verdict]} on each other through {name}")
    return kernel.replace(ordered_axes=dict(sorted(reasons.items()))) if reasons else kernel


def is_surprising(kernel: Kernel) -> bool:
    """Whether a call that may be meant for a GPU has an axis in order that need not be."""
    in_doubt = any(_VERBS[Verdict.UNKNOWN] in why for why in kernel.ordered_axes.values())
    return in_doubt and not is_for_a_tpu(kernel)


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
