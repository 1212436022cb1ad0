"""The `minipallas` command: its arguments. `commands` does the work."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ... import __version__
from ...core.compat import HOST_PLATFORM
from ...core.errors import MinipallasError
from ...core.settings import mode_words
from ...core.subprocesses import DEFAULT_TIMEOUT, stay_offline
from ..workbench.rules_file import RulesFile
from . import commands
from .interrupts import INTERRUPTED, certain_interrupts

Parser = argparse.ArgumentParser
_TARGETS = "cpu, tpu, triton, v4, v5e, v5p, v6e, 7x, sm75, sm80, sm90, sm100, sm120 or rocm"


def _positive(text: str) -> float:
    number = float(text)
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return number


def _script(parser: Parser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE[:FUNCTION]",
        help="a script, notebook or file of tests that calls kernels, or a folder of them; it is "
        "run on the CPU, with what follows -- as its arguments. FUNCTION is called instead if it "
        "takes no arguments, and otherwise picks out the kernels that it is or calls",
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="FILE is a module, such as package.module"
    )
    parser.add_argument(
        "--args",
        nargs="*",
        metavar="ARG",
        help="trace FUNCTION for these: 'float32[16,128]', a Python literal, or NAME= either",
    )
    parser.add_argument(
        "--no-run", action="store_true", help="execute no kernel; each call gives zeros"
    )


def _targets(parser: Parser, default: str) -> None:
    parser.add_argument(
        "--target",
        "--targets",
        "-t",
        dest="targets",
        action="append",
        metavar="T",
        help=f"{_TARGETS}; repeat it, or use commas, for several (default: {default})",
    )


def _json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _timeout(parser: Parser) -> None:
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="the time limit of each compiler or subprocess (default: %(default)g)",
    )


def _kernel_options(parser: Parser, default: str = "each backend that a kernel allows") -> None:
    _script(parser)
    _targets(parser, default)
    _json(parser)


def _check(parser: Parser) -> None:
    _kernel_options(parser, "the CPU and each backend that a kernel allows")
    parser.add_argument("--compile", action="store_true", help="also run the vendors' compilers")
    _timeout(parser)


def _profile(parser: Parser) -> None:
    _kernel_options(parser)
    parser.add_argument(
        "--compile", action="store_true", help="add the vendors' compilers' figures"
    )
    parser.add_argument("--plot", type=Path, metavar="IMAGE", help="draw the roofline in this file")
    _timeout(parser)


def _draw(parser: Parser) -> None:
    _script(parser)
    parser.add_argument(
        "--output", "-o", type=Path, metavar="SVG", help="the image's file (default: print it)"
    )
    parser.set_defaults(targets=[HOST_PLATFORM])


def _matrix(parser: Parser) -> None:
    _targets(parser, "tpu and triton")
    _json(parser)


def _run(parser: Parser) -> None:
    parser.add_argument(
        "--interpret", choices=mode_words(), type=str.lower, help="run every kernel in this mode"
    )
    parser.add_argument(
        "--as",
        dest="chip",
        metavar="CHIP",
        help="stay on the CPU, and make the script see this chip, such as v6e or h100",
    )
    parser.add_argument(
        "--upstream-for",
        action="append",
        default=[],
        metavar="MODULE",
        help="leave the modules that match on upstream Pallas; repeat it for several",
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")


def _migrate(parser: Parser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="files or folders")
    parser.add_argument("--diff", action="store_true", help="print the changes; write nothing")
    parser.add_argument(
        "--check", action="store_true", help="write nothing; exit 1 if a file would change"
    )


def _lower(parser: Parser) -> None:
    _kernel_options(parser)
    parser.add_argument(
        "--stage",
        default="mlir",
        metavar="S",
        help="jaxpr, the name of a pass, ir (after the last pass) or mlir (the default)",
    )


def _diff(parser: Parser) -> None:
    _kernel_options(parser)
    parser.add_argument(
        "--upstream",
        action="store_true",
        help="compare with upstream Pallas, as is done anyway without --rules",
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="do not count TPU bundles or PTX instructions"
    )
    parser.add_argument(
        "--interpret",
        choices=["ptx"],
        help="get a GPU's values from the compiled PTX, not from the Triton IR",
    )
    _timeout(parser)


def _ulps(parser: Parser) -> None:
    parser.add_argument(
        "--ulps",
        type=float,
        metavar="N",
        help="the error allowed in floats (default: 32, or 2 for dtypes under 32 bits)",
    )
    parser.add_argument(
        "--atol", type=_positive, default=0.0, metavar="X", help="also allow this absolute error"
    )
    parser.add_argument(
        "--range", type=float, nargs=2, metavar=("LOW", "HIGH"), help="try only such inputs"
    )
    # Otherwise argparse takes a limit such as -1e9 for an option.
    parser._negative_number_matcher = re.compile(r"-(\.?\d|inf)")


def _verify(parser: Parser) -> None:
    _targets(parser, "each rule's own, or the CPU")
    _ulps(parser)
    _json(parser)


def _stage(parser: Parser) -> None:
    parser.add_argument("rule", metavar="RULE", help="an op, such as cumsum, or a rule's name")
    parser.add_argument(
        "--target", "-t", required=True, metavar="T", help=_TARGETS.removeprefix("cpu, ")
    )
    parser.add_argument(
        "--jax", type=Path, metavar="CHECKOUT", help="JAX's source (default: the installed JAX)"
    )
    parser.add_argument(
        "--output", "-o", type=Path, metavar="PATCH", help="the patch's file (default: print it)"
    )
    parser.add_argument(
        "--no-compile", action="store_true", help="prove it without the vendor's compiler"
    )
    _ulps(parser)
    _timeout(parser)


# For each command: what it does, what adds its arguments, and what runs it.
COMMANDS: dict[str, tuple[str, Callable[[Parser], None], commands.Command]] = {
    "check": ("report every problem with a script's kernels", _check, commands.check),
    "profile": ("estimate what each kernel costs on a chip", _profile, commands.profile),
    "draw": ("draw the blocks that each step reads and writes", _draw, commands.draw),
    "matrix": ("print the dtypes in which each op is native", _matrix, commands.matrix),
    "run": ("run a script with minipallas in place of upstream Pallas", _run, commands.run),
    "migrate": ("rewrite Pallas imports to minipallas", _migrate, commands.migrate),
    "explain": ("show the rules that lower each line", _kernel_options, commands.explain),
    "lower": ("print a kernel's jaxpr, IR or MLIR", _lower, commands.lower),
    "diff": ("compare two lowerings of a script's kernels", _diff, commands.diff),
    "verify": ("try the rules of --rules against plain JAX", _verify, commands.verify),
    "stage": ("turn an expansion into a proved patch for upstream Pallas", _stage, commands.stage),
}


def build_parser() -> Parser:
    parser = Parser(
        prog="minipallas",
        description="Checks, lowers and compares Pallas kernels, with no TPU or GPU.",
        epilog="Exit status: 0 if all is well, 1 if a problem was found, 2 if the job could not "
        "be done.",
    )
    parser.add_argument("--version", action="version", version=f"minipallas {__version__}")
    subparsers = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, (summary, add_arguments, command) in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        subparser.add_argument(
            "--rules",
            type=Path,
            metavar="FILE",
            required=name == "verify",
            help="a Python file whose lowering rules go ahead of the built-in ones",
        )
        add_arguments(subparser)
        subparser.set_defaults(command=command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words and words[0] not in ("run", "migrate") else len(words)
    options = build_parser().parse_args(words[:end], argparse.Namespace())
    options.script_arguments = words[end + 1 :]
    if options.name != "run" or options.chip or options.interpret not in (None, "0", "false"):
        stay_offline()
    options.failed = []
    try:
        # What Ctrl-C means to a script that is only run is its own affair.
        with contextlib.nullcontext() if options.name == "run" else certain_interrupts():
            rules = RulesFile.load(options.rules) if options.rules else RulesFile()
            status = options.command(options, rules)
            sys.stdout.flush()
        return 2 if options.failed else status
    except MinipallasError as error:
        print(f"minipallas.{type(error).__name__}: {error}", file=sys.stderr)
        return 1 if options.name == "run" else 2
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
