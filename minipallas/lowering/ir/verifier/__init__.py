"""Checks that a kernel is what passes and emitters take it to be.

It judges them, so it works out shapes and takes operands apart for itself.
"""

from .structure import MalformedKernel, verify

__all__ = ["MalformedKernel", "verify"]
