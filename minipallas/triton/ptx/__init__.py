"""Compiles a kernel as for a GPU, and runs the PTX on the CPU, looking for races as it goes."""
