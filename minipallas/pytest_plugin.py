"""`pytest -p minipallas.pytest_plugin` runs tests written for upstream Pallas on minipallas."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import pytest

from .core.errors import ArgumentError
from .core.settings import ENVIRONMENT_VARIABLE, MODE_WORDS
from .core.subprocesses import stay_offline
from .tools.disguise import process_as_chip
from .tools.install import install

# Before any conftest.py can import upstream Pallas.
install()


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("minipallas")
    group.addoption(
        "--minipallas-interpret",
        choices=MODE_WORDS,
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
    """For a conftest.py that names this plugin in `pytest_plugins`, which is loaded too late."""
    _apply(config, config.option)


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
