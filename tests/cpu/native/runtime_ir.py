"""Generates `runtime.ll` from `runtime.c`: `python -m tests.cpu.native.runtime_ir CLANG`.

The file starts with a digest of its sources and of its own code. So a test can tell without a C
compiler that one of them was changed since.
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

import jax

SOURCE = Path(__file__).parents[3] / "minipallas/cpu/native/runtime.c"
GENERATED = SOURCE.with_suffix(".ll")
TRIPLES = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The IR is optimised here, so that a user's process has only to select its instructions.
FLAGS = """
    -std=c11 -Wall -Wextra -Wconversion -Werror -ffreestanding -nostdlibinc -fPIC -O2
    -fno-vectorize -fno-slp-vectorize -fno-unroll-loops -fno-strict-aliasing
    -fno-discard-value-names -S -emit-llvm
""".split()


def portable_ir(clang, triple):
    """Clang's IR, less its metadata, its groups of attributes, and the lines that name a target."""
    command = [clang, *FLAGS, f"--target={triple}", "-isystem", jax.ffi.include_dir()]
    text = subprocess.check_output([*command, SOURCE, "-o", "-"], text=True, timeout=120)
    text = re.sub(r"(?m)^(;|source_filename|target |attributes |!).*\n", "", text)
    text = re.sub(r"(?m) #\d+|, ![\w.]+ !\d+| +; preds = .*$", "", text)
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def with_header(code, source):
    """The text of the generated file, if `code` was made from the C in `source`."""
    recipe = Path(__file__).read_text("utf-8")
    digest = hashlib.sha256("\0".join([source, recipe, code]).encode()).hexdigest()
    return f"; Generated from runtime.c by `make runtime`. Do not edit.\n; {digest}\n\n{code}"


def is_current(generated, source):
    return generated == with_header(generated.partition("\n\n")[2], source)


def main(clang):
    code, *others = (portable_ir(clang, triple) for triple in TRIPLES)
    if any(other != code for other in others):
        sys.exit(f"{SOURCE.name} must give the same IR for each of {', '.join(TRIPLES)}.")
    GENERATED.write_text(with_header(code, SOURCE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
