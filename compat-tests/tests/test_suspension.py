"""Suspending a container, and what wakes it."""

import signal
import socket
import time

import pytest

from harness import mounts, network, processes, settings
from harness.network import PORT, address_of, ask, published
from harness.policy import labels, metrics, refusal
from harness.start_speed import mebibytes_of
from harness.vm_routes import attempt, is_suspended, resume, suspend
from harness.waiting import read_until, until

pytestmark = pytest.mark.ours
AFTER_A_SECOND = labels(suspend_after="1s")


def actions(container):
    events = container.events("event=suspend", "event=resume")
    return [event["Action"] for event in events]


def await_suspension(container):
    until(lambda: is_suspended(container), "the container to be suspended")


def await_a_later_suspension(docker):
    """Waits until a new idle container has been suspended, by when any other would have been."""
    await_suspension(docker.idle(*labels(suspend_after="3s")))


@pytest.mark.smoke
def test_memory_goes_to_the_host_and_comes_back(docker):
    container = docker.idle("--tmpfs=/m")
    fill = "for i in $(seq 30); do cat /bin/busybox; done >/m/file"
    before = container.sh(f"{fill}; tail -c 100000 /m/file | md5sum")
    family = processes.family(container.state["Pid"])
    awake = mebibytes_of(family)
    suspend(container)
    assert mebibytes_of(family) < awake - 50
    assert (container.state["Status"], container.state["Running"]) == ("running", True)
    assert container.sh("tail -c 100000 /m/file | md5sum") == before
    assert (is_suspended(container), actions(container)) == (False, ["suspend", "resume"])


def test_busy_container_uses_no_cpu_and_has_the_right_time_when_it_goes_on(docker):
    script = "echo ready; while :; do date +%s >>/times; done"
    container = docker.start("busybox", "sh", "-c", script)
    container.await_log("ready")
    suspend(container)
    family = processes.family(container.state["Pid"])
    used, suspended_at = processes.cpu_seconds(family), time.time()
    time.sleep(4)
    assert processes.cpu_seconds(family) - used < 0.1
    woken_at = time.time()
    resume(container)
    until(lambda: int(container.sh("tail -n1 /times")) >= int(woken_at), "a later time")
    times = map(int, container.sh("uniq /times").split())
    assert [one for one in times if suspended_at + 1 < one < woken_at - 2] == []


def test_looking_at_it_does_not_wake_it(docker):
    container = docker.idle("--health-cmd=true", "--health-interval=500ms")
    container.await_health("healthy")
    suspend(container)
    probes = container.state["Health"]["Log"]
    for command in (("ps", "--size"), ("inspect", "--size", container.id), ("system", "df")):
        docker(*command)
    assert container.logs() == "ready"
    assert docker("stats", "--no-stream", "--format={{.CPUPerc}} {{.PIDs}}", container.id) == (
        "0.00% 2"
    )
    assert (is_suspended(container), container.state["Health"]["Log"]) == (True, probes)
    resume(container)
    until(lambda: container.state["Health"]["Log"] != probes, "the next probe")
    assert container.state["Health"]["Status"] == "healthy"


def test_copy_input_and_signal_each_wake_it(docker, scratch):
    script = "trap 'echo signalled' USR1; echo ready; while :; do read line && echo $line; done"
    container = docker.start("-i", "busybox", "sh", "-c", script)
    container.await_log("ready")
    suspend(container)
    docker("cp", f"{container.id}:/etc/hostname", str(scratch))
    assert (scratch / "hostname").read_text().strip() == container.id[:12]
    with docker.api.hijack(f"{container.route}/attach", stream=1, stdin=1).socket as stdin:
        suspend(container)
        stdin.sendall(b"typed\n")
        container.await_log("typed")
    suspend(container)
    docker("kill", "-sUSR1", container.id)
    container.await_log("signalled")


@pytest.mark.smoke
def test_traffic_wakes_it_while_no_daemon_runs_and_connections_survive(new_daemon, probe_image):
    daemon = new_daemon()
    container = network.serve(daemon.docker, probe_image, f"-p{PORT}")
    port = published(container)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"echo\nbefore\n")
        read_until(connection.fileno(), b"before")
        suspend(container)
        daemon.stop(signal.SIGKILL)
        connection.sendall(b"after\n")
        read_until(connection.fileno(), b"after")
    daemon.start()
    assert not is_suspended(container)
    suspend(container)
    daemon.stop()
    daemon.start()
    assert is_suspended(container)
    assert ask(None, "upload", "127.0.0.1", port, 1000) == "1000"


def test_datagram_and_peer_each_wake_it(docker, probe_image):
    container = network.serve(docker, probe_image, f"-p{PORT}/udp")
    peer = docker.idle(image=probe_image)
    suspend(container)
    assert ask(None, "datagram", "127.0.0.1", published(container, f"{PORT}/udp"), 100) == "100"
    suspend(container)
    assert ask(peer, "peer", address_of(container), PORT) == address_of(peer)


def test_changes_to_a_bind_are_seen_and_open_files_survive(docker):
    source = mounts.tree({"file": "old", "log": ""})
    script = "exec 3>>/m/log; trap 'cat /m/file >&3; echo done' USR1; cat /m/file; echo ready"
    loop = "while :; do sleep 86400 & wait; done"
    container = docker.start(f"-v{source}:/m", "busybox", "sh", "-c", f"{script}; {loop}")
    container.await_log("ready")
    suspend(container)
    (source / "file").write_text("new")
    assert is_suspended(container)
    docker("kill", "-sUSR1", container.id)
    container.await_log("done")
    assert (source / "log").read_text() == "new"


