"""Checks of indices and promises, and the other ops that need a word with the host or a state."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.errors import FailedCheckError, MinipallasError, OutOfBoundsError
from ..lowering.index_maps import last_block_index
from ..lowering.indexing import ACCESS_OPS, Access
from ..lowering.ir import Buffer, Op, Value
from ..lowering.ranges import bounds_of
from .flatten import validity
from .instrument import Instrumenter, first_where, index_text, whole

HINT_OPS = frozenset({"multiple_of", "debug_check", "delay", "prng_seed", "prng_random_bits"})


def _breaks_promise(x: Any, *, factor: int) -> Any:
    """Of a run of consecutive integers, only the first is promised to be a multiple."""
    wrong = x % factor != 0
    if not x.ndim:
        return wrong
    continues = (x == jnp.roll(x, 1, -1) + 1) & (jnp.arange(x.shape[-1]) > 0)
    return wrong & ~continues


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


def _outside(index: Any, *, limit: int) -> Any:
    return (index < 0) | (index > limit)


class HintLowering(Instrumenter):
    _generator: Value | None = None

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name not in HINT_OPS:
            return self.copy(op, operands)
        return getattr(self, op.name)(op, *operands) or ()

    def delay(self, op: Op, nanoseconds: Value) -> None:
        pass

    def multiple_of(self, op: Op, x: Value) -> list[Value]:
        factor = op.params["values"][-1] if op.params["values"] else 1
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

    def debug_check(self, op: Op, condition: Value) -> None:
        if self.options.checked or op.params["enabled"]:
            message = op.params["message"]
            self.report(
                self.apply(lax.bitwise_not, condition),
                lambda place: FailedCheckError(check="a debug_check", detail=f"{message}, {place}"),
            )

    def _state(self) -> Access:
        self._generator = self._generator or self.state("the generator", (2,), np.uint32)
        return whole(self._generator)

    def prng_seed(self, op: Op, *words: Value) -> None:
        self.store(self._state(), self.call(_seeded, *words)[0])

    def prng_random_bits(self, op: Op) -> list[Value]:
        state, bits = self.call(_draw, self.load(self._state()), shape=op.result.shape)
        self.store(self._state(), state)
        return [bits]


class BoundsChecks(Instrumenter):
    def before_step(self) -> None:
        if self.options.recorder is not None:
            self._record_step(self.options.recorder)
        for buffer in self.kernel.with_role("output", *["input"] * self.options.check_reads):
            self.rewrite_ops(buffer.index_map.ops)
            self.location = buffer.location
            for dimension, index in enumerate(self.lookup(buffer.index_map.results)):
                self._check_block(buffer, dimension, index)

    def _record_step(self, recorder: Any) -> None:
        takes_token = len(inspect.signature(recorder).parameters) > 2

        def record(core: np.ndarray, *point: np.ndarray) -> None:
            recorder(*[None] * takes_token, tuple(map(np.int32, point)), np.int32(core))

        self.host(record, [self.core(), *self.grid_point()])

    def _check_block(self, buffer: Buffer, dimension: int, index: Value) -> None:
        size = buffer.array.shape[dimension]
        if not size:
            return
        limit = last_block_index(buffer.block[dimension], size)
        if bounds_of(index)[0] >= 0 and bounds_of(index)[1] <= limit:
            return

        def error(place: str, value: Any) -> MinipallasError:
            return OutOfBoundsError(
                access=f"the index_map's block index {value} {place}",
                ref=buffer.label,
                detail=f"the last index in dimension {dimension} is {limit}",
                remedy="Keep the index in range, for example with jnp.clip.",
            )

        self.report(self.apply(_outside, index, limit=limit), error, lambda: [index])

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name in ACCESS_OPS and (self.options.check_reads or op.name != "load"):
            access = Access.unpack(operands, op.params)
            self._check(access, op.params.get("what", f"the {op.name}"))
            for view in access.ref.views:
                if view.name == "ref_index":
                    self._check(Access.of(view), "the view")
        return self.copy(op, operands)

    def _check(self, access: Access, what: str) -> None:
        valid = validity(self, access.index, self.options.reach(access.ref))
        if valid is None or not valid.size:
            return
        wrong = self.apply(lax.bitwise_not, valid)
        if access.mask is not None:
            wrong = self.apply(lax.bitwise_and, wrong, access.mask)
        name, shape = access.ref.root.name, access.ref.shape

        def error(place: str, *position: Any) -> MinipallasError:
            return OutOfBoundsError(
                access=f"{what} at {index_text(position)}",
                ref=name,
                detail=f"its shape is {shape}, {place}",
                remedy="Mask the access, or keep the index in range.",
            )

        self.report(wrong, error, lambda: self.first_position(wrong, access.index))
