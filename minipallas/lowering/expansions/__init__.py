"""Expansions that every target shares, by op family. Importing a family adds it to the table."""

from . import (  # noqa: F401
    casts,
    convolutions,
    dots,
    elementary,
    gathers,
    integers,
    kernel_ops,
    movement,
    reductions,
    sorting,
    special,
    transcendental,
)
