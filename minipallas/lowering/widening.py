"""The widen action: an op in a wider dtype, with the narrow one's wrap-around and rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import compat
from .importer import Importer
from .ir import ArrayType, Op, Value
from .table import Widen

# These see the bits above a narrow value, which must be zeros, or copies of its top bit.
_ZERO_EXTENDED = frozenset({"shift_right_logical", "population_count", "clz"})
_SIGN_EXTENDED = frozenset({"shift_right_arithmetic"})
# After the first, the operands of these are indices, which keep their dtype.
_DATA_OPERANDS = {"dynamic_slice": (0,), "dynamic_update_slice": (0, 1), "gather": (0,)}


def _zero_extend(x: Any, *, bits: int) -> Any:
    return x & ((1 << bits) - 1)


def _sign_extend(x: Any, *, bits: int) -> Any:
    sign = 1 << (bits - 1)
    return (x ^ sign) - sign


def widen_op(importer: Importer, op: Op, action: Widen) -> Sequence[Value]:
    narrow = op.dtype
    assert narrow is not None
    wide = action.wider(narrow)
    assert wide is not None
    bits = compat.itemsize_bits(narrow)
    signed = jnp.issubdtype(narrow, jnp.signedinteger)

    def is_data(position: int, value: Value) -> bool:
        if op.name == "select_n":
            return position > 0
        if op.name.startswith("scatter"):
            return position != 1
        return value.dtype == narrow and position in _DATA_OPERANDS.get(op.name, (position,))

    operands = [
        importer.convert(x, wide) if is_data(i, x) else x for i, x in enumerate(op.operands)
    ]
    if op.name in _ZERO_EXTENDED and signed:
        operands[0] = importer.apply(_zero_extend, operands[0], bits=bits)
    if op.name in _SIGN_EXTENDED and not signed:
        operands[0] = importer.apply(_sign_extend, operands[0], bits=bits)

    keeps_result = op.name in ("eq", "ne", "lt", "le", "gt", "ge", "argmax", "argmin")
    types = [
        ArrayType(x.shape, wide) if x.dtype == narrow and not keeps_result else x.type
        for x in op.results
    ]
    params = {
        key: wide if isinstance(value, np.dtype) and value == narrow and not keeps_result else value
        for key, value in op.params.items()
    }
    results = list(importer.add(op.name, operands, types, params, primitive=op.primitive))
    if op.name == "clz":
        results[0] = importer.apply(lax.sub, results[0], compat.itemsize_bits(wide) - bits)
    if op.name == "not" and narrow == np.bool_:
        results[0] = importer.apply(lax.bitwise_and, results[0], 1)
    return [importer.convert(new, old.dtype) for new, old in zip(results, op.results)]
