"""`--network host`."""

import signal
import socket

import pytest

from harness import network, settings
from harness.mounts import ENGINE_SOCKET, client_inside, forwarder, socket_path
from harness.network import ELSEWHERE, OUTSIDE, OUTSIDE6, ask, free_port, host_server, probe
from harness.policy import labels, refusal
from harness.waiting import until

HOST = "--network=host"


def serve(docker, image, address="0.0.0.0", *options):
    """Starts a probe on the host's network, and returns its container and its port."""
    port = free_port()
    place = f"-ePROBE_ADDRESS={address}"
    container = docker.start(HOST, place, *options, image, "probe", "serve", str(port))
    container.await_log("ready")
    return container, port


def is_free(port):
    return probe(None, "peer", "127.0.0.1", port).code != 0


@pytest.fixture(scope="module")
def client(module_docker, probe_image):
    return module_docker.idle(HOST, image=probe_image)


@pytest.mark.smoke
def test_listener_is_reachable_on_the_host_at_once(docker, probe_image):
    _, port = serve(docker, probe_image)
    for address in ("127.0.0.1", OUTSIDE):
        assert ask(None, "peer", address, port) == address
        assert ask(None, "upload", address, port, 1 << 20) == str(1 << 20)
        assert ask(None, "datagram", address, port, 1000) == "1000"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "other"),
    [("127.0.0.1", OUTSIDE), (OUTSIDE, ELSEWHERE), ("::1", OUTSIDE6), (OUTSIDE6, "::1")],
)
def test_listener_at_one_address_is_there_alone(docker, probe_image, address, other):
    _, port = serve(docker, probe_image, address)
    assert ask(None, "download", address, port, 1000) == "1000"
    assert ask(None, "datagram", address, port, 1000) == "1000"
    assert "refused" in probe(None, "peer", other, port).err


def test_ipv6_wildcard_takes_both_families(docker, probe_image):
    _, port = serve(docker, probe_image, "::")
    assert ask(None, "peer", "::1", port) == "::1"
    assert ask(None, "peer", "127.0.0.1", port) == "::ffff:127.0.0.1"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", OUTSIDE])
def test_container_reaches_the_hosts_services(client, address):
    with host_server(address) as server:
        assert ask(client, "download", address, server.port, 1 << 20) == str(1 << 20)
        assert ask(client, "datagram", address, server.port, 1000) == "1000"


def test_port_that_nobody_has_is_refused(client):
    assert "refused" in probe(client, "peer", "127.0.0.1", free_port()).err


def test_port_that_the_host_has_is_in_use(client):
    with host_server("0.0.0.0") as server:
        assert "in use" in probe(client, "serve", server.port).err


def test_containers_reach_themselves_and_each_other(docker, probe_image, client):
    server, port = serve(docker, probe_image, "127.0.0.1")
    for source in (server, client):
        assert ask(source, "peer", "127.0.0.1", port) == "127.0.0.1"


def test_port_is_free_again_after_its_program_or_container(docker, probe_image, client):
    port = free_port()
    client.sh(f"probe serve {port} >/dev/null 2>&1 & echo $! >/pid")
    until(lambda: not is_free(port), "the server to listen")
    client.sh("kill $(cat /pid)")
    until(lambda: is_free(port), "the port to close")
    server, port = serve(docker, probe_image)
    docker("rm", "-f", server.id)
    with socket.create_server(("0.0.0.0", port)):
        assert not server.exists()


def test_container_has_the_hosts_name_and_no_address_of_its_own(client):
    assert client.sh("hostname") == socket.gethostname()
    assert network.endpoints(client)["host"]["IPAddress"] == ""


def test_published_ports_are_discarded_with_a_warning(docker):
    assert "discarded" in docker.attempt("create", HOST, "-p80:80", "busybox").err


def test_sidecar_is_on_the_hosts_network_too(docker, probe_image, client):
    port, join = free_port(), f"--network=container:{client.id}"
    docker.start(join, probe_image, "probe", "serve", str(port)).await_log("ready")
    assert ask(None, "peer", "127.0.0.1", port) == "127.0.0.1"


