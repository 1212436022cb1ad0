"""The checks and passes of the Triton target."""
