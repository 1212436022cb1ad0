"""A TPU serves a GPU's kernel: its blocks, its atomics and its large operands.

The generated programs run in the simulator, and are held against loops in NumPy.
"""

import contextlib
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas import triton as plt
from minipallas.lowering.analysis.footprints import Footprints
from minipallas.mosaic.passes import blocks, enclosing_tiles, large_operands
from minipallas.mosaic.passes.adaptations import sharing_an_array
from tests.differential import test_generated_programs as programs
from tests.helpers import sampled, stages_of
from tests.mosaic.gpu_style import CASES, LITTLE_VMEM, updating
from tests.mosaic.harness import CHIPS, check, numbers

DTYPES = [np.float32, np.float32, np.int32, jnp.bfloat16, np.int8]


def seeds(count, by_default):
    cases = sampled([(seed,) for seed in range(count)], by_default)
    return pytest.mark.parametrize("seed", [pytest.param(*x.values, marks=x.marks) for x in cases])


@pytest.mark.parametrize("name", CASES)
def test_an_ordinary_kernel(name):
    call, args, want = CASES[name]()
    check("mosaic", call, *args, expected=want, chip=random.Random(name).choice(CHIPS))


def test_blocks_that_suit_the_chip_meet_none_of_the_passes():
    call, (x,), _ = CASES["one_row"]()
    assert {"params", "tiles"} <= stages_of(call, x).keys()
    rows = pl.BlockSpec((8, 256), lambda i: (i, 0))
    call = pl.pallas_call(lambda x, o: o.set(x[...]), x, grid=3, in_specs=[rows], out_specs=rows)
    assert stages_of(call, x).keys() == {"import", "narrow", "simplify", "legalise"}


def test_a_few_rows_are_fetched_in_their_tile_and_no_array_is_copied():
    call, (x,), _ = CASES["one_row"]()
    *_, kernel = stages_of(call, x).values()
    assert [(b.array.shape, b.block_shape) for b in kernel.buffers] == [((20, 256), (8, 256))] * 2
    assert kernel.sizes == [3, 1]


@pytest.mark.parametrize(
    "name, words",
    [
        (
            "one_row",
            "x_ref moves in blocks of (8, 256); out_ref moves in blocks of (8, 256); 8 steps",
        ),
        ("sixty_four_columns", "x_ref is copied to another layout"),
        ("rows_of_a_large_table", "table_ref stays in HBM"),
        ("long_strips_of_a_product", "b_ref stays in HBM"),
        ("programs_that_share_an_output_block", "out_ref is read in at each visit"),
    ],
)
def test_check_says_what_was_done(name, words):
    call, args, _ = CASES[name]()
    assert words in str(pl.check(call, *args, targets="v5e"))


def test_the_estimate_counts_what_was_done():
    def moved(name):
        call, args, _ = CASES[name]()
        return pl.profile(call, *args, target="v5e")[0].bytes_moved, args[-1].nbytes

    # Each of two arrays is read and written for its layout, and then moved by the kernel.
    total, size = moved("sixty_four_columns")
    assert total == 6 * size
    total, size = moved("rows_of_a_large_table")
    assert 5 * 8 * 1024 < total < size / 4


@seeds(60, 5)
def test_generated_rows_in_order(seed):
    """Steps that are merged keep their order, their indices and their scratch."""
    rng = random.Random(seed)
    rows, steps, outer = rng.choice([1, 2, 3, 4]), rng.randint(2, 21), rng.choice([1, 2])

    def kernel(x_ref, out_ref, state_ref):
        pl.when(pl.program_id(1) == 0)(lambda: state_ref.set(jnp.zeros_like(state_ref)))
        state_ref[...] = 3 * state_ref[...] + x_ref[...] * pl.program_id(1)
        out_ref[...] = state_ref[...]

    x = numbers(outer, steps * rows, 128, dtype=np.int32)
    want = x.reshape(outer, steps, rows, 128) * np.arange(steps, dtype=np.int32)[:, None, None]
    for step in range(1, steps):
        want[:, step] += 3 * want[:, step - 1]
    spec, state = (
        pl.BlockSpec((None, rows, 128), lambda b, i: (b, i, 0)),
        pltpu.VMEM((rows, 128), x.dtype),
    )
    call = pl.pallas_call(
        kernel, x, grid=(outer, steps), in_specs=[spec], out_specs=spec, scratch_shapes=[state]
    )
    check("mosaic", call, x, expected=want.reshape(x.shape), chip=rng.choice(CHIPS))


