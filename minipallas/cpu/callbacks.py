"""Lowers the ops that hand refs to Python: an eager step, and a callback such as a breakpoint.

It runs after the checks, so that looking at a ref is never taken for a fault of the kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.calls.eager import Alias
from ..core.calls.launch import EAGER_STEP
from ..lowering.analysis.footprints import block_start
from ..lowering.ir import ArrayType, Buffer, Op, Value
from ..lowering.ir.ops.memory import all_of
from ..lowering.table import is_deferred
from .eager.step import run_step
from .hints import GENERATOR
from .instrument import Instrumenter


def _boxes(*indices: Any, pairs: Sequence[tuple[Buffer, Buffer]]) -> Any:
    """For each pair and each of its blocks, the start and the size along each dimension.

    Dimensions that `vmap` added are left out, and ones of size 1 make up the greatest rank.
    """
    rank = max((len(output.block) for _, output in pairs), default=0)
    boxes, given = [], iter(indices)
    for pair in pairs:
        for buffer in pair:
            spans = [(block_start(dim, next(given)), dim.block_size) for dim in buffer.block]
            spans = [x for dim, x in enumerate(spans) if dim not in pair[1].batch_dims]
            boxes += [*spans, *[(0, 1)] * (rank - len(spans))]
    return jnp.array(boxes, np.int32).reshape(len(pairs), 2, rank, 2).swapaxes(-1, -2)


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
        step.closure.settle()

        def run(link: Any, *arrays: np.ndarray) -> list[np.ndarray]:
            return run_step(step, raises_checks, warned, *arrays)

        known = (x.ref for x in self.kernel.with_role("scratch") if x.ref.name == GENERATOR)
        generator = next(known, None) or self.state(GENERATOR, (2,), np.uint32)
        refs = [x for x in given if x.is_ref]
        types = [ArrayType(x.shape, dtype) for x in refs for dtype in (x.dtype, np.dtype(bool))]
        operands = [place, self._aliased_blocks(step.aliases, given)]
        operands += self._contents([generator, *given])
        state, *written = self.host(run, operands, [operands[2].type, *types])
        self.store(all_of(generator), state)
        # Even a store that is masked off would make an input one memory with its alias.
        unwritten = {given[x.source] for x in step.aliases if x.is_one_memory is False}
        for ref, contents, is_new in zip(refs, written[::2], written[1::2]):
            if ref not in unwritten:
                self.store(all_of(ref).replace(mask=is_new), contents)

    def _aliased_blocks(self, aliases: Sequence[Alias], given: Sequence[Value]) -> Value:
        buffers = self._buffers
        pairs = [(buffers[given[x.source].root], buffers[given[x.result].root]) for x in aliases]
        indices: list[Value] = []
        for buffer in (x for pair in pairs for x in pair):
            self.rewrite_ops(buffer.index_map.ops)
            indices += self.lookup(buffer.index_map.results)
        return self.apply(lambda *indices: _boxes(*indices, pairs=pairs), *indices)
