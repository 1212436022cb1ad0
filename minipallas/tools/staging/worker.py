"""The subprocess of `proof.Workshop`: `python worker.py JOB`, with JOB in JSON.

It has a copy of JAX lower the reproducer with upstream Pallas, and never loads minipallas.
"""

from __future__ import annotations

import importlib
import json
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax import lax

text_of = runpy.run_path(str(Path(__file__).parents[1] / "workbench" / "upstream_ir.py"))["text_of"]


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        if "jaxpr" in eqn.params:
            yield from _equations(eqn.params["jaxpr"])


def describe(job: dict[str, Any], reproducer: dict[str, Any]) -> dict[str, Any]:
    primitive = getattr(lax, job["attribute"])
    _, fn, arity, dtype, _ = reproducer["CASES"][0]
    with jax.enable_x64(dtype.endswith("64")):
        jaxpr = jax.make_jaxpr(fn)(*[jax.numpy.zeros(reproducer["SHAPE"], dtype)] * arity)
    eqn = next(eqn for eqn in _equations(jaxpr) if eqn.primitive is primitive)
    rules = eval(job["rules"], vars(importlib.import_module(job["module"])))
    return {
        "params": sorted(eqn.params),
        "multiple_results": primitive.multiple_results,
        "has_rule": primitive in rules,
    }


def lowered(reproducer: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for _, fn, arity, dtype, _ in reproducer["CASES"]:
        try:
            module = reproducer["lower"](fn, arity, dtype)
        except Exception as error:
            yield {"refusal": f"{type(error).__name__}: {error}"}
        else:
            outputs = [[x.shape, str(x.dtype)] for x in jax.tree.leaves(module.out_info)]
            yield {"text": text_of(module), "outputs": outputs}


def main(job: dict[str, Any]) -> None:
    root = Path(job["root"])
    if not Path(jax.__file__).is_relative_to(root):
        sys.exit(f"Python took JAX from {jax.__file__}, not from the copy")
    reproducer = runpy.run_path(str(root / "reproducer.py"))
    answer = {"primitive": describe(job, reproducer), "cases": list(lowered(reproducer))}
    (root / "answer.json").write_text(json.dumps(answer), encoding="utf-8")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
