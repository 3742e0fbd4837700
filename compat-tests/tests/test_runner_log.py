"""The log of a runner and its file server, and the causes that a failed VM is reported with."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from harness import settings
from harness.waiting import until

pytestmark = pytest.mark.ours
ENTRY = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z (FATAL|ERROR|WARN|INFO|DEBUG) [\w:]+: |\t")


def runner_log(daemon, container):
    return (daemon.data / "containers" / container.id / "runner.log").read_text()


@pytest.fixture(scope="module")
def verbose(module_daemon):
    """A daemon that logs at debug, with a copy of the guest kernel that a test may damage."""
    daemon = module_daemon()
    daemon.stop()
    kernel = shutil.copyfile(f"{settings.BULKHEAD}-vmlinux", daemon.home / "vmlinux")
    daemon.environment.update(BULKHEAD_LOG="debug", BULKHEAD_KERNEL=str(kernel))
    daemon.start()
    daemon.docker("pull", "busybox")
    return daemon


def test_runner_and_file_server_share_a_log_without_secrets(docker, daemon, scratch):
    container = docker.idle(f"-v{scratch}:/work", "-eTOKEN=hunter2")
    log = runner_log(daemon, container)
    assert all(ENTRY.match(line) for line in log.splitlines())
    assert "the runner started" in log
    assert "the file server started" in log
    assert "DEBUG" not in log
    assert "hunter2" not in log


def test_runner_logs_at_the_daemons_level(verbose):
    container = verbose.docker.idle()
    verbose.stop()
    verbose.start()
    wanted = "DEBUG runner::handshake: the daemon's abilities"
    until(lambda: wanted in runner_log(verbose, container), "the adoption to be logged")


def test_lines_of_init_are_logged_without_control_characters_and_rate_limited(docker, daemon):
    container = docker.idle("--privileged")
    container.sh(
        r"mknod /dev/serial c 5 1; yes $(printf 'oci-init: a\033b') | head -n 500 >/dev/serial"
    )
    until(lambda: runner_log(daemon, container).count("oci-init: ab\n") >= 10, "init's lines")
    docker("stop", "-t0", container.id)
    until(lambda: "suppressed" in runner_log(daemon, container), "the count of the rest")
    assert runner_log(daemon, container).count("oci-init") < 250


def test_guest_panic_is_logged_with_the_console(docker, daemon):
    container = docker.idle("--privileged")
    container.try_sh("echo c >/proc/sysrq-trigger")
    container.wait()
    fatal = runner_log(daemon, container).partition("FATAL runner: ")[2]
    assert fatal.startswith("the VM ended unexpectedly: the guest panicked")
    assert "Kernel panic" in fatal


def test_start_on_a_damaged_kernel_fails_with_the_cause(verbose):
    container = verbose.docker.create("busybox", "true")
    kernel = Path(verbose.environment["BULKHEAD_KERNEL"])
    intact = kernel.read_bytes()
    kernel.write_bytes(b"not a kernel" * 1000)
    try:
        result = verbose.docker.attempt("start", container.id)
    finally:
        kernel.write_bytes(intact)
    cause = {"kvm": "the runner failed: load the kernel", "qemu": "the console ended with:\nqemu"}
    assert result.code != 0
    assert cause[settings.ENGINE] in result.err


@pytest.mark.slow
def test_stopped_runner_is_adopted_and_exchanges_versions_once_it_continues(verbose):
    container = verbose.docker.idle()
    runner = container.state["Pid"]
    verbose.stop(signal.SIGKILL)
    os.kill(runner, signal.SIGSTOP)
    try:
        verbose.start()
        assert container.state["Status"] == "running"
    finally:
        os.kill(runner, signal.SIGCONT)
    told = re.compile(rf"adopted runner {runner}, of protocol version (\d+)")
    version = until(lambda: told.findall(verbose.log.read_text()), "the handshake")[0]
    assert f"adopted by a daemon of protocol version {version}" in runner_log(verbose, container)
    assert container.sh("echo well") == "well"
