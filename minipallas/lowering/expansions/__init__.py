"""Expansions that every target shares, by op family. Importing a family adds it to the table."""

from . import kernel_ops  # noqa: F401
