"""The operands and results of the custom call, which are also the Triton function's parameters."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from ..lowering.ir import ArrayType, Buffer, DeviceIdOp, Kernel
from .capabilities import FOUR_BITS
from .grid import LaunchGrid
from .visibility import shares_between_threads

_INT32_SCALAR = ArrayType((), np.dtype(np.int32))


@dataclasses.dataclass(frozen=True)
class Signature:
    """Operands are the dynamic grid bounds, the kernel's operands, and the device's number if the
    kernel asks for it. Results are the kernel's outputs, its scratch for every program, and an
    alias of each input that it writes, which makes XLA give the kernel a copy of its own.

    Attributes:
        aliases: from operand numbers to result numbers.
        positions: the parameter of each buffer.
        shared: the parameters through which threads see each other's writes. An aliased pair is
            then reached through only one.
    """

    operands: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    aliases: dict[int, int]
    positions: dict[Buffer, int]
    takes_device: bool
    shared: tuple[int, ...]

    @classmethod
    def of(cls, kernel: Kernel) -> Signature:
        first = kernel.num_dynamic_bounds
        programs = math.prod(LaunchGrid.of(kernel).shape)
        scratch, written = kernel.with_role("scratch"), kernel.body.refs_written()
        aliases = {x.alias: i for i, x in enumerate(kernel.outputs) if x.alias is not None}
        results = [_writable(x.array) for x in kernel.outputs]
        results += [
            _writable(ArrayType((programs, *x.array.shape), x.array.dtype)) for x in scratch
        ]
        operands = [_INT32_SCALAR] * first
        for number, buffer in enumerate(kernel.operands):
            if buffer.ref in written and number not in aliases:
                aliases[number] = len(results)
                results.append(_writable(buffer.array))
            operands.append(_writable(buffer.array) if number in aliases else buffer.array)
        takes_device = bool(kernel.mesh) and any(isinstance(op, DeviceIdOp) for op in kernel.walk())
        operands += [_INT32_SCALAR] * takes_device
        positions = {x: i for i, x in enumerate(kernel.operands, first)}
        positions |= {x: i for i, x in enumerate((*kernel.outputs, *scratch), len(operands))}
        aliases = {first + operand: result for operand, result in aliases.items()}
        shared: set[int] = set()
        if shares_between_threads(kernel):
            same = {operand: len(operands) + result for operand, result in aliases.items()}
            positions = {x: same.get(position, position) for x, position in positions.items()}
            shared = {position for x, position in positions.items() if x.ref in written}
        return cls(
            tuple(operands), tuple(results), aliases, positions, takes_device, tuple(sorted(shared))
        )

    @property
    def parameters(self) -> tuple[ArrayType, ...]:
        return self.operands + self.results


def _writable(array: ArrayType) -> ArrayType:
    """A thread cannot write half a byte, so 4-bit arrays are bytes during the call."""
    return ArrayType(array.shape, np.dtype(np.int8)) if array.dtype in FOUR_BITS else array
