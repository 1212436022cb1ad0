"""Kernels that are right on a sequential grid over plain arrays, and silently wrong on a chip.

On a TPU an output block starts undefined, is never read in, and is written back whenever its
index changes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...core import errors
from ...lowering.index_maps import revisit_hazard
from ...lowering.ir import Buffer, Kernel
from ...lowering.ir.indexing import all_written
from ..layouts import UNWINDOWED_SPACES

if TYPE_CHECKING:
    from ..target import MosaicTarget


def hazards(kernel: Kernel, target: MosaicTarget) -> Iterator[errors.MinipallasError]:
    written = all_written(kernel.body)
    for output in kernel.outputs:
        if output.ref.space in UNWINDOWED_SPACES:
            continue
        if output.ref not in written:
            if output.alias is not None:
                yield _never_written(kernel, output, target)
        elif error := revisit_hazard(kernel, output, target.label):
            yield error


def _never_written(kernel: Kernel, output: Buffer, target: MosaicTarget) -> errors.MinipallasError:
    assert output.alias is not None
    name, source = output.ref.name, kernel.operands[output.alias].ref.name
    return errors.HazardError(
        target=target.label,
        operand=f"the output {output.label}",
        reason=f"it is aliased to {source} and never written, and the chip writes an output's "
        "block back without having read it in",
        remedy=f"Copy it with {name}[...] = {source}[...], or give both memory_space=pl.ANY.",
        location=output.location,
    )
