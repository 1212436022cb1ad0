"""Reductions and scans."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...core.errors import MemoryLimitError
from ...lowering.expansions.reductions import FLOAT8_NAMES, identity, multiply_in_runs
from ...lowering.guards import only_if
from ...lowering.ir import Op
from ...lowering.ir.ops.reductions import COMBINERS
from .. import builder as b
from ..builder import Value
from ..module import Context
from .arithmetic import binary
from .registry import emitter, expansion, padded_bytes, reject, widen

_SCANS = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
_WARP = 32


def _combiner(name: str, dtype: np.dtype) -> b.Combine:
    return lambda left, right: [binary(name, dtype, left[0], right[0])]


@emitter(*COMBINERS)
def _reduce(context: Context, op: Op, x: Value) -> Value:
    name, dtype, axes = COMBINERS[op.name], op.result.dtype, op.params["axes"]
    x = b.fill_padding(x, op.operand.shape, axes, identity(name, dtype))
    for axis in sorted(axes, reverse=True):
        [x] = b.reduce([x], axis, _combiner(name, dtype))
    return x


def _lacks_room(op: Op, target: Any) -> str | None:
    """A long scan across the rows passes every element through shared memory."""
    shape, axis = op.result.shape, op.params["axis"]
    is_across_rows = shape[axis] > _WARP and math.prod(shape[axis + 1 :]) > _WARP
    return only_if(is_across_rows and padded_bytes(op.result) > target.shared_memory)


def _no_room(op: Op, target: Any) -> MemoryLimitError:
    return MemoryLimitError(
        target=target.label,
        limit=f"{target.shared_memory >> 10} KiB",
        memory="shared memory",
        needed=f"{padded_bytes(op.result) >> 10} KiB",
        detail=f"{op.name} of {op.result.type} along axis {op.params['axis']}",
        remedy="Use smaller blocks, or scan along the last axis.",
    )


reject(*_SCANS, guard=_lacks_room, error=_no_room)


@emitter(*_SCANS)
def _scan(context: Context, op: Op, x: Value) -> Value:
    name, dtype = _SCANS[op.name], op.result.dtype
    axis, reverse = op.params["axis"], op.params["reverse"]
    if reverse:  # Going forward, the garbage comes after every real element.
        x = b.fill_padding(x, op.result.shape, [axis], identity(name, dtype))
    return b.scan([x], axis, reverse, _combiner(name, dtype))[0]


expansion("reduce_prod", dtypes=FLOAT8_NAMES)(multiply_in_runs)
widen(*COMBINERS, *_SCANS, "argmax", "argmin")
