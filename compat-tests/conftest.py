"""The suite's pytest hooks: they select the tests, set their timeouts and add to the report."""

import os
import re
from collections.abc import Generator

import pytest

from harness import settings
from harness.daemon import Daemon

pytest_plugins = ["harness.fixtures", "harness.mount_fixtures", "harness.network_fixtures"]

# A test with one of these markers runs only when the -m expression names the marker.
OPT_IN_MARKERS = {"cluster", "mounts", "runtimes", "soak", "tools", "upgrade"}


def pytest_configure() -> None:
    """Refuses to run outside the namespaces that `run` makes."""
    if "COMPAT_WORK" not in os.environ:
        raise pytest.UsageError("start the suite with compat-tests/run, which isolates it")


def _excluded_markers(marker_expression: str) -> set[str]:
    """Returns the markers whose tests do not apply to this run."""
    other_engines = {"kvm", "qemu"} - {settings.ENGINE}
    not_asked_for = OPT_IN_MARKERS - set(re.findall(r"\w+", marker_expression))
    bulkhead_only = set() if settings.IS_BULKHEAD else {"ours"}
    return other_engines | not_asked_for | bulkhead_only


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Deselects the tests that do not apply, and gives each of the others a timeout."""
    excluded = _excluded_markers(config.option.markexpr)
    deselected = [item for item in items if any(map(item.get_closest_marker, excluded))]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
    for item in items:
        timeout_factor = 120 if any(map(item.get_closest_marker, ("mounts", "soak"))) else 10
        item.add_marker(pytest.mark.timeout(settings.TIMEOUT * timeout_factor))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Adds the last lines of each running daemon's log to the report of a failure."""
    report = yield
    if report.failed:
        for daemon in Daemon.in_use:
            tail = daemon.log.read_text(errors="replace").splitlines()[-10:]
            report.sections.append((f"end of the log of {daemon.host}", "\n".join(tail)))
    return report


def pytest_unconfigure(config: pytest.Config) -> None:
    """Prints the closing count. A test whose setup or teardown failed counts as failed."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(config, "workerinput"):
        return
    passed, failed, errors = (
        {report.nodeid for report in reporter.stats.get(outcome, [])}
        for outcome in ("passed", "failed", "error")
    )
    reporter.write_line(f"{len(passed - errors)} passed, {len(failed | errors)} failed")
