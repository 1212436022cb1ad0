"""Kernels with aliases, written inputs and scratch, each with its value worked out by hand."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import i32, ramp

TILE = (8, 128)
X = ramp(32, 128, dtype=np.int32)
A, B, C, D = np.split(X, 4)
CASES = {}


@dataclasses.dataclass
class Case:
    """`refused` are the simulators whose chips refuse it; `ordered` are the GPU's serial axes."""

    kernel: object
    expected: object
    options: dict
    args: tuple
    refused: tuple
    ordered: tuple

    def call(self, **more):
        return pl.pallas_call(self.kernel, self.expected, **self.options, **more)


def case(expected, args=(X,), refused=(), ordered=(), **options):
    def register(kernel):
        CASES[kernel.__name__] = Case(kernel, expected, options, args, refused, ordered)
        return kernel

    return register


def rows(index=lambda i: i):
    return pl.BlockSpec(TILE, lambda *ids: (index(*ids), 0))


def stack(*blocks):
    return np.concatenate(blocks)


def aliased(spec, grid, out_spec=None):
    specs = dict(in_specs=[spec], out_specs=out_spec or spec)
    return dict(grid=grid, input_output_aliases={0: 0}, **specs)


WHOLE = dict(input_output_aliases={0: 0})
BY_ROWS = dict(grid=4, in_specs=[rows()], out_specs=rows())
SLOTS = dict(BY_ROWS, scratch_shapes=[i32(2, *TILE)])

# Aliases


@case((X * 2, X), **WHOLE)
def alias_read_after_its_output_is_written(x, new, old):
    new[...] = x[...] * 2
    old[...] = x[...]


@case(X[::-1], **WHOLE)
def alias_reversed_row_by_row(x, o):
    @pl.loop(0, 32)
    def _(row):
        o[row] = x[31 - row]


@case(stack(A * 2, B, C, D), **WHOLE)
def alias_written_in_part(x, o):
    o[:8] = x[:8] * 2


@case(X, **aliased(rows(), 4))
def alias_never_written(x, o):
    pass


@case(X + 1, **aliased(rows(), 4))
def alias_updated_through_its_output(x, o):
    o[...] += 1


@case((X + 1) * 2, **aliased(rows(), 4))
def alias_updated_through_both_refs(x, o):
    x[...] += 1
    o[...] *= 2


@case(stack(A, -B, C, -D), **aliased(rows(), 4))
def alias_written_at_some_steps(x, o):
    @pl.when(pl.program_id(0) % 2 == 1)
    def _():
        o[...] = -x[...]


@case(X + 3, ordered=[1], **aliased(rows(lambda i, k: i), (4, 3)))
def alias_kept_for_several_steps(x, o):
    o[...] = x[...] + 1


