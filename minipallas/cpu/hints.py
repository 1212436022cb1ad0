"""Lowers promises, assertions and the TPU's generator, which need the host or a state."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.errors import FailedCheckError, RaceError
from ..lowering.ir import HintOp, Kernel, Op, Value
from ..lowering.ir.indexing import Access
from ..lowering.passes.generator import draw, seeded
from ..lowering.rewriter import Rewriter
from ..lowering.table import is_deferred
from .instrument import Instrumenter, first_where, is_foreign

# The name of the scratch that holds the state of the random number generator.
GENERATOR = "the generator"


def _breaks_promise(x: Any, *, factor: int) -> Any:
    """Of a run of consecutive integers, only the first is promised to be a multiple."""
    wrong = x % factor != 0
    if not x.ndim:
        return wrong
    continues = (x == jnp.roll(x, 1, -1) + 1) & (jnp.arange(x.shape[-1]) > 0)
    return wrong & ~continues


def _breaks_run(x: Any, *, axis: int, length: int) -> Any:
    """Along `axis`, each `length` elements from the first are promised to be consecutive."""
    is_inner = lax.broadcasted_iota(np.int32, x.shape, axis) % length > 0
    return is_inner & (x != jnp.roll(x, 1, axis) + 1)


def failed_check(op: Op) -> Callable[..., FailedCheckError]:
    """Makes the error of a `debug_check`, from the words that say where it failed."""
    return functools.partial(failed_debug_check, op.params["message"])


def failed_debug_check(message: str, place: str, *_: Any) -> FailedCheckError:
    return FailedCheckError(check="a debug_check", detail=f"{message}, {place}")


class _HintRemover(Rewriter):
    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        is_promise = isinstance(op, HintOp) and is_deferred(op, "hints")
        return operands if is_promise else self.copy(op, operands)


class HintLowering(Instrumenter):
    """Lowers each op that the table defers to "hints", by the method of the op's name."""

    _generator: Value | None = None
    _seeder: Value | None = None

    def run(self) -> Kernel:
        kernel = super().run()
        buffers = tuple(map(_HintRemover(kernel).rewrite_buffer, kernel.buffers))
        return kernel.replace(buffers=buffers)

    def before_step(self) -> None:
        """An index map can have no effects, so its promises are checked in a copy of it."""
        for buffer in self.kernel.buffers if self.options.checked else ():
            if any(isinstance(op, HintOp) for op in buffer.index_map.walk()):
                self.rewrite_ops(buffer.index_map.ops)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not is_deferred(op, "hints"):
            return self.copy(op, operands)
        return getattr(self, op.name)(op, *operands) or ()

    def delay(self, op: Op, nanoseconds: Value) -> None:
        pass

    def multiple_of(self, op: HintOp, x: Value) -> list[Value]:
        factor = math.lcm(*(op.values[-1:] if x.ndim else op.values))
        if self.options.checked and factor > 1 and jnp.issubdtype(x.dtype, jnp.integer):
            wrong = self.apply(_breaks_promise, x, factor=factor)
            self.report(
                wrong,
                lambda place, value: FailedCheckError(
                    check=f"multiple_of(..., {factor})",
                    detail=f"the value is {value} {place}",
                    remedy="A chip would silently use a wrong address. Drop the hint, or align it.",
                ),
                lambda: [self.apply(first_where, wrong, x)],
            )
        return [x]

    def max_contiguous(self, op: HintOp, x: Value) -> list[Value]:
        is_checked = self.options.checked and jnp.issubdtype(x.dtype, jnp.integer)
        if is_checked and x.ndim and x.size and len(op.values) in (1, x.ndim):
            for axis, length in enumerate(op.values * (x.ndim // len(op.values))):
                if length > 1:
                    self._check_runs(x, axis, length)
        return [x]

    def _check_runs(self, x: Value, axis: int, length: int) -> None:
        wrong = self.apply(_breaks_run, x, axis=axis, length=length)
        self.report(
            wrong,
            lambda place, value: FailedCheckError(
                check=f"max_contiguous(..., {length})",
                detail=f"along axis {axis}, {value} does not follow {value - 1}, {place}",
                remedy="A GPU would silently use wrong addresses. Drop the hint, or shorten it.",
            ),
            lambda: [self.apply(first_where, wrong, x)],
        )

    def debug_check(self, op: Op, condition: Value) -> None:
        # An export cannot call the host. It leaves out an optional check, as it does a stuck wait.
        is_left_out = op.params.get("optional") and self.options.stuck_waits == "unseen"
        if self.options.checked or (op.params["enabled"] and not is_left_out):
            self.report(self.apply(lax.bitwise_not, condition), failed_check(op))

    def _state(self) -> Access:
        self._generator = self._generator or self.state(GENERATOR, (2,), np.uint32)
        return Access.whole(self._generator)

    def prng_seed(self, op: Op, *words: Value) -> None:
        self.store(self._state(), self.call(seeded, *words)[0])
        if axes := self._axes_with_own_generators():
            self.store(self._seeding_program(), self.program_number(axes))

    def _axes_with_own_generators(self) -> list[int]:
        """In checked mode, the axes along which a step may not rely on another's seed."""
        is_checked = self.options.check_races and not self.options.as_tpu
        return [a for a in self.kernel.parallel_axes if is_checked and self.grid[a].size != 1]

    def _seeding_program(self) -> Access:
        self._seeder = self._seeder or self.state("the program that seeded", (), np.int32)
        return Access.whole(self._seeder)

    def _require_own_seed(self, axes: list[int]) -> None:
        seeder, own = self.load(self._seeding_program()), self.program_number(axes)
        self.report(
            self.apply(is_foreign, seeder, own),
            lambda place: RaceError(
                ref="the random number generator",
                detail=f"the program {place} draws from a seed that a parallel one has set",
                remedy='Call prng_seed in each program, or make the axis "arbitrary".',
            ),
        )

    def prng_random_bits(self, op: Op) -> list[Value]:
        if axes := self._axes_with_own_generators():
            self._require_own_seed(axes)
        state, bits = self.call(draw, self.load(self._state()), shape=op.result.shape)
        self.store(self._state(), state)
        return [bits]
