"""Runs an op by the meaning that a user has given it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core.errors import RuleResultError
from ..failures import failure_summary
from ..simulated import MEANINGS
from .bits import bit_width, is_float, signed
from .parsing import Op
from .values import Tensor, merge_poison


def taught_step(name: str, op: Op, target: str) -> Any:
    def step(frame: Any, *operands: Tensor) -> list[Tensor]:
        meaning = MEANINGS[name]
        try:
            results = meaning.fn(*map(_array, operands), **meaning.arguments(op.attributes))
            pairs = zip(
                results if isinstance(results, tuple) else [results], op.result_types, strict=True
            )
            arrays = [np.broadcast_to(np.asarray(x).astype(t.dtype), t.shape) for x, t in pairs]
        except Exception as failure:
            raise RuleResultError(
                rule="given to simulate",
                op=name,
                target=f"the {target} simulator",
                problem=failure_summary(failure),
                remedy="It takes the op's operands as NumPy arrays, and returns its results.",
                location=op.location,
            ) from failure
        return [Tensor(array, _poison(operands, array.shape)) for array in arrays]

    return step


def _array(operand: Tensor) -> np.ndarray:
    data = operand.data
    return data if is_float(data.dtype) or bit_width(data.dtype) == 1 else signed(data)


def _poison(operands: tuple[Tensor, ...], shape: tuple[int, ...]) -> np.ndarray | None:
    """An op that keeps its shape is taken to work element by element."""
    found = [x.poison for x in operands if x.poison is not None]
    return merge_poison(*(x if x.shape == shape else np.full(shape, x.max()) for x in found))
