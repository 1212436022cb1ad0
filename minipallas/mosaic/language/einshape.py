"""Reshapes and transpositions, written as an equation."""

from __future__ import annotations

import math
import re
from typing import NoReturn

import jax

from ...core.errors import ArgumentError


def einshape(
    equation: str, x: jax.Array, assert_is_tile_preserving: bool = False, **sizes: int
) -> jax.Array:
    """Rearranges `x`: "a(bc)->bac" splits the second axis and moves its major part first.

    `sizes` gives all but one of the parts of each axis that is split. No layout is promised, so
    `assert_is_tile_preserving` has no effect.

    Args:
        equation: the axes before and after, with a letter for each part.
    """

    def refuse(problem: str) -> NoReturn:
        raise ArgumentError(function="pltpu.einshape", argument=repr(equation), problem=problem)

    side = r"((?:\w|\(\w+\))*)"
    if not (sides := re.fullmatch(f"{side}->{side}", equation.replace(" ", ""))):
        refuse('is not of the form "a(bc)->bac"')
    before, after = (
        [group.strip("()") for group in re.findall(r"\w|\(\w+\)", text)] for text in sides.groups()
    )
    names = "".join(before)
    if len(set(names)) != len(names) or sorted(names) != sorted("".join(after)):
        refuse("must name each axis once on each side")
    if len(before) != x.ndim:
        refuse(f"describes {len(before)} dimensions, but x has the shape {x.shape}")
    for group, extent in zip(before, x.shape):
        unknown = [name for name in group if name not in sizes]
        if len(unknown) > 1:
            refuse(f"needs the sizes of all but one of {', '.join(unknown)}")
        known = math.prod(sizes.get(name, 1) for name in group)
        sizes |= dict.fromkeys(unknown, extent // max(known, 1))
        if math.prod(sizes[name] for name in group) != extent:
            refuse(f"cannot split a dimension of {extent} as ({group}) with these sizes")
    x = x.reshape([sizes[name] for name in names])
    x = x.transpose([names.index(name) for name in "".join(after)])
    return x.reshape([math.prod(sizes[name] for name in group) for group in after])
