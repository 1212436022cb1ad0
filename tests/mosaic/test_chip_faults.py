"""Kernels that a naive lowering would get wrong on a chip alone.

Each is right or refused, and the simulator notices when the lowering's remedy is taken away.
"""

import json
import linecache
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.mosaic import module, target
from minipallas.mosaic.language.pipeline import windows
from minipallas.mosaic.out_of_memory import out_of_memory
from minipallas.mosaic.passes import reshaped_refs
from tests.helpers import copy_kernel, f32, ramp, require_compilers
from tests.mosaic.custom_calls import custom_call
from tests.mosaic.harness import (
    COMPILED,
    HBM,
    SMEM,
    check,
    lower_without_libtpu,
    numbers,
    on_chip,
)

on_the_tpu = pytest.mark.parametrize("mode", ["mosaic", COMPILED])
X = ramp(32, 128)
ROWS = pl.BlockSpec((8, 128), lambda i: (i, 0))
DMA = pltpu.SemaphoreType.DMA


@pytest.fixture
def without(monkeypatch):
    """Takes stages away from the lowering, by the names of their functions."""

    def remove(*names):
        for name in names:
            idle = (lambda *_: ()) if name.endswith("hazards") else lambda kernel, **_: kernel
            monkeypatch.setattr(target, name, idle)

    return remove


def simulate(call, *args, chip="v5e"):
    with on_chip(chip), pl.force_interpret("mosaic"):
        return call(*args)


def lowered(function, *args, chip="v5e"):
    return custom_call(lower_without_libtpu(function, *args, chip=chip))


def config_of(function, *args, **where):
    return json.loads(lowered(function, *args, **where)["backend_config"])


def line_of(caught):
    return linecache.getline(caught.value.location.file, caught.value.location.line)


