"""`pytest -p minipallas.pytest_plugin` runs tests written for upstream Pallas on minipallas."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Any

import pytest

from .core.calls.foreign import UpstreamKernel
from .core.calls.launch import OBSERVERS, Launch, Observer
from .core.errors import ArgumentError, MinipallasError
from .core.settings import ENVIRONMENT_VARIABLE, mode_words
from .core.subprocesses import stay_offline
from .lowering.target import Target
from .tools.check.targets import chosen_targets
from .tools.check.verdicts import Report, check_launch, distinct, handed_over
from .tools.install import install
from .tools.running.disguise import process_as_chip
from .tools.text import plural

# Before any conftest.py can import upstream Pallas.
install()


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("minipallas")
    group.addoption(
        "--minipallas-interpret",
        choices=mode_words(),
        type=str.lower,
        help="run every kernel in this interpret mode",
    )
    group.addoption(
        "--minipallas-as",
        "--as",
        metavar="CHIP",
        help="stay on the CPU, and make the tests see this chip, such as v6e or h100",
    )
    group.addoption(
        "--minipallas-check",
        metavar="TARGETS",
        help="fail a test if one of these targets, such as tpu,sm80, refuses its kernel",
    )
    group.addoption(
        "--minipallas-upstream-for",
        action="append",
        default=[],
        metavar="MODULE",
        help="leave the modules that match on upstream Pallas; repeat it for several",
    )


def pytest_load_initial_conftests(early_config: Any) -> None:
    """A conftest.py may already import the library, or ask for the chip."""
    _apply(early_config, early_config.known_args_namespace)


def pytest_configure(config: Any) -> None:
    """Applies the options if a conftest.py names this plugin, which loads it too late."""
    _apply(config, config.option)
    if config.option.minipallas_check:
        try:
            config.pluginmanager.register(_Checker(chosen_targets(config.option.minipallas_check)))
        except ArgumentError as error:
            raise pytest.UsageError(f"{error.summary}. {error.remedy}") from None


class _Checker(Observer):
    """A kernel that `jit` has cached is seen only by the first test that calls it."""

    def __init__(self, targets: dict[str, Target]) -> None:
        self._targets, self._launches, self._count = targets, list[Launch](), 0
        self._upstreams = set[UpstreamKernel]()

    def left_to_upstream(self, kernel: UpstreamKernel, can_give_zeros: bool) -> bool:
        self._upstreams.add(kernel)
        return False

    def lowering(self, launch: Launch, refusal: MinipallasError | None) -> bool:
        if refusal is None:  # Otherwise the test gets the error, and may expect it.
            self._launches.append(launch)
        return False

    def pytest_sessionstart(self) -> None:
        OBSERVERS.append(self)

    def pytest_sessionfinish(self) -> None:
        OBSERVERS.remove(self)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Any:
        result = yield
        launches, self._launches = distinct(self._launches), []
        pairs = itertools.product(launches, self._targets.items())
        report = Report(tuple(check_launch(x, name, target, None) for x, (name, target) in pairs))
        left = [{handed_over(x, target) for target in self._targets.values()} for x in launches]
        self._upstreams.update(kernel for kernels in left for kernel in kernels if kernel)
        self._count += left.count({None})
        if report.problems:
            pytest.fail(str(report), pytrace=False)
        return result

    def pytest_runtest_teardown(self) -> None:
        self._launches = []

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._count:
            names = ", ".join(target.label for target in self._targets.values())
            terminalreporter.write_line(
                f"minipallas checked {plural(self._count, 'call')} for {names}"
            )
        for line in sorted({f"{x.name}, as {x.why_unseen}" for x in self._upstreams}):
            terminalreporter.write_line(f"minipallas did not check {line}")


def _apply(config: Any, options: Any) -> None:
    install(upstream_for=options.minipallas_upstream_for)
    if options.minipallas_interpret:
        os.environ[ENVIRONMENT_VARIABLE] = options.minipallas_interpret
    if options.minipallas_as:
        stay_offline()
        posing = contextlib.ExitStack()
        config.add_cleanup(posing.close)
        try:
            posing.enter_context(process_as_chip(options.minipallas_as))
        except ArgumentError as error:
            raise pytest.UsageError(f"{error.summary}. {error.remedy}") from None
