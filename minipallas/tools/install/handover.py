"""Hands SparseCore and Mosaic GPU kernels to upstream Pallas, which alone lowers those.

A kernel is traced before JAX says for which platform it is. So the device that the code sees
decides. On a CPU that poses as the kernel's chip it may go either way, and is traced for both.
"""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import platform_dependent

from ...core import compat, settings
from ...core.calls import meshes
from ...core.calls.foreign import UpstreamKernel, upstream_backend_of
from ...core.calls.launch import OBSERVERS
from ...core.errors import MinipallasError, OutOfScopeError
from ...core.language.effects import KernelEffect
from ...core.language.memory import HOST, MOSAIC_GPU, SPARSE_CORE, TpuMemorySpace, space_name
from ...core.language.placement import asked_spaces
from ...core.language.refs import is_ref
from ...core.location import caller, kernel_name
from .forwarding import for_upstream, forwarding, in_upstream, translating
from .translation import Translator

_PACKAGE = __name__.partition(".tools.")[0]
Launcher = Callable[..., Any]
# Whether the kernel that we are tracing is one that upstream has traced too.
upstream_stands_by = contextvars.ContextVar("upstream_stands_by", default=False)
_OLD_SPELLINGS = {"out_shape": "out_type", "scratch_shapes": "scratch_types"}

# Stands for a call that cannot run on the CPU, and raises its `error` if it is lowered.
_refusal_p = compat.new_primitive(
    "refusal", lambda *, results, error: (list(results), {KernelEffect()})
)
# Has some effects in JAX's eyes, and does nothing.
_effects_p = compat.new_primitive("effects", lambda *, kept: ([], set(kept)))


def _raise(ctx: Any, *, results: Any, error: Exception) -> Any:
    raise error


def _pass_tokens_on(ctx: Any, *, kept: Any) -> list[Any]:
    ctx.set_tokens_out(ctx.tokens_in)
    return []


compat.register_lowering(_refusal_p, _raise)
compat.register_lowering(_effects_p, _pass_tokens_on)


class Handover:
    """Makes the functions that code gets under `install()`, in place of ours and of upstream's."""

    def __init__(self, translate: Translator) -> None:
        self.translate = translate

    def member(self, suffix: str, name: str, value: Any) -> Any:
        """What code gets for a `value` that our public module with this suffix calls `name`."""
        launchers = {
            "pallas_call": self._pallas_call,
            "kernel": self._kernel,
            "core_map": self._core_map,
        }
        if suffix or name not in launchers:
            return forwarding(value, suffix, name, self.translate)

        @functools.wraps(value)
        def launch(*args: Any, **options: Any) -> Any:
            return launchers[name](value, *args, **options)

        return forwarding(launch, suffix, name, self.translate)

    def member_of_mosaic_gpu(self, name: str, value: Any) -> Any:
        """What code gets for a `value` in upstream's module `mosaic_gpu`."""
        if name.startswith("_") or not inspect.isfunction(value):
            return value
        if name != "kernel":
            return translating(value, self.translate)

        @functools.wraps(value)
        def kernel(body: Any = None, *args: Any, **options: Any) -> Any:
            if body is None:
                return lambda body: kernel(body, *args, **options)
            return _MosaicGpuCall(self.translate, value, body, args, options)

        return kernel

    @staticmethod
    def watched(name: str, value: Any) -> Any:
        """What a module that stays on upstream gets for a `value` in one of upstream's modules."""
        if name not in ("pallas_call", "kernel"):
            return value

        @functools.wraps(value)
        def launch(*args: Any, **options: Any) -> Any:
            for observer in () if in_upstream.value else OBSERVERS:
                title = options.get("name") or (kernel_name(args[0]) if args else name)
                kernel = UpstreamKernel(title, caller(), upstream_backend_of(options))
                observer.left_to_upstream(kernel, can_give_zeros=False)
            return value(*args, **options)

        return launch

    def _pallas_call(self, ours: Launcher, kernel: Any, *args: Any, **options: Any) -> Any:
        if upstream_backend_of(options) != MOSAIC_GPU:
            return ours(kernel, *args, **options)
        theirs = self.translate.module().pallas_call
        return _MosaicGpuCall(self.translate, theirs, kernel, args, options)

    def _kernel(self, ours: Launcher, body: Any = None, *args: Any, **options: Any) -> Any:
        if (backend := upstream_backend_of(options.get("mesh"))) is None:
            return ours(body, *args, **options)
        if body is None:
            return lambda body: self._kernel(ours, body, *args, **options)
        options = {_OLD_SPELLINGS.get(name, name): value for name, value in options.items()}

        def theirs(*args: Any, **options: Any) -> Any:  # It loads upstream only when it is needed.
            return self.translate.module().kernel(*args, **options)

        kind = _MosaicGpuCall if backend == MOSAIC_GPU else _SparseCoreCall
        return kind(self.translate, theirs, body, args, options)

    def _core_map(self, ours: Launcher, mesh: Any, **options: Any) -> Any:
        kernel = sys.modules[_PACKAGE].kernel  # The one that chooses who traces the body.
        return lambda body: kernel(body, mesh=mesh, **options)()


