"""Ops that compute nothing: prints, checks, promises to the compiler, and delays."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from .. import compat
from ..errors import ArgumentError
from .effects import kernel_primitive

_print = kernel_primitive("kernel_print")
_check = kernel_primitive("debug_check")
_delay = kernel_primitive("delay")


def debug_print(fmt: str, *args: Any) -> None:
    """Prints `fmt` with each `{}` replaced by a value, or followed by the values if it has none.

    Args:
        fmt: text, with a `{}` for each value or with none.
        args: scalars or arrays.
    """
    fields = [field for _, field, _, _ in string.Formatter().parse(fmt) if field is not None]
    if fields and not any(fields) and len(fields) != len(args):
        problem = f"has {len(fields)} placeholders for {len(args)} values"
        raise ArgumentError(function="debug_print", argument="fmt", problem=problem)
    _print([jnp.asarray(value) for value in args], fmt=fmt)


def debug_check(condition: Any, message: str) -> None:
    """Fails with `message` if `condition` is false: in checked mode, or under debug checks."""
    if np.shape(condition) or jnp.result_type(condition) != np.bool_:
        problem = "must be one boolean"
        raise ArgumentError(function="debug_check", argument="condition", problem=problem)
    _check([jnp.asarray(condition)], message=message, enabled=compat.debug_checks.value)


def delay(nanos: Any) -> None:
    """Stalls a TPU core for `nanos` nanoseconds."""
    _delay([jnp.asarray(nanos, jnp.int32)])


def hint_primitive(name: str) -> Any:
    """A primitive that returns its operand, with a promise about it in the parameter `values`."""
    primitive = compat.own_primitive(name)
    primitive.def_abstract_eval(lambda x, values: x)
    primitive.def_impl(lambda x, values: x)
    compat.register_lowering(primitive, lambda ctx, x, values: [x])
    compat.batching_rules[primitive] = lambda _, args, dims, values: (args[0], dims[0])
    compat.jvp_rules[primitive] = lambda primals, tangents, values: (primals[0], tangents[0])
    return primitive


_multiple_of_p = hint_primitive("multiple_of")


def multiple_of(x: Any, values: Sequence[int] | int) -> Any:
    """Returns `x`, and promises the compiler that it is a multiple of `values`.

    Use it on an offset that is read from memory, so that an access is known to be aligned. For an
    array, give one value for each axis. Checked mode reports a false promise.
    """
    return _multiple_of_p.bind(x, values=tuple(int(value) for value in np.atleast_1d(values)))
