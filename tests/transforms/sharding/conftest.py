import jax
import pytest
from jax.sharding import AxisType


@pytest.fixture(params=["auto", "explicit", "mixed"])
def mesh(request):
    auto, explicit = AxisType.Auto, AxisType.Explicit
    types = {"auto": (auto, auto), "explicit": (explicit, explicit), "mixed": (explicit, auto)}
    mesh = jax.make_mesh((2, 2), ("x", "y"), types[request.param], devices=jax.devices("cpu"))
    if request.param == "auto":
        yield mesh
    else:
        with jax.set_mesh(mesh):
            yield mesh
