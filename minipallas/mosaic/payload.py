"""What `tpu_custom_call` carries: all that libtpu and the simulator are given.

It is JSON, with the module inside as base64 bytecode in Mosaic's versioned serialisation.
"""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Mapping
from typing import Any

from .bindings import PassManager, ir

CUSTOM_CALL_TARGET_NAME = "tpu_custom_call"


def encode(
    module: ir.Module,
    call_config: Mapping[str, Any],
    backend_config: Mapping[str, Any],
    ir_version: int | None,
) -> str:
    """Serialises `module`, which this consumes. `ir_version` is for a libtpu older than jaxlib."""
    version = "" if ir_version is None else f" target-version={ir_version}"
    _run_serde(module, f"serialize=true{version}")
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode, desired_version=0)
    body = base64.b64encode(bytecode.getvalue()).decode("ascii")
    return json.dumps({"custom_call_config": {"body": body, **call_config}, **backend_config})


def decode(payload: str | bytes) -> ir.Module:
    """The module in a payload, in the current MLIR context."""
    body = json.loads(payload)["custom_call_config"]["body"]
    module = ir.Module.parse(base64.b64decode(body))
    _run_serde(module, "serialize=false")
    return module


def _run_serde(module: ir.Module, options: str) -> None:
    passes = PassManager.parse(f"builtin.module(mosaic-serde{{{options}}})", module.context)
    passes.enable_verifier(False)
    passes.run(module.operation)
