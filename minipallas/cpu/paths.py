"""Chooses between the CPU's two paths: native code, and plain JAX through XLA."""

from __future__ import annotations

import warnings

from ..core import compat
from ..core.calls.launch import Launch
from ..core.settings import Eager
from ..lowering.ir import ConvolutionOp, DmaStartOp, Kernel, Trait
from ..lowering.passes.scratch_outputs import give_scratch_to_outputs
from ..lowering.table import Reject
from .native.handler import why_unavailable
from .native.machines import host
from .native.schedule import count_programs, plan, with_sums_in_parts
from .work import work_of

# Tests compare small calls bit for bit with plain JAX, and these take under a millisecond anyway.
LEAST_WORK = 1 << 21
# XLA is several times slower over steps that hand scratch on, and no plain JAX program has to match
# those bit for bit.
_LEAST_ORDERED_WORK = 1 << 18
# XLA takes seconds to compile this many, however small they are.
_MANY_COPIES, _MANY_OPS = 8, 1000
# XLA shares an op of this much work among its threads, and we share only programs.
_LARGE_OP = 1 << 19
_FEW_PROGRAMS = 2


def why_not_native(launch: Launch, kernel: Kernel) -> str | None:
    """The reason to stay with XLA. Without one, native code is tried, and may still refuse."""
    forced = _forced_path(launch)
    if forced == "xla":
        return "as asked"
    if isinstance(launch.mode, Eager):
        return "for eager mode"
    if launch.mode not in ("device", "cpu", "native"):
        return "for checked mode"
    if _has_rules_for_xla(launch) and launch.mode != "native":
        return "for your rules"
    if compat.keeps_subnormals():
        return "as native code counts subnormal numbers as zero"
    if problem := why_unavailable():
        return f"as {problem}"
    machine = host()
    if machine is None or machine.vectors is None or not (machine.is_proven or forced):
        return "as native code is not made for this machine"
    if forced or _has_rules_for_native_code(launch):
        return None
    ops = list(kernel.body.walk())
    if len(ops) >= _MANY_OPS or sum(isinstance(op, DmaStartOp) for op in ops) >= _MANY_COPIES:
        return None
    work = work_of(kernel)
    if work.total < LEAST_WORK and not (work.total >= _LEAST_ORDERED_WORK and _has_state(kernel)):
        return "as the call is small"
    if work.largest >= _LARGE_OP and _has_few_programs(kernel):
        return "which shares large ops among threads"
    slow = (
        op for op in kernel.body.walk() if op.has(Trait.REORDERS) or isinstance(op, ConvolutionOp)
    )
    return next((f"whose {op.name} is faster" for op in slow if op.results[0].size > 1024), None)


def warn_if_native_was_asked_for(launch: Launch, route: str) -> None:
    """Tells a user who forced native code, or gave rules for it, that a call takes `route`."""
    by_rules = _has_rules_for_native_code(launch) and not _has_rules_for_xla(launch)
    if (forced := _forced_path(launch)) == "xla" or not (forced or by_rules):
        return
    file, line = (launch.location.file, launch.location.line) if launch.location else ("", 0)
    how = "" if forced else " by your rules for it"
    text = f"Native code was asked for{how}, but {launch.name} goes {route}."
    if (problem := why_unavailable()) and problem in route:
        text += ' To get the llvmlite that it needs, run in a checkout: pip install ".[native]"'
    warnings.warn_explicit(text, RuntimeWarning, file, line)


def _forced_path(launch: Launch) -> str | None:
    """The path that was asked for. A tool that runs a kernel on one target names it as the mode."""
    if launch.search is not None:
        return "xla"
    return "native" if launch.mode == "native" else launch.backend_setting("cpu_path")


def _has_state(kernel: Kernel) -> bool:
    """Whether a kernel has scratch, and an axis that must run in order."""
    return bool(kernel.with_role("scratch") and plan(kernel).reasons)


def _has_few_programs(kernel: Kernel) -> bool:
    kernel = give_scratch_to_outputs(kernel, count_programs)
    return count_programs(with_sums_in_parts(kernel)) < _FEW_PROGRAMS


def _has_rules_for_xla(launch: Launch) -> bool:
    overlay = launch.overlay
    return overlay is not None and (
        any(rule.target == "cpu" for rule in overlay.rules)
        or any(x and x.name == "cpu" for x in (*overlay.targets, overlay.chosen))
    )


def _has_rules_for_native_code(launch: Launch) -> bool:
    """Whether the user has changed native code. A refusal does not count: it leads to XLA."""
    overlay = launch.overlay
    return overlay is not None and (
        any(x.target == "native" and not isinstance(x.action, Reject) for x in overlay.rules)
        or any(target.name == "native" for target in overlay.targets)
    )
