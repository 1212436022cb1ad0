"""Division by a power of two with bitwise ops, which is cheap for traced integers on a TPU."""

from __future__ import annotations

from typing import Any


def remainder(x: Any, power_of_two: int) -> Any:
    """`x % power_of_two`, which is never negative."""
    return x & (power_of_two - 1)


def round_down(x: Any, power_of_two: int) -> Any:
    """The greatest multiple of `power_of_two` that is at most `x`."""
    return x & -power_of_two


def floor_divide(x: Any, power_of_two: int) -> Any:
    """`x // power_of_two`."""
    return x >> (power_of_two.bit_length() - 1)