@dataclasses.dataclass(eq=False)
class _Call:
    """What `launcher(body, *args, **options)` returns, where that is a function of upstream's."""

    translate: Translator
    launcher: Launcher
    body: Any
    args: Sequence[Any]
    options: dict[str, Any]

    def __post_init__(self) -> None:
        first = self.body[0] if isinstance(self.body, Sequence) else self.body
        self.__name__ = self.options.get("name") or kernel_name(first)
        self.location = caller()

    def __call__(self, *operands: Any) -> Any:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        """`lower`, `trace` and the other methods of a jitted function."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(jax.jit(self.__call__), name)

    def through_upstream(self, *operands: Any, **changes: Any) -> Any:
        is_several = isinstance(self.body, Sequence)
        body = list(map(for_upstream, self.body)) if is_several else for_upstream(self.body)
        with in_upstream(True):
            options = self.translate(self.options | changes)
            call = self.launcher(body, *self.translate(self.args), **options)
            return call(*self._constrained(operands))

    def _constrained(self, operands: Sequence[Any]) -> Sequence[Any]:
        """Tells upstream in which memories the operands were asked to be."""
        leaves, tree = jax.tree.flatten(operands)
        for position, space in asked_spaces(leaves):
            theirs = HOST if space == "host" else self.translate(TpuMemorySpace(space))
            constrain = self.translate.module(".tpu").with_memory_space_constraint
            leaves[position] = constrain(leaves[position], theirs)
        return tree.unflatten(leaves)

    def offer_to_the_tools(self, backend: str) -> bool:
        """Tells the tools of the kernel. Returns whether one wants zeros for its results."""
        kernel = UpstreamKernel(self.__name__, self.location, backend)
        return bool([x for x in OBSERVERS if x.left_to_upstream(kernel, can_give_zeros=True)])

    def zeros(self, operands: Sequence[Any]) -> Any:
        results = jax.eval_shape(lambda: self.through_upstream(*operands))
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)


class _SparseCoreCall(_Call):
    def __call__(self, *operands: Any) -> Any:
        mode = settings.parse_mode(self.options.get("interpret"), "kernel")
        if settings.forced_mode() or mode != "device":
            return self._through_ours(*operands)
        if _platform_in_sight() == "tpu":
            return self.through_upstream(*operands)
        if _posed_platform() != "tpu" or (compat.is_top_level() and not OBSERVERS):
            return self._through_ours(*operands)
        return self._for_either(operands)

    def _through_ours(self, *operands: Any) -> Any:
        return meshes.kernel(self.body, *self.args, **self.options)(*operands)

    def _for_either(self, operands: Sequence[Any]) -> Any:
        """What only one of the two Pallases can trace still works on that one's platform."""
        try:
            with warnings.catch_warnings(action="ignore"):
                on_the_chip = _Traced(self.through_upstream, operands)
        except Exception:  # Upstream's error shows once the chip is attached, or named by a mesh.
            return self._through_ours(*operands)
        token = upstream_stands_by.set(True)
        try:
            on_the_cpu = _Traced(self._through_ours, operands)
        except MinipallasError as error:
            if self.offer_to_the_tools(SPARSE_CORE):
                return self.zeros(operands)
            return platform_dependent(tpu=on_the_chip, default=on_the_chip.refusal(error))
        finally:
            upstream_stands_by.reset(token)
        if not on_the_cpu.has_the_types_of(on_the_chip):
            return on_the_cpu()
        return platform_dependent(tpu=on_the_chip, default=on_the_cpu)


