"""Semaphores and DMA, within a device and between the devices of a mesh."""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import compat
from ..errors import ArgumentError
from .control import loop, run_scoped, when
from .effects import KERNEL_PRIMITIVES, kernel_primitive
from .grid import is_axis_name
from .memory import SemaphoreType, TpuMemorySpace, dma_semaphore, scratch_aval
from .refs import IndirectView, View, as_view, is_ref
from .selection import SelectedRef, takes_selected_refs, with_chosen

_signal = kernel_primitive("semaphore_signal")
_wait = kernel_primitive("semaphore_wait")
_read = kernel_primitive("semaphore_read")
_barrier = kernel_primitive("get_barrier_semaphore")
_dma_start = kernel_primitive("dma_start", sources=1)
_dma_wait = kernel_primitive("dma_wait", sources=1)
# It returns a ref of its own, on which effects stay inside the kernel.
KERNEL_PRIMITIVES["get_barrier_semaphore"].ref_allocating = True


class DeviceIdType(enum.Enum):
    """Whether a `device_id` holds mesh coordinates or a position in the flattened mesh."""

    MESH = "mesh"
    LOGICAL = "logical"


def mesh_axes() -> tuple[tuple[Hashable, int], ...]:
    """The names and sizes of the axes of the enclosing `shard_map`, outermost first."""
    mesh = jax.sharding.get_abstract_mesh()
    return tuple((name, size) for name, size in mesh.shape.items() if name in mesh.manual_axes)


def _destination(function: str, device_id: Any, kind: DeviceIdType | None) -> tuple[Any, Any]:
    """Resolves a `device_id` to (position in the flattened mesh, core), each None if local."""
    if device_id is None:
        return None, None
    if kind is DeviceIdType.LOGICAL and not isinstance(device_id, dict | tuple | list):
        return jnp.asarray(device_id, jnp.int32), None
    sizes = dict(mesh_axes())
    core = None
    if isinstance(device_id, dict):
        named = _split_joint_axes(device_id, sizes)
        others = [name for name in named if name not in sizes]
        if len(others) > 1 or any(isinstance(x, tuple) or not is_axis_name(x) for x in others):
            raise ArgumentError(
                function=function,
                argument="device_id",
                problem=f"names {others}, but the mesh has the axes {list(sizes)}",
                remedy="Use the names of shard_map's axes, and at most the one axis of the cores.",
            )
        core = named[others[0]] if others else None
        if core is not None and not sizes.keys() & named.keys():
            return None, core
        coordinates = [named[name] if name in named else lax.axis_index(name) for name in sizes]
    else:
        coordinates = jax.tree.leaves(device_id)
    if len(coordinates) != len(sizes):
        raise ArgumentError(
            function=function,
            argument="device_id",
            problem=f"has {len(coordinates)} coordinates, but the mesh has the axes {list(sizes)}",
            remedy="Call the kernel inside jax.shard_map, and give one index per mesh axis.",
        )
    position = jnp.int32(0)
    for coordinate, size in zip(coordinates, sizes.values()):
        position = position * size + jnp.asarray(coordinate, jnp.int32)
    return position, core


def _split_joint_axes(device_id: dict[Any, Any], sizes: dict[Hashable, int]) -> dict[Any, Any]:
    """Turns `{("x", "y"): i}` into an index for each of the axes."""
    named = {}
    for key, index in device_id.items():
        if isinstance(key, tuple) and len(key) == 1:
            named[key[0]] = index
        elif isinstance(key, tuple) and all(name in sizes for name in key):
            indices = jnp.asarray(index, jnp.int32)
            for position, name in enumerate(key):
                stride = math.prod(sizes[inner] for inner in key[position + 1 :])
                named[name] = lax.rem(lax.div(indices, np.int32(stride)), np.int32(sizes[name]))
        else:
            named[key] = index
    return named


