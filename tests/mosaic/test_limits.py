"""The sizes of the memories, and the DMAs that libtpu refuses, are direct errors."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.mosaic import call as mosaic_call
from minipallas.mosaic import payload, target
from minipallas.mosaic.rules import copy_limits
from tests.helpers import copy_kernel, f32, ramp, stages_of
from tests.mosaic.harness import HBM, SMEM, check, lower_without_libtpu, on_chip

X = ramp(8, 128)
MIB = 2**20


def refusal(error, function, *args, chip="v4"):
    with pytest.raises(error) as caught:
        lower_without_libtpu(function, *args, chip=chip)
    assert caught.value.location.file == __file__
    return str(caught.value)


def simulate(call, *args):
    with on_chip("v4"), pl.force_interpret("mosaic"):
        return call(*args)


class TestCapacity:
    @staticmethod
    def through_vmem(*shape):
        def kernel(x, out, scratch):
            corner = scratch.at[(*[0] * (len(shape) - 2), slice(8), slice(128))]
            pltpu.sync_copy(x, corner)
            pltpu.sync_copy(corner, out)

        scratch = [pltpu.VMEM(shape, np.float32)]
        return pl.pallas_call(kernel, X, in_specs=[HBM], out_specs=HBM, scratch_shapes=scratch)

    @staticmethod
    def through_smem(words):
        def kernel(out, table):
            table[words - 1] = 2.0
            out[...] = jnp.full(out.shape, table[words - 1])

        return pl.pallas_call(kernel, X, scratch_shapes=[pltpu.SMEM((words,), np.float32)])

    def test_all_of_vmem_can_be_used(self):
        rows = 16 * MIB // 512
        check("mosaic", self.through_vmem(rows, 128), X, expected=X, chip="v4")
        assert "16 MiB" in refusal(pl.MemoryLimitError, self.through_vmem(rows + 8, 128), X)

    def test_whole_tiles_count(self):
        """Each matrix of 9 by 130 takes four tiles, or 16 KiB."""
        lower_without_libtpu(self.through_vmem(1024, 9, 130), X, chip="v4")
        refusal(pl.MemoryLimitError, self.through_vmem(1025, 9, 130), X)

    def test_the_runtime_keeps_part_of_smem(self, monkeypatch):
        words = (MIB - 136) // 4
        check("mosaic", self.through_smem(words), expected=np.full_like(X, 2), chip="v4")
        assert "136 bytes" in refusal(pl.MemoryLimitError, self.through_smem(words + 1))
        monkeypatch.setattr(target, "capacity_problems", lambda *_: ())
        with pytest.raises(pl.MemoryLimitError, match="SMEM set aside"):
            simulate(self.through_smem(words + 1))


@dataclasses.dataclass
class Rows:
    """Copies rows of an array in HBM, which `select` picks with the help of a computed `start`."""

    select: object
    start: int
    count: int
    shape: tuple = (64, 256)

    def __call__(self):
        x = ramp(*self.shape)
        expected = x[self.start : self.start + self.count]

        def kernel(start, x, out):
            pltpu.sync_copy(self.select(x, start[0]), out)

        call = pl.pallas_call(kernel, expected, in_specs=[SMEM, HBM])
        return call, (np.int32([self.start]), x), expected


CUTTING = {
    "start": Rows(lambda x, i: x.at[3:11], 3, 8),
    "size": Rows(lambda x, i: x.at[8:17], 8, 9),
    "computed": Rows(lambda x, i: x.at[pl.ds(i, 8)], 3, 8),
    "too_weak_a_promise": Rows(lambda x, i: x.at[pl.ds(pl.multiple_of(i, 4), 8)], 4, 8),
    "inner_view": Rows(lambda x, i: x.at[8:32].at[2:10], 10, 8),
    "outer_view": Rows(lambda x, i: x.at[2:34].at[8:16], 10, 8),
}
WHOLE = {
    "tiles": Rows(lambda x, i: x.at[16:32], 16, 16),
    "one_tile_wide": Rows(lambda x, i: x.at[3:12], 3, 9, (64, 128)),
    "computed_and_one_tile_wide": Rows(lambda x, i: x.at[pl.ds(i, 8)], 13, 8, (64, 128)),
    "promised": Rows(lambda x, i: x.at[pl.ds(pl.multiple_of(i, 8), 8)], 24, 8),
    "less_its_remainder": Rows(lambda x, i: x.at[pl.ds((j := i + 3) - j % 8, 8)], 24, 8),
    "rounded_down": Rows(lambda x, i: x.at[pl.ds((i + 3) // 8 * 8, 8)], 24, 8),
    "masked": Rows(lambda x, i: x.at[pl.ds((i + 3) & -8, 8)], 24, 8),
    "to_the_end": Rows(lambda x, i: x.at[8:], 8, 5, (13, 256)),
    "one_row": Rows(lambda x, i: x.at[pl.ds(i, 1)], 5, 1),
}
LOOPS = {
    "scan": lambda step, n: jax.lax.scan(lambda at, _: (step(at), None), 0, length=3)[0],
    "fori": lambda step, n: jax.lax.fori_loop(0, n, lambda _, at: step(at), 0),
    "while": lambda step, n: jax.lax.while_loop(lambda at: at < 8 * n, step, 0),
}


def copying_in_a_loop(loop, stride):
    """Copies 8 rows at each offset that the loop carries, and at the one that it ends with."""

    def kernel(count, x, out):
        def step(at):
            pltpu.sync_copy(x.at[pl.ds(at, 8)], out.at[pl.ds(at, 8)])
            return at + stride

        step(LOOPS[loop](step, count[0]))

    return pl.pallas_call(kernel, f32(32, 256), in_specs=[SMEM, HBM]), np.int32([3]), ramp(32, 256)


class TestRowsOfTiles:
    @pytest.mark.parametrize("name", CUTTING)
    def test_a_copy_that_cuts_a_tile_is_refused(self, name, monkeypatch):
        call, args, _ = CUTTING[name]()
        assert "multiples of 8" in refusal(pl.TilingError, call, *args)
        monkeypatch.setattr(copy_limits, "_cuts_a_tile", lambda access: None)
        with pytest.raises(pl.UndefinedBehaviorError, match="cuts a tile"):
            simulate(call, *args)

    @pytest.mark.parametrize("name", WHOLE)
    def test_other_copies_are_made(self, name):
        call, args, expected = WHOLE[name]()
        check("mosaic", call, *args, expected=expected, chip="v4")

    @pytest.mark.parametrize("loop", LOOPS)
    def test_an_offset_that_a_loop_carries(self, loop):
        call, count, x = copying_in_a_loop(loop, 8)
        check("mosaic", call, count, x, expected=x, chip="v4")
        assert "multiples of 8" in refusal(pl.TilingError, *copying_in_a_loop(loop, 4))

    def test_mosaic_is_told_of_a_proved_multiple(self):
        text = pl.get_target("tpu").emit(stages_of(*copying_in_a_loop("while", 8))["legalise"])
        assert text.count("tpu.assume_multiple") == text.count("tpu.memref_slice") > 0

    def test_a_ragged_block_needs_a_promise_of_its_start_alone(self):
        def copying(promise):
            def kernel(ends, x, out):
                def rows(i):
                    return pl.ds(promise(ends[i]), ends[i + 1] - ends[i]), 0

                specs = [pl.BlockSpec((pl.BoundedSlice(16), 256), rows)]
                pltpu.emit_pipeline(copy_kernel, grid=(3,), in_specs=specs, out_specs=specs)(x, out)

            return pl.pallas_call(kernel, x, in_specs=[SMEM, HBM], out_specs=HBM)

        ends, x = np.int32([0, 8, 24, 32]), ramp(32, 256)
        assert "pl.multiple_of" in refusal(pl.TilingError, copying(lambda at: at), ends, x)
        check("mosaic", copying(lambda at: pl.multiple_of(at, 8)), ends, x, expected=x)


class TestHostMemory:
    ON_THE_HOST = pl.BlockSpec(memory_space=pl.HOST)

    @staticmethod
    def copy(x, out):
        pltpu.sync_copy(x, out)

    @pytest.mark.parametrize("near", [pltpu.VMEM, pltpu.SMEM])
    @pytest.mark.parametrize("order", [1, -1])
    def test_no_copy_joins_it_to_a_core(self, near, order, monkeypatch):
        source, result = [self.ON_THE_HOST, pl.BlockSpec(memory_space=near)][::order]
        call = pl.pallas_call(self.copy, X, in_specs=[source], out_specs=result)
        assert "by way of a buffer in HBM" in refusal(pl.MemorySpaceError, call, X, chip="v6e")
        monkeypatch.setattr(target.Tpu, "is_on_the_host", lambda *_: False)
        with pytest.raises(pl.UndefinedBehaviorError, match="no DMA goes"):
            simulate(call, X)

    def test_an_array_that_is_asked_to_be_there(self):
        call = pl.pallas_call(self.copy, X, in_specs=[HBM])
        constrained = lambda x: call(pltpu.with_memory_space_constraint(x, pl.HOST))
        assert "straight from x" in refusal(pl.MemorySpaceError, constrained, X)
        call = pl.pallas_call(self.copy, pl.HOST(X.shape, X.dtype), out_specs=HBM)
        assert "straight to out" in refusal(pl.MemorySpaceError, call, X)

    def test_a_copy_to_hbm_is_made(self):
        call = pl.pallas_call(self.copy, X, in_specs=[self.ON_THE_HOST], out_specs=HBM)
        check("mosaic", call, X, expected=X, chip="v4")

    def test_a_computed_position_is_refused_on_v4(self):
        def kernel(page, x, out):
            pltpu.sync_copy(x, out.at[page[0]])

        specs = dict(in_specs=[SMEM, HBM], out_specs=self.ON_THE_HOST)
        call = pl.pallas_call(kernel, f32(4, 8, 128), **specs)
        assert "computed position" in refusal(pl.MemorySpaceError, call, np.int32([2]), X)


@pytest.mark.quick
@pytest.mark.parametrize("version, is_kept", [(11, False), (None, True)])
def test_a_hint_is_dropped_from_a_version_of_the_ir_that_lacks_it(version, is_kept, monkeypatch):
    """JAX 0.10 asks for version 11 in an export, and where there is no libtpu."""
    encode, texts = payload.encode, []
    monkeypatch.setattr(mosaic_call.compat, "mosaic_ir_version", lambda ctx: version)
    monkeypatch.setattr(
        payload, "encode", lambda m, *rest: texts.append(str(m)) or encode(m, *rest)
    )

    def kernel(x, out):
        out[...] = jax.lax.dot_general(x[...], x[...], (((0,), (0,)), ((), ())))

    params = pltpu.CompilerParams(fuse_transposed_lhs_in_matmul=True)
    lower_without_libtpu(pl.pallas_call(kernel, f32(128, 128), compiler_params=params), X)
    assert ("transpose_lhs_hint = true" in texts[0]) == is_kept


@pytest.mark.quick
@pytest.mark.parametrize("mode", ["mosaic", "triton", "checked"])
def test_a_mode_that_calls_python_cannot_be_lowered_for_an_absent_tpu(mode):
    def kernel(x, out):
        out[...] = x[pl.ds(x[0, 0].astype(np.int32), 8)]

    call = pl.pallas_call(kernel, X, interpret=mode)
    assert "calls back into Python" in refusal(pl.UnsupportedKernelError, call, X)
