"""How upstream Pallas spells a lowering rule, for each of its backends."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from ...lowering.ir import DEFINITIONS, Trait, names_with
from ...lowering.table import Expand
from .files import SourceFile
from .layout import lay_out


@dataclasses.dataclass(frozen=True)
class Backend:
    """One of upstream's backends.

    Attributes:
        public_module: its name under `jax.experimental.pallas`.
        device: what upstream's tests call its devices.
        rules, register, lower_fun: source text, for the file `path`.
        skip_method: the method with which an op test skips the other backends of that device.
    """

    title: str
    public_module: str
    device: str
    path: str
    rules: str
    register: str
    lower_fun: str
    skip_method: str | None = None

    @property
    def module(self) -> str:
        return self.path.removesuffix(".py").replace("/", ".")


BACKENDS = {
    "mosaic": Backend(
        title="Mosaic",
        public_module="tpu",
        device="tpu",
        path="jax/_src/pallas/mosaic/lowering.py",
        rules="lowering_rules[tpu_core.CoreType.TC]",
        register="register_lowering_rule",
        lower_fun="lower_fun(expansion)",
    ),
    "triton": Backend(
        title="Triton",
        public_module="triton",
        device="gpu",
        path="jax/_src/pallas/triton/lowering.py",
        rules="triton_lowering_rules",
        register="register_lowering",
        lower_fun="lower_fun(expansion, multiple_results={multiple_results})",
        skip_method="skip_if_mosaic_gpu",
    ),
}


@dataclasses.dataclass(frozen=True)
class Primitive:
    """What the JAX that is being patched says about a primitive. `attribute` is its name in lax."""

    name: str
    attribute: str
    params: Sequence[str]
    multiple_results: bool
    has_rule: bool


def register(
    file: SourceFile,
    backend: Backend,
    primitive: Primitive,
    action: Expand,
    helper: str,
    dtypes: Sequence[np.dtype] | None,
) -> None:
    """Appends the rule that lowers `primitive` with `helper`, in `dtypes` or else in all."""
    stem = primitive.attribute.removesuffix("_p")
    key = f"{file.module('jax.lax')}.{primitive.attribute}"
    jnp = file.module("jax.numpy")
    used = list(action.arguments(dict.fromkeys(primitive.params)))
    statements, body = [], []

    if dtypes is not None:
        if primitive.has_rule:
            earlier = file.claim(f"_{stem}_native_lowering_rule")
            statements.append(f"{earlier} = {backend.rules}[{key}]")
            otherwise = f"return {earlier}(ctx, *args{_keywords(primitive.params)})"
        else:
            otherwise = f"raise NotImplementedError(f'{stem} is not implemented for {{dtype}}')"
        side = "out" if primitive.name in ("select_n", "iota") else "in"
        body.append(f"dtype = ctx.avals_{side}[0].dtype")
        allowed = "".join(f"{jnp}.{dtype.name}, " for dtype in dtypes)
        body.append(f"if dtype not in ({allowed}): {otherwise}")
    if unused := [name for name in primitive.params if name not in used]:
        body.append(f"del {', '.join(unused)}")

    operands = "operands"
    # A jaxpr leaves these ops to broadcast their operands.
    if (
        primitive.name in names_with(Trait.ELEMENTWISE)
        and len(DEFINITIONS[primitive.name].operands) > 1
    ):
        operands = f"({jnp}.broadcast_to(x, ctx.avals_out[0].shape) for x in operands)"
    result = f"{helper}(*{operands}{_keywords(used)})"
    if primitive.multiple_results:
        result = f"{file.module('jax')}.tree.leaves({result})"
    lower_fun = backend.lower_fun.format(multiple_results=primitive.multiple_results)
    body += [f"def expansion(*operands): return {result}", f"return {lower_fun}(ctx, *args)"]

    signature = ", ".join(["ctx: LoweringRuleContext", "*args", *primitive.params])
    name = file.claim(f"_{stem}_lowering_rule")
    statements += [f"@{backend.register}({key})", f"def {name}({signature}):"]
    file.append(lay_out("\n".join([*statements, *(f"  {line}" for line in body)])))


def _keywords(names: Sequence[str]) -> str:
    return "".join(f", {name}={name}" for name in names)
