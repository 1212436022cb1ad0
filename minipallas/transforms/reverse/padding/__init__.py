"""Keeps padding, and every other undefined value, out of a kernel's cotangents.

An undefined element reaches no result, so its cotangent is 0. But what is computed from it may be
infinite, and a pullback multiplies the two; and a custom rule may add a term to the 0. So before a
kernel is differentiated, a *gate* is put wherever a real element meets one that is not. A gate
stops the derivatives, of any order, of the elements that are not real, and lets the others pass.

1. `filling.py` puts zeros for what is undefined, and states for each access which elements exist.
2. `liveness.py` finds the elements that reach no result, for a reason that is known in advance, and
   `static_gates.py` gates those. That is enough for most kernels, and costs next to nothing.
3. `tracking.py` follows any other undefined value with a mask, through loops and memory too.
4. `overhangs.py` spares most arrays the copy that would put the zeros of step 1 around them.
"""
