"""A traced call, and the primitive that carries it through JAX."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax.export import is_symbolic_dim

from .. import compat, copies
from ..errors import MinipallasError
from ..language.effects import KernelEffect
from ..language.grid import GridAxis
from ..language.specs import BlockDim, Buffered, CostEstimate, parallel_axes
from ..location import Location
from ..settings import SIMULATORS, Mode, plain_mode
from .foreign import UpstreamKernel
from .searches import Search

EAGER_STEP = "eager_step"
PRINTS = frozenset({"kernel_print", "debug_print", "debug_callback", EAGER_STEP})


class ShardDim(NamedTuple):
    """A dimension of which a device has a shard.

    `steps` has each axis of the grid that goes through the shards, with its steps in one shard.
    """

    dim: int
    steps: tuple[tuple[int, int], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """An input or output of a call, and the block of it that each program sees.

    Attributes:
        name: the kernel's name for its ref.
        origin: the caller's name for it, such as "args[0]".
        aval: the array's type before any `vmap`, with keys replaced by their data.
        block: the block's dimensions in that array.
        index_map: a jaxpr of the grid indices and the scalar-prefetch refs; None means zeros.
        batch_dims: (dimension of the array, axis of the grid) for each `vmap`, innermost first.
        shard_dims: those in which the array is only a device's shard.
        sharding: how `out_shape` asked to have `aval` sharded along explicit axes of the mesh.
        result_space: the memory in which `out_shape`, or a constraint, asked to have the array.
        stacked_dims: those of `aval` in which a transformation has stacked blocks. As with those
            of `vmap`, a chip may lay them out as it likes.
        discarded: whether it is an output in which undefined values may be left. Nothing looks at
            it, or only a backward pass does.
    """

    name: str
    origin: str
    aval: Any
    block: tuple[BlockDim, ...]
    space: str = "default"
    index_map: Any = None
    pipeline_mode: Buffered | None = None
    location: Location | None = None
    batch_dims: tuple[tuple[int, int], ...] = ()
    shard_dims: tuple[ShardDim, ...] = ()
    sharding: Any = None
    result_space: str | None = None
    stacked_dims: tuple[int, ...] = ()
    discarded: bool = False

    @property
    def label(self) -> str:
        return f"{self.name} ({self.origin})"

    @property
    def batch_axes(self) -> list[int | None]:
        """For each dimension of the whole array, the grid axis that `vmap` maps over it."""
        axes: list[int | None] = [None] * self.aval.ndim
        for dimension, axis in self.batch_dims:
            axes.insert(dimension, axis)
        return axes


class Gather(NamedTuple):
    """Why each device needs more of a sharded operand than it holds."""

    reason: str
    remedy: str


@dataclasses.dataclass(frozen=True)
class Captured:
    """A placeholder for a constant of the kernel, which the operand at this position holds."""

    position: int


def written_refs(jaxpr: Any) -> set[Any]:
    """The variables of the refs that a kernel may write."""
    return {
        effect.input
        for effect in jaxpr.effects
        if hasattr(effect, "input") and not isinstance(effect, compat.ReadEffect)
    }


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Launch:
    """All that is known about a call once it is traced.

    The primitive's operands are the dynamic grid bounds and then `inputs`.

    Attributes:
        jaxpr: the kernel. It takes `constants`, refs to the operands at `arguments` (which are
            positions in `inputs + outputs`), and refs to scratch.
        constants: for each thing that the kernel closes over, its value or a `Captured`.
        inputs: scalar prefetch first, then the other arguments, then what the kernel captured.
        aliases: pairs of positions in `inputs` and `outputs`.
        mesh: names and sizes of the axes of the enclosing `shard_map`.
        overlay: the user's lowering rules that were in force.
        backend_settings: the name and value of each of the backends' settings, when it was traced.
        origins: in one device's share of a call, grid axes with their sizes in the whole call.
            The last prefetched operand says which of the equal shares of each the device has.
        cut_from: in a call that makes a part of a sharded one, the `jaxpr` of that.
        gives_stacks: whether each unreduced result comes as a stack of the devices' parts.
        order: how many derivatives it is from the user's call. A derivative prints nothing.
        linear: the positions of inputs in which, taken together, a derivative is linear.
        must_run: whether the call is made for the checks in it, though nothing uses its results.
        search: in a call that is made only to look for bad values, what it looks for.
        is_checkified: whether a search reports its `checkify.check`s, so that it must ignore them.
    """

    name: str
    jaxpr: Any
    constants: tuple[Any, ...]
    arguments: tuple[int, ...]
    grid: tuple[GridAxis, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scratch_names: tuple[str, ...]
    num_prefetch: int
    aliases: tuple[tuple[int, int], ...]
    mode: Mode
    overlay: Any
    mesh: tuple[tuple[Hashable, int], ...]
    compiler_params: Any
    cost_estimate: CostEstimate | None
    metadata: Mapping[str, str] | None
    debug: bool
    location: Location | None
    backend_settings: tuple[tuple[str, Hashable], ...] = ()
    origins: tuple[tuple[int, int], ...] = ()
    gather: Gather | None = None
    cut_from: Any = None
    gives_stacks: bool = False
    order: int = 0
    linear: frozenset[int] = frozenset()
    must_run: bool = False
    search: Search | None = None
    is_checkified: bool = False

    @property
    def num_dynamic_bounds(self) -> int:
        return sum(axis.size is None for axis in self.grid)

    @property
    def constant_avals(self) -> list[Any]:
        return [variable.aval for variable in self.jaxpr.invars[: len(self.constants)]]

    @property
    def scratch_avals(self) -> list[Any]:
        return [x.aval for x in self.jaxpr.invars[len(self.constants) + len(self.arguments) :]]

    def backend_setting(self, name: str) -> Any:
        return dict(self.backend_settings).get(name)

    def array_aval(self, operand: Operand) -> Any:
        """The type of the whole operand, with the dimensions that `vmap` added."""
        shape = list(operand.aval.shape)
        for dimension, axis in operand.batch_dims:
            shape.insert(dimension, self.grid[axis].size)
        if not operand.batch_dims:
            return operand.aval
        return operand.aval.update(shape=tuple(shape), sharding=None)

    @property
    def is_interpreted(self) -> bool:
        """Whether the call's mode is one that looks for faults as the kernel runs."""
        return self.mode not in ("device", plain_mode())

    @property
    def upstream_backend(self) -> str | None:
        """If only upstream Pallas lowers the kernel for a chip, the name of its backend."""
        return getattr(self.compiler_params, "upstream_backend", None)

    @property
    def symbolic_operand(self) -> Operand | None:
        """An operand whose shape `jax.export` has left open, if there is one."""
        operands = (*self.inputs, *self.outputs)
        return next((x for x in operands if any(map(is_symbolic_dim, x.aval.shape))), None)

    def equations(self) -> Iterator[Any]:
        """The equations of the kernel's jaxpr, at any depth."""
        return equations_in(self.jaxpr)

    @functools.cached_property
    def primitive_names(self) -> frozenset[str]:
        return frozenset(eqn.primitive.name for eqn in self.equations())

    @functools.cached_property
    def cooperating_cores(self) -> int:
        """The size of a parallel first axis whose programs signal or copy to each other, or 1."""
        own = [axis.size for axis in self.grid if not axis.batched]
        if len(self.grid) - len(own) not in parallel_axes(self.grid, self.compiler_params):
            return 1
        addresses_a_core = any(eqn.params.get("has_core") for eqn in self.equations())
        return (own[0] or 1) if addresses_a_core else 1

    @functools.cached_property
    def written_inputs(self) -> frozenset[int]:
        """The positions of the inputs whose refs the kernel may write."""
        written = written_refs(self.jaxpr)
        arguments = zip(self.arguments, self.jaxpr.invars[len(self.constants) :])
        return frozenset(i for i, ref in arguments if ref in written and i < len(self.inputs))

    @property
    def changed_inputs(self) -> frozenset[int]:
        """The positions of the inputs that may change, through their own ref or an output's."""
        return self.written_inputs | {source for source, _ in self.aliases}

    @property
    def has_side_effects(self) -> bool:
        """Whether the call must run even if nothing uses its results."""
        declared = getattr(self.compiler_params, "has_side_effects", False)
        if self.must_run or getattr(declared, "name", declared) not in (False, None, "PURE"):
            return True
        if not self.order and self.primitive_names & PRINTS:
            return True
        return bool(self.mesh) and self._addresses_a_device

    @functools.cached_property
    def _addresses_a_device(self) -> bool:
        return any(eqn.params.get("has_device") for eqn in self.equations())

    def __repr__(self) -> str:
        grid = tuple(axis.size for axis in self.grid)
        return f"{self.name}, grid {grid}: {self.jaxpr}"


