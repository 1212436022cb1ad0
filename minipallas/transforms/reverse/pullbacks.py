"""The pullback of one op on values, which is JAX's own."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax import lax

from ...core.language.grid import GridAxis, tracing_grid
from ...lowering.importer.walker import Traced, trace
from ...lowering.ir import Op, TileOp, Type
from ..export import evaluate
from ..forward.rules import vjp_by
from .custom import custom_of


def pullback(op: Op, varied: Sequence[int], seeded: Sequence[int]) -> Traced:
    """From the operands and the cotangents of `seeded` results, those of the `varied` operands.

    It raises what JAX does if the op has no derivative.
    """
    types = tuple(x.type for x in (*op.operands, *(op.results[n] for n in seeded)))
    return _traced(_Meaning(op), types, tuple(varied), tuple(seeded))


def forward_pass(op: Op, varied: Sequence[int]) -> Traced:
    """What a `custom` op computes while its operands at the positions `varied` have tangents."""
    custom = op.params["function"]

    def results(*arrays: Any) -> Any:
        return vjp_by(custom.apply, arrays, varied)[0] if varied else custom.apply(*arrays)

    with tracing_grid(tuple(map(GridAxis, custom.sizes))):
        return trace(results, [operand.type for operand in op.operands])


class _Meaning:
    """An op, which equals any other that is known to compute the same."""

    def __init__(self, op: Op) -> None:
        self.op = Op.make(op.name, (), (), op.params, primitive=op.primitive)
        self._key: Hashable = op.primitive, tuple(op.params.items())
        try:
            hash(self._key)
        except TypeError:
            self._key = object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Meaning) and self._key == other._key


@functools.lru_cache(maxsize=512)
def _traced(
    meaning: _Meaning, types: tuple[Type, ...], varied: tuple[int, ...], seeded: tuple[int, ...]
) -> Traced:
    op, count = meaning.op, len(types) - len(seeded)
    custom = custom_of(op)
    function: Callable[..., list[Any]] = custom.apply if custom else lambda *xs: evaluate(op, xs)
    if isinstance(op, TileOp) and all(op.params["reps"]):
        function = functools.partial(_tile, **op.params)

    def seeded_results(*arrays: Any) -> list[Any]:
        results = function(*arrays)
        return [results[n] for n in seeded]

    def pull(*arrays: Any) -> Any:
        return vjp_by(seeded_results, arrays[:count], varied)[1](list(arrays[count:]))

    with tracing_grid(tuple(map(GridAxis, custom.sizes)) if custom else ()):
        return trace(pull, types)


def _tile(x: Any, *, reps: Sequence[int]) -> list[Any]:
    """A tile whose pullback adds slices. JAX's reshapes, which a TPU does slowly or not at all."""
    for axis, count in enumerate(reps):
        x = lax.concatenate([x] * count, axis)
    return [x]
