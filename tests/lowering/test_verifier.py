"""The verifier, on a sound kernel that is broken in one place, and its hooks in the tests."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.lowering.importer import import_kernel
from minipallas.lowering.ir import ArrayType, Facts, Value
from minipallas.lowering.ir.indexing import Index, Point, Range
from minipallas.lowering.ir.verifier import MalformedKernel, verify
from minipallas.lowering.pipeline import Pipeline
from minipallas.lowering.stages import Pass
from minipallas.tools.check.verdicts import launches_of
from tests.helpers import ROOT, f32, i32, python


def kernel(table, x_ref, o_ref, scratch, sem):
    pltpu.async_copy(x_ref.at[:4], scratch, sem).wait()
    x = x_ref[...]
    x = lax.fori_loop(0, table[0], lambda i, x: x + x_ref[i], x)
    x = lax.while_loop(lambda x: x.max() < 9, jnp.exp, x)
    x = lax.cond(table[1] > 0, jnp.sin, jnp.cos, x)
    x = jnp.concatenate([x[:2], x[2:]]).T.reshape(8, 128) @ jnp.ones((128, 128))
    o_ref[...] = x + plt.load(x_ref.at[pl.ds(4, 8)], mask=x > 0, other=0.0)


def launch():
    rows = pl.BlockSpec((8, 128), lambda i, table: (table[i], 0))
    scratch = [pltpu.VMEM((4, 128), np.float32), pltpu.SemaphoreType.DMA]
    spec = pltpu.PrefetchScalarGridSpec(1, 2, [rows], rows, scratch)
    call = pl.pallas_call(kernel, f32(16, 128), grid_spec=spec, input_output_aliases={1: 0})
    return launches_of(call, (i32(2), f32(16, 128)))[0]


@pytest.fixture(name="k")
def sound_kernel():
    sound = import_kernel(launch())
    verify(sound)
    return sound


def find(k, name):
    return next(op for op in k.body.walk() if op.name == name)


def whole_load(k):
    return next(op for op in k.body.ops if op.name == "load" and op.result.ndim)


def masked_load(k):
    return next(op for op in k.body.ops if op.params.get("masked"))


def put(thing, **fields):
    for name, value in fields.items():
        setattr(thing, name, value)


def with_params(op, **params):
    op.params = {**op.params, **params}


def retype(value, shape=None, dtype=None):
    value.type = ArrayType(value.shape if shape is None else shape, np.dtype(dtype or value.dtype))


def with_operand(op, position, value):
    op.operands = (*op.operands[:position], value, *op.operands[position + 1 :])


def with_buffer(k, position, **changes):
    buffers = list(k.buffers)
    buffers[position] = dataclasses.replace(buffers[position], **changes)
    return k.replace(buffers=tuple(buffers))


def a_float(k):
    return whole_load(k).result


def indexed(k, *dims):
    with_params(whole_load(k), index=Index((*dims, Range(0, 128))))


def without_its_index(k):
    op = next(op for op in find(k, "for").regions[0].ops if op.name == "load")
    op.operands = op.operands[:1]


FAULTS = {
    "sin: 2 operands": lambda k: put(op := find(k, "sin"), operands=op.operands * 2),
    "transpose: it lacks the parameter": lambda k: put(find(k, "transpose"), params={}),
    "sin: it has the unknown parameter fast": lambda k: with_params(find(k, "sin"), fast=True),
    "swap: a value is defined twice": lambda k: put(find(k, "swap"), results=(a_float(k),)),
    "load: a value has the wrong producer": lambda k: put(a_float(k), producer=None),
    "sin: operand 0 is not in scope": lambda k: with_operand(
        find(k, "sin"), 0, find(k, "transpose").result
    ),
    "transpose: operand 0 is not in scope": lambda k: with_operand(
        find(k, "transpose"), 0, find(k, "sin").result
    ),
    "load: operand 0 is not in scope": lambda k: with_operand(
        next(op for op in k.buffers[1].index_map.ops if op.name == "load"), 0, k.buffers[1].ref
    ),
    "sin: a shape": lambda k: retype(find(k, "sin").result, (8, 1)),
    "sin: its dtype": lambda k: retype(find(k, "sin").result, dtype=np.float16),
    "transpose: results": lambda k: with_params(find(k, "transpose"), permutation=(0, 1)),
    "reshape: results": lambda k: with_params(find(k, "reshape"), new_sizes=(4, 256)),
    "reshape: it also transposes": lambda k: with_params(find(k, "reshape"), dimensions=(1, 0)),
    "slice: it is out of bounds": lambda k: with_params(find(k, "slice"), start_indices=(-1, 0)),
    "concatenate: a part's other": lambda k: with_params(find(k, "concatenate"), dimension=1),
    "reduce_max: results": lambda k: with_params(find(k, "reduce_max"), axes=(0,)),
    "dot_general: its paired axes": lambda k: with_params(
        find(k, "dot_general"), dimension_numbers=(((0,), (0,)), ((), ()))
    ),
    "broadcast_in_dim: its dimensions are not sorted": lambda k: with_params(
        find(k, "broadcast_in_dim"), broadcast_dimensions=(1, 0)
    ),
    "load: an index is out of bounds": lambda k: indexed(k, Range(1, 8)),
    "load: a stride is not positive": lambda k: indexed(k, Range(0, 8, 0)),
    "load: a static index is no Python int": lambda k: indexed(k, Range(np.int32(0), 8)),
    "load: the rank of its index": lambda k: indexed(k),
    "load: results": lambda k: indexed(k, Point(0)),
    "load: its index lacks an operand": without_its_index,
    "load: its values and mask": lambda k: with_operand(masked_load(k), 1, a_float(k)),
    "load: its ref is a ref_index": lambda k: with_operand(
        whole_load(k), 0, find(k, "ref_index").result
    ),
    "for: its bounds are not": lambda k: with_operand(find(k, "for"), 0, a_float(k)),
    "for: a region's results": lambda k: put(find(k, "for").regions[0], results=()),
    "while: a region's results": lambda k: put(
        test := find(k, "while").regions[0], results=test.args
    ),
    "cond: its index is no bool": lambda k: with_operand(find(k, "cond"), 0, a_float(k)),
    "cond: the number of regions": lambda k: put(op := find(k, "cond"), regions=op.regions[:1]),
    "swap: effectful: False": lambda k: put(find(k, "swap"), effectful=False),
    "cond: effectful: True": lambda k: put(find(k, "cond"), effectful=True),
    "gt: the bounds 0 to 2 are no range": lambda k: put(find(k, "gt").result, facts=Facts((0, 2))),
    "sin: a value that is no integer": lambda k: put(find(k, "sin").result, facts=Facts((0, 1))),
    "dma_start: the number of operands": lambda k: with_params(find(k, "dma_start"), has_core=True),
    "dma_wait: the space of sem": lambda k: with_operand(find(k, "dma_wait"), 2, k.buffers[1].ref),
    "the number of block indices": lambda k: put(k.buffers[1].index_map, results=()),
    "a region's result 0 is not in scope": lambda k: put(
        k.buffers[0].index_map, results=(Value(ArrayType((), np.dtype(np.int32))),)
    ),
    "its ref: ": lambda k: with_buffer(k, 1, block=(pl.Blocked(4), pl.Blocked(128))),
    "its alias is no earlier buffer": lambda k: with_buffer(k, 2, alias=2),
    "the array of its alias": lambda k: with_buffer(k, 2, alias=0),
    "the kernel: buffers": lambda k: with_buffer(k, 1, role="scratch"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(k, message):
    broken = FAULTS[message](k) or k
    with pytest.raises(MalformedKernel, match=message):
        verify(broken)


def test_two_buffers_may_share_an_index_map(k):
    assert verify(with_buffer(k, 2, index_map=k.buffers[1].index_map)) is None


def test_every_pass_is_verified():
    pipeline = Pipeline(launch(), pl.get_target("tpu"))
    with pytest.raises(MalformedKernel, match="after bad, .*alias"):
        stages = [Pass("bad", lambda k: with_buffer(k, 2, alias=0))]
        pipeline.run_stages(stages, import_kernel(launch()))


def test_a_pass_may_not_change_its_argument():
    pipeline = Pipeline(launch(), pl.get_target("tpu"))

    def in_place(k):
        find(k, "sin").name = "tan"
        return k

    with pytest.raises(MalformedKernel, match="the pass second changed the stage first"):
        stages = [Pass("first", lambda k: k), Pass("second", in_place)]
        pipeline.run_stages(stages, import_kernel(launch()))


def test_an_internal_error_fails_the_test_that_catches_it(tmp_path):
    (tmp_path / "test_catching.py").write_text(
        "import pytest, minipallas as pl\n"
        "def test_plain():\n"
        "    with pytest.raises(pl.MinipallasError):\n"
        "        raise pl.InternalError(subject='sin', target='a chip', problem='broke')\n"
        "@pytest.mark.internal_error\n"
        "def test_marked():\n"
        "    test_plain()\n"
    )
    out = python(
        "-m", "pytest", "-p", "tests.conftest", cwd=tmp_path, path=ROOT, check=False
    ).stdout
    assert "1 failed, 1 passed" in out and "caught an InternalError" in out
