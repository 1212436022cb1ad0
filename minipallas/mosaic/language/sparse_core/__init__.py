"""The language of SparseCore kernels, written in terms of the ops that every kernel has.

That gives those kernels their values on the CPU. For a TPU, upstream Pallas traces and lowers them.
"""
