"""TPU kernels that both minipallas and upstream Pallas can lower, with their right values.

Each case takes the `pl` and `pltpu` modules, so this file imports neither.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CASES = {}
MESH_CASES = {}
# Upstream lowers these too, but to a call that a chip would get wrong.
MENDED_CASES = {}
DEVICES = 4
BF16 = jnp.bfloat16


@dataclasses.dataclass
class Case:
    """For a mesh, `args` and `expected` have a leading axis of devices.

    `place` is applied to each operand, and `out_type` to the result's shape and dtype.
    """

    kernel: object
    args: tuple
    expected: np.ndarray
    options: dict = dataclasses.field(default_factory=dict)
    dynamic_grid: tuple = ()
    place: object = None
    out_type: object = jax.ShapeDtypeStruct

    def call(self, pl, on_mesh=False, **options):
        shape = self.out_type(self.expected.shape[on_mesh:], self.expected.dtype)

        def run(*args):
            bounds, operands = args[: len(self.dynamic_grid)], args[len(self.dynamic_grid) :]
            operands = map(self.place, operands) if self.place else operands
            grid = {"grid": bounds} if bounds else {}
            return pl.pallas_call(self.kernel, shape, **self.options, **grid, **options)(*operands)

        return run

    def sharded_call(self, pl, mesh, **options):
        call = self.call(pl, on_mesh=True, **options)
        return jax.shard_map(
            lambda *args: call(*(arg[0] for arg in args))[None],
            mesh=mesh,
            in_specs=jax.P("x"),
            out_specs=jax.P("x"),
            check_vma=False,
        )

    @property
    def operands(self):
        return (*self.dynamic_grid, *self.args)


def assert_same(actual, expected):
    if expected.dtype == np.float32:
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def case(build):
    CASES[build.__name__] = build
    return build


def mesh_case(build):
    MESH_CASES[build.__name__] = build
    return build


def mended_case(build):
    MENDED_CASES[build.__name__] = build
    return build


def floats(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def whole(*shape, seed=0, dtype=np.float32, bound=8):
    return np.random.default_rng(seed).integers(-bound, bound, shape).astype(dtype)


def of_values(function, *args):
    """A case that applies `function` to whole arrays, and expects what plain JAX gives."""

    def kernel(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    return Case(kernel, args, np.asarray(jax.jit(function)(*args)))


def copy(x, out):
    out[...] = x[...]


X, Y = floats(16, 256), floats(16, 256, seed=1)
WORDS = whole(16, 128, dtype=np.int32, bound=2**31)


@case
def float_maths(pl, pltpu):
    def function(x, y):
        return jnp.tanh(x) * jnp.exp(y) + jnp.log1p(abs(x)) / lax.rsqrt(1 + y * y) - jnp.floor(x)

    return of_values(function, X, Y)


@case
def signed_arithmetic(pl, pltpu):
    def function(x, y):
        return lax.div(x, y | 1) + lax.rem(x, y | 1) * (x >> 3) - jnp.maximum(x, y) + lax.clz(y)

    return of_values(function, WORDS, whole(16, 128, dtype=np.int32, bound=999))


@case
def unsigned_arithmetic(pl, pltpu):
    def function(x, y):
        return jnp.where(x < y, x // 7, y >> 5) + lax.population_count(x)

    return of_values(function, WORDS.view(np.uint32), WORDS[::-1].view(np.uint32))


@case
def narrow_casts(pl, pltpu):
    def function(x):
        rounded = (x * 40).astype(BF16).astype(jnp.float8_e5m2).astype(jnp.float32)
        return rounded.astype(jnp.int32).astype(jnp.int8).astype(jnp.uint8).astype(jnp.int32)

    return of_values(function, X)


@case
def non_finite(pl, pltpu):
    x = X.copy()
    x[0, :4] = np.nan, np.inf, -np.inf, -0.0
    return of_values(lambda x: jnp.where(jnp.isfinite(x), jnp.minimum(x, 0.5), 7.0), x)


@case
def softmax(pl, pltpu):
    return of_values(jax.nn.softmax, X)


@case
def reductions(pl, pltpu):
    return of_values(lambda x: x.sum(0) + x.min(1).max() + x.max((0, 2))[:, None], whole(3, 5, 130))


@case
def argmax(pl, pltpu):
    return of_values(lambda x: jnp.argmax(x, axis=1, keepdims=True), X)


@case
def shapes(pl, pltpu):
    def function(x):
        stacked = jnp.concatenate([x[3:11, 5:133], x.T[:8, :1] + x[:1, :128]]).reshape(2, 8, 128)
        return jnp.pad(stacked.transpose(1, 0, 2), ((0, 0), (1, 2), (0, 3)), constant_values=2.0)

    return of_values(function, X)


@case
def iota(pl, pltpu):
    def function(x):
        rows, columns = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (0, 1))
        return jnp.where(rows * 9 >= columns, x, 0)

    return of_values(function, X)


@case
def lane_gather(pl, pltpu):
    def function(x, i):
        return jnp.take_along_axis(x, i, axis=1, mode="promise_in_bounds")

    return of_values(function, floats(8, 128), whole(8, 128, dtype=np.int32, bound=64) + 64)


@case
def transposed_and_batched_dots(pl, pltpu):
    def function(a, b):
        scores = jnp.einsum("bqd,bkd->bqk", a, b, preferred_element_type=jnp.float32)
        return lax.dot_general(scores[0], scores[1], (((0,), (0,)), ((), ())), "highest")

    return of_values(function, whole(2, 16, 32, dtype=BF16, bound=3), whole(2, 24, 32, dtype=BF16))


@case
def int8_dot(pl, pltpu):
    a, b = (whole(*shape, dtype=np.int8, bound=128) for shape in [(32, 128), (128, 128)])
    return of_values(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.int32), a, b)


@case
def loops(pl, pltpu):
    def function(x):
        x = lax.fori_loop(2, 7, lambda i, x: lax.cond(i % 2 == 0, lambda: x + i, lambda: -x), x)
        return lax.while_loop(lambda c: c[0] < 99, lambda c: (c[0] * 3, c[1] + c[0]), (1, x))[1]

    return of_values(function, whole(8, 128, dtype=np.int32))


@case
def threefry(pl, pltpu):
    def kernel(seed, out):
        out[...] = jax.random.bits(jax.random.wrap_key_data(seed[0]), out.shape, jnp.uint32)

    seed = np.array([[7, 0xFEDCBA98]], np.uint32)
    expected = jax.random.bits(jax.random.wrap_key_data(seed[0]), (8, 128), jnp.uint32)
    return Case(kernel, (seed,), np.asarray(expected))


@case
def tiled_matmul(pl, pltpu):
    def kernel(a, b, out, acc):
        @pl.when(pl.program_id(2) == 0)
        def _():
            acc[...] = jnp.zeros_like(acc)

        acc[...] += a[...] @ b[...]

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = acc[...]

    a, b, block = whole(256, 256), whole(256, 256, seed=1), (128, 128)
    options = dict(
        grid=(2, 2, 2),
        in_specs=[
            pl.BlockSpec(block, lambda i, j, k: (i, k)),
            pl.BlockSpec(block, lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec(block, lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
        compiler_params=pltpu.CompilerParams(("parallel", "parallel", "arbitrary")),
        cost_estimate=pl.CostEstimate(flops=2 * 256**3, transcendentals=0, bytes_accessed=786432),
    )
    return Case(kernel, (a, b), a @ b, options)


@case
def overhanging_blocks(pl, pltpu):
    x, spec = floats(21, 200), pl.BlockSpec((8, 128), lambda i, j: (i, j))
    return Case(copy, (x,), x, dict(grid=(3, 2), in_specs=[spec], out_specs=spec))


@case
def squeezed_accumulation(pl, pltpu):
    def kernel(x, out):
        out[...] = jnp.where(pl.program_id(1) == 0, 0, out[...]) + x[...]

    x = whole(2, 3, 8, 128)
    options = dict(
        grid=(2, 3),
        in_specs=[pl.BlockSpec((None, None, 8, 128), lambda i, j: (i, j, 0, 0))],
        out_specs=pl.BlockSpec((None, 8, 128), lambda i, j: (i, 0, 0)),
    )
    return Case(kernel, (x,), x.sum(1), options)


@case
def element_windows(pl, pltpu):
    def kernel(x, out):
        out[...] = x[8:, :] + jnp.where(pl.program_id(0) == 0, 0, x[:8, :])

    x = whole(32, 128)
    window = pl.BlockSpec((pl.Element(16, (8, 0)), pl.Element(128)), lambda i: (8 * i, 0))
    options = dict(grid=(4,), in_specs=[window], out_specs=pl.BlockSpec((8, 128), lambda i: (i, 0)))
    return Case(kernel, (x,), x + np.pad(x, ((8, 0), (0, 0)))[:32], options)


@case
def single_buffering(pl, pltpu):
    spec = pl.BlockSpec((8, 256), lambda i: (1 - i, 0), pipeline_mode=pl.Buffered(1))
    return Case(copy, (X,), X, dict(grid=(2,), in_specs=[spec], out_specs=spec))


@case
def scalar_prefetch(pl, pltpu):
    def kernel(order, x, out):
        out[...] = x[...] + order[pl.program_id(0)]

    order, x = np.int32([2, 0, 2, 1]), whole(3, 8, 128, dtype=np.int32)
    spec = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=1,
        grid=(4,),
        in_specs=[pl.BlockSpec((None, 8, 128), lambda i, order: (order[i], 0, 0))],
        out_specs=pl.BlockSpec((None, 8, 128), lambda i, order: (i, 0, 0)),
    )
    return Case(kernel, (order, x), x[order] + order[:, None, None], dict(grid_spec=spec))


@case
def dynamic_grid(pl, pltpu):
    def kernel(x, out):
        out[...] = x[...] * pl.num_programs(0) + pl.program_id(0)

    return Case(kernel, (WORDS,), WORDS * 5 + 4, dynamic_grid=(np.int32(5),))


@case
def aliased_block(pl, pltpu):
    def kernel(x, out):
        out[...] = -x[...]

    spec = pl.BlockSpec((8, 256), lambda i: (1, 0))
    options = dict(grid=(1,), in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
    return Case(kernel, (X,), np.concatenate([X[:8], -X[8:]]), options)


@case
def scalar_memory(pl, pltpu):
    def kernel(x, out):
        def step(i, total):
            out[i] = total + x[i // 3, i % 3]
            return out[i]

        lax.fori_loop(0, 6, step, 0)

    x, spec = whole(2, 3, dtype=np.int32), pl.BlockSpec(memory_space=pltpu.SMEM)
    return Case(kernel, (x,), np.cumsum(x, dtype=np.int32), dict(in_specs=[spec], out_specs=spec))


@case
def dynamic_rows(pl, pltpu):
    def kernel(x, out):
        @pl.loop(0, 16)
        def _(i):
            out[15 - i, :] = x[i, :]

    return Case(kernel, (X,), X[::-1])


@case
def strided_access(pl, pltpu):
    def kernel(x, out):
        out[::2, :] = x[1::2, :]
        out[1::2, :] = x[::2, :]

    return Case(kernel, (WORDS,), WORDS.reshape(8, 2, 128)[:, ::-1].reshape(16, 128))


@case
def masked_store(pl, pltpu):
    def kernel(x, out):
        out[...] = jnp.ones_like(out)
        pltpu.store(out.at[8:], x[:8], mask=x[8:] > 0)

    return Case(kernel, (X,), np.concatenate([X[:8] * 0 + 1, np.where(X[8:] > 0, X[:8], 1)]))


def _pack_rows(x):
    halves = x.view(np.uint16).astype(np.uint32)
    return halves[0::2] | halves[1::2] << 16


@case
def ref_views(pl, pltpu):
    def kernel(x, out):
        out[...] = x.at[1].reshape(32, 128).bitcast(jnp.uint32)[4:12]

    x = floats(2, 2, 16, 128, dtype=BF16)
    return Case(kernel, (x,), _pack_rows(x[1].reshape(32, 128))[4:12])


@case
def packing_bitcast(pl, pltpu):
    def kernel(x, out):
        out[...] = pltpu.bitcast(pltpu.bitcast(x[...], jnp.uint32) >> 16, jnp.uint16)

    x = X.astype(BF16)
    expected = np.stack([x[1::2].view(np.uint16), np.zeros((8, 256), np.uint16)], 1)
    return Case(kernel, (x,), expected.reshape(x.shape))


@case
def elementwise_packing(pl, pltpu):
    def kernel(x, y, out):
        packed = pltpu.pack_elementwise([x[...], y[...]], packed_dtype=BF16)
        out[...] = pltpu.unpack_elementwise(
            packed, index=1, packed_dtype=BF16, unpacked_dtype=jnp.float32
        )

    return Case(kernel, (X, Y), Y.astype(BF16).astype(np.float32))


@case
def rolls(pl, pltpu):
    def kernel(x, out):
        out[...] = pltpu.roll(pltpu.roll(x[...], 3, 0), 5, 1, stride=2, stride_axis=0)

    expected = [np.roll(row, 5 + 2 * i) for i, row in enumerate(np.roll(X, 3, 0))]
    return Case(kernel, (X,), np.stack(expected))


@case
def double_buffered_dma(pl, pltpu):
    def kernel(x, out):
        def body(slots, sems):
            def fetch(i):
                return pltpu.make_async_copy(x.at[i], slots.at[i % 2], sems.at[i % 2])

            fetch(0).start()
            out[...] = jnp.zeros_like(out)

            @pl.loop(0, 5)
            def _(i):
                pl.when(i < 4)(lambda: fetch(i + 1).start())
                fetch(i).wait()
                out[...] += slots[i % 2]

        pl.run_scoped(body, pltpu.VMEM((2, 8, 128), jnp.float32), pltpu.SemaphoreType.DMA((2,)))

    x = whole(5, 8, 128)
    return Case(kernel, (x,), x.sum(0), dict(in_specs=[pl.BlockSpec(memory_space=pl.ANY)]))


@case
def dynamic_size_dma(pl, pltpu):
    def kernel(count, x, out, sem):
        out[...] = jnp.zeros_like(out)
        pltpu.async_copy(x.at[pl.ds(1, count[0])], out.at[pl.ds(0, count[0])], sem).wait()

    x = whole(4, 8, 128)
    specs = [pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec(memory_space=pl.ANY)]
    options = dict(in_specs=specs, scratch_shapes=[pltpu.SemaphoreType.DMA])
    return Case(kernel, (np.int32([2]), x), np.concatenate([x[1:3], 0 * x[:2]]), options)


@case
def semaphores(pl, pltpu):
    def kernel(out, sems):
        pl.semaphore_signal(sems.at[1], 5)
        pl.semaphore_wait(sems.at[1], 2)
        out[0], out[1] = pl.semaphore_read(sems.at[0]), pl.semaphore_read(sems.at[1])
        pl.semaphore_wait(sems.at[1], 3)

    options = dict(
        out_specs=pl.BlockSpec(memory_space=pltpu.SMEM),
        scratch_shapes=[pltpu.SemaphoreType.REGULAR((2,))],
    )
    return Case(kernel, (), np.int32([0, 3]), options)


@case
def inner_pipeline(pl, pltpu):
    def kernel(x, out):
        spec = pl.BlockSpec((8, 128), lambda i, j: (i, j))
        pltpu.emit_pipeline(copy, grid=(2, 2), in_specs=[spec], out_specs=spec)(x, out)

    hbm = pl.BlockSpec(memory_space=pl.ANY)
    return Case(kernel, (X,), X, dict(in_specs=[hbm], out_specs=hbm))


def _by_dma(pl, pltpu, **options):
    """A kernel that copies X within HBM, and its options."""
    hbm = pl.BlockSpec(memory_space=pl.ANY)
    return lambda x, out: pltpu.sync_copy(x, out), dict(in_specs=[hbm], out_specs=hbm, **options)


@case
def operand_held_in_hbm(pl, pltpu):
    kernel, options = _by_dma(pl, pltpu)
    place = functools.partial(pltpu.with_memory_space_constraint, memory_space=pltpu.HBM)
    return Case(kernel, (X,), X, options, place=place)


@case
def aliased_operand_held_in_vmem(pl, pltpu):
    def kernel(x, out):
        out[...] = -x[...]

    place = functools.partial(pltpu.with_memory_space_constraint, memory_space=pltpu.VMEM)
    return Case(kernel, (X,), -X, dict(input_output_aliases={0: 0}), place=place)


@case
def result_held_in_hbm(pl, pltpu):
    kernel, options = _by_dma(pl, pltpu)
    return Case(kernel, (X,), X, options, out_type=pltpu.HBM)


@case
def compiler_parameters(pl, pltpu):
    params = pltpu.CompilerParams(
        allow_input_fusion=[True],
        vmem_limit_bytes=1 << 20,
        has_side_effects=True,
        flags={"XLA_TPU_FORCE_LP_LLO_SCHEDULER": True},
        internal_scratch_in_bytes=1 << 16,
        disable_bounds_checks=True,
        skip_device_barrier=True,
    )
    return Case(copy, (X,), X, dict(compiler_params=params, name="named", metadata={"k": "v"}))


@case
def droppable_side_effects(pl, pltpu):
    params = pltpu.CompilerParams(has_side_effects=pltpu.SideEffectType.DATAFLOW_SIDE_EFFECTING)
    return Case(copy, (X,), X, dict(compiler_params=params))


@case
def dot_precisions(pl, pltpu):
    high = "high" if jax.__version_info__ >= (0, 11) else "highest"
    x = whole(128, 128, bound=2)
    return of_values(lambda x: jnp.dot(jnp.dot(x, x, precision=high), x, precision="highest"), x)


@mended_case
def overhanging_element_windows(pl, pltpu):
    x = whole(20, 128)
    spec = pl.BlockSpec((pl.Element(8), pl.Element(128)), lambda i: (8 * i, 0))
    return Case(copy, (x,), x, dict(grid=(3,), in_specs=[spec], out_specs=spec))


@mended_case
def written_input_in_hbm(pl, pltpu):
    def kernel(x, out):
        pltpu.sync_copy(x.at[:8], x.at[8:])
        pltpu.sync_copy(x, out)

    return Case(kernel, (X,), np.tile(X[:8], (2, 1)), _by_dma(pl, pltpu)[1])


@mended_case
def written_input_in_vmem(pl, pltpu):
    def kernel(x, out):
        x[...] += 1
        out[...] = x[...]

    return Case(kernel, (X,), X + 1)


@mesh_case
def local_copy_on_each_device(pl, pltpu):
    kernel, options = _by_dma(pl, pltpu)
    x = floats(DEVICES, 8, 128)
    return Case(kernel, (x,), x, options)


@mesh_case
def own_position(pl, pltpu):
    def kernel(x, out):
        out[...] = x[...] + lax.axis_index("x")

    x = whole(DEVICES, 8, 128, dtype=np.int32)
    return Case(kernel, (x,), x + np.arange(DEVICES, dtype=np.int32)[:, None, None])


@mesh_case
def shift_after_a_barrier(pl, pltpu):
    def kernel(x, out, sent, received):
        me, barrier = lax.axis_index("x"), pltpu.get_barrier_semaphore()
        pl.semaphore_signal(barrier, device_id=((me + DEVICES - 1) % DEVICES,))
        pl.semaphore_wait(barrier, 1)
        pltpu.async_remote_copy(x, out, sent, received, {"x": (me + 1) % DEVICES}).wait()

    x = floats(DEVICES, 8, 128)
    options = dict(
        scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
        compiler_params=pltpu.CompilerParams(collective_id=0),
    )
    return Case(kernel, (x,), np.roll(x, 1, 0), options)


@mesh_case
def ring_all_gather(pl, pltpu):
    def kernel(x, out, local, sent, received):
        me, step = lax.axis_index("x"), pl.program_id(0)
        pl.when(step == 0)(lambda: pltpu.async_copy(x, out.at[me], local).wait())
        slot, right = out.at[(me + DEVICES - step) % DEVICES], (me + 1) % DEVICES
        logical = pl.DeviceIdType.LOGICAL
        hop = pltpu.make_async_remote_copy(slot, slot, sent, received.at[step], right, logical)
        hop.start()
        hop.wait_send()
        hop.wait_recv()

    x, hbm, dma = (
        floats(DEVICES, 8, 128),
        pl.BlockSpec(memory_space=pl.ANY),
        pltpu.SemaphoreType.DMA,
    )
    options = dict(
        grid=(DEVICES - 1,), in_specs=[hbm], out_specs=hbm, scratch_shapes=[dma, dma, dma((3,))]
    )
    return Case(kernel, (x,), np.stack([x] * DEVICES), options)


ALL_CASES = {**CASES, **MENDED_CASES, **MESH_CASES}
