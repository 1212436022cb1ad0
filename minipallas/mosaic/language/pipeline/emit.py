"""The user's side of a pipeline: its arguments, and the buffers that it allocates for them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import jax
from jax import lax

from ....core import compat
from ....core.calls.blocks import arity_mismatch
from ....core.calls.foreign import own_spec
from ....core.errors import ArgumentError, KernelSignatureError
from ....core.language.control import run_scoped, when
from ....core.language.grid import num_programs, program_id
from ....core.language.memory import MemorySpace, space_name
from ....core.language.refs import as_view, is_ref
from ....core.language.specs import BlockSpec, Buffered, no_block_spec
from ....core.location import definition, kernel_name
from ..params import CompilerParams
from . import schedule, windows
from .buffered_ref import BufferedRef, BufferType, is_used_in_place
from .walk import Point, Walk, grid_sizes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PipelineStep:
    """Where a pipeline is. It also unpacks and indexes as `index` does.

    Attributes:
        index: the point of the grid.
        local_index: how many steps this core has taken before.
    """

    index: tuple[Any, ...]
    local_index: Any

    def __getitem__(self, axis: Any) -> Any:
        return self.index[axis]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.index)


def _refuse(argument: str, problem: str, remedy: str = "") -> NoReturn:
    raise ArgumentError(function="emit_pipeline", argument=argument, problem=problem, remedy=remedy)


def _as_tuple(specs: Any) -> tuple[Any, ...]:
    return tuple(specs) if isinstance(specs, tuple | list) else (specs,)


def _is_entry(node: Any) -> bool:
    return node is None or node is no_block_spec or isinstance(node, BufferedRef)


def _paired(entries: Any, refs: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """Each spec or BufferedRef with its operand, and the structure of the body's arguments."""
    leaves, tree = jax.tree.flatten(entries, is_leaf=_is_entry)
    try:
        return list(zip(leaves, tree.flatten_up_to(refs))), tree
    except ValueError:
        problem = f"has {len(refs)} refs, without the structure of its {len(entries)} specs"
        _refuse("the call", problem, "Pass a ref for each BlockSpec: the inputs, then the outputs.")


def _describe_buffers(spec: Any, ref: Any, kind: BufferType) -> BufferedRef | None:
    spec = own_spec(spec)
    if spec is None or spec is no_block_spec or ref is None:
        return None
    if not isinstance(spec, BlockSpec):
        _refuse("a spec", f"is {spec!r}, not a BlockSpec")
    view, mode = as_view(ref, "emit_pipeline", "an operand"), spec.pipeline_mode or Buffered(2)
    if hasattr(view.ref, "batch_dim"):
        _refuse("an operand", "is batched by vmap", "Add a grid axis, or batch the enclosing call.")
    if not all(isinstance(size, int) for size in view.shape):
        remedy = "Pass the whole ref, and compute the grid and the index map from that size."
        _refuse("an operand", "has a size that is computed in the kernel", remedy)
    if kind is BufferType.OUTPUT and (mode.use_lookahead or mode.revisit):
        _refuse("an output's pipeline_mode", "can have neither lookahead nor a revisit mode")
    space = jax.typeof(view.ref).memory_space
    in_hbm = space_name(space) in ("any", "hbm")
    if not in_hbm and is_used_in_place(spec, space) and windows.overhangs(spec, view.shape):
        # A view would reach outside the array, so buffers stand in for it, with its contents.
        space, kind = MemorySpace.ANY, BufferType.INPUT_OUTPUT if kind.is_output else kind
    return BufferedRef.create(
        spec,
        view,
        kind,
        mode.buffer_count,
        use_lookahead=mode.use_lookahead,
        source_memory_space=space,
        is_trivial_windowing=windows.is_whole(spec, view.shape),
        prefetched_count=mode.prefetched_count,
    )


def _allocations(*refs: Any, in_specs: Any = (), out_specs: Any = (), **_: Any) -> tuple[Any, ...]:
    """Describes the buffers of each operand, in the structure of the specs."""
    in_specs, out_specs = _as_tuple(in_specs), _as_tuple(out_specs)
    pairs, tree = _paired((*in_specs, *out_specs), refs)
    inputs = len(jax.tree.leaves(in_specs, is_leaf=_is_entry))
    kinds = [BufferType.INPUT] * inputs + [BufferType.OUTPUT] * (len(pairs) - inputs)
    return tree.unflatten(_describe_buffers(*pair, kind) for pair, kind in zip(pairs, kinds))


def _require_refs(buffers: BufferedRef) -> None:
    if buffers.is_buffered and buffers.window_ref is None:
        remedy = "Pass allocations in which BufferedRef.with_window_ref has bound it."
        _refuse("an input with a prefetched_count", "has no window buffer", remedy)
    if not all(
        map(is_ref, jax.tree.leaves([buffers.window_ref, buffers.sem_recvs, buffers.sem_sends]))
    ):
        _refuse("allocations", "only describe buffers", "Make them with pl.run_scoped first.")


