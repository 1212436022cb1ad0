"""Walks a jaxpr, and splices JAX functions into the IR."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ...core import compat
from ...core.calls.launch import PRINTS
from ...core.dtypes import is_key
from ...core.errors import NestingError
from ...core.language.effects import KernelEffect
from ...core.language.grid import GridAxis
from ...core.language.memory import HOST, MemorySpace, TpuMemorySpace, space_name
from ...core.language.refs import KernelRef
from ...core.location import Location
from ...core.settings import NESTING_LIMIT
from ..analysis.integers import DYNAMIC_SIZE_FACTS, between, grid_index_facts
from ..builder import Builder
from ..failures import blame
from ..ir import DEFINITIONS, ArrayType, RefType, Trait, Type, Value, is_64_bit
from ..ir.indexing import Access

Handler = Callable[["Importer", Any, list[Value]], Sequence[Value]]
# How to import the primitives that do not become one op of the same name.
_HANDLERS: dict[str, Handler] = {}
KEYED = "a primitive on PRNG keys"
PLAIN = "any other primitive"
# JAX's own functions nest a few calls, which must not count against the user.
_LIBRARY_DEPTH = 8


def imports(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


def is_translated(name: str) -> bool:
    """Whether a built-in primitive always becomes ops of other names."""
    return name in _HANDLERS and name not in DEFINITIONS


def type_of(aval: Any) -> Type:
    """The IR's type for `aval`. PRNG keys become their data."""
    if isinstance(aval, compat.AbstractRef):
        inner = type_of(aval.inner_aval)
        return RefType(inner.shape, inner.dtype, space_name(aval.memory_space))
    if not isinstance(aval.dtype, np.dtype):
        aval = compat.physical_aval(aval)
    return ArrayType(aval.shape, aval.dtype, aval.weak_type)


_SPACES = {space_name(s): s for s in (*MemorySpace, *TpuMemorySpace, HOST)}


def aval_of(type_: Type) -> Any:
    if isinstance(type_, RefType):
        shape = tuple(size or 0 for size in type_.shape)
        return KernelRef(compat.ShapedArray(shape, type_.dtype), _SPACES.get(type_.space))
    return compat.ShapedArray(type_.shape, type_.dtype)


class Traced(NamedTuple):
    jaxpr: Any
    constants: Sequence[Any]

    @property
    def result_types(self) -> list[Type]:
        return [type_of(atom.aval) for atom in self.jaxpr.outvars]


