"""Checks that a kernel is what passes and emitters take it to be.

It judges them, so it works out shapes and takes operands apart for itself.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core.specs import Squeezed
from .definition import FOREIGN, Trait
from .indexing import Gather, Point, Range
from .nodes import ArrayType, Buffer, Kernel, Op, RefType, Region, Type, Value
from .ops import names_with

_BOOL, _INT32, _INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
_FLAG, _WORD = ArrayType((), _BOOL), ArrayType((), _INT32)
_COUNTERS = (_WORD, ArrayType((), _INT64))
_ROLES = ("prefetch", "input", "output", "scratch")


class MalformedKernel(Exception):
    """A pass has a bug."""


class _Fault(Exception):
    """What is wrong, before it is known where."""


def verify(kernel: Kernel, strict: bool = True) -> None:
    """Raises `MalformedKernel` at the first fault.

    A target whose emitters can do without may give up what is checked only if `strict`: buffers are
    in the order of their roles, no access is to a ref_index, and static indices are in bounds.
    """
    _Verifier(kernel, strict).run()


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise _Fault(problem)


def _same(what: str, found: Any, wanted: Any) -> None:
    if found != wanted:
        raise _Fault(f"{what}: {_text(found)} instead of {_text(wanted)}")


def _text(thing: Any) -> str:
    return f"({', '.join(map(str, thing))})" if isinstance(thing, list | tuple) else str(thing)


def _types(values: Iterable[Value]) -> list[Type]:
    return [value.type for value in values]


# Structure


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
                _same("buffers", roles, sorted(roles, key=_ROLES.index))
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
            _require(not kernel.body.args and not kernel.body.results, "it takes or returns values")
            self._region(kernel.body)
            _require(all(x.ref in self._defined for x in listed), "nothing allocates a buffer")
        except _Fault as fault:
            raise MalformedKernel(f"{where}: {fault}") from None

    def _region(self, region: Region) -> None:
        self._define(region.args, None)
        for op in region.ops:
            try:
                self._op(op)
            except _Fault as fault:
                raise MalformedKernel(f"{op.name}: {fault}") from None
        self._use(region.results, "a region's result")
        self._in_scope.difference_update(region.args, *(op.results for op in region.ops))

    def _define(self, values: Sequence[Value], producer: Op | None) -> None:
        for value in values:
            _require(value not in self._defined, "a value is defined twice")
            _require(value.producer is producer, "a value has the wrong producer")
            _check_value(value)
            self._defined.add(value)
            self._in_scope.add(value)

    def _use(self, values: Sequence[Value], what: str) -> None:
        for position, value in enumerate(values):
            if value not in self._in_scope:
                raise _Fault(f"{what} {position} is not in scope")

    def _op(self, op: Op) -> None:
        self._use(op.operands, "operand")
        for region in op.regions:
            self._region(region)
        self._define(op.results, op)
        if op.definition is FOREIGN:
            return
        _check_signature(op)
        inside = any(inner.effectful for region in op.regions for inner in region.ops)
        expected = inside or op.has(Trait.EFFECT) or bool(op.params.get("volatile"))
        _same("effectful", op.effectful, expected)
        if op.name in ("program_id", "num_programs"):
            _require(0 <= op.params["axis"] < len(self._kernel.grid), "the grid has no such axis")
        for check in _CHECKS.get(op.name, ()):
            check(op)
        if self._strict and (op.has(Trait.ACCESS) or op.name == "ref_index"):
            _check_strictly(op)


def _check_value(value: Value) -> None:
    _require(isinstance(value.dtype, np.dtype), "a value has no NumPy dtype")
    _require(isinstance(value.shape, tuple), "a shape is no tuple")
    _require(value.is_ref or None not in value.shape, "an array has a dynamic size")
    if value.facts is None:
        return
    (low, high), alignment = value.facts
    if value.dtype == _BOOL:
        least, greatest = 0, 1
    else:
        _require(_is_integer(value), "a value that is no integer has facts")
        least, greatest = int(jnp.iinfo(value.dtype).min), int(jnp.iinfo(value.dtype).max)
    if not least <= low <= high <= greatest:
        raise _Fault(f"the bounds {low} to {high} are no range of {value.dtype}")
    _require(alignment > 0 and alignment.bit_count() == 1, "an alignment is no power of two")


def _is_integer(value: Value) -> bool:
    is_integer = value.dtype.kind in "iu" or jnp.issubdtype(value.dtype, jnp.integer)
    return is_integer and not value.is_ref


def _check_buffer(buffer: Buffer, earlier: Sequence[Buffer]) -> None:
    array, index_map = buffer.array, buffer.index_map
    _require(buffer.ref.is_ref, "it is no ref")
    _same("the rank of its block", len(buffer.block), len(array.shape))
    visible = tuple(dim.block_size for dim in buffer.block if not isinstance(dim, Squeezed))
    _same("its ref", (buffer.ref.shape, buffer.ref.dtype), (visible, array.dtype))
    _require(not index_map.args, "its index map has arguments")
    _same("the number of block indices", len(index_map.results), len(array.shape))
    _require(all(x.type in _COUNTERS for x in index_map.results), "a block index is no integer")
    if buffer.alias is not None:
        _require(0 <= buffer.alias < len(earlier), "its alias is no earlier buffer")
        _same("the array of its alias", earlier[buffer.alias].array, array)


def _check_signature(op: Op) -> None:
    definition = op.definition
    kinds = Counter(name[0] if name[0] in "[*" else "" for name in definition.operands)
    most = math.inf if kinds["*"] else kinds[""] + kinds["["]
    if not kinds[""] <= len(op.operands) <= most:
        raise _Fault(f"{len(op.operands)} operands for {_text(definition.operands)}")
    if missing := definition.params - op.params.keys():
        raise _Fault(f"it lacks the parameter {min(missing)}")
    if unknown := op.params.keys() - {*definition.params, *definition.notes, *definition.fixed}:
        raise _Fault(f"it has the unknown parameter {min(unknown)}")
    _require(not op.regions or op.name in ("for", "while", "cond", "scope"), "it has regions")


# The types of each op

_Check = Callable[[Op], None]
_CHECKS: dict[str, list[_Check]] = {}


def _checks(*ops: str | Trait) -> Callable[[_Check], _Check]:
    def register(check: _Check) -> _Check:
        for op in ops:
            for name in names_with(op) if isinstance(op, Trait) else op.split():
                _CHECKS.setdefault(name, []).append(check)
        return check

    return register


def _gives(op: Op, shape: Iterable[int], dtype: Any = None) -> None:
    """It has one result, by default of its first operand's dtype."""
    dtype = op.operands[0].dtype if dtype is None else np.dtype(dtype)
    _same("results", _types(op.results), [ArrayType(tuple(shape), dtype)])