class TestElementWindows:
    @staticmethod
    def call(x, grid, block, index_map):
        spec = pl.BlockSpec(block, index_map)
        return pl.pallas_call(copy_kernel, x, grid=grid, in_specs=[spec], out_specs=spec)

    OVERHANGING = (
        ((10, 8, 128), 3, (pl.Element(4), 8, 128), lambda i: (4 * i, 0, 0)),
        ((10, 8, 128), 3, (4, pl.Element(8), 128), lambda i: (i, 0, 0)),
        ((20, 128), 3, (pl.Element(8, (0, 1)), 128), lambda i: (8 * i, 0)),
        ((8, 300), 3, (8, pl.Element(128)), lambda i: (0, 128 * i)),
        ((20, 128), 2, (pl.Element(16, (8, 0)), 128), lambda i: (16 * i, 0)),
    )

    @on_the_tpu
    @pytest.mark.parametrize("shape, grid, block, index_map", OVERHANGING)
    def test_that_overhang(self, mode, shape, grid, block, index_map):
        x = ramp(*shape)
        check(mode, self.call(x, grid, block, index_map), x, expected=x)

    @on_the_tpu
    def test_whose_offsets_are_data(self, mode):
        window = pl.BlockSpec((pl.Element(4), 8, 128), lambda i, starts: (starts[i], 0, 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (2,), [window], window)
        x = ramp(5, 8, 128)
        call = pl.pallas_call(lambda _, *refs: copy_kernel(*refs), x, grid_spec=spec)
        check(mode, call, np.int32([4, 0]), x, expected=x)

    def test_the_simulator_halts_without_padding(self, monkeypatch):
        monkeypatch.setattr(module, "high_padding", lambda buffer: [0] * len(buffer.block))
        shape, *rest = self.OVERHANGING[0]
        with pytest.raises(pl.UndefinedBehaviorError, match="out of bounds"):
            simulate(self.call(ramp(*shape), *rest), ramp(*shape))


class TestWrittenInputs:
    @staticmethod
    def in_hbm():
        def kernel(x, out, sevens):
            sevens[...] = jnp.full_like(sevens, 7)
            pltpu.sync_copy(sevens, x.at[:8])  # fault
            pltpu.sync_copy(x, out)

        scratch = [pltpu.VMEM((8, 128), X.dtype)]
        return pl.pallas_call(kernel, X, in_specs=[HBM], out_specs=HBM, scratch_shapes=scratch)

    @staticmethod
    def in_vmem():
        def kernel(x, out):
            x[:8] = jnp.full((8, 128), 7.0)  # fault
            out[...] = x[...]

        return pl.pallas_call(kernel, X)

    both = pytest.mark.parametrize("place", ["in_hbm", "in_vmem"])

    @on_the_tpu
    @both
    def test_the_caller_keeps_its_array(self, mode, place):
        call = getattr(self, place)()
        expected = np.where(X < 1024, 7, 2 * X) + 2 * X
        check(mode, lambda x: call(2 * x) + 2 * x, X, expected=expected)

    @both
    def test_the_simulator_notices(self, place, without):
        without("protect_written_inputs")
        with pytest.raises(pl.UndefinedBehaviorError, match="caller's array") as caught:
            simulate(getattr(self, place)(), X)
        assert "# fault" in line_of(caught)


class TestTwoCores:
    @staticmethod
    def rows_of_blocks(grid, height):
        """Each step along the last axis writes 8 rows, into blocks of `height` rows."""
        steps = height // 8

        def kernel(x, out):
            out[pl.ds(pl.multiple_of(pl.program_id(len(grid) - 1) % steps * 8, 8), 8)] = x[...]

        def block(rows, divisor):
            shape = (*[None] * (len(grid) - 1), rows, 128)
            return pl.BlockSpec(shape, lambda *point: (*point[:-1], point[-1] // divisor, 0))

        x = ramp(*grid[:-1], 8 * grid[-1], 128)
        call = pl.pallas_call(
            kernel,
            x,
            grid=grid,
            in_specs=[block(8, 1)],
            out_specs=block(height, steps),
            compiler_params=pltpu.CompilerParams(["parallel"] * len(grid)),
        )
        return call, x

    SHARED = (((2,), 16), ((3,), 24), ((6,), 16), ((3, 2), 16))

    @pytest.mark.parametrize("grid, height", SHARED)
    def test_a_shared_block_is_refused(self, grid, height):
        call, x = self.rows_of_blocks(grid, height)
        with pytest.raises(pl.HazardError, match=f"axis {len(grid) - 1}"):
            lower_without_libtpu(call, x, chip="v4")
        check("mosaic", call, x, expected=x, chip="v5e")

    @pytest.mark.parametrize("grid, height", [*SHARED, ((3, 3), 24)])
    def test_the_simulator_notices(self, grid, height, without):
        without("shared_block_hazards", "separate_cores")
        with pytest.raises(pl.RaceError, match="two cores"):
            simulate(*self.rows_of_blocks(grid, height), chip="v5p")

    @on_the_tpu
    @pytest.mark.parametrize("grid, height", [((4,), 16), ((2, 2), 16), ((3, 3), 24)])
    def test_blocks_that_one_core_can_keep(self, mode, grid, height):
        call, x = self.rows_of_blocks(grid, height)
        check(mode, call, x, expected=x, chip="v5p")

    def test_a_block_that_each_step_fills(self):
        params = pltpu.CompilerParams(["parallel"])
        call = pl.pallas_call(copy_kernel, X[:8], grid=4, in_specs=[ROWS], compiler_params=params)
        check("mosaic", call, X, expected=X[24:], chip="v5p")

    @staticmethod
    def halves(out_type):
        def body(x, out):
            half = pl.ds(16 * lax.axis_index("core"), 16)
            pltpu.sync_copy(x.at[half], out.at[half])

        call = pl.kernel(body, out_type, mesh=pltpu.TensorCoreMesh(axis_name="core", num_cores=2))
        return lambda x: call(pltpu.with_memory_space_constraint(x, pltpu.VMEM))

    def test_an_output_in_vmem_is_refused(self):
        with pytest.raises(pl.HazardError, match="Leave the output in HBM"):
            lower_without_libtpu(self.halves(pltpu.VMEM.like(X)), X, chip="v5p")

    @on_the_tpu
    def test_an_input_is_kept_out_of_vmem(self, mode):
        check(mode, self.halves(X), X, expected=X, chip="v5p")

    def test_the_simulator_notices_an_input_in_vmem(self, without):
        without("separate_cores")
        with pytest.raises(jax.errors.JaxRuntimeError, match="placed in VMEM"):
            jax.block_until_ready(simulate(jax.jit(self.halves(X)), X, chip="v5p"))


def store_rows(ref, start, ones):
    ref[pl.ds(start, 3)] = ones((3, ref.shape[1]))


def store_every_other_row(ref, start, ones):
    ref[pl.ds(start, 3, 2)] = ones((3, ref.shape[1]))


def store_with_a_mask(ref, start, ones):
    rows = lax.broadcasted_iota(np.int32, (47, ref.shape[1]), 0)
    pltpu.store(ref.at[1:48], ones(rows.shape), mask=rows == start)


def store_with_an_index_array(ref, start, ones):
    ref[start + 2 * lax.iota(np.int32, 2)] = ones((2, ref.shape[1]))


def store_through_a_reshape(ref, start, ones):
    ref.reshape(-1, 64)[4:8] = ones((4, 64))


class TestStoresBesideADma:
    @staticmethod
    def call(store, x):
        def kernel(start, x, out, buffer, sem):
            pltpu.sync_copy(x.at[:32], buffer.at[:32])
            copy = pltpu.async_copy(x.at[32:], buffer.at[32:], sem)
            store(buffer, start[0], lambda shape: jnp.ones(shape, x.dtype))
            copy.wait()
            out[...] = buffer[...]

        scratch = [pltpu.VMEM.like(x), DMA]
        return pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], scratch_shapes=scratch)

    STORES = pytest.mark.parametrize(
        "store, dtype, width, chip",
        [
            (store_rows, jnp.bfloat16, 128, "v5e"),
            (store_rows, jnp.int8, 256, "v6e"),
            (store_rows, jnp.float16, 256, "v4"),
            (store_every_other_row, jnp.bfloat16, 256, "7x"),
            (store_with_a_mask, jnp.bfloat16, 128, "v5p"),
            (store_with_an_index_array, jnp.float32, 128, "v5e"),
            (store_with_an_index_array, jnp.bfloat16, 128, "v5e"),
            (store_through_a_reshape, jnp.float32, 128, "v5e"),
        ],
    )

    @on_the_tpu
    @STORES
    def test_the_copy_is_spared(self, mode, store, dtype, width, chip):
        x, start = numbers(64, width, dtype=dtype), np.int32([27])
        with pl.force_interpret("cpu"):
            expected = None if mode == "compiled" else self.call(store, x)(start, x)
        check(mode, self.call(store, x), start, x, expected=expected, chip=chip)

    @STORES
    def test_the_simulator_notices(self, store, dtype, width, chip, monkeypatch):
        for user in (target, reshaped_refs):
            monkeypatch.setattr(user, "copies_in_flight", lambda kernel: {})
        x = numbers(64, width, dtype=dtype)
        with pytest.raises(pl.RaceError, match="still filling") as caught:
            simulate(self.call(store, x), np.int32([27]), x, chip=chip)
        assert caught.value.location.function == store.__name__

    def test_half_a_word_beside_one_that_is_undefined(self):
        def kernel(row, x, out, buffer, sem):
            copy = pltpu.async_copy(x.at[16:], buffer.at[16:], sem)
            buffer[pl.ds(row[0], 1)] = jnp.ones((1, 128), x.dtype)
            copy.wait()
            out[...] = buffer[3:4]

        x = X.astype(jnp.bfloat16)
        scratch = [pltpu.VMEM.like(x), DMA]
        call = pl.pallas_call(kernel, x[:1], in_specs=[SMEM, HBM], scratch_shapes=scratch)
        check("mosaic", call, np.int32([3]), x, expected=np.ones_like(x[:1]))

    @on_the_tpu
    def test_a_scalar_that_is_masked_off(self, mode):
        def kernel(flag, x, out, sem):
            copy = pltpu.async_copy(x, out, sem)
            pltpu.store(out.at[1], jnp.int32(9), mask=flag[0] > 0)
            copy.wait()

        x = np.arange(128, dtype=np.int32)
        call = pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], out_specs=SMEM, scratch_shapes=[DMA])
        check(mode, call, x, x, expected=x)

    def test_a_packed_vector_is_refused(self):
        def kernel(start, x, out, sem):
            copy = pltpu.async_copy(x.at[1024:], out.at[1024:], sem)
            out[pl.ds(start[0], 8)] = jnp.ones(8, x.dtype)  # fault
            copy.wait()

        x = numbers(2048, dtype=jnp.bfloat16)
        call = pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], scratch_shapes=[DMA])
        with pytest.raises(pl.HazardError, match="bfloat16") as caught:
            lower_without_libtpu(call, np.int32([0]), x)
        assert "# fault" in line_of(caught)


