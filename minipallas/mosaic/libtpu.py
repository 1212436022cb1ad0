"""Runs libtpu's compiler with no chip, in a subprocess that may crash or hang."""

from __future__ import annotations

import dataclasses
import pickle
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from ..core.calls.launch import Launch
from ..core.errors import CompilerError, MemoryLimitError
from ..core.subprocesses import Failures, has_compiler, run_python
from ..lowering.vendor import Job, Toolchain
from .hardware import Tpu
from .language.params import CompilerParams
from .out_of_memory import bytes_needed, out_of_memory


@dataclasses.dataclass(frozen=True)
class Libtpu(Toolchain):
    """The compiler for `tpu`."""

    tpu: Tpu

    @property
    def counted(self) -> str:
        return "TPU bundles"

    def is_installed(self) -> bool:
        return has_compiler("libtpu")

    def missing(self, failures: Failures) -> CompilerError:
        return failures.missing("tpu-compiler")

    def compile(self, job: Job, count: bool) -> int | None:
        failures = Failures(self.tpu.label, job.location)
        with tempfile.TemporaryDirectory() as folder:
            question, answer = Path(folder, "job"), Path(folder, "answer")
            question.write_bytes(pickle.dumps((job.module, str(self.tpu.chip), job.mesh)))
            dumps = f"--xla_jf_dump_to={folder} --xla_jf_dump_llo_text=true"
            status, output = run_python(
                ["-m", f"{__package__}.libtpu_worker", str(question), str(answer)],
                job.timeout,
                {"LIBTPU_INIT_ARGS": dumps} if count else None,
            )
            if status is None:
                raise failures.silent(job.timeout, "Use smaller blocks, or allow it more time.")
            if not answer.exists():
                raise failures.crashed(status, output)
            if text := answer.read_text(encoding="utf-8"):
                raise out_of_memory(text, self.tpu, job.location) or failures.refused(text)
            return _bundles(Path(folder)) if count else None

    def figures(
        self, launch: Launch, job_of: Callable[[Launch], Job], least: int
    ) -> dict[str, int]:
        figures = {"bundles": self.compile(job_of(launch), count=True) or 0, "vmem_bytes": least}
        # libtpu says how much a kernel needs only when that is more than it may have.
        tight = (launch.compiler_params or CompilerParams()).replace(vmem_limit_bytes=least)
        try:
            self.compile(job_of(dataclasses.replace(launch, compiler_params=tight)), count=True)
        except MemoryLimitError as refusal:
            figures["vmem_bytes"] = bytes_needed(refusal)
        return figures


def _bundles(dump: Path) -> int:
    total = 0
    for report in dump.glob("*schedule-analysis_final_bundles.txt"):
        text = report.read_text(errors="replace")
        bundles = re.search(r"total scheduled bundles:\s*(\d+)", text)
        # The report on the whole program counts the kernel's bundles again.
        if bundles and "tpu_custom_call" in text and "-TLP-" not in report.name:
            total += int(bundles[1])
    return total
