"""Convolutions of every form agree with XLA's on the chips."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas.tools.workbench.probes import as_kernel


@pytest.mark.parametrize("mode", ["mosaic", "triton"])
@pytest.mark.parametrize("seed", range(16))
def test_generated_convolution(seed, mode):
    rng = np.random.default_rng(seed)
    rank, groups, inputs = rng.integers(1, 3), int(rng.choice([1, 1, 2, 4])), rng.choice([1, 4])
    features, batches = (groups, 1) if rng.random() < 0.7 else (1, groups)
    orders = [tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)]
    dtype = rng.choice([np.float32, jnp.bfloat16, np.int8])

    def array(order, *sizes):
        return rng.integers(-3, 4, sizes).transpose(np.argsort(order)).astype(dtype)

    def each(low, high):
        return rng.integers(low, high, rank).tolist()

    lhs = array(orders[0], 2 * batches, inputs * features, *each(4, 8))
    rhs = array(orders[1], 2 * groups, inputs, *each(1, 4))
    options = dict(
        window_strides=each(1, 3),
        padding=list(zip(each(-1, 3), each(2, 4))),
        lhs_dilation=each(1, 3),
        rhs_dilation=each(1, 3),
        dimension_numbers=lax.ConvDimensionNumbers(*orders),
        feature_group_count=features,
        batch_group_count=batches,
        preferred_element_type=np.int32 if dtype is np.int8 else np.float32,
    )

    def fn(lhs, rhs):
        return [lax.conv_general_dilated(lhs, rhs, **options)]

    (got,) = as_kernel(fn, interpret=mode)(lhs, rhs)
    np.testing.assert_array_equal(got, fn(lhs, rhs)[0], strict=True)


def test_a_window_past_the_limit_is_refused():
    call = as_kernel(lambda x, w: [jnp.convolve(x, w, "valid")], interpret="mosaic")
    with pytest.raises(pl.UnsupportedOpError, match="1025 products, and the limit is 1024"):
        call(np.ones(2048, np.float32), np.ones(1025, np.float32))
