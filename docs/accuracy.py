"""Writes the table in accuracy.md: `python -m docs.accuracy`, on the newest supported JAX."""

import re

import numpy as np

import minipallas as pl
from docs.generate import DOCS, table
from minipallas import lowering
from minipallas.lowering.ir import Trait, names_with
from minipallas.lowering.table import TABLE
from minipallas.tools.workbench.accuracy import Tolerance
from minipallas.tools.workbench.verify import sweep

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# Below 0 these have zeros without end, near which only the absolute error is small.
LIMITS = dict.fromkeys(["lgamma", "digamma"], (1e-37, np.inf))


def expansions():
    """The shared rules for functions of floats, by op."""
    rules = (x for x in TABLE if x.kind == "expand" and x.target is None and x.guard is None)
    found = {x.op: x for x in rules if x.op in names_with(Trait.ELEMENTWISE)}
    del found["fmuladd"]  # It may round once or twice.
    return {op: x for op, x in sorted(found.items()) if x.dtypes == {FLOAT32, FLOAT64}}


def error_of(rule, dtype):
    """None if this JAX lacks the op."""
    target = pl.get_target("v5e" if dtype == FLOAT32 else "sm90")
    with lowering.override(rule):
        return sweep(rule, target, dtype, Tolerance(limits=LIMITS.get(rule.op)))


def rows():
    for op, rule in expansions().items():
        errors = [error_of(rule, dtype) for dtype in (FLOAT32, FLOAT64)]
        if errors[0] is not None and errors[0].ulps:
            cells = [(f"{x.ulps:.1f}", ", ".join(f"{n:.7g}" for n in x.inputs)) for x in errors]
            yield [f"`{op}`" + ", x > 0" * (op in LIMITS), *cells[0], *cells[1]]


if __name__ == "__main__":
    page, header = DOCS / "accuracy.md", ["Op", "float32", "at", "float64", "at"]
    start, rest = re.split(r"(?<=<!-- generated -->\n)", page.read_text("utf-8"))
    page.write_text(
        f"{start}\n{table(header, rows())}\n\n{rest[rest.index('<!-- end') :]}", "utf-8"
    )
