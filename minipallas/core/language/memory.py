"""Memory spaces, and descriptions of the scratch buffers and semaphores that live in them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import compat
from ..calls.limits import check_allocation, check_static
from ..errors import ArgumentError, OutOfScopeError
from .lookalike import Lookalike
from .refs import KernelRef

# The backends that only upstream Pallas lowers.
MOSAIC_GPU, SPARSE_CORE = "Mosaic GPU", "SparseCore"


@dataclasses.dataclass(frozen=True)
class MemoryRef:
    """The type of a buffer in a memory space, as `pltpu.VMEM(shape, dtype)` returns it.

    Attributes:
        inner_aval: its shape and dtype.
        memory_space: such as `pltpu.VMEM`.
        mesh: in a kernel on several meshes, the one whose cores hold it. `buffer @ mesh` sets it.
    """

    inner_aval: Any
    memory_space: Any
    mesh: Any = dataclasses.field(default=None, compare=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inner_aval.shape

    @property
    def dtype(self) -> Any:
        return self.inner_aval.dtype

    def get_array_aval(self) -> Any:
        return self.inner_aval

    def get_ref_aval(self) -> KernelRef:
        return KernelRef(self.inner_aval, self.memory_space)

    def __matmul__(self, mesh: Any) -> MemoryRef:
        return dataclasses.replace(self, mesh=mesh)


@jax.tree_util.register_pytree_with_keys_class
class RefUnion(Sequence[Any]):
    """Groups of scratch buffers that are never in use at the same time, and so may share memory.

    In place of it, `run_scoped` or a kernel gets a sequence of the groups' refs. Here each buffer
    has its own memory, so all of them count against a chip's limit.

    Args:
        refs: for each group, a pytree of buffers in one memory space.
    """

    def __init__(self, *refs: Any) -> None:
        leaves = jax.tree.leaves(refs)
        spaces = {getattr(leaf, "memory_space", None) for leaf in leaves}
        if len(spaces) != 1 or not all(isinstance(leaf, MemoryRef) for leaf in leaves):
            raise ArgumentError(
                function="RefUnion",
                argument="refs",
                problem=f"must be buffers in one memory space, not {refs!r}",
                remedy="Write pl.RefUnion(pltpu.VMEM(shape, dtype), pltpu.VMEM(shape, dtype)).",
            )
        self.refs = refs

    def __getitem__(self, index: Any) -> Any:
        return self.refs[index]

    def __len__(self) -> int:
        return len(self.refs)

    def __repr__(self) -> str:
        return f"RefUnion{self.refs!r}"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.SequenceKey(i), group) for i, group in enumerate(self.refs)], None

    @classmethod
    def tree_unflatten(cls, _: None, groups: Sequence[Any]) -> RefUnion:
        union = cls.__new__(cls)  # Its leaves may be refs by now, which the constructor refuses.
        union.refs = tuple(groups)
        return union


class _Space(Lookalike):
    def __call__(self, shape: Sequence[int], dtype: Any) -> MemoryRef:
        return self.from_type(compat.ShapedArray(tuple(shape), as_dtype(dtype)))

    def from_type(self, aval: Any) -> MemoryRef:
        return MemoryRef(aval, self)

    def like(self, array: Any) -> MemoryRef:
        """A buffer with the shape and dtype of `array`."""
        return self(array.shape, array.dtype)

    def __matmul__(self, mesh: Any) -> SpaceOnMesh:
        return SpaceOnMesh(self, mesh)

    def __str__(self) -> str:
        return self.value


@dataclasses.dataclass(frozen=True)
class SpaceOnMesh:
    """`space @ mesh`. The mesh matters only in a kernel on several meshes."""

    space: _Space
    mesh: Any

    def __call__(self, shape: Sequence[int], dtype: Any) -> MemoryRef:
        return self.space(shape, dtype) @ self.mesh

    def like(self, array: Any) -> MemoryRef:
        return self(array.shape, array.dtype)


class MemorySpace(_Space):
    """The memory spaces that every target knows."""

    ANY = "any"
    DEFAULT = "default"
    ERROR = "error"
    INDEX = "index"
    KEY = "key"


class TpuMemorySpace(_Space):
    """The memory spaces of a TPU."""

    VMEM = "vmem"
    VMEM_SHARED = "vmem_shared"
    SMEM = "smem"
    CMEM = "cmem"
    SEMAPHORE = "semaphore_mem"
    HBM = "hbm"


HOST = jax.memory.Space.Host
# The kernel sees arrays in these spaces whole, and moves their contents itself.
UNWINDOWED_SPACES = ("any", "hbm", "host", "semaphore")

# A semaphore is a counter in semaphore memory. Its dtype tells the kinds apart, so that the kind
# survives when a semaphore leaves one call as an array and enters the next.
semaphore = np.int32
dma_semaphore = np.uint32


class SemaphoreType(enum.Enum):
    """Kinds of semaphore. A member describes one semaphore; call it with a shape for several."""

    REGULAR = "regular"
    DMA = "dma"
    BARRIER = "barrier"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(dma_semaphore if self is SemaphoreType.DMA else semaphore)

    def __call__(self, shape: int | Sequence[int]) -> MemoryRef:
        return TpuMemorySpace.SEMAPHORE([shape] if isinstance(shape, int) else shape, self.dtype)

    def __matmul__(self, mesh: Any) -> MemoryRef:
        return self(()) @ mesh

    def get_array_aval(self) -> Any:
        return self(()).get_array_aval()

    def get_ref_aval(self) -> KernelRef:
        return self(()).get_ref_aval()


def callable_host() -> Any:
    """`HOST`, after making it describe a buffer as the other spaces do: `pl.HOST(shape, dtype)`.

    It is JAX's own object, so that `jax.device_put` takes it. So its class gains a method, but only
    in a program that asks for `pl.HOST`.
    """

    def describe(space: Any, shape: Sequence[int], dtype: Any) -> MemoryRef:
        return MemoryRef(compat.ShapedArray(tuple(shape), as_dtype(dtype)), space)

    if not callable(HOST):
        type(HOST).__call__ = describe  # type: ignore[method-assign]
    return HOST


def as_dtype(dtype: Any) -> Any:
    """The dtype that JAX would give an array of `dtype` now."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def space_name(space: Any) -> str:
    """A space's name: default, any, hbm, vmem, vmem_shared, smem, cmem, semaphore or host."""
    if isinstance(space, SpaceOnMesh):
        space = space.space
    if space is None or space is jax.memory.Space.Device:
        return "default"
    if space is HOST:
        return "host"
    if space is TpuMemorySpace.SEMAPHORE:
        return "semaphore"
    if space in (MemorySpace.ERROR, MemorySpace.INDEX, MemorySpace.KEY):
        return "smem"
    if isinstance(space, _Space):
        return space.value
    reject_foreign(space)
    raise ArgumentError(
        function="pallas_call",
        argument="memory_space",
        problem=f"is {space!r}, which is no memory space of minipallas",
        remedy="Use pl.ANY, pltpu.VMEM, pltpu.SMEM or pltpu.HBM, imported from minipallas.",
    )


