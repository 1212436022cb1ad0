"""Remembers in which memory an array was asked to be, until a call takes it."""

from __future__ import annotations

import weakref
from typing import Any

import jax

# By id, as an array has no hash. An entry goes when its array does.
_SPACES: dict[int, str] = {}


def ask_for_space(array: Any, space: str) -> None:
    """`array` must be a new object, so that no other use of its value is affected."""
    _SPACES[id(array)] = space
    weakref.finalize(array, _SPACES.pop, id(array), None)


def asked_spaces(args: Any) -> tuple[tuple[int, str], ...]:
    """The position of each leaf for which a space was asked, with that space."""
    ids = enumerate(map(id, jax.tree.leaves(args)))
    return tuple((position, _SPACES[key]) for position, key in ids if key in _SPACES)
