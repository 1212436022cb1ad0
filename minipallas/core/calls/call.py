"""`pallas_call`."""

from __future__ import annotations

import dataclasses
import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax

from .. import compat, settings
from ..caching.reuse import EagerRunner
from ..errors import ArgumentError
from ..language import hostcall
from ..language.memory import reject_foreign
from ..language.placement import asked_spaces
from ..language.specs import CompilerParams, CostEstimate, GridSpec, no_block_spec
from ..location import caller, kernel_name
from .foreign import is_upstream
from .launch import OBSERVERS
from .tracing import Request, trace_call

# Ops that can fail while a kernel runs on the CPU, even outside checked mode.
_FALLIBLE = frozenset({"semaphore_wait", "dma_wait", "debug_check", "check", "subcore_barrier"})


class _Callable:
    """A jitted call. Run eagerly, it raises the faults that it finds as their own exceptions."""

    def __init__(self, request: Request) -> None:
        self.__name__, self._request = request.name, request
        self._placed: dict[Any, _Callable] = {}
        # The jitted function must not refer to this object: the circle would delay freeing both.
        self._may_fail = may_fail = threading.Event()

        def call(*args: Any) -> Any:
            try:
                with jax.named_scope(request.name):
                    results, launch = trace_call(request, args)
            except Exception as error:
                for observer in OBSERVERS:
                    observer.failed(request.name, request.location, error)
                raise
            if launch.is_interpreted or launch.primitive_names & _FALLIBLE:
                may_fail.set()
            return results

        call.__name__ = call.__qualname__ = request.name
        self._jitted = compat.inlined_jit(call)
        self._eager = EagerRunner(self._jitted)

    def __call__(self, *args: Any) -> Any:
        try:
            if not compat.is_top_level():
                jitted = self._for_spaces(asked_spaces(args))._jitted
                # JAX would object to NaN in the padding of what a jit keeps for its backward pass.
                is_watched = jax.debug_nans.value or jax.debug_infs.value
                return (jitted.__wrapped__ if is_watched else jitted)(*args)
            results = self._eager.run(args)
            if self._may_fail.is_set():
                jax.block_until_ready(results)
        except (jax.errors.JaxRuntimeError, ValueError):
            with hostcall.original_errors():  # Entered only here, to keep the usual path short.
                raise
        return results

    def _for_spaces(self, spaces: tuple[tuple[int, str], ...]) -> _Callable:
        """The callable for one placement of the arguments.

        A jit hides its caller's tracers, so each placement needs a jit of its own.
        """
        if spaces and spaces not in self._placed:
            self._placed[spaces] = _Callable(dataclasses.replace(self._request, spaces=spaces))
        return self._placed.get(spaces, self)

    def __getattr__(self, name: str) -> Any:
        """`lower`, `trace` and the other methods of a jitted function."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._jitted, name)


def pallas_call(
    kernel: Callable[..., None],
    out_shape: Any,
    *,
    grid_spec: GridSpec | None = None,
    grid: Any = (),
    in_specs: Any = no_block_spec,
    out_specs: Any = no_block_spec,
    scratch_shapes: Any = (),
    input_output_aliases: Mapping[int, int] | None = None,
    debug: bool = False,
    interpret: Any = False,
    name: str | None = None,
    compiler_params: Any = None,
    cost_estimate: CostEstimate | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Callable[..., Any]:
    """Turns a kernel into a function of arrays, which runs it once for every point of a grid.

    Args:
        kernel: a function that takes a ref for each argument, then each output, then each scratch
            buffer. It stores its results in the outputs' refs, and returns nothing.
        out_shape: the shape and dtype of the result, as a `jax.ShapeDtypeStruct` or an array. For
            several results, give a list or another pytree of those.
        grid_spec: the next four arguments as one object, such as a `pltpu.PrefetchScalarGridSpec`.
        grid: the number of steps along each axis, or (name, number) pairs. A number may be a
            traced integer. By default the kernel runs once.
        in_specs: a `BlockSpec` for each array argument. By default each step sees whole arrays.
        out_specs: a `BlockSpec` for each output, with the same default.
        scratch_shapes: buffers and semaphores that last from step to step, such as
            `pltpu.VMEM(shape, dtype)`. A buffer's contents start undefined.
        input_output_aliases: `{i: j}` makes output j start with the contents of input i, and lets
            them share memory. Inputs are counted after their pytrees are flattened.
        debug: print the kernel's IR when it is lowered.
        interpret: False compiles the kernel for the device that JAX runs it on, which may be a CPU.
            True asks for the CPU's lowering on any device: native code or plain JAX on a CPU, and
            plain JAX elsewhere. "checked" runs the steps in order and looks for faults.
            "eager", or a `pl.Eager`, runs the kernel's own Python on concrete values.
            "mosaic" and "triton" lower it for the chip and simulate the result.
            "ptx" also compiles it for a GPU, and runs that code on the CPU, looking for races.
        name: the kernel's name in profiles and errors.
        compiler_params: a `pltpu.CompilerParams` or a `plt.CompilerParams`.
        cost_estimate: a `CostEstimate`, which helps XLA to schedule other work around the call.
        metadata: strings to attach to the custom call.
    """
    if not callable(kernel):
        raise _bad_argument("kernel", f"must be a function, not {kernel!r}")
    if grid_spec is None:
        grid_spec = GridSpec(grid, in_specs, out_specs, scratch_shapes)
    else:
        _check_grid_spec(grid_spec, grid, in_specs, out_specs, scratch_shapes)
    if not isinstance(input_output_aliases, Mapping | None):
        raise _bad_argument("input_output_aliases", f"must be a dict, not {input_output_aliases!r}")
    if not isinstance(cost_estimate, CostEstimate | None):
        raise _bad_argument("cost_estimate", f"must be a pl.CostEstimate, not {cost_estimate!r}")
    reject_foreign(compiler_params)
    if compiler_params is not None and not isinstance(compiler_params, CompilerParams):
        raise _bad_argument(
            "compiler_params",
            f"is a {type(compiler_params).__module__}.{type(compiler_params).__name__}",
            "Use CompilerParams from minipallas.tpu or minipallas.triton.",
        )
    request = Request(
        kernel=kernel,
        out_shape=tuple(out_shape) if isinstance(out_shape, list) else out_shape,
        spec=grid_spec,
        aliases=dict(input_output_aliases or {}),
        mode=settings.parse_mode(interpret, "pallas_call"),
        name=re.sub(r"[^\w.-]", "_", name or kernel_name(kernel), flags=re.ASCII),
        compiler_params=compiler_params,
        cost_estimate=cost_estimate,
        metadata=metadata,
        debug=debug,
        location=caller(),
    )
    return _Callable(request)


def _bad_argument(argument: str, problem: str, remedy: str = "") -> ArgumentError:
    return ArgumentError(function="pallas_call", argument=argument, problem=problem, remedy=remedy)


def _check_grid_spec(spec: Any, grid: Any, in_specs: Any, out_specs: Any, scratch: Any) -> None:
    reject_foreign(spec)
    if is_upstream(spec):
        problem = f"is upstream's {type(spec).__name__}"
        raise _bad_argument("grid_spec", problem, "Make it with minipallas.")
    if not isinstance(spec, GridSpec):
        raise _bad_argument("grid_spec", f"must be a GridSpec of minipallas, not {spec!r}")
    given = {
        "grid": bool(GridSpec(grid).grid),
        "in_specs": in_specs is not no_block_spec,
        "out_specs": out_specs is not no_block_spec,
        "scratch_shapes": bool(scratch),
    }
    for argument, is_given in given.items():
        if is_given:
            raise _bad_argument(argument, "is given beside grid_spec", "Move it into grid_spec.")
