import jax
import pytest

from tests.triton.harness import Runner


@pytest.fixture(
    params=[
        "simulated",
        pytest.param("compiled", marks=pytest.mark.compilers),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def run(request):
    """Each test that takes this checks the same values in the simulator and on a real GPU."""
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")
    return Runner(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
