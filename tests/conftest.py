"""What has to be set before JAX is imported, checked in every test, and cleared between tests."""

import importlib.util
import os
import weakref
from pathlib import Path
from unittest import mock

import pytest

# Left to itself, libtpu asks the cloud's metadata server what machine this is. These are spelt out,
# not taken from the package, because importing the package imports JAX.
os.environ.update(
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
    TPU_LOG_DIR="disabled",
)
if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):  # There is no GPU.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.pop("MINIPALLAS_INTERPRET", None)
os.environ.setdefault("MINIPALLAS_KERNEL_CACHE", str(Path(__file__).parents[1] / ".kernel_cache"))


@pytest.fixture(autouse=True)
def forget_failed_programs():
    """JAX reports a device's last failure again at each `effects_barrier`, in any later test."""
    yield
    from jax._src import dispatch

    dispatch.runtime_tokens.clear()


def pytest_runtest_setup(item):
    if item.get_closest_marker("upstream_triton") and not importlib.util.find_spec("jaxlib.triton"):
        pytest.skip("this JAX has no Triton backend")


def pytest_configure(config):
    from minipallas.lowering.pipeline import Pipeline

    config.addinivalue_line("markers", "internal_error: means to cause a pl.InternalError")
    Pipeline.inspect = inspect_stage


# For each pipeline, the name of its latest stage and what that held when it was recorded.
_latest = weakref.WeakKeyDictionary()


def inspect_stage(pipeline, name):
    """Verifies a pass's kernel, and that the pass left the one it was given as it was.

    A pass can reach a still earlier kernel only through what that shares with the given one.
    """
    from minipallas.lowering.ir.verifier import MalformedKernel, verify

    kernel = pipeline.stages[name]
    given, held = _latest.get(pipeline, (None, None))
    # A target that refused the kernel has left no stage behind.
    if given in pipeline.stages and given != name and contents(pipeline.stages[given]) != held:
        raise MalformedKernel(f"the pass {name} changed the stage {given}")
    if kernel is not pipeline.stages.get(given):
        try:
            # From "views" on, the CPU's passes work for its own emitters, which assume less.
            verify(
                kernel, strict=not pipeline.target.is_plain_jax or "views" not in pipeline.stages
            )
        except MalformedKernel as fault:
            raise MalformedKernel(f"after {name}, {fault}") from None
        held = contents(kernel)
    _latest[pipeline] = name, held


def contents(kernel):
    """Every field that can be assigned to. Ops, values and regions compare by identity."""
    regions = [kernel.body, *(buffer.index_map for buffer in kernel.buffers)]
    values, found = [buffer.ref for buffer in kernel.buffers], []
    for region in regions:
        found.append((region.args, tuple(region.ops), region.results))
        values += region.args
        for op in region.ops:
            params = tuple(op.params), tuple(map(id, op.params.values()))
            found.append((op.name, op.operands, op.results, params, op.regions))
            found.append((op.effectful, op.rule))
            regions += op.regions
            values += op.results
    return found, [(value.type, value.producer, value.facts) for value in values]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """An `InternalError` is a bug, also in a test that would take any refusal."""
    from minipallas import InternalError

    made, initialise = [], InternalError.__init__

    def noting(error, **fields):
        initialise(error, **fields)
        made.append(error)

    with mock.patch.object(InternalError, "__init__", noting):
        try:
            result = yield
        except (pytest.skip.Exception, pytest.xfail.Exception):
            if not made:
                raise
            result = None
    if made and not item.get_closest_marker("internal_error"):
        raise AssertionError(f"the test caught an InternalError: {made[0]}") from made[0]
    return result
