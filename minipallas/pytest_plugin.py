"""`pytest -p minipallas.pytest_plugin` runs tests written for upstream Pallas on minipallas."""

from __future__ import annotations

import os
from typing import Any

from .core.settings import ENVIRONMENT_VARIABLE, MODE_WORDS
from .tools.install import install

# Before any conftest.py can import upstream Pallas.
install()


def pytest_addoption(parser: Any) -> None:
    parser.getgroup("minipallas").addoption(
        "--minipallas-interpret",
        choices=MODE_WORDS,
        type=str.lower,
        help="run every kernel in this interpret mode",
    )


def pytest_configure(config: Any) -> None:
    if mode := config.getoption("--minipallas-interpret"):
        os.environ[ENVIRONMENT_VARIABLE] = mode
