"""Runs a Mosaic module with NumPy, from the custom call's payload and operands alone."""

from .launch import run, run_on_mesh

__all__ = ["run", "run_on_mesh"]
