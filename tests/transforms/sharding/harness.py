"""What the tests of sharding share."""

import re

import jax
import numpy as np
from jax import P
from jax.sharding import NamedSharding

import minipallas as pl

COLLECTIVES = re.compile(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\(")
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))


def whole(*shape, seed=0):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def put(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def run_without_collectives(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    assert not COLLECTIVES.search(compiled.as_text())
    return compiled(*args)


def run_with_only_sums(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    assert set(COLLECTIVES.findall(compiled.as_text())) == {"all-reduce"}
    return compiled(*args)
