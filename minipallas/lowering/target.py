"""What the engine needs to know about a target."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .ir import Kernel
from .matrix import CapabilityMatrix

if TYPE_CHECKING:
    from .pipeline import Pipeline


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """One chip, as a backend sees it. Each backend has a subclass.

    Attributes:
        name: the backend, and the key of its rules: "cpu", "mosaic" or "triton".
        label: how errors name the chip, such as "TPU v5e".
    """

    name: str
    label: str
    matrix: CapabilityMatrix

    def with_matrix(self, matrix: CapabilityMatrix) -> Target:
        return dataclasses.replace(self, matrix=matrix)

    def dtype_remedy(self, dtype: np.dtype) -> str:
        """What to do about a value of `dtype`, which the matrix does not hold."""
        return "Convert it to a dtype that `minipallas matrix` lists."

    def prepare(self, kernel: Kernel, pipeline: Pipeline) -> Kernel:
        """Makes every support decision, and returns a kernel of native ops. Builds no MLIR."""
        return pipeline.legalise(kernel)

    def emit(self, kernel: Kernel) -> str:
        """The text of the MLIR module for a prepared kernel."""
        raise NotImplementedError

    def launch(self, kernel: Kernel, arrays: Sequence[Any], simulate: bool) -> Sequence[Any]:
        """The results of a prepared kernel, as a JAX function of the call's arrays."""
        raise NotImplementedError
