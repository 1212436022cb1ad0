"""Normalised indices, and the operands of the ops that access a ref."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# In these three classes a field is a Python int if it is static. Otherwise it is an operand: an IR
# value, a tracer or an MLIR value, as the case may be. Negative indices have been wrapped. Static
# ones are in bounds unless the access is masked. Each selects within `extent` from its `start`.


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    """One position; the dimension is dropped."""

    index: Any

    @property
    def start(self) -> Any:
        return self.index

    @property
    def extent(self) -> int:
        return 1


@dataclasses.dataclass(frozen=True, slots=True)
class Range:
    """`size` positions from `start`. Only a view, which is for a DMA, has a dynamic size."""

    start: Any
    size: Any
    stride: int = 1

    @property
    def extent(self) -> int:
        """How far it reaches from its start, with the gaps. Its size must be static."""
        return max((self.size - 1) * self.stride + 1, 0)


@dataclasses.dataclass(frozen=True, slots=True)
class Gather:
    """An integer array of the shape `Index.array_shape`."""

    indices: Any

    @property
    def start(self) -> Any:
        return self.indices

    @property
    def extent(self) -> int:
        return 1


Dim = Point | Range | Gather


@dataclasses.dataclass(frozen=True, slots=True)
class Index:
    """One entry for each dimension of a ref.

    The result has an axis for each `Range`, with `array_shape` inserted at `array_position`.
    """

    dims: tuple[Dim, ...]
    array_shape: tuple[int, ...] = ()
    array_position: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Index:
        return cls(tuple(Range(0, size) for size in shape))

    @property
    def shape(self) -> tuple[Any, ...]:
        ranges = (dim for dim in self.dims if isinstance(dim, Range))
        sizes = [dim.size if isinstance(dim.size, int) else None for dim in ranges]
        return (*sizes[: self.array_position], *self.array_shape, *sizes[self.array_position :])

    @property
    def has_arrays(self) -> bool:
        return any(isinstance(dim, Gather) for dim in self.dims)

    @property
    def repeats(self) -> bool:
        """Whether the index has a stride of 0, which the importer lets into no op."""
        return any(isinstance(dim, Range) and not dim.stride for dim in self.dims)

    def result_axis(self, position: int) -> int:
        """The axis of the result that the `Range` at `position` gives."""
        axis = sum(isinstance(dim, Range) for dim in self.dims[:position])
        return axis + len(self.array_shape) if axis >= self.array_position else axis

    def is_whole(self, shape: Sequence[int]) -> bool:
        """Whether this selects all of a ref of `shape`, unchanged."""
        return all(
            isinstance(dim, Range)
            and isinstance(dim.start, int)
            and isinstance(dim.size, int)
            and (dim.start, dim.size) == (0, size)
            and (dim.stride == 1 or size == 1)
            for dim, size in zip(self.dims, shape)
        )

    def flatten(self) -> tuple[Index, list[Any]]:
        """This index with None in place of each operand, and those operands."""
        operands: list[Any] = []

        def take(field: Any) -> int | None:
            if isinstance(field, int):
                return field
            operands.append(field)
            return None

        return self._map(take), operands

    def fill(self, operands: Iterator[Any]) -> Index:
        """The inverse of `flatten`."""
        return self._map(lambda field: next(operands) if field is None else field)

    def _map(self, fn: Any) -> Index:
        dims: list[Dim] = []
        for dim in self.dims:
            if isinstance(dim, Range):
                dims.append(Range(fn(dim.start), fn(dim.size), dim.stride))
            else:
                dims.append(
                    Point(fn(dim.index)) if isinstance(dim, Point) else Gather(fn(dim.indices))
                )
        return Index(tuple(dims), self.array_shape, self.array_position)

    def __str__(self) -> str:
        def text(field: Any) -> str:
            return str(field) if isinstance(field, int) else "_"

        def dim_text(dim: Dim) -> str:
            if isinstance(dim, Range):
                stride = f"*{dim.stride}" if dim.stride != 1 else ""
                return f"{text(dim.start)}:+{text(dim.size)}{stride}"
            return text(dim.index) if isinstance(dim, Point) else "[_]"

        return f"[{', '.join(map(dim_text, self.dims))}]"


@dataclasses.dataclass(frozen=True, slots=True)
class Access:
    """The operands of load, store, swap, addupdate, atomic, atomic_cas and ref_index.

    `values` is empty for a load, (expected, new) for atomic_cas, and otherwise one value. Values,
    `mask` and `other` have the index's shape. Where the mask is false, a load gives `other` or
    something undefined, and a swap gives its value. `ref` is never itself a ref_index.
    Other parameters: eviction_policy, cache_modifier and volatile, each only if it was given.
    """

    ref: Any
    index: Index
    values: tuple[Any, ...] = ()
    mask: Any = None
    other: Any = None

    @classmethod
    def whole(cls, ref: Any) -> Access:
        return cls(ref, Index.whole(ref.shape))

    @classmethod
    def unpack(cls, operands: Sequence[Any], params: Mapping[str, Any]) -> Access:
        """Names the operands of such an op, or whatever stands for them in a pass or an emitter."""
        remaining = iter(operands)
        ref = next(remaining)
        index = params["index"].fill(remaining)
        rest = list(remaining)
        other = rest.pop() if params["has_other"] else None
        mask = rest.pop() if params["masked"] else None
        return cls(ref, index, tuple(rest), mask, other)

    def pack(self) -> tuple[list[Any], dict[str, Any]]:
        """The operands and parameters of an op that makes this access."""
        index, dynamic = self.index.flatten()
        optional = [x for x in (self.mask, self.other) if x is not None]
        params = {
            "index": index,
            "masked": self.mask is not None,
            "has_other": self.other is not None,
        }
        return [self.ref, *dynamic, *self.values, *optional], params

    def replace(self, **changes: Any) -> Access:
        return dataclasses.replace(self, **changes)
