"""Each op, at each dtype and rank and on each chip, compiles and simulates to JAX's value."""

import pytest

from tests.mosaic import accesses, cells
from tests.mosaic.harness import CHIPS

SAMPLE = [*cells.sample(80, seed=0), *accesses.sample(24, seed=0)]
SAMPLE += [cell for n, chip in enumerate(CHIPS) for cell in list(cells.of_the_matrix(chip))[n::70]]
CASES = [
    pytest.param(case, id=str(case), marks=[pytest.mark.quick] * (number % 5 == 0))
    for number, case in enumerate(SAMPLE)
]


@pytest.mark.parametrize("case", CASES[::2])
def test_simulated(case):
    case.trial().simulate(case.chip)


@pytest.mark.compilers
@pytest.mark.parametrize("case", CASES)
def test_compiled(case):
    case.trial().compile(case.chip)


def check_all(cases):
    failures = []
    for case in cases:
        try:
            trial = case.trial()
            trial.compile(case.chip)
            trial.simulate(case.chip)
        except Exception as error:
            failures.append(f"{case}: {type(error).__name__}: {str(error)[:300]}")
    assert not failures, "\n".join(failures)


@pytest.mark.exhaustive
@pytest.mark.compilers
@pytest.mark.usefixtures("_fresh_caches")
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("op", cells.GENERAL_OPS)
def test_every_cell(op, chip):
    check_all(cell for cell in cells.all_cells() if (cell.op, cell.chip) == (op, chip))


@pytest.mark.exhaustive
@pytest.mark.compilers
@pytest.mark.usefixtures("_fresh_caches")
@pytest.mark.parametrize("seed", range(1, 11))
def test_many_accesses(seed):
    check_all(accesses.sample(80, seed))


@pytest.mark.exhaustive
@pytest.mark.compilers
@pytest.mark.usefixtures("_fresh_caches")
@pytest.mark.parametrize("chip", CHIPS)
def test_every_native_cell(chip):
    check_all(cells.of_the_matrix(chip))
