"""`docker run`, from the pull to the exit code."""

import os
from pathlib import Path

import docker as sdk
import pytest

from harness import images, settings
from harness.waiting import read_until, until

BOOT_ID = "/proc/sys/kernel/random/boot_id"


@pytest.mark.smoke
def test_run_pulls_then_separates_streams_and_returns_the_exit_code(docker, hub):
    name = hub(images.busybox(images.novel_layer()))
    result = docker.attempt("run", "--rm", name, "sh", "-c", "echo out; echo err >&2; exit 3")
    assert (result.code, result.stdout) == (3, b"out\n")
    assert "Downloaded newer image" in result.err
    assert result.stderr.endswith(b"\nerr\n")
    assert docker.listed() == []


@pytest.mark.smoke
def test_output_holds_nothing_but_the_commands_own(docker):
    result = docker.attempt("run", "-i", "busybox", "sh", "-c", "cat; printf e >&2", stdin=b"\0\n")
    assert (result.code, result.stdout, result.stderr) == (0, b"\0\n", b"e")


@pytest.mark.ours
@pytest.mark.smoke
def test_each_container_has_a_kernel_of_its_own(docker, shared):
    other = docker("run", "--rm", "busybox", "cat", BOOT_ID)
    assert len({other, shared.sh(f"cat {BOOT_ID}"), Path(BOOT_ID).read_text().strip()}) == 3


def test_eight_mebibytes_pass_through_stdin_unchanged(docker):
    data = os.urandom(8 << 20)
    result = docker.attempt("run", "--rm", "-i", "busybox", "cat", stdin=data)
    assert (result.code, images.digest_of(result.stdout)) == (0, images.digest_of(data))


def test_interactive_shell_works_on_a_terminal_of_the_clients_size(docker):
    with docker.terminal("run", "--rm", "-it", "busybox", size=(31, 97)) as terminal:
        terminal.expect(b"# ")
        terminal.type(b"echo $TERM $(stty size) $((6 * 7))\n")
        terminal.expect(b"xterm 31 97 42")
        terminal.type(b"exit 5\n")
        assert terminal.wait() == 5


@pytest.mark.parametrize(
    ("options", "keys"), [((), b"\x10\x11"), (("--detach-keys=ctrl-x,y",), b"\x18y")]
)
def test_detach_keys_leave_the_container_running(docker, options, keys):
    container = docker.create("-it", "busybox")
    with docker.terminal("start", "-ai", *options, container.id) as terminal:
        terminal.expect(b"# ")
        terminal.type(keys)
        terminal.wait()
    assert container.state["Running"]


@pytest.mark.parametrize(
    ("command", "code", "text"),
    [
        ("absent", 127, "executable file not found"),
        ("/absent", 127, "no such file or directory"),
        ("/etc/passwd", 126, "permission denied"),
    ],
)
def test_bad_command_gives_the_shells_code_and_is_still_removed(docker, command, code, text):
    result = docker.attempt("run", "--rm", "busybox", command)
    assert result.code == code
    assert text in result.err
    until(lambda: not docker.listed(), "the container's removal")


@pytest.mark.parametrize(("command", "code"), [("absent", 127), ("/etc", 126)])
def test_bad_command_fails_the_start_request_and_is_recorded(docker, api, command, code):
    container = docker.create("busybox", command)
    assert api.post(f"{container.route}/start").status == 400
    state = container.state
    assert (state["Status"], state["ExitCode"]) == ("created", code)
    assert command in state["Error"]


def test_unknown_user_gives_125(docker):
    result = docker.attempt("run", "--rm", "-u", "mallory", "busybox", "true")
    assert result.code == 125
    assert "unable to find user mallory" in result.err


def test_unknown_image_gives_125(docker, registry):
    assert docker.attempt("run", f"{registry.address}/absent").code == 125


def test_signal_to_the_client_reaches_the_command(docker):
    script = "trap 'exit 9' TERM; echo ready; sleep 999 & wait"
    with docker.spawn("run", "busybox", "sh", "-c", script) as client:
        read_until(client.stdout.fileno(), b"ready")
        client.terminate()
        assert client.wait(settings.TIMEOUT) == 9


def test_python_sdk_gets_the_whole_output_of_a_run(docker):
    client = sdk.DockerClient(docker.host, version="auto", timeout=int(settings.TIMEOUT))
    output = client.containers.run("busybox", "seq 5000", remove=True, labels=[docker.label])
    assert output.split() == [b"%d" % number for number in range(1, 5001)]
