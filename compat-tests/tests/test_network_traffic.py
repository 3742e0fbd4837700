"""What crosses into, out of and between containers."""

import socket
from types import SimpleNamespace

import pytest

from harness import network, processes, settings
from harness.network import OUTSIDE, PORT, UNROUTED, address_of, ask, probe, published
from harness.waiting import until

LARGE = 256 << 20


@pytest.fixture(scope="module")
def server(module_docker, probe_image):
    port = network.free_port()
    return network.serve(module_docker, probe_image, f"-p{port}:{PORT}", f"-p{port}:{PORT}/udp")


@pytest.fixture(scope="module")
def client(module_docker, probe_image):
    return network.serve(module_docker, probe_image, "--add-host=host.test:host-gateway")


@pytest.fixture(params=["in", "out", "between"])
def path(request, server, client, outside):
    """One direction of traffic: into a container, out of one, or between two.

    `ask(verb, size)` runs a client of probe.c along it, and `server` is its far end.
    """
    source, to, far_end = {
        "in": (None, ("127.0.0.1", published(server)), server),
        "out": (client, (OUTSIDE, outside.port), outside),
        "between": (client, (address_of(server), PORT), server),
    }[request.param]
    return SimpleNamespace(ask=lambda verb, size: ask(source, verb, *to, size), server=far_end)


@pytest.mark.slow
def test_256_mebibytes_arrive_intact_and_the_answer_follows_the_half_close(path):
    assert path.ask("upload", LARGE) == str(LARGE)


def test_long_answer_arrives_intact(path):
    assert path.ask("download", 16_000_001) == "16000001"


def test_client_goes_on_sending_after_the_server_half_closes(path):
    path.ask("late", 1_000_003)
    path.server.await_log("received 1000003\n")


@pytest.mark.slow
def test_a_thousand_connections_are_open_at_once(path):
    assert path.ask("crowd", 1000) == "1000"


def test_datagrams_of_any_size_are_answered(path):
    sizes = ["1", "1400", "9000", "60000"]
    assert [path.ask("datagram", size) for size in sizes] == sizes


@pytest.mark.smoke
def test_container_sends_to_the_outside(shared):
    with socket.create_server((OUTSIDE, 0)) as listener:
        listener.settimeout(settings.TIMEOUT)
        port = str(listener.getsockname()[1])
        with shared.docker.spawn("exec", shared.id, "nc", OUTSIDE, port, "-e", "echo", "hello"):
            connection, _ = listener.accept()
            connection.settimeout(settings.TIMEOUT)
            with connection, connection.makefile("rb") as stream:
                assert stream.read() == b"hello\n"


@pytest.mark.parametrize("verb", ["peer", "datagram"])
def test_closed_port_refuses(client, server, verb):
    for address in (OUTSIDE, address_of(server)):
        assert "Connection refused" in probe(client, verb, address, network.free_port(), 1).err


def test_destination_without_a_route_is_unreachable(client):
    assert "Network is unreachable" in probe(client, "peer", UNROUTED, PORT).err


def test_ping_is_answered_by_the_outside_the_gateway_and_a_neighbour(client, server):
    for address in (OUTSIDE, network.endpoints(client)["bridge"]["Gateway"], address_of(server)):
        assert "1 packets received" in client.sh(f"ping -c1 {address}")


def test_neighbour_sees_the_address_that_inspect_reports(client, server):
    assert ask(client, "peer", address_of(server), PORT) == address_of(client)


def test_listener_is_a_socket_of_the_containers_own_kernel(server):
    assert f"00000000:{PORT:04X} 00000000:0000 0A" in server.sh("cat /proc/net/tcp")


def test_host_gateway_and_the_gateway_lead_to_the_host(client):
    named = client.sh("awk '$2 == \"host.test\" { print $1; exit }' /etc/hosts")
    with network.host_server("0.0.0.0") as host:
        for address in (named, network.endpoints(client)["bridge"]["Gateway"]):
            assert not ask(client, "peer", address, host.port).startswith("127.")


def test_client_on_the_hosts_loopback_is_not_a_loopback_peer(server):
    assert not ask(None, "peer", "127.0.0.1", published(server)).startswith("127.")


def test_service_on_the_hosts_loopback_is_out_of_reach(client):
    with network.host_server("127.0.0.1") as private:
        for address in ("127.0.0.1", OUTSIDE, network.endpoints(client)["bridge"]["Gateway"]):
            assert not network.reaches(client, address, private.port), address


def test_data_sent_just_before_exit_arrives_whole(docker, probe_image, outside):
    docker(
        "run", "--rm", probe_image, "probe", "send-and-exit", OUTSIDE, str(outside.port), "4000001"
    )
    outside.await_log("received 4000001\n")


@pytest.mark.ours
def test_stalled_reader_holds_the_sender_back_instead_of_growing_the_runner(server):
    def sent():
        return int(server.sh("cat /sys/class/net/eth0/statistics/tx_bytes"))

    runner, sent_before = server.state["Pid"], sent()
    memory_before = processes.mebibytes_without_guest(runner)
    with socket.create_connection(("127.0.0.1", published(server)), settings.TIMEOUT) as reader:
        reader.sendall(f"send {LARGE}\n".encode())
        assert reader.recv(1)
        until(lambda: sent() == sent(), "the sender to stall")
        assert sent() - sent_before < LARGE // 4
        assert processes.mebibytes_without_guest(runner) - memory_before < 16
        with reader.makefile("rb") as stream:
            assert len(stream.read(32 << 20)) == 32 << 20
