"""Imports prints. In the op, each field of the format stands for the next operand."""

from __future__ import annotations

import string
from collections.abc import Mapping, Sequence
from typing import Any

from ...core import compat
from ...core.calls.launch import EAGER_STEP
from ...core.errors import ArgumentError
from ..ir import Value
from .memory import kernel_arguments, read_whole
from .walker import Importer, imports


@imports("kernel_print")
def _kernel_print(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    values, params = kernel_arguments(eqn, operands)
    return _print(importer, params["fmt"], values, {}, values)


@imports("debug_print")
def _jax_debug_print(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    params = eqn.params
    operands = [read_whole(importer, x) if x.is_ref else x for x in operands]
    args, kwargs = compat.merge_print_arguments(params["in_tree"], operands, params["static_args"])
    return _print(importer, params["fmt"], args, kwargs, operands)


def _print(
    importer: Importer,
    fmt: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    operands: Sequence[Value],
) -> Sequence[Value]:
    """A format with no fields is followed by all of `operands`."""
    formatter, count = string.Formatter(), 0
    plain, values, has_fields = "", [], False
    for text, field, spec, conversion in formatter.parse(fmt):
        plain += escaped(text)
        if field is None:
            continue
        has_fields = True
        if field[:1] in ("", ".", "["):
            field, count = f"{count}{field}", count + 1
        try:
            value = formatter.get_field(field, args, kwargs)[0]
        except (LookupError, AttributeError, TypeError):
            raise ArgumentError(
                function="debug_print",
                argument="fmt",
                problem=f"has the field {{{field}}}, which is none of its values",
                remedy="Pass what is to be printed as a value of its own, and write {} for it.",
                location=importer.location,
            ) from None
        if isinstance(value, Value):
            plain += f"{{:{spec}}}" if spec else "{}"
            values.append(value)
        else:
            plain += escaped(format(formatter.convert_field(value, conversion), spec or ""))
    return importer.add("debug_print", values if has_fields else operands, (), {"fmt": plain})


@imports(EAGER_STEP)
def _eager_step(importer: Importer, eqn: Any, operands: list[Value]) -> Sequence[Value]:
    params = {**eqn.params, "raises_checks": not importer.ignores_checks}
    return importer.add(EAGER_STEP, operands, (), params, primitive=eqn.primitive, effectful=True)


def formatted(template: str, values: Sequence[Any]) -> str:
    """The line that a print with this template gives."""
    if "{" in template.replace("{{", ""):
        return template.format(*values)
    return " ".join([template.format(), *map(str, values)])


def escaped(text: str) -> str:
    """The format that prints `text`."""
    return text.replace("{", "{{").replace("}", "}}")