class _MosaicGpuCall(_Call):
    def __call__(self, *operands: Any) -> Any:
        if self.offer_to_the_tools(MOSAIC_GPU):
            return self.zeros(operands)
        is_forced = settings.forced_mode() is not None
        is_posed = _posed_platform() == "gpu" and _platform_in_sight() == compat.HOST_PLATFORM
        if self.options.get("interpret") or not (is_forced or is_posed):
            return self.through_upstream(*operands)
        if is_forced or compat.is_top_level():
            return self._interpreted(*operands)
        on_the_chip = _Traced(self.through_upstream, operands)
        try:
            on_the_cpu = _Traced(self._interpreted, operands)
        except OutOfScopeError as error:
            return platform_dependent(cuda=on_the_chip, default=on_the_chip.refusal(error))

        def with_the_same_effects() -> Any:
            """JAX wants a token from the chosen branch for each ordered effect of any branch."""
            _effects_p.bind(kept=on_the_cpu.ordered_effects)
            return on_the_chip()

        return platform_dependent(cuda=with_the_same_effects, default=on_the_cpu)

    def _interpreted(self, *operands: Any) -> Any:
        params = getattr(self.translate.module(".mosaic_gpu"), "InterpretGPUParams", None)
        if params is None:
            raise OutOfScopeError(
                feature="Mosaic GPU kernels on the CPU, and this JAX has no interpreter for them",
                remedy="Use jax 0.11.2 or later.",
                location=self.location,
            )
        return self.through_upstream(*operands, interpret=params())


class _Traced:
    """A call that has been traced, and that takes effect only if this object is called."""

    def __init__(self, fn: Callable[..., Any], operands: Sequence[Any]) -> None:
        self._closed, shapes = jax.make_jaxpr(lambda: fn(*operands), return_shape=True)()
        self._tree = jax.tree.structure(shapes)

    def __call__(self) -> Any:
        return self._tree.unflatten(compat.eval_jaxpr(*compat.open_jaxpr(self._closed)))

    @property
    def ordered_effects(self) -> frozenset[Any]:
        return frozenset(compat.ordered_effects.filter_in(self._closed.effects))

    def has_the_types_of(self, other: _Traced) -> bool:
        """Upstream has other dtypes for semaphores, and gives an array its ref's memory space."""
        spaces = (jax.typeof(x).memory_space for x in self._closed.consts if is_ref(x))
        results, others = ((x._tree, x._closed.out_avals) for x in (self, other))
        return results == others and all(space_name(x) == "default" for x in spaces)

    def refusal(self, error: Exception) -> Callable[[], Any]:
        """A function with the same results, which raises `error` if it is lowered."""
        results = tuple(self._closed.out_avals)
        return lambda: self._tree.unflatten(_refusal_p.bind(results=results, error=error))


def _platform_in_sight() -> str:
    """That of the abstract mesh in force, or else of the default device, whatever it poses as."""
    device = jax.sharding.get_abstract_mesh().abstract_device or jax.config.jax_default_device
    return getattr(device, "platform", device) or jax.default_backend()


def _posed_platform() -> str | None:
    return getattr(settings.posed_chip.value, "platform", None)
