"""The part of a ref that an equation reads or writes, as far as its static indices tell."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core import compat
from ...core.dtypes import has_tangent

# The start and the end in each of a ref's first dimensions. It has all of any others.
Box = tuple[tuple[int, int], ...]
_OWN_ACCESSES = ("masked_load", "masked_swap", "atomic", "atomic_cas", "dma_start", "dma_wait")


class Touch(NamedTuple):
    """One use of a ref, which is the equation's operand at `position`.

    Attributes:
        replaces: whether a write certainly puts new contents in all of `box`.
        is_of_floats: whether the elements are floats, as the equation sees them.
        is_bitcast: whether it sees them through a bitcast view.
    """

    position: int
    box: Box
    replaces: bool
    is_of_floats: bool
    is_bitcast: bool


def touches(eqn: Any) -> tuple[Touch | None, Touch | None] | None:
    """What an access or a copy reads, and what it writes. None for any other equation."""
    name, params = eqn.primitive.name, eqn.params
    if not compat.is_built_in(eqn.primitive):
        return None
    if name in ("get", "swap", "addupdate"):
        transforms = params["tree"].unflatten(eqn.invars[1 if name == "get" else 2 :])
        touch = _touch(eqn, eqn.invars[0], transforms, replaces=name == "swap")
        return touch, None if name == "get" else touch
    if name not in _OWN_ACCESSES or "operand_tree" not in params:
        return None
    view, second, *rest = params["operand_tree"].unflatten(eqn.invars)
    touch = _touch(eqn, view.ref, view.transforms, name == "masked_swap" and rest[0] is None)
    if name.startswith("dma"):
        return touch, _touch(eqn, second.ref, second.transforms, not params.get("add"))
    return touch, None if name == "masked_load" else touch


def _touch(eqn: Any, ref: Any, transforms: Sequence[Any], replaces: bool) -> Touch:
    position = next(n for n, atom in enumerate(eqn.invars) if atom is ref)
    first = transforms[0] if transforms else None
    terms = first.indices if isinstance(first, compat.NDIndexer) else ()
    spans = list(map(_span, terms))
    box = [span or (0, size) for span, size in zip(spans, ref.aval.shape)]
    while box and box[-1] == (0, ref.aval.shape[len(box) - 1]):
        box.pop()
    is_exact = all(spans) and len(transforms) <= bool(terms)
    bitcasts = [x for x in transforms if isinstance(x, compat.BitcastTransform)]
    seen = bitcasts[-1] if bitcasts else ref.aval
    return Touch(position, tuple(box), replaces and is_exact, has_tangent(seen), bool(bitcasts))


def _span(term: Any) -> tuple[int, int] | None:
    """The positions that one term of an index selects, if they are static and adjacent."""
    is_slice = isinstance(term, compat.Slice)
    start, count = map(_static, (term.start, term.size) if is_slice else (term, 1))
    if start is None or count is None or start < 0 or (is_slice and term.stride != 1):
        return None
    return start, start + count


def _static(field: Any) -> int | None:
    if isinstance(field, compat.Literal) and not field.aval.shape:
        return int(field.val)
    return field if isinstance(field, int) else None
