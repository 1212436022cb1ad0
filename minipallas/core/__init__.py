"""The kernel language: specs, grids, primitives, the call and its transformations."""
