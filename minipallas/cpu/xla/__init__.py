"""Runs a kernel as plain JAX, which XLA compiles."""
