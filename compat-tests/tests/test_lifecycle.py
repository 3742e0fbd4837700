"""Start, wait, stop, pause, rename and removal."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import settings
from harness.client import IDLE
from harness.waiting import until

IGNORES_SIGTERM = ("sh", "-c", "echo ready; exec sleep 86400")
EXITS_ON_SIGUSR1 = ("sh", "-c", "trap 'exit 42' USR1; echo ready; sleep 86400 & wait")


def test_plain_wait_returns_at_once_for_a_created_container(docker, api):
    assert api.post(f"{docker.create('busybox').route}/wait").json["StatusCode"] == 0


def test_next_exit_wait_sends_headers_early_and_spans_the_coming_start(docker, api):
    container = docker.create("busybox", "sh", "-c", "exit 7")
    with api.open("POST", f"{container.route}/wait", condition="next-exit") as waiting:
        assert api.post(f"{container.route}/start", b"{}").status == 204
        assert json.load(waiting)["StatusCode"] == 7
    assert container.wait() == 7


def test_removed_wait_returns_the_code_after_the_deletion(docker, api):
    container = docker.create("--rm", "busybox", "sh", "-c", "exit 7")
    with api.open("POST", f"{container.route}/wait", condition="removed") as waiting:
        docker("start", container.id)
        assert json.load(waiting)["StatusCode"] == 7
    assert api.get(f"{container.route}/json").status == 404


@pytest.mark.smoke
def test_stop_sends_term_and_answers_after_the_exit(docker, api):
    container = docker.idle()
    assert api.post(f"{container.route}/stop", t=int(settings.TIMEOUT)).status == 204
    state = container.state
    assert (state["Status"], state["ExitCode"], state["Pid"]) == ("exited", 0, 0)


def test_pid_one_without_a_handler_ignores_term_and_is_killed(docker):
    container = docker.start("busybox", *IGNORES_SIGTERM)
    container.await_log("ready")
    docker("stop", "-t1", container.id)
    assert container.state["ExitCode"] == 137


def test_stop_uses_the_containers_own_timeout(docker):
    # Left to the default ten seconds, the handler would end the container with 0.
    script = "trap 'sleep 8; exit 0' TERM; echo ready; sleep 86400 & wait"
    container = docker.start("--stop-timeout=0", "busybox", "sh", "-c", script)
    container.await_log("ready")
    docker("stop", container.id)
    assert container.state["ExitCode"] == 137


def test_stop_uses_the_containers_own_signal(docker):
    container = docker.start("--stop-signal=USR1", "busybox", *EXITS_ON_SIGUSR1)
    container.await_log("ready")
    docker("stop", container.id)
    assert container.state["ExitCode"] == 42


def test_kill_delivers_the_chosen_signal(docker, api):
    container = docker.start("busybox", *EXITS_ON_SIGUSR1)
    container.await_log("ready")
    assert api.post(f"{container.route}/kill", signal="SIGUSR1").status == 204
    assert container.wait() == 42


def test_kill_refuses_an_unknown_signal(api, shared):
    assert api.post(f"{shared.route}/kill", signal="NONSENSE").status == 400


def test_init_passes_signals_on_so_that_term_gives_143(docker):
    container = docker.start("--init", "busybox", *IGNORES_SIGTERM)
    container.await_log("ready")
    docker("stop", container.id)
    assert container.state["ExitCode"] == 143


def test_running_container_is_not_removed_without_force(api, shared):
    assert api.call("DELETE", shared.route).status == 409
    assert shared.state["Running"]


def test_forced_removal_frees_the_name_before_it_answers(docker, api):
    name = settings.unique()
    container = docker.idle("--name", name)
    assert api.call("DELETE", container.route, force=1).status == 204
    docker.create("--name", name, "busybox")
    assert not container.exists()


def test_losers_of_a_removal_race_get_errors_that_clients_know(docker, api):
    container = docker.idle()
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: api.call("DELETE", container.route, force=1), range(4)))
    known = {
        404: "No such container",
        409: f"removal of container {container.id} is already in progress",
    }
    assert 204 in [reply.status for reply in replies]
    for reply in replies:
        assert reply.status == 204 or known[reply.status] in reply.message


@pytest.mark.smoke
def test_second_start_keeps_the_files_and_gets_a_new_stdin(docker):
    container = docker.create("-i", "busybox", "sh", "-c", "cat >>/notes; cat /notes")
    assert docker("start", "-ai", container.id, stdin=b"one ") == "one"
    assert docker("start", "-ai", container.id, stdin=b"two") == "one two"


def test_writes_stay_out_of_other_containers_of_the_image(docker, shared):
    shared.sh("touch /private")
    assert "private" not in docker("run", "--rm", "busybox", "ls", "/").split()


def test_restart_runs_the_command_again_and_does_not_trigger_auto_removal(docker):
    container = docker.idle("--rm")
    started = container.state["StartedAt"]
    docker("restart", container.id)
    container.await_log("ready", count=2)
    assert (container.state["Running"], container.state["StartedAt"] != started) == (True, True)


def test_rename_moves_the_name_of_a_created_or_running_container(docker, api, shared):
    for container in (docker.create("busybox"), shared):
        old, new = container.inspect()["Name"], settings.unique()
        docker("rename", container.id, new)
        assert docker("inspect", "--format={{.Id}} {{.Name}}", new) == f"{container.id} /{new}"
        assert api.get(f"/containers{old}/json").status == 404


def test_rename_to_a_taken_name_is_a_conflict(docker, api):
    name = settings.unique()
    docker.create("--name", name, "busybox")
    assert api.post(f"{docker.create('busybox').route}/rename", name=name).status == 409


@pytest.mark.smoke
def test_paused_container_does_no_work_until_unpaused(docker, shared):
    ticking = docker.start("busybox", "sh", "-c", "while :; do echo tick; sleep 0.1; done")
    ticking.await_log("tick")
    docker("pause", ticking.id)
    assert (ticking.state["Status"], ticking.state["Paused"]) == ("paused", True)
    # Sleep in another container, which a slow host delays as much: first until output in flight has
    # arrived, and then for the time of ten ticks.
    shared.sh("sleep 0.5")
    ticks = ticking.logs().count("tick")
    shared.sh("sleep 1")
    assert ticking.logs().count("tick") == ticks
    docker("unpause", ticking.id)
    ticking.await_log("tick", count=ticks + 2)


def test_paused_container_refuses_exec_and_a_second_pause(docker, api):
    container = docker.idle()
    docker("pause", container.id)
    assert api.post(f"{container.route}/exec", {"Cmd": ["true"]}).status == 409
    assert api.post(f"{container.route}/pause").status == 409


def test_paused_container_can_be_killed(docker):
    container = docker.idle()
    docker("pause", container.id)
    docker("kill", container.id)
    assert container.wait() == 137


def test_prune_removes_only_stopped_containers_that_match(docker, api):
    label = settings.unique()
    running = docker.idle("-l", label)
    doomed, spared = docker.create("-l", label, "busybox"), docker.create("busybox")
    pruned = api.post("/containers/prune", filters={"label": [label]}).json
    assert (pruned["ContainersDeleted"], docker.listed()) == ([doomed.id], [spared.id, running.id])


def test_top_lists_the_containers_processes(docker, shared):
    header, *rows = docker("top", shared.id).splitlines()
    assert {"PID", "CMD"} <= set(header.split())
    assert any(row.endswith("sleep 86400") for row in rows)


@pytest.mark.ours
def test_top_gives_pids_as_the_container_sees_them(api, shared):
    table = api.get(f"{shared.route}/top").json
    rows = [dict(zip(table["Titles"], row, strict=True)) for row in table["Processes"]]
    assert [row["PID"] for row in rows if row["CMD"] == " ".join(IDLE)] == ["1"]


def test_stopping_an_auto_removed_container_removes_it(docker):
    container = docker.idle("--rm")
    docker("stop", container.id)
    assert until(lambda: not container.exists(), "the container's removal")
