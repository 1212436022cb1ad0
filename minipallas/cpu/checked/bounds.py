"""Checks that accesses stay inside their refs, and blocks inside their arrays."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core.errors import MinipallasError, OutOfBoundsError
from ...core.location import Location
from ...lowering.analysis.accesses import axes_that_may_leave, selections
from ...lowering.analysis.index_maps import last_block_index
from ...lowering.analysis.integers import bounds_of, stays_inside
from ...lowering.ir import AccessOp, Buffer, HostOp, Kernel, LoadOp, Op, Value
from ...lowering.ir.indexing import Access, Index
from ..instrument import Instrumenter, index_text
from ..options import Options
from ..xla.unblocking import inside_mask


def _outside(index: Any, *, limit: int) -> Any:
    return (index < 0) | (index > limit)


@dataclasses.dataclass(frozen=True)
class _Site:
    """An access or a view, as its error describes it."""

    what: str
    name: str
    shape: tuple[int, ...]
    location: Location | None

    def error(self, place: str, *position: Any) -> MinipallasError:
        return OutOfBoundsError(
            access=f"{self.what} at {index_text(position)}",
            ref=self.name,
            detail=f"its shape is {self.shape}, {place}",
            remedy="Mask the access, or keep the index in range.",
            location=self.location,
        )

    def first_outside(self, index: Index, starts: Iterator[int]) -> tuple[_Site, list[int]] | None:
        """Takes the values of the dynamic starts of `index`, and finds an element outside."""
        first = [
            x if isinstance(x, int) else next(starts) for x in (dim.start for dim in index.dims)
        ]
        for axis, (dim, size) in enumerate(zip(index.dims, self.shape)):
            picked = range(first[axis], first[axis] + dim.extent, getattr(dim, "stride", 1))
            for position in (x for x in picked if not 0 <= x < size):
                return self, [*first[:axis], position, *first[axis + 1 :]]
        return None


def _any_outside(*starts: Any, lasts: tuple[int, ...]) -> tuple[Any, Any]:
    """The starts as one array, and whether any is negative or past its last valid start."""
    # The extra 0 is a valid start, and keeps the arrays from being empty.
    stacked = jnp.stack([*starts, np.int32(0)])
    return stacked, jnp.any((stacked < 0) | (stacked > jnp.array([*lasts, 0], stacked.dtype)))


class BoundsChecks(Instrumenter):
    def __init__(self, kernel: Kernel, options: Options) -> None:
        super().__init__(kernel, options)
        self._windows: list[tuple[_Site, Index]] = []

    def before_step(self) -> None:
        if self.options.recorder is not None:
            self._record_step(self.options.recorder)
        roles = ("input", "output") if self.options.check_reads else ("output",)
        for buffer in self.kernel.with_role(*roles):
            self.rewrite_ops(buffer.index_map.ops)
            self.location = buffer.location
            for dimension, index in enumerate(self.lookup(buffer.index_map.results)):
                self._check_block(buffer, dimension, index)

    def _record_step(self, recorder: Any) -> None:
        # A recorder with three parameters takes a token first, as it does upstream.
        token = [None] if len(inspect.signature(recorder).parameters) > 2 else []

        def record(link: Any, core: np.ndarray, *point: np.ndarray) -> None:
            recorder(*token, tuple(map(np.int32, point)), np.int32(core))

        self.host(record, [self.core(), *self.grid_point()])

    def _check_block(self, buffer: Buffer, dimension: int, index: Value) -> None:
        size = buffer.array.shape[dimension]
        if not size:
            return
        limit = last_block_index(buffer.block[dimension], size)
        if bounds_of(index)[0] >= 0 and bounds_of(index)[1] <= limit:
            return

        def error(place: str, value: Any) -> MinipallasError:
            return OutOfBoundsError(
                access=f"the index_map's block index {value} {place}",
                ref=buffer.label,
                detail=f"the last index in dimension {dimension} is {limit}",
                remedy="Keep the index in range, for example with jnp.clip.",
            )

        self.report(self.apply(_outside, index, limit=limit), error, lambda: [index])

    def rewrite_ops(self, ops: Sequence[Op]) -> None:
        super().rewrite_ops(ops)
        self._report_windows()

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.regions or isinstance(op, HostOp):
            self._report_windows()
        if isinstance(op, AccessOp) and (self.options.check_reads or not isinstance(op, LoadOp)):
            access = Access.unpack(operands, op.params)
            _, *views = selections(access)
            for view in reversed(views):
                self._check(view, "the view")
            self._check(access, op.params.get("what", f"the {op.name}"))
        return self.copy(op, operands)

    def _check(self, access: Access, what: str) -> None:
        index, shape = access.index, self.options.reach(access.ref)
        if not axes_that_may_leave(access) or 0 in index.shape or None in index.shape:
            return
        site = _Site(what, access.ref.root.name, shape, self.location)
        if access.mask is None and not index.has_arrays:
            self._windows.append((site, index))
            return
        self._report_windows()
        valid = inside_mask(self, access, shape)
        assert valid is not None
        wrong = self.apply(lax.bitwise_not, valid)
        if access.mask is not None:
            wrong = self.apply(lax.bitwise_and, wrong, access.mask)
        self.report(wrong, site.error, lambda: self.first_position(wrong, index))

    def _report_windows(self) -> None:
        """One test serves a whole run of plain slices, which keeps XLA's compile time down."""
        windows, self._windows = self._windows, []
        if not windows:
            return
        dims = [(dim, size) for site, index in windows for dim, size in zip(index.dims, site.shape)]
        unsure = [(dim, size) for dim, size in dims if not isinstance(dim.start, int)]
        lasts = tuple(size - dim.extent for dim, size in unsure)
        starts, wrong = self.call(_any_outside, *(dim.start for dim, _ in unsure), lasts=lasts)
        if any(isinstance(d.start, int) and not stays_inside(d, size) for d, size in dims):
            wrong = self.constant(True, bool)

        def error(place: str, values: np.ndarray) -> MinipallasError:
            remaining = map(int, values)
            found = (site.first_outside(index, remaining) for site, index in windows)
            site, position = next(pair for pair in found if pair is not None)
            return site.error(place, *position)

        self.report(wrong, error, lambda: [starts])
