"""What a search looks for, and how it reports what it has found.

A search is a second run of a call, as plain JAX, with more outputs. `transforms/debugging/` makes
such calls, and `cpu/search/` lowers them.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from ..location import Location

# The `origin` of the outputs that a search adds. The first is the table of findings. The others
# hold the operands of each `checkify.check`, as they were when the first check failed.
FINDINGS = "findings"

Kind = Literal["nan", "inf", "either"]
VALUE_WORDS = {"nan": "NaN", "inf": "infinity", "either": "infinity or NaN"}


class Row(enum.IntEnum):
    """A row of the table of findings, which is (site, element, *grid point).

    Sites are counted from 1. In the row `CHECK`, checks are counted in their place.
    """

    CHECK = 0  # The first check that failed.
    REACHED = 1  # Where the first bad value that reaches a result came from.
    MADE = 2  # The first op that made a bad value from good ones.
    FLOAT_DIVISION = 3  # The first division by zero.
    INTEGER_DIVISION = 4


def is_bad(x: Any, *, kind: Kind) -> Any:
    return {"nan": jnp.isnan, "inf": jnp.isinf, "either": lambda x: ~jnp.isfinite(x)}[kind](x)


@dataclasses.dataclass(frozen=True)
class Site:
    """A place from which a bad value can come.

    Attributes:
        text: a sentence about it, in which ELEMENT and POINT stand for the details.
        shape: that of the array in which the element is counted.
    """

    text: str
    shape: tuple[int, ...]
    location: Location | None
    remedy: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """
    Attributes:
        follows: the values to follow back to their origin, if any.
        ends_in: which of those count once they are in a result.
        notes_ops: whether to find ops that make such values or divide by zero, whatever follows.
        checks: the `err_tree` of each `checkify.check` to record.
    """

    follows: Kind | None = None
    ends_in: Kind | None = None
    notes_ops: bool = False
    checks: tuple[Any, ...] = ()
    # Lowering adds to it, and so has done so before any finding is read.
    _sites: dict[Site, int] = dataclasses.field(default_factory=dict, repr=False)

    def number_of(self, site: Site) -> int:
        return self._sites.setdefault(site, len(self._sites) + 1)

    def read(self, finding: Sequence[int]) -> tuple[Site, str]:
        """The site that a row of the table names, and its sentence with the details put in."""
        number, element, *point = map(int, finding)
        site = list(self._sites)[number - 1]
        index = list(map(int, np.unravel_index(element, site.shape)))
        where = f"element {index}" if index else "the scalar"
        return site, site.text.replace("ELEMENT", where).replace(
            "POINT", f"grid point {tuple(point)}"
        )
