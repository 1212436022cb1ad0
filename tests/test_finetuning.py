"""The example that trains a language model learns, and has plain JAX's gradients."""

import functools
import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from tests.helpers import ROOT, python
from tests.transforms.reverse.programs import assert_close


def causal_attention(q, k, v):
    return jax.nn.dot_product_attention(q[:, None], k[:, None], v[:, None], is_causal=True)[:, 0]


PLAIN = {
    "rms_norm": lambda x, gain, epsilon: x / jnp.sqrt((x * x).mean(1)[:, None] + epsilon) * gain,
    "linear": lambda x, weight: x @ weight.T,
    "feed_forward": lambda x, gate, up, down: (jax.nn.silu(x @ gate.T) * (x @ up.T)) @ down.T,
    "causal_attention": causal_attention,
    "log_partition": lambda x, embeddings: jax.nn.logsumexp(x @ embeddings.T, 1),
}


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    finetune = importlib.import_module("finetune")
    monkeypatch.setattr(finetune, "LENGTH", 256)
    config, weights, _ = finetune.random_model()
    tokens = np.random.default_rng(0).integers(256, size=(2, 257))
    return jax.grad(functools.partial(finetune.loss, config)), weights, tokens


def test_gradients(problem, monkeypatch):
    gradient, *args = problem
    ours = jax.jit(lambda *args: gradient(*args))(*args)
    for name, function in PLAIN.items():
        monkeypatch.setattr(f"layers.{name}", function)
    assert_close(ours, jax.jit(lambda *args: gradient(*args))(*args), 1e-5)


def test_both_chips_take_it(problem):
    report = pl.check(*problem, targets=["tpu", "triton"])
    assert report, report


def test_it_learns_on_two_devices():
    printed = python(ROOT / "examples" / "finetune.py", "--steps", "6", JAX_NUM_CPU_DEVICES="2")
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed.stdout))
    assert last < 0.7 * first and "gathers" not in printed.stderr