@seeds(400, 16)
def test_generated_blocks(seed):
    """Each step adds a window of the input to a block of the output."""
    rng = random.Random(seed)
    rank, dtype, is_aliased = rng.choice([1, 2, 2, 2, 3]), rng.choice(DTYPES), rng.random() < 0.4
    sizes = [rng.choice([1, 1, 2, 3, 8, 12]) for _ in range(rank - 1)]
    sizes.append(rng.choice([1, 5, 64, 128, 128, 130]))
    counts = [rng.choice([1, 2, 3] if size > 3 else [2, 3, 10]) for size in sizes]
    counts[0] = min(counts[0], 2) if rank == 3 else counts[0]
    shape = [count * size - rng.choice([0, 0, size // 2]) for count, size in zip(counts, sizes)]
    block = [None if size == 1 and rng.random() < 0.7 else size for size in sizes]
    order, flipped = rng.sample(range(rank), rank), rng.randrange(2 * rank)
    # A stride makes windows, which start at any element.
    strides, written_as_windows = None, rng.random() < 0.15
    if rng.random() < 0.4:
        strides = [size and rng.choice([1, size, size + 1, 8]) for size in block]

    def place(*point):
        own = [point[order.index(dim)] for dim in range(rank)]
        return [counts[dim] - 1 - x if dim == flipped else x for dim, x in enumerate(own)]

    def starts(steps):
        return lambda *point: [x * (step or 1) for x, step in zip(place(*point), steps)]

    windows = [size and pl.Element(size) for size in block]
    out_spec = pl.BlockSpec(block, place)
    if written_as_windows:
        out_spec = pl.BlockSpec(windows, starts(block))
    in_spec = pl.BlockSpec(windows, starts(strides)) if strides else pl.BlockSpec(block, place)
    reach = [(n - 1) * (step or 1) + size for n, step, size in zip(counts, strides or sizes, sizes)]
    x, start = numbers(*reach if strides else shape, dtype=dtype), numbers(*shape, dtype=dtype)
    grid, want = tuple(counts[dim] for dim in order), start.copy()
    for point in np.ndindex(grid):
        part = want[tuple(slice(i * n, i * n + n) for i, n in zip(place(*point), sizes))]
        first = starts(strides or sizes)(*point)
        term = x[tuple(slice(i, i + n) for i, n in zip(first, part.shape))]
        part[...] = term + dtype(point[0]) + (part if is_aliased else dtype(0))

    def kernel(x_ref, start_ref, out_ref):
        term = x_ref[...] + pl.program_id(0).astype(dtype)
        out_ref[...] = term + start_ref[...] if is_aliased else term

    call = pl.pallas_call(
        kernel,
        start,
        grid=grid,
        in_specs=[in_spec, out_spec],
        out_specs=out_spec,
        input_output_aliases={1: 0} if is_aliased else {},
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"] * rank),
    )
    check("mosaic", call, x, start, expected=want, chip=rng.choice(CHIPS))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pretence", ["larger tiles", "no VMEM"])
@seeds(200, 4)
def test_whole_programs_that_are_made_to_need_the_passes(seed, pretence, monkeypatch):
    """These programs have aliases, views, tables and padding, and blocks that suit a real TPU."""
    if pretence == "larger tiles":
        for module in blocks, enclosing_tiles:
            monkeypatch.setattr(module, "SUBLANES", 32)
            monkeypatch.setattr(module, "LANES", 128 << seed % 2)
    else:
        monkeypatch.setattr(large_operands, "_MOST_SHARE", 99)
        monkeypatch.setattr(large_operands, "vmem_use", lambda kernel, _: (can_stay(kernel), 0))
    case = programs.program(seed)
    with contextlib.suppress(pl.HazardError, pl.UnsupportedOpError, pl.TilingError):
        programs.compare(case, programs.expected_of(case), "mosaic")


def can_stay(kernel):
    """How many of a kernel's arrays could yet be left in HBM."""
    return sum(large_operands._can_stay(Footprints(kernel), x) for x in sharing_an_array(kernel))


UPDATES = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "xchg": lambda old, new: new,
}


@seeds(300, 14)
def test_generated_accesses(seed):
    """Atomics, and any access to an array that stays in HBM, through any kind of index."""
    rng = random.Random(seed)
    is_large, is_masked, fetches = (rng.random() < 0.5 for _ in range(3))
    kind = rng.choice([*UPDATES, "add", "add", *["load", "store"] * 4 * is_large])
    dtype = (
        np.int32
        if kind in ("and", "or", "xor")
        else rng.choice(DTYPES[: 5 if kind in ("load", "store") else 3])
    )
    shapes = (
        [(30001,), (1000, 130), (517, 1024), (200, 20, 40)]
        if is_large
        else [(9,), (5, 130), (3, 4, 8)]
    )
    shape, count = rng.choice(shapes), rng.choice([1, 3, 8])
    terms = [rng.choice(["point", "range", "array"]) for _ in shape]
    if kind == "store" or len(shape) == 3:  # Either of two stores to an element may stay.
        terms = [
            "range" if x == "array" and (n or kind == "store") else x for n, x in enumerate(terms)
        ]
    extents = [
        min(rng.choice([1, 3, 16]), size) if x == "range" else 1 for x, size in zip(terms, shape)
    ]
    ends = [size - extent for size, extent in zip(shape, extents)]
    table = np.int32(
        [
            [[rng.choice([0, end, rng.randint(0, end)]) for _ in range(count)] for end in ends]
            for _ in range(3)
        ]
    )

    def index(row, span):
        def term(dim, kind):
            if kind == "array":
                return row[dim]
            return row[dim, 0] if kind == "point" else span(row[dim, 0], extents[dim])

        return tuple(term(dim, kind) for dim, kind in enumerate(terms))

    start, numbering = numbers(*shape, dtype=dtype), np.arange(np.prod(shape)).reshape(shape)
    places = [numbering[index(row, lambda first, n: slice(first, first + n))] for row in table]
    values = numbers(3, *np.shape(places[0]), dtype=dtype, seed=1)
    masks = numbers(*values.shape, seed=2) > (-1 if is_masked else -9)
    want, olds = start.copy().ravel(), np.zeros_like(values)
    for at in np.ndindex(values.shape):
        if masks[at]:
            olds[at] = old = want[place := np.array(places)[at]]
            want[place] = (
                {"load": old, "store": values[at]}.get(kind)
                if kind not in UPDATES
                else UPDATES[kind](old, values[at])
            )
    fetches = kind == "load" or (fetches and kind != "store")

    def kernel(table_ref, values_ref, masks_ref, _, array_ref, olds_ref):
        step = pl.program_id(0)
        at, value = index(table_ref[step], pl.ds), values_ref[step]
        mask = masks_ref[step] != 0 if is_masked else None
        if kind == "load":
            old = plt.load(array_ref.at[at], mask=mask)
        elif kind == "store":
            old = plt.store(array_ref.at[at], value, mask=mask)
        else:
            old = getattr(plt, f"atomic_{kind}")(array_ref, at, value, mask=mask)
        olds_ref[step] = jnp.where(masks_ref[step] != 0, old, 0) if fetches else 0 * value

    params = LITTLE_VMEM.replace(vmem_limit_bytes=start.nbytes * 3 // 2) if is_large else None
    call = pl.pallas_call(
        kernel, [start, olds], grid=3, input_output_aliases={3: 0}, compiler_params=params
    )
    args, expected = (
        (table, values, masks.astype(np.int32), start),
        [want.reshape(shape), olds * dtype(fetches)],
    )
    check("mosaic", call, *args, expected=expected, chip=rng.choice(CHIPS))


def test_the_simulator_sees_the_padding_of_a_block_that_is_laid_out():
    x, spec = numbers(8, 100), pl.BlockSpec((8, 64), lambda j: (0, j))
    options = dict(grid=2, in_specs=[spec], out_specs=spec, interpret="mosaic")
    np.testing.assert_array_equal(pl.pallas_call(lambda x, o: o.set(-x[...]), x, **options)(x), -x)
    with pytest.raises(pl.UndefinedBehaviorError, match="outside its array"):
        pl.pallas_call(lambda x, o: o.set(x[...] - x[...].max()), x, **options)(x)


def test_compare_and_swap_looks_at_the_bits_of_floats():
    def kernel(expected_ref, out_ref):
        plt.atomic_cas(out_ref, expected_ref[...], jnp.ones(4, np.float32))

    call, args = updating(kernel, np.float32([0, -0.0, np.nan, 2]), np.float32([0, 0, np.nan, 3]))
    check("mosaic", call, *args, expected=np.float32([1, -0.0, 1, 2]))


def test_atomics_into_blocks_that_a_table_chooses():
    def kernel(_, x_ref, __, out_ref):
        plt.atomic_add(out_ref, ..., x_ref[...])

    ids, x, start = np.int32([2, 0, 2, 2, 1, 0]), numbers(6, 128), numbers(3, 128)
    own, chosen = (
        pl.BlockSpec((None, 128), f) for f in (lambda i, _: (i, 0), lambda i, t: (t[i], 0))
    )
    spec = pltpu.PrefetchScalarGridSpec(1, grid=(6,), in_specs=[own, chosen], out_specs=chosen)
    call = pl.pallas_call(kernel, start, grid_spec=spec, input_output_aliases={2: 0})
    np.add.at(want := start.copy(), ids, x)
    check("mosaic", call, ids, x, start, expected=want)


def test_cores_that_run_at_once_have_no_atomics():
    def kernel(_, out_ref, semaphore):
        pl.semaphore_signal(semaphore, core_index=1 - pl.program_id(0))
        pl.semaphore_wait(semaphore)
        plt.atomic_add(out_ref, ..., jnp.ones_like(out_ref))

    call = pl.pallas_call(
        kernel,
        x := numbers(8, 128),
        grid=(("core", 2),),
        scratch_shapes=[pltpu.SemaphoreType.REGULAR],
        input_output_aliases={0: 0},
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )
    problem, *_ = pl.check(call, x, targets="v4").problems
    assert "have no atomics" in str(problem) and problem.location.function == "kernel"


def test_odd_blocks_under_vmap_and_grad():
    call, (x,), _ = CASES["sixty_four_columns"]()
    batch = (
        np.stack([x, x[::-1]], axis=2)
        + np.arange(x.size * 2, dtype=x.dtype).reshape(*x.shape, 2) / 2**15
    )

    def slope(batch):
        return jax.grad(lambda x: (jax.vmap(call, 2)(x) * np.arange(192) % 5).sum())(batch)

    check("mosaic", slope, batch, expected=jax.jit(slope)(batch))


def test_odd_blocks_of_64_bit_integers():
    spec, params = (
        pl.BlockSpec((3, 50), lambda i, j: (i, j)),
        pltpu.CompilerParams(emulate_int64=True),
    )
    with jax.enable_x64(True):
        x = numbers(7, 120, dtype=np.int64) << 35
        options = dict(grid=(3, 3), in_specs=[spec], out_specs=spec, compiler_params=params)
        check(
            "mosaic",
            pl.pallas_call(lambda x, o: o.set(x[...] + 1), x, **options),
            x,
            expected=x + 1,
        )


def in_hbm(kernel, out_shape, **options):
    """A call whose first operand is aliased, and too large for its VMEM."""
    options |= dict(input_output_aliases={0: 0}, interpret="mosaic")
    little = pltpu.CompilerParams(vmem_limit_bytes=60000)
    return pl.pallas_call(kernel, out_shape, compiler_params=little, **options)


def test_members_of_a_batch_that_share_tiles_in_hbm_run_on_one_core():
    def kernel(x_ref, o_ref):
        own = pl.ds(pl.program_id(0) * 128, 128)
        o_ref[own] = x_ref[own] + 1

    x = np.arange(2 * 32768, dtype=np.float32).reshape(2, -1)
    with pl.as_chip("v4"):
        got = jax.vmap(in_hbm(kernel, x[0], grid=4))(x)
    np.testing.assert_array_equal(got, x + (np.arange(32768) < 512))


def test_a_swap_in_hbm_gives_a_repeated_index_its_old_value_twice():
    def kernel(_, rows_ref, o_ref, old_ref):
        old_ref[...] = jax.ref.swap(o_ref, (rows_ref[...], slice(None)), jnp.zeros((2, 128)))

    x, rows = np.arange(512 * 128, dtype=np.float32).reshape(512, 128), np.int32([5, 5])
    new, old = in_hbm(kernel, [x, x[:2]])(x, rows)
    np.testing.assert_array_equal(old, x[rows])
    np.testing.assert_array_equal(new, x * (np.arange(512) != 5)[:, None])


@pytest.mark.parametrize("dtype", [np.int8, jnp.float8_e4m3fn])
def test_a_scalar_block_of_8_bits(dtype):
    def kernel(x_ref, o_ref):
        o_ref[...] = (x_ref[...].astype(np.int32) + 1).astype(dtype)

    x, scalar = np.arange(12).reshape(12, 1), pl.BlockSpec((None, None), lambda i: (i, 0))
    options = dict(grid=12, in_specs=[scalar], out_specs=scalar, interpret="mosaic")
    got = pl.pallas_call(kernel, x.astype(dtype), **options)(x.astype(dtype))
    np.testing.assert_array_equal(got.astype(np.int32), x + 1)


@pytest.mark.parametrize("is_read", [False, True])
def test_a_batch_of_vectors_whose_alias_has_no_blocks(is_read):
    def kernel(x_ref, old_ref, o_ref):
        if is_read:
            pltpu.sync_copy(old_ref.at[:128], o_ref)
        o_ref[...] = x_ref[...]

    x, block = np.ones((8, 384), np.float32), pl.BlockSpec((128,), lambda i: i)
    specs = dict(in_specs=[block, pl.BlockSpec(memory_space=pl.ANY)], out_specs=block)
    call = pl.pallas_call(kernel, x[0], grid=2, input_output_aliases={1: 0}, **specs)
    with pl.force_interpret("mosaic"):
        if is_read:
            with pytest.raises(pl.UnsupportedKernelError, match="same BlockSpec"):
                jax.vmap(call)(x, 2 * x)
        else:
            np.testing.assert_array_equal(jax.vmap(call)(x, 2 * x), x + (np.arange(384) >= 256))


def test_atomics_round_a_narrow_sum_after_every_term():
    def kernel(bins_ref, _, o_ref):
        plt.atomic_add(o_ref, (bins_ref[...],), jnp.ones(4, jnp.bfloat16))

    start = jnp.full(8, 256, jnp.bfloat16)
    call = pl.pallas_call(kernel, start, input_output_aliases={1: 0}, interpret="mosaic")
    np.testing.assert_array_equal(call(np.zeros(4, np.int32), start), start)