@case(stack(A + 2, B + 2, C, D), ordered=[0], **aliased(rows(lambda i: i // 2), 4))
def alias_kept_for_pairs_of_steps(x, o):
    o[...] = x[...] + 1


@case(X * 9, ordered=[1], **aliased(rows(lambda i, k: i), (4, 2)))
def alias_kept_and_read_after_the_write(x, o):
    o[...] = x[...] * 2
    o[...] += x[...]


@case(
    stack(A, A, A, A), refused=["mosaic"], ordered=[0], **aliased(rows(), 3, rows(lambda i: i + 1))
)
def alias_reads_the_block_before(x, o):
    o[...] = x[...]


@case(stack(B, C, D, D), ordered=[0], **aliased(rows(lambda i: i + 1), 3, rows()))
def alias_reads_the_block_after(x, o):
    o[...] = x[...]


@case(stack(A + B, B + C, C + D, D), ordered=[0], **aliased(rows(lambda i: i + 1), 3, rows()))
def alias_adds_the_block_after(x, o):
    o[...] += x[...]


@case(X + 1, **aliased(pl.BlockSpec(memory_space=pl.ANY), 4, rows()))
def alias_is_only_the_first_value(x, o):
    o[...] += 1


LARGE = ramp(2, 1024, 256, dtype=np.int32)


@case(np.where(LARGE < 256, -1, LARGE), args=(LARGE,), **WHOLE)
def alias_with_a_large_block(x, o):
    o[0, 0] = jnp.full(256, -1)


TABLE = np.int32([1, 1, 1, 3])
CHOSEN = pl.BlockSpec(TILE, lambda i, table: (table[i], 0))


@case(
    stack(A, B + 3, C, D + 1),
    args=(TABLE, X),
    ordered=[0],
    grid_spec=pltpu.PrefetchScalarGridSpec(1, (4,), [CHOSEN], CHOSEN),
    input_output_aliases={1: 0},
)
def alias_kept_by_a_table(table, x, o):
    o[...] = x[...] + 1


# Written inputs


@case(X * 2, **BY_ROWS)
def input_as_a_temporary(x, o):
    x[...] *= 2
    o[...] = x[...]


RETURNING = dict(BY_ROWS, in_specs=[rows(lambda i: i % 2)])


@case(stack(A + 1, B + 1, A + 2, B + 2), refused=["mosaic"], ordered=[0], **RETURNING)
def input_that_comes_back(x, o):
    x[...] += 1
    o[...] = x[...]


@case(np.repeat(np.int32([0, 1, 2, 3]), 8 * 128).reshape(X.shape), ordered=[0], **RETURNING)
def input_that_comes_back_and_is_overwritten(x, o):
    x[...] = jnp.full(TILE, pl.program_id(0))
    o[...] = x[...]


# Scratch


@case(stack(A, A + B, A + B + C, A + B + C + D), ordered=[0], **SLOTS)
def total_in_one_slot(x, o, scratch):
    scratch[0] = x[...]
    pl.when(pl.program_id(0) == 0)(lambda: scratch.at[1].set(jnp.zeros(TILE, jnp.int32)))
    scratch[1] += scratch[0]
    o[...] = scratch[1]


@case(X, **SLOTS)
def slot_chosen_by_the_grid(x, o, scratch):
    scratch[pl.program_id(0) % 2] = x[...]
    o[...] = scratch[pl.program_id(0) % 2]


@case(X, **SLOTS)
def slot_chosen_by_data(x, o, scratch):
    slot = x[0, 1] // 1024 % 2
    scratch[slot] = x[...]
    o[...] = scratch[slot]


@case(2 * X + 1, **SLOTS)
def slots_filled_by_a_loop(x, o, scratch):
    @pl.loop(0, 2)
    def _(slot):
        scratch[slot] = x[...] + slot

    o[...] = scratch[...].sum(0)


@case(stack(-A, -B, C, D), **SLOTS)
def slot_filled_on_either_branch(x, o, scratch):
    pl.when(x[0, 0] < 2048)(lambda: scratch.at[0].set(-x[...]))
    pl.when(x[0, 0] >= 2048)(lambda: scratch.at[0].set(x[...]))
    o[...] = scratch[0]


@case(stack(A, A, B, C), ordered=[0], **SLOTS)
def slot_from_the_step_before(x, o, scratch):
    i = pl.program_id(0)
    scratch[i % 2] = x[...]
    o[...] = scratch[jnp.maximum(i - 1, 0) % 2]


# Outputs


@case(A * 0 + 7, grid=4, in_specs=[rows()])
def every_step_writes_the_same(x, o):
    o[...] = jnp.full(TILE, 7)


def windows(step):
    return pl.BlockSpec((pl.Element(16), pl.Element(128)), lambda i: (i * step, 0))


@case(X * 2, ordered=[0], grid=3, in_specs=[windows(8)], out_specs=windows(8))
def overlapping_windows_overwritten(x, o):
    o[...] = x[...] * 2


@case(
    X + np.repeat(np.int32([1, 2, 2, 1]), 8)[:, None],
    refused=["mosaic"],
    ordered=[0],
    **aliased(windows(8), 3),
)
def overlapping_windows_summed(x, o):
    o[...] += 1
