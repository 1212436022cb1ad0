"""Records the first `checkify.check` that fails, and drops what the first run has done already."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ...core import compat
from ...core.calls.searches import FINDINGS, Row
from ...lowering.ir import Kernel, Op, PrintOp, Value
from ...lowering.ir.indexing import Access, Index, Point, Range
from ..instrument import INT32, Instrumenter


def search_outputs(kernel: Kernel) -> list[Value]:
    """The table of findings, and then the refs for the operands of checks."""
    return [buffer.ref for buffer in kernel.outputs if buffer.origin == FINDINGS]


def row_of(kernel: Kernel, row: Row) -> Access:
    table = search_outputs(kernel)[0]
    return Access(table, Index((Point(int(row)), Range(0, table.shape[1]))))


def _finding(*numbers: Any) -> Any:
    return jnp.stack(numbers)


def _is_first_failure(finding: Any, *failures: Any) -> Any:
    return (finding[0] == 0) & jnp.stack([jnp.any(x) for x in failures]).any()


class CheckRecording(Instrumenter):
    def before_step(self) -> None:
        with self.when(self.apply(lax.eq, self.step_number(), 0)):
            for ref in search_outputs(self.kernel):
                self.store(Access.whole(ref), self.constant(0, ref.dtype))

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        assert self.options.search is not None
        if compat.is_checkify_check(op.params):
            if op.params["err_tree"] in self.options.search.checks:
                self._record(op.params["err_tree"], operands, self.options.search.checks)
            return ()
        if (
            isinstance(op, PrintOp)
            or op.name == "debug_check"
            or op.primitive is compat.debug_callback_p
        ):
            return ()
        return self.copy(op, operands)

    def _record(self, check: Any, operands: Sequence[Value], checks: Sequence[Any]) -> None:
        number, row = checks.index(check), row_of(self.kernel, Row.CHECK)
        first = 1 + sum(earlier.num_leaves for earlier in checks[:number])
        failures = [failed for failed, _ in compat.checkify_conditions(check, operands)]
        with self.when(self.apply(_is_first_failure, self.load(row), *failures)):
            head = self.constant(number + 1, INT32), self.constant(0, INT32)
            self.store(row, self.apply(_finding, *head, *self.grid_point()))
            for ref, operand in zip(search_outputs(self.kernel)[first:], operands):
                self.store(Access.whole(ref), self.convert(operand, ref.dtype))
