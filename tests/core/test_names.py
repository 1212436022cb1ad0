"""Every public name of upstream's modules works here, or says directly that it does not."""

import inspect
import json
import warnings

import pytest

import minipallas as pl
from minipallas import tpu, tpu_sc, triton
from minipallas.core.language.deprecation import NEW_SPELLINGS, Unimplemented
from tests.helpers import run_source

pytestmark = pytest.mark.quick
PUBLIC_MODULES = {"pl": pl, "pltpu": tpu, "plsc": tpu_sc, "plt": triton}


@pytest.fixture(scope="module")
def upstream():
    """For each name of the installed JAX's modules, its parameters if it is a function or class."""
    source = """
        import importlib.util, inspect, json, types
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu, tpu_sc as plsc
        modules = dict(pl=pl, pltpu=pltpu, plsc=plsc)
        if importlib.util.find_spec("jax.experimental.pallas.triton"):
            modules["plt"] = importlib.import_module("jax.experimental.pallas.triton")
        def parameters(value):
            try:
                return [x for x in inspect.signature(value).parameters if x[0] != "_"]
            except (TypeError, ValueError):
                return []
        print(json.dumps({
            f"{prefix}.{name}": parameters(vars(module).get(name))
            for prefix, module in modules.items()
            for name in [*vars(module), *getattr(module, "_deprecations", ())]
            if name[0] != "_" and not isinstance(vars(module).get(name), types.ModuleType)
        }))
    """
    return json.loads(run_source(source))


def ours(dotted):
    prefix, name = dotted.split(".")
    with warnings.catch_warnings(action="ignore"):
        return getattr(PUBLIC_MODULES[prefix], name, None)


def test_every_name_works_or_is_refused(upstream):
    assert len(upstream) > 100
    for name in upstream:
        prefix, member = name.split(".")
        if isinstance(value := ours(name), Unimplemented):
            with pytest.raises(pl.OutOfScopeError, match="minipallas does not implement"):
                value()
        else:
            assert member in PUBLIC_MODULES[prefix].__all__ or name in NEW_SPELLINGS, name


def test_functions_take_upstreams_keywords(upstream):
    lacking = {}
    for name, theirs in upstream.items():
        value = ours(name)
        if inspect.isfunction(value) or name.endswith("Params"):
            own = inspect.signature(value).parameters.values()
            by_position = sum(p.kind is p.POSITIONAL_ONLY for p in own)
            if all(p.kind is not p.VAR_KEYWORD for p in own):
                lacking[name] = set(theirs[by_position:]) - {p.name for p in own}
    assert not {name: missing for name, missing in lacking.items() if missing}


@pytest.mark.parametrize(("old", "new"), NEW_SPELLINGS.items())
def test_an_old_spelling_warns_with_the_new_one_at_the_users_line(old, new):
    prefix, name = old.split(".")
    with pytest.warns(DeprecationWarning) as caught:
        getattr(PUBLIC_MODULES[prefix], name)
    assert new in str(caught[0].message) and caught[0].filename == __file__


@pytest.mark.parametrize(
    "module", [*PUBLIC_MODULES.values(), pl.lowering], ids=lambda module: module.__name__
)
def test_all_that_is_exported_exists(module):
    assert all(hasattr(module, name) for name in module.__all__)
    assert set(module.__all__) <= set(dir(module))
