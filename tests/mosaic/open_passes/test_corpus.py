"""Mosaic's open layout passes take our kernels, but for those that they are known to reject."""

import pytest

import minipallas as pl
from minipallas.mosaic.rules import memory
from tests.helpers import f32, i32, sampled
from tests.mosaic.harness import SMEM, lower_without_libtpu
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
    """A load from a computed row of a wide array needs an aligned one around it."""

    def kernel(row, x, out):
        out[...] = x[pl.ds(row[0], 8)]

    def complaint():
        call = pl.pallas_call(kernel, f32(8, 256), in_specs=[SMEM, pl.BlockSpec()])
        return passes.complaint(lower_without_libtpu(call, i32(1), f32(64, 256)), "v5e")

    assert complaint() is None
    monkeypatch.setattr(memory, "awkward_axes", lambda *_: ())
    assert "cannot statically prove" in complaint()
