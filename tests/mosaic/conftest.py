import jax
import pytest


@pytest.fixture
def _fresh_caches():
    """A long run would otherwise keep every program that it compiled."""
    yield
    jax.clear_caches()
