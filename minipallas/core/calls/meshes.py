"""`kernel`: a call with one program for each core of a chip, and no pipelining of its operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import compat
from ..errors import OutOfScopeError
from ..language.memory import MemorySpace, TpuMemorySpace, reject_foreign
from ..language.placement import asked_spaces
from ..language.refs import as_view, is_ref
from ..language.specs import BlockSpec
from ..location import kernel_name
from .call import pallas_call

_NEAR_SPACES = {"vmem": TpuMemorySpace.VMEM, "smem": TpuMemorySpace.SMEM}


def kernel(
    body: Any = None,
    out_type: Any = (),
    *,
    mesh: Any,
    scratch_types: Any = (),
    compiler_params: Any = None,
    name: str | None = None,
    out_shape: Any = None,
    scratch_shapes: Any = None,
    **options: Any,
) -> Any:
    """Returns a function that runs `body` on each core of `mesh`. Without `body`, a decorator.

    `body` takes a ref for each argument, output and scratch type. Arguments and outputs stay in
    HBM, unless `with_memory_space_constraint` or `out_type` names another memory. An argument that
    is a `jax.Ref` is updated in place. `out_shape` and `scratch_shapes` are older names for
    `out_type` and `scratch_types`, and `options` are as for `pallas_call`.

    Args:
        compiler_params, name: as for `pallas_call`.
    """
    if isinstance(mesh, Sequence) and len(mesh) == 1 and isinstance(body, Sequence):
        (body,), (mesh,) = body, mesh
    if isinstance(mesh, Sequence):
        raise OutOfScopeError(
            feature="kernels on several meshes at once",
            remedy="Run it on a TPU, where minipallas.install() hands it to upstream Pallas.",
        )
    reject_foreign(mesh)
    if not hasattr(mesh, "compiler_params"):
        raise OutOfScopeError(
            feature=f"kernels on a {type(mesh).__name__}",
            remedy="Use a mesh from minipallas.tpu or .tpu_sc, or pallas_call with a grid.",
        )
    outputs = out_type if out_shape is None else out_shape
    scratch = scratch_types if scratch_shapes is None else scratch_shapes

    def decorate(body: Callable[..., None]) -> Callable[..., Any]:
        on_a_core = mesh.program(body, scratch)

        def call(*args: Any) -> Any:
            leaves, tree = jax.tree.flatten(args)
            operands = [_arrays_in(arg) for arg in args]
            arrays, layout = jax.tree.flatten(operands)
            asked = dict(asked_spaces(arrays))
            spaces = [
                _NEAR_SPACES.get(asked.get(n, ""), MemorySpace.ANY) for n in range(len(arrays))
            ]

            @functools.wraps(body, assigned=(), updated=())  # Refs get the body's names.
            def program(*given: Any, **named: Any) -> Any:
                inputs = iter(jax.tree.leaves(given[: len(args)]))
                refs = [_in_kernel(leaf) if is_ref(leaf) else next(inputs) for leaf in leaves]
                return on_a_core(*tree.unflatten(refs), *given[len(args) :], **named)

            return pallas_call(
                program,
                outputs,
                grid=tuple(mesh.shape.items()),
                in_specs=layout.unflatten([BlockSpec(memory_space=x) for x in spaces]),
                out_specs=jax.tree.map(_unpipelined, outputs),
                scratch_shapes=scratch,
                compiler_params=mesh.compiler_params(compiler_params),
                name=name or kernel_name(body),
                **options,
            )(*operands)

        return call

    return decorate if body is None else decorate(body)


def _in_kernel(ref: Any) -> Any:
    """Outside `jit` a ref is concrete, and lacks the methods that a kernel's refs have."""
    return ref if isinstance(ref, compat.Tracer) else as_view(ref)


def _arrays_in(argument: Any) -> Any:
    """An argument that is an array, or else a list of its leaves that are no refs."""
    arrays = [leaf for leaf in jax.tree.leaves(argument) if not is_ref(leaf)]
    return argument if arrays and arrays[0] is argument else arrays


def _unpipelined(operand: Any) -> BlockSpec:
    asked = operand.get_ref_aval().memory_space if hasattr(operand, "get_ref_aval") else None
    return BlockSpec(memory_space=asked or MemorySpace.ANY)


def core_map(mesh: Any, **options: Any) -> Callable[[Callable[..., None]], None]:
    """Decorates a function that closes over refs, and runs it at once on each core of `mesh`."""

    def run(body: Callable[..., None]) -> None:
        kernel(body, mesh=mesh, **options)()

    return run


def lower_as_mlir(
    f: Callable[..., Any],
    *args: Any,
    static_argnames: Sequence[str] = (),
    platforms: Sequence[str] | None = None,
    dynamic_shapes: bool = False,
    **kwargs: Any,
) -> str:
    """The StableHLO text of `f` for `platforms`, by default the TPU. Shapes must be static.

    Args:
        args, kwargs: those of `f`. Arrays need only a shape and a dtype.
        static_argnames: as for `jax.jit`.
        dynamic_shapes: must be False.
    """
    if dynamic_shapes:
        raise OutOfScopeError(
            feature="kernels with symbolic shapes", remedy="Lower the function once for each shape."
        )
    traced = jax.jit(f, static_argnames=static_argnames).trace(*args, **kwargs)
    return traced.lower(lowering_platforms=tuple(platforms or ["tpu"])).as_text()
