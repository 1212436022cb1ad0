"""The Mosaic target: TPU kernels, and a simulator of the IR that they lower to."""
