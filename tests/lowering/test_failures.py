"""Mistyped names are errors, and a bug in lowering is reported at the user's line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import minipallas as pl
from minipallas import lowering
from minipallas import tpu as pltpu
from minipallas.core import compat
from minipallas.lowering.importer import memory
from minipallas.lowering.passes import simplification
from minipallas.triton import builder
from tests.helpers import copy_kernel, elementwise, every_mode, ramp, run_source

X = ramp(8, 128)


def test_a_mistyped_name_in_a_rule_is_refused():
    rule = lowering.reject("sqtr")
    with lowering.override(rule), pytest.raises(pl.ArgumentError, match="mean 'sqrt'") as caught:
        elementwise(jnp.sqrt)(X)
    assert caught.value.location.text == 'rule = lowering.reject("sqtr")'


@pytest.mark.parametrize("change", ["adding", "removing"])
def test_a_mistyped_name_in_a_matrix_is_refused(change):
    with pytest.raises(pl.ArgumentError, match="mean 'exp'"):
        getattr(pl.get_target("v5e").matrix, change)("epx (scalar)", "float32")


def test_a_mistyped_rule_of_a_jax_function_is_blamed_on_the_users_line():
    rule = lowering.expand("sinn", jnp.sin)
    with lowering.override(rule), pytest.raises(pl.ArgumentError, match="mean 'sin'") as caught:
        elementwise(jnp.sin)(X)
    assert caught.value.location.file == __file__


def own_primitive(name):
    primitive = compat.Primitive(name)
    primitive.def_abstract_eval(lambda x: x)
    return primitive


@every_mode
def test_a_users_primitive_can_be_named_before_it_exists(mode):
    rule = lowering.expand(f"triple_{mode}", lambda x: x * 3)
    triple = own_primitive(f"triple_{mode}")
    with lowering.override(rule):
        np.testing.assert_array_equal(elementwise(triple.bind, interpret=mode)(X), X * 3)


@every_mode
def test_a_users_primitive_is_not_taken_for_jaxs_of_the_same_name(mode):
    triple = own_primitive("neg")
    with lowering.override(lowering.expand(triple, lambda x: x * 3)):
        result = elementwise(lambda x: -triple.bind(x), interpret=mode)(X)
    np.testing.assert_array_equal(result, X * -3)


def broken(*args, **kwargs):
    raise KeyError("a bug\nand a long dump")


def kernel(x_ref, o_ref):
    x = x_ref[...]
    o_ref[...] = x + x.sum(axis=0)


@pytest.mark.internal_error
@pytest.mark.parametrize(
    ("module", "name", "line"),
    [
        (memory, "resolve", "x = x_ref[...]"),
        (simplification._Simplifier, "_access", "x = x_ref[...]"),
        (builder, "reduce", "o_ref[...] = x + x.sum(axis=0)"),
    ],
    ids=["importer", "pass", "emitter"],
)
def test_a_bug_is_reported_at_the_users_line(monkeypatch, module, name, line):
    monkeypatch.setattr(module, name, broken)
    with pytest.raises(pl.InternalError, match="kernel for Triton .* raised KeyError") as caught:
        jax.jit(pl.pallas_call(kernel, X, interpret="triton")).lower(X)
    assert caught.value.location.text == line


@pytest.mark.internal_error
def test_check_lists_a_bug_as_a_problem(monkeypatch):
    monkeypatch.setattr(simplification, "_key", broken)
    [problem] = pl.check(pl.pallas_call(kernel, X), X, targets="tpu").problems
    assert isinstance(problem, pl.InternalError) and isinstance(problem.__cause__, KeyError)


def test_check_follows_the_interpret_mode_of_the_call():
    specs = [pl.BlockSpec(memory_space=pl.ANY)]
    call = pl.pallas_call(copy_kernel, X, in_specs=specs, interpret=pltpu.InterpretParams())
    with pytest.raises(pl.MemorySpaceError) as caught:
        call(X)
    assert pl.check(call, X, targets="cpu").problems[0].summary == caught.value.summary


@pytest.mark.parametrize("name", ["add", "copy", "for", "jit", "load", "pjit", "roll", "squeeze"])
def test_a_users_primitive_may_have_any_name(name):
    triple = own_primitive(name)
    mlir.register_lowering(triple, mlir.lower_fun(lambda x: x * 3, multiple_results=False))
    np.testing.assert_array_equal(elementwise(triple.bind, interpret=True)(X), X * 3)
    with pytest.raises(pl.UnsupportedOpError, match="no rule"):
        elementwise(triple.bind, interpret="triton")(X)
    with lowering.override(lowering.expand(triple, lambda x: x * 3)):
        np.testing.assert_array_equal(elementwise(triple.bind, interpret="mosaic")(X), X * 3)


def test_no_primitive_of_jaxs_or_ours_is_taken_for_a_users():
    source = """
        import gc, minipallas.tpu, minipallas.triton
        from minipallas.core.compat import Primitive, is_built_in
        from minipallas.tools.check.targets import named_targets
        named_targets()
        found = [x for x in gc.get_objects() if issubclass(type(x), Primitive)]
        print(len(found) > 300, [x for x in found if not is_built_in(x)])
    """
    assert run_source(source) == "True []\n"


@pytest.mark.internal_error
@pytest.mark.parametrize(("version", "is_blamed"), [("0.99.0", True), ("0.12.2", False)])
def test_a_bug_on_an_untested_jax_names_the_tested_ones(version, is_blamed, monkeypatch):
    monkeypatch.setattr(jax, "__version__", version)
    monkeypatch.setattr(memory, "resolve", None)
    with pytest.raises(pl.InternalError) as caught:
        elementwise(lambda x: x + len(version))(X)
    assert (f"jax {version}" in str(caught.value)) == is_blamed
    assert ("tested with jax 0.10.2, 0.11.2" in str(caught.value)) == is_blamed
