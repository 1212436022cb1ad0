"""Makes those rules."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ...core.errors import ArgumentError
from ..table import SEVERAL_OPS, Pass, Rewrite, Rule, make_rule


def rewrite(
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    target: Any = None,
    dtypes: Any = None,
    *,
    like: Sequence[Any] | None = None,
    name: str | None = None,
) -> Rule:
    """A rule that puts `replacement` wherever a kernel computes `pattern`.

    Args:
        pattern: a JAX function of arrays, which returns one. It matches through broadcasts.
        replacement: a function of the same arguments. Each comes as it was before it was broadcast.
        target: a backend's name. None means all.
        dtypes: those of the pattern's result for which the rule applies. None means all.
        like: arguments that the pattern takes, if it does not take square matrices of one dtype.
            The rule is not limited to their sizes or dtypes. Inside a sum or a dot, the kernel
            must broadcast an argument just as these are, in the pattern and in the replacement.
        name: for errors and `explain`.
    """
    counts = [_arity(pattern, "pattern"), _arity(replacement, "replacement")]
    if not counts[0] or counts[0] != counts[1] or (like is not None and len(like) != counts[0]):
        given = "" if like is None else f", and `like` has {len(like)}"
        raise ArgumentError(
            function="rewrite",
            argument="pattern",
            problem=f"takes {counts[0]} arrays, the replacement takes {counts[1]}{given}",
            remedy="Write both as lambdas with the same arguments, at least one.",
        )
    examples = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like or ())
    action = Rewrite(replacement, pattern, counts[0], examples or None)
    return _before_any_target("rewrite", action, target, dtypes, name)


def ir_pass(
    fn: Callable[[Any], None],
    target: Any = None,
    *,
    examples: Sequence[Callable[..., Any]] = (),
    name: str | None = None,
) -> Rule:
    """A rule that shows each kernel to `fn`, once, and makes the replacements that it asks for.

    Args:
        fn: takes a `Graph`.
        target: a backend's name. None means all.
        examples: JAX functions of one to three arrays, in which the pass finds work. `verify`
            tries it on these.
        name: for errors and `explain`.
    """
    _arity(fn, "fn", "ir_pass")
    probes = tuple((example, _arity(example, "an example", "ir_pass")) for example in examples)
    return _before_any_target("ir_pass", Pass(fn, probes), target, None, name)


def _before_any_target(kind: str, action: Any, target: Any, dtypes: Any, name: str | None) -> Rule:
    if target == "native":
        problem = "is 'native', but the rule runs before native code is chosen"
        raise ArgumentError(function=kind, argument="target", problem=problem, remedy="Use None.")
    is_nameless = getattr(action.fn, "__name__", "<").startswith("<")
    name = name or (kind if is_nameless else None)
    return make_rule(kind, SEVERAL_OPS, target, dtypes, action, None, name)


def _arity(fn: Any, argument: str, function: str = "rewrite") -> int:
    """The number of its positional parameters that have no default."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        problem = f"must be a function, not {fn!r}"
        raise ArgumentError(function=function, argument=argument, problem=problem) from None
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters)
