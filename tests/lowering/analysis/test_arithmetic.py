"""Integer ops and their bounds, against plain JAX and against every pair of narrow operands."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from minipallas.lowering.analysis import intervals
from minipallas.lowering.analysis.arithmetic import BOOL, OPS, IntType, compute, int_type
from tests.lowering.analysis import reference

COMPARISONS = "eq ne lt le gt ge".split()
ARITY = {**dict.fromkeys(["neg", "not", "abs", "sign"], 1), "clamp": 3, "select_n": 3}
ON_BOOLS = [*COMPARISONS, *"and or xor not max min select_n".split()]


def numbers_of(bits, signed, few):
    if bits <= (4 if few else 8):
        return [reference.wrap(n, bits, signed) for n in range(2**bits)]
    centres = (0, bits, 2 ** (bits // 2), 2 ** (bits - 1))
    near = {sign * (centre + step) for centre in centres for step in (-1, 0, 1) for sign in (1, -1)}
    return sorted({reference.wrap(n, bits, signed) for n in near})


def in_jax(name, *arrays):
    if name == "select_n":
        return lax.select_n(arrays[0].astype(bool), *arrays[1:])
    if name == "abs":  # JAX has none for four bits.
        return lax.abs(arrays[0].astype(np.int64)).astype(arrays[0].dtype)
    return getattr(lax, f"bitwise_{name}" if name in ("and", "or", "xor", "not") else name)(*arrays)


@pytest.mark.quick
@pytest.mark.parametrize(
    "dtype", ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (4, 8, 32, 64))]
)
def test_compute_is_what_jax_computes(dtype):
    dtype = jnp.dtype(dtype)
    bits, signed = reference.width(dtype)
    assert int_type(dtype) == (bits, signed)
    cases = {}
    for name in ON_BOOLS if bits == 1 else sorted(OPS - (set() if signed else {"abs"})):
        arity = ARITY.get(name, 2)
        columns = [numbers_of(bits, signed, arity > 2)] * arity
        if name == "select_n":
            columns[0] = [0, 1]
        cases[name] = np.array(list(itertools.product(*columns)), object).T
    with jax.enable_x64():
        every_op = jax.jit(lambda given: {name: in_jax(name, *x) for name, x in given.items()})
        found = every_op({name: np.array(x.tolist(), dtype) for name, x in cases.items()})
    for name, operands in cases.items():
        expected = list(map(int, np.asarray(found[name]).tolist()))
        type_ = BOOL if name in COMPARISONS else IntType(bits, signed)
        assert compute(name, operands, type_).tolist() == expected, name
        if bits <= 32:
            assert compute(name, operands.astype(np.int64), type_).tolist() == expected, name
        for row, value in list(zip(operands.T, expected))[:: 1 + len(expected) // 3000]:
            assert compute(name, row, type_) == value, (name, row)
            assert reference.scalar(name, row, *type_) == value, (name, row)
        # Any operand may be an int while the others are arrays.
        for position, column in enumerate(operands if len(operands) > 1 else ()):
            for number in {column.min(), column.max(), 0}:
                chosen = column == number
                mixed = list(operands[:, chosen].astype(object if bits > 32 else np.int64))
                mixed[position] = number
                given = np.broadcast_to(compute(name, mixed, type_), chosen.sum())
                assert given.tolist() == np.array(expected, object)[chosen].tolist(), name


def ranges_in(numbers):
    return list(itertools.combinations_with_replacement(sorted(numbers), 2))


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 3, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_bounds_hold_every_result(bits, signed):
    numbers = sorted(numbers_of(bits, signed, False))
    for name in sorted(OPS):
        arity, type_ = ARITY.get(name, 2), BOOL if name in COMPARISONS else IntType(bits, signed)
        if arity == 3 and bits > 2:
            continue
        rows = itertools.product(numbers, repeat=arity)
        table = np.reshape([reference.scalar(name, x, *type_) for x in rows], [2**bits] * arity)
        exact = total = 0
        for operands in itertools.product(ranges_in(numbers), repeat=arity):
            part = table[tuple(slice(a - numbers[0], b + 1 - numbers[0]) for a, b in operands)]
            found, truth = intervals.transfer(name, operands, type_), (part.min(), part.max())
            assert found[0] <= truth[0] and truth[1] <= found[1], (name, operands)
            assert type_.holds(found), (name, operands)
            exact, total = exact + (found == truth), total + 1
        assert exact > total / 10, name


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_wrapped_bounds_are_the_tightest(bits, signed):
    for low, high in ranges_in(range(-35, 36)):
        stored = [reference.wrap(n, bits, signed) for n in range(low, high + 1)]
        assert intervals.wrapped((low, high), IntType(bits, signed)) == (min(stored), max(stored))


@pytest.mark.parametrize("factor", [-5, -2, -1, 1, 2, 3, 16])
def test_unscaled_bounds_are_exact(factor):
    for low, high in itertools.product(range(-17, 18), repeat=2):
        first, last = intervals.unscaled((low, high), factor)
        assert [*range(first, last + 1)] == [n for n in range(-17, 18) if low <= n * factor <= high]
