"""`profile` and `estimate_cost` count what a loop over the grid does."""

import itertools
import json
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from tests.helpers import copy_kernel, f32, require_compilers
from tests.tools import chip_times

TILE, SQUARE = (8, 128), jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
ROWS = pl.BlockSpec(TILE, lambda i, *_: (i, 0))


def matmul(a, b, block=128):
    def kernel(a_ref, b_ref, o_ref):
        pl.when(pl.program_id(2) == 0)(lambda: o_ref.set(jnp.zeros_like(o_ref)))
        o_ref[...] += jnp.dot(a_ref[...], b_ref[...], preferred_element_type=np.float32)

    def spec(index_map):
        return pl.BlockSpec((block, block), index_map)

    return pl.pallas_call(
        kernel,
        f32(*a.shape),
        grid=(len(a) // block,) * 3,
        in_specs=[spec(lambda i, j, k: (i, k)), spec(lambda i, j, k: (k, j))],
        out_specs=spec(lambda i, j, k: (i, j)),
    )(a, b)


def test_a_matmul():
    [found] = pl.profile(matmul, SQUARE, SQUARE, target="v5e")
    assert (found.steps, found.matrix_flops) == (512, 2 * 1024**3)
    assert (
        found.flops == pl.estimate_cost(matmul, SQUARE, SQUARE).flops == 2 * 1024**3 + 8 * 1024**2
    )
    assert found.bytes_moved == 128**2 * (512 * 2 * 2 + 64 * 4)
    assert (found.memory, found.memory_bytes) == ("VMEM", 2 * 128**2 * (2 + 2 + 4))
    assert found.bound == "memory" and found.roofline_seconds == found.bytes_moved / 820e9
    assert "jnp.dot" in found.lines[0].location.text and "nothing was run" in str(found)
    assert pl.profile(matmul, SQUARE, SQUARE, target="v6e")[0].padding_waste == 0.75
    large = jax.ShapeDtypeStruct((2**17, 2**17), jnp.bfloat16)
    assert pl.profile(matmul, large, large)[0].matrix_flops == pytest.approx(2**52)
    assert pl.profile(matmul, large, large, block=1024)[0].bound == "matrix"


def test_a_gpu_keeps_the_sum_in_registers():
    [found] = pl.profile(matmul, SQUARE, SQUARE, target="sm90")
    assert found.bytes_moved == 128**2 * (512 * 2 * 2 + 64 * 4)
    assert 0 < found.memory_bytes < found.memory_limit and found.seconds > found.roofline_seconds


@pytest.mark.parametrize("seed", range(12))
def test_counts_are_those_of_a_loop_over_the_grid(seed):
    rng = random.Random(seed)
    grid, table = (rng.randint(1, 4), rng.randint(1, 4)), np.int32(rng.choices(range(4), k=4))
    choices = [
        lambda i, j, t: i,
        lambda i, j, t: j // 2,
        lambda i, j, t: t[j],
        lambda i, j, t: (i + j) % 4,
    ]
    block, rounds, test = (rng.choice(choices) for _ in range(3))

    def kernel(table_ref, x_ref, o_ref):
        point = pl.program_id(0), pl.program_id(1), table_ref
        o_ref[...] = x_ref[...]

        @pl.loop(1, rounds(*point) + 2)
        def _(n):
            pl.when(n > test(*point))(lambda: o_ref.set(jnp.exp(o_ref[...])))

    def call(table, x, steps):
        chosen = pl.BlockSpec(TILE, lambda *point: (block(*point), 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (steps + 0, grid[1]), [chosen], ROWS)
        return pl.pallas_call(kernel, f32(32, 128), grid_spec=spec)(table % 4, x)

    [found] = pl.profile(jax.jit(call), table, f32(28, 128), np.int32(grid[0]))
    points = [(*point, table) for point in itertools.product(*map(range, grid))]
    exponentials = sum(n > test(*x) for x in points for n in range(1, rounds(*x) + 2))
    fetched = sum(
        4 if index == 3 else 8 for index, _ in itertools.groupby(block(*x) for x in points)
    )
    assert (found.transcendentals, found.guesses) == (exponentials * 1024, ())
    assert found.bytes_moved == (fetched + 8 * grid[0]) * 512 + table.nbytes


def test_what_data_decides_is_a_stated_guess():
    def kernel(n_ref, x_ref, o_ref, buffer):
        @pl.loop(0, jnp.minimum(n_ref[0], 5))
        def _(i):
            pltpu.sync_copy(x_ref.at[i], buffer)

        o_ref[...] = buffer[...]

    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)]
    call = pl.pallas_call(
        kernel, f32(*TILE), in_specs=specs, scratch_shapes=[pltpu.VMEM(TILE, np.float32)]
    )
    [known] = pl.profile(call, np.int32([3]), f32(5, *TILE))
    [guessed] = pl.profile(call, jax.ShapeDtypeStruct((1,), np.int32), f32(5, *TILE))
    assert (known.bytes_moved, guessed.bytes_moved) == (4 * 4096 + 4, 6 * 4096 + 4)
    assert not known.guesses and "Assumed: the length of a loop is 5" in str(guessed)