@dataclasses.dataclass(frozen=True, eq=False)
class _Pipeline:
    body: Callable[..., None]
    sizes: Point
    in_specs: tuple[Any, ...]
    out_specs: tuple[Any, ...]
    core_axis: Any
    core_axis_name: Any
    parallel_axes: Sequence[int]
    overlaps: bool
    passes_step: bool

    def __call__(
        self,
        *refs: Any,
        scratches: Sequence[Any] | None = None,
        allocations: Sequence[Any] | None = None,
        body_prologue: Callable[[], None] | None = None,
    ) -> None:
        """Runs the pipeline. It allocates for the operands that follow those in `allocations`."""
        given, walk = tuple(allocations or ()), self._walk()
        own = _allocations(
            *refs[len(given) :],
            in_specs=self.in_specs[len(given) :],
            out_specs=self.out_specs[max(len(given) - len(self.in_specs), 0) :],
        )

        def run(own: tuple[Any, ...]) -> None:
            pairs, tree = _paired((*given, *own), refs)
            operands = [pair for pair in pairs if pair[0] is not None]
            for buffers, _ in operands:
                _require_refs(buffers)

            def step(number: Any, point: Point, blocks: list[Any]) -> None:
                remaining = iter(blocks)
                args = tree.unflatten(buffers and next(remaining) for buffers, _ in pairs)
                if body_prologue:
                    body_prologue()
                position = [PipelineStep(point, number)] if self.passes_step else []
                self._call_body(*position, *args, *(scratches or ()))

            when(walk.length > 0)(lambda: schedule.run(step, walk, operands, self.overlaps))

        run_scoped(run, own)

    def _walk(self) -> Walk:
        walk = Walk((0,) * len(self.sizes), self.sizes, not self.passes_step)
        if self.core_axis is not None:
            cores, core = num_programs(self.core_axis), program_id(self.core_axis)
        elif self.core_axis_name is not None:
            cores, core = lax.axis_size(self.core_axis_name), lax.axis_index(self.core_axis_name)
        else:
            return walk
        if not isinstance(cores, int):
            _refuse("core_axis", "has a dynamic size", "Give that axis of the grid a static size.")
        return walk if cores == 1 else walk.share(core, cores, self.parallel_axes)

    def _call_body(self, *args: Any) -> None:
        if mismatch := arity_mismatch(self.body, len(args)):
            problem = f"cannot take {len(args)} arguments from emit_pipeline ({mismatch})"
            remedy = "It gets a ref for each input and each output, and then the scratches."
        elif self.body(*args) is not None:  # type: ignore[func-returns-value]
            problem = "returns a value, but the body of a pipeline must return None"
            remedy = "Write the result to an output ref."
        else:
            return
        raise KernelSignatureError(
            kernel=kernel_name(self.body),
            problem=problem,
            remedy=remedy,
            location=definition(self.body),
        )


def emit_pipeline(
    body: Callable[..., None],
    *,
    grid: Sequence[Any],
    in_specs: Any = (),
    out_specs: Any = (),
    tiling: Any = None,
    core_axis: int | None = None,
    core_axis_name: Hashable | None = None,
    dimension_semantics: Sequence[Any] | None = None,
    trace_scopes: bool = True,
    no_pipelining: bool = False,
    output_wait_read_only: bool = False,
    _explicit_indices: bool | None = None,
) -> Callable[..., None]:
    """Returns a function that, inside a kernel, does what `pallas_call` does outside one.

    That function takes a ref for each spec, `scratches` to pass on to `body`, and `allocations`:
    `BufferedRef`s to use for the first refs, in place of their specs. In `body`, `program_id` and
    `num_programs` speak of this grid.

    Args:
        grid: its sizes may be computed in the kernel.
        core_axis, core_axis_name: the axis of the kernel's own grid that numbers the cores. They
            share out one of the axes that `dimension_semantics` calls parallel.
        no_pipelining: waits for each copy at once, for debugging.
        _explicit_indices: passes `body` a `PipelineStep` first, and leaves `program_id` alone.
            By default, JAX's option `jax_pallas_tpu_pipeline_explicit_indices` decides.
        tiling, trace_scopes, output_wait_read_only: accepted, with no effect.
        in_specs, out_specs: a `BlockSpec` for each ref.
    """
    sizes = grid_sizes(grid)
    if core_axis is not None and core_axis_name is not None:
        _refuse("core_axis", "and core_axis_name exclude each other")
    kinds = CompilerParams(dimension_semantics).dimension_semantics or ()
    if kinds and len(kinds) != len(sizes):
        _refuse("dimension_semantics", f"has {len(kinds)} entries for {len(sizes)} grid axes")
    parallel = [i for i, kind in enumerate(kinds) if getattr(kind, "value", kind) == "parallel"]
    return _Pipeline(
        body,
        sizes,
        _as_tuple(in_specs),
        _as_tuple(out_specs),
        core_axis,
        core_axis_name,
        parallel,
        overlaps=not no_pipelining,
        passes_step=compat.passes_pipeline_steps()
        if _explicit_indices is None
        else _explicit_indices,
    )


def emit_pipeline_with_allocations(
    body: Callable[..., None], *, in_specs: Any = (), out_specs: Any = (), **options: Any
) -> tuple[Callable[..., None], Callable[..., tuple[Any, ...]]]:
    """Returns `emit_pipeline`'s function, and one that describes its `allocations` from its refs.

    Several runs of the pipeline can then share buffers that `run_scoped` has made once.

    Args:
        body, in_specs, out_specs, options: as for `emit_pipeline`.
    """
    pipeline = emit_pipeline(body, in_specs=in_specs, out_specs=out_specs, **options)
    return pipeline, functools.partial(_allocations, in_specs=in_specs, out_specs=out_specs)
