"""A module that aborts the passes, or hangs them, is a rejection, and the next is still judged."""

import sys

import pytest

from tests.mosaic.open_passes.passes import OpenPasses

WORKER = """
import json, os, signal, sys, time
for line in sys.stdin:
    text = json.loads(line)["text"]
    if text == "abort":
        print("F layout.cc:12] Check failed: rows == 8 (3 vs. 8)", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if text == "hang":
        time.sleep(600)
    if text == "raise":
        raise ImportError("no jaxlib")
    print(json.dumps(None if text == "fine" else text), flush=True)
"""


@pytest.fixture
def passes():
    with OpenPasses([sys.executable, "-c", WORKER]) as running:
        yield running


def test_it_outlives_an_abort_and_a_hang(passes):
    assert passes.ask("abort", 5) == "aborted: rows == N"
    assert passes.ask("fine", 5) is None
    assert passes.ask("hang", 5, seconds=0.2) == "timed out"
    assert passes.ask("Not implemented: axis 2 of vector<8x128xf32>", 5) == (
        "Not implemented: axis N of vector"
    )


def test_a_broken_worker_is_no_verdict(passes):
    with pytest.raises(AssertionError, match="no jaxlib"):
        passes.ask("raise", 5)
