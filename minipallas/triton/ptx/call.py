"""A custom call as a function of NumPy arrays, which runs its compiled code."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...core import compat
from ...core.errors import MinipallasError
from ...core.location import Location, without_caller
from ...lowering.analysis.accesses import selections
from ...lowering.ir import AccessOp, ArrayType, Kernel, Trait
from ...lowering.undefined import filler
from ..compilers import Request, compiler_for
from ..signature import Signature
from . import launch
from .block import Dimensions
from .memory import Kind, Memory


@dataclasses.dataclass(frozen=True)
class Legend:
    """What messages say in place of addresses, and of the lines that XLA strips from the PTX.

    Attributes:
        names: for each parameter, those of the refs that it stands for.
        lines: for each parameter, the user's lines that access it in each way.
        scattered: the parameters to which one store may name an element twice. Either value may
            stay, but in the PTX that store's instructions look like separate stores that race.
    """

    names: Sequence[tuple[int, str]] = ()
    lines: Sequence[tuple[int, Kind, Location | None]] = ()
    scattered: frozenset[int] = frozenset()

    @classmethod
    def of(cls, kernel: Kernel, signature: Signature) -> Legend:
        numbers = {buffer.ref: number for buffer, number in signature.positions.items()}
        lines, scattered = [], set()
        for op in kernel.body.walk():
            if isinstance(op, AccessOp) and (number := numbers.get(op.ref.root)) is not None:
                kind = Kind.WRITE if op.writes else Kind.READ
                kind = Kind.ATOMIC if op.has(Trait.UPDATE) else kind
                lines.append((number, kind, op.location))
                if kind is Kind.WRITE and any(x.index.has_arrays for x in selections(op.access)):
                    scattered.add(number)
        names = [(number, ref.name) for ref, number in numbers.items()]
        return cls(names, lines, frozenset(scattered))

    def memory(self, numbers: Sequence[int], array: np.ndarray, writable: bool) -> Memory:
        """The memory that the parameters with these numbers point to."""
        names = [name for number, name in self.names if number in numbers]
        own = {(way, at) for number, way, at in self.lines if number in numbers}
        lines = {kind: [at for way, at in own if at and way is kind] for kind in Kind}
        name = " and ".join(names) or f"parameter {numbers[-1]}"
        is_scattered_to = not self.scattered.isdisjoint(numbers)
        return Memory(name, _packed(array), writable, array.itemsize, lines, is_scattered_to)


def runner(request: Request, legend: Legend = Legend()) -> Callable[..., list[np.ndarray]]:
    """Compiles and decodes at once, so that those errors come before anything runs."""
    if request.gpu.is_rocm:
        raise request.failures.other("makes no PTX", 'Use interpret="triton" for ROCm.')
    call, compiled = request.call, compiler_for(request.gpu).compile(request)
    if not (ptx := compiled.assembly):
        return lambda *_: [np.empty(result.shape, result.dtype) for result in call.results]
    dimensions = Dimensions(call.payload.grid, compiled.threads, compiled.shared_bytes)
    with _blaming(request.location):
        without_caller(launch.load, ptx, compiled.threads)
    first = len(call.operands)

    def run(*operands: np.ndarray) -> list[np.ndarray]:
        memories: dict[int, Memory] = {}
        aliases = dict(call.aliases)
        for number, operand in enumerate(operands):
            numbers = [number, first + aliases[number]] if number in aliases else [number]
            memory = legend.memory(numbers, np.asarray(operand), number in aliases)
            memories |= dict.fromkeys(numbers, memory)
        for number, result in enumerate(call.results, first):
            if number not in memories:
                undefined = np.full(result.shape, filler(result.dtype), result.dtype)
                memories[number] = legend.memory([number], undefined, True)
        parameters = [memories[number] for number in sorted(memories)]
        with _blaming(request.location):
            launch.run(ptx, dimensions, parameters, compiled.null_parameters)
        return [_unpacked(x.data, result) for x, result in zip(parameters[first:], call.results)]

    return run


@contextlib.contextmanager
def _blaming(kernel: Location | None) -> Iterator[None]:
    try:
        yield
    except MinipallasError as fault:
        fault.location = fault.location or kernel
        raise


def _is_packed(dtype: np.dtype) -> bool:
    return dtype != np.bool_ and compat.itemsize_bits(dtype) == 4


def _packed(array: np.ndarray) -> np.ndarray:
    """A copy of an array's bytes as XLA lays them out: two 4-bit elements each, the first low."""
    data = array.flatten().view(np.uint8)
    if not _is_packed(array.dtype):
        return data
    pairs = np.pad(data & 15, (0, data.size % 2)).reshape(-1, 2)
    return pairs[:, 0] | (pairs[:, 1] << 4)


def _unpacked(data: np.ndarray, result: ArrayType) -> np.ndarray:
    if _is_packed(result.dtype):
        data = np.stack([data & 15, data >> 4], 1).ravel()[: math.prod(result.shape)]
    return data.view(result.dtype).reshape(result.shape)
