"""`bulkhead proxy`, whose clients do not notice a restart of the daemon."""

import signal

import pytest

from harness import engine_proxy, settings
from harness.mounts import client_inside, forwarder, socket_path
from harness.policy import refusal
from harness.waiting import read_until

pytestmark = pytest.mark.ours


@pytest.fixture(scope="module")
def own(module_daemon):
    return module_daemon()


@pytest.fixture(scope="module")
def proxied(own):
    with engine_proxy.running(own) as docker:
        yield docker


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda one: one.name)
def test_wait_and_log_go_on_after_a_restart_with_nothing_lost(own, proxied, ending):
    script = (
        "n=0; until [ -e /end ]; do echo $n; echo $n >&2; n=$((n + 1)); usleep 20000; done; exit 7"
    )
    container = proxied.start("busybox", "sh", "-c", script)
    with (
        proxied.spawn("wait", container.id) as waiting,
        proxied.spawn("logs", "--follow", container.id) as following,
    ):
        start = read_until(following.stdout.fileno(), b"\n20\n")
        own.stop(ending)
        with proxied.spawn("exec", container.id, "sleep", "1") as held:
            own.start()
            assert held.wait(settings.TIMEOUT) == 0
        # The container's end may kill this exec, so nobody waits for it.
        proxied("exec", "--detach", container.id, "touch", "/end")
        assert waiting.stdout.read() == b"7\n"
        rest, errors = following.communicate(timeout=settings.TIMEOUT)
    assert (start + rest).decode().strip() == errors.decode().strip() == container.logs()


def test_terminals_log_goes_on_too(own, proxied):
    container = proxied.idle("-t")
    with proxied.spawn("logs", "--follow", container.id) as following:
        assert read_until(following.stdout.fileno(), b"\n") == b"ready\r\n"
        own.stop(signal.SIGKILL)
        own.start()
        container.sh("echo later >/dev/console")
        assert read_until(following.stdout.fileno(), b"\n") == b"later\r\n"


def test_input_and_errors_pass_through(proxied):
    assert proxied("run", "--rm", "-i", "busybox", "wc", "-c", stdin=bytes(10**6)) == "1000000"
    assert "No such container" in proxied.attempt("wait", "absent").err


def test_its_socket_is_scoped_in_a_container_like_the_daemons(proxied, files_image):
    inside = client_inside(forwarder(proxied, files_image, "/s", f"-v{socket_path(proxied)}:/s"))
    assert refusal(inside, "create", "-v/etc:/host", "busybox") == "socket-relay"