@pytest.mark.slow
def test_stop_removal_and_ttl_work_as_ever(docker):
    stopped, removed = docker.idle(), docker.idle()
    expiring = docker.idle(*labels(ttl=f"{round(5 * settings.TIMEOUT_FACTOR)}s"))
    for container in (expiring, stopped, removed):
        suspend(container)
    docker("stop", stopped.id)
    assert (stopped.state["ExitCode"], is_suspended(stopped)) == (0, False)
    docker("rm", "-f", removed.id)
    until(lambda: not expiring.exists(), "the container to expire")


def test_paused_container_stays_paused(docker):
    container = docker.idle()
    docker("pause", container.id)
    suspend(container)
    resume(container)
    assert container.state["Status"] == "paused"
    suspend(container)
    docker("unpause", container.id)
    assert container.sh("echo runs") == "runs"


def test_routes_say_when_there_is_nothing_to_do(docker, api):
    container = docker.idle()
    verbs = ("resume", "suspend", "suspend", "resume")
    assert [api.post(f"{container.route}/{verb}").status for verb in verbs] == [304, 204, 304, 204]
    docker("stop", container.id)
    result = attempt("suspend", container)
    assert (result.code, "is not running" in result.err) == (1, True)


def test_idle_container_is_suspended_each_time_despite_its_health_check(docker):
    container = docker.idle(*AFTER_A_SECOND, "--health-cmd=true", "--health-interval=500ms")
    for _ in range(2):
        await_suspension(container)
        assert container.sh("echo woken") == "woken"
    assert container.inspect()["Policy"]["SuspendAfter"] == "1s"


@pytest.mark.slow
def test_health_check_that_hangs_fails_a_suspension_and_holds_up_no_command(docker):
    container = docker.idle(
        "--health-cmd=sleep 998", "--health-interval=0.1s", "--health-timeout=1h"
    )
    until(lambda: "sleep 998" in container.sh("ps -o args"), "the probe")
    assert "busy with a health check" in docker.api.post(f"{container.route}/suspend").message
    docker("stop", container.id)


@pytest.mark.slow
def test_computing_an_exec_and_a_connection_are_not_idle(docker, probe_image):
    computing = docker.start(*AFTER_A_SECOND, "busybox", "sh", "-c", "while :; do :; done")
    entered = docker.idle(*AFTER_A_SECOND)
    serving = network.serve(docker, probe_image, *AFTER_A_SECOND, f"-p{PORT}")
    with (
        docker.spawn("exec", entered.id, "sh", "-c", "echo in; sleep 86400") as process,
        socket.create_connection(("127.0.0.1", published(serving))) as connection,
    ):
        read_until(process.stdout.fileno(), b"in")
        connection.sendall(b"echo\nin\n")
        read_until(connection.fileno(), b"in")
        await_a_later_suspension(docker)
        assert [is_suspended(one) for one in (computing, entered, serving)] == [False] * 3


def test_shared_vm_is_suspended_only_when_all_are_idle(docker):
    owner = docker.idle(*AFTER_A_SECOND)
    join = f"--network=container:{owner.id}"
    willing, unwilling = docker.idle(join, *AFTER_A_SECOND), docker.idle(join)
    await_a_later_suspension(docker)
    assert not is_suspended(owner)
    docker("stop", unwilling.id)
    until(lambda: is_suspended(owner) and is_suspended(willing), "both to be suspended")
    assert willing.sh("echo woken") == "woken"


def test_copy_from_any_container_of_the_vm_refuses_a_suspension(docker):
    owner = docker.idle()
    sidecar = docker.idle(f"--network=container:{owner.id}")
    # This is more than the buffers on its way hold, so the copy lasts until its client has read it.
    sidecar.sh("truncate -s 1G /large")
    with docker.spawn("cp", f"{sidecar.id}:/large", "-") as copy:
        assert copy.stdout.read(1)
        assert "its files are being copied" in attempt("suspend", sidecar).err
        assert "another container in its VM are being copied" in attempt("suspend", owner).err
    until(lambda: attempt("suspend", owner).code == 0, "the copy to end")


@pytest.mark.slow
def test_operators_default_applies_and_is_counted(new_daemon):
    docker = new_daemon(config='[labels]\nsuspend-after = "1s"').docker
    assert refusal(docker, "create", *labels(suspend_after="1h"), "busybox") == "suspend-after"
    container = docker.idle()
    await_suspension(container)
    counted = metrics(docker.api.get("/metrics").body)
    names = ("suspended_containers", "suspensions_total", "resumes_total")
    assert [counted[f"bulkhead_{name}"] for name in names] == [1, 1, 0]


@pytest.mark.slow
def test_wake_that_the_host_has_no_room_for_fails_and_a_stop_does_not(new_daemon):
    daemon = new_daemon()
    container = daemon.docker.idle()
    daemon.stop()
    daemon.config.write_text(f'{daemon.config.read_text()}[admission]\nmin-free-memory = "999t"\n')
    daemon.start()
    suspend(container)
    assert "no room to wake it" in container.try_sh("true").out
    assert (attempt("resume", container).code, is_suspended(container)) == (1, True)
    daemon.docker("stop", container.id)
    assert container.state["ExitCode"] == 0


def test_through_the_socket_only_a_container_in_reach_is_suspended_or_forked(docker, files_image):
    engine = f"-v{mounts.socket_path(docker)}:{mounts.ENGINE_SOCKET}"
    inside = mounts.client_inside(
        mounts.forwarder(docker, files_image, mounts.ENGINE_SOCKET, engine)
    ).api
    plain, richer = docker.idle(), docker.idle(f"-v{mounts.tree()}:/secret")
    for container, statuses in ((plain, [204, 204, 201]), (richer, [403] * 3)):
        verbs = ("suspend", "resume", "fork")
        assert [inside.post(f"{container.route}/{verb}").status for verb in verbs] == statuses
