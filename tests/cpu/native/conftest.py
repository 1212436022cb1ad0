"""These tests take the native path, for this machine's vectors and for those of AVX2."""

import pytest

import minipallas as pl
from minipallas.cpu.native import machines
from minipallas.cpu.native.target import native_target
from minipallas.lowering import override


@pytest.fixture(autouse=True)
def needs_native_code():
    if machines.host() is None or machines.host().vectors is None:
        pytest.skip("needs llvmlite, and AVX2 or NEON")


@pytest.fixture(params=["host", "AVX2"])
def machine(request):
    chosen = machines.host() if request.param == "host" else machines.AVX2
    if not chosen.extensions <= machines.host().extensions:
        pytest.skip("this machine cannot run that code")
    with pl.force_cpu_path("native"), override(native_target(chosen)):
        yield chosen
