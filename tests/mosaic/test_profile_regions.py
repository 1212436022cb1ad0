"""`jax.named_scope` leaves its regions in a TPU kernel."""

import re

import jax
import numpy as np
from jax import lax

import minipallas as pl
from minipallas.lowering.pipeline import Pipeline
from minipallas.tools.check.verdicts import launches_of
from tests.helpers import ramp


def regions(call, x):
    pipeline = Pipeline(launches_of(call, [x])[0], pl.get_target("tpu"))
    text = pipeline.target.emit(pipeline.run())
    marks = re.findall(r'trace_start.*message = "(.*?)"|(trace_stop)', text)
    return " ".join(name or "." for name, _ in marks)


def test_scopes_nest_through_calls_and_loops():
    @jax.jit
    def helper(x):
        with jax.named_scope("helper"):
            return x * 2

    def kernel(x_ref, out_ref):
        with jax.named_scope("load"):
            x = x_ref[...]
        with jax.named_scope("work"):
            x = lax.fori_loop(0, 3, lambda _, x: helper(x) + 1, x)
        out_ref[...] = x

    def fn(x):
        with jax.named_scope("outside"):
            return pl.pallas_call(kernel, x, interpret="mosaic")(x)

    x = ramp(8, 128)
    assert regions(fn, x) == "load . work helper . ."
    np.testing.assert_array_equal(fn(x), 8 * x + 7)
