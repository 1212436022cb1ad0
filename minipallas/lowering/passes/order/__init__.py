"""Checks, while a kernel runs, that moving its blocks gives the value of the steps run in order.

A TPU's grid and `emit_pipeline` both copy blocks between an array and buffers. Where a table or a
dynamic size decides which blocks those are, no analysis can tell whether a step will miss what an
earlier one wrote. The code made here finds that out with scalar work in SMEM, and stops the kernel.
"""
