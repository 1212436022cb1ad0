"""The CPU target: kernels compiled through XLA, fast or with checks."""
