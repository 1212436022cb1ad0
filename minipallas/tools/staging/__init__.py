"""`stage`: turns an expansion into a patch for upstream Pallas, and proves it on a copy of JAX."""

from .steps import Patch, stage

__all__ = ["Patch", "stage"]
