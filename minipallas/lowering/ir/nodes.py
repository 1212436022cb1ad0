"""Types, values, ops, regions and kernels. `ops.py` says what each op is."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ...core.grid import GridAxis
from ...core.location import Location
from ...core.memory import UNWINDOWED_SPACES
from ...core.specs import BlockDim, Buffered, CostEstimate, Squeezed, parallel_axes
from .definition import FOREIGN, Definition, Trait
from .ops import DEFINITIONS


def _shape_text(shape: tuple[Any, ...]) -> str:
    return ",".join("?" if size is None else str(size) for size in shape)


@dataclasses.dataclass(frozen=True, slots=True)
class ArrayType:
    """`weak` marks a value that has its dtype only by default, as a Python literal does."""

    shape: tuple[int, ...]
    dtype: np.dtype
    weak: bool = dataclasses.field(default=False, compare=False)

    def __str__(self) -> str:
        return f"{self.dtype}[{_shape_text(self.shape)}]"


@dataclasses.dataclass(frozen=True, slots=True)
class RefType:
    """A size is None where a view has a dynamic size. `space` is as `memory.space_name` gives it.

    In the space "semaphore", uint32 means DMA semaphores and int32 the others.
    """

    shape: tuple[Any, ...]
    dtype: np.dtype
    space: str = "default"

    def __str__(self) -> str:
        return f"ref<{self.space}, {self.dtype}[{_shape_text(self.shape)}]>"


Type = ArrayType | RefType
# The least and the greatest.
Bounds = tuple[int, int]


class Facts(NamedTuple):
    """What holds for every element of an integer or boolean value.

    `alignment` is a power of two that divides it. It trusts `multiple_of`, and `bounds` do not.
    """

    bounds: Bounds
    alignment: int = 1


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """Ask `analysis.integers` about `facts`."""

    type: Type
    producer: Op | None = dataclasses.field(default=None, repr=False)
    facts: Facts | None = None
    name: str = ""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return math.prod(self.type.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def is_ref(self) -> bool:
        return isinstance(self.type, RefType)

    @property
    def space(self) -> str:
        """The memory space of a ref."""
        return self.type.space if isinstance(self.type, RefType) else ""

    @property
    def constant(self) -> Any:
        """The NumPy scalar that every element of this value is known to be, or None."""
        op = self.producer
        while op is not None and op.name == "broadcast_in_dim":
            op = op.operands[0].producer
        if op is None or op.name != "constant" or op.params["value"].ndim:
            return None
        return op.params["value"][()]

    @property
    def views(self) -> list[Op]:
        """The ops that make this ref of its root, the last first."""
        views, ref = [], self
        while ref.producer is not None and ref.producer.has(Trait.VIEW):
            views.append(ref.producer)
            ref = ref.producer.operands[0]
        return views

    @property
    def root(self) -> Value:
        """The buffer or allocation of which this ref is a view."""
        views = self.views
        return views[-1].operands[0] if views else self


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Step:
    """One application of a rule that replaced `op`. Its parents are the chain that led there."""

    rule: Any
    op: Op
    parent: Step | None

    def chain(self) -> list[Step]:
        """The steps from the user's op to this one."""
        steps: list[Step] = []
        step: Step | None = self
        while step is not None:
            steps.append(step)
            step = step.parent
        return steps[::-1]


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """Its operands are broadcast explicitly.

    Attributes:
        effectful: whether it has an effect, by its definition or for a reason of its own.
        origin: the expansion that made it.
        rule: the `table.Rule` that will emit it, or that leaves it to a pass.
    """

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    params: Mapping[str, Any]
    regions: tuple[Region, ...] = ()
    location: Location | None = None
    primitive: Any = None
    effectful: bool = False
    origin: Step | None = None
    rule: Any = None

    @property
    def definition(self) -> Definition:
        return DEFINITIONS.get(self.name, FOREIGN)

    def has(self, trait: Trait) -> bool:
        return trait in DEFINITIONS.get(self.name, FOREIGN).traits

    @property
    def data(self) -> tuple[Value, ...]:
        """The operands other than indices and conditions."""
        return self.operands[self.definition.data]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def dtype(self) -> np.dtype | None:
        """The dtype that the op works in: its first operand's, or else its result's."""
        if self.name == "select_n" or not self.operands:
            return self.results[0].dtype if self.results else None
        return self.operands[0].dtype

    def with_values(self, operands: Sequence[Value], results: tuple[Value, ...]) -> Op:
        """A copy. Every pass makes one of every op, and `dataclasses.replace` is slow."""
        fields = self.location, self.primitive, self.effectful, self.origin, self.rule
        return Op(self.name, tuple(operands), results, self.params, self.regions, *fields)

    def describe(self) -> str:
        """The op's name with its dtypes, as errors show it."""
        arrays = [v for v in self.operands if not v.is_ref] or self.operands
        if self.operands and self.operands[0].is_ref:
            arrays = self.operands[:1]
        given = ", ".join(dict.fromkeys(str(value.dtype) for value in arrays))
        made = ", ".join(dict.fromkeys(str(value.dtype) for value in self.results))
        dtypes = f"{given} -> {made}" if given and made and given != made else given or made
        return f"{self.name} {dtypes}".strip()


