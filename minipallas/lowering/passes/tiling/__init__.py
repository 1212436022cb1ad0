"""Cuts a step whose values are too large for a chip into tiles that fit.

`programs.py` shares the step among more programs where its parts are independent, and `loops.py`
computes what is still too large a tile at a time, as `plan.py` decides. `fills.py` and `carries.py`
prepare a kernel for them. Only the order in which a sum or a product is taken can change.
"""
