"""Types, values, ops and regions. The folder `ops` says what each op is."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np

from ...core.location import Location
from .definition import DEFINITIONS, Cost, Definition, Dimensions, Trait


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
    def views(self) -> list[ViewOp]:
        """The ops that make this ref of its root, the last first."""
        views, ref = [], self
        while isinstance(ref.producer, ViewOp):
            views.append(ref.producer)
            ref = ref.producer.parent
        return views

    @property
    def root(self) -> Value:
        """The buffer or allocation of which this ref is a view."""
        views = self.views
        return views[-1].parent if views else self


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
    """One operation, whose operands have been broadcast explicitly. Make one with `Op.make`.

    An op with structure, such as a loop or a copy, has a subclass that names its parts.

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

    @staticmethod
    def make(name: str, *fields: Any, **named: Any) -> Op:
        """An op of the class that its definition names. The arguments are its fields."""
        return DEFINITIONS[name].op_class(name, *fields, **named)

    @property
    def definition(self) -> Definition:
        return DEFINITIONS[self.name]

    def has(self, trait: Trait) -> bool:
        return trait in DEFINITIONS[self.name].traits

    @property
    def reads(self) -> tuple[Value, ...]:
        """The refs, as it is given them, whose data it reads. Its regions do not count."""
        return ()

    @property
    def writes(self) -> tuple[Value, ...]:
        """The refs, as it is given them, whose data it changes. Its regions do not count."""
        return ()

    @property
    def dimensions(self) -> Dimensions:
        return self.definition.dimensions(self)

    @property
    def cost(self) -> Cost:
        return self.definition.cost(self)

    @property
    def operand(self) -> Value:
        """What the op works on: its only operand, or the first of its `data`."""
        return self.data[0]

    @property
    def lhs(self) -> Value:
        """The first of two operands."""
        return self.operands[0]

    @property
    def rhs(self) -> Value:
        """The second of two operands."""
        return self.operands[1]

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
        if not self.operands:
            return self.results[0].dtype if self.results else None
        return self.operands[0].dtype

    def with_values(self, operands: Sequence[Value], results: tuple[Value, ...]) -> Self:
        """A copy. Every pass makes one of every op, and `dataclasses.replace` is slow."""
        fields = self.location, self.primitive, self.effectful, self.origin, self.rule
        return type(self)(self.name, tuple(operands), results, self.params, self.regions, *fields)

    def describe(self) -> str:
        """The op's name with its dtypes, as errors show it."""
        arrays = [v for v in self.operands if not v.is_ref] or self.operands
        if self.operands and self.operands[0].is_ref:
            arrays = self.operands[:1]
        given = ", ".join(dict.fromkeys(str(value.dtype) for value in arrays))
        made = ", ".join(dict.fromkeys(str(value.dtype) for value in self.results))
        dtypes = f"{given} -> {made}" if given and made and given != made else given or made
        return f"{self.name} {dtypes}".strip()


def operand_at(position: int) -> Value:
    """In the body of a subclass of `Op`, this gives a name to one operand."""
    return cast(Value, property(lambda op: op.operands[position]))


def operands_from(position: int) -> tuple[Value, ...]:
    """In the body of a subclass of `Op`, this gives a name to its last operands."""
    return cast(tuple[Value, ...], property(lambda op: op.operands[position:]))


def parameter(name: str) -> Any:
    """In the body of a subclass of `Op`, this makes a parameter an attribute."""
    return property(lambda op: op.params[name])


class ViewOp(Op):
    """Makes a view: a part of the ref `parent`, or another way to see it."""

    __slots__ = ()
    parent = operand_at(0)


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

    def refs_read(self) -> set[Value]:
        """The buffers and allocations whose data is read anywhere inside it."""
        return {view.root for op in self.walk() for view in op.reads}

    def refs_written(self) -> set[Value]:
        """The buffers and allocations whose data is changed anywhere inside it."""
        return {view.root for op in self.walk() for view in op.writes}


def is_64_bit(dtype: np.dtype) -> bool:
    """Whether JAX has `dtype` only with x64 on."""
    return dtype.itemsize == (16 if dtype.kind == "c" else 8)
