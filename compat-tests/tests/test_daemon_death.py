"""Containers outlive the daemon, and the next daemon adopts them."""

import os
import signal
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from harness import processes
from harness.daemon import Daemon
from harness.waiting import until

pytestmark = pytest.mark.ours
COUNT = "n=0; while :; do echo $((n += 1)); sleep 0.2; done"
# Nothing can reach a container while no daemon runs, so these exit three seconds after a signal.
EXIT_AFTER_SIGNAL = "trap 'sleep 3; echo last words; exit 7' USR1; echo ready; sleep 86400 & wait"
CRASH_ONCE = f"[ -e /ran ] && echo again && exec sleep 86400; touch /ran; {EXIT_AFTER_SIGNAL}"


@pytest.fixture(scope="module")
def adopted(registry):
    """Containers whose daemon was killed and started again. Some of them exited in between."""
    daemon = Daemon(registry.url)
    daemon.start()
    with closing(daemon):
        docker = daemon.docker
        health = ("--health-cmd=true", "--health-interval=1s")
        counting = docker.start(*health, "busybox", "sh", "-c", COUNT)
        crashing = docker.start("--restart=on-failure", "busybox", "sh", "-c", CRASH_ONCE)
        ending = docker.start("busybox", "sh", "-c", EXIT_AFTER_SIGNAL)
        removed = docker.start("--rm", "busybox", "sh", "-c", EXIT_AFTER_SIGNAL)
        for container in (crashing, ending, removed):
            container.await_log("ready")
        before = counting.state
        exiting_pids = [one.state["Pid"] for one in (ending, removed)]
        # `docker kill` would count as a stop by the user, which cancels the restart policy.
        crashing.try_sh("kill -USR1 1")
        docker("kill", "-sUSR1", ending.id, removed.id)
        daemon.stop(signal.SIGKILL)
        until(
            lambda: not any(map(processes.alive, exiting_pids)), "two containers to end unattended"
        )
        daemon.start()
        yield SimpleNamespace(
            before=before, counting=counting, crashing=crashing, ending=ending, removed=removed
        )


def test_running_container_keeps_its_runner_and_takes_execs(adopted):
    state = adopted.counting.state
    assert [state[key] for key in ("Status", "Pid", "StartedAt")] == [
        adopted.before[key] for key in ("Status", "Pid", "StartedAt")
    ]
    assert adopted.counting.sh("echo here") == "here"


def test_no_log_line_is_lost_or_repeated(adopted):
    adopted.counting.await_log("\n", count=len(adopted.counting.logs().split()) + 3)
    numbers = [int(line) for line in adopted.counting.logs().split()]
    assert numbers == list(range(1, len(numbers) + 1))


def test_probing_goes_on(adopted):
    adopted.counting.await_health("healthy")
    last = adopted.counting.state["Health"]["Log"][-1]
    assert until(lambda: adopted.counting.state["Health"]["Log"][-1] != last, "another probe")


def test_exit_without_a_daemon_keeps_its_code_and_output(adopted):
    assert (adopted.ending.wait(), adopted.ending.logs()) == (7, "ready\nlast words")


def test_restart_without_a_daemon_is_counted(adopted):
    adopted.crashing.await_log("again")
    adopted.crashing.await_status("running")
    assert adopted.crashing.inspect()["RestartCount"] == 1


def test_auto_removal_is_finished(adopted):
    assert until(lambda: not adopted.removed.exists(), "the container's removal")


@pytest.mark.slow
def test_container_outlives_a_clean_shutdown_and_obeys_the_next_daemon(new_daemon):
    daemon = new_daemon()
    container = daemon.docker.idle()
    runner = container.state["Pid"]
    daemon.stop(signal.SIGTERM)
    assert processes.alive(runner)
    daemon.start()
    daemon.docker("stop", container.id)
    assert (container.state["Status"], container.state["ExitCode"]) == ("exited", 0)


@pytest.mark.slow
def test_after_a_host_reboot_each_policy_decides_what_starts(new_daemon):
    daemon = new_daemon()
    policies = ("always", "unless-stopped", "unless-stopped", "no")
    containers = [daemon.docker.idle(f"--restart={policy}") for policy in policies]
    stopped_always, stopped_unless, running_unless, running_plain = containers
    daemon.docker("stop", stopped_always.id, stopped_unless.id)
    victims = [pid for runner in daemon.runners() for pid in processes.family(runner)]
    daemon.stop(signal.SIGKILL)
    for pid in victims:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    until(lambda: not any(map(processes.alive, victims)), "the machines to end")
    daemon.start()
    for container in (stopped_always, running_unless):
        container.await_log("ready", count=2)
    assert [one.state["Status"] for one in (stopped_unless, running_plain)] == ["exited"] * 2
