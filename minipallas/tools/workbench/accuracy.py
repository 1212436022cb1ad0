"""How far a result is from the true one, in ULPs, and the inputs at which to look."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...core.dtypes import is_float
from ...lowering.ir import Trait, is_64_bit, names_with
from ...lowering.table import SEVERAL_OPS
from . import probes
from .conditioning import SUMS, error_scales
from .probes import Probe

Arrays = list[np.ndarray]
_IN_ANY_ORDER = (*SUMS, "reduce_prod", "cumprod")
# Their operands are kept within these sizes, so that no order overflows.
_MODEST_SIZES = 1e-4, 1e4
_WIDEST_DRAW = 1e30  # Limits may be infinite.
# These do not round. The first ones also have a sign for a result of 0.
_SIGNED = ("neg", "abs", "sign", "floor", "ceil", "round")
_EXACT = (
    *_SIGNED,
    "max",
    "min",
    "clamp",
    "select_n",
    "reduce_max",
    "reduce_min",
    "cummax",
    "cummin",
)
_PER_BINADE, _MOST_CROSSINGS, _NEIGHBOURS = 4, 128, 6


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """`limits` are those of the inputs to try."""

    ulps: float | None = None
    atol: float = 0
    limits: tuple[float, float] | None = None

    def ulps_for(self, op: str, dtype: np.dtype) -> float:
        if self.ulps is not None:
            return self.ulps
        return 0 if op in _EXACT else 2 if dtype.itemsize < 4 else 32

    def holds(self, array: np.ndarray) -> np.ndarray:
        """Where an input is within the limits."""
        if self.limits is None or array.dtype == np.bool_:
            return np.ones(array.shape, bool)
        return (array.astype(float) >= self.limits[0]) & (array.astype(float) <= self.limits[1])


@dataclasses.dataclass(frozen=True)
class Error:
    """The error of one element. `inputs` are its operands, if it has just one of each.

    Attributes:
        is_allowed: whether it is within the tolerance of the true value, or of plain JAX's.
        is_excused: whether it is allowed only because plain JAX has it too.
    """

    ulps: float
    dtype: np.dtype
    inputs: tuple[Any, ...]
    actual: Any
    true: Any
    is_allowed: bool
    is_excused: bool = False

    def __str__(self) -> str:
        given = ", ".join(f"{name} = {x!s}" for name, x in zip("xyz", self.inputs))
        place = f" at {given}" if given and self.ulps else ""
        return f"{self.ulps:.3g} ULPs in {self.dtype}{place}" + (
            ", as in plain JAX" if self.is_excused else ""
        )

    def to_json(self) -> dict[str, Any]:
        ulps = self.ulps if np.isfinite(self.ulps) else "inf"
        return {"ulps": ulps, "dtype": str(self.dtype), "inputs": list(map(str, self.inputs))}


def worst(errors: Sequence[Error]) -> Error:
    return max(errors, key=lambda error: (not error.is_allowed, error.ulps))


def true_ulps(actual: np.ndarray, true: np.ndarray, scale: np.ndarray | None = None) -> np.ndarray:
    """The error, in the spacing of `actual`'s dtype at `scale`, or else at the true value.

    Infinity is the number after the largest. Where XLA flushes subnormal numbers, they are all 0.
    """
    info, wide = jnp.finfo(actual.dtype), np.longdouble
    least, beyond = wide(info.smallest_normal), wide(2) ** info.maxexp
    with np.errstate(all="ignore"):
        got, wanted = (np.clip(x.astype(wide), -beyond, beyond) for x in (_plain(actual), true))
        size = np.maximum(np.abs(wanted if scale is None else scale.astype(wide)), least)
        spacing = np.ldexp(wide(info.eps), np.frexp(np.minimum(size, wide(info.max)))[1] - 1)
        distance = np.abs(got - wanted) / spacing
        if info.nexp >= 8:
            distance = np.where(np.maximum(np.abs(got), np.abs(wanted)) <= least, 0, distance)
        nans = np.isnan(got), np.isnan(wanted)
        return np.where(nans[0] | nans[1], np.where(nans[0] & nans[1], 0, np.inf), distance).astype(
            float
        )


def _plain(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # Of a signalling NaN.
        return array.astype(np.float64, copy=False)


class Judge:
    """Holds the results of one probe of `op` against the true ones."""

    def __init__(self, op: str, probe: Probe, tolerance: Tolerance) -> None:
        self._op, self._probe, self._tolerance = op, probe, tolerance
        exact = {"xla_allow_excess_precision": False}
        self._jitted = jax.jit(lambda *xs: jax.tree.leaves(probe.fn(*xs)), compiler_options=exact)
        self._scales = jax.jit(functools.partial(error_scales, probe.fn))

    @property
    def is_pointwise(self) -> bool:
        return self._op == SEVERAL_OPS or self._op in names_with(Trait.ELEMENTWISE)

    def plain(self, inputs: Arrays) -> Arrays:
        """What JAX gives in the same dtype."""
        with jax.enable_x64(is_64_bit(inputs[0].dtype)):
            return list(map(np.asarray, self._jitted(*inputs)))

    def _true(self, inputs: Arrays, plain: Arrays) -> Arrays:
        """The true results: in float64, or for float64 in NumPy's long double where possible."""
        dtype = inputs[0].dtype
        keeps_dtype = all(x.dtype == dtype for x in plain)
        is_bound = self._op in names_with(Trait.FORMAT_BOUND) and self._op != "dot_general"
        if not (is_float(dtype) and keeps_dtype) or is_bound:
            return plain
        if dtype == np.float64:
            function = _LONG_FUNCTIONS.get(self._op)
            with np.errstate(all="ignore"):
                return [function(*(x.astype(np.longdouble) for x in inputs))] if function else plain
        return self.plain(list(map(_plain, inputs)))

    def error(self, inputs: Arrays, actual: Arrays) -> Error:
        """The worst of any element."""
        plain = self.plain(inputs)
        true = self._true(inputs, plain)
        scales: Sequence[Any] = [None] * len(plain)
        if self._op in SUMS and is_float(inputs[0].dtype):
            scales = self._true(list(map(np.abs, inputs)), plain)
        elif self._op == SEVERAL_OPS and all(is_float(x.dtype) for x in (*inputs, *plain)):
            with jax.enable_x64():
                found = self._scales(*map(_plain, inputs))
            scales = [None if x is None else np.asarray(x) for x in found]
        return worst([self._error_in(inputs, *each) for each in zip(actual, plain, true, scales)])

    def _error_in(
        self, inputs: Arrays, actual: np.ndarray, plain: np.ndarray, true: np.ndarray, scale: Any
    ) -> Error:
        if not actual.size:
            return Error(0, actual.dtype, (), None, None, True)
        if is_float(actual.dtype):
            true = true if true.dtype == np.longdouble else _plain(true)
            ulps = self._float_ulps(actual, true, scale)
            is_near = ulps <= self._tolerance.ulps_for(self._op, actual.dtype)
            is_allowed = is_near | (self._float_ulps(actual, _plain(plain), scale) == 0)
        else:
            ulps = probes.ulps(actual, plain)
            is_near = is_allowed = ulps == 0
        counted = ulps if is_allowed.all() else np.where(is_allowed, -1, ulps)
        at = np.unravel_index(counted.argmax(), ulps.shape)
        has_own = self.is_pointwise and all(x.shape == actual.shape for x in inputs)
        own = tuple(x[at] for x in inputs) if has_own else ()
        verdict = bool(is_allowed[at]), bool(is_allowed[at] and not is_near[at])
        return Error(float(ulps[at]), actual.dtype, own, actual[at], true[at], *verdict)

    def _float_ulps(self, actual: np.ndarray, true: np.ndarray, scale: Any) -> np.ndarray:
        """Within `atol` there are none. A zero of the wrong sign is one, where that is defined."""
        ulps, got = true_ulps(actual, true, scale), _plain(actual)
        if self._op in _SIGNED:
            ulps = np.where((got == true) & (np.signbit(got) != np.signbit(true)), 1, ulps)
        with np.errstate(all="ignore"):
            return np.where(np.abs(got - true) < self._tolerance.atol, 0, ulps)

    # Inputs

    def admitted(self, inputs: Arrays) -> Arrays:
        """The inputs, with other values in place of those outside the limits.

        Where the order of a sum or a product is free, so is what happens at the largest numbers.
        """
        rng, found = np.random.default_rng(0), []
        for array in inputs:
            is_kept = self._tolerance.holds(array)
            if self._op in _IN_ANY_ORDER and is_float(array.dtype):
                size = np.abs(_plain(array))
                is_modest = (size > _MODEST_SIZES[0]) & (size < _MODEST_SIZES[1])
                is_kept &= ~np.isfinite(size) | (size == 0) | is_modest
            low, high = np.clip(self._tolerance.limits or (1, 2), -_WIDEST_DRAW, _WIDEST_DRAW)
            others = np.asarray(rng.uniform(low, high, array.shape)).astype(array.dtype)
            found.append(np.where(is_kept, array, others))
        return found

    def sweep(self, dtype: np.dtype, shape: tuple[int, ...]) -> list[Arrays]:
        """Inputs of this shape, from every binade. There are none unless it is pointwise.

        A function of one operand also gets those at which it changes sign, overflows or underflows.
        """
        if not (self.is_pointwise and (is_float(dtype) or jnp.issubdtype(dtype, jnp.integer))):
            return []
        rng, spread = np.random.default_rng(0), _spread if is_float(dtype) else _integers
        values = spread(dtype, self._tolerance.limits)
        values = values[self._tolerance.holds(values)]
        is_unary = self._probe.arity == 1 and self._op != SEVERAL_OPS
        if is_unary and is_float(dtype) and dtype.itemsize > 2:
            values = np.concatenate([values, self._crossings(values)])
            values = values[self._tolerance.holds(values)]
        size = int(np.prod(shape))
        count = -(-len(values) // size)
        columns = [values, *(rng.permutation(values) for _ in range(self._probe.arity - 1))]
        return [list(x) for x in zip(*(np.resize(column, (count, *shape)) for column in columns))]

    def _crossings(self, values: np.ndarray) -> np.ndarray:
        """The floats around each change of kind among the sorted `values`, by bisection."""
        info, bits = jnp.finfo(values.dtype), np.dtype(f"int{8 * values.itemsize}")

        def kind(x: np.ndarray) -> np.ndarray:
            y = self.plain([_plain(x)])[0].astype(np.float64)
            with np.errstate(all="ignore"):
                sizes = 1 + (np.abs(y) >= info.smallest_normal) + 2 * (np.abs(y) > info.max)
            return np.where(np.isnan(y), 0, np.where(y < 0, -sizes, sizes))

        changes = np.flatnonzero(
            np.diff(kind(values)) * (np.sign(values[1:]) == np.sign(values[:-1]))
        )
        changes = changes[np.argsort(np.abs(values[changes]))][:_MOST_CROSSINGS]
        if not len(changes):
            return values[:0]
        low, high = (np.resize(values[changes + n], _MOST_CROSSINGS).view(bits) for n in (0, 1))
        first = kind(low.view(values.dtype))
        for _ in range(info.nmant + 2):
            middle = low + (high - low) // 2
            is_same = kind(middle.view(values.dtype)) == first
            low, high = np.where(is_same, middle, low), np.where(is_same, high, middle)
        steps = np.concatenate([[0], *([2**n, -(2**n)] for n in range(0, 3 * _NEIGHBOURS, 3))])
        near = np.unique((low[:, None] + steps.astype(bits)).view(values.dtype))
        return near[np.abs(near) >= info.smallest_normal]


@functools.cache
def _spread(dtype: np.dtype, limits: tuple[float, float] | None) -> np.ndarray:
    """Sorted finite numbers: all of a narrow dtype, or some of each binade and of usual sizes."""
    info, rng = jnp.finfo(dtype), np.random.default_rng(0)
    if dtype.itemsize <= 2:
        numbers = _plain(np.arange(2**info.bits, dtype=f"uint{8 * dtype.itemsize}").view(dtype))
    else:
        fractions = 1 + rng.random((info.maxexp - info.minexp, _PER_BINADE))
        fractions[:, 0], fractions[:, 1] = 1, 2 - info.eps
        sizes = np.ldexp(fractions, np.arange(info.minexp, info.maxexp)[:, None]).ravel()
        low, high = np.clip(limits or (-100, 100), -_WIDEST_DRAW, _WIDEST_DRAW)
        usual = [rng.uniform(low, high, 1024), rng.uniform(-8, 8, 2048), rng.uniform(-1, 1, 1024)]
        numbers = np.concatenate([sizes, -sizes, [0, low, high], *usual])
    is_normal = (np.abs(numbers) >= info.smallest_normal) | (numbers == 0) | (info.nexp < 8)
    return np.unique(numbers[np.isfinite(numbers) & is_normal]).astype(dtype)


@functools.cache
def _integers(dtype: np.dtype, limits: tuple[float, float] | None) -> np.ndarray:
    """Powers of two with their neighbours, and random numbers of every width and both signs."""
    bits, rng = jnp.iinfo(dtype).bits, np.random.default_rng(0)
    powers = np.uint64(1) << np.arange(bits, dtype=np.uint64)
    shifts = rng.integers(64 - bits, 64, 3072, np.uint64)
    drawn = rng.integers(2**64, size=len(shifts), dtype=np.uint64) >> shifts
    sizes = np.concatenate([powers - 1, powers, powers + 1, drawn])
    low, high = np.clip(limits or (-100, 100), -(2**62), 2**62)
    usual = rng.uniform(low, high, 1024).astype(np.int64)
    return np.concatenate([sizes, -sizes, usual.view(np.uint64)]).astype(dtype)


_LONG_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{x: getattr(np, x) for x in "exp exp2 expm1 log log2 log1p sqrt cbrt".split()},
    **{x: getattr(np, x) for x in "sin cos tan sinh cosh tanh".split()},
    **{f"a{x}": getattr(np, f"arc{x}") for x in "sin cos tan tan2 sinh cosh tanh".split()},
    # These have no long double. The C library's are nearer than JAX's.
    **{x: np.vectorize(getattr(math, x), otypes=[np.float64]) for x in ("erf", "erfc")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