def _require_axes(axes: Sequence[int], rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise _Fault(f"{_text(axes)} are not distinct axes of an array of rank {rank}")


def _without(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    _require_axes(axes, len(shape))
    return [size for axis, size in enumerate(shape) if axis not in axes]


def _permuted(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    _require(not _without(shape, order), "its permutation leaves an axis out")
    return tuple(shape[axis] for axis in order)


@_checks(Trait.ELEMENTWISE, Trait.MOVES, Trait.REDUCTION, Trait.SCAN, Trait.REORDERS, "dot_general")
def _on_arrays(op: Op) -> None:
    _require(not any(x.is_ref for x in (*op.operands, *op.results)), "it takes or gives a ref")


# Ops whose result, or whose second operand, has a dtype of its own.
_TESTS = (*names_with(Trait.COMPARISON), "eq_to", "lt_to", "le_to", "is_finite")
_MIXED = ("convert_element_type", "select_n", "pow", "abs", "real", "imag", "complex")


@_checks(Trait.ELEMENTWISE)
def _elementwise(op: Op) -> None:
    _require(op.results, "it has no result")
    first = op.operands[0]
    for value in (*op.operands, *op.results):
        _same("a shape", value.shape, op.result.shape)
    _require(op.params.get("out_dtype") is None, "it also converts")
    if op.name not in _MIXED:
        for value in op.operands:
            _same("an operand's dtype", value.dtype, first.dtype)
        _same("its dtype", op.result.dtype, _BOOL if op.name in _TESTS else first.dtype)


@_checks(Trait.MOVES)
def _moves(op: Op) -> None:
    for value in (*op.data, *op.results):
        _same("a dtype", value.dtype, op.data[0].dtype)


@_checks("select_n")
def _select(op: Op) -> None:
    which, *cases = op.operands
    _require(len(cases) <= 2 if which.dtype == _BOOL else _is_integer(which), "it has a bad index")


@_checks("convert_element_type")
def _convert(op: Op) -> None:
    _gives(op, op.operands[0].shape, op.params["new_dtype"])


@_checks("bitcast_convert_type")
def _bitcast(op: Op) -> None:
    (x,), result = op.operands, op.result
    _same("its dtype", result.dtype, op.params["new_dtype"])
    _require(x.shape[: result.ndim] == result.shape[: x.ndim], "it changes a leading axis")


@_checks(Trait.HINT, Trait.SCAN, "rev roll dynamic_update_slice")
def _keeps_its_type(op: Op) -> None:
    _gives(op, op.operands[0].shape)


@_checks(Trait.SCAN, "roll take_along")
def _along_an_axis(op: Op) -> None:
    _require_axes([op.params["axis"]], op.operands[0].ndim)


@_checks("constant")
def _constant(op: Op) -> None:
    value = op.params["value"]
    _require(isinstance(value, np.ndarray), "its value is no NumPy array")
    _gives(op, value.shape, value.dtype)
    if op.result.facts and value.size:
        low, high = op.result.facts.bounds
        _require(low <= int(value.min()) and int(value.max()) <= high, "it is out of its bounds")


@_checks("program_id num_programs device_id")
def _position(op: Op) -> None:
    _gives(op, (), _INT32)


@_checks("iota")
def _iota(op: Op) -> None:
    _gives(op, op.params["shape"], op.params["dtype"])
    _require_axes([op.params["dimension"]], op.result.ndim)


@_checks("broadcast_in_dim")
def _broadcast(op: Op) -> None:
    (x,), shape, axes = op.operands, op.params["shape"], op.params["broadcast_dimensions"]
    _gives(op, shape)
    _require_axes(axes, len(shape))
    _require(list(axes) == sorted(axes), "its dimensions are not sorted")
    _same("the number of dimensions", len(axes), x.ndim)
    _require(all(n in (1, shape[a]) for n, a in zip(x.shape, axes)), "it resizes an axis")


@_checks("reshape")
def _reshape(op: Op) -> None:
    _gives(op, op.params["new_sizes"])
    _same("the number of elements", op.result.size, op.operands[0].size)
    _require(op.params.get("dimensions") is None, "it also transposes")


@_checks("transpose")
def _transpose(op: Op) -> None:
    _gives(op, _permuted(op.operands[0].shape, op.params["permutation"]))


@_checks("slice")
def _slice(op: Op) -> None:
    (x,), params = op.operands, op.params
    box = params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim
    _require(all(len(part) == x.ndim for part in box), "its rank is not its operand's")
    for start, limit, stride, size in zip(*box, x.shape):
        _require(0 <= start <= limit <= size and stride > 0, "it is out of bounds")
    _gives(op, (len(range(*bounds)) for bounds in zip(*box)))


@_checks("pad")
def _pad(op: Op) -> None:
    (x, fill), config = op.operands, op.params["padding_config"]
    _same("the shape of its fill", fill.shape, ())
    sizes = zip(x.shape, config)
    _gives(op, (low + n + max(n - 1, 0) * gap + high for n, (low, high, gap) in sizes))


@_checks("concatenate")
def _concatenate(op: Op) -> None:
    axis, shape = op.params["dimension"], op.result.shape
    for part in op.operands:
        _same("a part's other axes", _without(part.shape, [axis]), _without(shape, [axis]))
    _same("its length", shape[axis], sum(part.shape[axis] for part in op.operands))


@_checks("stack unstack")
def _stack(op: Op) -> None:
    (whole,), parts = (op.results, op.operands) if op.name == "stack" else (op.operands, op.results)
    shape = tuple(_without(whole.shape, [op.params["axis"]]))
    _same("its parts", [x.shape for x in parts], [shape] * whole.shape[op.params["axis"]])


@_checks("split")
def _split(op: Op) -> None:
    shape, axis, sizes = op.operands[0].shape, op.params["axis"], op.params["sizes"]
    _same("the sum of its sizes", sum(sizes), shape[axis])
    parts = [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]
    _same("its parts", [x.shape for x in op.results], parts)


@_checks("tile")
def _tile(op: Op) -> None:
    _gives(op, (size * count for size, count in zip(op.operands[0].shape, op.params["reps"])))


@_checks("take_along")
def _take_along(op: Op) -> None:
    (x, indices), axes = op.operands, [op.params["axis"]]
    _same("the dtype of its indices", indices.dtype, _INT32)
    _same("their other axes", _without(indices.shape, axes), _without(x.shape, axes))
    _gives(op, indices.shape)


@_checks(Trait.WINDOW)
def _dynamic_slice(op: Op) -> None:
    x, starts = op.operands[0], op.operands[len(op.data) :]
    if op.name == "dynamic_slice":
        _gives(op, op.params["slice_sizes"])
    window = (op.result if op.name == "dynamic_slice" else op.operands[1]).shape
    _same("the ranks of its starts and window", (len(starts), len(window)), (x.ndim, x.ndim))
    _require(all(_is_integer(s) and not s.shape for s in starts), "a start is no integer scalar")
    _require(all(n <= size for n, size in zip(window, x.shape)), "its window is too large")


@_checks(Trait.REDUCTION)
def _reduction(op: Op) -> None:
    _gives(op, _without(op.operands[0].shape, op.params["axes"]), op.params.get("index_dtype"))


@_checks("sort sort_keys")
def _sort(op: Op) -> None:
    _same("results", _types(op.results), _types(op.operands))


@_checks("dot_general")
def _dot(op: Op) -> None:
    (lhs, rhs), ((left, right), (left_batch, right_batch)) = (
        op.operands,
        op.params["dimension_numbers"],
    )
    free = _without(lhs.shape, [*left, *left_batch]) + _without(rhs.shape, [*right, *right_batch])
    paired = [lhs.shape[axis] for axis in (*left_batch, *left)]
    _same("its paired axes", [rhs.shape[axis] for axis in (*right_batch, *right)], paired)
    preferred = op.params["preferred_element_type"]
    _gives(
        op, paired[: len(left_batch)] + free, op.result.dtype if preferred is None else preferred
    )


@_checks("debug_check")
def _condition(op: Op) -> None:
    _same("its condition", op.operands[0].type, _FLAG)


# Control flow


def _require_regions(op: Op, *signatures: tuple[Sequence[Type], Sequence[Type]]) -> None:
    _same("the number of regions", len(op.regions), len(signatures))
    for region, (args, results) in zip(op.regions, signatures):
        _same("a region's arguments", _types(region.args), list(args))
        _same("a region's results", _types(region.results), list(results))


@_checks(Trait.LOOP)
def _carries(op: Op) -> None:
    _same("results", _types(op.results), _types(op.data))
    _require(not any(x.is_ref for x in op.results), "it carries a ref")


@_checks("for")
def _for(op: Op) -> None:
    lower, upper, *carry = _types(op.operands)
    _require(lower == upper and lower in _COUNTERS, "its bounds are not two int32s or int64s")
    _require_regions(op, ([lower, *carry], carry))


@_checks("while")
def _while(op: Op) -> None:
    carry = _types(op.operands)
    _require_regions(op, (carry, [_FLAG]), (carry, carry))


@_checks("cond")
def _cond(op: Op) -> None:
    index = op.operands[0].type
    _require(index in (_FLAG, _WORD), "its index is no bool or int32")
    count = 2 if index == _FLAG else max(len(op.regions), 1)
    _require_regions(op, *[((), _types(op.results))] * count)


@_checks("scope")
def _scope(op: Op) -> None:
    _require_regions(op, ((), _types(op.results)))


# Memory


def _indexed(op: Op) -> tuple[tuple[Any, ...], list[Value]]:
    """The shape that the index of `op` selects, and the operands that follow the index's."""
    (ref, *rest), index = op.operands, op.params["index"]
    _require(ref.is_ref, "its first operand is no ref")
    _same("the rank of its index", len(index.dims), ref.ndim)

    def take(shape: tuple[int, ...]) -> None:
        _require(rest, "its index lacks an operand")
        value = rest.pop(0)
        _require(not value.is_ref and value.dtype in (_INT32, _INT64), "an index is no int32")
        _same("the shape of an index", value.shape, shape)

    sizes = []
    for dim in index.dims:
        if isinstance(dim, Gather):
            _require(dim.indices is None, "an index array is no operand")
            take(index.array_shape)
            continue
        start, size, stride = _fields(dim)
        for field in (start, size):
            if field is None:
                take(())
            else:
                _require(type(field) is int, "a static index is no Python int")
        _require(stride > 0, "a stride is not positive")
        if isinstance(dim, Range):
            sizes.append(size)
    has_arrays = any(isinstance(dim, Gather) for dim in index.dims)
    _require(has_arrays or not index.array_shape, "it has an array shape but no index array")
    _require(0 <= index.array_position <= len(sizes), "its array position is out of range")
    sizes[index.array_position : index.array_position] = index.array_shape
    return tuple(sizes), rest


def _fields(dim: Point | Range) -> tuple[Any, Any, int]:
    return (dim.index, 1, 1) if isinstance(dim, Point) else (dim.start, dim.size, dim.stride)


def _check_strictly(op: Op) -> None:
    ref = op.operands[0]
    _require(not ref.producer or ref.producer.name != "ref_index", "its ref is a ref_index")
    for dim, length in zip(op.params["index"].dims, ref.shape):
        if isinstance(dim, Gather) or op.params["masked"]:
            continue
        start, size, stride = _fields(dim)
        if None not in (start, size, length) and size:
            _require(0 <= start < length - (size - 1) * stride, "an index is out of bounds")


@_checks(Trait.ACCESS)
def _access(op: Op) -> None:
    shape, rest = _indexed(op)
    _require(None not in shape, "it has a dynamic size")
    data = ArrayType(shape, op.operands[0].dtype)
    expected = [data] * {"load": 0, "atomic_cas": 2}.get(op.name, 1)
    if op.params["masked"]:
        expected.append(ArrayType(shape, _BOOL))
    if op.params["has_other"]:
        _require(op.name == "load" and op.params["masked"], "only a masked load has `other`")
        expected.append(data)
    _same("its values and mask", _types(rest), expected)
    _same("results", _types(op.results), [data] if op.has(Trait.FETCHES) else [])


@_checks("alloc get_barrier_semaphore", Trait.VIEW)
def _makes_a_ref(op: Op) -> None:
    _require(len(op.results) == 1 and op.result.is_ref, "it gives no ref")


@_checks(Trait.VIEW)
def _view(op: Op) -> None:
    ref, view = op.operands[0], op.result
    _require(ref.is_ref, "its first operand is no ref")
    shape = view.shape
    if op.name == "ref_index":
        shape, rest = _indexed(op)
        _require(not rest, "it has operands beyond its index")
    elif op.name == "ref_transpose":
        shape = _permuted(ref.shape, op.params["permutation"])
    elif op.name == "ref_reshape" and None not in (*ref.shape, *shape):
        _same("the number of elements", view.size, ref.size)
    dtype = view.dtype if op.name == "ref_bitcast" else ref.dtype
    _same("its view", view.type, RefType(shape, dtype, ref.space))


@_checks(Trait.SYNC)
def _sync(op: Op) -> None:
    names = [
        name.strip("[]")
        for name in op.definition.operands
        if name[0] != "[" or op.params[f"has_{name.strip('[]')}"]
    ]
    _same("the number of operands", len(op.operands), len(names))
    for name, value in zip(names, op.operands):
        if name.endswith("sem"):
            _same(f"the space of {name}", value.space, "semaphore")
        elif name in ("src", "dst"):
            _require(value.is_ref, f"{name} is no ref")
        else:
            _same(name, value.type, _WORD)
