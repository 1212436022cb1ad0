"""The TPU kernels that ship with JAX run unmodified, in several dtypes and transformations."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import minipallas as pl
from minipallas.tools.install import installed
from tests.helpers import sampled
from tests.mosaic.harness import CHIPS, compile_for

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32


@functools.cache
def shipped(name):
    with installed():
        return importlib.import_module(f"jax.experimental.pallas.ops.tpu.{name}")


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [(rng.standard_normal(shape) / 2).astype(dtype) for shape in shapes]


def attention(q, k, v, mask):
    q32, k32, v32 = (x.astype(F32) for x in (q, k, v))
    scores = jnp.where(mask, q32 @ k32.swapaxes(-1, -2), -1e30)
    return (jax.nn.softmax(scores) @ v32).astype(q.dtype)


def causal(rows, columns):
    return np.arange(rows)[:, None] >= np.arange(columns)


def matmul(dtype):
    kernel = functools.partial(shipped("matmul").matmul, block_shape=(128, 256), block_k=128)
    return kernel, jnp.matmul, normal(dtype, (256, 256), (256, 256))


def flash_attention(dtype):
    kernel = functools.partial(shipped("flash_attention").flash_attention, causal=True)
    shapes = (2, 1, 128, 64), (2, 1, 256, 64), (2, 1, 256, 64)
    return kernel, functools.partial(attention, mask=causal(128, 256)), normal(dtype, *shapes)


def splash_attention(dtype):
    module = shipped("splash_attention")
    mask = module.MultiHeadMask([module.CausalMask((256, 256))] * 2)
    sizes = module.BlockSizes(128, 256, 128, 128, 128, 128, use_fused_bwd_kernel=True)
    kernel = module.make_splash_mqa_single_device(mask, block_sizes=sizes)
    shapes = (2, 256, 192), (256, 192), (256, 128)
    return kernel, functools.partial(attention, mask=causal(256, 256)), normal(dtype, *shapes)


def grouped_matmul(dtype):
    sizes = np.int32([3, 200, 0, 53])

    def kernel(lhs, rhs):
        return shipped("megablox").gmm(lhs, rhs, sizes, dtype, transpose_rhs=True)

    def reference(lhs, rhs):
        chosen = rhs.astype(F32)[np.repeat(np.arange(4), sizes)]
        return jnp.einsum("mk,mnk->mn", lhs.astype(F32), chosen).astype(dtype)

    return kernel, reference, normal(dtype, (256, 128), (4, 200, 128))


def paged_attention(dtype, quantised=False):
    module = shipped("paged_attention")
    lengths, table = np.int32([128, 1]), np.int32(np.arange(16)[::-1].reshape(2, 8))
    q, k, v = normal(dtype, (2, 6, 128), (2, 16, 16, 128), (2, 16, 16, 128))
    pack = unpack = lambda x: x
    if quantised:
        tools = module.quantization_utils
        pack, unpack = tools.quantize_to_int8, tools.unquantize_from_int8

    def kernel(q, k, v):
        return module.paged_attention(
            q, pack(k), pack(v), lengths, table, pages_per_compute_block=4
        )

    def reference(q, k, v):
        k, v = (unpack(pack(x))[:, table].reshape(2, 2, -1, 128).swapaxes(0, 1) for x in (k, v))
        mask = np.arange(128) < lengths[:, None, None, None]
        return attention(q.reshape(2, 2, 3, 128), k, v, mask).reshape(q.shape)

    return kernel, reference, [q / 4, k, v]


def ragged_paged_attention(dtype, cache_dtype=None):
    module = shipped("ragged_paged_attention")
    table = np.int32(np.arange(16)[::-1].reshape(2, 8))
    layout = np.int32([100, 19]), table, np.int32([0, 13, 32]), np.int32([2])
    [q], [pages] = normal(dtype, (32, 8, 128)), normal(cache_dtype or dtype, (16, 16, 8, 128))

    def kernel(q, pages):
        blocks = dict(num_kv_pages_per_block=8, num_queries_per_block=16)
        return module.ragged_paged_attention(q, pages, *layout, sliding_window=50, **blocks)

    def reference(q, pages):
        sequence = np.repeat([0, 1], [13, 19])
        keys = pages[table[sequence]].reshape(32, 128, 8, 128).swapaxes(1, 2)
        behind = np.r_[87:100, 0:19][:, None, None, None] - np.arange(128)
        mask = (behind >= 0) & (behind < 50)
        return attention(q.reshape(32, 4, 2, 128), keys[:, ::2], keys[:, 1::2], mask).reshape(
            q.shape
        )

    return kernel, reference, [q / 4, pages]


def batched(build):
    def transformed(dtype):
        kernel, reference, args = build(dtype)
        first = np.stack([args[0], -args[0]], 1)
        axes = [1, *[None] * (len(args) - 1)]
        return jax.vmap(kernel, axes), jax.vmap(reference, axes), [first, *args[1:]]

    return transformed


def gradient(build):
    def of(function):
        return lambda *args: jax.grad(lambda xs: jnp.sin(function(*xs).astype(F32)).sum())(args)

    def transformed(dtype):
        kernel, reference, args = build(dtype)
        return of(kernel), of(reference), args

    return transformed


FORWARD = [matmul, flash_attention, splash_attention, grouped_matmul]
FORWARD += [paged_attention, ragged_paged_attention]
DIFFERENTIABLE = [flash_attention, splash_attention, grouped_matmul]
BUILDERS = {
    **{build.__name__: build for build in FORWARD},
    **{f"vmap_{build.__name__}": batched(build) for build in FORWARD},
    **{f"grad_{build.__name__}": gradient(build) for build in DIFFERENTIABLE},
    **{f"vmap_grad_{build.__name__}": batched(gradient(build)) for build in DIFFERENTIABLE},
    "int8_paged_attention": functools.partial(paged_attention, quantised=True),
    "float8_ragged_paged_attention": lambda x: ragged_paged_attention(x, jnp.float8_e4m3fn),
}
CASES = [(name, dtype) for name in BUILDERS for dtype in ("float32", "bfloat16")]
CASES += [(name, "float16") for name in ("matmul", "grad_flash_attention", "splash_attention")]


@pytest.mark.parametrize(
    "mode, name, dtype", sampled([(mode, *case) for mode in ("cpu", "mosaic") for case in CASES], 4)
)
def test_values(mode, name, dtype):
    kernel, reference, args = BUILDERS[name](jnp.dtype(dtype))
    with pl.force_interpret(mode):
        actual = jax.jit(kernel)(*args)
    tolerance = 1e-4 if dtype == "float32" and "paged" not in name else 4e-2
    for result, wanted in zip(*map(jax.tree.leaves, (actual, jax.jit(reference)(*args)))):
        result, wanted = np.asarray(result, np.float32), np.asarray(wanted, np.float32)
        np.testing.assert_allclose(result, wanted, atol=tolerance * np.abs(wanted).max())


@pytest.mark.compilers
@pytest.mark.parametrize(
    "chip, name, dtype", sampled([(chip, *case) for chip in CHIPS for case in CASES], 3)
)
def test_compiles(chip, name, dtype):
    kernel, _, args = BUILDERS[name](jnp.dtype(dtype))
    compile_for(kernel, *args, chip=chip)
