"""The widen action: an op in a wider dtype, with the narrow one's wrap-around and rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core import compat
from .importer import Importer
from .ir import ArrayType, Op, Trait, Value
from .table import Widen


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

    data = range(len(op.operands))[op.definition.data]
    operands = [
        importer.convert(x, wide) if position in data and x.dtype == narrow else x
        for position, x in enumerate(op.operands)
    ]
    # Some ops see the bits above a narrow value, which must be zeros, or copies of its top bit.
    if op.has(Trait.UNSIGNED) and signed:
        operands[0] = importer.apply(_zero_extend, operands[0], bits=bits)
    if op.name == "shift_right_arithmetic" and not signed:
        operands[0] = importer.apply(_sign_extend, operands[0], bits=bits)

    keeps_result = op.has(Trait.COMPARISON) or "index_dtype" in op.params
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
