"""Lets many programs make the sums of a backward kernel, which would run in order as they stand.

`parts.py` gives programs copies of a sum, which the caller adds up. `owners.py` gives each program
some of its elements. `scatters.py` brings sums through arrays of indices to a form that both take.
All that gives the same bits at every run, while `updates.py` leaves the order to atomics.
"""
