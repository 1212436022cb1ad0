"""Lets eager code that rebuilds a `pallas_call` at every use keep its compiled form.

Each new callable is traced, and then runs the program of an earlier one that traced to the same.
A program is a jitted function that serves one signature: its arguments' types, and jit's settings.
"""

from __future__ import annotations

import collections
import contextvars
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax

from .. import compat
from .detach import detach
from .fingerprint import fingerprint

CAPACITY = 256

Program = Callable[..., Any]
_programs: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
_lock = threading.Lock()
# The program that has just been looked up for the arguments that it is given.
_looked_up = contextvars.ContextVar[Program | None]("looked_up", default=None)


class _OtherSignatureError(Exception):
    """A program was tried without a look-up, and jit has not seen it take such arguments."""


class EagerRunner:
    """Calls a jitted function for a caller that is under no JAX transformation."""

    def __init__(self, jitted: Any) -> None:
        self._jitted = jitted
        self._has_run = False
        # Most callables see one signature. For them, jit's own dispatch is the only check.
        self._only_program: Program | None = None

    def run(self, args: tuple[Any, ...]) -> Any:
        if (program := self._only_program) is not None:
            try:
                return program(*args)
            except _OtherSignatureError:
                self._only_program = None
        program = self._look_up(args) or self._jitted
        if not self._has_run:
            self._has_run, self._only_program = True, program
        token = _looked_up.set(program)
        try:
            return program(*args)
        finally:
            _looked_up.reset(token)

    def _look_up(self, args: tuple[Any, ...]) -> Program | None:
        if jax.config.jax_disable_jit:
            return None
        leaves, tree = jax.tree.flatten(args)
        if any(isinstance(leaf, compat.TransformedRef) for leaf in leaves):
            return None  # A view of a ref has no type, though jit takes it.
        try:
            avals = list(map(jax.typeof, leaves))
        except (TypeError, OverflowError):
            return None  # jit has the better message for an argument that is no array.
        slot = _slot(self._jitted, tree, *avals)
        if not slot:
            slot.append(_shared_program(self._jitted, args))
        return slot[0]


@compat.cache_like_jit
def _slot(jitted: Any, *signature: Any) -> list[Program | None]:
    """Where a callable notes its program for one signature, for as long as jit keeps the trace."""
    return []


def _shared_program(jitted: Any, args: tuple[Any, ...]) -> Program | None:
    traced = jitted.trace(*args)
    key = fingerprint(traced.jaxpr, jax.tree.structure(args), traced.out_tree)
    if key is None:
        return None
    with _lock:
        program = _programs.get(key)
    program = program or _new_program(detach(traced.jaxpr), traced.out_tree, jitted.__name__)
    with _lock:
        program = _programs.setdefault(key, program)
        _programs.move_to_end(key)
        if len(_programs) > CAPACITY:
            _programs.popitem(last=False)
    return program


def _new_program(closed: Any, result_tree: Any, name: str) -> Program:
    jaxpr, constants = compat.open_jaxpr(closed)

    def evaluate(*args: Any) -> Any:
        if _looked_up.get() is not program:
            raise _OtherSignatureError
        return result_tree.unflatten(compat.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(args)))

    evaluate.__name__ = evaluate.__qualname__ = name
    program = jax.jit(evaluate)
    return program
