"""What each command does with its parsed arguments. Each returns its exit status."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...core import compat
from ...core.calls.launch import Launch
from ...core.errors import MinipallasError, ToolError
from ...core.settings import ENVIRONMENT_VARIABLE, forced_mode, rule_overlay
from ...lowering.table import Overlay
from ...lowering.target import Target
from .. import staging
from ..check import compilers
from ..check.targets import chosen_targets, default_names, get_target
from ..check.verdicts import Report, Result, check_launch, handed_over, identity, upstreams_result
from ..install import install
from ..install import migrate as migration
from ..install.staying import files_that_stay
from ..running.disguise import process_as_chip
from ..running.programs import as_program, parse_python, read_file, run_file, source_files
from ..running.runs import Run, runs_of
from ..running.scripts import Recording, Script, files_to_try, has_no_kernels
from ..text import plural, tool_error
from ..workbench.accuracy import Tolerance
from ..workbench.diff import compare_script
from ..workbench.explain import Explanation, Listing
from ..workbench.matrix import LEGEND, matrix_json, matrix_text
from ..workbench.rules_file import RulesFile
from ..workbench.upstream import lack_in_upstream
from ..workbench.verify import verify as verify_rules

Command = Callable[[Namespace, RulesFile], int]


def _show(options: Namespace, items: Sequence[Any], separator: str = "\n\n") -> None:
    if options.json:
        print(json.dumps([item.to_json() for item in items], indent=2))
    else:
        print(*items, sep=separator)


def _recordings(options: Namespace, rules: RulesFile, keep_inputs: bool = False) -> Iterator[Run]:
    """Each run of the user's code, with the targets that it stands for.

    A file of a folder that cannot be run is added to `options.failed`.
    """
    with rules.scope():
        is_unused = not compat.has_started_backends()
        targets = chosen_targets(options.targets or default_names())

    def runs(name: str) -> list[Run]:
        nonlocal is_unused
        restarts, is_unused = is_unused, False
        script = Script.parse(name, options.script_arguments, options.module, options.args)
        with rules.scope():
            return runs_of(
                script, targets, restarts, keep_inputs=keep_inputs, runs_kernels=not options.no_run
            )

    if options.module or not Path(options.file).is_dir():
        yield from runs(options.file)
        return
    found = 0
    for path in files_to_try(Path(options.file)):
        try:
            yield from runs(str(path))
            found += 1
        except ToolError as error:
            if not has_no_kernels(error):
                print(error, file=sys.stderr)
                options.failed.append(path)
    if not found:
        raise tool_error(options.file, "no script, notebook or test in it has called a kernel")


def _pairs(
    options: Namespace, recording: Recording, targets: dict[str, Target], chips_only: bool = True
) -> Iterator[tuple[Launch, str, Target]]:
    """Each kernel with each target that was asked for, or else that it allows."""
    for launch in recording.launches:
        allowed = default_names(launch, chips_only=chips_only)
        for name, target in targets.items():
            if options.targets or name in allowed:
                yield launch, name, target


def _complete(recording: Recording) -> Recording:
    """`recording`, unless an error stopped its script before any kernel was lowered."""
    if recording.failure is not None and not recording.launches:
        raise recording.failure
    if recording.failure is not None:
        print(f"The script stopped early: {recording.failure}", file=sys.stderr)
    for why in recording.unseen:
        print(f"Some calls may not have been seen: {why}.", file=sys.stderr)
    return recording


def check(options: Namespace, rules: RulesFile) -> int:
    timeout = options.timeout if options.compile else None
    results: list[Result] = []
    seen, lacking = set[Any](), set[str]()
    for recording, targets in _recordings(options, rules):
        for launch, name, target in _pairs(options, recording, targets, chips_only=False):
            if (key := (identity(launch), name)) in seen:  # Two files of a folder may call it.
                continue
            seen.add(key)
            results.append(check_launch(launch, name, target, timeout))
            if timeout and not compilers.is_installed(target):
                lacking.add(name)
        results += (
            upstreams_result(kernel, name, target)
            for kernel in recording.upstream
            for name, target in targets.items()
        )
        script = recording.script.program.name
        results += (
            Result(script.name, None, name, target.label, unchecked=why)
            for why in recording.unseen
            for name, target in targets.items()
        )
        failure = recording.failure
        if failure is not None and str(failure) not in map(str, Report(tuple(results)).problems):
            names = ",".join(targets)
            results.append(Result("(the script)", failure.location, names, names, (failure,)))
    report = Report(tuple(results))
    print(json.dumps(report.to_json(), indent=2) if options.json else report)
    return 2 if lacking or not (report.ok or report.problems) else int(not report.ok)


def profile(options: Namespace, rules: RulesFile) -> int:
    from ...lowering.calls import Call, is_table
    from ..tuning import plot
    from ..tuning.profile import profile_call
    from ..tuning.profiles import Profiles

    if options.plot:
        plot.require_matplotlib(options.plot)
    profiles, refusals = Profiles(), dict[str, None]()
    for recording, targets in _recordings(options, rules, keep_inputs=True):
        profiles.note_upstreams(recording.upstream)
        for launch, _, target in _pairs(options, _complete(recording), targets):
            if kernel := handed_over(launch, target):
                profiles.note_upstreams([kernel])
                continue
            arrays = {n: x for n, x in enumerate(recording.inputs.get(launch, ())) if is_table(x)}
            timeout = options.timeout if options.compile else None
            if timeout:
                compilers.require_installed(target, launch.location)
            try:
                profiles.append(
                    profile_call(Call(launch, recording.calls_of(launch), arrays), target, timeout)
                )
            except MinipallasError as refusal:
                refusals[f"{launch.name}: {type(refusal).__name__}: {refusal}"] = None
    if options.json:
        _show(options, profiles)
        for line in profiles.upstream_lines():
            print(line, file=sys.stderr)
    else:
        print(profiles)
    for text in refusals:
        print(text, file=sys.stderr)
    if options.plot and profiles:
        plot.plot_rooflines(profiles, options.plot)
    return int(bool(refusals))


def draw(options: Namespace, rules: RulesFile) -> int:
    from ...lowering.calls import Call, is_table
    from ..picture.draw import Picture

    output, calls = options.output, []
    if output and output.suffix.lower() != ".svg":
        raise tool_error(output, "is not the name of an SVG file", "End it with .svg.")
    for recording, _ in _recordings(options, rules, keep_inputs=True):
        for launch in _complete(recording).launches:
            arrays = {n: x for n, x in enumerate(recording.inputs.get(launch, ())) if is_table(x)}
            calls.append(Call(launch, arrays=arrays))
    picture = Picture(calls)
    try:
        (output.write_bytes if output else sys.stdout.buffer.write)(picture.svg.encode())
    except OSError as error:
        raise tool_error(output, f"cannot be written ({error.strerror})") from None
    print(picture, file=sys.stdout if output else sys.stderr)
    return 0


def matrix(options: Namespace, rules: RulesFile) -> int:
    with rules.scope():
        targets = chosen_targets(options.targets or default_names(chips_only=True))
        overlay = rule_overlay.value or Overlay()
    targets = {name: overlay.target_for(target) for name, target in targets.items()}
    if options.json:
        print(json.dumps({name: matrix_json(t) for name, t in targets.items()}, indent=2))
    else:
        print(*map(matrix_text, targets.values()), LEGEND, sep="\n\n")
    return 0


def run(options: Namespace, rules: RulesFile) -> int:
    parse_python(options.script)
    if options.interpret:
        os.environ[ENVIRONMENT_VARIABLE] = options.interpret
    install(upstream_for=options.upstream_for)
    posing = process_as_chip(options.chip) if options.chip else contextlib.nullcontext()
    with posing, rules.scope(), as_program(options.script, options.arguments):
        run_file(options.script)
    return 0


def migrate(options: Namespace, rules: RulesFile) -> int:
    writes = not (options.diff or options.check)
    notes = sys.stderr if options.diff else sys.stdout  # So that the output is a clean patch.
    changed = gaps = failed = 0
    results = []
    for path in dict.fromkeys(source_files(options.paths, (".py", ".pyi", ".ipynb"))):
        try:
            results.append(migration.migrate(path))
        except ToolError as error:
            print(error, file=sys.stderr)
            failed += 1
    staying = files_that_stay(results)
    for result in results:
        path = result.path
        if path in staying:
            print(f"{path}: stays on upstream Pallas, as {staying[path]}", file=notes)
            continue
        try:
            if result.changes and writes:
                result.write()
        except ToolError as error:
            print(error, file=sys.stderr)
            failed += 1
            continue
        if result.changes and options.diff:
            sys.stdout.buffer.write(result.diff())
        elif result.changes:
            print(f"{path}: {'rewritten' if writes else 'would be rewritten'}", file=notes)
        for line, name, reason in result.gaps:
            print(f"{path}:{line}: {name} {reason}", file=notes)
        changed, gaps = changed + result.changes, gaps + len(result.gaps)
    summary = [f"{plural(changed, 'file')} {'rewritten' if writes else 'to rewrite'}"]
    if gaps:
        summary.append(f"{plural(gaps, 'use')} of what minipallas lacks")
    if failed:
        summary.append(f"{plural(failed, 'file')} left alone")
    if staying:
        summary.append(f"{plural(len(staying), 'file')} for minipallas.install() to switch")
    print(", ".join(summary), file=notes)
    return 2 if failed else int(options.check and changed > 0)


def _view(options: Namespace, rules: RulesFile, make: Callable[[Launch, Target], Any]) -> int:
    views = [
        make(launch, target)
        for recording, targets in _recordings(options, rules)
        for launch, _, target in _pairs(options, _complete(recording), targets)
    ]
    _show(options, views)
    return int(not all(view.ok for view in views))


def explain(options: Namespace, rules: RulesFile) -> int:
    return _view(options, rules, Explanation.of)


def lower(options: Namespace, rules: RulesFile) -> int:
    return _view(options, rules, lambda launch, target: Listing.of(launch, target, options.stage))


def diff(options: Namespace, rules: RulesFile) -> int:
    comparisons, upstream = [], options.upstream or not options.rules
    lacks: dict[str, ToolError] = {}
    for recording, targets in _recordings(options, rules, keep_inputs=True):
        recording.launches = list(_complete(recording).inputs) or recording.launches
        pairs = [(launch, target) for launch, _, target in _pairs(options, recording, targets)]
        if upstream:
            pairs = _that_upstream_lowers(pairs, lacks)
        if lacks and options.targets:
            raise next(iter(lacks.values()))
        comparisons += compare_script(
            recording,
            pairs,
            rules,
            upstream=upstream,
            compile=not options.no_compile,
            timeout=options.timeout,
            ptx="ptx" in (options.interpret, forced_mode()),
        )
    if lacks and not comparisons:
        raise next(iter(lacks.values()))
    _show(options, comparisons)
    for label, lack in lacks.items():
        print(f"Nothing was compared for {label}. {lack.summary}.", file=sys.stderr)
    return int(not all(comparison.ok for comparison in comparisons))


def _that_upstream_lowers(
    pairs: list[tuple[Launch, Target]], lacks: dict[str, ToolError]
) -> list[tuple[Launch, Target]]:
    """Adds to `lacks` each target that is left out, with the reason."""
    lacks |= {target.label: lack for _, target in pairs if (lack := lack_in_upstream(target))}
    return [(launch, target) for launch, target in pairs if target.label not in lacks]


def _tolerance(options: Namespace) -> Tolerance:
    if options.range and not options.range[0] < options.range[1]:
        raise tool_error("--range", "is empty", "Give the lower limit first.")
    return Tolerance(options.ulps, options.atol, options.range and tuple(options.range))


def verify(options: Namespace, rules: RulesFile) -> int:
    targets = list(chosen_targets(options.targets).values()) if options.targets else [None]
    verdicts = [x for target in targets for x in verify_rules(rules, target, _tolerance(options))]
    _show(options, verdicts, separator="\n")
    return int(not all(verdict.ok for verdict in verdicts))


def stage(options: Namespace, rules: RulesFile) -> int:
    output = options.output
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise tool_error(output, "is not a file that can be written")
    if output and output.is_file() and read_file(output)[:4] not in (b"", b"diff", b"--- "):
        raise tool_error(output, "exists, and is no patch", "Give -o another name.")
    patch = staging.stage(
        options.rule,
        get_target(options.target),
        rules,
        checkout=options.jax,
        compile=not options.no_compile,
        allowed=_tolerance(options),
        timeout=options.timeout,
    )
    print(patch, file=sys.stdout if output else sys.stderr)
    (output.write_bytes if output else sys.stdout.buffer.write)(patch.diff.encode())
    return 0