def test_cannot_be_connected_to_or_disconnected_from(docker, client, shared):
    assert docker.attempt("network", "connect", "bridge", client.id).code != 0
    assert docker.attempt("network", "connect", "host", shared.id).code != 0
    assert docker.attempt("network", "disconnect", "host", client.id).code != 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "option"), [("", HOST), ("--network=host", "--allow=network.host")]
)
def test_build_step_reaches_the_hosts_services(project, probe_image, flag, option):
    with host_server("127.0.0.1") as server:
        step = f"RUN {flag} probe peer 127.0.0.1 {server.port} >/seen # {settings.unique()}"
        stages = f"FROM {probe_image} AS a\n{step}\nFROM scratch\nCOPY --from=a /seen /"
        assert set(project.files(stages, option)) == {"seen"}


def test_dockerfile_cannot_take_the_hosts_network_by_itself(project):
    failure = project.failure("FROM busybox\nRUN --network=host : UNIQUE")
    assert "network.host is not allowed" in failure


@pytest.mark.slow
@pytest.mark.ours
def test_ports_open_and_close_while_no_daemon_runs(new_daemon, probe_image):
    daemon, first, second = new_daemon(), free_port(), free_port()
    script = f"probe serve {first} & nc -lp {second} </dev/null; kill $!; probe serve {second}"
    container = daemon.docker.start(HOST, probe_image, "sh", "-c", script)
    container.await_log("ready")
    daemon.stop(signal.SIGKILL)
    assert ask(None, "peer", "127.0.0.1", first) == "127.0.0.1"
    until(lambda: probe(None, "peer", "127.0.0.1", second).out, "the second server")
    until(lambda: is_free(first), "the first port to close")
    daemon.start()
    assert ask(container, "peer", "127.0.0.1", second) == "127.0.0.1"


@pytest.mark.ours
@pytest.mark.parametrize(
    ("config", "outcome"),
    [
        ("host-network = false", "host-network"),
        ('profile = "hardened"', "host-network"),
        ("allowed-binds = []", "host-network"),
        ("allowed-binds = []\nhost-network = true", "exit 0"),
    ],
)
def test_setting_decides(new_daemon, config, outcome):
    docker = new_daemon(config=config).docker
    docker("pull", "busybox")
    assert refusal(docker, "create", HOST, "busybox") == outcome


@pytest.mark.ours
def test_setting_also_holds_for_a_container_made_before_it(new_daemon):
    daemon = new_daemon()
    container = daemon.docker.create(HOST, "busybox")
    daemon.stop()
    daemon.config.write_text(f"host-network = false\n{daemon.config.read_text()}")
    daemon.start()
    assert refusal(daemon.docker, "start", container.id) == "host-network"


@pytest.mark.ours
def test_egress_list_rules_it_out(docker, client):
    for mode in (HOST, f"--network=container:{client.id}"):
        assert refusal(docker, "create", mode, *labels(egress=OUTSIDE), "busybox") == "egress"


@pytest.mark.ours
def test_through_the_socket_only_a_creator_that_has_it_gives_it(docker, files_image, client):
    engine = f"-v{socket_path(docker)}:{ENGINE_SOCKET}"
    inside = client_inside(forwarder(docker, files_image, ENGINE_SOCKET, engine))
    for mode in (HOST, f"--network=container:{client.id}"):
        assert refusal(inside, "create", mode, "busybox") == "socket-relay"
    assert refusal(inside, "exec", client.id, "true") == "socket-relay"
    port = free_port()
    command = ("fileprobe", "forward", str(port), ENGINE_SOCKET)
    docker.start(HOST, engine, files_image, *command).await_log("ready")
    inside.environment["DOCKER_HOST"] = f"tcp://127.0.0.1:{port}"
    assert inside("run", HOST, "busybox", "echo", "given") == "given"