def foreign_backend(value: Any) -> str | None:
    """The backend of upstream's to which an object belongs, if it is one that we do not lower."""
    module = type(value).__module__
    if not module.startswith("jax."):
        return None
    if "mosaic_gpu" in module or "mosaic.gpu" in module:
        return MOSAIC_GPU
    return SPARSE_CORE if module.endswith((".sc_core", ".sc_primitives")) else None


def reject_foreign(value: Any) -> None:
    """Refuses an object of one of those backends."""
    if backend := foreign_backend(value):
        raise OutOfScopeError(
            feature=f"upstream's {backend} (got its {type(value).__name__})",
            remedy="Keep upstream's imports in this file, and call minipallas.install() first.",
        )


def scratch_aval(description: Any, function: str, argument: str) -> KernelRef:
    """A new ref type for one leaf of `scratch_shapes`, or one argument of `run_scoped`."""
    aval = _described_ref(description, function, argument)
    check_static(aval.inner_aval, function, argument)
    check_allocation(aval.inner_aval, function, argument)
    return aval


def _described_ref(description: Any, function: str, argument: str) -> KernelRef:
    reject_foreign(description)
    if hasattr(description, "get_ref_aval"):
        aval = description.get_ref_aval()
        space_name(aval.memory_space)
        return KernelRef(aval.inner_aval, aval.memory_space)
    if hasattr(description, "shape") and hasattr(description, "dtype"):
        return MemorySpace.DEFAULT.like(description).get_ref_aval()
    raise ArgumentError(
        function=function,
        argument=argument,
        problem=f"is {description!r}, which describes no buffer",
        remedy="Use pltpu.VMEM(shape, dtype), a pltpu.SemaphoreType or a jax.ShapeDtypeStruct.",
    )
