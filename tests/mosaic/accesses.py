"""Random loads and stores: every kind of index, aligned or not, masked or not, at every width."""

import dataclasses
import random

import jax.numpy as jnp
import numpy as np

import minipallas as pl
from minipallas import tpu as pltpu
from minipallas.core.language import access
from tests.differential.values import edge_values
from tests.mosaic.harness import CHIPS, EMULATING, SMEM, Trial

DTYPES = "float32 float32 int32 bool bfloat16 float16 int8 float8_e5m2 int4 int64".split()
SHAPES = [(13,), (300,), (2048,), (5, 13), (64, 128), (3, 256), (70, 200), (128, 384)]
SHAPES += [(3, 9, 40), (2, 32, 256), (2, 3, 16, 128)]
SMALL_SHAPES = [(13,), (3, 5), (2, 2, 3)]


@dataclasses.dataclass(frozen=True)
class Term:
    """One axis of an index. A traced start is `scale` times a number that the kernel reads."""

    kind: str
    start: int
    size: int
    stride: int = 1
    scale: int = 0

    def in_kernel(self, number):
        start = number * self.scale if self.scale else self.start
        if self.kind == "array":
            return start + jnp.arange(self.size, dtype=np.int32)[::-1]
        return start if self.kind == "point" else pl.ds(start, self.size, self.stride)

    @property
    def positions(self):
        steps = self.start + np.arange(self.size) * self.stride
        return steps[::-1] if self.kind == "array" else steps


def _term(rng, extent, may_leave, may_gather):
    kind = rng.choice(
        ["whole", "whole", "point", "range", "range", "range"] + ["array"] * may_gather
    )
    if kind == "whole":
        return Term("range", 0, extent)
    stride = rng.choice([1, 1, 1, 2, 3]) if kind == "range" else 1
    most = (extent - 1) // stride + 1
    size = 1 if kind == "point" else min(rng.choice([1, 3, 8, 16, 128, 130]), most)
    size = min(size, 8) if kind == "array" else size
    scale = rng.choice([0, 1, 1, 8, 128])
    room = extent - 1 if may_leave else extent - (size - 1) * stride - 1
    return Term(kind, rng.randint(0, room) // max(scale, 1) * max(scale, 1), size, stride, scale)


@dataclasses.dataclass(frozen=True)
class Access:
    kind: str
    dtype: str
    shape: tuple
    terms: tuple
    masked: bool
    in_smem: bool
    chip: str

    def __str__(self):
        index = ",".join(f"{t.kind[0]}{t.start}+{t.size}:{t.stride}x{t.scale}" for t in self.terms)
        words = [self.kind, "masked" * self.masked, "smem" * self.in_smem, self.dtype, self.chip]
        return f"{'-'.join(filter(None, words))}[{index}]"

    def trial(self):
        dtype, terms = jnp.dtype(self.dtype), self.terms
        grid = np.ix_(*(term.positions for term in terms))
        shape = tuple(term.size for term in terms if term.kind != "point")
        inside = np.ones([term.size for term in terms], bool)
        for positions, extent in zip(grid, self.shape):
            inside &= positions < extent
        mask = inside.reshape(shape) & (edge_values(np.dtype(bool), shape) | (not self.masked))
        numbers = np.int32([term.start // max(term.scale, 1) for term in terms])
        args = [numbers, edge_values(dtype, self.shape, 1), edge_values(dtype, shape, 2), mask]

        def kernel(numbers, x, value, mask, out):
            index = tuple(term.in_kernel(numbers[i]) for i, term in enumerate(terms))
            chosen = mask[...] if self.masked else None
            if self.kind == "load":
                out[...] = access.load(x, index, mask=chosen, other=value[...])
            else:
                out[...] = x[...]
                access.store(out, index, value[...], mask=chosen)

        def reference(numbers, x, value, mask):
            merged = x.at[grid].get(mode="clip").reshape(shape)
            if self.kind == "load":
                return jnp.where(mask, merged, value)
            return x.at[grid].set(jnp.where(mask, value, merged).reshape(inside.shape), mode="drop")

        spec, vmem = (pl.BlockSpec(memory_space=s) for s in (pltpu.SMEM, pltpu.VMEM))
        spec = spec if self.in_smem else vmem
        options = dict(in_specs=[SMEM, spec, vmem, vmem], out_specs=[spec])
        if self.dtype == "int64":
            options["compiler_params"] = EMULATING
        return Trial(kernel, reference, args, options=options)


def _draw(rng):
    in_smem, masked = rng.random() < 0.1, rng.random() < 0.3
    shape = rng.choice(SMALL_SHAPES if in_smem else SHAPES)
    # With a point beside it, NumPy would move an array's axis.
    gathered = rng.randrange(len(shape)) if rng.random() < 0.3 and np.prod(shape) < 2000 else None
    terms = [_term(rng, extent, masked, axis == gathered) for axis, extent in enumerate(shape)]
    if any(term.kind == "array" for term in terms):
        terms = [dataclasses.replace(t, kind=t.kind.replace("point", "range")) for t in terms]
    kind, dtype, chip = map(rng.choice, (["load", "store"], DTYPES, CHIPS))
    return Access(kind, dtype, shape, tuple(terms), masked, in_smem, chip)


def sample(count, seed):
    rng = random.Random(seed)
    return [_draw(rng) for _ in range(count)]
