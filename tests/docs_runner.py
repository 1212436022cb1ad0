"""Runs the code blocks of one page, in order, in the working directory: `python -m ... PAGE`.

A `python` block is executed, or saved if `<!-- file: NAME -->` comes before it. In a `console`
block each `$ minipallas` command is run, and must print the lines shown, apart from their numbers,
their spacing and what `...` stands for. `<!-- not run: WHY -->` exempts a block.
A command that needs a vendor's compiler runs without it where that is not installed.
"""

import contextlib
import io
import re
import shlex
import sys
from pathlib import Path

from minipallas.tools import cli
from tests.helpers import missing_compilers

BLOCK = re.compile(r"(?ms)^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$")


def blurred(text):
    return re.sub(r"\s+", " ", re.sub(r"\d[\d.e+-]*", "0", text)).strip()


def without_missing_compilers(command, shown):
    """The command and its output, changed so that it only lowers if it cannot compile here."""
    compiles = re.match(r"minipallas (stage|diff|.* --compile)", command)
    targets = re.findall(r"--target (\w+)", command) or ["tpu", "triton"]
    if not compiles or "--no-compile" in command or not missing_compilers(*targets):
        return command, shown
    if "--compile" in command:
        return command.replace(" --compile", ""), shown.replace("compiled", "ok")
    return command.replace(compiles[0], f"{compiles[0]} --no-compile"), ""


def run_command(command, shown):
    program, *words = shlex.split(command, comments=True)
    assert program == "minipallas", f"cannot run {command}"
    output = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = cli.main(words)
    printed = output.buffer.getvalue().decode()
    assert status == 0 or (status == 1 and shown.strip()), f"{command} failed:\n{printed}"
    for part in re.split(r"\n|\.\.\.", shown):
        assert blurred(part) in blurred(printed), f"{command} did not print {part!r}:\n{printed}"


def run_page(page):
    names = {"__name__": "__main__"}
    for number, (note, language, text) in enumerate(BLOCK.findall(page.read_text("utf-8"))):
        if note.startswith("file: "):
            Path(note.removeprefix("file: ")).write_text(text, "utf-8")
        elif note.startswith("not run: ") or language == "text":
            continue
        elif language == "python":
            path = Path(f"block_{number}.py").absolute()
            path.write_text(text, "utf-8")
            exec(compile(text, path, "exec"), names)
        else:
            assert language == "console", f"block {number} of {page.name} has no known language"
            for entry in re.split(r"(?m)^\$ ", text)[1:]:
                run_command(*without_missing_compilers(*entry.split("\n", 1)))


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
