"""What an access may do, whatever chain of views it goes through."""

from __future__ import annotations

from ..ir import RefIndexOp, RefPadOp
from ..ir.indexing import Access, Gather, Index
from .forms import Forms
from .integers import stays_inside
from .linear import Lane


def selections(access: Access) -> list[Access]:
    """The access itself, and then that of each indexed view between it and its root."""
    return [access, *(view.access for view in access.ref.views if isinstance(view, RefIndexOp))]


def axes_that_may_leave(access: Access) -> list[int]:
    """The dimensions in which its own index is not proved to stay inside its ref."""
    dims = enumerate(zip(access.index.dims, access.ref.shape))
    return [axis for axis, (dim, size) in dims if size is None or not stays_inside(dim, size)]


def view_may_leave(access: Access) -> bool:
    """Whether one of its views may show elements that lie outside that view's parent."""
    is_padded = any(isinstance(view, RefPadOp) for view in access.ref.views)
    return is_padded or any(map(axes_that_may_leave, selections(access)[1:]))


def may_repeat(forms: Forms, access: Access) -> bool:
    """Whether an access may name one element of its root twice."""
    return any(_index_may_repeat(forms, each.index) for each in selections(access))


def _index_may_repeat(forms: Forms, index: Index) -> bool:
    """Index arrays repeat nothing if each lane is a digit of one of them, as in `8 * i + j`."""
    told_apart: set[int] = set()
    for dim in (dim for dim in index.dims if isinstance(dim, Gather)):
        terms = [
            (abs(x), atom) for atom, x in forms.of(dim.indices).terms.items() if atom.per_element
        ]
        reach, lanes = 0, []
        for factor, atom in sorted(terms, key=lambda term: term[0]):
            if not isinstance(atom, Lane) or factor <= reach:
                break
            reach += factor * atom.bounds[1]
            lanes.append(atom.number)
        else:
            told_apart.update(lanes)
    return any(size > 1 and axis not in told_apart for axis, size in enumerate(index.array_shape))
