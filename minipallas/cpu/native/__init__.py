"""The CPU as a target of its own: a kernel becomes LLVM IR, which XLA calls as native code."""
