"""Runs Mosaic's open layout passes. This file runs in the environment of jaxlib 0.8.1.

Each line of its input is JSON, with a serialised module and the generation of a TPU. It answers
with a line of JSON: null if the passes took the module, or else their first complaint.
"""

import json
import sys

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.passmanager import PassManager
from jaxlib.mosaic.python import tpu


def pipeline(generation):
    chip = f"hardware-generation={generation}"
    side = 256 if generation >= 6 else 128
    matrix_unit = f"mxu-contracting-size={side} mxu-noncontracting-size={side}"
    tidy = "canonicalize,cse"
    passes = [
        f"tpu-infer-memref-layout{{{chip}}}",
        tidy,
        f"pre-canonicalization-optimization{{{chip}}}",
        f"tpu-canonicalize-mosaic{{{chip}}}",
        tidy,
        f"tpu-infer-vector-layout{{{chip}}}",
        f"tpu-relayout-insertion{{{chip}}}",
        f"tpu-apply-vector-layout{{{chip} {matrix_unit} max-sublanes-in-scratch=72}}",
        tidy,
    ]
    return f"builtin.module(func.func({','.join(passes)}))"


def complaint(text, generation):
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    with ir.Context() as context:
        context.append_dialect_registry(registry)
        tpu.register_dialect(context)
        context.load_all_available_dialects()
        context.enable_multithreading(False)
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(text).operation
            PassManager.parse("builtin.module(mosaic-serde{serialize=false})").run(module)
            PassManager.parse(pipeline(generation)).run(module)
        except ir.MLIRError as error:
            return next((x.message for x in error.error_diagnostics), error.message)
    return None


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(complaint(**json.loads(line))), flush=True)