class TestChangedTables:
    ORDER = np.int32([0, 0, 0, 0, 0, 0, 0, 0])

    @staticmethod
    def call(distance, role="input", mode=None):
        """Each step writes the entry for the step at `distance` from it."""

        def kernel(order, x, out):
            order[pl.program_id(0) + 1 + distance] = 3 - pl.program_id(0)  # fault
            out[...] = x[...]

        chosen = pl.BlockSpec((8, 128), lambda i, order: (order[i + 1], 0), mode)
        plain = pl.BlockSpec((8, 128), lambda i, order: (i, 0))
        source, result = (chosen, plain) if role == "input" else (plain, chosen)
        spec = pltpu.PrefetchScalarGridSpec(1, (4,), [source], result)
        return pl.pallas_call(kernel, X, grid_spec=spec)

    LATE = pytest.mark.parametrize(
        "options", [(1,), (2,), (1, "input", pl.Buffered(1)), (0, "output")], ids=str
    )

    @LATE
    def test_a_late_change_is_refused(self, options):
        with pytest.raises(pl.HazardError, match="after the chip has chosen") as caught:
            lower_without_libtpu(self.call(*options), self.ORDER, X)
        assert "# fault" in line_of(caught)

    @LATE
    def test_the_simulator_notices(self, options, without):
        without("table_hazards")
        with pytest.raises(pl.UndefinedBehaviorError, match="after the chip has chosen"):
            simulate(self.call(*options), self.ORDER, X)

    @pytest.mark.parametrize("distance, blocks", [(-1, [0] * 4), (0, [0] * 4), (3, [0, 0, 0, 3])])
    def test_other_changes_are_harmless(self, distance, blocks):
        expected = X.reshape(4, 8, 128)[blocks].reshape(X.shape)
        check("mosaic", self.call(distance), self.ORDER, X, expected=expected)


