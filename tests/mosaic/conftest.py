import pathlib
import pickle
import subprocess
import sys

import jax
import pytest


@pytest.fixture
def _fresh_caches():
    """A long run would otherwise keep every program that it compiled."""
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def upstream_calls(tmp_path_factory):
    """For each shared kernel: upstream's custom call, the operands, the result and the aliases."""
    path = tmp_path_factory.mktemp("upstream") / "calls.pickle"
    command = [sys.executable, "-m", "tests.mosaic.lower_with_upstream", path]
    subprocess.run(command, check=True, timeout=300, cwd=pathlib.Path(__file__).parents[2])
    return pickle.loads(path.read_bytes())
