"""The meshes of a SparseCore. Each core or subcore is one program of a grid."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax

from ....core.errors import ArgumentError
from ....core.language.control import run_scoped
from ....core.language.effects import kernel_primitive
from ....core.language.memory import SPARSE_CORE, TpuMemorySpace
from ...chips import get_sparse_core_info
from ..cores import CoreType
from ..params import CompilerParams, GridDimensionSemantics

# The kind of SparseCore whose kernel is being traced, if any. It is part of jit's cache key.
traced_core = jax.make_user_context(None)
_barrier = kernel_primitive("subcore_barrier")


class _ByName(type):
    def __subclasscheck__(cls, other: type) -> bool:
        return other.__name__ == cls.__name__


class SparseCorePushStreamWarning(UserWarning, metaclass=_ByName):
    """Only upstream's lowering gives this warning. A filter for this class matches upstream's."""


@dataclasses.dataclass(frozen=True)
class SparseCoreParams(CompilerParams):
    """The parameters of a call whose grid is a mesh of SparseCores."""

    upstream_backend: ClassVar[str] = SPARSE_CORE


def _as_on_the_chip(what: str) -> Any:
    return dataclasses.field(default_factory=lambda: getattr(get_sparse_core_info(), what))


class _Mesh:
    core_type: ClassVar[CoreType]
    default_memory_space = TpuMemorySpace.HBM
    upstream_backend = SPARSE_CORE

    def __post_init__(self) -> None:
        for name, count in zip(("num_cores", "num_subcores"), self.shape.values()):
            if not 1 <= count <= (most := getattr(get_sparse_core_info(), name)):
                problem = f"is {count}, but must be between 1 and this chip's {most}"
                raise ArgumentError(function=type(self).__name__, argument=name, problem=problem)

    @property
    def shape(self) -> dict[Hashable, int]:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return math.prod(self.shape.values())

    @property
    def dimension_semantics(self) -> list[GridDimensionSemantics]:
        kinds = GridDimensionSemantics.CORE_PARALLEL, GridDimensionSemantics.SUBCORE_PARALLEL
        return list(kinds[: len(self.shape)])

    def compiler_params(self, params: CompilerParams | None) -> CompilerParams:
        """The parameters of a call whose grid is this mesh."""
        own = SparseCoreParams(**vars(params or CompilerParams()))
        return own.replace(dimension_semantics=self.dimension_semantics)

    def program(self, body: Callable[..., None], scratch: Any) -> Callable[..., None]:
        """`body` as one program of the grid, which has its own copy of all unshared scratch."""
        if isinstance(scratch, Mapping):
            types = _Scratch((), dict(scratch))
        elif scratch is None or isinstance(scratch, tuple | list):
            types = _Scratch(tuple(scratch or ()), {})
        else:
            types = _Scratch((scratch,), {})

        def program(*refs: Any, **named: Any) -> None:
            count = len(refs) - len(types.by_position)
            with traced_core(self.core_type):
                with_operands = functools.partial(body, *refs[:count])
                return _with_own_scratch(with_operands, types, _Scratch(refs[count:], named))

        return program


class _Scratch(NamedTuple):
    """A kernel's scratch, as types or as refs."""

    by_position: tuple[Any, ...]
    by_name: dict[str, Any]


def _with_own_scratch(body: Callable[..., None], types: _Scratch, of_the_call: _Scratch) -> None:
    """Calls `body` with the call's refs for what is shared, and with new ones for the rest."""
    leaves, tree = jax.tree.flatten(types)
    is_shared = [getattr(x, "memory_space", None) is TpuMemorySpace.VMEM_SHARED for x in leaves]

    @functools.wraps(body, assigned=(), updated=())  # Refs get the body's names.
    def scoped(*by_position: Any, **by_name: Any) -> None:
        own = iter(jax.tree.leaves((by_position, by_name)))
        pairs = zip(jax.tree.leaves(of_the_call), is_shared)
        refs = tree.unflatten(ref if shared else next(own) for ref, shared in pairs)
        return body(*refs.by_position, **refs.by_name)

    unshared = tree.unflatten(None if shared else x for x, shared in zip(leaves, is_shared))
    return run_scoped(scoped, *unshared.by_position, **unshared.by_name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScalarSubcoreMesh(_Mesh):
    """A mesh for `pl.kernel`, with one program for the scalar subcore of each SparseCore.

    Attributes:
        axis_name: for `lax.axis_index`.
        num_cores: by default, all that the device has.
    """

    axis_name: Hashable
    num_cores: int = _as_on_the_chip("num_cores")

    core_type = CoreType.SC_SCALAR_SUBCORE

    @property
    def shape(self) -> dict[Hashable, int]:
        return {self.axis_name: self.num_cores}


@dataclasses.dataclass(frozen=True, kw_only=True)
class VectorSubcoreMesh(_Mesh):
    """A mesh for `pl.kernel`, with one program for each vector subcore of each SparseCore.

    Each program has its own scratch, except that those of one core share `pltpu.VMEM_SHARED`.

    Attributes:
        core_axis_name, subcore_axis_name: for `lax.axis_index`.
        num_cores, num_subcores: by default, all that the device has.
    """

    core_axis_name: Hashable
    subcore_axis_name: Hashable
    num_cores: int = _as_on_the_chip("num_cores")
    num_subcores: int = _as_on_the_chip("num_subcores")

    core_type = CoreType.SC_VECTOR_SUBCORE

    @property
    def shape(self) -> dict[Hashable, int]:
        return {self.core_axis_name: self.num_cores, self.subcore_axis_name: self.num_subcores}


def subcore_barrier() -> None:
    """Waits until every vector subcore of this core has reached this line."""
    if traced_core.value is not CoreType.SC_VECTOR_SUBCORE:
        raise ArgumentError(
            function="subcore_barrier",
            argument="this call",
            problem="is not in a kernel on a VectorSubcoreMesh",
            remedy="For TensorCores, use pltpu.core_barrier.",
        )
    _barrier([])
