"""The dispatch table: every decision about an op on a target is one of its rules."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from ..core import compat
from ..core.errors import ArgumentError, MinipallasError
from ..core.location import Location, caller, definition, is_user_file
from .backends import backend_keys
from .guards import Guard
from .ir import DEFINITIONS, Kernel, Op
from .matrix import DTypes, dtype_set
from .op_names import op_name
from .target import Target

_F = TypeVar("_F", bound=Callable[..., Any])

# Returns the (row, dtype) of the capability matrix that decides whether an op is native.
Cell = Callable[[Any], tuple[str, Any]]

ANY_OP = "*"
SEVERAL_OPS = "several ops"
DEFAULT_DEPTH_LIMIT = 16


def own_row(op: Op) -> tuple[str, Any]:
    return op.name, op.dtype


@dataclasses.dataclass(frozen=True, eq=False)
class Native:
    """`emit(context, op, *operands)` returns the results. With no `cell`, any dtype will do."""

    emit: Callable[..., Any]
    cell: Cell | None


@dataclasses.dataclass(frozen=True, eq=False)
class Expand:
    """`fn(*operands, **params)` is a JAX function. It gets only the parameters that it names."""

    fn: Callable[..., Any]

    @functools.cached_property
    def _accepted(self) -> frozenset[str] | None:
        try:
            parameters = inspect.signature(self.fn).parameters.values()
        except (TypeError, ValueError):
            return frozenset()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return None
        return frozenset(parameter.name for parameter in parameters)

    def arguments(self, params: Mapping[str, Any]) -> dict[str, Any]:
        accepted = self._accepted
        return {key: x for key, x in params.items() if accepted is None or key in accepted}


@dataclasses.dataclass(frozen=True, eq=False)
class Widen:
    """Computes in `to`, or by default in the 32-bit dtype of the same kind, then narrows."""

    to: np.dtype | None

    def wider(self, dtype: np.dtype) -> np.dtype | None:
        if self.to is not None:
            return self.to if compat.itemsize_bits(self.to) > compat.itemsize_bits(dtype) else None
        if dtype.itemsize >= 4:
            return None
        if jnp.issubdtype(dtype, jnp.floating):
            return np.dtype(np.float32)
        return np.dtype(np.uint32 if jnp.issubdtype(dtype, jnp.unsignedinteger) else np.int32)


@dataclasses.dataclass(frozen=True, eq=False)
class Reject:
    """An `UnsupportedOpError`, or whatever `error(op, target)` returns."""

    reason: str
    remedy: str
    error: Callable[[Any, Target], MinipallasError] | None = None


@dataclasses.dataclass(frozen=True)
class Defer:
    """Leaves the op as it is, for the target's pass of this name to replace."""

    stage: str


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    """`fn` takes the place of `pattern`. Both are JAX functions of `arity` arrays."""

    fn: Callable[..., Any]
    pattern: Callable[..., Any]
    arity: int
    like: tuple[Any, ...] | None


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """`fn` takes a `Graph`. `examples` are functions to try it on, each with its arity."""

    fn: Callable[..., Any]
    examples: tuple[tuple[Callable[..., Any], int], ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """What to do with an op, on one backend or (`target` None) on all that have nothing better."""

    name: str
    op: str
    target: str | None
    action: Native | Expand | Widen | Reject | Defer | Rewrite | Pass
    dtypes: DTypes | None = None
    guard: Guard | None = None
    location: Location | None = None
    primitive: Any = None

    @property
    def kind(self) -> str:
        return type(self.action).__name__.lower()

    def __str__(self) -> str:
        place = f" ({self.location.short_file}:{self.location.line})" if self.location else ""
        return self.name + place


def make_rule(
    kind: str, primitive: Any, target: Any, dtypes: Any, action: Any, guard: Any, name: str | None
) -> Rule:
    op = op_name(primitive) if hasattr(primitive, "name") else primitive
    if not isinstance(op, str):
        problem = f"is {primitive!r}, neither a primitive nor a primitive's name"
        raise ArgumentError(
            function=kind, argument="primitive", problem=problem, remedy='Use lax.sin_p or "sin".'
        )
    backend, keys = getattr(target, "name", target), backend_keys()
    if backend is not None and backend not in keys:
        problem = f"is {target!r}, not one of {', '.join(keys)}"
        raise ArgumentError(function=kind, argument="target", problem=problem)
    fn = getattr(action, "fn", None) or getattr(action, "emit", None)
    own_name = getattr(getattr(fn, "func", fn), "__name__", "<").lstrip("_")
    return Rule(
        name=name or (f"{kind}_{op}" if own_name.startswith("<") else own_name),
        op=op,
        target=backend and keys[backend],
        action=action,
        dtypes=None if dtypes is None else dtype_set(dtypes),
        guard=guard,
        primitive=None if isinstance(primitive, str) else primitive,
        location=_location(fn),
    )


def _location(fn: Any) -> Location | None:
    """Where a rule's function is defined, unless a user has made a rule of a library's."""
    defined, made = fn and definition(fn), _call_site()
    is_borrowed = defined and made and is_user_file(made.file) and not is_user_file(defined.file)
    return made if is_borrowed or not defined else defined


def _call_site() -> Location | None:
    """The line that called a rule's constructor, even if it is in minipallas."""
    frame: Any = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else caller()


def expand(
    primitive: Any,
    fn: Callable[..., Any],
    target: Any = None,
    dtypes: Any = None,
    *,
    guard: Guard | None = None,
    name: str | None = None,
) -> Rule:
    """A rule that replaces `primitive` with `fn(*operands, **params)`, a JAX function.

    Args:
        primitive: one of JAX's or your own, or its name.
        target: a backend's name. None means all.
        dtypes: those of the first operand for which the rule applies. None means all.
        guard: takes `(op, target)`, and returns None or the reason why the rule does not apply.
        name: for errors and `explain`.
    """
    if not callable(fn):
        raise ArgumentError(function="expand", argument="fn", problem="must be a function")
    return make_rule("expand", primitive, target, dtypes, Expand(fn), guard, name)


def native(
    primitive: Any,
    emit: Callable[..., Any],
    target: Any,
    dtypes: Any = None,
    *,
    guard: Guard | None = None,
    name: str | None = None,
    cell: Cell | None = None,
) -> Rule:
    """A rule that emits `primitive` with `emit(context, op, *operands)`, in the target's IR.

    Args:
        primitive, target, dtypes, guard, name: as for `expand`.
        cell: gives for an op the (row, dtype) of the matrix on which the rule depends.
    """
    if target is None:
        raise ArgumentError(function="native", argument="target", problem="must name a backend")
    return make_rule("native", primitive, target, dtypes, Native(emit, cell), guard, name)


def widen(
    primitive: Any,
    target: Any = None,
    dtypes: Any = None,
    *,
    to: Any = None,
    guard: Guard | None = None,
    name: str | None = None,
) -> Rule:
    """A rule that computes `primitive` in a wider dtype, by default of 32 bits, and narrows.

    Args:
        primitive, target, dtypes, guard, name: as for `expand`.
        to: the wider dtype.
    """
    action = Widen(None if to is None else jnp.dtype(to))
    return make_rule("widen", primitive, target, dtypes, action, guard, name)


def reject(
    primitive: Any,
    reason: str = "a rule rejects it",
    remedy: str = "",
    target: Any = None,
    dtypes: Any = None,
    *,
    guard: Guard | None = None,
    name: str | None = None,
    error: Callable[[Any, Target], MinipallasError] | None = None,
) -> Rule:
    """A rule that refuses `primitive` with a direct error.

    Args:
        primitive, target, dtypes, guard, name: as for `expand`.
        reason, remedy: for the error's message.
        error: takes `(op, target)`, and returns another error to raise.
    """
    return make_rule(
        "reject", primitive, target, dtypes, Reject(reason, remedy, error), guard, name
    )


def defer(op: str, stage: str, target: str, *, guard: Guard | None = None) -> Rule:
    """A rule that accepts `op`, and leaves it to the pass called `stage`."""
    return make_rule("defer", op, target, None, Defer(stage), guard, f"to_the_{stage}_pass")


def is_deferred(op: Op, stage: str) -> bool:
    return op.rule is not None and op.rule.action == Defer(stage)


def has_ops_for(stage: str) -> Callable[[Kernel], bool]:
    """Tells whether a kernel holds an op that was left to the pass called `stage`."""
    return lambda kernel: any(is_deferred(op, stage) for op in kernel.walk())


@dataclasses.dataclass(frozen=True)
class Overlay:
    """Rules that go ahead of the table's, with a depth limit and replacements for targets.

    `chosen` is the chip that a tool asks for, in place of whichever of its backend JAX has.
    """

    rules: tuple[Rule, ...] = ()
    depth_limit: int = DEFAULT_DEPTH_LIMIT
    targets: tuple[Target, ...] = ()
    chosen: Target | None = None

    def target_for(self, target: Target) -> Target:
        if self.chosen is not None and self.chosen.name == target.name:
            target = self.chosen
        same = (x for x in self.targets if (x.name, x.chip) == (target.name, target.chip))
        return next(same, target)


class Table:
    """Ordered rules under the key (op, backend or None)."""

    def __init__(self) -> None:
        self._rules: dict[tuple[str, str | None], list[Rule]] = {}

    def add(self, *rules: Rule) -> None:
        for rule in rules:
            assert rule.op in DEFINITIONS or rule.op == ANY_OP, f"{rule.op} has no definition"
            self._rules.setdefault((rule.op, rule.target), []).append(rule)

    def candidates(self, op: str, backend: str, overlay: Overlay) -> Iterator[Rule]:
        """The rules to try, in order: the user's, the backend's, then the shared ones."""
        yield from (r for r in overlay.rules if r.op == op and r.target in (None, backend))
        for key in ((op, backend), (ANY_OP, backend), (op, None)):
            yield from self._rules.get(key, ())

    def __iter__(self) -> Iterator[Rule]:
        return (rule for rules in self._rules.values() for rule in rules)


TABLE = Table()


def expansion(*ops: str, **options: Any) -> Callable[[_F], _F]:
    """Adds the decorated function to the table as `expand(op, fn, **options)` for each op."""

    def register(fn: _F) -> _F:
        TABLE.add(*(expand(op, fn, **options) for op in ops))
        return fn

    return register


def emitter(
    *ops: str, target: str, cell: Cell | None = own_row, **options: Any
) -> Callable[[_F], _F]:
    """Adds the decorated function to the table as a native rule, subject to the matrix."""

    def register(emit: _F) -> _F:
        TABLE.add(*(native(op, emit, target, cell=cell, **options) for op in ops))
        return emit

    return register
