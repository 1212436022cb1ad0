"""Imports ops on PRNG keys as ops on the keys' data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core import compat
from ...core.dtypes import is_key
from ...core.errors import OutOfScopeError
from ..ir import Trait, Value, is_64_bit, names_with
from .walker import KEYED, Importer, imports, trace, type_of


def _splice(importer: Importer, eqn: Any, fn: Any, operands: list[Value]) -> list[Value]:
    wide = any(is_64_bit(type_of(variable.aval).dtype) for variable in eqn.outvars)
    return importer.splice(trace(fn, [operand.type for operand in operands], wide), operands)


@imports("random_wrap", "random_unwrap", "random_clone")
def _same_data(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return operands


@imports("random_seed", "random_split", "random_fold_in", "random_bits", "raw_bits")
def _generator_op(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    if eqn.params.get("order") not in (None, "unordered"):
        raise OutOfScopeError(
            feature=f"random bits in the order {eqn.params['order']}",
            remedy="Leave the order out.",
            location=importer.location,
        )

    def on_data(*data: Any) -> Any:
        return compat.generator_op(eqn.primitive.name, eqn.invars[0].aval, data, eqn.params)

    return _splice(importer, eqn, on_data, operands)


@imports("prng_split")
def _words_of_key(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """Upstream's `unwrap_pallas_seed`, which libraries take from its private modules."""
    return _splice(importer, eqn, lambda data: list(data[0]), operands)


@imports("prng_join")
def _key_of_words(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    return _splice(importer, eqn, lambda *words: jnp.stack(words)[None].astype(np.uint32), operands)


@imports(KEYED)
def word_by_word(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    """An op that moves or compares keys does the same to each of their words."""
    is_comparison = eqn.primitive.name in names_with(Trait.COMPARISON)
    if not is_comparison and not any(is_key(x.aval.dtype) for x in eqn.outvars):
        raise OutOfScopeError(
            feature=f"the op {eqn.primitive.name} on a PRNG key",
            remedy="Draw these numbers outside the kernel, and pass them to it.",
            location=importer.location,
        )
    aval = next(atom.aval for atom in (*eqn.invars, *eqn.outvars) if is_key(atom.aval.dtype))
    words = type_of(aval).shape[aval.ndim :]

    def on_word(data: Sequence[Any], word: tuple[int, ...]) -> list[Any]:
        args = [
            x[(..., *word)] if is_key(atom.aval.dtype) else x for atom, x in zip(eqn.invars, data)
        ]
        results = eqn.primitive.bind(*args, **eqn.params)
        return results if eqn.primitive.multiple_results else [results]

    def on_data(*data: Any) -> list[Any]:
        planes = zip(*(on_word(data, word) for word in np.ndindex(words)))
        stacks = [jnp.stack(plane, axis=-1) for plane in planes]
        if is_comparison:
            return [(jnp.all if eqn.primitive.name == "eq" else jnp.any)(stacks[0], axis=-1)]
        return [stack.reshape(*stack.shape[:-1], *words) for stack in stacks]

    return _splice(importer, eqn, on_data, operands)
