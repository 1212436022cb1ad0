"""Each op's map of dimensions and its cost, held against what JAX computes for the op."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas.lowering.calls import launch_of
from minipallas.lowering.cost import as_written
from minipallas.lowering.ir import DEFINITIONS, Trait
from minipallas.lowering.ir.definition import Definition

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
FUNCTIONS = {
    "select_n": lambda x: jnp.where(x > 0, x, jnp.exp(x)),
    "reduce_sum": lambda x: x.sum(1),
    "argmax": lambda x: x.argmax(0),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b + 0, (2,)),
    "cumsum": lambda x: jnp.cumsum(x, 1),
    "sort": lambda x: jnp.sort(x, 1),
    "top_k": lambda x: lax.top_k(x, 2)[0],
    "broadcast_in_dim": lambda x: lax.broadcast_in_dim(x[:, :1], (3, 2, 6, 5), (0, 2, 3)),
    "iota": lambda x: lax.broadcasted_iota(np.int32, x.shape, 1),
    "reshape": lambda x: x.reshape(3, 1, 4, 5) + x.reshape(4, 3, 5).sum(),
    "transpose": lambda x: x.transpose(2, 0, 1),
    "rev": lambda x: x[:, ::-1],
    "pad": lambda x: jnp.pad(x, ((0, 0), (1, -0), (0, 0))),
    "concatenate": lambda x: jnp.concatenate([x, -x], 2),
    "split": lambda x: jnp.split(x, 2, 1)[1],
    "dot_general": lambda x: jnp.einsum("aib,cid->iabcd", x, -x) + jnp.einsum("aib,cib->", x, x),
    "bitcast_convert_type": lambda x: lax.bitcast_convert_type(x, jnp.int16),
}


def ops_of(function):
    def kernel(x_ref, o_ref):
        o_ref[...] = function(x_ref[...])

    jaxpr = jax.make_jaxpr(pl.pallas_call(kernel, jax.eval_shape(function, X)))(X)
    [launch] = filter(None, map(launch_of, jaxpr.eqns))
    return list(as_written(launch).body.walk())


def evaluate(op, operands):
    results = op.primitive.bind(*operands, **op.params)
    return results if op.primitive.multiple_results else [results]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_op_treats_each_position_of_a_followed_axis_alone(name):
    """So if all its operands get one choice of positions, with repeats, its results get that."""
    random = np.random.default_rng(1)
    ops = [op for op in ops_of(FUNCTIONS[name]) if op.name == name]
    promised = 0
    for op in ops:
        op.primitive = getattr(lax, f"{name}_p")
        operands = [random.integers(0, 9, x.shape).astype(x.dtype) for x in op.operands]
        results = evaluate(op, operands)
        follows, repeated = op.dimensions
        for axis in {x for places in follows for x in places if x is not None} | repeated:
            chosen = random.integers(0, op.result.shape[axis], op.result.shape[axis])
            moved = [
                np.take(np.asarray(x), chosen, places.index(axis)) if axis in places else x
                for x, places in zip(operands, follows)
            ]
            for got, whole in zip(evaluate(op, moved), results):
                np.testing.assert_array_equal(got, np.take(np.asarray(whole), chosen, axis))
            promised += 1
    assert promised


@pytest.mark.quick
def test_a_definition_cannot_leave_out_a_rule():
    fields = dataclasses.fields(Definition)
    required = {x.name for x in fields if x.default is x.default_factory is dataclasses.MISSING}
    assert required >= {"op_class", "check", "dimensions", "cost", "fold"}
    for op in DEFINITIONS.values():
        assert all(map(callable, (op.check, op.dimensions, op.cost, op.fold))), op.name
        if op.op_class.writes is not DEFINITIONS["add"].op_class.writes and op.name != "load":
            assert Trait.EFFECT in op.traits, op.name


@pytest.mark.parametrize("function", [lax.lgamma, lax.digamma, lax.bessel_i0e, lax.erf, jnp.sinh])
def test_a_special_function_counts_as_transcendental(function):
    def kernel(x_ref, o_ref):
        o_ref[...] = function(x_ref[...])

    for counted in (function, pl.pallas_call(kernel, X)):
        assert pl.estimate_cost(counted, X).transcendentals == X.size
