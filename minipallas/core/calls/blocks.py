"""Pairs block specs with arrays, and traces their index maps."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import compat
from ..errors import ArgumentError, BlockSpecError
from ..language.grid import GridAxis
from ..language.memory import UNWINDOWED_SPACES, MemorySpace, TpuMemorySpace, space_name
from ..language.refs import KernelRef, is_ref
from ..language.specs import (
    BlockDim,
    Blocked,
    BlockSpec,
    BoundedSlice,
    Indirect,
    Squeezed,
    block_dim,
    no_block_spec,
)
from ..location import Location, definition
from .foreign import own_spec
from .launch import Operand
from .limits import check_allocation

_WHOLE = BlockSpec()
_ON_CORE = (TpuMemorySpace.SEMAPHORE, TpuMemorySpace.SMEM, TpuMemorySpace.VMEM)


def match_specs(
    specs: Any, tree: Any, argument: str, other: str, location: Location | None
) -> list[BlockSpec]:
    """Gives a spec to each leaf of `tree`. Lists and tuples count as the same thing."""
    if specs is no_block_spec:
        return [_WHOLE] * len(jax.tree.leaves(tree))

    def fail(path: str, problem: str) -> ArgumentError:
        return ArgumentError(
            function="pallas_call",
            argument=argument + path,
            problem=problem,
            remedy=f"Give {argument} the structure of {other}, with a BlockSpec for each array.",
            location=location,
        )

    def match(spec: Any, node: Any, path: str) -> list[BlockSpec]:
        spec = own_spec(spec)
        if node is None and (spec is None or isinstance(spec, BlockSpec)):
            return []
        spec_children, spec_kind = _children(spec)
        children, kind = _children(node)
        if kind is None and (spec is None or spec is no_block_spec):
            return [_WHOLE if spec is None else BlockSpec(memory_space=MemorySpace.ANY)]
        if kind is None and isinstance(spec, BlockSpec):
            return [spec]
        if kind is None or spec_kind != kind:
            raise fail(path, f"is {_describe(spec)}, but {other} has {_describe(node)} there")
        return [
            found
            for (key, inner), (_, child) in zip(spec_children, children)
            for found in match(inner, child, path + jax.tree_util.keystr(key))
        ]

    return match(specs, tree, "")


def _children(node: Any) -> tuple[list[Any], Any]:
    """The (key, child) pairs of a pytree node, and what to compare it by; None for a leaf."""
    pairs, tree = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    if node is None or (jax.tree_util.treedef_is_leaf(tree) and tree.num_leaves):
        return [], None
    return pairs, len(node) if isinstance(node, tuple | list) else tree


def _describe(node: Any) -> str:
    if isinstance(node, tuple | list):
        return f"a sequence of {len(node)}"
    if isinstance(node, dict):
        return f"a dict with the keys {sorted(node)}"
    return "an array" if hasattr(node, "shape") else f"a {type(node).__name__}"


def whole_operand(name: str, value: Any) -> Operand:
    """Describes an array or ref that a kernel closes over."""
    aval = compat.physical_aval(compat.ShapedArray(value.shape, value.dtype))
    space = "any" if is_ref(value) else "default"
    _check_symbolic_sizes(name, aval, (), None)
    if is_ref(value) and jax.typeof(value).memory_space in _ON_CORE:
        space = space_name(jax.typeof(value).memory_space)
    return Operand(name, "closed over", aval, tuple(map(Blocked, aval.shape)), space)


def _check_symbolic_sizes(
    label: str, aval: Any, block: Sequence[BlockDim], location: Location | None
) -> None:
    """Under `jax.export` an array may have any number of blocks, but a block has one size."""
    for size, dim in itertools.zip_longest(aval.shape, block):
        if jax.export.is_symbolic_dim(size) and not isinstance(dim, Blocked | Squeezed):
            raise ArgumentError(
                function="pallas_call",
                argument=label,
                problem=f"has the shape {aval.shape}, and no static block along {size}",
                remedy="Cut that dimension into blocks of a fixed size, or export for each shape.",
                location=location,
            )


class BlockTracer:
    """Describes the operands of one call. Use it inside `tracing_grid`."""

    def __init__(self, grid: tuple[GridAxis, ...], prefetch: Any, location: Location | None):
        self._rank = len(grid)
        self._prefetch, self._prefetch_tree = jax.tree.flatten(prefetch)
        self._location = location
        self._traced: dict[int, Any] = {}

    def describe(
        self, name: str, origin: str, aval: Any, spec: BlockSpec, given: Any
    ) -> tuple[Operand, KernelRef]:
        """The operand, and the type of the kernel's ref. `given` is the argument or out_shape."""
        label = f"{name} ({origin})"
        location = (spec.index_map and definition(spec.index_map)) or self._location
        block = self._block(label, aval, spec, location)
        index_map = None
        if spec.index_map is not None:
            index_map = self._index_map(label, spec.index_map, len(block), location)
        asked = given.get_ref_aval().memory_space if hasattr(given, "get_ref_aval") else None
        space = spec.memory_space
        if space is None:
            space = asked if asked is TpuMemorySpace.SEMAPHORE else MemorySpace.DEFAULT
        is_windowed = space_name(space) not in UNWINDOWED_SPACES
        _check_symbolic_sizes(label, aval, block if is_windowed else (), location)
        shape = tuple(dim.block_size for dim in block if not isinstance(dim, Squeezed))
        ref = KernelRef(compat.ShapedArray(shape, aval.dtype), space)
        if shape != aval.shape:
            check_allocation(ref.inner_aval, "BlockSpec", f"the block of {label}", location)
        physical = compat.physical_aval(aval)
        operand = Operand(
            name=name,
            origin=origin,
            aval=physical,
            block=(*block, *map(Blocked, physical.shape[len(block) :])),
            space=space_name(space),
            index_map=index_map,
            pipeline_mode=spec.pipeline_mode,
            location=location,
            result_space=asked and space_name(asked),
        )
        return operand, ref

    def _block(
        self, label: str, aval: Any, spec: BlockSpec, location: Location | None
    ) -> tuple[BlockDim, ...]:
        if spec.block_shape is None:
            _check_symbolic_sizes(label, aval, (), location)
            return tuple(map(Blocked, aval.shape))
        block = tuple(map(block_dim, spec.block_shape))
        problem = remedy = ""
        if len(block) != aval.ndim:
            problem = (
                f"has a block shape of rank {len(block)}, but the array's shape is {aval.shape}"
            )
            remedy = "Give a size for every dimension; None is a size of 1 that the kernel omits."
        elif odd := [dim for dim in block if isinstance(dim, BoundedSlice | Indirect)]:
            problem, remedy = (
                f"has {odd[0]}",
                "Use it with pltpu.emit_pipeline.",
            )
        elif any(size and not dim.block_size for dim, size in zip(block, aval.shape)):
            problem, remedy = "has a block size of 0", "Make every block size at least 1."
        if problem:
            raise BlockSpecError(operand=label, problem=problem, remedy=remedy, location=location)
        return block

    def _index_map(self, label: str, fn: Any, rank: int, location: Location | None) -> Any:
        def fail(problem: str, remedy: str) -> BlockSpecError:
            problem = f"has an index_map that {problem}"
            return BlockSpecError(operand=label, problem=problem, remedy=remedy, location=location)

        def flat(*args: Any) -> list[Any]:
            args = (*args[: self._rank], *self._prefetch_tree.unflatten(args[self._rank :]))
            if arity_mismatch(fn, len(args)):
                raise fail(
                    f"cannot take {len(args)} arguments",
                    "It gets an index for each axis of the grid, then the scalar-prefetch refs.",
                )
            result = fn(*args)
            indices = list(result) if isinstance(result, tuple | list) else [result]
            for index in indices:
                if not is_index(index):
                    kind = jax.typeof(index).str_short() if _is_number(index) else repr(index)
                    raise fail(f"returns {kind}", "Return integer scalars; divide with //.")
            return indices

        if id(fn) not in self._traced:
            smem = TpuMemorySpace.SMEM
            avals = [compat.ShapedArray((), np.int32)] * self._rank
            avals += [smem.like(jax.typeof(x)).get_ref_aval() for x in self._prefetch]
            jaxpr, constants = compat.trace(flat, avals)
            if constants:
                raise fail(
                    "closes over an array",
                    "Pass the array through pltpu.PrefetchScalarGridSpec, or use Python ints.",
                )
            self._traced[id(fn)] = jaxpr
        jaxpr = self._traced[id(fn)]
        if len(jaxpr.outvars) != rank:
            raise fail(
                f"returns {len(jaxpr.outvars)} indices for a block of rank {rank}",
                "Return one index for each dimension of the array.",
            )
        return jaxpr


def arity_mismatch(fn: Any, count: int, keywords: Iterable[str] = ()) -> str:
    """Why `fn` cannot take `count` arguments and these keywords, or "" if it can."""
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as mismatch:
        return _complaint(fn, count, keywords) or str(mismatch)
    except ValueError:  # It has no signature to check.
        pass
    return ""


def _complaint(fn: Any, count: int, keywords: Iterable[str]) -> str:
    """Python's own words for a call that cannot bind, which say more than those of `inspect`."""
    if inspect.isfunction(fn) and not hasattr(fn, "__signature__"):
        try:
            fn(*range(count), **dict.fromkeys(keywords))
        except TypeError as complaint:
            return str(complaint)
    return ""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.generic | np.ndarray | jax.Array)


def is_index(value: Any) -> bool:
    return (
        _is_number(value)
        and not np.ndim(value)
        and jnp.issubdtype(jnp.result_type(value), jnp.integer)
    )
