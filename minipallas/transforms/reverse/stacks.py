"""Arrays that hold a ref's contents for each step along some axes of the grid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

import numpy as np

from ...core.language.specs import Blocked, squeezed
from ...lowering.importer import Importer
from ...lowering.ir import ArrayType, Buffer, Kernel, Value


def stacked_buffer(
    kernel: Kernel, role: Literal["input", "output"], ref: Value, lengths: Mapping[int, int]
) -> Buffer:
    """`ref` is its block. `lengths` has the axes, with the number of blocks along each."""
    builder = Importer(kernel.grid)
    with builder.region() as index_map:
        steps = [builder.grid_query("program_id", axis) for axis in lengths]
        index_map.results = (*steps, *(builder.constant(0, np.int32) for _ in ref.shape))
    return Buffer(
        role=role,
        ref=ref,
        origin="kept for the backward pass",
        array=ArrayType((*lengths.values(), *ref.shape), ref.dtype),
        block=(*(squeezed for _ in lengths), *map(Blocked, ref.shape)),
        index_map=index_map,
        location=kernel.location,
        batch_dims=tuple(range(len(lengths))),
    )
