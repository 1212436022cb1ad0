"""The native target's entries in the table, by op family. Importing a family adds it."""

from . import (  # noqa: F401
    arithmetic,
    casts,
    control,
    dots,
    functions,
    masks,
    memory,
    movement,
    reductions,
    sync,
)
