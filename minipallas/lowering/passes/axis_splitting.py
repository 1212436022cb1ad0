"""Splits a grid axis that a kernel takes apart with `//` and `%`, to make its indices linear."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence

from ...core.language.grid import GridAxis
from ..analysis.arithmetic import int_type
from ..analysis.forms import Forms
from ..analysis.linear import Atom, Axis, Digit, Linear
from ..ir import GridOp, Kernel, Op, Value
from ..rewriter import Rewriter, drop_dead_code


@dataclasses.dataclass(frozen=True)
class Part:
    """The name of an axis that splitting made: `axis` is the user's, and `how` is as in "// 4"."""

    axis: str
    how: str


def axis_labels(grid: Sequence[GridAxis]) -> list[str]:
    """What the user would call each axis."""
    labels, own = [], set[str]()
    for axis in grid:
        if axis.batched:
            labels.append("vmap")
            continue
        part = axis.name if isinstance(axis.name, Part) else Part(str(len(own)), "")
        own.add(part.axis)
        labels.append(f"{part.axis} {part.how}".strip())
    return labels


def axes_text(grid: Sequence[GridAxis], axes: Sequence[int]) -> str:
    labels = axis_labels(grid)
    return f"{'axis' if len(axes) == 1 else 'axes'} {', '.join(labels[axis] for axis in axes)}"


def split_axes(kernel: Kernel, programs: Callable[[Kernel], float]) -> Kernel:
    """Splits each axis for which that raises `programs(kernel)`, the count that run together."""
    so_far = None
    for axis in reversed(range(len(kernel.grid))):
        if (split := split_axis(kernel, axis)) is not None:
            so_far = so_far or programs(kernel)
            if (count := programs(split)) > so_far:
                kernel, so_far = split, count
    return kernel


def split_axis(kernel: Kernel, axis: int) -> Kernel | None:
    """Replaces `axis` by several axes in the same order, if the kernel divides its index."""
    size = kernel.grid[axis].size
    if kernel.grid[axis].batched or size is None:
        return None
    forms = Forms(kernel)
    scalars = (op.result for op in kernel.walk() if op.name in ("div", "rem") and _is_index(op))
    digits = {x for value in scalars for x in forms.of(value).atoms() if isinstance(x, Digit)}
    strides = [size]
    periods = {_stride(digit.division.quotient, axis) for digit in digits}
    for period in sorted(periods - {0} | {1}, reverse=True):
        if period < strides[-1] and not strides[-1] % period:
            strides.append(period)
    return divide_axis(kernel, axis, strides) if len(strides) > 2 else None


def divide_axis(kernel: Kernel, axis: int, strides: list[int]) -> Kernel:
    """An axis for each stride but the first, which is the size of `axis`. The last is 1."""
    return drop_dead_code(_Lineariser(_Splitter(kernel, axis, strides).run()).run())


def _is_index(op: Op) -> bool:
    is_scalar = len(op.results) == 1 and not (op.result.is_ref or op.result.ndim)
    return is_scalar and int_type(op.result.dtype) is not None


def _stride(atom: Atom, axis: int) -> int:
    """How many steps of `axis` make an atom grow by one, if it is a digit of that; or else 0."""
    if not isinstance(atom, Digit):
        return int(atom == Axis(axis))
    inner = max((_stride(each, axis) for each in atom.division.dividend.terms), default=0)
    return inner * atom.division.divisor if atom.is_quotient else inner


class _Splitter(Rewriter):
    def __init__(self, kernel: Kernel, axis: int, strides: list[int]) -> None:
        own, parts = axis_labels(kernel.grid)[axis], []
        for outer, stride in itertools.pairwise(strides):
            how = f"% {outer}" if outer < strides[0] else ""
            if stride > 1:
                how += f" // {stride}"
            parts.append(
                GridAxis(outer // stride, Part(own, how.strip()), kernel.grid[axis].batched)
            )
        super().__init__(
            kernel.replace(grid=(*kernel.grid[:axis], *parts, *kernel.grid[axis + 1 :]))
        )
        self._axis = axis
        self._index = Linear(0, {Axis(axis + i): stride for i, stride in enumerate(strides[1:])})

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if not isinstance(op, GridOp) or op.axis < self._axis:
            return self.copy(op, operands)
        if op.axis == self._axis:
            return [self.compute(self._index, op.result.dtype)]
        return [self.grid_query(op.name, op.axis + len(self._index.terms) - 1)]


class _Lineariser(Rewriter):
    """Computes each scalar that is a sum of grid indices as just that."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self._forms = Forms(kernel)

    def rewrite_op(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if _is_index(op) and op.result.dtype.kind != "b" and not (op.effectful or op.regions):
            form = self._forms.of(op.result)
            if all(isinstance(atom, Axis) for atom in form.terms):
                return [self.compute(form, op.result.dtype)]
        return self.copy(op, operands)
