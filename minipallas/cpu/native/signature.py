"""Which arrays the custom call takes and gives, and where the code finds each.

The code's table has the operands and then the results. The operands start with the dynamic bounds,
the device's number and the record of a fault, and the results start with that record. In a kernel
that talks to other devices, the ticket of its `Caller` follows the number in the same array.
"""

from __future__ import annotations

import dataclasses

from ...lowering.ir import Buffer, Kernel
from .elements import is_nibble
from .schedule import Schedule


@dataclasses.dataclass(frozen=True)
class Signature:
    """The arrays of one custom call. An aliased output is known by its input.

    Attributes:
        given: the inputs, and the outputs that must be filled first.
        returned: the outputs, and the inputs that are written, of which XLA then makes a copy.
        skipped: how many operands come before those that are `given`.
    """

    given: tuple[Buffer, ...]
    returned: tuple[Buffer, ...]
    skipped: int

    @classmethod
    def of(cls, kernel: Kernel, schedule: Schedule) -> Signature:
        outputs = [x if x.alias is None else kernel.buffers[x.alias] for x in kernel.outputs]
        unwritten = [
            x for n, x in enumerate(kernel.outputs) if x.alias is None and n not in schedule.covered
        ]
        semaphores = {x.ref for x in kernel.operands if x.ref.space == "semaphore"}
        changed = kernel.body.refs_written() | semaphores
        written = [x for x in kernel.operands if x.ref in changed and x not in outputs]
        return cls(
            (*kernel.operands, *unwritten), (*outputs, *written), kernel.num_dynamic_bounds + 2
        )

    @property
    def packed(self) -> list[Buffer]:
        """The inputs of 4-bit integers that are only read, and so can stay as XLA packs them."""
        return [x for x in self.given if is_nibble(x.array.dtype) and x not in self.returned]

    @property
    def places(self) -> dict[Buffer, int]:
        """Each array's position in the table."""
        first_result = self.skipped + len(self.given) + 1
        given = {buffer: place for place, buffer in enumerate(self.given, self.skipped)}
        return given | {buffer: place for place, buffer in enumerate(self.returned, first_result)}

    @property
    def aliases(self) -> dict[int, int]:
        """From the number of an operand to that of a result."""
        pairs = enumerate(self.given, self.skipped)
        shared = {place: 1 + self.returned.index(x) for place, x in pairs if x in self.returned}
        return {self.skipped - 1: 0, **shared}
