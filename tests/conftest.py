"""What has to be set before JAX is imported, and cleared between tests."""

import os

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


@pytest.fixture(autouse=True)
def forget_failed_programs():
    """JAX reports a device's last failure again at each `effects_barrier`, in any later test."""
    yield
    from jax._src import dispatch

    dispatch.runtime_tokens.clear()
