"""Values of one element, which have crashed the compiler, and ones too large for shared memory."""

import jax.numpy as jnp
import numpy as np
import pytest

from minipallas.core import errors
from tests.differential.values import edge_values
from tests.triton.harness import lower_for, on_values


@pytest.mark.quick
def test_single_elements_side_by_side(run):
    def fn(x, nibbles):
        return jnp.stack([x.sum(), x.max()]), x.at[2:5, 1].add(1), nibbles.astype(np.int32)

    run.check(fn, edge_values("int32", (8, 16)), np.array([-3, 5], jnp.int4))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[1:, ::-1],
        lambda x: x.reshape(x.shape[::-1]),
        pytest.param(lambda x: x.T, marks=pytest.mark.exhaustive),
    ],
)
def test_moves_through_global_memory(run, fn):
    run.check(fn, edge_values("float32", (200, 250)))


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (jnp.flip, "registers.*needed for rev"),
        (lambda x: jnp.flip(x.T @ x), r"registers.*float32\[300,300\].*needed for rev"),
    ],
)
def test_what_is_too_large_even_for_that_is_refused(fn, words):
    with pytest.raises(errors.MemoryLimitError, match=words):
        lower_for("sm90", on_values(fn), np.ones((200, 300), np.float32))