def trace(fn: Callable[..., Any], types: Sequence[Type], x64: bool = False) -> Traced:
    """Traces `fn`. Types alone decide whether x64 is on, never the user's setting."""

    def flat(*args: Any) -> list[Any]:
        return jax.tree.leaves(fn(*args))

    # The IR's types have no shardings, so new arrays must not get one from the user's mesh.
    with (
        compat.lowering_scope(x64 or any(is_64_bit(type_.dtype) for type_ in types)),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        return Traced(*compat.trace(flat, [aval_of(type_) for type_ in types]))


@functools.lru_cache(maxsize=4096)
def _trace_helper(fn: Callable[..., Any], types: tuple[Type, ...], static: Any) -> Traced:
    wide = any(isinstance(value, np.dtype) and is_64_bit(value) for _, value in static)
    return trace(functools.partial(fn, **dict(static)), types, wide)


def _location_of(eqn: Any, outer: Location | None) -> Location | None:
    location = compat.user_location(eqn) or outer
    scopes = (*(outer.scopes if outer else ()), *compat.named_scopes(eqn))
    return dataclasses.replace(location, scopes=scopes) if location and scopes else location


def _element(ref: Any, position: int) -> Any:
    return ref[position]


class Importer(Builder):
    """A builder that also takes jaxprs and JAX functions."""

    def __init__(
        self,
        grid: tuple[GridAxis, ...] = (),
        mesh: tuple[tuple[Hashable, int], ...] = (),
        location: Location | None = None,
    ) -> None:
        super().__init__(location)
        self.grid, self.mesh = grid, mesh
        # For each open `inner_grid`: its indices, and then its sizes.
        self.inner_grids: list[list[Value]] = []
        # In a device's share of a call: the ref and the sizes that `Launch.origins` describes.
        self.origins: tuple[Value | None, dict[int, int]] = None, {}
        # Whether an index that is written out of bounds is left for a check at run time.
        self.defers_bounds = False
        # Whether the marks of `emit_pipeline` become ops, which must then be turned into guards.
        self.keeps_pipeline_marks = False
        # Whether an index into a view stays apart from the view's own, for a check of its bounds.
        self.keeps_views = False
        # As `Launch.order`.
        self.order = 0
        # What becomes of a `checkify.check`. By default it is a `debug_check`.
        self.ignores_checks = self.keeps_checks = False
        self._depth = 0
        self._follows_source = True

    def call(self, fn: Callable[..., Any], *operands: Value, **static: Any) -> list[Value]:
        """Appends the ops of `fn(*operands, **static)`, and returns its flattened results.

        The trace is cached, so `fn` should be a module-level function and `static` hashable.
        """
        types = tuple(operand.type for operand in operands)
        return self.splice(_trace_helper(fn, types, tuple(static.items())), operands)

    def apply(self, fn: Callable[..., Any], *operands: Value | int, **static: Any) -> Value:
        """`call` for one result. A Python int takes the dtype of the first other operand."""
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), np.int32)
        values = [x if isinstance(x, Value) else self.constant(x, dtype) for x in operands]
        return self.call(fn, *values, **static)[0]

    def grid_query(self, name: str, axis: int) -> Value:
        """`program_id` or `num_programs`, of an axis that counts those of `vmap`."""
        size, is_index = self.grid[axis].size, name == "program_id"
        if size == 1 or (size is not None and not is_index):
            return self.constant(0 if is_index else size, np.int32)
        (value,) = self.add(name, (), [ArrayType((), np.dtype(np.int32))], {"axis": axis})
        value.facts = grid_index_facts(size) if is_index else DYNAMIC_SIZE_FACTS
        return value

    def index_in_call(self, axis: int) -> Value:
        """What the user's code sees as `program_id`, which counts other devices' steps too."""
        own, (ref, sizes) = self.grid_query("program_id", axis), self.origins
        if ref is None or axis not in sizes:
            return own
        steps = self.grid[axis].size or 1
        share = self.apply(_element, ref, position=list(sizes).index(axis))
        share.facts = between(0, sizes[axis] // steps - 1)
        return self.apply(jax.lax.add, self.apply(jax.lax.mul, share, steps), own)

    def splice(self, traced: Traced, operands: Sequence[Value]) -> list[Value]:
        """Appends a traced function's ops, all at the current location."""
        with self.nested(follows_source=False, levels=0):
            constants = [self.array(constant) for constant in traced.constants]
            return self.inline(traced.jaxpr, [*constants, *operands])

    @contextlib.contextmanager
    def nested(self, follows_source: bool = True, levels: int = 1) -> Iterator[None]:
        saved = self._depth, self._follows_source, self.location
        self._depth += levels
        self._follows_source &= follows_source
        try:
            if self._depth > NESTING_LIMIT + (0 if self._follows_source else _LIBRARY_DEPTH):
                raise NestingError(limit=NESTING_LIMIT, location=self.location)
            yield
        finally:
            self._depth, self._follows_source, self.location = saved

    def inline(self, jaxpr: Any, args: Sequence[Value]) -> list[Value]:
        """Appends the ops of `jaxpr`, and returns its results."""
        jaxpr, own = compat.open_jaxpr(jaxpr)
        constants = [self.array(constant) for constant in own]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

        def read(atom: Any) -> Value:
            if isinstance(atom, compat.Literal):
                return self.array(atom.val, atom.aval)
            return values[atom]

        outer = self.location
        for eqn in jaxpr.eqns:
            if self._follows_source:
                self.location = _location_of(eqn, outer)
            try:
                results = self.equation(eqn, list(map(read, eqn.invars)))
            except Exception as failure:
                blame(failure, eqn.primitive.name, self.location)
                raise
            values.update(zip(eqn.outvars, results))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: Any, operands: list[Value]) -> Sequence[Value]:
        """Appends the ops of one equation, and returns its results."""
        if self.order and eqn.primitive.name in PRINTS:
            return []
        handler = _HANDLERS.get(eqn.primitive.name) if compat.is_built_in(eqn.primitive) else None
        if handler is None:
            avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
            extended = [aval for aval in avals if not isinstance(aval.dtype, np.dtype)]
            has_keys = any(is_key(aval.dtype) for aval in extended)
            # A callback is called once, and sees keys as their data.
            handler = _HANDLERS[KEYED if has_keys and eqn.primitive.name not in PRINTS else PLAIN]
        return handler(self, eqn, operands)

    def array(self, array: Any, aval: Any = None) -> Value:
        """A constant. An array of one repeated value becomes a broadcast scalar."""
        if hasattr(array, "dtype") and is_key(array.dtype):
            array, aval = compat.key_data(array), None
        data = np.asarray(array)
        dtype, weak = (data.dtype, False) if aval is None else (aval.dtype, aval.weak_type)
        if data.ndim and not data.size:
            return self.full(data.shape, 0, dtype)
        if data.ndim and data.tobytes() == data.reshape(-1)[:1].tobytes() * data.size:
            return self.full(data.shape, data.reshape(-1)[0], dtype, weak)
        return self.constant(data, dtype, weak)


def _ir_op_abstract_eval(*_: Any, op: str, types: Sequence[Type], **__: Any) -> Any:
    effects = {KernelEffect()} if Trait.EFFECT in DEFINITIONS[op].traits else set()
    return [aval_of(type_) for type_ in types], effects


_ir_op_p = compat.new_primitive("ir_op", _ir_op_abstract_eval)


def ir_op(
    name: str,
    operands: Sequence[Any],
    types: Sequence[Type] = (),
    **params: Any,
) -> list[Any]:
    """In an expansion: emits exactly this op, which may be one that only a target knows."""
    items = tuple(params.items())
    return _ir_op_p.bind(*operands, op=name, types=tuple(types), params=items)


def access_op(name: str, access: Access, **params: Any) -> Any:
    """In an expansion: emits a load, store, swap or atomic, and returns its result, if any."""
    operands, packed = access.pack()
    results = ir_op(name, operands, access_results(name, access), **{**params, **packed})
    return results[0] if results else None


def access_results(name: str, access: Access) -> list[Type]:
    if not DEFINITIONS[name].op_class.fetches:
        return []
    return [ArrayType(access.index.shape, access.ref.dtype)]


@imports("ir_op")
def _import_ir_op(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    params = eqn.params
    return importer.add(params["op"], operands, params["types"], dict(params["params"]))
