"""Adds a function of libdevice and ocml to the table of them in upstream's Triton backend."""

from __future__ import annotations

import ast

from ...lowering.target import Target
from ...triton.capabilities import LIBRARY_OPS
from .backends import BACKENDS
from .files import SourceFile
from .layout import lay_out

_MAKER = "_make_dispatch_table"
_ROUND = """
def {name}(ctx: LoweringRuleContext, x, *, rounding_method):
  if rounding_method == {lax}.RoundingMethod.TO_NEAREST_EVEN:
    return {even}(ctx, x)
  return {away}(ctx, x)
"""


def has_row_for(op: str, target: Target, file: SourceFile) -> bool:
    """Whether the libraries have `op`, and this JAX has the table."""
    return target.name == "triton" and op in LIBRARY_OPS and _table(file) is not None


def add_row(op: str, attribute: str, file: SourceFile) -> None:
    lax, jnp = file.module("jax.lax"), file.module("jax.numpy")
    functions = ["round", "rint"] if op == "round" else [op]
    names = [file.claim(f"{function}_dispatch_table") for function in functions]
    arity = 2 if op == "nextafter" else 1
    tables = [f"{name} = {_entries(x, arity, jnp)}\n" for name, x in zip(names, functions)]
    rule = names[0]
    if op == "round":
        rule = file.claim("_round_lowering_rule")
        tables.append(_ROUND.format(name=rule, lax=lax, away=names[0], even=names[1]))
    found = _table(file)
    assert found is not None
    statement, last_row = found
    file.insert(last_row.end_lineno or 0, f"    {lax}.{attribute}: {rule},\n")
    file.insert(statement.lineno - 1, f"{lay_out(''.join(tables))}\n\n")


def _entries(function: str, arity: int, jnp: str) -> str:
    def row(symbol: str, bits: int) -> str:
        dtype = f"{jnp}.float{bits}"
        return f"_Extern([{', '.join([dtype] * arity)}], {symbol!r}, {dtype}),"

    cuda = row(f"__nv_{function}f", 32) + row(f"__nv_{function}", 64)
    rocm = "".join(row(f"__ocml_{function}_f{bits}", bits) for bits in (32, 64))
    return f"{_MAKER}({function!r}, cuda=[{cuda}], rocm=[{rocm}],)"


def _table(file: SourceFile) -> tuple[ast.stmt, ast.expr] | None:
    """The statement that registers the library's functions, and the value of its last row."""
    if not {_MAKER, "_Extern"} <= file.names:
        return None
    for statement in ast.parse(file.text).body:
        match statement:
            case ast.Expr(ast.Call(function, [ast.Dict(values=[*_, last])])):
                if ast.unparse(function) == f"{BACKENDS['triton'].rules}.update":
                    return statement, last
    return None
