"""Makes JAX's loops and branches Python's own, in the thread that runs an eager step.

`jax.disable_jit` does most of that, but it passes Python's numbers on where tracing would make
arrays of them. A loop's index would be an `int`. That has no `astype`, and `~(i == 0)` would be -1
or -2, both of which are true. `while_loop` needs no help, and `fori_loop` calls it or `scan`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...core import compat
from ...core.patches import replaced_in_this_thread


@contextlib.contextmanager
def python_control_flow() -> Iterator[None]:
    wrappers: dict[Any, Any] = {lax.scan: _scan, lax.cond: _branch, lax.switch: _branch}
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.disable_jit())
        for function, own in wrappers.items():
            make = functools.partial(functools.partial, own)
            cell = compat.implementation_cell(function)
            stack.enter_context(replaced_in_this_thread(cell, "cell_contents", make))
        yield


def _as_arrays(tree: Any) -> Any:
    plain = int | float | complex | np.generic | np.ndarray
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, plain) else x, tree)


def _branch(choose: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _as_arrays(choose(*_as_arrays(args), **_as_arrays(kwargs)))


def _scan(
    scan: Callable[..., Any],
    f: Callable[..., Any],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *rest: Any,
    **options: Any,
) -> Any:
    if length == 0 or any(np.shape(x)[:1] == (0,) for x in jax.tree.leaves(xs)):
        with jax.disable_jit(False):  # Only a trace can tell the types of the empty results.
            return scan(f, init, xs, length, *rest, **options)
    return scan(lambda *args: _as_arrays(f(*args)), _as_arrays(init), xs, length, *rest, **options)