def equations_in(jaxpr: Any) -> Iterator[Any]:
    """The equations of a jaxpr, at any depth. An inner jaxpr that is shared is visited once."""
    pending, seen = [jaxpr], set[int]()
    while pending:
        for eqn in pending.pop().eqns:
            yield eqn
            inner = [j for j in compat.jaxprs_in_params(eqn.params) if id(j) not in seen]
            seen.update(map(id, inner))
            pending += inner


class Observer:
    """Lets a tool see the kernels that a script calls. Add one to `OBSERVERS`."""

    def traced(self, launch: Launch, operands: Sequence[Any]) -> None:
        """Sees each call as it is written, before any transformation."""

    def failed(self, name: str, location: Location | None, error: Exception) -> None:
        """Sees each call whose tracing raises an error."""

    def left_to_upstream(self, kernel: UpstreamKernel, can_give_zeros: bool) -> bool:
        """Sees each call that only upstream traces. Returns whether it is to give zeros instead."""
        return False

    def skips(self, launch: Launch) -> bool:
        """Whether a call that is about to be compiled is to give zeros instead."""
        return False

    def lowering(self, launch: Launch, refusal: MinipallasError | None) -> bool:
        """Sees each call that is compiled. Returns whether to go on, with zeros for results."""
        return False


OBSERVERS: list[Observer] = []


def abstract_eval(*avals: Any, launch: Launch) -> tuple[list[Any], set[Any]]:
    effects = {KernelEffect()} if launch.has_side_effects else set()
    return [launch.array_aval(output) for output in launch.outputs], effects


def _note_discarded(used: Sequence[bool], *, launch: Launch) -> dict[str, Launch]:
    """Kernels use spare outputs as scratch, and what is left in those is no fault."""
    if all(used) or launch.mode in ("device", plain_mode(), *SIMULATORS):
        return {"launch": launch}
    pairs = zip(launch.outputs, used)
    outputs = [x if is_used else dataclasses.replace(x, discarded=True) for x, is_used in pairs]
    return {"launch": dataclasses.replace(launch, outputs=tuple(outputs))}


call_p = compat.new_primitive(copies.CALL_NAME, abstract_eval)
compat.hold_weakly_in_caches(Launch)
compat.on_unused_results(call_p, _note_discarded)