class TestShortStores:
    @staticmethod
    def bounded(x, tile):
        """Negates the rows, or rows and columns, from each start to a computed size."""

        def kernel(ends, x, _, out):
            def part(i):
                return tuple(pl.ds(16 * i * (d == 0), ends[d]) for d in range(len(tile)))

            spec = pl.BlockSpec(tuple(map(pl.BoundedSlice, tile)), part)
            body = lambda x, out: out.__setitem__(..., -x[...])
            pltpu.emit_pipeline(body, grid=(2,), in_specs=spec, out_specs=spec)(x, out)

        specs = dict(in_specs=[SMEM, HBM, HBM], out_specs=HBM)
        return pl.pallas_call(kernel, x, **specs, input_output_aliases={2: 0})

    @pytest.mark.parametrize("mode", ["cpu", "mosaic", COMPILED])
    @pytest.mark.parametrize(
        "width, dtype", [(128, np.float32), (256, np.float32), (128, jnp.bfloat16)]
    )
    def test_what_follows_a_slice_is_kept(self, mode, width, dtype):
        x, old = numbers(32, width, dtype=dtype), numbers(32, width, dtype=dtype, seed=1)
        rows, columns = np.indices(x.shape)
        expected = np.where((rows % 16 < 11) & (columns < width - 5), -x, old)
        ends = np.int32([11, width - 5])
        check(mode, self.bounded(x, (16, width)), ends, x, old, expected=expected)

    @staticmethod
    def in_a_view(x):
        def kernel(x, _, out):
            spec = pl.BlockSpec((8, x.shape[1]), lambda i: (i, 0))
            pipeline = pltpu.emit_pipeline(copy_kernel, grid=(3,), in_specs=spec, out_specs=spec)
            pipeline(x, out.at[:20])

        return pl.pallas_call(
            kernel, x, in_specs=[HBM, HBM], out_specs=HBM, input_output_aliases={1: 0}
        )

    @on_the_tpu
    @pytest.mark.parametrize("width", [128, 256])
    def test_what_follows_a_view_is_kept(self, mode, width):
        x = ramp(32, width)
        check(mode, self.in_a_view(x), x, -x, expected=np.concatenate([x[:20], -x[20:]]))

    def test_the_simulator_shows_a_store_past_a_view(self, monkeypatch):
        monkeypatch.setattr(windows, "tails", lambda *_: ())
        x = ramp(32, 256)
        np.testing.assert_array_equal(simulate(self.in_a_view(x), x, -x)[20:24], x[20:24])


