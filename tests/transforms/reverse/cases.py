"""A kernel for each way in which data moves. `@case` names the modes that refuse it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from tests.helpers import f32, i32
from tests.transforms.reverse.programs import Program, normal

CASES = {}
TILE = (8, 128)
ROWS = pl.BlockSpec(TILE, lambda i, *_: (i, 0))
FIXED = pl.BlockSpec(TILE, lambda *_: (0, 0))
ANYWHERE = pl.BlockSpec(memory_space=pl.ANY)
SCALARS = pl.BlockSpec(memory_space=pltpu.SMEM)
STATE = pltpu.VMEM(TILE, jnp.float32)


def case(*refusing):
    def register(build):
        CASES[build.__name__] = build, refusing
        return build

    return register


def ints(*values):
    return np.array(values, np.int32)


def clear_at(k, condition, ref):
    @k.when(condition)
    def _():
        ref[...] = jnp.zeros(ref.shape, ref.dtype)


# Blocks


@case()
def several_outputs_and_integer_operands():
    def kernel(k, x, n, y, a, count, b):
        a[...] = jnp.sin(x[...]) * n[...]
        count[...] = (y[...] > 0).astype(np.int32)
        b[...] = x[...] * y[...] * (k.id(0) + 1)

    x, n = normal(16, 128), (normal(16, 128, seed=1) * 3).astype(np.int32)
    args = [x, n, normal(16, 128, seed=2)]
    return Program(kernel, args, [x, i32(16, 128), x], (2,), [ROWS] * 3, [ROWS] * 3)


@case()
def padding_meets_a_shared_weight():
    """The padded rows give NaN, and infinity if they are 0."""

    def kernel(k, x, w, gain, o):
        rows = x[...] * lax.rsqrt(jnp.sum(x[...] ** 2, 1, keepdims=True))
        o[...] = jax.nn.softmax(rows @ w[...]) * gain[...]

    x, whole = normal(20, 128), pl.BlockSpec()
    return Program(
        kernel, [x, normal(128, 128), normal(1, 128)], [x], (3,), [ROWS, whole, whole], [ROWS]
    )


@case()
def padding_chooses():
    def kernel(k, x, w, o):
        y = x[...] * w[...]
        is_best = lax.broadcasted_iota(np.int32, TILE, 1) == jnp.argmax(y, 1, keepdims=True)
        o[...] = jax.nn.relu(y) + jnp.where(is_best, lax.erf(y), 0)

    x = normal(20, 128)
    return Program(kernel, [x, normal(*TILE)], [x], (3,), [ROWS, FIXED], [ROWS])


@case("mosaic", "triton")
def padding_is_convolved():
    def kernel(k, x, w, o):
        o[...] = jax.vmap(lambda row: jnp.convolve(1 / (row * row), w[...], "same"))(x[...])

    x = 1 + normal(20, 128) ** 2
    return Program(kernel, [x, normal(3)], [x], (3,), [ROWS, pl.BlockSpec()], [ROWS])


@case()
def padding_is_masked_out_of_a_sum():
    def kernel(k, x, w, o):
        clear_at(k, k.id(0) == 0, o)
        inside = lax.broadcasted_iota(np.int32, TILE, 0) + 8 * k.id(0) < 20
        o[...] += jnp.where(inside, jnp.exp(x[...] * w[...] / 4), 0)

    return Program(
        kernel, [normal(20, 128), normal(*TILE)], [f32(*TILE)], (3,), [ROWS, FIXED], [FIXED]
    )


@case()
def overlapping_windows():
    def kernel(k, x, o):
        o[...] = x[:8] * x[8:16] + jnp.sin(x[16:])

    window = pl.BlockSpec((pl.Element(24), pl.Element(128)), lambda i: (8 * i, 0))
    return Program(kernel, [normal(48, 128)], [f32(32, 128)], (4,), [window], [ROWS])


@case()
def windows_with_padding():
    def kernel(k, x, o):
        above = jnp.where(k.id(0) > 0, x[:8], 1)
        o[...] = above * x[8:]

    window = pl.BlockSpec((pl.Element(16, (8, 0)), pl.Element(128)), lambda i: (8 * i, 0))
    return Program(kernel, [normal(24, 128)], [f32(24, 128)], (3,), [window], [ROWS])


@case()
def overlapping_outputs():
    def kernel(k, x, o):
        o[...] = jnp.concatenate([jnp.sin(x[...]), x[...] ** 2])

    window = pl.BlockSpec((pl.Element(16), pl.Element(128)), lambda i: (8 * i, 0))
    return Program(kernel, [normal(24, 128)], [f32(32, 128)], (3,), [ROWS], [window])


@case()
def blocks_chosen_by_data():
    def kernel(k, ids, x, o):
        o[...] = jnp.sin(x[...]) * k.id(0)

    chosen = pl.BlockSpec(TILE, lambda i, ids: (ids[i], 0))
    tables = [ints(3, 0, 3, 3, 1, 0)]
    return Program(kernel, [normal(40, 128)], [f32(48, 128)], (6,), [chosen], [ROWS], tables=tables)


@case()
def every_step_overwrites_one_block():
    def kernel(k, x, o):
        o[...] = jnp.sin(x[...])

    return Program(kernel, [normal(24, 128)], [f32(*TILE)], (3,), [ROWS], [FIXED])


@case()
def every_step_writes_the_same():
    def kernel(k, x, o):
        o[...] = jnp.sin(x[...])

    return Program(kernel, [normal(*TILE)], [f32(*TILE)], (3,), [FIXED], [FIXED])


@case()
def outer_product():
    def kernel(k, x, y, o):
        o[...] = jnp.tanh(x[...] * y[...])

    other, both = pl.BlockSpec(TILE, lambda i, j: (j, 0)), pl.BlockSpec(TILE, lambda i, j: (i, j))
    return Program(
        kernel, [normal(16, 128), normal(24, 128)], [f32(16, 384)], (2, 3), [ROWS, other], [both]
    )


@case()
def scalars():
    def kernel(k, scale, x, shift, o, total):
        o[...] = x[...] * scale[k.id(0)] + shift[0] ** 2
        total[k.id(0)] = jnp.sum(x[...]) * shift[1]

    x = normal(16, 128)
    return Program(
        kernel,
        [normal(2), x, normal(3)],
        [x, f32(2)],
        (2,),
        [SCALARS, ROWS, SCALARS],
        [ROWS, SCALARS],
    )


# Sums and state across the grid


def matmul(kernel, *extra, scratch=(), **options):
    specs = [
        pl.BlockSpec(TILE, lambda i, j, s: (i, s)),
        pl.BlockSpec((128, 128), lambda i, j, s: (s, j)),
    ]
    specs += [pl.BlockSpec((1, 128), lambda i, j, s: (0, j)) for _ in extra]
    args = [normal(16, 384) / 20, normal(384, 256), *extra]
    tile = pl.BlockSpec(TILE, lambda i, j, s: (i, j))
    return Program(kernel, args, [f32(16, 256)], (2, 2, 3), specs, [tile], scratch, **options)


@case()
def sum_in_the_output():
    def kernel(k, a, b, o):
        clear_at(k, k.id(2) == 0, o)
        o[...] += a[...] @ b[...]

    return matmul(kernel, params=None)


@case()
def sum_in_the_output_with_an_epilogue():
    def kernel(k, a, b, o):
        clear_at(k, k.id(2) == 0, o)
        o[...] += a[...] @ b[...]

        @k.when(k.id(2) == 2)
        def _():
            o[...] = jnp.tanh(o[...])

    return matmul(kernel)


@case()
def sums_in_scratch():
    def kernel(k, a, b, bias, o, first, second):
        @k.when(k.id(2) == 0)
        def _():
            first[...] = jnp.broadcast_to(bias[...], TILE)
            second[...] = jnp.zeros(TILE)

        first[...] += a[...] @ b[...]
        second[...] += jnp.sin(a[...])

        @k.when(k.id(2) == k.size(2) - 1)
        def _():
            o[...] = jax.nn.gelu(first[...]) * second[...] + bias[...] * a[...]

    return matmul(kernel, normal(1, 256), scratch=[STATE, STATE])


@case()
def a_total_that_is_loaded_before_its_last_term():
    def kernel(k, a, b, o, total):
        clear_at(k, k.id(2) == 0, total)

        @k.when(k.id(2) == 2)
        def _():
            o[...] = jnp.tanh(total[...])

        total[...] += a[...] @ b[...]

    return matmul(kernel, scratch=[STATE])


@case()
def a_total_with_padding():
    def kernel(k, a, b, o, total):
        clear_at(k, k.id(2) == 0, total)
        total[...] += (a[...] / jnp.abs(a[...]).max(1, keepdims=True)) @ b[...] / 9
        k.when(k.id(2) == 2)(lambda: o.__setitem__(..., jnp.tanh(total[...])))

    program = matmul(kernel, scratch=[STATE])
    program.args[0], program.out_shapes = program.args[0][:12], [f32(12, 256)]
    return program


def recurrence(k, x, w, o, state):
    clear_at(k, k.id(0) == 0, state)
    state[...] = jnp.tanh(state[...] * w[...]) + x[...]
    o[...] = state[...]


@case()
def state_along_a_dynamic_axis():
    x = normal(32, 128)
    return Program(
        recurrence, [x, normal(*TILE)], [x], (4,), [ROWS, FIXED], [ROWS], [STATE], dynamic_axes=(0,)
    )


@case()
def state_with_padding():
    def kernel(k, x, w, o, state):
        clear_at(k, k.id(1) == 0, state)
        state[...] = jnp.tanh(state[...] * w[...]) + x[...]
        o[...] = state[...]

    x, tile = normal(12, 384), pl.BlockSpec(TILE, lambda i, j: (i, j))
    return Program(kernel, [x, normal(*TILE)], [x], (2, 3), [tile, FIXED], [tile], [STATE])


@case()
def state_along_two_axes_before_a_free_one():
    def kernel(k, x, o, state):
        own = state.at[k.id(2)]
        clear_at(k, k.id(0) + k.id(1) == 0, own)
        own[...] = jnp.sin(own[...]) * x[...] + 1
        o[...] = own[...]

    x, tile = normal(2, 3, 16, 128), pl.BlockSpec((None, None, *TILE), lambda a, b, c: (a, b, c, 0))
    return Program(
        kernel, [x], [x], (2, 3, 2), [tile], [tile], [pltpu.VMEM((2, *TILE), jnp.float32)]
    )


@case()
def state_too_large_for_scratch():
    def kernel(k, x, w, o, state, count):
        @k.when(k.id(2) == 0)
        def _():
            state[...], count[0] = x[...], 1

        count[0] = count[0] * 2
        state[...] = jnp.sin(state[...] + w[...]) * (count[0] % 3)
        o[...] = state[...]

    own = pl.BlockSpec((None, 128, 128), lambda b, i, t: (b, i, 0))
    shared = pl.BlockSpec((None, None, 1, 128), lambda b, i, t: (b, t, 0, 0))
    x, scratch = (
        normal(2, 256, 128),
        [pltpu.VMEM((128, 128), jnp.float32), pltpu.SMEM((1,), jnp.int32)],
    )
    return Program(kernel, [x, normal(2, 9, 1, 128)], [x], (2, 2, 9), [own, shared], [own], scratch)


@case()
def running_maximum_in_the_output():
    def kernel(k, x, o):
        @k.when(k.id(0) == 0)
        def _():
            o[...] = jnp.full(TILE, -jnp.inf)

        o[...] = jnp.maximum(o[...], x[...])

    return Program(kernel, [normal(32, 128)], [f32(*TILE)], (4,), [ROWS], [FIXED])


@case("mosaic")
def atomic_sum():
    def kernel(k, x, start, o):
        k.add(o.at[k.ds(k.id(0) % 2 * 8, 8), :], x[...] ** 2)

    args, whole = [normal(32, 128), normal(16, 128)], pl.BlockSpec()
    return Program(kernel, args, [f32(16, 128)], (4,), [ROWS, whole], aliases={1: 0})


# Aliases and written inputs


@case()
def alias_of_which_a_part_is_written():
    def kernel(k, x, y, o):
        o[:4] = x[4:] * y[:4]

    x, odd = normal(32, 128), pl.BlockSpec(TILE, lambda i: (2 * i + 1, 0))
    return Program(kernel, [x, normal(16, 128)], [x], (2,), [odd, ROWS], [odd], aliases={0: 0})


@case()
def alias_that_sees_earlier_steps():
    def kernel(k, x, y, o):
        o[...] = jnp.sin(x[...]) * y[...]
        o[...] += x[...] ** 2

    x = normal(*TILE)
    return Program(kernel, [x, normal(24, 128)], [x], (3,), [FIXED, ROWS], [FIXED], aliases={0: 0})


@case("mosaic")
def alias_that_reads_the_block_before():
    def kernel(k, x, o):
        o[...] = jnp.sin(x[...]) + o[...] ** 2

    x, after = normal(32, 128), pl.BlockSpec(TILE, lambda i: (i + 1, 0))
    return Program(kernel, [x], [x], (3,), [ROWS], [after], aliases={0: 0})


@case()
def input_used_as_scratch():
    def kernel(k, x, y, o):
        x[...] = jnp.cos(x[...]) * y[...]
        o[...] = x[...] ** 2

    y = normal(24, 128)
    return Program(kernel, [normal(*TILE), y], [y], (3,), [FIXED, ROWS], [ROWS])


@case()
def table_used_as_a_counter():
    def kernel(k, count, x, o):
        count[0] = count[0] * 2
        o[...] = jnp.sin(x[...] * count[0])

    x = normal(24, 128)
    return Program(kernel, [x], [x], (3,), [ROWS], [ROWS], tables=[ints(1)])


# Inside a step


@case()
def branches():
    def kernel(k, x, y, o):
        a, b = x[...], y[...]
        c = k.switch(k.id(0) % 3, [lambda: a * b, lambda: jnp.sin(a), lambda: y[...] ** 2])
        o[...] = k.cond(k.id(0) < 2, lambda: c * c, lambda: b) + c

    x = normal(32, 128)
    return Program(kernel, [x, normal(*TILE)], [x], (4,), [ROWS, FIXED], [ROWS])


def looping(bounds, **options):
    def kernel(k, lengths, x, w, o):
        scale = jnp.cos(x[...])

        def body(j, carry):
            state, total = carry
            state = jnp.sin(state * w[k.ds(j % 4 * 8, 8), :] * scale) + total / 4
            return state, total / 2 + jnp.mean(state)

        o[...] = k.fori(*bounds(k, lengths), body, (x[...], jnp.float32(1)))[0]

    x, options = normal(24, 128), {"tables": [ints(3, 0, 5)], **options}
    return Program(
        kernel, [x, normal(32, 128) / 2], [x], (3,), [ROWS, pl.BlockSpec()], [ROWS], **options
    )


@case()
def loop_with_bounds_from_the_grid():
    return looping(lambda k, _: (k.id(0), 2 * k.id(0) + 1))


@case()
def loop_with_bounds_from_a_dynamic_grid():
    return looping(lambda k, _: (k.id(0), k.size(0)), dynamic_axes=(0,))


@case()
def loop_with_bounds_from_data():
    return looping(lambda k, lengths: (1, lengths[k.id(0)]))


@case()
def nested_loops_through_scratch():
    def kernel(k, x, o, state):
        state[...] = x[0]

        def outer(i, _):
            def inner(j, _):
                state[...] = jnp.sin(state[...] * x[j]) + x[i]

            k.fori(0, i + 1, inner, None)
            o[i] = state[...]

        k.fori(0, 3, outer, None)

    x = normal(3, *TILE)
    return Program(kernel, [x], [x], scratch=[STATE])


@case()
def scoped_refs_and_swaps():
    def kernel(k, x, o):
        def body(j, total):
            def scoped(own):
                own[...] = x[j] * total
                return k.swap(own, jnp.cos(own[...])) * own[...]

            return k.scoped(scoped, TILE)

        o[...] = k.fori(0, 3, body, x[0])

    return Program(kernel, [normal(3, *TILE)], [f32(*TILE)])


@case()
def strides_and_views():
    def kernel(k, x, o):
        folded = x.reshape(2, 8, 128)
        o[k.ds(0, 8, 2), :] = folded[0] * x[k.ds(1, 8, 2), :]
        o[k.ds(1, 8, 2), :] = jnp.sin(folded[1])

    x = normal(16, 128)
    return Program(kernel, [x], [x])


@case("checked", "triton")
def load_that_strays_from_its_ref():
    def kernel(k, starts, x, w, o):
        start = starts[k.id(0)] * 8
        inside = lax.broadcasted_iota(np.int32, (16, 128), 0) + start < 24
        o[...] = jnp.where(inside, x[k.ds(start, 16), :] * w[...], 0)

    whole, pairs = pl.BlockSpec(), pl.BlockSpec((16, 128), lambda i, _: (i, 0))
    args = [normal(24, 128), normal(1, 128)]
    return Program(kernel, args, [f32(32, 128)], (2,), [whole] * 2, [pairs], tables=[ints(2, 1)])


@case()
def masks():
    def kernel(k, x, fill, o):
        mask = k.np.arange(128)[None] % 3 > k.np.arange(8)[:, None] % 2
        o[...] = k.load(x, mask=mask, other=fill[...]) ** 2
        k.store(o, jnp.log(k.load(x, mask=~mask) ** 2 + fill[...] ** 2), mask=~mask)

    x = normal(*TILE)
    return Program(kernel, [x, normal(*TILE, seed=1)], [x])


@case("mosaic")
def index_arrays_that_repeat():
    def kernel(k, x, ids, start, o):
        rows = ids[...]
        o[rows % 4 * 2, :] = jnp.broadcast_to(x[0, :] ** 2, (8, 128))
        o[k.np.arange(4) * 2 + 1, :] = jnp.sin(x[rows, :]).reshape(4, 2, 128).sum(1)

    x = normal(*TILE)
    return Program(kernel, [x, ints(5, 1, 5, 0, 7, 1, 5, 4), x * 2], [x], aliases={2: 0})


@case()
def copies():
    def kernel(k, ids, x, cache, o, buffer):
        k.copy(x.at[k.ds(ids[k.id(0)] * 8, 8)], buffer)
        buffer[...] = jnp.sin(buffer[...]) * (k.id(0) + 1)
        k.copy(buffer, o.at[k.ds(ids[2 - k.id(0)] * 8, 8)])

    x, tables = normal(32, 128), [ints(2, 0, 2)]
    return Program(
        kernel, [x, 2 * x], [x], (3,), [ANYWHERE] * 2, [ANYWHERE], [STATE], tables, {1: 0}
    )


@case("mosaic")
def written_for_a_gpu():
    """Its parameters declare every axis parallel, which those of the backward kernel are not."""

    def kernel(k, ids, x, o):
        o[...] = jnp.sin(x[ids[k.id(0)]])

    whole, args = pl.BlockSpec(), [ints(1, 1, 0, 1), normal(2, *TILE)]
    params = plt.CompilerParams(num_warps=2)
    return Program(kernel, args, [f32(32, 128)], (4,), [whole] * 2, [ROWS], params=params)


@case()
def written_for_two_cores():
    def kernel(k, a, b, o):
        clear_at(k, k.id(2) == 0, o)
        o[...] = jnp.sin(o[...]) + a[...] @ b[...]

    semantics = ("parallel", "parallel", "arbitrary")
    return matmul(kernel, params=pltpu.CompilerParams(dimension_semantics=semantics))
