"""Imports the primitives that allocate, access or synchronise refs."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from ...core import compat
from ...core.errors import IndexingError, OutOfScopeError
from ...core.language.effects import PackedView
from ..ir import Value
from ..ir.indexing import Access, Range
from .indexers import Written, as_arrays, as_ref, resolve
from .walker import Importer, access_results, imports, type_of

_ENCODING = ("operand_tree", "results")


def _leaves(eqn: Any, operands: list[Value]) -> list[Any]:
    """The operands, with the integer literals marked, since they may be static indices."""
    return [
        Written(int(atom.val))
        if isinstance(atom, compat.Literal) and atom.aval.dtype.kind in "iu" and not atom.aval.shape
        else value
        for atom, value in zip(eqn.invars, operands)
    ]


def _access(importer: Importer, name: str, access: Access, **hints: Any) -> Sequence[Value]:
    if None in access.index.shape:
        raise _dynamic_size_error(importer, access)
    if access.index.repeats and name == "load" and access.mask is None:
        return [_load_once(importer, access, hints)]
    if access.index.repeats:
        access = access.replace(index=as_arrays(importer, access.index))
    operands, params = access.pack()
    params |= {key: value for key, value in hints.items() if value}
    types = access_results(name, access)
    return importer.add(name, operands, types, params, effectful=bool(hints.get("volatile")))


def _load_once(importer: Importer, access: Access, hints: dict[str, Any]) -> Value:
    """A load with a stride of 0, as one of a single position and a broadcast."""
    dims = tuple(
        Range(dim.start, min(dim.size, 1)) if isinstance(dim, Range) and not dim.stride else dim
        for dim in access.index.dims
    )
    once = access.replace(index=dataclasses.replace(access.index, dims=dims))
    return importer.broadcast(_access(importer, "load", once, **hints)[0], access.index.shape)


@imports("get", "swap", "addupdate")
def _jax_access(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    name = eqn.primitive.name
    count = 1 if name == "get" else 2
    transforms = eqn.params["tree"].unflatten(_leaves(eqn, operands)[count:])
    access = resolve(importer, operands[0], transforms).replace(values=tuple(operands[1:count]))
    return _access(importer, "load" if name == "get" else name, access)


def kernel_arguments(eqn: Any, operands: list[Value]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments and parameters that were given to a `kernel_primitive`."""
    if (tree := eqn.params.get("operand_tree")) is None:
        raise _upstream_error(eqn)
    marked, plain = tree.unflatten(_leaves(eqn, operands)), tree.unflatten(operands)
    arguments = [x if isinstance(x, PackedView) else y for x, y in zip(marked, plain)]
    return arguments, {key: value for key, value in eqn.params.items() if key not in _ENCODING}


def _unpack_masked(importer: Importer, eqn: Any, operands: list[Value]) -> tuple[list[Any], Any]:
    """Also takes upstream's masked load and swap, which code reaches by a private import."""
    if (tree := eqn.params.get("args_tree")) is None or "masked" not in eqn.primitive.name:
        return kernel_arguments(eqn, operands)
    ref, transforms, *_ = tree.unflatten(_leaves(eqn, operands))
    shape = eqn.outvars[0].aval.shape
    first, second = (x and importer.broadcast(x, shape) for x in tree.unflatten(operands)[2:])
    if eqn.primitive.name == "masked_load":
        second = first and second and importer.convert(second, ref.dtype)
    hints = {key: eqn.params.get(key) for key in ("cache_modifier", "eviction_policy")}
    hints["volatile"] = eqn.params.get("is_volatile")
    return [PackedView(ref, transforms), first, second], hints


