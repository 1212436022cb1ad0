"""The steps along which some scratch carries its contents, and kernels that take just one."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax import lax

from ....core.language.grid import GridAxis
from ....lowering.analysis.assumptions import Assumptions, Condition
from ....lowering.analysis.dependence import Dependences
from ....lowering.analysis.footprints import Footprint, Footprints
from ....lowering.analysis.linear import Axis, Linear
from ....lowering.analysis.overlap import may_come_after
from ....lowering.importer import Importer
from ....lowering.ir import AccessOp, GridOp, Kernel, Op, ProgramIdOp, Value
from ....lowering.passes.simplification import simplify
from ....lowering.rewriter import Rewriter, drop_dead_code
from ...carried import carried_axes


class Run(NamedTuple):
    """The last axes of a static grid, from `start` on."""

    sizes: tuple[int, ...]
    start: int

    @classmethod
    def along(cls, kernel: Kernel, axes: Iterable[int]) -> Run | None:
        """None unless the steps that differ only along `axes` follow one another."""
        sizes, axes = tuple(size for size in kernel.sizes if size), set(axes)
        if not axes or len(sizes) < len(kernel.grid):
            return None
        run = cls(sizes, min(axes))
        return run if axes.issuperset(run.last) else None

    @classmethod
    def of(cls, dependences: Dependences, ref: Value) -> Run | None:
        return cls.along(dependences.kernel, carried_axes(dependences, ref))

    @property
    def outer(self) -> dict[int, int]:
        """The axes that tell runs apart, with their sizes."""
        return dict(enumerate(self.sizes[: self.start]))

    @property
    def last(self) -> dict[int, int]:
        """The index of its last step, along each axis that has several."""
        return {n: size - 1 for n, size in enumerate(self.sizes) if n >= self.start and size > 1}

    @property
    def first(self) -> dict[int, int]:
        return dict.fromkeys(self.last, 0)

    def conditions(self, step: Mapping[int, int]) -> list[Condition]:
        """What holds at the `first` or the `last` step."""
        return [(Linear.of(Axis(n, (0, self.sizes[n] - 1))), x) for n, x in step.items()]

    def is_only_at(self, step: Mapping[int, int], known: Assumptions | None) -> bool:
        """Whether what is `known` holds at no other step."""
        return known is None or all(map(known.imply, self.conditions(step)))

    def test_for(self, builder: Importer, step: Mapping[int, int]) -> Value:
        """Appends a bool that says whether this is the `first` or the `last` step."""
        tests = (
            builder.apply(lax.eq, builder.grid_query("program_id", axis), index)
            for axis, index in step.items()
        )
        return functools.reduce(functools.partial(builder.apply, lax.bitwise_and), tests)


def is_overtaken(footprints: Footprints, load: Footprint) -> bool:
    """Whether the step may still write what this load has read."""
    writes = (use for use in footprints.of(load.memory) if use.writes)
    return any(may_come_after(footprints, load, write) for write in writes)


def takes_all(op: Op) -> bool:
    """Whether an op accesses every element of a ref, in their own order and with no view."""
    if not isinstance(op, AccessOp) or op.ref is not op.ref.root:
        return False
    access = op.access
    is_static = not access.index.flatten()[1] and access.mask is None
    return is_static and _long_sizes(access.index.shape) == _long_sizes(op.ref.shape)


def _long_sizes(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def at_step(kernel: Kernel, step: Mapping[int, int]) -> Kernel:
    """The kernel that takes only the steps which have these indices."""
    grid = (GridAxis(1) if n in step else axis for n, axis in enumerate(kernel.grid))
    pinned = _Pinner(kernel, step).run().replace(grid=tuple(grid))
    return drop_dead_code(simplify(pinned))


class _Pinner(Rewriter):
    def __init__(self, kernel: Kernel, step: Mapping[int, int]) -> None:
        super().__init__(kernel)
        self._step = step

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, GridOp) or op.axis not in self._step:
            return self.copy(op, operands)
        known = self._step if isinstance(op, ProgramIdOp) else self.kernel.sizes
        return [self.constant(known[op.axis], op.result.dtype)]
