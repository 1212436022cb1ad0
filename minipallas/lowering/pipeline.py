"""The way of a kernel from its trace to native ops. `check` and real lowering both take it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..core import compat
from ..core.errors import MinipallasError, UnsupportedKernelError
from ..core.grid import named_axes
from ..core.launch import Launch
from ..core.settings import reserve_stack
from .importer import import_kernel
from .index_maps import blocks_outside
from .ir import Kernel
from .legaliser import Legaliser
from .passes.constants import hoist_constants
from .passes.narrowing import narrow
from .rewriter import drop_dead_code
from .table import Overlay, Rule
from .target import Target


class Pipeline:
    """Lowers one launch for one target.

    Attributes:
        problems: with `collect`, every problem that was found; otherwise the first is raised.
        stages: the kernel after each pass, by the pass's name.
    """

    def __init__(self, launch: Launch, target: Target, collect: bool = False) -> None:
        self.launch = launch
        self.overlay: Overlay = launch.overlay or Overlay()
        replacements = (t for t in self.overlay.targets if t.name == target.name)
        self.target = next(replacements, target)
        self.problems: list[MinipallasError] = []
        self.stages: dict[str, Kernel] = {}
        self.rules_used: set[Rule | None] = set()
        self._collect = collect
        self._stuck = False

    def run(self) -> Kernel | None:
        """The kernel in native ops, or None if problems were collected."""
        reserve_stack()
        try:
            with compat.lowering_scope(False, named_axes(self.launch.grid)):
                kernel = self._prepare()
        except MinipallasError as problem:
            self.refuse(problem)
            return None
        if self.problems:
            return None
        for op in kernel.walk():
            assert op.rule is not None, f"a pass left {op.name} without a native rule"
        return kernel

    def _prepare(self) -> Kernel:
        kernel = self._record("import", drop_dead_code(import_kernel(self.launch)))
        reads_anywhere = getattr(self.launch.mode, "out_of_bounds_reads", "") == "uninitialized"
        for problem in blocks_outside(kernel, kernel.outputs if reads_anywhere else kernel.buffers):
            self.refuse(problem)
        params = kernel.compiler_params
        if params is not None and self.target.name not in ("cpu", params.backend):
            self.refuse(
                UnsupportedKernelError(
                    target=self.target.label,
                    kernel=kernel.name,
                    reason=f"its compiler_params are for the {params.backend} backend",
                    remedy="Pass this backend's CompilerParams, or none.",
                    location=kernel.location,
                )
            )
            kernel = kernel.replace(compiler_params=None)
        floats = not self.target.matrix.holds(np.dtype(np.float64))
        return self.target.prepare(self._record("narrow", narrow(kernel, floats)), self)

    def refuse(self, problem: MinipallasError) -> None:
        if not self._collect:
            raise problem
        if not any(str(problem) == str(earlier) for earlier in self.problems):
            self.problems.append(problem)

    def legalise(
        self, kernel: Kernel, target: Target | None = None, only_new: bool = False
    ) -> Kernel:
        """Lowers every op through the table, for this pipeline's target unless given another.

        With `only_new`, ops that have a rule keep it, and the rest ignore the user's rules.
        """
        if self._stuck:
            return kernel
        target = target or self.target
        known = len(self.problems)
        while True:
            if target.name != "cpu":
                kernel = hoist_constants(kernel)
            overlay = Overlay() if only_new else self.overlay
            legaliser = Legaliser(kernel, target, overlay, self.refuse, only_new)
            kernel = legaliser.run()
            self.rules_used |= legaliser.rules_used
            self._stuck = len(self.problems) > known
            # An expansion may have brought new constants, whose loads need lowering in turn.
            if self._stuck or all(op.rule is not None for op in kernel.body.walk()):
                return self._record("legalise", kernel)

    def apply(self, name: str, rewrite: Callable[[Kernel], Kernel], kernel: Kernel) -> Kernel:
        """Runs a pass, unless ops that could not be lowered are in its way."""
        return kernel if self._stuck else self._record(name, drop_dead_code(rewrite(kernel)))

    def _record(self, name: str, kernel: Kernel) -> Kernel:
        repeats = sum(stage.partition("-")[0] == name for stage in self.stages)
        self.stages[f"{name}-{repeats + 1}" if repeats else name] = kernel
        return kernel
