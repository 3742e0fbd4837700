"""Restart policies."""

import json
from itertools import pairwise

import pytest

from harness.waiting import until

EXITS_ONCE = "[ -e /ran ] || exec touch /ran; trap 'exit 0' TERM; echo ready; sleep 999 & wait"


@pytest.fixture(scope="module")
def gave_up(module_docker):
    """A container that kept failing until its policy's three restarts were used up."""
    script = "cat /proc/sys/kernel/random/boot_id; exit 2"
    container = module_docker.start("--restart=on-failure:3", "busybox", "sh", "-c", script)
    container.await_status("exited")
    return container


def test_on_failure_gives_up_after_its_count(gave_up):
    assert (gave_up.inspect()["RestartCount"], gave_up.state["ExitCode"]) == (3, 2)
    assert len(gave_up.logs().split()) == 4


def test_restarts_need_no_reboot(gave_up):
    assert len(set(gave_up.logs().split())) == 1


def test_each_restart_is_announced(gave_up):
    assert [event["Action"] for event in gave_up.events()] == ["create", *["start", "die"] * 4]


def test_delay_before_a_restart_doubles(gave_up):
    times = [event["timeNano"] / 1e9 for event in gave_up.events("event=start")]
    for (earlier, later), least in zip(pairwise(times), (0.1, 0.2, 0.4), strict=True):
        assert later - earlier >= least


def test_on_failure_leaves_a_success_alone(docker):
    container = docker.start("--restart=on-failure", "busybox", "true")
    container.await_status("exited")
    assert container.inspect()["RestartCount"] == 0


@pytest.mark.parametrize("policy", ["always", "unless-stopped"])
def test_policy_restarts_after_a_success_but_not_after_a_stop(docker, policy):
    container = docker.start(f"--restart={policy}", "busybox", "sh", "-c", EXITS_ONCE)
    container.await_log("ready")
    docker("stop", container.id)
    assert (container.state["Status"], container.inspect()["RestartCount"]) == ("exited", 1)


def test_crash_loop_shows_as_restarting_and_can_be_stopped(docker):
    container = docker.start("--restart=always", "busybox", "false")
    state = until(lambda: (now := container.state)["Restarting"] and now, "the back-off")
    assert (state["Status"], state["Running"], state["ExitCode"]) == ("restarting", True, 1)
    docker("stop", "-t1", container.id)
    container.await_status("exited")


def test_wait_returns_when_a_pending_restart_is_called_off(docker, api):
    container = docker.start("--restart=always", "busybox", "false")
    until(lambda: container.inspect()["RestartCount"] >= 6, "a back-off of seconds")
    with api.open("POST", f"{container.route}/wait") as waiting:
        docker("stop", "-t0", container.id)
        assert json.load(waiting)["StatusCode"] != 0


def test_update_changes_the_policy_of_a_running_container(docker):
    container = docker.idle()
    docker("update", "--restart=always", container.id)
    container.try_sh("kill 1")
    container.await_log("ready", count=2)
    assert container.inspect()["HostConfig"]["RestartPolicy"]["Name"] == "always"


def test_policy_conflicts_with_auto_removal(api):
    host_config = {"AutoRemove": True, "RestartPolicy": {"Name": "always"}}
    assert (
        api.post("/containers/create", {"Image": "busybox", "HostConfig": host_config}).status
        == 400
    )
