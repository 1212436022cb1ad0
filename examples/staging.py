"""For those who patch upstream: a rule for an op that its TPU backend lacks, made into a patch.

minipallas verify --rules examples/staging.py
minipallas stage cosh --target tpu --rules examples/staging.py -o cosh.patch
git -C path/to/jax apply "$PWD/cosh.patch"
"""

import jax.numpy as jnp
from jax import lax

from minipallas import lowering


def cosh_from_exp(x):
    # Squaring exp(x / 2) keeps the result finite for as long as cosh itself is.
    root = jnp.exp(jnp.abs(x) / 2)
    return root / 2 * root + 0.5 / root / root


RULES = [lowering.expand(lax.cosh_p, cosh_from_exp, target="tpu", dtypes="float32")]
