"""Simplifies the block indices of inputs, given the conditions under which they are read.

A kernel that skips steps often keeps its block in place there, with `minimum(j, last)`. Where it
reads the block that is just `j`, so programs with different `j` add to different cotangents.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from ...lowering.analysis.footprints import Footprint, Footprints
from ...lowering.analysis.index_maps import last_block_index
from ...lowering.analysis.linear import Atom, Axis, Computed, Linear, evaluate
from ...lowering.analysis.replay import MOST_TOUCHES, is_known
from ...lowering.ir import Buffer, Kernel
from ...lowering.rewriter import Rewriter, drop_dead_ops


def with_plain_indices(footprints: Footprints, positions: Collection[int]) -> Kernel:
    """Gives the kernel itself if it changes none of the operands at these positions."""
    kernel = footprints.kernel
    buffers = tuple(
        _simplified(footprints, x) if n in positions and x.role == "input" else x
        for n, x in enumerate(kernel.buffers)
    )
    return kernel if buffers == kernel.buffers else kernel.replace(buffers=buffers)


def _simplified(footprints: Footprints, buffer: Buffer) -> Buffer:
    kernel, uses = footprints.kernel, footprints.of(buffer.ref)
    is_aliased = any(source is buffer for source, _ in kernel.aliases)
    if is_aliased or any(use.writes for use in uses):
        return buffer
    found = {}
    for dim, index in enumerate(map(footprints.forms.of, buffer.index_map.results)):
        last = last_block_index(buffer.block[dim], buffer.array.shape[dim])
        for choice in index.atom.args if isinstance(index.atom, Computed) else ():
            is_plain = isinstance(choice.atom, Axis) and choice.bounds[1] <= last
            if is_plain and all(_is_chosen(footprints, use, index, choice) for use in uses):
                found[dim] = choice
    if not found:
        return buffer
    rewriter = Rewriter(kernel)
    with rewriter.region() as index_map:
        rewriter.rewrite_ops(buffer.index_map.ops)
        index_map.results = tuple(
            rewriter.compute(found[dim], index.dtype) if dim in found else index
            for dim, index in enumerate(rewriter.lookup(buffer.index_map.results))
        )
    return dataclasses.replace(buffer, index_map=drop_dead_ops(index_map))


def _is_chosen(footprints: Footprints, use: Footprint, index: Linear, choice: Linear) -> bool:
    """Whether `index`, which is computed from `choice`, equals it whenever `use` runs."""
    atom, known = index.atom, use.assumptions
    assert isinstance(atom, Computed)
    if known is None:
        return True
    if atom.name == "select_n":
        which, *cases = atom.args
        if any(known.imply((which, n)) for n, case in enumerate(cases) if case == choice):
            return True
    if atom.name in ("min", "max"):
        tests = ("le", "lt") if atom.name == "min" else ("ge", "gt")
        others = (arg for arg in atom.args if arg != choice)
        holds = (footprints.forms.compare(x, choice, other) for other in others for x in tests)
        if any(known.imply((test, 1)) for test in holds):
            return True
    return _agree_at_every_step(footprints.kernel, use, index - choice)


def _agree_at_every_step(kernel: Kernel, use: Footprint, difference: Linear) -> bool:
    conditions = [x for x in use.place.conditions if is_known(x[0], ()) and not x[0].per_element]
    forms = [difference, *(form for form, _ in conditions)]
    axes = list({x for form in forms for x in form.leaves() if isinstance(x, Axis)})
    sizes = [kernel.sizes[axis.number] or 0 for axis in axes]
    if not is_known(difference, ()) or not 0 < math.prod(sizes) <= MOST_TOUCHES:
        return False
    points: dict[Atom, Any] = dict(zip(axes, np.indices(sizes)))
    differs = evaluate(difference, points) != 0
    for form, value in conditions:
        differs = differs & (evaluate(form, points) == value)
    return not np.any(differs)