@dataclasses.dataclass(eq=False, slots=True)
class Region:
    args: tuple[Value, ...]
    ops: list[Op]
    results: tuple[Value, ...]

    def walk(self) -> Iterator[Op]:
        """Every op in program order, each before those in its regions."""
        pending = self.ops[::-1]
        while pending:
            yield (op := pending.pop())
            if op.regions:
                pending += [inner for region in op.regions for inner in region.ops][::-1]


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A ref that the kernel is given, and where its contents come from.

    Attributes:
        origin: the caller's name for it, such as "args[0]".
        array: the type of the whole operand. For scratch, that of the ref.
        block: one entry for each dimension of `array`. Squeezed ones are not in the ref's shape.
        index_map: has no arguments and returns one integer for each dimension of `array`. It uses
            `program_id` ops, and may load from the prefetch buffers.
        symbolic_shape: the array's, if `jax.export` left sizes open. For those, `array` has the
            most that whole blocks and an int32 allow, so what is proved holds for any size.
        alias: the position in `Kernel.buffers` of an earlier buffer with the same array.
        batch_dims: the dimensions of `array` that `vmap` added.
        result_space: the memory in which `out_shape`, or a constraint, asked to have the array.
        discarded: in checked mode, whether it is an output that the caller never looks at.
    """

    role: Literal["prefetch", "input", "output", "scratch"]
    ref: Value
    origin: str
    array: ArrayType
    block: tuple[BlockDim, ...]
    index_map: Region
    alias: int | None = None
    pipeline_mode: Buffered | None = None
    location: Location | None = None
    batch_dims: tuple[int, ...] = ()
    result_space: str | None = None
    discarded: bool = False
    symbolic_shape: tuple[Any, ...] | None = None

    @property
    def label(self) -> str:
        return f"{self.ref.name} ({self.origin})"

    @property
    def true_shape(self) -> tuple[Any, ...]:
        return self.symbolic_shape or self.array.shape

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The block's size in each dimension of `array`."""
        return tuple(dim.block_size for dim in self.block)

    @property
    def visible_dims(self) -> list[int]:
        """The dimension of `array` behind each dimension of the ref."""
        return [i for i, dim in enumerate(self.block) if not isinstance(dim, Squeezed)]

    @property
    def is_windowed(self) -> bool:
        """Whether a chip moves its blocks. Otherwise the kernel is given the array itself."""
        return self.ref.space not in UNWINDOWED_SPACES

    @property
    def is_whole(self) -> bool:
        """Whether every program sees the entire array."""
        unpadded = all(getattr(dim, "padding", (0, 0)) == (0, 0) for dim in self.block)
        at_zero = all(index.constant == 0 for index in self.index_map.results)
        return unpadded and at_zero and self.block_shape == self.array.shape


class Ordering(NamedTuple):
    """Why an axis runs in order. It `is_avoidable` if the user may just have left out a promise."""

    reason: str
    is_avoidable: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A whole call. Its arrays are the dynamic grid bounds, then one for each of `operands`.

    Attributes:
        buffers: prefetch, inputs, outputs and scratch, in that order.
        extras: for each of the last inputs, which lowering added: its contents, or the position
            of the operand of which it is a copy.
        ordered_axes: on a GPU, those that each program goes through in order.
        mesh: names and sizes of the axes of the enclosing `shard_map`.
    """

    name: str
    grid: tuple[GridAxis, ...]
    buffers: tuple[Buffer, ...]
    body: Region
    extras: tuple[np.ndarray | int, ...] = ()
    ordered_axes: Mapping[int, Ordering] = dataclasses.field(default_factory=dict)
    mesh: tuple[tuple[Hashable, int], ...] = ()
    compiler_params: Any = None
    cost_estimate: CostEstimate | None = None
    metadata: Mapping[str, str] | None = None
    has_side_effects: bool = False
    location: Location | None = None

    def with_role(self, *roles: str) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.role in roles)

    @property
    def operands(self) -> tuple[Buffer, ...]:
        return self.with_role("prefetch", "input")

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.with_role("output")

    @property
    def num_dynamic_bounds(self) -> int:
        return sum(axis.size is None for axis in self.grid)

    @property
    def aliases(self) -> list[tuple[Buffer, Buffer]]:
        """Each aliased input, with its output."""
        return [(self.buffers[x.alias], x) for x in self.outputs if x.alias is not None]

    @property
    def sizes(self) -> list[int | None]:
        return [axis.size for axis in self.grid]

    @property
    def total_bytes(self) -> int:
        """Those of the call's operands and results."""
        arrays = (buffer.array for buffer in (*self.operands, *self.outputs))
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    @property
    def parallel_axes(self) -> list[int]:
        """Those that are declared parallel, whatever the truth."""
        return parallel_axes(self.grid, self.compiler_params)

    @property
    def communicates(self) -> bool:
        return any(
            op.name == "get_barrier_semaphore" or op.params.get("has_device")
            for op in self.body.walk()
        )

    @property
    def uses_the_mesh(self) -> bool:
        return self.communicates or any(op.name == "device_id" for op in self.walk())

    def walk(self) -> Iterator[Op]:
        """Every op of the index maps and the body."""
        for buffer in self.buffers:
            yield from buffer.index_map.walk()
        yield from self.body.walk()

    def with_copy_of(self, operand: Buffer, copy: Buffer) -> Kernel:
        """Adds the input `copy`, whose array holds what that of `operand` does at the start."""
        return self.replace(
            buffers=(*self.operands, copy, *self.with_role("output", "scratch")),
            extras=(*self.extras, self.operands.index(operand)),
        )

    def replace(self, **changes: Any) -> Kernel:
        return dataclasses.replace(self, **changes)


def is_64_bit(dtype: np.dtype) -> bool:
    """Whether JAX has `dtype` only with x64 on."""
    return dtype.itemsize == (16 if dtype.kind == "c" else 8)
