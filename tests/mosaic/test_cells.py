"""Each op, at each dtype and rank and on each chip, compiles and simulates to JAX's value."""

import pytest

from minipallas.lowering.table import Native
from minipallas.mosaic import emitter
from minipallas.mosaic.target import TARGETS
from tests.mosaic import accesses, cells
from tests.mosaic.harness import CHIPS, lower_without_libtpu

SAMPLE = [*cells.sample(100, seed=0), *accesses.sample(24, seed=0)]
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
@pytest.mark.parametrize("op", cells.OPS)
def test_every_cell(op, chip):
    check_all(cell for cell in cells.all_cells() if (cell.op, cell.chip) == (op, chip))


@pytest.mark.exhaustive
@pytest.mark.compilers
@pytest.mark.usefixtures("_fresh_caches")
@pytest.mark.parametrize("seed", range(1, 11))
def test_many_accesses(seed):
    check_all(accesses.sample(100, seed))


@pytest.mark.exhaustive
@pytest.mark.compilers
@pytest.mark.usefixtures("_fresh_caches")
@pytest.mark.parametrize("chip", CHIPS)
def test_every_native_cell_of_the_matrix_is_tried(chip, monkeypatch):
    """Compiles and simulates a case for each native cell, and fails if a cell has none."""
    reached, emit_op = set(), emitter.emit_op

    def recording(context, op, *rest):
        if isinstance(op.rule.action, Native) and op.rule.action.cell:
            reached.add(op.rule.action.cell(op))
        return emit_op(context, op, *rest)

    monkeypatch.setattr(emitter, "emit_op", recording)
    covering = []
    for cell in cells.all_cells():
        if cell.chip == chip and cell.rank in (0, 2) and "64" not in cell.op + cell.dtype:
            known, trial = len(reached), cell.trial()
            lower_without_libtpu(trial.call(), *trial.args, chip=chip)
            covering += [cell] * (len(reached) > known)
    check_all(covering)
    native = {(row, dtype) for row, dtypes in TARGETS[chip].matrix.rows.items() for dtype in dtypes}
    assert not sorted(f"{row}: {dtype}" for row, dtype in native - reached)
