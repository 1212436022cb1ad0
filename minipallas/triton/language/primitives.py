"""The kernel functions that only Triton has, or that it spells in its own way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core import compat
from ...core.dtypes import is_float
from ...core.errors import ArgumentError
from ...core.language import access
from ...core.language.effects import kernel_primitive
from ...core.language.hints import hint_primitive
from ...lowering.importer.memory import kernel_op
from ...lowering.importer.walker import imports
from ...lowering.table import expansion


def load(
    ref: Any,
    *,
    mask: Any = None,
    other: Any = None,
    cache_modifier: str | None = None,
    eviction_policy: str | None = None,
    volatile: bool = False,
) -> Any:
    """Reads `ref`, or a view such as `ref.at[index]`.

    Args:
        ref: what to read.
        mask: memory is not touched where this is false, so those indices may be out of bounds.
        other: the result where `mask` is false. Without it those elements are undefined.
        cache_modifier: ".ca", ".cg" or ".cv", as in PTX.
        eviction_policy: "evict_first", "evict_normal" or "evict_last".
        volatile: read memory again each time, because another program may have written it.
    """
    return access.load(
        ref,
        mask=mask,
        other=other,
        cache_modifier=cache_modifier,
        eviction_policy=eviction_policy,
        volatile=volatile,
    )


def store(ref: Any, val: Any, *, mask: Any = None, eviction_policy: str | None = None) -> None:
    """Writes `val` to `ref`, or to a view of it, where `mask` is true.

    Args:
        eviction_policy: a hint for the GPU's cache.
    """
    access.store(ref, None, val, mask=mask, eviction_policy=eviction_policy)


_barrier = kernel_primitive("debug_barrier")
imports("debug_barrier")(kernel_op)


@expansion("debug_barrier")
def _one_thread_needs_no_barrier() -> list[Any]:
    return []


def debug_barrier() -> None:
    """Makes the threads of this program wait for each other."""
    _barrier([])


_max_contiguous_p = hint_primitive("max_contiguous")


def max_contiguous(x: Any, values: Sequence[int] | int) -> Any:
    """Returns `x`, with the promise that it counts up in runs of `values`, one for each axis."""
    return _max_contiguous_p.bind(x, values=tuple(int(value) for value in np.atleast_1d(values)))


_approx_tanh_p = compat.Primitive("approx_tanh")
_approx_tanh_p.def_abstract_eval(lambda x: x)
_approx_tanh_p.def_impl(jnp.tanh)
compat.batching_rules[_approx_tanh_p] = lambda _, args, dims: (approx_tanh(*args), dims[0])


def _approx_tanh_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    result = approx_tanh(*primals)
    return result, tangents[0] * (1 - result * result)


compat.jvp_rules[_approx_tanh_p] = _approx_tanh_jvp


@expansion("approx_tanh")
def _exact_tanh(x: Any) -> Any:
    return jnp.tanh(x)


def approx_tanh(x: Any) -> Any:
    """The GPU's one-instruction tanh, good to about 11 bits. Other targets compute the true one.

    Args:
        x: floats.
    """
    if not is_float(jnp.result_type(x)):
        problem = f"must be a float, not {jnp.result_type(x)}"
        raise ArgumentError(function="approx_tanh", argument="x", problem=problem)
    return _approx_tanh_p.bind(x)


_assembly_p: Any = compat.new_primitive(
    "elementwise_inline_asm", lambda *_, results, **params: (list(results), set())
)


def elementwise_inline_asm(
    asm: str,
    *,
    args: Sequence[Any],
    constraints: str,
    pack: int,
    result_shape_dtypes: Sequence[Any],
) -> Sequence[Any]:
    """Applies PTX or AMDGCN assembly to every `pack` elements of `args`.

    Args:
        asm: the instructions, in which `$0`, `$1`... are the results and then the arguments.
        args: arrays of one shape.
        constraints: the registers of those operands, in LLVM's notation, such as "=f,f".
        pack: how many elements of each array one copy of the assembly handles.
        result_shape_dtypes: the types of the results, which have the arguments' shape.
    """
    shapes = {jnp.shape(x) for x in args} | {tuple(x.shape) for x in result_shape_dtypes}
    if len(shapes) != 1 or not result_shape_dtypes:
        raise ArgumentError(
            function="elementwise_inline_asm",
            argument="args",
            problem=f"and at least one result must all have the same shape, not {sorted(shapes)}",
        )
    if pack < 1:
        problem = f"must be at least 1, not {pack}"
        raise ArgumentError(function="elementwise_inline_asm", argument="pack", problem=problem)
    results = tuple(
        compat.ShapedArray(tuple(x.shape), jax.dtypes.canonicalize_dtype(x.dtype))
        for x in result_shape_dtypes
    )
    return _assembly_p.bind(*args, asm=asm, constraints=constraints, pack=pack, results=results)
