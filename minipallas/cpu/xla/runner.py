"""Runs a flattened kernel over its grid: independent axes at once, in chunks, the rest in order."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.language.helpers import cdiv, strides_from_shape
from ...lowering.ir import Kernel, Value
from .chunks import chunk_shape
from .evaluator import Evaluator
from .schedule import Schedule
from .tiles import Tiling


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs `kernel` on its arrays. `order(axis, step)` is a sequential axis's index at a step."""

    kernel: Kernel
    schedule: Schedule
    filler: Callable[[Value], Any]
    order: Callable[[int, Any], Any]

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        bounds = iter(arrays)
        sizes = [next(bounds) if axis.size is None else axis.size for axis in self.kernel.grid]
        operands = list(bounds)
        tilings = [
            Tiling(x, sizes, self.filler(x.storage.buffers[0].ref)) for x in self.schedule.layouts
        ]
        sources = [
            None if t.storage.source is None else operands[t.storage.source] for t in tilings
        ]
        tiled = [None if x is None else tiling.split(x) for tiling, x in zip(tilings, sources)]
        outputs = [tiling for tiling in tilings if tiling.storage.result is not None]
        results = self._in_chunks(tilings, tiled, sizes)
        joined = {
            tiling.storage.result: tiling.join(result, sources[tilings.index(tiling)])
            for tiling, result in zip(outputs, results)
        }
        return [joined[position] for position in range(len(joined))]

    def _in_chunks(self, tilings: list[Tiling], tiled: list[Any], sizes: list[Any]) -> list[Any]:
        axes = self.schedule.vectorised
        chunk = chunk_shape(self.kernel, self.schedule, [sizes[axis] for axis in axes])
        counts = [cdiv(sizes[axis], size) for axis, size in zip(axes, chunk)]
        outputs = [tiling for tiling in tilings if tiling.storage.result is not None]
        run = self._vectorised(tilings, sizes)

        def run_chunk(starts: Sequence[Any]) -> list[Any]:
            windows = dict(zip(axes, zip(starts, chunk)))
            indices = [start + jnp.arange(size, dtype=np.int32) for start, size in windows.values()]
            parts = [x if x is None else t.chunk(x, windows) for t, x in zip(tilings, tiled)]
            return run(indices, parts)

        if math.prod(counts) == 1:
            return run_chunk([0] * len(axes))

        def step(loop: Any) -> Any:
            number, results = loop
            # The last chunk overlaps the one before, and computes those tiles again.
            starts = [
                0 if count == 1 else jnp.minimum(index * size, sizes[axis] - size)
                for axis, size, count, index in zip(axes, chunk, counts, _digits(number, counts))
            ]
            parts = run_chunk(starts)
            at = dict(zip(axes, starts))
            return number + 1, [t.with_chunk(x, y, at) for t, x, y in zip(outputs, results, parts)]

        undefined = [lax.empty(tiling.split_shape, tiling.storage.dtype) for tiling in outputs]
        return lax.while_loop(lambda x: x[0] < math.prod(counts), step, (np.int32(0), undefined))[1]

    def _vectorised(self, tilings: list[Tiling], sizes: list[Any]) -> Callable[..., list[Any]]:
        axes = self.schedule.vectorised
        run: Callable[..., list[Any]] = functools.partial(self._programs, tilings, sizes)
        for depth, axis in reversed(list(enumerate(axes))):
            dims = [tiling.dim_of(axis, axes[:depth]) for tiling in tilings]
            results = [d for d, t in zip(dims, tilings) if t.storage.result is not None]
            run = jax.vmap(run, ([0 if a == axis else None for a in axes], dims), results)
        return run

    def _programs(
        self, tilings: list[Tiling], sizes: list[Any], indices: list[Any], tiles: list[Any]
    ) -> list[Any]:
        """Runs the sequential axes, at one point of the vectorised ones."""
        kernel = self.kernel
        context = Evaluator(kernel, self.filler, sizes)
        for axis, index in zip(self.schedule.vectorised, indices):
            context.point[axis] = index
        for buffer, tiling, tile in zip(kernel.buffers, tilings, tiles):
            if tile is None:
                tile = jnp.full(tiling.tile_shape, self.filler(buffer.ref))
            context.arrays[buffer.ref] = tile
        refs = context.changed_by([kernel.body])

        def run_axes(axes: Sequence[int]) -> None:
            if not axes:
                context.run(kernel.body)
                return

            def step(index: Any, _: None) -> None:
                context.point[axes[0]] = self.order(axes[0], index)
                run_axes(axes[1:])

            context.repeat(refs, np.int32(0), sizes[axes[0]], step, None)

        run_axes(sorted(self.schedule.reasons))
        pairs = zip(kernel.buffers, self.schedule.layouts)
        return [context.arrays[b.ref] for b, layout in pairs if layout.storage.result is not None]


def _digits(number: Any, counts: Sequence[int]) -> list[Any]:
    """The index along each axis of the row-major position `number`."""
    strides = strides_from_shape(counts)
    return [lax.rem(lax.div(number, np.int32(s)), np.int32(n)) for s, n in zip(strides, counts)]
