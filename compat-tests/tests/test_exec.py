"""More processes in a running container."""

import os
from concurrent.futures import ThreadPoolExecutor

import docker as sdk
import pytest

from harness import images, settings
from harness.api import demultiplex
from harness.waiting import until


@pytest.mark.smoke
def test_exec_separates_streams_and_returns_the_exit_code(shared):
    result = shared.try_sh("echo out; echo err >&2; exit 4")
    assert (result.code, result.stdout, result.stderr) == (4, b"out\n", b"err\n")


@pytest.mark.smoke
def test_exec_passes_binary_input_through_and_ends_with_it(docker, shared):
    data = os.urandom(1 << 20)
    result = docker.attempt("exec", "-i", shared.id, "cat", stdin=data)
    assert (result.code, images.digest_of(result.stdout)) == (0, images.digest_of(data))


@pytest.mark.smoke
def test_concurrent_execs_keep_their_streams_apart(shared):
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda number: shared.sh(f"yes {number} | head -999"), range(4)))
    assert [output.split() for output in outputs] == [[str(n)] * 999 for n in range(4)]


def test_exec_killed_by_a_signal_gives_128_plus_its_number(shared):
    assert shared.try_sh("kill -TERM $$").code == 143


def test_exit_code_is_recorded_before_the_stream_closes(api, shared):
    for _ in range(10):
        route = shared.create_exec("false")
        api.hijack(f"{route}/start", {}).read_to_end()
        details = api.get(f"{route}/json").json
        assert (details["Running"], details["ExitCode"]) == (False, 1)


def test_exec_has_no_exit_code_before_it_starts(api, shared):
    details = api.get(f"{shared.create_exec('true')}/json").json
    assert (details["Running"], details["ExitCode"]) == (False, None)


def test_exec_without_upgrade_gets_200_and_frames(api, shared):
    stream = api.hijack(f"{shared.create_exec('echo', 'out')}/start", {}, upgrade=False)
    assert (stream.status, demultiplex(stream.read_to_end())) == (200, (b"out\n", b""))


def test_python_sdk_misses_no_output_behind_the_headers(docker, shared):
    client = sdk.DockerClient(docker.host, version="auto", timeout=int(settings.TIMEOUT))
    container = client.containers.get(shared.id)
    assert [tuple(container.exec_run("echo hi")) for _ in range(5)] == [(0, b"hi\n")] * 5


@pytest.mark.parametrize(
    ("program", "code", "text"),
    [("absent", 127, b"executable file not found"), ("/etc/passwd", 126, b"permission denied")],
)
def test_exec_that_cannot_run_explains_itself_on_stdout(api, shared, program, code, text):
    route = shared.create_exec(program)
    stream = api.hijack(f"{route}/start", {})
    assert (stream.status, text in demultiplex(stream.read_to_end())[0]) == (101, True)
    # Older versions of dockerd give 126 for both.
    accepted = {code} if settings.IS_BULKHEAD else {code, 126}
    assert api.get(f"{route}/json").json["ExitCode"] in accepted


def test_exec_in_a_stopped_container_is_a_conflict(docker, api):
    reply = api.post(f"{docker.create('busybox').route}/exec", {"Cmd": ["true"]})
    assert (reply.status, "is not running" in reply.message) == (409, True)


def test_framing_follows_the_tty_field_of_the_start_request(api, shared):
    raw, framed = (
        api.hijack(f"{shared.create_exec('echo', 'x', Tty=True)}/start", {"Tty": tty}).read_to_end()
        for tty in (True, False)
    )
    assert (raw, demultiplex(framed)) == (b"x\r\n", (b"x\r\n", b""))


def test_detached_exec_answers_while_it_still_runs(api, shared):
    route = shared.create_exec("sh", "-c", "until [ -e /tmp/go ]; do sleep 0.1; done; exit 8")
    assert api.post(f"{route}/start", {"Detach": True}).status == 200
    assert api.get(f"{route}/json").json["Running"]
    shared.sh("touch /tmp/go")
    until(lambda: api.get(f"{route}/json").json["ExitCode"] == 8, "the exec's exit code")


def test_console_size_sets_the_first_size(api, shared):
    route = shared.create_exec("stty", "size", Tty=True, ConsoleSize=[33, 111])
    stream = api.hijack(f"{route}/start", {"Tty": True, "ConsoleSize": [33, 111]})
    assert stream.read_to_end() == b"33 111\r\n"


def test_resize_straight_after_the_hijack_waits_for_the_process(api, shared):
    script = 'until [ "$(stty size)" = "40 120" ]; do sleep 0.1; done; echo resized'
    route = shared.create_exec("sh", "-c", script, Tty=True)
    stream = api.hijack(f"{route}/start", {"Tty": True})
    assert api.post(f"{route}/resize", h=40, w=120).status in (200, 201)
    assert stream.read_to_end().endswith(b"resized\r\n")


def test_interrupt_key_reaches_the_foreground_job_of_an_interactive_exec(docker, shared):
    with docker.terminal("exec", "-it", shared.id, "sh") as terminal:
        terminal.expect(b"# ")
        terminal.type(b"sh -c 'echo $((6 * 7)); exec sleep 999'\n")
        terminal.expect(b"42")
        terminal.type(b"\x03")
        terminal.expect(b"# ")
        terminal.type(b"exit\n")
        assert terminal.wait() == 130


def test_exec_ends_when_its_container_is_killed(docker, api):
    container = docker.idle()
    route = container.create_exec("sh", "-c", "echo running; exec sleep 999")
    stream = api.hijack(f"{route}/start", {})
    assert stream.socket.recv(1)
    docker("kill", container.id)
    stream.read_to_end()
    assert container.wait() == 137
