"""Outputs that are written past the cache, or in huge pages, get the values that NumPy gives."""

import ctypes

import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.cpu.native import large_outputs
from minipallas.cpu.native.compiler import compile_ir, link
from minipallas.cpu.native.schedule import plan
from minipallas.cpu.native.signature import Signature
from minipallas.cpu.native.target import native_target
from minipallas.lowering.pipeline import Pipeline
from minipallas.tools.check.verdicts import launches_of
from tests.cpu.native.hostile import Count, Run
from tests.helpers import like, lowered_text, sampled

LARGE = np.arange(3 << 20, dtype=np.int32).reshape(-1, 1024)


def by_blocks(kernel, x, block, dtype=None):
    spec, grid = pl.BlockSpec(block, lambda i, j: (i, j)), tuple(map(pl.cdiv, x.shape, block))
    return pl.pallas_call(kernel, like(x, dtype), grid=grid, in_specs=[spec], out_specs=spec)


def add_one(x_ref, o_ref):
    o_ref[...] = (x_ref[...] + 1).astype(o_ref.dtype)


def add_one_in_place(x_ref, o_ref):
    o_ref[...] = x_ref[...]
    o_ref[...] += o_ref[:, :1] * 0 + 1


def run_at(shift, call, x, machine):
    """Calls the kernel's code with an output that starts `shift` bytes into a cache line."""
    target = native_target(machine)
    kernel = Pipeline(launches_of(call, [x])[0], target).run()
    library = link(compile_ir(target.emit(kernel), machine), ["program"])
    _, code, count, workspace, *_ = (ctypes.c_int64 * 6).from_address(library["program"])
    memory, spare = np.zeros(x.nbytes + 128, np.uint8), np.zeros(workspace, np.uint8)
    start = -memory.ctypes.data % 64 + shift
    places = Signature.of(kernel, plan(kernel)).places
    table = np.full(max(places.values()) + 1, spare.ctypes.data)
    table[[places[buffer] for buffer in kernel.buffers]] = x.ctypes.data, memory.ctypes.data + start
    Run(code)(table.ctypes.data, spare.ctypes.data, 0, Count(count)(table.ctypes.data))
    assert not memory[:start].any() and not memory[start + x.nbytes :].any()
    return memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)


@pytest.mark.parametrize("seed", sampled([(seed,) for seed in range(200)], 12))
def test_generated_blocks(seed, machine, monkeypatch):
    monkeypatch.setattr(large_outputs, "LEAST_STREAMED", 1)
    rng = np.random.default_rng(seed)
    dtype = jnp.dtype(rng.choice(["float32", "bfloat16", "int8"]))
    x = rng.integers(-99, 99, (rng.choice([6, 13]), rng.choice([520, 1000, 1024, 1027, 1536])))
    block = int(rng.choice([1, 2, 6])), int(rng.choice([256, 512, x.shape[1]]))
    np.testing.assert_array_equal(by_blocks(add_one, x, block, dtype)(x), (x + 1).astype(dtype))


@pytest.mark.parametrize(
    ("kernel", "rows", "block", "is_streamed"),
    [
        (add_one, len(LARGE), (7, 1024), True),
        (add_one, len(LARGE), (64, 16), False),
        (add_one, 512, (8, 1024), False),
        (add_one_in_place, len(LARGE), (8, 1024), False),
    ],
)
def test_only_long_runs_of_a_large_output_that_is_not_read(
    kernel, rows, block, is_streamed, machine
):
    call, x = by_blocks(kernel, LARGE[:rows], block), LARGE[:rows]
    text = lowered_text(call, x, platform="cpu")
    assert ("nontemporal" in text) == (is_streamed and machine.vectors != "NEON")
    assert ("madvise" in text) == (rows == len(LARGE) and "linux" in machine.triple)
    np.testing.assert_array_equal(call(x), x + 1)


@pytest.mark.parametrize("shift", [0, 16, 32])
def test_an_output_at_any_alignment(shift, machine):
    call = by_blocks(add_one, LARGE, (8, 1024))
    np.testing.assert_array_equal(run_at(shift, call, LARGE, machine), LARGE + 1)
