"""`shard_map`, for arrays that may be sharded over parts of the mesh's axes.

JAX has no spec for a `SubAxis`. Such an array is rearranged into a stack of shards, with one for
each device, and Shardy follows its sharding through those reshapes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .specs import Names, Sizes, Spec, SubAxis, in_sub_axes, in_whole_axes, partition_spec, size_of


def map_shards(
    fn: Callable[..., Sequence[Any]], inputs: Sequence[Spec], outputs: Sequence[Spec], sizes: Sizes
) -> Callable[..., list[Any]]:
    """Runs `fn` on each device along all the axes in `sizes`."""
    given, made = ([_Layout(spec, sizes) for spec in specs] for specs in (inputs, outputs))

    def on_a_device(*shards: Any) -> tuple[Any, ...]:
        results = fn(*(lax.squeeze(x, each.stacked) for x, each in zip(shards, given)))
        return tuple(lax.expand_dims(x, each.stacked) for x, each in zip(results, made))

    mapped = jax.shard_map(
        on_a_device,
        in_specs=tuple(each.spec for each in given),
        out_specs=tuple(each.spec for each in made),
        axis_names=set(sizes),
        check_vma=False,
    )

    def run(*arrays: Any) -> list[Any]:
        results = mapped(*(each.stack(x) for x, each in zip(arrays, given)))
        return [each.unstack(x) for x, each in zip(results, made)]

    return run


def device_index(names: Names, sizes: Sizes) -> Any:
    """`lax.axis_index`, for names that may be parts of axes."""
    index: Any = 0
    for name in names:
        if isinstance(name, SubAxis):
            after = sizes[name.axis] // (name.before * name.size)
            digit = lax.axis_index(name.axis) // after % name.size
        else:
            digit = lax.axis_index(name)
        index = index * size_of(name, sizes) + digit
    return index


class _Layout:
    """How an array that is sharded by a spec goes through `shard_map`.

    Attributes:
        stacked: the dimensions that it gains there, one for each axis of the mesh that it uses.
    """

    def __init__(self, spec: Spec, sizes: Sizes) -> None:
        whole = tuple(in_whole_axes(names, sizes) for names in spec)
        self._spec = tuple(sum((in_sub_axes(x, sizes) for x in names), ()) for names in spec)
        used = {x.axis if isinstance(x, SubAxis) else x for names in spec for x in names}
        is_whole = used == {name for names in whole for name in names}
        self._axes = [] if is_whole else [name for name in sizes if name in used]
        self._digits = [digit for name in self._axes for digit in in_sub_axes(name, sizes)]
        self._sizes = sizes
        self.spec = partition_spec(whole) if is_whole else jax.P(*self._axes)
        self.stacked = tuple(range(len(self._axes)))

    def _counts(self, names: Sequence[Hashable]) -> list[int]:
        return [size_of(name, self._sizes) for name in names]

    def _places(self) -> list[int]:
        """Where each digit of each dimension, and then its shard, stands in the stack."""
        rests = enumerate(self._spec, len(self._digits))
        return [x for rest, names in rests for x in (*map(self._digits.index, names), rest)]

    def stack(self, array: Any) -> Any:
        if not self._axes:
            return array
        shard = [n // math.prod(self._counts(names)) for n, names in zip(array.shape, self._spec)]
        shape, places = [*self._counts(self._digits), *shard], self._places()
        order = sorted(range(len(places)), key=places.__getitem__)
        digits = array.reshape([shape[place] for place in places]).transpose(order)
        every = lax.broadcast_in_dim(digits, shape, sorted(places))
        return every.reshape(*self._counts(self._axes), *shard)

    def unstack(self, stack: Any) -> Any:
        if not self._axes:
            return stack
        shard, places = stack.shape[len(self._axes) :], self._places()
        every = stack.reshape(*self._counts(self._digits), *shard)
        # Devices that differ only in the other digits have the same shard.
        first = every[tuple(slice(None) if n in places else 0 for n in range(every.ndim))]
        digits = jnp.transpose(first, [sorted(places).index(place) for place in places])
        return digits.reshape([n * math.prod(self._counts(x)) for n, x in zip(shard, self._spec)])
