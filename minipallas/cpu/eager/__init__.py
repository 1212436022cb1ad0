"""Runs a step of a kernel as Python, on concrete values."""