def _semaphore(sem: Any, function: str, argument: str = "sem", allows_dma: bool = False) -> View:
    view = as_view(sem, function, argument)
    problem, remedy = "", "Allocate it from pltpu.SemaphoreType, and pick one with sems.at[i]."
    if jax.typeof(view.ref).memory_space is not TpuMemorySpace.SEMAPHORE:
        problem = "is not a semaphore"
    elif view.shape:
        problem = f"must be one semaphore, not an array of shape {view.shape}"
    elif view.dtype == dma_semaphore and not allows_dma:
        problem = "must not be a DMA semaphore"
    if problem:
        raise ArgumentError(function=function, argument=argument, problem=problem, remedy=remedy)
    return view


@takes_selected_refs
def semaphore_signal(
    sem_or_view: Any,
    inc: Any = 1,
    *,
    device_id: Any = None,
    device_id_type: DeviceIdType | None = None,
    core_index: Any = None,
    _unsafe_no_write_effect: bool = False,
) -> None:
    """Adds `inc` to a semaphore, on this device or on `device_id`.

    Args:
        sem_or_view: one semaphore.
        device_id: an index along each axis of the mesh, or a dict of those that differ from its
            own.
        device_id_type: with `DeviceIdType.LOGICAL`, `device_id` may be one number in the whole
            mesh.
        core_index: the core on that device.
        _unsafe_no_write_effect: accepted, with no effect.
    """
    device, core = _destination("semaphore_signal", device_id, device_id_type)
    core = core if core_index is None else core_index
    core = None if core is None else jnp.asarray(core, jnp.int32)
    _signal(
        [_semaphore(sem_or_view, "semaphore_signal"), jnp.asarray(inc, jnp.int32), device, core],
        has_device=device is not None,
        has_core=core is not None,
    )


@takes_selected_refs
def semaphore_wait(
    sem_or_view: Any,
    value: Any = 1,
    *,
    decrement: bool = True,
    _unsafe_no_write_effect: bool = False,
) -> None:
    """Waits until a semaphore reaches `value`, and subtracts that unless told not to.

    Args:
        sem_or_view: one semaphore.
        decrement: whether to subtract `value`.
        _unsafe_no_write_effect: accepted, with no effect.
    """
    sem = _semaphore(sem_or_view, "semaphore_wait")
    _wait([sem, jnp.asarray(value, jnp.int32)], decrement=decrement)


@takes_selected_refs
def semaphore_read(sem_or_view: Any) -> Any:
    """A semaphore's count, as an int32.

    Args:
        sem_or_view: one semaphore.
    """
    sem = _semaphore(sem_or_view, "semaphore_read", allows_dma=True)
    return _read([sem], [compat.ShapedArray((), np.int32)])[0]


def get_barrier_semaphore(tag: Hashable | None = None) -> Any:
    """The semaphore that all kernels with this call's `collective_id` share, whatever `tag` is."""
    return _barrier([], [scratch_aval(SemaphoreType.BARRIER, "", "")])[0]


