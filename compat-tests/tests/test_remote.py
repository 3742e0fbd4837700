"""Clients over TCP, with certificates."""

import shutil
import socket
import ssl
from contextlib import ExitStack

import pytest

from harness import network, settings
from harness.buildx import Project
from harness.client import Docker
from harness.daemon import bulkhead
from harness.network import ELSEWHERE, OUTSIDE
from harness.policy import audit, refusal
from harness.tls import Authority
from harness.waiting import until

pytestmark = pytest.mark.ours


@pytest.fixture(scope="module")
def authority():
    return Authority()


@pytest.fixture(scope="module")
def port():
    return network.free_port()


@pytest.fixture(scope="module")
def own(module_daemon, authority, port):
    certificate, key = authority.issue("/CN=engine", f"IP:{OUTSIDE}")
    files = f'tlscacert = "{authority.certificate}"\ntlscert = "{certificate}"\ntlskey = "{key}"'
    return module_daemon(config=f'listen = "tcp://{OUTSIDE}:{port}"\n{files}\nallowed-binds = []')


def client(port, trusted, issuer):
    """Returns a CLI that trusts one authority, and has a certificate from `issuer` if any."""
    docker, directory = Docker(f"tcp://{OUTSIDE}:{port}"), settings.user_directory()
    issued = issuer.issue("/O=Example/CN=build client") if issuer else ()
    for path, name in zip((trusted.certificate, *issued), ("ca", "cert", "key"), strict=False):
        shutil.copyfile(path, directory / f"{name}.pem")
    docker.environment |= {"DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": str(directory)}
    return docker


@pytest.fixture
def remote(own, authority, port):
    docker = client(port, authority, authority)
    docker.label = own.docker.label
    return docker


@pytest.mark.slow
def test_attach_and_exec_carry_input_and_its_end(remote):
    data = bytes(range(256)) * 4096
    ran = remote.attempt("run", "--rm", "-i", "busybox", "sh", "-c", "cat; exit 3", stdin=data)
    assert (ran.code, ran.stdout == data) == (3, True)
    container = remote("run", "-d", "busybox", "sleep", "999")
    assert remote(
        "exec", "-i", container, "sh", "-c", "wc -c; sleep 1; echo end", stdin=data
    ).split() == [str(len(data)), "end"]
    with remote.terminal("exec", "-it", container, "sh") as terminal:
        terminal.type(b"echo $((6 * 7)); exit\n")
        terminal.expect(b"42")
        assert terminal.wait() == 0


@pytest.mark.slow
def test_both_builders_work(remote):
    project = Project(remote)
    project.write({"file": "sent"})
    built = project.build("FROM busybox\nCOPY file /\nRUN cp /file /made")
    assert project.run(built, "cat", "/made") == "sent"
    project.docker.environment["DOCKER_BUILDKIT"] = "0"
    assert project.run(project.build(None, "--no-cache"), "cat", "/made") == "sent"


def test_policy_holds_and_the_audit_log_names_the_certificate(own, remote):
    assert refusal(remote, "create", "-v/etc:/host", "busybox") == "allowed-binds"
    who = audit(own, "refusal")[-1]["who"]
    assert who["subject"] == "CN=build client,O=Example"
    assert who["address"].startswith(f"{OUTSIDE}:")


def test_client_that_leaves_a_quiet_stream_is_forgotten(own, remote):
    def listeners():
        return own.docker.api.get("/info").json["NEventsListener"]

    with remote.spawn("events", "--filter=container=none"):
        until(listeners, "the client to listen")
    until(lambda: not listeners(), "the daemon to notice")


@pytest.mark.parametrize("kind", ["no certificate", "another authority", "no TLS"])
def test_other_clients_are_refused(own, authority, port, kind):
    docker = client(port, authority, Authority() if kind == "another authority" else None)
    if kind == "no TLS":
        docker = Docker(docker.host)
    name = settings.unique()
    assert docker.attempt("volume", "create", name).code == 1
    assert name not in own.docker("volume", "ls")


@pytest.mark.slow
def test_idle_handshakes_neither_keep_a_client_out_nor_stay(remote, port, authority):
    context = ssl.create_default_context(cafile=authority.certificate)
    context.load_cert_chain(*authority.issue("/CN=slow client"))

    def connect(source):
        return stack.enter_context(
            socket.create_connection((OUTSIDE, port), settings.TIMEOUT, (source, 0))
        )

    with ExitStack() as stack:
        slow = connect(OUTSIDE)
        idle = [connect(ELSEWHERE) for _ in range(400)]
        idle[-1].sendall(b"\x16\x03\x01")
        with context.wrap_socket(slow, server_hostname=OUTSIDE) as secured:
            secured.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            assert b"200 OK" in secured.recv(100)
        assert remote("version", "--format={{.Server.Os}}") == "linux"
        assert [one.recv(1) for one in idle] == [b""] * len(idle)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--listen=tcp://127.0.0.1:0", "never served over TCP without client certificates"),
        ("--listen=tcp://127.0.0.1:0 --tlscert=/a --tlskey=/b", "listen needs tlscacert"),
        ("--tlskey=/b", "no use without listen"),
        ("--listen=127.0.0.1:2376", "is not an address such as tcp://"),
        (
            "--listen=tcp://127.0.0.1:0 --tlscacert=/dev/null --tlscert=/a --tlskey=/b",
            "/dev/null holds no certificate",
        ),
    ],
)
def test_listener_without_all_of_its_files_is_refused(flags, cause):
    result = bulkhead("serve", f"--engine={settings.ENGINE}", *flags.split())
    assert (result.code != 0, cause in result.err) == (True, True), result.err
