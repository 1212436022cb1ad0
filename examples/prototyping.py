"""For those who change lowerings: another rule for `cumsum` on the TPU, tried by value.

minipallas verify --rules examples/prototyping.py
minipallas explain examples/prototyping.py --rules examples/prototyping.py --target tpu
minipallas diff examples/prototyping.py:main --rules examples/prototyping.py --target tpu
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import lowering


def cumsum_by_masking(x, *, axis, reverse):
    """Sums, for each position, a copy of the axis in which the later elements are zero."""
    x = jnp.moveaxis(x, axis, -1)
    square = (*x.shape, x.shape[-1])
    position, term = (lax.broadcasted_iota(jnp.int32, square, x.ndim + d) for d in (-1, 0))
    counts = term >= position if reverse else term <= position
    return jnp.moveaxis(jnp.where(counts, x[..., None, :], 0).sum(-1), -1, axis)


RULES = [lowering.expand(lax.cumsum_p, cumsum_by_masking, target="tpu", dtypes="int32")]


def running_total(x_ref, o_ref):
    o_ref[...] = jnp.cumsum(x_ref[...], axis=1)


def main(interpret=False):
    x = jax.random.randint(jax.random.key(0), (8, 128), -99, 99)
    result = pl.pallas_call(running_total, x, interpret=interpret)(x)
    np.testing.assert_array_equal(result, x.cumsum(1))


if __name__ == "__main__":
    with lowering.override(*RULES):
        main(interpret="mosaic")
    print("the rule gives the right values in the TPU simulator")
