"""Changing a container's ttl and egress list, and ending its execs."""

import signal
import time

import pytest

from harness import network, processes, vm_routes
from harness.client import Container
from harness.daemon import bulkhead
from harness.mounts import ENGINE_SOCKET, client_inside, forwarder, socket_path
from harness.network import ELSEWHERE, OUTSIDE, reaches
from harness.policy import audit, labels, limit_in
from harness.waiting import read_until, until

pytestmark = pytest.mark.ours


def change(verb, container, value):
    """Runs `bulkhead ttl` or `bulkhead egress`, and returns `limit_in` its result."""
    return limit_in(
        bulkhead(verb, f"--socket={socket_path(container.docker)}", container.id, value)
    )


@pytest.fixture(scope="module")
def bounded(module_daemon):
    return module_daemon(config='[labels]\nttl = "1h"\negress = ["192.0.2.0/30"]')


@pytest.mark.slow
def test_ttl_is_extended_and_then_shortened(docker):
    container = docker.idle()
    assert change("ttl", container, "3s") == "exit 0"
    assert change("ttl", container, "1h") == "exit 0"
    time.sleep(4)
    assert container.state["Running"]
    assert change("ttl", container, "1s") == "exit 0"
    until(lambda: not container.exists(), "the container to expire")


@pytest.mark.slow
def test_new_ttl_holds_while_the_daemon_is_down(bounded):
    container = bounded.docker.idle()
    runner = container.state["Pid"]
    assert change("ttl", container, "2s") == "exit 0"
    bounded.stop(signal.SIGKILL)
    until(lambda: not processes.alive(runner), "the runner to end")
    journal = b"".join(
        path.read_bytes() for path in (bounded.data / "containers" / container.id).glob("journal*")
    )
    bounded.start()
    assert b"stopped by policy (ttl)" in journal
    until(lambda: not container.exists(), "the container to be removed")


def test_changes_keep_within_the_operators_bounds(bounded):
    container = bounded.docker.idle(*labels(ttl="10m", egress="none"))
    assert change("ttl", container, "1h") == "ttl"
    assert change("egress", container, "example.com") == "egress"
    assert "is not a duration" in change("ttl", container, "soon")
    assert "list is empty" in change("egress", container, "")
    assert [change("ttl", container, "50m"), change("egress", container, OUTSIDE)] == ["exit 0"] * 2
    bounded.stop()
    bounded.start()
    policy = container.inspect()["Policy"]
    assert (policy["Ttl"][:3], policy["Egress"]) == ("50m", [OUTSIDE])
    assert audit(bounded, "policy")[-1]["egress"] == [OUTSIDE]


def test_new_egress_list_ends_the_connections_that_it_does_not_allow(docker, probe_image):
    container = network.serve(docker, probe_image)
    with network.listening(OUTSIDE) as kept, network.listening(ELSEWHERE) as barred:
        dial = ("exec", "-i", container.id, "nc")
        with (
            docker.spawn(*dial, OUTSIDE, str(kept.getsockname()[1])) as first,
            docker.spawn(*dial, ELSEWHERE, str(barred.getsockname()[1])) as second,
            kept.accept()[0] as staying,
            barred.accept()[0] as ending,
        ):
            assert change("egress", container, OUTSIDE) == "exit 0"
            assert ending.recv(1) == b""
            until(lambda: container.sh("pidof nc").count(" ") == 0, "the second client to end")
            staying.sendall(b"still here")
            read_until(first.stdout.fileno(), b"still here")
            second.kill()
    with network.host_server(ELSEWHERE) as server:
        assert not reaches(container, ELSEWHERE, server.port)
        vm_routes.suspend(container)
        assert change("egress", container, f"{ELSEWHERE}:{server.port}") == "exit 0"
        assert reaches(container, ELSEWHERE, server.port)


