"""Lowers the ops that hand refs to Python: an eager step, and a callback such as a breakpoint.

It runs after the checks, so that looking at a ref is never taken for a fault of the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.calls.launch import EAGER_STEP
from ..lowering.ir import ArrayType, Op, Value
from ..lowering.ir.ops.memory import all_of
from ..lowering.table import is_deferred
from .eager.step import run_step
from .hints import GENERATOR
from .instrument import Instrumenter


class CallbackLowering(Instrumenter):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not is_deferred(op, "callbacks"):
            return self.copy(op, operands)
        if op.name == EAGER_STEP:
            *given, runs, place = operands
            with self.when(runs):
                self._eager_step(op, given, place)
            return ()
        return self.copy(op, self._contents(operands), rule=None)

    def _contents(self, operands: Sequence[Value]) -> list[Value]:
        return [self.load(all_of(x)) if x.is_ref else x for x in operands]

    def _eager_step(self, op: Op, given: Sequence[Value], place: Value) -> None:
        step, raises_checks = op.params["step"], op.params["raises_checks"]
        warned = set[Any]()

        def run(link: Any, *arrays: np.ndarray) -> list[np.ndarray]:
            return run_step(step, raises_checks, warned, *arrays)

        known = (x.ref for x in self.kernel.with_role("scratch") if x.ref.name == GENERATOR)
        generator = next(known, None) or self.state(GENERATOR, (2,), np.uint32)
        refs = [x for x in given if x.is_ref]
        types = [ArrayType(x.shape, dtype) for x in refs for dtype in (x.dtype, np.dtype(bool))]
        operands = [place, *self._contents([generator, *given])]
        state, *written = self.host(run, operands, [operands[1].type, *types])
        self.store(all_of(generator), state)
        for ref, contents, is_new in zip(refs, written[::2], written[1::2]):
            self.store(all_of(ref).replace(mask=is_new), contents)
