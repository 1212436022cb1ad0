"""How an array is sharded, over the axes of a mesh or over parts of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

# The axes of the mesh that a dimension is sharded over, major first.
Names = tuple[Hashable, ...]
# Those of each dimension of an array.
Spec = tuple[Names, ...]
# The number of devices along each axis of a mesh.
Sizes = Mapping[Hashable, int]


class SubAxis(NamedTuple):
    """One digit of a device's index along a mesh axis. The digits `before` it have that product."""

    axis: Hashable
    before: int
    size: int

    def __repr__(self) -> str:
        return f"{self.axis}:({self.before}){self.size}"


def size_of(name: Hashable, sizes: Sizes) -> int:
    return name.size if isinstance(name, SubAxis) else sizes.get(name, 1)


def devices(names: Names, sizes: Sizes) -> int:
    return math.prod(size_of(name, sizes) for name in names)


def partition_spec(spec: Spec) -> jax.sharding.PartitionSpec:
    return jax.P(*(names or None for names in spec))


def spec_of(sharding: Any, rank: int) -> Spec:
    entries = (*sharding.spec.partitions, *[None] * rank)[:rank]
    return tuple(x if isinstance(x, tuple) else () if x is None else (x,) for x in entries)


def in_sub_axes(name: Hashable, sizes: Sizes) -> Names:
    """An axis, or a part of one, as digits of prime sizes. It stays as it is if that fails."""
    axis, before, size = name if isinstance(name, SubAxis) else (name, 1, sizes.get(name, 1))
    digits, product = [], 1
    for factor in prime_factors(sizes.get(axis, 1)):
        if before <= product < before * size:
            digits.append(SubAxis(axis, product, factor))
        product *= factor
    is_exact = digits and digits[0].before == before and math.prod(x.size for x in digits) == size
    return tuple(digits) if is_exact and digits[0].size < sizes[axis] else (name,)


def in_whole_axes(names: Names, sizes: Sizes) -> Names:
    """The axes of the mesh that `names` begin with, up to one of which they have only a part."""
    whole = []
    for axis, digits in itertools.groupby(names, lambda x: x.axis if isinstance(x, SubAxis) else x):
        if tuple(digits) not in ((axis,), in_sub_axes(axis, sizes)):
            break
        whole.append(axis)
    return tuple(whole)


def prime_factors(number: int) -> Iterator[int]:
    """In ascending order."""
    factor = 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            yield factor
            number //= factor
    if number > 1:
        yield number
