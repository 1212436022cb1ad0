"""The layers of a Llama-style language model, as forward kernels. `finetune.py` trains with them.

A weight has a row for each output, as in the checkpoints of Hugging Face.
"""

import jax
import jax.numpy as jnp
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu

BLOCK = 128
HIDDEN = -1e30  # The score of what must not be seen.


def times_transpose(a, b):
    return jnp.einsum("ik,jk->ij", a, b, preferred_element_type=jnp.float32)


def rows_along(axis, width):
    """Blocks of whole rows, which move along one axis of the grid."""
    return pl.BlockSpec((BLOCK, width), lambda *step: (step[axis], 0))


def at_first_step(axis):
    return pl.when(pl.program_id(axis) == 0)


def at_last_step(axis):
    return pl.when(pl.program_id(axis) == pl.num_programs(axis) - 1)


def positions(grid_axis, shape, axis):
    """Where the elements of a block lie in their array, along one of its axes."""
    return pl.program_id(grid_axis) * BLOCK + lax.broadcasted_iota(jnp.int32, shape, axis)


def rms_norm(x, gain, epsilon):
    def norm(x_ref, gain_ref, o_ref):
        x = x_ref[...]
        o_ref[...] = x * lax.rsqrt((x * x).mean(1, keepdims=True) + epsilon) * gain_ref[...]

    rows = rows_along(0, x.shape[1])
    grid, specs = (pl.cdiv(len(x), BLOCK),), [rows, pl.BlockSpec()]
    return pl.pallas_call(norm, x, grid=grid, in_specs=specs, out_specs=rows)(x, gain[None])


def linear(x, weight):
    def project(x_ref, weight_ref, o_ref):
        o_ref[...] = times_transpose(x_ref[...], weight_ref[...])

    return pl.pallas_call(
        project,
        jax.ShapeDtypeStruct((len(x), len(weight)), x.dtype),
        grid=(pl.cdiv(len(x), BLOCK), pl.cdiv(len(weight), BLOCK)),
        in_specs=[rows_along(0, x.shape[1]), rows_along(1, x.shape[1])],
        out_specs=pl.BlockSpec((BLOCK, BLOCK), lambda i, j: (i, j)),
    )(x, weight)


def feed_forward(x, gate, up, down):
    """The hidden layer is made and used a block at a time, and never stored."""

    def swiglu(x_ref, gate_ref, up_ref, down_ref, o_ref):
        @at_first_step(1)
        def _():
            o_ref[...] = jnp.zeros_like(o_ref)

        x = x_ref[...]
        hidden = jax.nn.silu(times_transpose(x, gate_ref[...])) * times_transpose(x, up_ref[...])
        o_ref[...] += times_transpose(hidden, down_ref[...])

    width = x.shape[1]
    columns = pl.BlockSpec((width, BLOCK), lambda i, j: (0, j))
    assert len(gate) % BLOCK == 0
    return pl.pallas_call(
        swiglu,
        x,
        grid=(pl.cdiv(len(x), BLOCK), len(gate) // BLOCK),
        in_specs=[rows_along(0, width), rows_along(1, width), rows_along(1, width), columns],
        out_specs=rows_along(0, width),
    )(x, gate, up, down)


def add_to_softmax(scores, peak_ref, total_ref):
    """Takes a block into each row's maximum and sum. Gives its weights, and the old ones' decay."""
    before = peak_ref[...]
    peak_ref[...] = peak = jnp.maximum(before, scores.max(1, keepdims=True))
    weights, decay = jnp.exp(scores - peak), jnp.exp(before - peak)
    total_ref[...] = total_ref[...] * decay + weights.sum(1, keepdims=True)
    return weights, decay


def start_softmax(axis, peak_ref, *sum_refs):
    @at_first_step(axis)
    def _():
        peak_ref[...] = jnp.full_like(peak_ref, HIDDEN)
        for ref in sum_refs:
            ref[...] = jnp.zeros_like(ref)


def causal_attention(queries, keys, values):
    """One head, whose arrays are [length, width]. The length is a multiple of the block."""

    def attend(q_ref, k_ref, v_ref, o_ref, peak_ref, total_ref, mix_ref):
        start_softmax(1, peak_ref, total_ref, mix_ref)

        @pl.when(pl.program_id(1) <= pl.program_id(0))
        def _():
            scores = times_transpose(q_ref[...], k_ref[...]) * width**-0.5
            is_past = positions(1, scores.shape, 1) <= positions(0, scores.shape, 0)
            weights, decay = add_to_softmax(jnp.where(is_past, scores, HIDDEN), peak_ref, total_ref)
            mix_ref[...] = mix_ref[...] * decay + weights @ v_ref[...]

        @at_last_step(1)
        def _():
            o_ref[...] = mix_ref[...] / total_ref[...]

    length, width = queries.shape
    return pl.pallas_call(
        attend,
        queries,
        grid=(length // BLOCK, length // BLOCK),
        in_specs=[rows_along(0, width), rows_along(1, width), rows_along(1, width)],
        out_specs=rows_along(0, width),
        scratch_shapes=[pltpu.VMEM((BLOCK, size), jnp.float32) for size in (1, 1, width)],
    )(queries, keys, values)


def log_partition(x, embeddings):
    """The logsumexp of each row's logits over the vocabulary, with no array of logits."""

    def normalise(x_ref, embeddings_ref, o_ref, peak_ref, total_ref):
        start_softmax(1, peak_ref, total_ref)
        logits = times_transpose(x_ref[...], embeddings_ref[...])
        exists = positions(1, logits.shape, 1) < len(embeddings)
        add_to_softmax(jnp.where(exists, logits, HIDDEN), peak_ref, total_ref)

        @at_last_step(1)
        def _():
            o_ref[...] = peak_ref[...] + jnp.log(total_ref[...])

    return pl.pallas_call(
        normalise,
        jax.ShapeDtypeStruct((len(x), 1), jnp.float32),
        grid=(pl.cdiv(len(x), BLOCK), pl.cdiv(len(embeddings), BLOCK)),
        in_specs=[rows_along(0, x.shape[1]), rows_along(1, x.shape[1])],
        out_specs=rows_along(0, 1),
        scratch_shapes=[pltpu.VMEM((BLOCK, 1), jnp.float32)] * 2,
    )(x, embeddings)[:, 0]
