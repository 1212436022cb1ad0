"""Refuses kernels that can mean nothing, whatever their data and their target."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.dtypes import is_float
from ...core.errors import KernelSignatureError, MinipallasError, UninitializedReadError
from ..analysis.footprints import Footprint, Footprints
from ..analysis.overlap import may_come_after, may_follow, step_distances
from ..ir import AccessOp, Kernel, LoadOp, Op, StoreOp, SyncOp, Trait, Value

_MOST_TERMS = 16


def lost_writes(kernel: Kernel) -> Iterator[MinipallasError]:
    """An error if all that the kernel does is to write inputs that have no alias."""
    aliased = {source.ref for source, _ in kernel.aliases}
    seen = aliased | {output.ref for output in kernel.outputs}
    private = {buffer.ref for buffer in kernel.operands} - aliased
    first = None
    for op in kernel.body.walk():
        written = [view.root for view in op.writes]
        if not seen.isdisjoint(written) or _is_seen_outside(op):
            return
        if first is None and not private.isdisjoint(written):
            first = op, written[0]
    if first is not None and not kernel.has_side_effects:
        yield KernelSignatureError(
            kernel=kernel.name,
            problem=f"writes its input {first[1].name} and no output, so it has no effect",
            remedy="Write to an output. To update an input in place, alias it to an output with "
            "input_output_aliases, or let the kernel close over a jax.new_ref.",
            location=first[0].location,
        )


def _is_seen_outside(op: Op) -> bool:
    if isinstance(op, SyncOp):
        return bool(op.params.get("has_device"))
    return op.effectful and not op.regions and not isinstance(op, AccessOp)


def uninitialised_sums(kernel: Kernel) -> Iterator[MinipallasError]:
    """An error for each ref that is summed into where nothing ever gives it a first value."""
    sums = _sums(kernel)
    if not sums:
        return
    footprints, given = Footprints(kernel), {buffer.ref for buffer in kernel.operands}
    for memory in footprints.written:
        if memory not in given:
            yield from _uninitialised(footprints, memory, sums)


def _sums(kernel: Kernel) -> dict[Op, list[Op]]:
    """Each op that may add to a ref or update it atomically, with the reads that it builds on."""
    sums: dict[Op, list[Op]] = {}
    terms: dict[Value, list[Op]] = {}
    given = {buffer.ref for buffer in kernel.operands}
    for op in kernel.body.walk():
        if op.has(Trait.UPDATE) and op.params.get("kind") != "xchg":
            sums[op] = [op]
        elif isinstance(op, LoadOp) and not op.is_masked and op.ref.root not in given:
            terms[op.result] = [op]
        elif isinstance(op, StoreOp) and (loads := terms.get(op.access.values[0])):
            sums[op] = loads
        elif _passes_on_undefined(op):
            terms[op.result] = [x for each in op.operands for x in terms.get(each, ())][
                :_MOST_TERMS
            ]
    return sums


def _passes_on_undefined(op: Op) -> bool:
    """Whether its result is undefined if any operand is. An integer times 0 is not."""
    if op.name == "mul":
        return is_float(op.result.dtype)
    return op.name in ("add", "sub", "convert_element_type")


def _is_float_function(op: Op) -> bool:
    """Whether it is a quotient of floats, or a function of one float such as `sqrt`."""
    is_function = op.name == "div" or (op.has(Trait.ELEMENTWISE) and len(op.operands) == 1)
    return is_function and all(is_float(x.dtype) for x in (*op.operands, *op.results))


def _uninitialised(
    footprints: Footprints, memory: Value, sums: dict[Op, list[Op]]
) -> Iterator[MinipallasError]:
    uses = footprints.of(memory)
    by_op = {use.op: use for use in uses if use.reads}

    def is_sum(write: Footprint) -> bool:
        reads = map(by_op.get, sums.get(write.op, ()) if write.op else ())
        return any(read is not None and read.spans == write.spans for read in reads)

    totals = [use for use in uses if use.writes and is_sum(use)]
    first_values = [use for use in uses if use.writes and not is_sum(use)]

    def is_unset(use: Footprint) -> bool:
        meetings = (step_distances(footprints, use, write) for write in first_values)
        return use.assumptions is not None and all(each is None for each in meetings)

    for use in filter(is_unset, totals):
        reads = [x for x in uses if x.reads and x.local == use.local and is_unset(x)]
        if (output := _output_reached(footprints, use, reads)) is not None:
            assert use.op is not None
            yield UninitializedReadError(
                ref=memory.name,
                output=output,
                detail="the kernel accumulates into it, and nothing gives it a first value",
                remedy="Set it first, for example under pl.when(pl.program_id(axis) == 0), or "
                "alias it to an input of zeros with input_output_aliases.",
                location=use.op.location,
            )
            return


def _output_reached(footprints: Footprints, total: Footprint, reads: list[Footprint]) -> str | None:
    """An output that is `total`, or that is left with all of a value computed from its `reads`."""
    outputs = {buffer.ref: buffer for buffer in footprints.kernel.outputs if not buffer.discarded}
    if total.ref in outputs:
        return outputs[total.ref].label
    undefined = {result for use in reads if use.op for result in use.op.results}
    stores: set[Op] = set()
    for op in footprints.kernel.body.walk():
        if undefined.isdisjoint(op.operands):
            continue
        if isinstance(op, StoreOp) and not op.is_masked:
            stores.add(op)
        elif _passes_on_undefined(op) or _is_float_function(op):
            undefined.update(op.results)
    for ref, output in outputs.items():
        writes = [use for use in footprints.of(footprints.memory[ref]) if use.writes]
        others = [use for use in writes if use.op not in stores]
        for store in (use for use in writes if use.op in stores and use.assumptions):
            if not any(_may_overwrite(footprints, store, other) for other in others):
                return output.label
    return None


def _may_overwrite(footprints: Footprints, first: Footprint, second: Footprint) -> bool:
    return may_come_after(footprints, first, second) or may_follow(footprints, first, second)
