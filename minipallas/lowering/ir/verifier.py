"""Checks that a kernel is what passes and emitters take it to be.

This looks at buffers, scopes and signatures, and runs the type rule of each op.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from ...core.language.specs import Squeezed
from .definition import Trait
from .kernel import Buffer, Kernel
from .nodes import Op, Region, Value
from .ops import ChoiceOp, ForeignOp, GridOp, IndexedOp, LoopOp
from .ops.memory import check_strictly
from .ops.requirements import (
    BOOL,
    COUNTERS,
    Fault,
    as_text,
    is_integer,
    require,
    require_same,
)

_ROLES = ("prefetch", "input", "output", "scratch")


class MalformedKernel(Exception):
    """A pass has a bug."""


def verify(kernel: Kernel, strict: bool = True) -> None:
    """Raises `MalformedKernel` at the first fault.

    A target whose emitters can do without may give up what is checked only if `strict`: buffers are
    in the order of their roles, no access is to a ref_index, and static indices are in bounds.
    """
    _Verifier(kernel, strict).run()


class _Verifier:
    def __init__(self, kernel: Kernel, strict: bool) -> None:
        self._kernel, self._strict = kernel, strict
        self._defined: set[Value] = set()
        self._in_scope: set[Value] = set()

    def run(self) -> None:
        kernel, where = self._kernel, "the kernel"
        try:
            roles = [buffer.role for buffer in kernel.buffers]
            if self._strict:
                require_same("buffers", roles, sorted(roles, key=_ROLES.index))
            self._define([buffer.ref for buffer in kernel.with_role("prefetch")], None)
            # A target may list the refs that the body allocates among the scratch buffers.
            listed = [x for x in kernel.with_role("scratch") if x.ref.producer is not None]
            given = [x for x in kernel.buffers if x not in listed]
            index_maps: set[Region] = set()
            for position, buffer in enumerate(given):
                where = f"buffer {buffer.label}"
                _check_buffer(buffer, given[:position])
                if buffer.index_map not in index_maps:
                    index_maps.add(buffer.index_map)
                    self._region(buffer.index_map)
            where = "the kernel"
            self._define([x.ref for x in given if x.role != "prefetch"], None)
            require(not kernel.body.args and not kernel.body.results, "it takes or returns values")
            self._region(kernel.body)
            require(all(x.ref in self._defined for x in listed), "nothing allocates a buffer")
        except Fault as fault:
            raise MalformedKernel(f"{where}: {fault}") from None

    def _region(self, region: Region) -> None:
        self._define(region.args, None)
        for op in region.ops:
            try:
                self._op(op)
            except Fault as fault:
                raise MalformedKernel(f"{op.name}: {fault}") from None
        self._use(region.results, "a region's result")
        self._in_scope.difference_update(region.args, *(op.results for op in region.ops))

    def _define(self, values: Sequence[Value], producer: Op | None) -> None:
        for value in values:
            require(value not in self._defined, "a value is defined twice")
            require(value.producer is producer, "a value has the wrong producer")
            _check_value(value)
            self._defined.add(value)
            self._in_scope.add(value)

    def _use(self, values: Sequence[Value], what: str) -> None:
        for position, value in enumerate(values):
            if value not in self._in_scope:
                raise Fault(f"{what} {position} is not in scope")

    def _op(self, op: Op) -> None:
        self._use(op.operands, "operand")
        for region in op.regions:
            self._region(region)
        self._define(op.results, op)
        require(type(op) is op.definition.op_class, "it is not of the class of its definition")
        if isinstance(op, ForeignOp):
            return
        _check_signature(op)
        inside = any(inner.effectful for region in op.regions for inner in region.ops)
        expected = inside or op.has(Trait.EFFECT) or bool(op.params.get("volatile"))
        require_same("effectful", op.effectful, expected)
        if isinstance(op, GridOp):
            require(0 <= op.axis < len(self._kernel.grid), "the grid has no such axis")
        op.definition.check(op)
        if self._strict and isinstance(op, IndexedOp):
            check_strictly(op)


def _check_value(value: Value) -> None:
    require(isinstance(value.dtype, np.dtype), "a value has no NumPy dtype")
    require(isinstance(value.shape, tuple), "a shape is no tuple")
    require(value.is_ref or None not in value.shape, "an array has a dynamic size")
    if value.facts is None:
        return
    (low, high), alignment = value.facts
    if value.dtype == BOOL:
        least, greatest = 0, 1
    else:
        require(is_integer(value), "a value that is no integer has facts")
        least, greatest = int(jnp.iinfo(value.dtype).min), int(jnp.iinfo(value.dtype).max)
    if not least <= low <= high <= greatest:
        raise Fault(f"the bounds {low} to {high} are no range of {value.dtype}")
    require(alignment > 0 and alignment.bit_count() == 1, "an alignment is no power of two")


def _check_buffer(buffer: Buffer, earlier: Sequence[Buffer]) -> None:
    array, index_map = buffer.array, buffer.index_map
    require(buffer.ref.is_ref, "it is no ref")
    require_same("the rank of its block", len(buffer.block), len(array.shape))
    visible = tuple(dim.block_size for dim in buffer.block if not isinstance(dim, Squeezed))
    require_same("its ref", (buffer.ref.shape, buffer.ref.dtype), (visible, array.dtype))
    require(not index_map.args, "its index map has arguments")
    require_same("the number of block indices", len(index_map.results), len(array.shape))
    require(all(x.type in COUNTERS for x in index_map.results), "a block index is no integer")
    if buffer.alias is not None:
        require(0 <= buffer.alias < len(earlier), "its alias is no earlier buffer")
        require_same("the array of its alias", earlier[buffer.alias].array, array)


def _check_signature(op: Op) -> None:
    definition = op.definition
    kinds = Counter(name[0] if name[0] in "[*" else "" for name in definition.operands)
    most = math.inf if kinds["*"] else kinds[""] + kinds["["]
    if not kinds[""] <= len(op.operands) <= most:
        raise Fault(f"{len(op.operands)} operands for {as_text(definition.operands)}")
    if missing := definition.params - op.params.keys():
        raise Fault(f"it lacks the parameter {min(missing)}")
    if unknown := op.params.keys() - {*definition.params, *definition.notes, *definition.fixed}:
        raise Fault(f"it has the unknown parameter {min(unknown)}")
    require(not op.regions or isinstance(op, LoopOp | ChoiceOp), "it has regions")
