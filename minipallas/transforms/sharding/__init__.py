"""Shares a call among the devices that hold its operands.

`tilings` finds which axes of the grid go through which dimensions, and `plans` chooses the axes to
share. `cutting` makes the sums along such an axis in parts, and `cuts` runs those. `shares` gives
each device its call, and `partitioning` lowers the whole.
"""
