"""The small typed IR that lies between a jaxpr and a target.

Ops keep the names and parameters of JAX's primitives, and their operands are broadcast
explicitly. A region may use any value defined before it. The importer adds these ops, where
[x] is an operand that a parameter announces:

    constant()                      value: a NumPy array. Targets other than the CPU see scalars.
    program_id(), num_programs()    axis, counting the axes that vmap added
    device_id()                     this device's position in the flattened mesh
    for(lower, upper, *carry)       region (i, *carry) -> carry; step 1; int32 or int64
    while(*carry)                   regions (*carry) -> bool and (*carry) -> carry
    cond(index)                     one region per branch; a bool index picks (false, true), and
                                    an int32 index is in range
    scope()                         one region; what it allocates ends with it
    alloc()                         a new ref, which lives until its region ends
    load, store, swap, addupdate, atomic (kind), atomic_cas, ref_index: see `indexing.Access`
    ref_reshape(ref), ref_bitcast(ref), ref_transpose(ref) (permutation), ref_pad(ref)
    dma_start(src, dst, dst_sem, [src_sem], [device], [core])
                                    has_src_sem, has_device, has_core, priority, add
    dma_wait(src, dst, sem, [device], [core])       side: "source" or "destination"
    semaphore_signal(sem, increment, [device], [core])
    semaphore_wait(sem, value) (decrement), semaphore_read(sem), get_barrier_semaphore()
    prng_seed(*words), prng_random_bits(), delay(nanoseconds), multiple_of(x) (values)
    debug_print(*values) (fmt), debug_check(condition) (message, enabled)
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ...core.grid import GridAxis
from ...core.location import Location
from ...core.specs import BlockDim, Buffered, CostEstimate

if TYPE_CHECKING:
    from ..table import Rule

VIEW_OPS = frozenset({"ref_index", "ref_reshape", "ref_bitcast", "ref_transpose", "ref_pad"})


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
Bounds = tuple[float, float]


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """`bounds` are the least and greatest of an integer value, where they are known."""

    type: Type
    producer: Op | None = dataclasses.field(default=None, repr=False)
    bounds: Bounds | None = None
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
        while ref.producer is not None and ref.producer.name in VIEW_OPS:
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

    rule: Rule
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
    """`origin` is the expansion that made this op, and `rule` the native rule that will emit it."""

    name: str
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    params: Mapping[str, Any]
    regions: tuple[Region, ...] = ()
    location: Location | None = None
    primitive: Any = None
    effectful: bool = False
    origin: Step | None = None
    rule: Rule | None = None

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
        alias: for an output, the position in `Kernel.operands` of the buffer that it aliases.
        batch_dims: the dimensions of `array` that `vmap` added.
        result_space: for an output, the memory space that `out_shape` asked for, if it did.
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

    @property
    def label(self) -> str:
        return f"{self.ref.name} ({self.origin})"

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The block's size in each dimension of `array`."""
        return tuple(dim.block_size for dim in self.block)

    @property
    def is_whole(self) -> bool:
        """Whether every program sees the entire array."""
        unpadded = all(getattr(dim, "padding", (0, 0)) == (0, 0) for dim in self.block)
        at_zero = all(index.constant == 0 for index in self.index_map.results)
        return unpadded and at_zero and self.block_shape == self.array.shape


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A whole call. Its arrays are the dynamic grid bounds, then one for each of `operands`.

    Attributes:
        buffers: prefetch, inputs, outputs and scratch, in that order.
        constants: the contents of the last inputs, which lowering made from array constants.
        mesh: names and sizes of the axes of the enclosing `shard_map`.
    """

    name: str
    grid: tuple[GridAxis, ...]
    buffers: tuple[Buffer, ...]
    body: Region
    constants: tuple[np.ndarray, ...] = ()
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

    def walk(self) -> Iterator[Op]:
        """Every op of the index maps and the body."""
        for buffer in self.buffers:
            yield from buffer.index_map.walk()
        yield from self.body.walk()

    def replace(self, **changes: Any) -> Kernel:
        return dataclasses.replace(self, **changes)


def is_64_bit(dtype: np.dtype) -> bool:
    """Whether JAX has `dtype` only with x64 on."""
    return dtype.itemsize == (16 if dtype.kind == "c" else 8)
