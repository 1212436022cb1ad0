"""What XLA is given is linear in the work. These tests read programs and time nothing."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from examples.flash_attention import attention
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import copy_kernel, f32, i32

ROWS = 1 << 12


def in_loops(text):
    """The instructions of a compiled program that are inside a loop."""
    computations = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text))
    pending = re.findall(r"body=%([\w.-]+)", text)
    seen = set()
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            pending += [
                x for x in re.findall(r"%([\w.-]+)", computations[name]) if x in computations
            ]
    return "\n".join(computations[name] for name in seen)


def scatter(order_ref, x_ref, o_ref):
    o_ref[order_ref[pl.program_id(0)]] = x_ref[pl.program_id(0)]


def read_then_write(order_ref, x_ref, o_ref):
    i = pl.program_id(0)
    old = o_ref[order_ref[i]]
    o_ref[i] = x_ref[i]
    o_ref[order_ref[i] // 2] += old


def under_conditions(order_ref, x_ref, o_ref):
    @pl.when(order_ref[pl.program_id(0)] > 0)
    def _():
        lax.cond(x_ref[0, 0] > 0, lambda: scatter(order_ref, x_ref, o_ref), lambda: None)


def in_a_loop(order_ref, x_ref, o_ref):
    @pl.loop(0, order_ref[pl.program_id(0)] % 3)
    def _(k):
        o_ref[order_ref[k]] += o_ref[k]


def masked(order_ref, x_ref, o_ref):
    rows = pl.ds(order_ref[pl.program_id(0)], 2)
    plt.store(o_ref.at[rows], x_ref[rows], mask=x_ref[rows] > 0)


def atomics(order_ref, x_ref, o_ref):
    plt.atomic_add(o_ref, order_ref[pl.ds(pl.program_id(0), 2)], x_ref[:2])


def through_views(order_ref, x_ref, o_ref):
    row = order_ref[pl.program_id(0)]
    o_ref.reshape(ROWS // 2, 2, 16)[row // 2, 1] = x_ref[row]


def repacked(order_ref, x_ref, o_ref):
    o_ref.bitcast(jnp.int16)[order_ref[pl.program_id(0)]] = jnp.ones(16, jnp.int16)


def by_dma(order_ref, x_ref, o_ref):
    pltpu.sync_copy(x_ref.at[pl.program_id(0)], o_ref.at[order_ref[pl.program_id(0)]])


KERNELS = [scatter, read_then_write, under_conditions, in_a_loop, masked, atomics, through_views]


@pytest.mark.parametrize("mode", [True, "checked"])
@pytest.mark.parametrize("kernel", [*KERNELS, repacked, by_dma])
def test_no_step_copies_a_whole_array(kernel, mode):
    call = pl.pallas_call(
        kernel, f32(ROWS, 16), grid=ROWS, input_output_aliases={1: 0}, interpret=mode
    )
    text = jax.jit(call).lower(i32(ROWS), f32(ROWS, 16)).compile().as_text()
    if mode == "checked":  # A branch that only the last step takes looks at the whole output.
        text = re.sub("branch_computations={.*?}", "", text)
    body = in_loops(text)
    makers = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", body)
    whole = {op for shape, op in makers if np.prod(eval(f"[{shape}]")) >= ROWS * 16}
    assert "dynamic-update-slice" in whole or "scatter" in whole
    assert whole.isdisjoint({"copy", "select", "pad", "add", "concatenate", "transpose"})


def test_regular_tilings_are_reshapes():
    spec = pl.BlockSpec((None, 8, 4), lambda i, j, k: (j, k, i))
    x = f32(3, 40, 8)
    call = pl.pallas_call(copy_kernel, x, grid=(2, 3, 5), in_specs=[spec], out_specs=spec)
    assert not re.search("while|gather|scatter", jax.jit(call).lower(x).as_text())


@pytest.mark.parametrize("mode", [True, "checked"])
def test_the_program_does_not_grow_with_the_grid(mode):
    def size(rows):
        call = pl.pallas_call(scatter, f32(rows, 16), grid=rows, interpret=mode)
        return len(jax.jit(call).lower(i32(rows), f32(rows, 16)).as_text().splitlines())

    with pl.force_cpu_path("xla"):
        assert size(1 << 10) == size(1 << 20)


def test_long_attention_needs_less_extra_memory_than_its_arrays():
    x = jax.ShapeDtypeStruct((8, 20480, 64), jnp.float32)
    analysis = attention.lower(x, x, x).compile().memory_analysis()
    arrays = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
    assert analysis.temp_size_in_bytes < arrays
