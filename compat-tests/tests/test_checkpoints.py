"""Checkpoints: a container's memory and disk, saved together and resumed."""

import signal
import time

import pytest

from harness import network
from harness.api import demultiplex
from harness.waiting import until

pytestmark = pytest.mark.ours
# Counts in the shell's memory and in a file, and prints "broken" if the two ever differ. It reads
# the file with O_DIRECT, to bypass the guest's cache. A second process keeps the disk busy.
COUNTER = """
while :; do dd if=/bin/busybox of=/busy bs=256k oflag=direct conv=fsync 2>/dev/null || exit; done &
echo served >/tmp/index.html; httpd -h /tmp
n=0; echo 0 >/count
while kill -0 $!; do
    [ "$(dd if=/count iflag=direct bs=4k 2>/dev/null)" = $n ] || break
    n=$((n + 1))
    echo $n | dd of=/count conv=fsync 2>/dev/null
    echo $n
done
echo broken
"""


def counted(container):
    """Returns the numbers that COUNTER has printed so far."""
    log = container.docker.api.get(f"{container.route}/logs", stdout=1).body
    body = demultiplex(log)[0].decode().split()
    assert "broken" not in body
    return [int(word) for word in body]


def await_more(container):
    """Waits until COUNTER has counted two further."""
    wanted = len(counted(container)) + 2
    until(lambda: len(counted(container)) >= wanted, "the count to go on")


def checkpoints(container):
    return [one["Name"] for one in container.docker.api.get(f"{container.route}/checkpoints").json]


def create(container, name, stop=False, **body):
    request = {"CheckpointID": name, "Exit": stop, **body}
    return container.docker.api.post(f"{container.route}/checkpoints", request)


def start(container, name):
    return container.docker.api.post(f"{container.route}/start", checkpoint=name)


@pytest.mark.smoke
def test_counter_in_memory_goes_on_after_a_daemon_restart_with_io_in_flight(new_daemon):
    daemon = new_daemon(config="[start]\npool-size = 0")
    docker = daemon.docker
    container = docker.start("-p80", "busybox", "sh", "-c", COUNTER)
    await_more(container)
    docker("checkpoint", "create", container.id, "first")
    assert (container.state["Status"], container.state["ExitCode"]) == ("exited", 137)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert docker("checkpoint", "ls", container.id).split()[2:] == ["first"]
    before = int(time.time())
    docker("start", "--checkpoint=first", container.id)
    await_more(container)
    numbers = counted(container)
    assert numbers == list(range(1, len(numbers) + 1))
    assert before <= int(container.sh("date +%s")) <= time.time()
    port = network.published(container, "80/tcp")
    assert network.exchange("127.0.0.1", port, b"GET / HTTP/1.0\r\n\r\n").endswith(b"served\n")
    docker("checkpoint", "rm", container.id, "first")
    assert checkpoints(container) == []
    await_more(container)


def test_container_left_running_can_be_taken_back_again_and_again(docker):
    container = docker.start("busybox", "sh", "-c", COUNTER)
    await_more(container)
    assert create(container, "early").status == 201
    assert create(container, "early").status == 409
    container.sh("touch /later; sync")
    await_more(container)
    draws = set()
    for _ in range(2):
        docker("kill", container.id)
        earlier = counted(container)
        assert start(container, "early").status == 204
        await_more(container)
        assert 1 < counted(container)[len(earlier)] <= earlier[-1]
        draws.add(container.sh("test ! -e /later && head -c 16 /dev/urandom | md5sum"))
    assert len(draws) == 2
    assert "checkpoint" in [event["Action"] for event in container.events()]


def test_flood_of_output_is_logged_once_and_input_stays_open(docker):
    script = "seq 300000; read line; echo $line"
    container = docker.start("-i", "busybox", "sh", "-c", script)
    container.await_log("\n")
    assert create(container, "flood", stop=True).status == 201
    assert start(container, "flood").status == 204
    attached = docker.api.hijack(f"{container.route}/attach", stream=1, stdin=1)
    attached.socket.sendall(b"heard\n")
    assert container.wait() == 0
    attached.socket.close()
    assert container.logs().split() == [*map(str, range(1, 300001)), "heard"]


def test_what_cannot_be_saved_or_resumed_is_refused_and_nothing_is_lost(docker, daemon):
    container = docker.idle()
    docker("pause", container.id)
    assert "paused" in create(container, "one").message
    docker("unpause", container.id)
    assert create(container, "one").status == 201
    container.sh("echo kept >/later")
    docker("stop", container.id)
    assert "not running" in create(container, "two").message
    saved = daemon.data / "containers" / container.id / "checkpoints/one"
    (saved / "snapshot").write_bytes(b"damaged")
    assert "damaged" in start(container, "one").message
    docker("start", container.id)
    assert container.sh("cat /later") == "kept"
    assert "--rm" in create(docker.idle("--rm"), "one", stop=True).message


def test_checkpoint_of_a_cold_boot_and_of_its_own_restore_both_go_on(new_daemon):
    docker = new_daemon(config="[start]\npool-size = 0\ntemplates = false").docker
    container = docker.start("busybox", "sh", "-c", COUNTER)
    for name in ("first", "second"):
        await_more(container)
        assert create(container, name, stop=True).status == 201
        assert start(container, name).status == 204
    await_more(container)
    numbers = counted(container)
    assert numbers == list(range(1, len(numbers) + 1))


def test_bad_names_and_directories_are_refused(api, shared):
    for name in ("", "../up", "/root", "a/b", "x" * 300):
        assert create(shared, name).status == 400
    assert "checkpoint-dir" in create(shared, "one", CheckpointDir="/tmp").message
    assert start(shared, "absent").status == 404
    assert api.call("DELETE", f"{shared.route}/checkpoints/absent").status == 404
