"""Ops that compute: reductions, the matrix unit, conversions, random bits and logging."""

from __future__ import annotations

import json
import re
import string
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...core import errors
from ...lowering import simulation as sim
from ...lowering.simulation.arith import elementwise, maximum, minimum, saturate, unchanged
from ...lowering.simulation.math import in_float64
from ...lowering.simulation.parsing import element_dtype
from .buffers import join, split

HANDLERS = sim.HandlerTable()

_ORDERED_AND_UNEQUAL = 6

HANDLERS["tpu.reciprocal"] = in_float64(np.reciprocal)
HANDLERS["tpu.logistic"] = in_float64(lambda x: 1 / (1 + np.exp(-x)))
HANDLERS["tpu.weird"] = elementwise(lambda x: ~np.isfinite(x), sim.widened, unchanged)


def _enumerator(attribute: str) -> str:
    """The word inside an attribute, such as "add" in `#vector.kind<add>`."""
    return attribute.partition("<")[2].rstrip(">")


def _exact(data: np.ndarray) -> np.ndarray:
    return (
        data.astype(np.float64) if sim.is_float(data.dtype) else sim.signed(data).astype(np.int64)
    )


def _narrowed(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return sim.rounded(data, dtype) if sim.is_float(dtype) else sim.wrap(data, dtype)


def _reduced_poison(value: sim.Tensor, axes: Any) -> np.ndarray | None:
    return None if value.poison is None else np.asarray(value.poison.max(axis=axes))


@HANDLERS.handles("arith.cmpf")
def _compare_floats(op: sim.Op, program: sim.Program) -> sim.Step:
    """A TPU has one `!=`, which is true of NaN, and upstream spells it as the ordered one."""
    if op.attributes["predicate"] == _ORDERED_AND_UNEQUAL:
        return elementwise(np.not_equal, sim.widened, unchanged)(op, program)
    return sim.STANDARD_HANDLERS[op.name](op, program)


@HANDLERS.handles("arith.fptosi", "arith.fptoui")
def _float_to_integer(op: sim.Op, program: sim.Program) -> sim.Step:
    """The chip defines what MLIR leaves open: it saturates, and takes NaN for infinity."""

    def convert(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return saturate(np.where(np.isnan(data), np.inf, data), dtype, op.name == "arith.fptosi")[0]

    return elementwise(unchanged, sim.widened, convert)(op, program)


def _as_the_chip_narrows(data: np.ndarray) -> np.ndarray:
    """Before it rounds a float32, the chip makes a subnormal one zero, and all NaNs the same."""
    is_subnormal = np.abs(data) < np.finfo(np.float32).tiny
    flushed = np.where(is_subnormal, np.copysign(np.float32(0), data), data)
    return np.where(np.isnan(data), np.float32(np.nan), flushed)


@HANDLERS.handles("arith.truncf")
def _narrow_float(op: sim.Op, program: sim.Program) -> sim.Step:
    rounding = sim.STANDARD_HANDLERS[op.name](op, program)

    def step(frame: sim.Frame, value: sim.Tensor) -> Any:
        return rounding(
            frame, sim.Tensor(_as_the_chip_narrows(sim.widened(value.data)), value.poison)
        )

    return step


def _greatest(data: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """A float maximum in which +0 beats -0."""
    result = data.max(axes)
    has_positive_zero = ((data == 0) & ~np.signbit(data)).any(axes)
    return np.where((result == 0) & has_positive_zero, 0.0, result)


# For each kind: how to read the elements, reduce them, and combine that with the accumulator.
_REDUCTIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    "add": (_exact, np.sum, np.add),
    "mul": (_exact, np.prod, np.multiply),
    "maxsi": (_exact, np.max, np.maximum),
    "minsi": (_exact, np.min, np.minimum),
    "maxui": (sim.unsigned, np.max, np.maximum),
    "minui": (sim.unsigned, np.min, np.minimum),
    "maximumf": (_exact, _greatest, maximum),
    "minimumf": (_exact, lambda data, axes: -_greatest(-data, axes), minimum),
}


@HANDLERS.handles("vector.multi_reduction")
def _reduce(op: sim.Op, program: sim.Program) -> sim.Step:
    kind, axes = _enumerator(op.attributes["kind"]), op.attributes["reduction_dims"]
    if kind not in _REDUCTIONS:
        raise program.gap(op, f"of the kind {kind}")
    read, reduce, combine = _REDUCTIONS[kind]

    def step(frame: sim.Frame, value: sim.Tensor, initial: sim.Tensor) -> sim.Tensor:
        total = combine(reduce(read(value.data), axes), read(initial.data))
        poison = sim.merge_poison(_reduced_poison(value, axes), initial.poison)
        return sim.Tensor(_narrowed(total, op.type.dtype), poison)

    return step


@HANDLERS.handles("tpu.reduce_index")
def _reduce_index(op: sim.Op, program: sim.Program) -> sim.Step:
    find = np.argmax if _enumerator(op.attributes["kind"]) == "arg_max" else np.argmin
    axis = op.attributes["axis"]

    def step(frame: sim.Frame, value: sim.Tensor) -> sim.Tensor:
        index = sim.wrap(find(_exact(value.data), axis), op.type.dtype)
        found = sim.Tensor(index, _reduced_poison(value, axis))
        return found.rearrange(lambda array: array.reshape(op.type.shape))

    return step


def _subscripts(op: sim.Op) -> tuple[str, str, str]:
    """A matmul's dimension numbers as einsum subscripts."""
    if "dimension_numbers" not in op.attributes:
        lhs = "km" if op.attributes.get("transpose_lhs") else "mk"
        return lhs, "nk" if op.attributes.get("transpose_rhs") else "kn", "mn"
    lists = json.loads(f"[{_enumerator(op.attributes['dimension_numbers'])}]")
    lhs_summed, rhs_summed, _, _, order, lhs_batch, rhs_batch = lists
    lhs_rank, rhs_rank = (len(type_.shape) for type_ in op.operand_types[:2])
    names = [list(string.ascii_lowercase[:lhs_rank]), list(string.ascii_uppercase[:rhs_rank])]
    for left, right in zip(lhs_summed + lhs_batch, rhs_summed + rhs_batch, strict=True):
        names[1][right] = names[0][left]
    out = [names[side][axis] for side, axis in zip(order[::2], order[1::2], strict=True)]
    return "".join(names[0]), "".join(names[1]), "".join(out)


@HANDLERS.handles("tpu.matmul")
def _matmul(op: sim.Op, program: sim.Program) -> sim.Step:
    lhs_axes, rhs_axes, out_axes = _subscripts(op)

    def spread(value: sim.Tensor, axes: str) -> np.ndarray | None:
        """Poison reaches every sum that its element is a term of."""
        poison = _reduced_poison(value, tuple(i for i, a in enumerate(axes) if a not in out_axes))
        if poison is None:
            return None
        kept = "".join(a for a in axes if a in out_axes)
        poison = np.einsum(f"{kept}->{''.join(a for a in out_axes if a in kept)}", poison)
        return np.expand_dims(poison, tuple(i for i, a in enumerate(out_axes) if a not in kept))

    def step(frame: sim.Frame, lhs: sim.Tensor, rhs: sim.Tensor, acc: sim.Tensor) -> sim.Tensor:
        # Sums of products of the matrix unit's integers are exact in float64, which is far faster.
        factors = (_exact(value.data).astype(np.float64) for value in (lhs, rhs))
        product = np.einsum(f"{lhs_axes},{rhs_axes}->{out_axes}", *factors, optimize=True)
        initial = _exact(acc.data)
        total = _narrowed(product.astype(initial.dtype) + initial, op.type.dtype)
        poison = sim.merge_poison(spread(lhs, lhs_axes), spread(rhs, rhs_axes), acc.poison)
        return sim.Tensor(total, poison)

    return step


@HANDLERS.handles("tpu.pack_elementwise")
def _pack(op: sim.Op, program: sim.Program) -> sim.Step:
    packed = element_dtype(op.attributes["target_type"])
    read = _as_the_chip_narrows if sim.is_float(packed) else unchanged

    def step(frame: sim.Frame, *sources: sim.Tensor) -> sim.Tensor:
        narrow = [
            sim.Tensor(sim.unsigned(_narrowed(read(x.data), packed)), x.poison) for x in sources
        ]
        return join(sim.Tensor.combine(lambda xs: np.stack(xs, -1), narrow), op.type.dtype)

    return step


@HANDLERS.handles("tpu.unpack_elementwise")
def _unpack(op: sim.Op, program: sim.Program) -> sim.Step:
    packed, index = element_dtype(op.attributes["source_type"]), op.attributes["index"]

    def step(frame: sim.Frame, value: sim.Tensor) -> sim.Tensor:
        piece = split(value, sim.bit_width(packed)).data[..., index].view(packed)
        return sim.Tensor(_narrowed(_exact(piece), op.type.dtype), value.poison)

    return step


@HANDLERS.handles("tpu.stochastic_convert")
def _round_stochastically(op: sim.Op, program: sim.Program) -> sim.Step:
    if not sim.is_float(op.type.dtype):
        raise program.gap(op, "to an integer")
    dropped = np.uint32(2 ** (23 - jnp.finfo(op.type.dtype).nmant) - 1)

    def dither(x: np.ndarray, random: np.ndarray) -> np.ndarray:
        bits = (sim.unsigned(x) + (sim.unsigned(random) & dropped)) & ~dropped
        return np.where(np.isfinite(x), np.asarray(bits).view(np.float32), x)

    return elementwise(dither, unchanged, sim.rounded)(op, program)


@HANDLERS.handles("tpu.prng_set_seed_32")
def _seed(op: sim.Op, program: sim.Program) -> sim.Step:
    def step(frame: sim.Frame, *seeds: sim.Tensor) -> None:
        words = [program.integer(seed, op, "a seed") % 2**32 for seed in seeds]
        frame.state.random = np.random.default_rng(words)

    return step


@HANDLERS.handles("tpu.prng_random_bits")
def _random_bits(op: sim.Op, program: sim.Program) -> sim.Step:
    def step(frame: sim.Frame) -> sim.Tensor:
        return sim.Tensor(frame.state.random.integers(-(2**31), 2**31, op.type.shape, np.int32))

    return step


@HANDLERS.handles("tpu.assume_multiple")
def _assume_multiple(op: sim.Op, program: sim.Program) -> sim.Step:
    multiple = op.attributes["multiple"]

    def step(frame: sim.Frame, value: sim.Tensor) -> sim.Tensor:
        if ((value.data % multiple != 0) & (value.codes == 0)).any():
            detail = f"{value.data} is not a multiple of {multiple}"
            raise errors.FailedCheckError(check="multiple_of", detail=detail, location=op.location)
        return value

    return step


@HANDLERS.handles("tpu.log")
def _log(op: sim.Op, program: sim.Program) -> sim.Step:
    tag = op.attributes["tag"]

    def step(frame: sim.Frame, *values: sim.Tensor) -> None:
        def field(match: re.Match[str]) -> str:
            data = values[int(match[2])].data
            return str(sim.unsigned(data) if match[1] == "u" else data)

        if op.attributes.get("formatted"):
            print(re.sub(r"\$([a-z]?)(\d+)", field, tag), flush=True)
        else:
            print(tag, *(value.data for value in values), flush=True)

    return step


@HANDLERS.handles("tpu.trace_start", "tpu.trace_stop", "tpu.trace_value", "tpu.delay")
def _about_time(op: sim.Op, program: sim.Program) -> sim.Step:
    return lambda frame, *operands: None
