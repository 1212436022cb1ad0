"""What the rule for a matrix product hands to the loops that compute it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..arrays import Array
from ..assembly import Reg
from ..emitter import Emitter
from ..windows import Window


@dataclasses.dataclass
class Product:
    """A product of stacks of matrices. `lhs` lies plainly in memory, and `rhs` is any recipe."""

    context: Emitter
    lhs: Array
    rhs: Array
    result: Window
    multiply_add: Callable[[Reg, Reg, Reg], Reg]
