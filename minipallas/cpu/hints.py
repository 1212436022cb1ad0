"""Lowers promises, assertions and the TPU's generator, which need the host or a state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.errors import FailedCheckError
from ..lowering.ir import HintOp, Op, Value
from ..lowering.ir.indexing import Access
from ..lowering.table import is_deferred
from .instrument import Instrumenter, first_where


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


def _key(state: Any) -> Any:
    return jax.random.wrap_key_data(state, impl="threefry2x32")


def _seeded(*words: Any) -> Any:
    key = _key(jnp.zeros(2, np.uint32))
    for word in words:
        key = jax.random.fold_in(key, word.astype(np.uint32))
    return jax.random.key_data(key)


def _draw(state: Any, *, shape: tuple[int, ...]) -> tuple[Any, Any]:
    following, current = jax.random.split(_key(state))
    bits = jax.random.bits(current, shape, np.uint32)
    return jax.random.key_data(following), bits.astype(np.int32)


def failed_check(op: Op) -> Callable[..., FailedCheckError]:
    """Makes the error of a `debug_check`, from the words that say where it failed."""
    message = op.params["message"]
    return lambda place, *_: FailedCheckError(check="a debug_check", detail=f"{message}, {place}")


class HintLowering(Instrumenter):
    """Lowers each op that the table defers to "hints", by the method of the op's name."""

    _generator: Value | None = None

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
        if self.options.checked or op.params["enabled"]:
            self.report(self.apply(lax.bitwise_not, condition), failed_check(op))

    def _state(self) -> Access:
        self._generator = self._generator or self.state("the generator", (2,), np.uint32)
        return Access.whole(self._generator)

    def prng_seed(self, op: Op, *words: Value) -> None:
        self.store(self._state(), self.call(_seeded, *words)[0])

    def prng_random_bits(self, op: Op) -> list[Value]:
        state, bits = self.call(_draw, self.load(self._state()), shape=op.result.shape)
        self.store(self._state(), state)
        return [bits]
