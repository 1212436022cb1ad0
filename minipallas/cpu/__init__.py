"""The CPU target: kernels as native code or through XLA, fast or with checks."""
