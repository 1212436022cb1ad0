"""Reads the custom calls of a lowered StableHLO module."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from ..core import compat
from ..core.dtypes import COMMON_DTYPES
from .ir import ArrayType

_RARE_DTYPES = [jnp.dtype(getattr(jnp, x)) for x in dir(jnp) if re.match("float[468]_|u?int2$", x)]


def walk(op: Any) -> Iterator[Any]:
    """An MLIR operation, and then every one inside it."""
    yield op
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from walk(inner.operation)


def custom_calls(module: Any) -> Iterator[tuple[str, Any]]:
    """Each custom call, after the name of its target."""
    for op in walk(module.operation):
        if op.name == "stablehlo.custom_call":
            yield op.attributes["call_target_name"].value, op


def array_types(values: Sequence[Any]) -> tuple[ArrayType, ...]:
    known = (*COMMON_DTYPES, *_RARE_DTYPES)
    dtypes = {str(compat.dtype_to_ir_type(dtype)): dtype for dtype in known}
    return tuple(ArrayType(tuple(x.type.shape), dtypes[str(x.type.element_type)]) for x in values)


def aliases_of(call: Any) -> dict[int, int]:
    """From the position of each aliased operand to that of its result."""
    from jaxlib.mlir.dialects import stablehlo

    has_aliases = "output_operand_aliases" in call.attributes
    declared = call.attributes["output_operand_aliases"] if has_aliases else ()
    return {
        alias.operand_index: (alias.output_tuple_indices or [0])[0]
        for alias in map(stablehlo.OutputOperandAlias, declared)
    }
