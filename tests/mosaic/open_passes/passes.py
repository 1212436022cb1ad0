"""Hands lowered kernels to Mosaic's open layout passes, which jaxlib 0.8.1 is the last to have.

That jaxlib cannot share a process with a supported JAX, and some modules abort it. So it runs in a
subprocess, which is replaced when it dies or takes too long.
"""

import json
import os
import re
import select
import subprocess
import tempfile
from pathlib import Path

from minipallas.lowering.custom_calls import walk
from minipallas.mosaic import payload
from minipallas.mosaic.bindings import PassManager, new_context
from minipallas.mosaic.target import TARGETS
from tests.helpers import ROOT

PYTHON = Path(os.environ.get("OPEN_PASSES_PYTHON", ROOT / ".venv-open-passes/bin/python"))
WORKER = Path(__file__).with_name("worker.py")
SECONDS = 60
# The newest version of Mosaic's IR that jaxlib 0.8.1 reads.
IR_VERSION = 9


def payloads_of(lowered):
    """The payload of each kernel in a lowered program."""
    return [
        op.attributes["backend_config"].value
        for op in walk(lowered.compiler_ir().operation)
        if op.name == "stablehlo.custom_call"
        and op.attributes["call_target_name"].value == payload.CUSTOM_CALL_TARGET_NAME
    ]


def in_old_form(kernel):
    """A payload's module as jaxlib 0.8.1 reads it, without two attributes that came later."""
    with new_context():
        module = payload.decode(kernel).operation
        serde = f"mosaic-serde{{serialize=true target-version={IR_VERSION}}}"
        PassManager.parse(f"builtin.module({serde})").run(module)
        text = module.get_asm(print_generic_op_form=True)
    return re.sub(r"revisit_mode = #tpu\.revisit_mode<\w+>, ", "", text).replace("bf16x3", "fp32")


def without_particulars(complaint):
    """A complaint without the types, layouts and numbers that tell one kernel from another."""
    words = re.split(r"[\n{<\[(]", complaint.strip())[0]
    return re.sub(r"\b\d+\b", "N", words).strip(" :'\"")[:120]


class OpenPasses:
    """The subprocess. Use it in a `with` statement."""

    def __init__(self, command=(PYTHON, "-I", WORKER)):
        self._command, self._process = command, None

    def __enter__(self):
        self._log = tempfile.TemporaryFile("w+", errors="replace")
        return self

    def __exit__(self, *_):
        self._stop()
        self._log.close()

    def _stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def complaint(self, lowered, chip):
        """Why the passes reject a kernel of a lowered program, or None if they take them all."""
        kernels = payloads_of(lowered)
        assert kernels, "the program has no TPU kernel"
        generation = TARGETS[chip].info.generation
        complaints = (self.ask(in_old_form(kernel), generation) for kernel in kernels)
        return next(filter(None, complaints), None)

    def ask(self, text, generation, seconds=SECONDS):
        """The complaint about one module, or None."""
        if self._process is None:
            pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
            self._process = subprocess.Popen(self._command, text=True, **pipes)
        start = self._log.seek(0, os.SEEK_END)
        print(
            json.dumps(dict(text=text, generation=generation)), file=self._process.stdin, flush=True
        )
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self._stop()
            return "timed out"
        if answer := self._process.stdout.readline():
            complaint = json.loads(answer)
            return complaint and without_particulars(complaint)
        status = self._process.wait()
        self._stop()
        self._log.seek(start)
        log = self._log.read()
        assert status < 0, f"the worker failed:\n{log}"
        check = re.search(r"Check failed: (.*)", log)
        return f"aborted: {without_particulars(check[1])}" if check else "aborted"
