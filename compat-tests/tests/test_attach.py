"""Hijacked connections to a container's own streams."""

from harness.api import demultiplex
from harness.waiting import read_until, until

# A command that writes to both streams, and the query that attaches to them.
BOTH = ("sh", "-c", "echo out; echo err >&2")
OUTPUT = {"stream": 1, "stdout": 1, "stderr": 1}


def test_upgraded_attach_before_start_gets_every_frame_and_then_the_close(docker, api):
    container = docker.create("busybox", *BOTH)
    stream = api.hijack(f"{container.route}/attach", **OUTPUT)
    assert stream.status == 101
    assert (stream.headers["connection"], stream.headers["upgrade"]) == ("Upgrade", "tcp")
    assert stream.headers["content-type"] == "application/vnd.docker.multiplexed-stream"
    docker("start", container.id)
    assert demultiplex(stream.read_to_end()) == (b"out\n", b"err\n")


def test_attach_without_upgrade_gets_200_and_unchunked_frames(docker, api):
    container = docker.create("busybox", *BOTH)
    stream = api.hijack(f"{container.route}/attach", upgrade=False, **OUTPUT)
    assert stream.status == 200
    assert not {"transfer-encoding", "content-length"} & set(stream.headers)
    docker("start", container.id)
    assert demultiplex(stream.read_to_end()) == (b"out\n", b"err\n")


def test_terminal_output_is_unframed_in_attach_and_logs(docker, api):
    container = docker.create("-t", "busybox", *BOTH)
    stream = api.hijack(f"{container.route}/attach", **OUTPUT)
    docker("start", container.id)
    assert stream.read_to_end() == b"out\r\nerr\r\n"
    container.wait()
    assert api.get(f"{container.route}/logs", stdout=1, stderr=1).body == b"out\r\nerr\r\n"


def test_output_keeps_flowing_after_the_clients_half_close(docker, api):
    container = docker.create("-i", "busybox", "sh", "-c", "cat; sleep 1; echo late")
    stream = api.hijack(f"{container.route}/attach", stdin=1, **OUTPUT)
    docker("start", container.id)
    stream.send_and_half_close(b"early\n")
    assert demultiplex(stream.read_to_end()) == (b"early\nlate\n", b"")


def test_stdin_outlives_an_attach_without_stdin_once(docker, api):
    container = docker.start("-i", "busybox", "cat")
    for word in ("first", "second"):
        stream = api.hijack(f"{container.route}/attach", stdin=1, **OUTPUT)
        stream.send_and_half_close(f"{word}\n".encode())
        stream.read_to_end()
        container.await_log(word)
    assert container.state["Running"]


def test_options_sent_as_a_body_do_not_reach_stdin(docker, api):
    container = docker.create("-i", "busybox", "cat")
    stream = api.hijack(f"{container.route}/attach", {"stream": True}, stdin=1, **OUTPUT)
    docker("start", container.id)
    stream.send_and_half_close(b"input")
    assert demultiplex(stream.read_to_end()) == (b"input", b"")


def test_chunked_body_that_never_ends_does_not_hold_up_the_attach(docker, api):
    container = docker.create("-i", "busybox", "echo", "out")
    stream = api.hijack(f"{container.route}/attach", upgrade=False, chunked=True, stdin=1, **OUTPUT)
    docker("start", container.id)
    assert demultiplex(stream.read_to_end()) == (b"out\n", b"")


def test_attach_joins_a_running_container_and_returns_its_code(docker):
    container = docker.start("-i", "busybox", "sh")
    with docker.spawn("attach", container.id) as client:
        client.stdin.write(b"echo $((6 * 7))\n")
        read_until(client.stdout.fileno(), b"42")
        client.stdin.write(b"exit 6\n")
        assert client.wait() == 6


def test_resize_changes_the_containers_terminal(docker, api):
    container = docker.idle("-it")
    assert api.post(f"{container.route}/resize", h=41, w=123).status == 200
    assert until(lambda: container.sh("stty size </proc/1/fd/1") == "41 123", "the new size")