@dataclasses.dataclass(frozen=True)
class AsyncCopy:
    """A DMA. Two descriptors with the same arguments are interchangeable."""

    src_ref: View
    dst_ref: View
    dst_sem: View
    src_sem: View | None = None
    device_id: Any = None
    device_id_type: DeviceIdType | None = None

    @property
    def is_remote(self) -> bool:
        return self.device_id is not None

    def _bind(self, primitive: Any, sems: list[View | None], **params: Any) -> None:
        device, core = _destination("async_remote_copy", self.device_id, self.device_id_type)
        core = None if core is None else jnp.asarray(core, jnp.int32)
        primitive(
            [self.src_ref, self.dst_ref, *sems, device, core],
            has_device=device is not None,
            has_core=core is not None,
            **params,
        )

    def start(self, priority: int = 0, *, add: bool = False) -> None:
        """Starts the copy. With `add`, it adds to the destination."""
        src, dst = self.src_ref, self.dst_ref
        sizes_differ = len(src.shape) != len(dst.shape) or any(
            isinstance(a, int) and isinstance(b, int) and a != b
            for a, b in zip(src.shape, dst.shape)
        )
        if sizes_differ or src.dtype != dst.dtype:
            raise ArgumentError(
                function="async_copy",
                argument="dst_ref",
                problem=f"is {dst.dtype}{list(dst.shape)}, src_ref {src.dtype}{list(src.shape)}",
                remedy="Slice the larger one with .at[...], so that shapes and dtypes are equal.",
            )
        sems = [self.dst_sem, self.src_sem]
        has_src_sem = self.src_sem is not None
        self._bind(_dma_start, sems, has_src_sem=has_src_sem, priority=priority, add=add)

    def wait_send(self) -> None:
        """Waits until the source may be overwritten."""
        if self.src_sem is None:
            raise ArgumentError(
                function="wait_send",
                argument="this copy",
                problem="has no send semaphore",
                remedy="Use wait() for a local copy.",
            )
        self._wait(self.src_sem, "source")

    def wait_recv(self) -> None:
        """Waits until the destination on this device holds the data."""
        self._wait(self.dst_sem, "destination")

    def _wait(self, sem: View, side: str) -> None:
        if sem.dtype != dma_semaphore:
            raise ArgumentError(
                function="wait",
                argument="this copy",
                problem="signals a regular semaphore, which counts copies and not bytes",
                remedy="Wait with pl.semaphore_wait(sem), or use pltpu.SemaphoreType.DMA.",
            )
        self._bind(_dma_wait, [sem], side=side)

    wait_read = wait_send
    wait_write = wait_recv

    def wait(self) -> None:
        """Waits for both ends."""
        if self.src_sem is not None:
            self.wait_send()
        self.wait_recv()


class _LateCopy(AsyncCopy):
    """A DMA whose ends are worked out each time that it is started or waited for."""

    def _on_chosen(self, action: Callable[[AsyncCopy], None]) -> None:
        """Applies `action` to the plain copies that this one stands for."""
        raise NotImplementedError

    def _between(self, src: Any, dst: Any, dst_sem: Any, src_sem: Any) -> AsyncCopy:
        local = make_async_copy(src, dst, dst_sem, src_sem=src_sem)
        where = {"device_id": self.device_id, "device_id_type": self.device_id_type}
        return dataclasses.replace(local, **where)

    def start(self, priority: int = 0, *, add: bool = False) -> None:
        self._on_chosen(lambda copy: copy.start(priority, add=add))

    def wait_send(self) -> None:
        self._on_chosen(AsyncCopy.wait_send)

    def wait_recv(self) -> None:
        self._on_chosen(AsyncCopy.wait_recv)

    wait_read = wait_send
    wait_write = wait_recv


class _SelectedCopy(_LateCopy):
    """A DMA of which `select_ref` chooses some ref or semaphore."""

    def _on_chosen(self, action: Callable[[AsyncCopy], None]) -> None:
        parts = self.src_ref, self.dst_ref, self.dst_sem, self.src_sem
        with_chosen(lambda *chosen: action(self._between(*chosen)), *parts)


class _IndirectCopy(_LateCopy):
    """A DMA that gathers or scatters the rows which an `Indices` names."""

    def _on_chosen(self, action: Callable[[AsyncCopy], None]) -> None:
        ends: list[Any] = [self.src_ref, self.dst_ref]
        side = int(isinstance(self.dst_ref, IndirectView))
        indirect, direct = ends[side], as_view(ends[1 - side], "make_async_copy", "one end")
        values, ignored = indirect.indices.values, indirect.indices.ignored_value
        positions = values[...] if is_ref(values) else jnp.asarray(values)

        def act(rows: Any, other: View) -> None:
            ends[side], ends[1 - side] = indirect.view.at[(rows, *indirect.rest)], other
            action(self._between(ends[0], ends[1], self.dst_sem, self.src_sem))

        if ignored is None:
            return act(positions, direct)

        @loop(0, len(positions))
        def _(row: Any) -> None:
            when(positions[row] != ignored)(lambda: act(positions[row], direct.at[row]))