@imports("masked_load")
def _masked_load(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    (view, mask, other), hints = _unpack_masked(importer, eqn, operands)
    access = resolve(importer, view.ref, view.transforms, masked=mask is not None)
    return _access(importer, "load", access.replace(mask=mask, other=other), **hints)


@imports("masked_swap", "atomic")
def _masked_write(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    (view, value, mask), hints = _unpack_masked(importer, eqn, operands)
    access = resolve(importer, view.ref, view.transforms, masked=mask is not None)
    name = eqn.primitive.name.removeprefix("masked_")
    return _access(importer, name, access.replace(values=(value,), mask=mask), **hints)


@imports("atomic_cas")
def _compare_and_swap(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    (view, *values), _ = kernel_arguments(eqn, operands)
    access = resolve(importer, view.ref, view.transforms)
    return _access(importer, "atomic_cas", access.replace(values=tuple(values)))


@imports(
    *("dma_start", "dma_wait", "semaphore_signal", "semaphore_wait", "semaphore_read", "delay"),
    *("get_barrier_semaphore", "prng_seed", "prng_random_bits", "debug_check", "subcore_barrier"),
)
def kernel_op(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    arguments, params = kernel_arguments(eqn, operands)
    flat = [
        as_ref(importer, resolve(importer, x.ref, x.transforms)) if isinstance(x, PackedView) else x
        for x in jax.tree.leaves(arguments, is_leaf=lambda x: isinstance(x, PackedView))
    ]
    types = [type_of(variable.aval) for variable in eqn.outvars]
    results = importer.add(eqn.primitive.name, flat, types, params)
    for result in results:
        result.name = "the barrier semaphore" if result.is_ref else ""
    return results


@imports("pipeline_step", "pipeline_block", "pipeline_end")
def _pipeline_mark(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return kernel_op(importer, eqn, operands) if importer.keeps_pipeline_marks else ()


def _allocate(importer: Importer, aval: Any, name: str = "") -> Value:
    (ref,) = importer.add("alloc", (), [type_of(aval)])
    ref.name = name or f"the ref allocated at {importer.location}"
    return ref


def write_whole(importer: Importer, ref: Value, value: Value) -> None:
    _access(importer, "store", resolve(importer, ref, ()).replace(values=(value,)))


def read_whole(importer: Importer, ref: Value) -> Value:
    return _access(importer, "load", resolve(importer, ref, ()))[0]


@imports("run_scoped")
def _run_scoped(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    if (body := eqn.params.get("body")) is None:
        raise _upstream_error(eqn)
    with importer.region() as region, importer.nested():
        names = eqn.params["names"]
        refs = [
            _allocate(importer, ref.aval, name)
            for ref, name in zip(body.invars[len(operands) :], names)
        ]
        region.results = tuple(importer.inline(body, [*operands, *refs]))
    return importer.add("scope", (), [value.type for value in region.results], regions=[region])


@imports("new_ref", "empty_ref")
def _new_ref(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    ref = _allocate(importer, eqn.outvars[0].aval)
    for value in operands:
        write_whole(importer, ref, value)
    return [ref]


@imports("freeze")
def _freeze(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return [read_whole(importer, operands[0])]


@imports("free_ref")
def _free_ref(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return []


@imports("run_state")
def _run_state(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    body, given = eqn.params["jaxpr"], iter(operands)
    refs, results = [], []
    for variable, initialised in zip(body.invars, eqn.params["is_initialized"]):
        value = next(given) if initialised else None
        ref = value if value is not None and value.is_ref else _allocate(importer, variable.aval)
        if value is not None and not value.is_ref:
            write_whole(importer, ref, value)
        refs.append(ref)
        if value is not None:
            results.append((value, ref))
    with importer.nested():
        importer.inline(body, refs)
    return [ref if value.is_ref else read_whole(importer, ref) for value, ref in results]


def _upstream_error(eqn: Any) -> Exception:
    return OutOfScopeError(
        feature=f"upstream Pallas's own {eqn.primitive.name} primitive",
        remedy="Use the function of that name in minipallas.",
        location=compat.user_location(eqn),
    )


def _dynamic_size_error(importer: Importer, access: Access) -> Exception:
    return IndexingError(
        ref=access.ref.root.name,
        problem="a slice with a dynamic size cannot be loaded or stored",
        remedy="Use a static size with a mask. Only a DMA takes a dynamic size.",
        location=importer.location,
    )
