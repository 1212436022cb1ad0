"""Makes JAX's loops and branches Python's own, in the thread that runs an eager step.

`jax.disable_jit` does that, but it passes Python's numbers on where tracing would make arrays of
them. A loop's index would be an `int`, and `~(i == 0)` would be -1 or -2, both of which are true.
We convert the numbers for loops and branches. We cannot for a jitted helper, so `jit` is off only
while JAX runs the loop itself, and is on in its body.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.patches import replaced_in_this_thread

Function = Callable[..., Any]


@contextlib.contextmanager
def python_control_flow() -> Iterator[None]:
    wrappers: dict[Function, Function] = {
        lax.scan: _scan,
        lax.fori_loop: _fori_loop,
        lax.while_loop: _while_loop,
        lax.cond: _cond,
        lax.switch: _switch,
    }
    with contextlib.ExitStack() as stack:
        for function, own in wrappers.items():
            make = functools.partial(functools.partial, _unless_tracing, own)
            cell = compat.implementation_cell(function)
            stack.enter_context(replaced_in_this_thread(cell, "cell_contents", make))
        yield


def _unless_tracing(own: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Inside a transformation, such as a jitted helper, the values are not concrete."""
    if isinstance(compat.current_trace(), compat.EvalTrace):
        return own(original, *args, **kwargs)
    return original(*args, **kwargs)


def as_arrays(tree: Any) -> Any:
    plain = int | float | complex | np.generic | np.ndarray
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, plain) else x, tree)


def _body(function: Function) -> Function:
    """Wraps `function` to run with the caller's setting of `jit`, and to return arrays."""
    is_disabled = jax.config.jax_disable_jit

    def body(*args: Any) -> Any:
        with jax.disable_jit(is_disabled):
            return as_arrays(function(*args))

    return body


def _in_python(original: Function, *args: Any, **options: Any) -> Any:
    with jax.disable_jit():
        return original(*args, **options)


def _cond(
    cond: Function, pred: Any, true_fun: Function, false_fun: Function, *operands: Any, **named: Any
) -> Any:
    branches = _body(true_fun), _body(false_fun)
    return _in_python(cond, pred, *branches, *as_arrays(operands), **as_arrays(named))


def _switch(
    switch: Function, index: Any, branches: Sequence[Function], *operands: Any, **named: Any
) -> Any:
    bodies = list(map(_body, branches))
    return _in_python(switch, index, bodies, *as_arrays(operands), **as_arrays(named))


def _while_loop(loop: Function, cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    return _in_python(loop, _body(cond_fun), _body(body_fun), as_arrays(init_val))


def _fori_loop(
    loop: Function, lower: Any, upper: Any, body_fun: Function, init_val: Any, **options: Any
) -> Any:
    return _in_python(loop, lower, upper, _body(body_fun), as_arrays(init_val), **options)


def _scan(
    scan: Function,
    f: Function,
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *rest: Any,
    **options: Any,
) -> Any:
    if length == 0 or any(np.shape(x)[:1] == (0,) for x in jax.tree.leaves(xs)):
        with jax.disable_jit(False):  # Only a trace can tell the types of the empty results.
            return scan(f, init, xs, length, *rest, **options)
    return _in_python(scan, _body(f), as_arrays(init), xs, length, *rest, **options)
