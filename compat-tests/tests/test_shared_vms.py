"""What is particular to containers that share a VM: policy, the scoped socket and failures."""

import os
import signal

import pytest

from harness import mounts, network, processes
from harness.mounts import ENGINE_SOCKET, client_inside, forwarder, socket_path
from harness.network import OUTSIDE, PORT, ask, reaches
from harness.policy import labels, refusal
from harness.waiting import until

pytestmark = pytest.mark.ours


@pytest.mark.slow
def test_sharers_outlive_the_daemon_and_take_a_new_joiner(new_daemon, probe_image):
    daemon = new_daemon()
    docker, source = daemon.docker, mounts.tree({"file": "bound"})
    owner = network.serve(docker, probe_image)
    join = f"--network=container:{owner.id}"
    staying = docker.idle(join, f"-v{source}:/m", image=probe_image)
    script = "trap 'sleep 2; echo last words; exit 7' USR1; echo ready; sleep 86400 & wait"
    ending = docker.start(join, "busybox", "sh", "-c", script)
    ending.await_log("ready")
    docker("kill", "-sUSR1", ending.id)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert (ending.wait(), ending.logs()) == (7, "ready\nlast words")
    assert staying.sh("cat /m/file") == "bound"
    assert ask(docker.idle(join, image=probe_image), "peer", "127.0.0.1", PORT) == "127.0.0.1"


@pytest.mark.slow
def test_vm_lives_until_its_last_container_has_ended(new_daemon):
    daemon = new_daemon()
    docker = daemon.docker
    owner = docker.idle()
    joiner = docker.idle(f"--network=container:{owner.id}")
    runner = owner.state["Pid"]
    docker("rm", "-f", owner.id)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert (joiner.sh("echo runs"), joiner.state["Pid"]) == ("runs", runner)
    docker("stop", joiner.id)
    until(lambda: not processes.alive(runner), "the runner to end")


def test_all_end_with_their_runner_and_start_again(docker):
    owner = docker.idle()
    joiner = docker.idle(f"--network=container:{owner.id}")
    os.kill(owner.state["Pid"], signal.SIGKILL)
    assert owner.wait() == joiner.wait() != 0
    docker("start", owner.id, joiner.id)
    assert joiner.sh("echo runs") == "runs"


def test_sidecar_has_its_owners_egress_list(docker, probe_image, outside):
    owner = docker.idle(*labels(egress="none"))
    sidecar = docker.idle(f"--network=container:{owner.id}", image=probe_image)
    assert not reaches(sidecar, OUTSIDE, outside.port)


@pytest.mark.parametrize("kind", ["network", "pid"])
def test_join_does_not_widen_the_joiners_egress_list(docker, shared, kind):
    options = (f"--{kind}=container:{shared.id}", *labels(egress="none"))
    assert refusal(docker, "run", *options, "busybox", "true") == "egress"


def test_join_does_not_widen_the_owners_egress_list(docker):
    owner = docker.idle(*labels(egress="none"))
    assert refusal(docker, "run", f"--pid=container:{owner.id}", "busybox", "true") == "egress"


def test_join_across_profiles_is_refused(new_daemon):
    daemon = new_daemon()
    owner = daemon.docker.idle()
    daemon.stop()
    daemon.config.write_text(f'profile = "hardened"\n{daemon.config.read_text()}')
    daemon.start()
    assert refusal(daemon.docker, "run", f"--pid=container:{owner.id}", "busybox") == "profile"


def test_through_the_socket_a_join_counts_as_entering_the_whole_vm(docker, files_image):
    socket = f"-v{socket_path(docker)}:{ENGINE_SOCKET}"
    job = forwarder(docker, files_image, ENGINE_SOCKET, socket)
    inside, plain = client_inside(job), docker.idle()
    for owner in (job, plain):
        assert inside("run", f"--network=container:{owner.id}", "busybox", "echo", "in") == "in"
    richer = docker.idle(f"--network=container:{plain.id}", f"-v{mounts.tree()}:/secret")
    for owner in (richer, plain):
        join = f"--pid=container:{owner.id}"
        assert refusal(inside, "run", join, "busybox", "true") == "socket-relay"
    assert refusal(inside, "exec", plain.id, "true") == "socket-relay"


def test_shared_vm_cannot_be_checkpointed(docker):
    owner = docker.idle()
    joiner = docker.idle(f"--network=container:{owner.id}")
    for container in (owner, joiner):
        reply = docker.api.post(f"{container.route}/checkpoints", {"CheckpointID": "one"})
        assert (reply.status >= 400, container.state["Running"]) == (True, True)
