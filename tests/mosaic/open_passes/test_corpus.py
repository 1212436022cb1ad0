"""Mosaic's open layout passes take our kernels, but for those that they are known to reject."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minipallas.mosaic import emitter
from tests.helpers import elementwise, sampled
from tests.mosaic.harness import lower_without_libtpu
from tests.mosaic.open_passes.corpus import CORPUS, complaint_about, known_rejections
from tests.mosaic.open_passes.passes import PYTHON, OpenPasses

pytestmark = pytest.mark.open_passes


@pytest.fixture(scope="module")
def passes():
    assert PYTHON.exists(), "run `make open-passes`, which installs jaxlib 0.8.1"
    with OpenPasses() as running:
        yield running


@pytest.mark.parametrize("name", sampled([(name,) for name in CORPUS], 100))
def test_kernel(name, passes):
    complaint = complaint_about(name, passes)
    assert complaint in (None, known_rejections().get(name))


def test_each_known_rejection_is_of_a_kernel_in_the_corpus():
    assert known_rejections().keys() <= CORPUS.keys()


def test_a_faulty_lowering_is_rejected(passes, monkeypatch):
    """The vector unit cannot take an element of fewer than 32 bits out of a register."""

    def complaint():
        call = elementwise(lambda x: x)
        return passes.complaint(lower_without_libtpu(call, np.zeros((), jnp.bfloat16)), "v5e")

    assert complaint() is None
    jax.clear_caches()
    for name in ("widen", "narrow"):
        monkeypatch.setattr(emitter.Emitter, name, lambda self, value, *_: value)
    assert "32-bit" in complaint()
    jax.clear_caches()
