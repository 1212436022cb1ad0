"""The processors for which native code is made."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import re

_OLDEST_LLVMLITE = (0, 50)
_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = frozenset({"avx512f", "avx512bw", "avx512dq", "avx512vl"})


@dataclasses.dataclass(frozen=True)
class Machine:
    """A processor, as LLVM names it. `features` has the form "+avx2,-avx512f"."""

    triple: str
    cpu: str
    features: str

    @functools.cached_property
    def extensions(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

    @property
    def vectors(self) -> str | None:
        """The kind of vector instructions, or None if the machine has none that we use."""
        if self.triple.startswith(("aarch64", "arm64")):
            return "NEON"
        if not self.triple.startswith("x86_64") or not self.extensions >= _AVX2:
            return None
        return "AVX-512" if self.extensions >= _AVX512 else "AVX2"

    @property
    def lanes(self) -> int:
        """How many 32-bit elements a vector register holds."""
        return {"AVX-512": 16, "AVX2": 8}.get(self.vectors or "", 4)

    @property
    def registers(self) -> int:
        return 16 if self.vectors == "AVX2" else 32

    def masks(self, size: int) -> bool:
        """Whether the machine has masked loads and stores for elements of `size` bytes."""
        return self.vectors == "AVX-512" or (self.vectors == "AVX2" and size >= 4)

    @property
    def is_proven(self) -> bool:
        """Whether our code has run on such a machine or its emulator, so may be chosen unasked."""
        return self.vectors is not None and "linux" in self.triple


AVX2 = Machine("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma,+f16c")
NEON = Machine("aarch64-unknown-linux-gnu", "generic", "+neon")


@functools.cache
def llvmlite_problem() -> str | None:
    """Why llvmlite cannot be used, or None if it can. Other packages may pin an old one."""
    if importlib.util.find_spec("llvmlite") is None:
        return 'the extra "native" is not installed'
    try:
        version = importlib.import_module("llvmlite").__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_LLVMLITE:
            oldest = ".".join(map(str, _OLDEST_LLVMLITE))
            return f"llvmlite {version} is installed, and native code needs {oldest}"
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as failure:
        return f"llvmlite does not load ({failure})"
    return None


@functools.cache
def host() -> Machine | None:
    """This machine, or None without a usable llvmlite."""
    if llvmlite_problem():
        return None
    from llvmlite import binding

    triple = binding.get_process_triple()
    if (baseline := dataclasses.replace(NEON, triple=triple)).vectors == "NEON":
        # An ARM processor's name stands for extensions that LLVM does not list, so code made for it
        # could not be checked when another one loads it. Every ARM processor runs the baseline.
        return baseline
    return Machine(triple, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
