"""Reports peak memory beside pytest-benchmark's times."""

import pytest

import tests.conftest  # noqa: F401  (it keeps libtpu offline)

PEAKS = {}


@pytest.fixture
def record_memory(benchmark):
    """Notes what XLA allots to a compiled program: its arrays, and the most that it adds."""

    def record(compiled):
        analysis = compiled.memory_analysis()
        arrays = analysis.argument_size_in_bytes + analysis.output_size_in_bytes
        sizes = {"arrays_mib": arrays / 2**20, "extra_mib": analysis.temp_size_in_bytes / 2**20}
        benchmark.extra_info.update(sizes)
        PEAKS[benchmark.name] = sizes

    return record


def pytest_terminal_summary(terminalreporter):
    if PEAKS:
        terminalreporter.section("peak memory in MiB: arrays + extra")
    for name, sizes in PEAKS.items():
        terminalreporter.line("{:50} {arrays_mib:7.0f} + {extra_mib:.0f}".format(name, **sizes))
