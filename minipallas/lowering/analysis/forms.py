"""Gives each integer value a `Linear` form, so that equal indices and conditions look equal."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ..ir import (
    BroadcastOp,
    ChoiceOp,
    CondOp,
    ConvertOp,
    DeviceIdOp,
    GridOp,
    HintOp,
    IotaOp,
    Kernel,
    LoadOp,
    NumProgramsOp,
    Op,
    ProgramIdOp,
    ScopeOp,
    Trait,
    TransposeOp,
    Value,
)
from .algebra import Algebra
from .arithmetic import BOOL, int_type
from .integers import bounds_of, grid_index_facts, is_arithmetic
from .linear import Atom, Axis, Lane, Linear, Opaque

# A value whose form would be larger is opaque. That bounds time, and the depth of recursion.
_DEEPEST, _MOST_TERMS = 32, 32
_KEEPS_LANES = ("broadcast_in_dim", "reshape", "transpose")


class Forms(Algebra):
    """The forms of one kernel's values, found when they are first asked for.

    With `shallow`, whatever is not a sum is opaque, so that a pass can build any form again.
    """

    def __init__(self, kernel: Kernel, shallow: bool = False) -> None:
        super().__init__()
        self._kernel, self._shallow = kernel, shallow
        self._forms: dict[Value, Linear] = {}

    def of(self, value: Value | int) -> Linear:
        if isinstance(value, int):
            return Linear(value)
        pending = [value]
        while pending:
            if (top := pending[-1]) in self._forms:
                pending.pop()
                continue
            sources = self._sources(top)
            if missing := [x for x in sources or () if x not in self._forms]:
                pending += missing
                continue
            form = None if sources is None else self._derive(top, [self._forms[x] for x in sources])
            self._forms[top] = form if form is not None and self._is_usable(form) else _opaque(top)
        return self._forms[value]

    def axis(self, number: int) -> Axis:
        return Axis(number, grid_index_facts(self._kernel.grid[number].size).bounds)

    def _is_usable(self, form: Linear) -> bool:
        deepest = 0 if self._shallow else _DEEPEST
        return len(form.terms) <= _MOST_TERMS and all(x.depth <= deepest for x in form.terms)

    def _sources(self, value: Value) -> Sequence[Value] | None:
        """The values from whose forms that of `value` follows. None if it is opaque."""
        op = value.producer
        low, high = bounds_of(value)
        if op is None or low == high or not value.size:
            return None
        if isinstance(op, ChoiceOp):
            position = op.results.index(value)
            inner = [*op.operands, *(region.results[position] for region in op.regions)]
            return None if self._shallow else inner
        if isinstance(op, LoadOp):
            return op.operands[1:] if self._reads_a_constant(op) else None
        if isinstance(op, GridOp | DeviceIdOp | IotaOp) or is_arithmetic(op):
            return op.operands
        passes_on = op.name in ("convert_element_type", *_KEEPS_LANES) or isinstance(op, HintOp)
        return op.operands if passes_on and int_type(op.operand.dtype) else None

    @functools.cached_property
    def _constant_refs(self) -> set[Value]:
        kernel = self._kernel
        aliased = {source.ref for source, _ in kernel.aliases}
        return {buffer.ref for buffer in kernel.operands} - aliased - kernel.body.refs_written()

    def _reads_a_constant(self, load: LoadOp) -> bool:
        if self._shallow or load.effectful or load.result.ndim or load.is_masked:
            return False
        return load.ref in self._constant_refs

    def _derive(self, value: Value, args: list[Linear]) -> Linear | None:
        op, type_ = value.producer, int_type(value.dtype)
        assert op is not None and type_ is not None
        if isinstance(op, ProgramIdOp):
            return Linear.of(self.axis(op.axis))
        if isinstance(op, IotaOp):
            axis = op.axis
            return self.wrapped(Linear.of(Lane(axis, (0, value.shape[axis] - 1))), type_)
        if isinstance(op, LoadOp | NumProgramsOp | DeviceIdOp):
            # These give the same each time that they are asked.
            key = op.name, op.operands[:1], op.params.get("index"), op.params.get("axis"), *args
            return None if self._shallow else self._intern(key, lambda: _opaque(value))
        if op.name in _KEEPS_LANES:
            return self._with_moved_lanes(op, args[0])
        if isinstance(op, ScopeOp | HintOp):
            return args[0]
        if isinstance(op, ConvertOp) and type_ == BOOL:
            return self.compare("ne", args[0], Linear(0))
        if isinstance(op, ConvertOp):
            return self.wrapped(args[0], type_)
        if op.has(Trait.COMPARISON):
            return self.compare(op.name, *args)
        return self.apply("select_n" if isinstance(op, CondOp) else op.name, args, type_)

    def _with_moved_lanes(self, op: Op, form: Linear) -> Linear | None:
        if not form.per_element:
            return form
        moves = _moved_axes(op)
        lanes: dict[Atom, Linear] = {}
        for leaf in form.leaves():
            if isinstance(leaf, Lane) and moves is not None:
                lanes[leaf] = Linear.of(Lane(moves[leaf.number], leaf.bounds))
            elif leaf.per_element:
                return None
        return self.substituted(form, lanes)


def _opaque(value: Value) -> Linear:
    return Linear.of(Opaque(value, bounds_of(value)))


def _moved_axes(op: Op) -> dict[int, int] | None:
    """Where each axis of the operand goes. None for a reshape that splits or joins some."""
    if isinstance(op, BroadcastOp):
        return dict(enumerate(op.axes))
    if isinstance(op, TransposeOp):
        return {old: new for new, old in enumerate(op.permutation)}
    source, result = op.operand.shape, op.result.shape
    before, after = ([i for i, n in enumerate(shape) if n > 1] for shape in (source, result))
    if [source[i] for i in before] != [result[i] for i in after] or op.params["dimensions"]:
        return None
    return dict(zip(before, after))
