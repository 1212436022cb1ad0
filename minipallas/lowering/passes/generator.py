"""The TPU's random number generator in software, for a target that has none.

Its state is a Threefry key, which starts as zeros. The CPU uses the same functions, and so draws
the same bits. Here the state is scratch, so a step that draws from another's seed depends on that
step as it would through any memory, and one that seeds the generator for itself depends on none.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..importer.kernel import whole_buffer
from ..ir import GeneratorOp, Kernel, Op, RefType, Value
from ..ir.indexing import Access
from ..rewriter import Rewriter


def _key(state: Any) -> Any:
    return jax.random.wrap_key_data(state, impl="threefry2x32")


def seeded(*words: Any) -> Any:
    """The state after `prng_seed`."""
    key = _key(jnp.zeros(2, np.uint32))
    for word in words:
        key = jax.random.fold_in(key, word.astype(np.uint32))
    return jax.random.key_data(key)


def draw(state: Any, *, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The next state, and the bits of `prng_random_bits`."""
    following, current = jax.random.split(_key(state))
    bits = jax.random.bits(current, shape, np.uint32)
    return jax.random.key_data(following), bits.astype(np.int32)


def uses_the_generator(kernel: Kernel) -> bool:
    return any(isinstance(op, GeneratorOp) for op in kernel.body.walk())


def lower_generator(kernel: Kernel, takes: Callable[[Op], bool] = lambda op: True) -> Kernel:
    """`takes` says which of the generator's ops are left to this pass."""
    return _Lowering(kernel, takes).run()


class _Lowering(Rewriter):
    def __init__(self, kernel: Kernel, takes: Callable[[Op], bool]) -> None:
        super().__init__(kernel)
        type_ = RefType((2,), np.dtype(np.uint32))
        self._buffer = whole_buffer("scratch", type_, "the random number generator", "")
        self._state, self._takes = Access.whole(self._buffer.ref), takes

    def run(self) -> Kernel:
        with self.region() as body:
            self._clear_at_the_first_step()
            self.rewrite_ops(self.kernel.body.ops)
        return self.kernel.replace(buffers=(*self.kernel.buffers, self._buffer), body=body)

    def _clear_at_the_first_step(self) -> None:
        """Each member of a batch has scratch of its own, and so a first step of its own."""
        is_first = self.constant(True, np.bool_)
        for axis in (number for number, axis in enumerate(self.grid) if not axis.batched):
            at_start = self.apply(lax.eq, self.grid_query("program_id", axis), 0)
            is_first = self.apply(lax.bitwise_and, is_first, at_start)
        with self.region() as otherwise:
            pass
        with self.region() as then:
            self.store(self._state, self.constant(0, np.uint32))
        self.add("cond", [is_first], (), regions=[otherwise, then])

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, GeneratorOp) or not self._takes(op):
            return self.copy(op, operands)
        if op.results:
            state, *bits = self.call(draw, self.load(self._state), shape=op.result.shape)
        else:
            state, *bits = self.call(seeded, *operands)
        self.store(self._state, state)
        return bits
