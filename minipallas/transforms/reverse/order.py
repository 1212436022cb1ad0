"""The order of a backward kernel's axes, and which cotangents are worth a kernel of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.language.specs import Element
from ...lowering.analysis.accesses import may_repeat
from ...lowering.analysis.linear import Axis
from ...lowering.analysis.overlap import step_distances
from ...lowering.analysis.replay import is_known
from ...lowering.ir import AccessOp, Buffer, DotOp, Value
from .step import Slot, Step


def outer_axes(step: Step) -> list[int]:
    """The axes that are not carried. The last are those along which most cotangents stay put."""
    outputs = [slot for slot in step.slots if slot.buffer.role == "output"]
    variation = step.footprints.variation
    moves = [variation.of(slot.buffer.index_map.results) for slot in outputs]
    sizes = [math.prod(slot.buffer.array.shape) for slot in outputs]
    sums = [summed_axes(step, slot) for slot in outputs if slot.reads]

    blocks = [step.footprints.whole_block(slot.reads[0].ref) for slot in outputs if slot.reads]
    distances = list(filter(None, (step_distances(step.footprints, x, x) for x in blocks)))

    def lateness(axis: int) -> tuple[int, ...]:
        return (
            sum(size for size, each in zip(sizes, moves) if axis not in each),
            sum(axis in each for each in sums),
            sum(each[axis] != (0, 0) for each in distances),
        )

    return sorted((x for x in range(len(step.kernel.grid)) if x not in step.carried), key=lateness)


def summed_axes(step: Step, slot: Slot) -> frozenset[int]:
    """The outer axes along which the loads of an input stay where they are."""
    variation = step.footprints.variation
    spans = [span for read in slot.reads for span in read.spans]
    moving = frozenset().union(*(variation.of_form(span.start) for span in spans))
    axes = (axis for axis, size in enumerate(step.kernel.sizes) if size != 1)
    return frozenset(axis for axis in axes if axis not in moving and axis not in step.carried)


def groups(step: Step) -> list[set[int]]:
    """The operands, in groups for each of which one order puts every summed axis last.

    A GPU may share one step among programs, if all its results have the dimension that is shared.
    So cotangents that need dots are apart from those that do not. And one whose places
    the data chooses is alone, so that those can have owners.
    """
    found: dict[int, frozenset[int]] = {}
    kinds: dict[int, object] = {}
    products = {op.result for op in step.kernel.body.walk() if isinstance(op, DotOp)}
    for slot in step.slots:
        if slot.gradient is not None:
            own = summed_axes(step, slot) if slot.reads else frozenset()
            found[slot.gradient] = own | found.get(slot.gradient, frozenset())
            kinds[slot.gradient] = _kind(step, slot, products)
    chains: list[list[int]] = []
    for position in sorted(found, key=lambda position: len(found[position])):
        alike = (chain for chain in chains if kinds[chain[0]] == kinds[position])
        fitting = (chain for chain in alike if found[chain[-1]] <= found[position])
        if (chain := next(fitting, None)) is None:
            chains.append(chain := [])
        chain.append(position)
    return [set(chain) for chain in chains]


def _kind(step: Step, slot: Slot, products: set[Value]) -> object:
    loads = [read.op for read in slot.reads if isinstance(read.op, AccessOp)]
    is_chosen = any(not is_known(span.start, ()) for read in slot.reads for span in read.block)
    if is_chosen or any(may_repeat(step.footprints.forms, op.access) for op in loads):
        return slot
    return not products.isdisjoint(step.flow.reached_from(op.result for op in loads))


def tiling_axes(step: Step, buffer: Buffer, order: Sequence[int]) -> set[int] | None:
    """The axes that move a block, if the grid in this order visits every block just once."""
    sizes, forms = step.kernel.sizes, step.footprints.forms
    if None in sizes or not buffer.is_windowed:
        return None
    moving: set[int] = set()
    for dim, index, size in zip(buffer.block, buffer.index_map.results, buffer.array.shape):
        form, count = forms.of(index), -(-size // dim.block_size)
        axis = form.atom.number if isinstance(form.atom, Axis) else None
        if isinstance(dim, Element):
            return None
        if axis is not None and axis not in moving and sizes[axis] == count:
            moving.add(axis)
        elif form.bounds != (0, 0) or count != 1:
            return None
    first = [axis for axis in order if sizes[axis] != 1][: len(moving)]
    return moving if moving == set(first) else None