@pytest.mark.parametrize("device_id", [{"y": 0}, {"x": 0, "cores": 0}, {("x", "core"): 0}], ids=str)
def test_an_unknown_axis_in_a_device_id(device_id):
    def kernel(out, sem):
        pl.semaphore_signal(sem, device_id=device_id)  # fault

    call = pl.pallas_call(
        kernel, X, grid=(("core", 1),), scratch_shapes=[pltpu.SemaphoreType.REGULAR]
    )
    with pytest.raises(pl.ArgumentError, match=r"has the axes \['x'\]") as caught:
        lower_without_libtpu(jax.shard_map(call, in_specs=(), out_specs=jax.P(), check_vma=False))
    assert "# fault" in line_of(caught)


class TestConstraints:
    @staticmethod
    def constrained(space, **options):
        def kernel(scale, x, out):
            pltpu.sync_copy(x, out)

        def function(x):
            call = pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], out_specs=HBM, **options)
            return call(np.int32([1]), pltpu.with_memory_space_constraint(x + x, space)) + x

        return function

    @pytest.mark.parametrize("space, color", [(pltpu.HBM, 0), (pltpu.VMEM, 1)], ids=str)
    @pytest.mark.parametrize("batched", [False, True])
    def test_they_become_colours(self, space, color, batched):
        function, x = self.constrained(space), X.astype(np.float16)
        config = config_of(jax.vmap(function), x[None]) if batched else config_of(function, x)
        colors = config["custom_call_config"]["input_memory_space_colors"]
        assert colors == [{"operand_index": 1, "color": color}]

    def test_one_call_with_and_without(self):
        call = pl.pallas_call(copy_kernel, X)
        placed = config_of(lambda x: call(pltpu.with_memory_space_constraint(x, pltpu.HBM)), X)
        assert "colors" in str(placed) and "colors" not in str(config_of(lambda x: call(x), X))

    @pytest.mark.compilers
    @pytest.mark.parametrize("space", [pltpu.HBM, pltpu.VMEM, pltpu.SMEM], ids=str)
    @pytest.mark.parametrize("aliases", [{}, {1: 0}], ids=str)
    def test_they_compile(self, space, aliases):
        check("compiled", self.constrained(space, input_output_aliases=aliases), X, expected=None)


@pytest.mark.compilers
@pytest.mark.parametrize("chip", ["v4", "v5e", "7x"])
def test_high_precision_compiles(chip):
    def kernel(x, out):
        out[...] = jnp.dot(x[...], x[...], precision="high")

    x = ramp(128, 128)
    check("compiled", pl.pallas_call(kernel, x), x, expected=None, chip=chip)


