"""Whole programs have the value that docs/semantics.md defines, or a chip refuses them directly.

To print program 17 as a script: `python -m tests.differential.programs.cases 17`.
"""

import collections
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from minipallas.core import errors
from tests.differential.programs import arrays, oracle
from tests.differential.programs.cases import DEPENDENCES, IMPORTS, program
from tests.differential.programs.expressions import LARGE, SHIFTS, SMALL, Arithmetic
from tests.differential.values import REFUSALS

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE, ALL, CHUNK = 40, 5000, 250
MOST_REFUSED = 0.25
CHECKED_EVERY = 10
QUICKLY = {"xla_backend_optimization_level": 0}


def expected_of(case):
    return oracle.evaluate(case.source, case.written_inputs)


def compare(case, expected, mode):
    names = {}
    exec(compile(IMPORTS + case.source, f"<program {case.number}>", "exec"), names)
    call = functools.partial(names["call"], interpret=mode)
    with jax.enable_x64(case.x64):
        actual = jax.block_until_ready(jax.jit(call, compiler_options=QUICKLY)(*names["args"]))
    for n, (got, want) in enumerate(zip(actual, expected, strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        wrong = np.argwhere((np.asarray(got) != want.data) & ~want.undefined)
        if len(wrong):
            at = tuple(wrong[0].tolist())
            raise AssertionError(
                f"{len(wrong)} elements of output {n} are wrong; "
                f"at {at} it holds {np.asarray(got)[at]}, not {want.data[at]}"
            )


def summary(error):
    """A simulator's error arrives inside JAX's, at the end of a traceback."""
    return f"{type(error).__name__}: {str(error).split('RuntimeError: minipallas.')[-1][:300]}"


def check(numbers):
    """Runs every program, so that one fault does not hide the next."""
    failures, refused = [], collections.defaultdict(list)
    for case in map(program, numbers):
        expected = expected_of(case)
        for mode in [*REFUSALS, *["checked"] * (case.number % CHECKED_EVERY == 0)]:
            allowed = REFUSALS.get(mode, ()) + ((errors.HazardError,) if mode == "mosaic" else ())
            try:
                compare(case, expected, mode)
            except allowed as error:
                assert error.remedy
                refused[mode].append(case.number)
            except Exception as error:
                problem = summary(error)
                failures.append((case, f"program {case.number}, interpret={mode!r}: {problem}"))
        if case.number % 25 == 24:
            jax.clear_caches()
    if failures:
        shortest = min((case for case, _ in failures), key=lambda case: len(case.source))
        pytest.fail("\n".join([*(text for _, text in failures), "", str(shortest)]), pytrace=False)
    for mode, refusals in refused.items():
        assert len(refusals) <= MOST_REFUSED * len(numbers), f"{mode} refuses {refusals}"


def test_generated_programs():
    """The first programs, and any more that it takes to have each dependence between steps."""
    firsts = [next(n for n in range(ALL) if kind in program(n).features) for kind in DEPENDENCES]
    check(sorted({*range(SAMPLE), *firsts}))


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", range(0, ALL, CHUNK))
def test_many_generated_programs(start):
    check(range(start, start + CHUNK))


def test_most_results_are_wholly_defined():
    results = [expected_of(program(number)) for number in range(SAMPLE)]
    whole = [not any(output.undefined.any() for output in outputs) for outputs in results]
    assert sum(whole) >= 0.9 * SAMPLE


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("count", [25, pytest.param(600, marks=pytest.mark.exhaustive)])
def test_oracle_does_arithmetic_as_jax_does(count, x64):
    rng = random.Random(count)
    x, y = np.meshgrid(*[np.array(SMALL + LARGE + SHIFTS, np.int32)] * 2)
    arithmetic = Arithmetic(rng, lambda: rng.choice("xy"), x64)
    for _ in range(count):
        source = f"lambda x, y: {arithmetic.value(3)}"
        ours = eval(source, dict(np=np, jnp=arrays.jnp, lax=arrays.lax))
        with jax.enable_x64(x64):
            theirs = jax.jit(eval(source, dict(np=np, jnp=jnp, lax=lax)))(x, y)
        result = ours(arrays.Array(x), arrays.Array(y)).data
        np.testing.assert_array_equal(result, theirs, err_msg=source, strict=True)
