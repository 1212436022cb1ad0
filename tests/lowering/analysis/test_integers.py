"""Facts, forms and assumptions hold for every value that a random kernel computes."""

import collections
import random

import numpy as np
import pytest

from minipallas.lowering.analysis.assumptions import Assumptions
from minipallas.lowering.analysis.forms import Forms
from minipallas.lowering.analysis.integers import bounds_of, known_multiple
from minipallas.lowering.analysis.linear import Axis, Lane, Opaque, evaluate
from minipallas.lowering.passes.simplification import simplify
from tests.lowering.analysis.drafts import seed_ranges
from tests.lowering.analysis.random_arithmetic import random_arithmetic, run_on_random_data


def within(numbers, bounds):
    return all(bounds[0] <= x <= bounds[1] for x in np.asarray(numbers, object).flat)


@seed_ranges(50, chunks=17)
def test_facts_hold_before_and_after_simplification(seeds):
    counts = collections.Counter()

    def observe(run, value):
        numbers = run.values[value]
        assert within(numbers, bounds_of(value)), (seed, value.producer)
        assert not np.any(numbers % known_multiple(value)), (seed, value.producer)
        if bounds_of(value)[0] < bounds_of(value)[1]:
            narrow = bounds_of(value)[1] - bounds_of(value)[0] < 15
            counts.update(all=1, narrow=narrow, aligned=known_multiple(value) > 1)

    for seed in seeds:
        kernel = random_arithmetic(seed)
        run_on_random_data(kernel, seed, observe)
        run_on_random_data(simplify(kernel), seed, observe)
    assert counts["narrow"] > counts["all"] / 4 and counts["aligned"] > counts["all"] / 50


class FormChecker:
    """Holds each value against its form, and against the earlier values of that form."""

    def __init__(self, forms):
        self.forms, self.opaque, self.earlier = forms, {}, {}
        self.counts = collections.Counter()

    def leaves(self, run, form, shape):
        found = {}
        for leaf in form.leaves():
            if isinstance(leaf, Axis):
                found[leaf] = run.point[leaf.number]
            elif isinstance(leaf, Lane):
                assert leaf.bounds == (0, shape[leaf.number] - 1)
                found[leaf] = np.indices(shape)[leaf.number]
            else:  # One from a branch that was not taken may be anything.
                found[leaf] = self.opaque.get(leaf, leaf.bounds[1])
                assert np.shape(found[leaf]) in ((), shape)
        return found

    def __call__(self, run, value):
        numbers, form = run.values[value], self.forms.of(value)
        if not numbers.size:
            return
        for atom in form.terms:
            if isinstance(atom, Opaque) and (atom.value is value or self.is_read(value)):
                self.opaque[atom] = numbers[()]
        atoms = self.leaves(run, form, value.shape)
        assert np.all(evaluate(form, atoms) == numbers), value.producer
        assert all(within(x, atom.bounds) for atom, x in atoms.items()), value.producer
        point, rounds, before = self.earlier.get((form, value.shape), (None, (), None))
        if point == run.point and rounds == run.rounds[: len(rounds)]:
            assert np.all(before == numbers), value.producer
        self.earlier[form, value.shape] = run.point, run.rounds, numbers
        is_opaque = any(getattr(atom, "value", None) is value for atom in form.terms)
        self.counts.update(all=bool(form.terms), opaque=is_opaque)

    @staticmethod
    def is_read(value):
        return value.producer and value.producer.name in ("load", "num_programs")


@seed_ranges(50, chunks=17)
@pytest.mark.parametrize("shallow", [False, True])
def test_a_form_evaluates_to_its_value(seeds, shallow):
    counts = collections.Counter()
    for seed in seeds:
        kernel = random_arithmetic(seed)
        checker = FormChecker(Forms(kernel, shallow))
        print("seed", seed)
        run_on_random_data(kernel, seed, checker)
        counts += checker.counts
        forms = [checker.forms.of(x) for op in kernel.body.walk() for x in op.results]
        assert not (shallow and any(atom.args for form in forms for atom in form.terms))
    assert counts["opaque"] < counts["all"] * (0.8 if shallow else 0.35)


@seed_ranges(50, chunks=17)
def test_true_assumptions_give_true_bounds(seeds):
    counts = collections.Counter()
    for seed in seeds:
        kernel, rng = random_arithmetic(seed), random.Random(seed)
        checker, facts = FormChecker(Forms(kernel)), []

        def observe(run, value):
            """Keeps the last element of each value, where lanes mean the same for all."""
            checker(run, value)
            form = checker.forms.of(value)
            if form.terms and value.size and not run.rounds:
                facts.append((run.point, value.shape, form, run.values[value].flat[-1]))

        run_on_random_data(kernel, seed, observe)
        for point, shape, _, _ in rng.sample(facts, min(len(facts), 15)):
            true = [x[2:] for x in facts if x[0] == point and x[1] in ((), shape)]
            known = Assumptions().given(rng.choices(true, k=rng.randint(1, 3)))
            assert known is not None, seed
            for form, number in true:
                assert within(number, known.bounds(form)), seed
                counts.update(all=1, narrower=known.bounds(form) != form.bounds)
    assert counts["narrower"] > counts["all"] / 4
