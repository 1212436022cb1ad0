"""Takes a kernel that keeps state in scratch apart into *stages*, whose steps are independent.

A *run* is the steps along which scratch carries something. Most kernels set some scratch at the
first step of a run, add to other scratch at every step, and use the totals at the last. Each of
the three becomes a kernel, and the scratch becomes arrays between them. A backward kernel then
needs no replay, and can take its steps in whatever order suits a cotangent.

1. `loop_axes.py`, `invariants.py` and `epilogues.py` bring other spellings of that to scratch.
2. `rescaling.py` makes plain sums of those that follow a running maximum, as in a softmax.
3. `splitting.py` makes the stages, and `rounding.py` narrows the arrays between them.
4. `plans.py` puts those steps together, and `routes.py` follows cotangents through the result.
5. `residuals.py` has the forward call keep the totals that the backward pass needs.
"""
