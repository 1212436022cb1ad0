"""NumPy allows 64 axes, and the Mosaic simulator needs one of them for itself."""

import numpy as np
import pytest

import minipallas as pl
from tests.helpers import copy_kernel, ramp


def copy(rank):
    x = ramp(*[1] * (rank - 2), 8, 128)
    return np.asarray(pl.pallas_call(copy_kernel, x, interpret="mosaic")(x))


def test_the_highest_rank_that_is_simulated():
    np.testing.assert_array_equal(copy(63).ravel(), ramp(1024))


def test_a_higher_rank_gets_a_direct_error():
    with pytest.raises(pl.SimulatorGapError, match="an array with 64 axes"):
        copy(64)
