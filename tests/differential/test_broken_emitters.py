"""Emitters broken on purpose: the comparison of a simulator with plain JAX must notice each."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import lowering
from minipallas import triton as plt
from minipallas.core import errors
from minipallas.lowering.ir import ArrayType, Value
from minipallas.lowering.ir.indexing import Access
from minipallas.lowering.table import TABLE, Native
from minipallas.triton.builder import padded
from tests.differential.values import assert_same, edge_values


def retyped(op, change):
    def values(old):
        return tuple(Value(change(value.type), value.producer) for value in old)

    return dataclasses.replace(op, operands=values(op.operands), results=values(op.results))


# Each fault turns an emitter's arguments into those that a careless author would have used.


def swapped_operands(op, operands):
    return op, (*operands[:-2], operands[-1], operands[-2])


def ignored_signedness(op, operands):
    return retyped(op, lambda t: ArrayType(t.shape, np.dtype(t.dtype.name.lstrip("u")))), operands


def dropped_mask(op, operands):
    def unmasked(values):
        return Access.unpack(values, op.params).replace(mask=None, other=None).pack()

    sources, params = unmasked(op.operands)
    return dataclasses.replace(op, operands=tuple(sources), params=params), unmasked(operands)[0]


def forgotten_padding(op, operands):
    return retyped(op, lambda t: ArrayType(padded(t.shape), t.dtype)), operands


def wrong_axis(op, operands):
    return dataclasses.replace(op, params={**op.params, "dimension": 1}), operands


def broken(name, backend, fault):
    """The backend's own rules for an op, with the fault put into each emitter."""

    def faulty(action):
        def emit(context, op, *operands):
            op, operands = fault(op, operands)
            return action.emit(context, op, *operands)

        return Native(emit, action.cell)

    return [
        dataclasses.replace(rule, action=faulty(rule.action)) if rule.kind == "native" else rule
        for rule in TABLE
        if (rule.op, rule.target) == (name, backend)
    ]


def on_values(fn):
    return lambda x, y, out: out.set(fn(x[...], y[...])), fn


def store_under_a_mask(x, y, out):
    out[...] = x[...]
    plt.store(out, y[...], mask=y[...] > 0)


KERNELS = {
    "sub": on_values(lax.sub),
    "select_n": on_values(lambda x, y: jnp.where(x > 0, x, y)),
    "lt": on_values(lambda x, y: (x < y).astype(x.dtype)),
    "reduce_max": on_values(lambda x, y: y + x.max(1, keepdims=True)),
    "iota": on_values(lambda x, y: lax.broadcasted_iota(x.dtype, x.shape, 0)),
    "store": (store_under_a_mask, lambda x, y: jnp.where(y > 0, y, x)),
}


@pytest.mark.parametrize(
    ("backend", "op", "fault", "dtype"),
    [
        *(
            (backend, *rest)
            for backend in ("triton", "mosaic")
            for rest in [
                ("sub", swapped_operands, "float32"),
                ("select_n", swapped_operands, "int32"),
                ("lt", ignored_signedness, "uint32"),
                ("store", dropped_mask, "float32"),
                ("iota", wrong_axis, "int32"),
            ]
        ),
        ("triton", "reduce_max", forgotten_padding, "int32"),
    ],
)
def test_a_broken_emitter_is_noticed(backend, op, fault, dtype):
    kernel, reference = KERNELS[op]
    args = [edge_values(dtype, (8, 100), seed) for seed in (0, 1)]

    def compare():
        shape = jax.ShapeDtypeStruct((8, 100), dtype)
        assert_same(pl.pallas_call(kernel, shape, interpret=backend)(*args), reference(*args))

    compare()
    noticed = pytest.raises(
        (AssertionError, errors.UndefinedBehaviorError), match="(?i)mismatch|masked-off"
    )
    with lowering.override(*broken(op, backend, fault)), noticed:
        compare()
