import jax
import pytest

from tests.helpers import require_compilers
from tests.triton.harness import Runner, require_gpu


@pytest.fixture(autouse=True)
def _has_what_its_marks_need(request):
    if request.node.get_closest_marker("compilers"):
        require_compilers("triton")
    if request.node.get_closest_marker("gpu"):
        require_gpu()


@pytest.fixture(
    params=[
        "simulated",
        pytest.param("compiled", marks=pytest.mark.compilers),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def run(request):
    """Each test that takes this checks the same values in the simulator and on a real GPU."""
    return Runner(request.param)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
