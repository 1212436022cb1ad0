"""Turns the Triton kernels in a module that upstream Pallas has lowered into text like our own.

Upstream stores a kernel as bytecode, which only jaxlib's Triton bindings can read. This is the one
file that imports those. It is run by path, in the subprocesses that have loaded upstream.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any

from jax.interpreters import mlir
from jaxlib.mlir import ir

_CONFIG = "mhlo.backend_config"
_DISGUISE = "minipallas_unregistered."


def text_of(lowered: Any) -> str:
    """The StableHLO of what `jit(...).lower()` has returned."""
    with mlir.make_ir_context():
        module = ir.Module.parse(lowered.as_text())
        for op in _walk(module.operation):
            if op.name == "stablehlo.custom_call" and "triton" in _call_target(op):
                config = {entry.name: entry.attr for entry in op.attributes[_CONFIG]}
                config["ir"] = ir.StringAttr.get(_kernel_text(config["ir"].value_bytes))
                op.attributes[_CONFIG] = ir.DictAttr.get(config)
        return str(module)


def _call_target(op: Any) -> str:
    return op.attributes["call_target_name"].value


def _walk(op: Any) -> Iterator[Any]:
    """The ops inside `op`, each after those that it holds."""
    for region in op.regions:
        for block in region.blocks:
            for inner in list(block.operations):
                yield from _walk(inner.operation)
                yield inner.operation


def _kernel_text(bytecode: bytes) -> str:
    """Gives each of Triton's ops a name that MLIR does not know, so that it prints as ours do."""
    with mlir.make_ir_context() as context:
        importlib.import_module("jaxlib.triton.dialect").register_dialect(context)
        context.allow_unregistered_dialects = True
        module = ir.Module.parse(bytecode)
        for op in _walk(module.operation):
            if op.name.startswith("tt."):
                _rename(op, _DISGUISE + op.name)
        return module.operation.get_asm(enable_debug_info=True).replace(_DISGUISE, "")


def _rename(op: Any, name: str) -> None:
    attributes = {key: op.attributes[key] for key in op.attributes}
    types, place = [result.type for result in op.results], ir.InsertionPoint(op)
    new = ir.Operation.create(
        name, types, list(op.operands), attributes, None, len(op.regions), op.location, place
    )
    for old_region, new_region in zip(op.regions, new.regions):
        for block in list(old_region.blocks):
            block.append_to(new_region)
    for old_result, new_result in zip(op.results, new.results):
        old_result.replace_all_uses_with(new_result)
    op.erase()
