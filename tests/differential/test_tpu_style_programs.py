"""Programs in the manner of a TPU's have the value of their grid run in order, off a TPU too."""

import collections

import jax
import pytest

import minipallas as pl
from minipallas.lowering.pipeline import Pipeline
from tests.differential.programs.tpu_style import program
from tests.differential.test_generated_programs import compare, expected_of
from tests.helpers import require_compilers
from tests.triton.harness import require_gpu

pytestmark = pytest.mark.filterwarnings("ignore", "error:Native code was asked for")

SAMPLE, ALL, CHUNK = 21, 2000, 100


def check(numbers, mode):
    for case in map(program, numbers):
        try:
            compare(case, expected_of(case), mode)
        except Exception as error:
            error.add_note(str(case))
            raise
    jax.clear_caches()


def test_simulated(monkeypatch):
    """Each pass that is only an optimisation must also have changed some of the programs."""
    changed, inspect = collections.Counter(), Pipeline.inspect

    def counting(pipeline, name):
        inspect(pipeline, name)
        outlines = [[op.name for op in x.body.walk()] for x in list(pipeline.stages.values())[-2:]]
        changed[name] += outlines[0] != outlines[-1]

    monkeypatch.setattr(Pipeline, "inspect", counting)
    check(range(SAMPLE), "triton")
    assert all(changed[name] for name in ("lanes", "dma", "peel", "trim", "promote", "sink")), (
        changed
    )


@pytest.mark.parametrize(
    "numbers", [range(SAMPLE), pytest.param(range(SAMPLE, 3 * CHUNK), marks=pytest.mark.exhaustive)]
)
def test_in_native_code(numbers):
    with pl.force_cpu_path("native"):
        check(numbers, "cpu")


@pytest.mark.compilers
def test_as_ptx():
    require_compilers("triton")
    check(range(2), "ptx")


@pytest.mark.gpu
def test_on_a_gpu():
    require_gpu()
    check(range(SAMPLE), False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", range(0, ALL, CHUNK))
def test_many_simulated(start):
    check(range(start, start + CHUNK), "triton")


@pytest.mark.exhaustive
@pytest.mark.compilers
@pytest.mark.parametrize("start", range(0, 3 * CHUNK, CHUNK))
def test_many_as_ptx(start):
    require_compilers("triton")
    check(range(start, start + CHUNK), "ptx")