class TestVmem:
    @staticmethod
    def with_scratch(mebibytes):
        def kernel(x, out, scratch):
            pltpu.sync_copy(x, scratch.at[:32])
            pltpu.sync_copy(scratch.at[:32], out)

        scratch = [pltpu.VMEM((2048 * mebibytes, 128), np.float32)]
        return pl.pallas_call(kernel, X, in_specs=[HBM], out_specs=HBM, scratch_shapes=scratch)

    @pytest.mark.compilers
    @pytest.mark.parametrize("chip, mebibytes", [("v5e", 17), ("v5p", 60), ("v6e", 33), ("7x", 33)])
    def test_buffers_beyond_the_allowance_compile(self, chip, mebibytes):
        check("compiled", self.with_scratch(mebibytes), X, expected=X, chip=chip)

    @pytest.mark.compilers
    def test_room_is_left_for_an_array_placed_there(self):
        call = self.with_scratch(17)
        placed = lambda x: call(pltpu.with_memory_space_constraint(x + 1, pltpu.VMEM))
        check("compiled", placed, X, expected=None)

    def test_an_array_too_large_to_be_placed_there(self):
        call = pl.pallas_call(lambda x, out: None, X, in_specs=[HBM])
        with pytest.raises(pl.MemoryLimitError, match="x: 256 MiB"):
            placed = lambda x: call(pltpu.with_memory_space_constraint(x, pltpu.VMEM))
            lower_without_libtpu(placed, f32(1 << 19, 128))

    def test_buffers_within_it_ask_for_nothing(self):
        assert "scoped_memory_configs" not in config_of(self.with_scratch(31), X, chip="v6e")

    def test_the_simulator_notices(self, without):
        without("ask_for_all_vmem")
        with pytest.raises(pl.MemoryLimitError, match="16,777,216 bytes"):
            simulate(self.with_scratch(17), X)

    @pytest.mark.compilers
    def test_libtpus_report_is_turned_into_sizes(self):
        def kernel(x, out):
            out[...] = x[...][::-1] * x[...].max()

        require_compilers("tpu")
        params = pltpu.CompilerParams(vmem_limit_bytes=(2 << 20) + 1024)
        call = pl.pallas_call(kernel, f32(32, 8, 1024), compiler_params=params)
        [problem] = pl.check(call, f32(32, 8, 1024), targets="tpu", compile=True).problems
        assert isinstance(problem, pl.MemoryLimitError)
        assert re.fullmatch(r"[\d.]+ MiB", problem.needed) and "vmem_limit_bytes" in problem.remedy

    def test_other_complaints_are_left_alone(self):
        assert out_of_memory("Unsupported shape cast", target.TARGETS["v5e"], None) is None


@pytest.mark.parametrize("mode", ["cpu", "mosaic", COMPILED])
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("start", [1, 4], ids=["inside", "at_the_end"])
def test_a_copy_of_no_bytes(mode, waits, is_static, start):
    def kernel(count, x, out, sem):
        out[...] = jnp.zeros_like(out)
        rows = pl.ds(start, 0 if is_static else count[0])
        copy = pltpu.async_copy(x.at[rows], out.at[rows], sem)
        if waits:
            copy.wait()

    x = ramp(4, 8, 128)
    call = pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], scratch_shapes=[DMA])
    check(mode, call, np.int32([0]), x, expected=0 * x)


@pytest.mark.parametrize("mode", ["checked", "mosaic"])
def test_a_copy_from_the_end_must_be_of_no_bytes(mode):
    def kernel(count, x, out):
        pltpu.sync_copy(x.at[pl.ds(4, count[0])], out.at[pl.ds(0, count[0])])

    x = ramp(4, 8, 128)
    with pytest.raises((pl.OutOfBoundsError, pl.UndefinedBehaviorError), match="out of bounds"):
        pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], interpret=mode)(np.int32([1]), x)
