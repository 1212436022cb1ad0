import jax
import pytest

from minipallas.triton.compilers import ENVIRONMENT_VARIABLE, cache, package, xla
from tests.helpers import require_compilers


def choose(name, monkeypatch):
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, name)
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _leaves_no_lowering_behind():
    yield
    jax.clear_caches()


@pytest.fixture
def by_the_package(monkeypatch):
    choose("triton", monkeypatch)
    require_compilers("triton")


@pytest.fixture(params=["triton", "xla"])
def server(request, monkeypatch):
    """Chooses each compiler in turn, and is its subprocess."""
    if request.param == "xla" and jax.__version_info__ >= (0, 12, 2):
        pytest.skip("XLA's call is tested on the releases of JAX that use it by default")
    choose(request.param, monkeypatch)
    require_compilers("triton")
    return {"triton": package.SERVER, "xla": xla.SERVER}[request.param]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.ENVIRONMENT_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"
