"""Which dtypes a target has, and in which of them it does each op natively."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.errors import ArgumentError
from .op_names import require_known_op

DTypes = frozenset[np.dtype]


def dtype_set(dtypes: Any) -> DTypes:
    """From one dtype, several, or their names separated by spaces."""
    if isinstance(dtypes, str):
        dtypes = dtypes.split()
    elif not isinstance(dtypes, Iterable) or isinstance(dtypes, type):
        dtypes = [dtypes]
    try:
        return frozenset(map(jnp.dtype, dtypes))
    except TypeError as failure:
        problem = f"holds something that is no dtype ({failure})"
        raise ArgumentError(function="lowering", argument="dtypes", problem=problem) from None


@dataclasses.dataclass(frozen=True, eq=False)
class CapabilityMatrix:
    """The ops that a chip has natively, and in which dtypes. Tests hold it to the compiler.

    Attributes:
        dtypes: those that a value may have at all. None means every dtype.
        rows: the native dtypes of each row. A row is named after an op, with a qualifier where
            one op needs several, as in "add (scalar)".
        compiled: False if no vendor compiler has confirmed these cells.
    """

    dtypes: DTypes | None
    rows: Mapping[str, DTypes]
    compiled: bool = True

    def holds(self, dtype: np.dtype) -> bool:
        return self.dtypes is None or dtype in self.dtypes

    def supports(self, row: str, dtype: Any) -> bool:
        return dtype in self.rows.get(row, ())

    def adding(self, row: str, dtypes: Any) -> CapabilityMatrix:
        """A copy in which `row` is also native in `dtypes`."""
        require_known_op(row.partition(" ")[0], "adding", "row")
        added = self.rows.get(row, frozenset()) | dtype_set(dtypes)
        return dataclasses.replace(self, rows={**self.rows, row: added}, compiled=False)

    def removing(self, op: str, dtypes: Any = None) -> CapabilityMatrix:
        """A copy in which no row of `op` is native in `dtypes`, or in any by default."""
        require_known_op(op.partition(" ")[0], "removing", "op")
        rows = dict(self.rows)
        for row, native in self.rows.items():
            if op in (row, row.partition(" ")[0]):
                rows[row] = frozenset() if dtypes is None else native - dtype_set(dtypes)
        return dataclasses.replace(self, rows=rows)