def test_no_container_changes_a_policy_and_its_own_containers_follow_it(docker, files_image):
    options = (f"-v{ENGINE_SOCKET}:/socket", *labels(egress=f"{OUTSIDE},{ELSEWHERE}"))
    creator = forwarder(docker, files_image, "/socket", *options)
    inside = client_inside(creator)
    made = inside.create("busybox")
    for container in (creator, made):
        reply = inside.api.post(f"{container.route}/policy", {"Ttl": "1h"})
        assert (reply.status, "(socket-relay)" in reply.message) == (403, True)
    assert [change("egress", creator, OUTSIDE), change("ttl", creator, "1h")] == ["exit 0"] * 2
    followed, own = made.inspect()["Policy"], creator.inspect()["Policy"]
    assert (followed["Egress"], followed["ExpiresAt"]) == ([OUTSIDE], own["ExpiresAt"])
    assert limit_in(bulkhead("ttl", f"--socket={socket_path(docker)}", made.id, "2h")) == "ttl"
    inside("rm", made.id)


def test_nothing_that_a_container_has_made_escapes_or_blocks_its_new_list(docker, files_image):
    socket = f"-v{ENGINE_SOCKET}:/socket"
    creator = forwarder(docker, files_image, "/socket", socket)
    inside = client_inside(creator)
    inside.label = docker.label
    middle = forwarder(inside, files_image, "/socket", socket)
    below = client_inside(middle)
    below.label = docker.label
    grandchild = below.create("busybox").id
    inside("rm", "-f", middle.id)
    sidecar = inside.idle(f"--pid=container:{creator.id}").id
    resolving = inside.idle(f"--dns={OUTSIDE}").id
    (fork,) = inside.api.post(f"{docker.idle().route}/fork").json["Ids"]

    assert change("egress", creator, "none") == "exit 0"
    for one in (creator.id, grandchild, fork):
        assert Container(docker, one).inspect()["Policy"]["Egress"] == []
    for one in (sidecar, resolving):
        assert not Container(docker, one).state["Running"]
        assert limit_in(docker.attempt("start", one)) == "egress"


def test_list_of_a_shared_vm_or_beside_its_own_name_server_is_refused(docker):
    owner = docker.idle()
    docker.create(f"--pid=container:{owner.id}", "busybox")
    for container in (owner, docker.create(f"--dns={OUTSIDE}", "busybox")):
        assert change("egress", container, "none") == "egress"


def test_exec_is_signalled_with_its_children(shared):
    script = "trap 'echo got; exit 3' USR1; sleep 7654 & echo ready; wait"
    route = shared.create_exec("sh", "-c", script)
    assert shared.docker.api.post(f"{route}/kill").status == 409
    stream = shared.docker.api.hijack(f"{route}/start", {})
    until(lambda: "sleep 7654\n" in shared.sh("ps -o args; echo"), "the exec to run")
    flags = (f"--socket={socket_path(shared.docker)}", "--signal=USR1")
    assert bulkhead("kill-exec", *flags, route.removeprefix("/exec/")).code == 0
    assert b"got" in stream.read_to_end()
    details = shared.docker.api.get(f"{route}/json").json
    assert (details["ExitCode"], details["TimedOut"]) == (3, False)
    assert "sleep 7654" not in shared.sh("ps -o args")
    assert shared.docker.api.post(f"{route}/kill").status == 409


def test_exec_is_killed_at_its_time_limit_even_if_its_output_is_not_read(shared):
    route = shared.create_exec("sh", "-c", "touch /limited; yes 8765 & sleep 999", Timeout=2)
    stream = shared.docker.api.hijack(f"{route}/start", {})
    until(lambda: shared.try_sh("test -e /limited && ! pidof yes").code == 0, "the kill")
    stream.read_to_end()
    details = shared.docker.api.get(f"{route}/json").json
    assert (details["ExitCode"], details["TimedOut"]) == (137, True)
    assert (
        shared.docker.api.post(f"{shared.route}/exec", {"Cmd": ["true"], "Timeout": -1}).status
        == 400
    )


@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("idle-timeout", labels(idle_timeout="2s")),
        (
            "restart-unhealthy",
            [*labels(restart_unhealthy="true"), "--health-cmd=false", "--health-interval=0.2s"],
        ),
    ],
)
def test_container_that_policy_stopped_says_why(docker, key, options):
    container = docker.idle(*options)
    container.await_status("exited")
    assert container.state["Error"].startswith(f"stopped by policy ({key}): ")
