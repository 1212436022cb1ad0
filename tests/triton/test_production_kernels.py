"""The Triton kernels that JAX shipped up to 0.11, unmodified, against their own references."""

import functools
import importlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minipallas.tools.install import installed
from tests.helpers import sampled

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TOLERANCES = {"float32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}  # TF32 decides the first.


@functools.cache
def shipped(name):
    with installed(), warnings.catch_warnings(action="ignore"):
        try:
            return importlib.import_module(f"jax.experimental.pallas.ops.gpu.{name}")
        except ModuleNotFoundError:
            pytest.skip("this JAX ships no Triton kernels")


def normal(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def attention(dtype, head_size, causal):
    module = shipped("attention")
    segments = np.int32([[0] * 20 + [1] * 44]) if causal else None
    options = dict(segment_ids=segments, causal=causal, sm_scale=head_size**-0.5)
    blocks = module.BlockSizes(32, 16, 16, 32, 32, 16)
    kernel = functools.partial(module.mha, block_sizes=blocks, **options)
    args = normal(dtype, *[(1, 64, 2, head_size)] * 3)
    return kernel, functools.partial(module.mha_reference, **options), args


def norm(name, dtype, width):
    module = shipped(name)
    args = normal(dtype, (2, 5, width), (width,), (width,))
    return getattr(module, name), getattr(module, f"{name}_reference"), args


def softmax(dtype, *shape):
    return shipped("softmax").softmax, jax.nn.softmax, normal(dtype, shape)


def decode(name, dtype, heads):
    module = shipped("decode_attention")
    keys = (2, 128, *[2] * (name == "gqa"), 32)
    options = dict(start_idx=np.int32([0, 40]), kv_seq_len=np.int32([97, 128]), sm_scale=0.2)
    kernel = functools.partial(getattr(module, name), block_k=32, k_splits=2, **options)
    reference = functools.partial(getattr(module, f"{name}_reference"), **options)
    return kernel, reference, normal(dtype, (2, heads, 32), keys, keys)


def paged(dtype, heads):
    module = shipped("paged_attention")
    table, lengths = np.int32([[5, 0, 3, 6], [1, 7, 2, 4]]), np.int32([64, 19])

    def kernel(q, k, v, interpret):
        options = dict(pages_per_compute_block=2, k_splits=2, interpret=interpret)
        return module.paged_attention(q / 4, k, v, table, lengths, **options)

    def reference(q, k, v):
        k, v = (x[:, table].reshape(2, 2, 64, 32).transpose(1, 2, 0, 3) for x in (k, v))
        return module.paged_attention_reference(q / 4, k, v, lengths)

    return kernel, reference, normal(dtype, (2, heads, 32), *[(2, 8, 16, 32)] * 2)


def gradient(fn):
    return jax.grad(lambda *args: jnp.sin(fn(*args).astype(np.float32)).sum(), (0, 1, 2))


def over_two(fn):
    """`vmap` of the first argument alone, along its second axis."""
    return lambda x, *rest: jax.vmap(lambda x: fn(x, *rest), 1)(jnp.stack([x, -x], 1))


TRANSFORMS = {
    "plain": lambda fn: fn,
    "vmap": over_two,
    "grad": gradient,
    "vmap of grad": lambda fn: over_two(gradient(fn)),
}
DIFFERENTIABLE = {
    "attention": lambda dtype: attention(dtype, 32, causal=False),
    "causal attention": lambda dtype: attention(dtype, 24, causal=True),
    "layer norm": lambda dtype: norm("layer_norm", dtype, 192),
    "rms norm": lambda dtype: norm("rms_norm", dtype, 33),
}
KERNELS = DIFFERENTIABLE | {
    "softmax": lambda dtype: softmax(dtype, 3, 2, 125),
    "softmax of a vector": lambda dtype: softmax(dtype, 1),
    "multi-query decoding": lambda dtype: decode("mqa", dtype, 20),
    "grouped decoding": lambda dtype: decode("gqa", dtype, 6),
    "paged attention": lambda dtype: paged(dtype, 6),
}
CASES = [
    (name, dtype, transform)
    for name in KERNELS
    for dtype in TOLERANCES
    for transform in TRANSFORMS
    if name in DIFFERENTIABLE or "grad" not in transform
]


def check(run, name, dtype, transform):
    kernel, reference, args = KERNELS[name](dtype)
    apply = TRANSFORMS[transform]
    actual = run(lambda interpret: apply(functools.partial(kernel, interpret=interpret)), *args)
    expected = jax.jit(apply(reference))(*(x.astype(np.float32) for x in args))
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        error = np.abs(got.astype(np.float32) - wanted).max()
        assert error <= TOLERANCES[dtype] * max(np.abs(wanted).max(), 1)


@pytest.mark.quick
@pytest.mark.parametrize(("name", "dtype", "transform"), sampled(CASES, 3))
def test_on_triton(run, name, dtype, transform):
    check(run, name, dtype, transform)


@pytest.mark.parametrize(("name", "dtype", "transform"), sampled(CASES, 3))
def test_on_the_cpu(name, dtype, transform):
    check(lambda build, *args: jax.jit(build(True))(*args), name, dtype, transform)