def test_a_pipeline_moves_a_block_only_when_it_changes():
    def kernel(x_ref, o_ref):
        run = pltpu.emit_pipeline(copy_kernel, grid=(4, 3), in_specs=[ROWS], out_specs=[ROWS])
        run(x_ref, o_ref)

    far = pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, f32(32, 128), in_specs=[far], out_specs=far)
    [found] = pl.profile(call, f32(32, 128))
    assert found.bytes_moved == 8 * 4096 and not found.guesses
    [looped] = pl.profile(lambda x: lax.while_loop(lambda x: x[0, 0] < 9, call, x), f32(32, 128))
    assert "while_loop around" in str(looped)


def test_calls_in_a_scan_and_a_gradient():
    call = pl.pallas_call(lambda x, o: o.set(jnp.sin(x[...])), f32(*TILE))
    scanned = lambda x: lax.scan(lambda x, _: (call(x), None), x, length=5)[0]
    assert [x.calls for x in pl.profile(scanned, f32(*TILE))] == [5]
    assert pl.estimate_cost(scanned, f32(*TILE)).transcendentals == 5 * 1024
    [backward] = pl.profile(jax.grad(lambda x: call(x).sum()), f32(*TILE))
    assert backward.kernel.endswith("_backward")


def test_a_refusal_is_raised():
    with pytest.raises(pl.MemoryLimitError):
        pl.profile(matmul, SQUARE, SQUARE, target=pl.get_target("v5e").with_memory(vmem=1 << 15))
    with pytest.raises(pl.ToolError, match="no kernel"):
        pl.profile(jnp.sin, SQUARE)


@pytest.mark.compilers
@pytest.mark.parametrize(("target", "figure"), [("tpu", "bundles"), ("triton", "registers")])
def test_the_compilers_figures(target, figure):
    require_compilers(target)
    [found] = pl.profile(
        pl.pallas_call(copy_kernel, f32(*TILE)), f32(*TILE), target=target, compile=True
    )
    assert min(x for name, x in found.compiled.items() if name != "spilled_bytes") > 0
    assert figure in str(found)


def test_the_command(command, write, tmp_path):
    source = """
        import minipallas as pl

        def double(x):
            return pl.pallas_call(lambda x, o: o.set(x[...] * 2), x)(x)
    """
    words = "profile", f"{write('k.py', source)}:double", "--args", "f32[8,128]", "-t", "v4,sm80"
    found = json.loads(command(*words, "--json")[1])
    assert [(x["flops"], x["bytes_moved"], x["estimated"]) for x in found] == [
        (1024, 8192, True)
    ] * 2
    pytest.importorskip("matplotlib")
    assert command(*words, "--plot", "roof.svg")[0] == 0
    assert "<svg" in (tmp_path / "roof.svg").read_text("utf-8")


@pytest.mark.parametrize("row", chip_times.ROWS, ids=lambda row: row.work)
def test_an_estimate_is_near_a_real_chips_time(row):
    assert 1 / 1.5 < row.estimate() / row.seconds < 1.5


def sines(x, steps=1):
    rows = pl.BlockSpec((len(x) // 4, 128), lambda i: (i, 0))
    kernel = lambda x_ref, o_ref: o_ref.set(jnp.sin(x_ref[...]))
    return pl.pallas_call(kernel, x, grid=(steps,), in_specs=[rows], out_specs=rows)(x)


def test_the_cause_of_a_slow_kernel_is_named():
    [few] = pl.profile(sines, jnp.zeros((2048, 128)), target="sm90")
    assert few.cause == "only 1 program for 132 multiprocessors" and "-bound" not in str(few)


def test_the_cpu_is_timed_and_kernels_are_ranked():
    found = pl.profile(
        lambda x: (sines(x, 4), sines(x[:32], 4)), jnp.zeros((64, 128)), target="cpu"
    )
    assert all(x.measured_seconds > 0 and x.seconds is None for x in found)
    assert str(found).splitlines()[-1].split()[:2] == ["total", "2"]


def test_estimate_cost_follows_a_dynamic_grid():
    x = jnp.zeros((32, 128))
    assert pl.estimate_cost(sines, x, jnp.int32(3)).transcendentals == 3 * 8 * 128
    with pytest.warns(RuntimeWarning, match="no size yet"):
        pl.estimate_cost(sines, x, jax.ShapeDtypeStruct((), jnp.int32))


def test_the_command_counts_calls_in_a_loop(command, write):
    script = """
        import jax, jax.numpy as jnp, minipallas as pl
        x = jnp.ones((2, 8, 128))
        call = jax.vmap(pl.pallas_call(lambda x, o: o.set(2 * x[...]), x[0]))
        jax.lax.fori_loop(0, 10, lambda _, x: call(x), x)
    """
    out = command("profile", write("loop.py", script), "-t", "tpu", "--json")[1]
    assert [x["calls"] for x in json.loads(out)] == [10]
