"""Appends ops to a region, folding what is known at once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..core.location import Location
from .analysis import integers
from .analysis.arithmetic import int_type
from .ir import (
    DEFINITIONS,
    ArrayType,
    HintOp,
    Op,
    Region,
    Step,
    Trait,
    Type,
    Value,
)
from .ir.indexing import Access


class Builder:
    """New ops go to the end of `ops`, and get the current `location` and `origin`."""

    def __init__(self, location: Location | None = None) -> None:
        self.ops: list[Op] = []
        self.location = location
        self.origin: Step | None = None
        self._constants: dict[Any, Value] = {}  # Those of the current region.

    def add(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        params: Mapping[str, Any] | None = None,
        *,
        regions: Sequence[Region] = (),
        primitive: Any = None,
        effectful: bool = False,
    ) -> tuple[Value, ...]:
        """Appends an op and returns its results. `effectful` is for an effect it seldom has."""
        results = tuple(map(Value, types))
        op = Op.make(
            name,
            tuple(operands),
            results,
            params or {},
            tuple(regions),
            self.location,
            primitive,
            effectful,
            self.origin,
        )
        op.effectful = effectful or has_effect(op)
        for result in results:
            result.producer = op
        self.infer_facts(op)
        self.ops.append(op)
        return results

    def infer_facts(self, op: Op) -> None:
        """Keeps the facts of an op that has none to infer, such as `program_id`."""
        for position, result in enumerate(op.results):
            result.facts = integers.infer(op, position) or result.facts

    def constant(self, value: Any, dtype: Any, weak: bool = False) -> Value:
        if isinstance(value, int) and jnp.issubdtype(dtype, jnp.integer):
            value = np.uint64(value % 2**64)
        array = np.asarray(value)
        if array.dtype != dtype:
            with np.errstate(all="ignore"):
                array = array.astype(dtype)
        key = array.shape, array.dtype, weak, array.tobytes()
        if key not in self._constants:
            type_ = ArrayType(array.shape, array.dtype, weak)
            self._constants[key] = self.add("constant", (), [type_], {"value": array})[0]
        return self._constants[key]

    def broadcast(
        self, value: Value, shape: Sequence[int], dims: Sequence[int] | None = None
    ) -> Value:
        """`dims` says where the axes of `value` go; by default, last."""
        shape = tuple(shape)
        if value.shape == shape:
            return value
        dims = range(len(shape) - value.ndim, len(shape)) if dims is None else dims
        params = {"shape": shape, "broadcast_dimensions": tuple(dims), "sharding": None}
        weak = isinstance(value.type, ArrayType) and value.type.weak
        return self.add(
            "broadcast_in_dim",
            [value],
            [ArrayType(shape, value.dtype, weak)],
            params,
            primitive=lax.broadcast_in_dim_p,
        )[0]

    def full(self, shape: Sequence[int], value: Any, dtype: Any, weak: bool = False) -> Value:
        return self.broadcast(self.constant(value, dtype, weak), shape)

    def convert(self, value: Value, dtype: Any) -> Value:
        params = {"new_dtype": np.dtype(dtype), "weak_type": False, "sharding": None}
        result = ArrayType(value.shape, np.dtype(dtype))
        return self.fold(
            "convert_element_type", [value], result, params, lax.convert_element_type_p
        )

    def load(self, access: Access, **notes: Any) -> Value:
        operands, params = access.pack()
        result = ArrayType(access.index.shape, access.ref.dtype)
        return self.add("load", operands, [result], params | notes)[0]

    def store(self, access: Access, value: Value, **notes: Any) -> None:
        value = self.broadcast(value, access.index.shape)
        operands, params = access.replace(values=(value,), other=None).pack()
        self.add("store", operands, (), params | notes)

    def fold(
        self,
        name: str,
        operands: Sequence[Value],
        result: ArrayType,
        params: Mapping[str, Any],
        primitive: Any = None,
    ) -> Value:
        """Like `add` for a pure op with one result, but the op is left out if that is known."""
        if (same := DEFINITIONS[name].fold(operands, result, params)) is not None:
            return same
        if name == "convert_element_type" and _converts_exactly(operands[0], result.dtype):
            return self.full(result.shape, operands[0].constant, result.dtype, result.weak)
        (value,) = self.add(name, operands, [result], params, primitive=primitive)
        is_known = value.facts and value.facts.bounds[0] == value.facts.bounds[1]
        if is_known and name != "broadcast_in_dim" and not isinstance(self.ops[-1], HintOp):
            self.ops.pop()
            return self.full(result.shape, integers.bounds_of(value)[0], result.dtype)
        return value

    @contextlib.contextmanager
    def region(self, args: Sequence[Value] = ()) -> Iterator[Region]:
        """Sends new ops to a new region, whose `results` the caller sets."""
        outer = self.ops, self.location, self._constants
        region = Region(tuple(args), [], ())
        self.ops, self._constants = region.ops, {}
        try:
            yield region
        finally:
            self.ops, self.location, self._constants = outer

    @contextlib.contextmanager
    def counting(self, count: Value) -> Iterator[Value]:
        """Sends new ops to a loop of `count` iterations that carries nothing. Gives its counter."""
        zero = self.constant(0, count.dtype)
        counter = Value(ArrayType((), count.dtype), facts=integers.counter_facts(zero, count))
        with self.region([counter]) as body:
            yield counter
        self.add("for", [zero, count], (), regions=[body])


def has_effect(op: Op) -> bool:
    """By its definition, or through the ops in its regions."""
    return op.has(Trait.EFFECT) or any(x.effectful for region in op.regions for x in region.ops)


def _converts_exactly(value: Value, dtype: np.dtype) -> bool:
    """Whether `value` is a constant that NumPy converts to `dtype` as XLA does."""
    number = value.constant
    if number is None or "c" in (value.dtype.kind, dtype.kind):
        return False
    if not jnp.issubdtype(value.dtype, jnp.floating):
        return dtype.kind in "biuf" or abs(int(number)) <= 2**24
    if jnp.issubdtype(dtype, jnp.integer) and (type_ := int_type(dtype)):
        return type_.bounds[0] <= float(number) <= type_.bounds[1]
    return True
