"""Chooses the tests that apply to the engine, bounds their time and prints the closing count."""

import os
import re
from collections.abc import Generator

import pytest

from harness import settings
from harness.daemon import Daemon

pytest_plugins = ["harness.fixtures", "harness.mount_fixtures", "harness.network_fixtures"]

# A test with one of these markers runs only when the -m expression names the marker.
OPT_IN_MARKERS = {"soak", "upgrade"}


def pytest_configure() -> None:
    if "COMPAT_WORK" not in os.environ:
        raise pytest.UsageError("start the suite with compat-tests/run, which isolates it")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    foreign = {"kvm", "qemu"} - {settings.ENGINE} | (set() if settings.IS_BULKHEAD else {"ours"})
    foreign |= OPT_IN_MARKERS - set(re.findall(r"\w+", config.option.markexpr))
    left_out = [item for item in items if any(map(item.get_closest_marker, foreign))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]
    for item in items:
        timeout_factor = 120 if item.get_closest_marker("soak") else 10
        item.add_marker(pytest.mark.timeout(settings.TIMEOUT * timeout_factor))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for daemon in Daemon.in_use:
            tail = daemon.log.read_text(errors="replace").splitlines()[-10:]
            report.sections.append((f"end of the log of {daemon.host}", "\n".join(tail)))
    return report


def pytest_unconfigure(config: pytest.Config) -> None:
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(config, "workerinput"):
        return
    passed, failed, errors = (
        {report.nodeid for report in reporter.stats.get(outcome, [])}
        for outcome in ("passed", "failed", "error")
    )
    reporter.write_line(f"{len(passed - errors)} passed, {len(failed | errors)} failed")
