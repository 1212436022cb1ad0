"""Kernel refs and their views: JAX's own, with NumPy's full indexing and direct errors."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import compat
from ..errors import ArgumentError, IndexingError


class KernelRef(compat.AbstractRef):
    """The type of a ref that a kernel is given."""

    __slots__ = ()

    def update(self, inner_aval: Any = None, memory_space: Any = None, kind: Any = None) -> Any:
        updated = super().update(inner_aval, memory_space, kind)
        return KernelRef(updated.inner_aval, updated.memory_space, updated.kind)

    def to_tangent_aval(self) -> Any:
        tangent = super().to_tangent_aval()
        return KernelRef(tangent.inner_aval, tangent.memory_space, tangent.kind)

    def _plain(self) -> Any:
        return compat.AbstractRef(self.inner_aval, self.memory_space, self.kind)

    # JAX rebuilds plain AbstractRefs in places, and then compares them with these.
    def __eq__(self, other: object) -> bool:
        return self._plain() == (other._plain() if isinstance(other, KernelRef) else other)

    def __hash__(self) -> int:
        return hash(self._plain())

    def _getitem(self, tracer: Any, index: Any) -> Any:
        return View(tracer, ())[index]

    def _setitem(self, tracer: Any, index: Any, value: Any) -> None:
        View(tracer, ())[index] = value

    at = compat.aval_property(lambda tracer: View(tracer, ()).at)
    T = compat.aval_property(lambda tracer: View(tracer, ()).T)
    bitcast = compat.aval_method(lambda tracer, dtype: View(tracer, ()).bitcast(dtype))
    reshape = compat.aval_method(lambda tracer, *shape: View(tracer, ()).reshape(*shape))
    get = compat.aval_method(lambda tracer, idx=(): View(tracer, ()).get(idx))
    set = compat.aval_method(lambda tracer, value, idx=(): View(tracer, ()).set(value, idx))
    swap = compat.aval_method(lambda tracer, value, idx=(): View(tracer, ()).swap(value, idx))


def _not_loaded(aval: Any, ref: Any, *_: Any) -> Any:
    raise ArgumentError(
        function="arithmetic",
        argument="an operand",
        problem=f"is {describe(ref)}, not an array",
        remedy="Load it first: ref[...].",
    )


# A tracer looks its operators up on its type, under these names.
for _operator in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split():
    for _name in (f"_{_operator}", f"_r{_operator}"):
        setattr(KernelRef, _name, _not_loaded)
for _operator in ("neg", "abs", "invert", "lt", "le", "gt", "ge"):
    setattr(KernelRef, f"_{_operator}", _not_loaded)


class View(compat.TransformedRef):
    """A ref seen through indexers, reshapes and bitcasts."""

    @property
    def at(self) -> _At:
        return _At(self)

    def bitcast(self, dtype: Any) -> View:
        require_static_size(self, "bitcast")
        if len(self.shape) < 2:
            raise IndexingError(
                ref=describe(self),
                problem="a bitcast view needs two dimensions, as it packs rows",
                remedy="Take ref.reshape(1, ref.size) first, or bitcast the loaded value.",
            )
        return as_view(super().bitcast(dtype))

    def reshape(self, *shape: Any) -> View:
        require_static_size(self, "reshaped")
        if len(shape) == 1 and isinstance(shape[0], list):
            shape = tuple(shape[0])
        return as_view(super().reshape(*shape))

    def transpose(self, permutation: Sequence[int]) -> View:
        require_static_size(self, "transposed")
        return as_view(super().transpose(permutation))

    def get(self, idx: Any = ()) -> Any:
        self._require_static_part(idx)
        return super().get(idx)

    def set(self, value: Any, idx: Any = ()) -> None:
        self._require_static_part(idx)
        super().set(value, idx)

    def swap(self, value: Any, idx: Any = ()) -> Any:
        self._require_static_part(idx)
        return super().swap(value, idx)

    def _require_static_part(self, index: Any) -> None:
        terms = index if isinstance(index, tuple) else (index,)
        sizes = (term.size for term in terms if isinstance(term, compat.Slice))
        is_computed = any(isinstance(size, compat.Tracer) for size in sizes)
        require_static_size(self.at[index] if is_computed else self)

    def __getitem__(self, index: Any) -> Any:
        selection = _Selection.parse(self, index)
        require_static_size(selection.view)
        return selection.after_read(jax.ref.get(selection.view))

    def __setitem__(self, index: Any, value: Any) -> None:
        selection = _Selection.parse(self, index)
        require_static_size(selection.view)
        jax.ref.set(selection.view, None, selection.before_write(value))


compat.register_ref_subclasses(KernelRef, View)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Indices:
    """The positions from which a DMA gathers rows, or to which it scatters them.

    Attributes:
        values: a vector of integers, or a ref of one.
        ignored_value: a position that stands for a row which is not to be copied.
    """

    values: Any
    ignored_value: int | None = dataclasses.field(default=None, metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class IndirectView:
    """`view.at[indices, *rest]`, for a DMA, which reads the indices only when it starts."""

    view: View
    indices: Indices
    rest: tuple[Any, ...]

    def __repr__(self) -> str:
        return "a view whose positions are in a ref, which only a DMA takes"


@dataclasses.dataclass(frozen=True)
class _At:
    view: View

    def __getitem__(self, index: Any) -> Any:
        terms = index if isinstance(index, tuple) else (index,)
        for position, term in enumerate(terms):
            if is_ref(term) or isinstance(term, Indices):
                indices = term if isinstance(term, Indices) else Indices(term)
                return IndirectView(self._before(terms[:position]), indices, terms[position + 1 :])
        return self._view(index)

    def _before(self, terms: tuple[Any, ...]) -> View:
        """The view in which the dimension that follows `terms` is the first."""
        view = self._view(terms) if terms else self.view
        if view.ndim != self.view.ndim - len(terms):
            raise IndexingError(
                ref=describe(self.view),
                problem="positions from a ref can only follow single integers in an index",
                remedy="Load them first: index[...].",
            )
        return view

    def _view(self, index: Any) -> View:
        selection = _Selection.parse(self.view, index)
        if selection.reversed_axes or selection.new_axes:
            raise IndexingError(
                ref=describe(self.view),
                problem="a view cannot have a negative step or a None in its index",
                remedy="Read with ref[...] instead of ref.at[...], or rearrange the loaded value.",
            )
        return selection.view


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class PadTransform:
    """Extends a view, at the high end of each axis, into the memory that pads it."""

    shape: tuple[int, ...]

    def transform_type(self, aval: Any) -> Any:
        if isinstance(aval, compat.AbstractRef):
            return aval.update(inner_aval=self.transform_type(aval.inner_aval))
        return aval.update(shape=self.shape)

    def pretty_print(self, context: Any) -> Any:
        return compat.ReshapeTransform(self.shape).pretty_print(context)


def pad_ref(ref: Any, shape: Sequence[int]) -> View:
    """A view of `ref` with the larger `shape`. The added elements are padding."""
    view = as_view(ref, "pad_ref")
    if len(shape) != view.ndim or any(new < old for new, old in zip(shape, view.shape)):
        problem = f"is {tuple(shape)}, which does not enclose the ref's {view.shape}"
        raise ArgumentError(function="pad_ref", argument="shape", problem=problem)
    return View(view.ref, (*view.transforms, PadTransform(tuple(shape))))


def is_ref(value: Any) -> bool:
    return isinstance(value, compat.TransformedRef | jax.Ref)


def as_view(ref: Any, function: str = "indexing", argument: str = "ref") -> View:
    if isinstance(ref, compat.TransformedRef):
        return View(ref.ref, tuple(ref.transforms))
    if is_ref(ref):
        return View(ref, ())
    raise ArgumentError(
        function=function,
        argument=argument,
        problem=f"must be a ref, not {'an array' if isinstance(ref, jax.Array) else repr(ref)}",
        remedy="Pass ref or ref.at[index]; ref[index] has already loaded the value.",
    )


def require_static_size(view: View, how: str | None = None) -> None:
    """Refuses to load or store a view of traced size, or to do what `how` says to it."""
    if any(isinstance(size, compat.Tracer) for size in view.shape):
        remedy = "Take the slice of computed size last." if how else "Use a static size and a mask."
        raise IndexingError(
            ref=describe(view),
            problem=f"a slice of computed size cannot be {how or 'loaded or stored'}",
            remedy=f"{remedy} Only a DMA takes a computed size.",
        )


def describe(view: Any) -> str:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in view.shape)
    return f"a ref of {view.dtype}[{sizes}]"


@dataclasses.dataclass(frozen=True)
class _Selection:
    """An index, split into a view and what only a loaded value can do."""

    view: View
    reversed_axes: tuple[int, ...] = ()
    new_axes: tuple[int, ...] = ()

    @classmethod
    def parse(cls, view: View, index: Any) -> _Selection:
        if index is ...:
            return cls(view)
        require_static_size(view, "indexed again")
        if isinstance(index, compat.NDIndexer):
            index = index.indices
        written = index if isinstance(index, tuple) else (index,)
        terms = _expand_ellipsis(view, written)
        sizes = iter(view.shape)
        parsed = [None if term is None else _parse_term(view, term, next(sizes)) for term in terms]
        indexer = _build_indexer(view, [term for term in parsed if term is not None])
        selected = View(view.ref, (*view.transforms, indexer)) if view.ndim else view
        backwards = [isinstance(t, slice) and (t.step or 1) < 0 for t in terms]
        if not any(backwards) and len(terms) == view.ndim:
            return cls(selected)
        if indexer.int_indexer_shape and len(terms) > view.ndim:
            raise IndexingError(
                ref=describe(view),
                problem="None cannot be combined with an integer array",
                remedy="Add the axis to the loaded value.",
            )
        axes = _result_axes(parsed, len(indexer.int_indexer_shape))
        return cls(
            selected,
            reversed_axes=tuple(axis for axis, flip in zip(axes, backwards) if flip),
            new_axes=tuple(axis for axis, term in zip(axes, parsed) if term is None),
        )

    def after_read(self, value: Any) -> Any:
        if self.new_axes:
            value = jnp.expand_dims(value, self.new_axes)
        return jnp.flip(value, self.reversed_axes) if self.reversed_axes else value

    def before_write(self, value: Any) -> Any:
        if isinstance(value, compat.TransformedRef):
            value = value.ref  # JAX has a clear error for storing a ref, but none for a view.
        if self.reversed_axes:
            value = jnp.flip(value, self.reversed_axes)
        if self.new_axes:
            value = jnp.squeeze(value, self.new_axes)
        if type(value) in (bool, int, float):
            kind = jnp.result_type(value, self.view.dtype)
            value = jnp.full(self.view.shape, value, kind)
        return value


def _expand_ellipsis(view: View, terms: tuple[Any, ...]) -> list[Any]:
    ellipses = [position for position, term in enumerate(terms) if term is ...]
    count = sum(term is not None and term is not ... for term in terms)
    if len(ellipses) > 1:
        raise IndexingError(ref=describe(view), problem="the index has more than one ellipsis")
    if count > view.ndim:
        problem = f"it has {view.ndim} dimensions, and the index has {count}"
        raise IndexingError(ref=describe(view), problem=problem)
    at = ellipses[0] if ellipses else len(terms)
    return [*terms[:at], *[slice(None)] * (view.ndim - count), *terms[at + 1 :]]


def _parse_term(view: View, term: Any, size: Any) -> Any:
    """Returns a `Slice` with a positive stride, an int, or an integer array."""
    if isinstance(term, slice):
        return _parse_slice(view, term, size)
    if isinstance(term, compat.Slice):
        start, length = (_integer(view, part) for part in (term.start, term.size))
        if np.ndim(start) or np.ndim(length) or (isinstance(length, int) and length < 0):
            problem = "pl.ds takes a scalar start and a scalar size of at least 0"
            raise IndexingError(ref=describe(view), problem=problem)
        return compat.Slice(start, length, term.stride)
    return _integer(view, np.asarray(term) if isinstance(term, list) else term)


def _parse_slice(view: View, term: slice, size: Any) -> Any:
    parts = [None if p is None else _integer(view, p) for p in (term.start, term.stop, term.step)]
    if not isinstance(size, int) and parts == [None] * 3:
        return compat.Slice(0, size)
    if not all(isinstance(part, int | None) for part in (*parts, size)) or parts[2] == 0:
        raise IndexingError(
            ref=describe(view),
            problem="a slice needs static bounds and a static step other than 0",
            remedy="Use pl.ds(start, size) for a start that is computed in the kernel.",
        )
    picked = range(size)[slice(*parts)]
    if picked.step < 0:
        picked = picked[::-1]
    return compat.Slice(picked.start if picked else 0, len(picked), picked.step)


def _integer(view: View, term: Any) -> Any:
    if is_ref(term):
        raise IndexingError(
            ref=describe(view), problem="the index is a ref", remedy="Load it first: index[...]."
        )
    if not isinstance(term, bool | int | float | np.generic | np.ndarray | jax.Array):
        problem = f"a {type(term).__name__} is not an index"
        raise IndexingError(ref=describe(view), problem=problem)
    dtype = jnp.result_type(term)
    if not jnp.issubdtype(dtype, jnp.integer):
        raise IndexingError(
            ref=describe(view),
            problem=f"an index must be an integer, and this one is {dtype}",
            remedy="Use jnp.where, or mask= in load and store."
            if dtype == np.bool_
            else "Convert it with .astype(jnp.int32), or divide with // instead of /.",
        )
    concrete_scalar = not isinstance(term, compat.Tracer) and not np.ndim(term)
    return operator.index(term) if concrete_scalar else term  # type: ignore[arg-type]


def _build_indexer(view: View, terms: list[Any]) -> Any:
    shapes = [np.shape(term) for term in terms if not isinstance(term, compat.Slice)]
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        problem = f"index arrays of shapes {shapes} do not broadcast together"
        raise IndexingError(ref=describe(view), problem=problem) from None
    if shape:
        terms = [t if isinstance(t, compat.Slice) else jnp.broadcast_to(t, shape) for t in terms]
    return compat.NDIndexer(tuple(terms), tuple(view.shape), shape)


def array_position(is_slice: Sequence[bool]) -> int:
    """NumPy's rule for the result axis at which the axes of index arrays go."""
    positions = [position for position, sliced in enumerate(is_slice) if not sliced]
    adjacent = positions and positions[-1] - positions[0] == len(positions) - 1
    return positions[0] if adjacent else 0


def _result_axes(terms: list[Any], array_rank: int) -> list[int]:
    """The result axis of each slice and each None. The entries of other terms mean nothing."""
    keeps_axis = [term is None or isinstance(term, compat.Slice) for term in terms]
    arrays_at = array_position(keeps_axis)
    before = np.cumsum([0, *keeps_axis[:-1]])
    return [int(count) + (array_rank if count >= arrays_at else 0) for count in before]
