"""Runs Triton IR on the CPU with NumPy, from nothing but the custom call's payload and operands."""

from .launch import run

__all__ = ["run"]
