"""The marks that `emit_pipeline` leaves around each call of its body.

They say what the copies around the body are for, so that the order of the blocks can be checked.
They last only from the import to that check, and no target sees them.
"""

from __future__ import annotations

from ....core.language.specs import BlockDim
from ..definition import Trait as T
from ..nodes import Op, Value, operand_at, operands_from, parameter
from .registry import OPAQUE, define
from .requirements import require


class PipelineStepOp(Op):
    """Begins the step `number` of the `length` steps that this core takes.

    Attributes:
        sizes: those of this core's part of the grid, with None for one that is computed.
        shared_axis: the axis that several cores share out, if there is one.
        behind: how many earlier steps `point_at` knows.
    """

    __slots__ = ()
    number, length = operand_at(0), operand_at(1)
    # Where this core's part of the shared axis starts, and its size.
    share_start, share_size = operand_at(2), operand_at(3)
    sizes: tuple[int | None, ...] = parameter("sizes")
    shared_axis: int | None = parameter("shared_axis")
    behind: int = parameter("behind")

    @property
    def whole_sizes(self) -> tuple[Value, ...]:
        """The sizes of the grid that the cores share."""
        return self.operands[4 : 4 + len(self.sizes)]

    def point_at(self, distance: int) -> tuple[Value, ...]:
        """The grid point of the step at `distance` from this one."""
        rank = len(self.sizes)
        return self.operands[4 + rank * (1 + self.behind + distance) :][:rank]


class PipelineBlockOp(Op):
    """The body gets a block of `array`, in a part of `buffers`.

    The ops between the mark before and this one are the index map. If nothing is copied, the two
    refs are one and `block` is None.

    Attributes:
        lead, lag: how many steps early a block is fetched, and how many steps late its write-back
            is waited for. Each is None if blocks do not move that way.
        looks_ahead: whether `lead` counts blocks, however many steps they last.
    """

    __slots__ = ()
    buffers, array = operand_at(0), operand_at(1)
    # For each dimension, the index map's result and then the block's size.
    indices_and_sizes = operands_from(2)
    label: str = parameter("label")
    block: tuple[BlockDim, ...] | None = parameter("block")
    lead: int | None = parameter("lead")
    lag: int | None = parameter("lag")
    looks_ahead: bool = parameter("looks_ahead")


class PipelineEndOp(Op):
    """Follows the body."""

    __slots__ = ()


def _mark(name: str, operands: str, op_class: type[Op], params: str = "") -> None:
    def check(op: Op) -> None:
        require(not op.results, "it has a result")

    define(name, operands, T.EFFECT, op_class=op_class, params=params, check=check, **OPAQUE)


_mark(
    "pipeline_step", "number length start size *points", PipelineStepOp, "sizes shared_axis behind"
)
_mark(
    "pipeline_block", "buffers array *indices", PipelineBlockOp, "label block lead lag looks_ahead"
)
_mark("pipeline_end", "", PipelineEndOp)