def make_async_copy(src_ref: Any, dst_ref: Any, sem: Any, *, src_sem: Any = None) -> AsyncCopy:
    """Describes a DMA within this device, without starting it.

    Args:
        src_ref, dst_ref: refs or views of one shape and dtype.
        sem: the DMA semaphore that counts what has arrived.
        src_sem: one that counts what has been read.
    """
    function = "make_async_copy"
    if any(isinstance(x, SelectedRef) for x in (src_ref, dst_ref, sem, src_sem)):
        return _SelectedCopy(src_ref, dst_ref, sem, src_sem)
    if any(isinstance(x, IndirectView) for x in (src_ref, dst_ref)):
        return _IndirectCopy(src_ref, dst_ref, sem, src_sem)
    return AsyncCopy(
        as_view(src_ref, function, "src_ref"),
        as_view(dst_ref, function, "dst_ref"),
        _semaphore(sem, function, allows_dma=True),
        None if src_sem is None else _semaphore(src_sem, function, "src_sem", allows_dma=True),
    )


def async_copy(
    src_ref: Any,
    dst_ref: Any,
    sem: Any,
    *,
    src_sem: Any = None,
    priority: int = 0,
    add: bool = False,
) -> AsyncCopy:
    """Starts a DMA within this device.

    Args:
        src_ref, dst_ref: refs or views of one shape and dtype.
        sem: the DMA semaphore that counts what has arrived.
        src_sem: one that counts what has been read.
        priority: the queue that a TPU puts it in.
        add: whether to add to what `dst_ref` holds.
    """
    copy = make_async_copy(src_ref, dst_ref, sem, src_sem=src_sem)
    copy.start(priority, add=add)
    return copy


def make_async_remote_copy(
    src_ref: Any,
    dst_ref: Any,
    send_sem: Any,
    recv_sem: Any,
    device_id: Any,
    device_id_type: DeviceIdType | None = None,
) -> AsyncCopy:
    """Describes a DMA into `dst_ref` on another device, without starting it.

    Args:
        src_ref, dst_ref: refs or views of one shape and dtype.
        send_sem, recv_sem: DMA semaphores, on this device and on the other.
        device_id, device_id_type: as for `semaphore_signal`.
    """
    local = make_async_copy(src_ref, dst_ref, recv_sem, src_sem=send_sem)
    return dataclasses.replace(local, device_id=device_id, device_id_type=device_id_type)


def async_remote_copy(
    src_ref: Any,
    dst_ref: Any,
    send_sem: Any,
    recv_sem: Any,
    device_id: Any,
    device_id_type: DeviceIdType | None = None,
) -> AsyncCopy:
    """Starts a DMA into `dst_ref` on another device.

    Args:
        src_ref, dst_ref: refs or views of one shape and dtype.
        send_sem, recv_sem: DMA semaphores, on this device and on the other.
        device_id, device_id_type: as for `semaphore_signal`.
    """
    copy = make_async_remote_copy(src_ref, dst_ref, send_sem, recv_sem, device_id, device_id_type)
    copy.start()
    return copy


def sync_copy(src_ref: Any, dst_ref: Any, *, add: bool = False) -> None:
    """Copies a ref, or a pytree of refs, and waits for it.

    Args:
        src_ref, dst_ref: refs or views of one shape and dtype.
        add: whether to add to what `dst_ref` holds.
    """
    pairs = jax.tree.structure(src_ref).flatten_up_to(dst_ref)

    def copy_all(sem: Any) -> None:
        sources = jax.tree.leaves(src_ref)
        for copy in [async_copy(src, dst, sem, add=add) for src, dst in zip(sources, pairs)]:
            copy.wait()

    if pairs:
        run_scoped(copy_all, SemaphoreType.DMA)
