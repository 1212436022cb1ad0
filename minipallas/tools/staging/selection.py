"""Finds the rule, the primitive and the JAX that a command line means."""

from __future__ import annotations

import difflib
from pathlib import Path

import jax
from jax import lax

from ...core import compat
from ...lowering.matrix import dtype_set
from ...lowering.table import TABLE, Rule
from ...lowering.target import Target
from ..text import tool_error
from ..workbench.rules_file import RulesFile
from .backends import BACKENDS

_WHY_NOT = {
    "native": "it is an emitter, written against minipallas's own IR",
    "widen": "it only changes a dtype, and needs upstream to have a rule for the wider one",
    "defer": "it leaves the op to a pass of minipallas's own",
    "reject": "it refuses the op",
    "rewrite": "it replaces several ops, and upstream lowers one at a time",
    "pass": "it is a pass over minipallas's own IR",
}


def find_rules(name: str, rules: RulesFile, target: Target) -> list[Rule]:
    """The rules of one op that `name` means: a variable of --rules, an op, or a rule's name."""
    own = rules.rules
    built_in = sorted(TABLE, key=lambda rule: (_is_for_rare_dtypes(rule), rule.target is None))
    variable = [rule for rule in own if rule is rules.names.get(name)]
    for group in (variable, own, built_in):
        named = [rule for rule in group if name in (rule.op, _primitive_name(rule))]
        named = named or [rule for rule in group if group is variable or rule.name == name]
        usable = [rule for rule in named if rule.target in (None, target.name)]
        usable = [rule for rule in usable if rule.op == name] or usable
        if len(ops := sorted({rule.op for rule in usable})) > 1:
            raise tool_error(name, f"is a rule for {', '.join(ops)}", "Name one of those ops.")
        if usable:
            return usable
        if named:
            raise tool_error(name, f"is a rule for {named[0].target}, not for {target.label}")
    known = {x for rule in (*own, *built_in) for x in (rule.op, rule.name)}
    close = difflib.get_close_matches(name, known)
    remedy = f"Did you mean {' or '.join(close)}?" if close else "`minipallas explain` shows rules."
    raise tool_error(name, "is the name of no op and no rule", remedy)


def _primitive_name(rule: Rule) -> str:
    """The name of a rule's primitive. It is not the op's if a user's took a name of JAX's."""
    return rule.op if rule.primitive is None else rule.primitive.name


def _is_for_rare_dtypes(rule: Rule) -> bool:
    return rule.dtypes is not None and rule.dtypes.isdisjoint(dtype_set("bool int32 float32"))


def why_not_portable(rule: Rule) -> str | None:
    """What can be told without reading the rule's function."""
    if rule.kind != "expand":
        return f"{_WHY_NOT[rule.kind]}; only an expansion is plain JAX"
    if rule.guard is not None:
        return "it has a guard, which reads minipallas's own IR"
    if attribute_in_lax(rule) is None:
        return f"jax.lax has no primitive {rule.op} for upstream to lower"
    return None


def attribute_in_lax(rule: Rule) -> str | None:
    for attribute, value in vars(lax).items():
        is_named = isinstance(value, compat.Primitive) and value.name == rule.op
        if is_named and rule.primitive in (None, value):
            return attribute
    return None


def find_checkout(given: Path | None, target: Target) -> Path:
    """The folder that holds the package `jax`: by default, where it is installed."""
    folder = (given or Path(jax.__file__).parent).resolve()
    needed = BACKENDS[target.name].path
    for root in (folder, folder.parent):
        if (root / needed).is_file():
            return root
    remedy = "Pass --jax the root of a checkout of JAX that has this backend."
    raise tool_error(given or folder, f"has no {needed}", remedy)
