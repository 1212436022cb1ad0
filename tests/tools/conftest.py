import os
import textwrap

import jax
import pytest

from minipallas.tools import cli


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file in the working directory, which is a temporary one, and returns its name."""
    monkeypatch.chdir(tmp_path)

    def write(name, source):
        (tmp_path / name).write_text(textwrap.dedent(source).lstrip("\n"))
        return name

    return write


@pytest.fixture
def command(capfd, monkeypatch):
    """Runs `minipallas ...` in this process, and returns its status, output and error output."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    platforms = jax.config.jax_platforms

    def run(*words):
        capfd.readouterr()
        return cli.main(list(map(str, words))), *capfd.readouterr()

    yield run
    jax.config.update("jax_platforms", platforms)
