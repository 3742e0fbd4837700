"""Networks with IPv6, and link-local addresses."""

import ipaddress
import json
import signal

import pytest

from harness import dns, network
from harness.network import (
    ELSEWHERE6,
    OUTSIDE6,
    PORT,
    ask,
    endpoints,
    free_port,
    free_prefix6,
    host_server,
    reaches,
    resolve,
)
from harness.policy import labels


def address6(container, net):
    return endpoints(container)[net]["GlobalIPv6Address"]


@pytest.fixture(scope="module")
def prefix():
    return free_prefix6()


@pytest.fixture(scope="module")
def net(module_network, prefix):
    return module_network("--ipv6", f"--subnet={prefix}/64")


@pytest.fixture(scope="module")
def server(module_docker, probe_image, net, prefix):
    options = (f"--network={net}", f"--ip6={prefix}80", "--network-alias=web", "-ePROBE_ADDRESS=::")
    return network.serve(module_docker, probe_image, *options)


@pytest.fixture(scope="module")
def client(module_docker, probe_image, net):
    return module_docker.idle(f"--network={net}", image=probe_image)


def test_inspect_shows_the_subnet_and_the_addresses(docker, net, prefix, server):
    (details,) = json.loads(docker("network", "inspect", net))
    assert details["EnableIPv6"]
    assert f"{prefix}/64" in [pool["Subnet"] for pool in details["IPAM"]["Config"]]
    assert details["Containers"][server.id]["IPv6Address"] == f"{prefix}80/64"
    endpoint = endpoints(server)[net]
    assert (endpoint["GlobalIPv6Address"], endpoint["GlobalIPv6PrefixLen"]) == (f"{prefix}80", 64)
    assert endpoint["IPv6Gateway"] == f"{prefix}1"
    assert f"{prefix}80" in server.sh("cat /etc/hosts")


@pytest.mark.smoke
def test_containers_reach_each_other(client, server, net, prefix):
    assert ask(client, "peer", f"{prefix}80", PORT) == address6(client, net)
    assert ask(client, "upload", f"{prefix}80", PORT, 1 << 20) == str(1 << 20)
    assert ask(client, "datagram", f"{prefix}80", PORT, 4000) == "4000"
    client.sh(f"ping -6 -c1 {prefix}80")


def test_names_have_both_kinds_of_address(client, server, net, prefix):
    assert resolve(client, "web", "aaaa") == {f"{prefix}80"}
    assert resolve(client, "web") == {network.address_of(server, net)}


def test_container_reaches_the_hosts_addresses(client):
    with host_server(OUTSIDE6) as outside:
        assert ask(client, "download", OUTSIDE6, outside.port, 1 << 20) == str(1 << 20)
        assert ask(client, "datagram", OUTSIDE6, outside.port, 1000) == "1000"
    client.sh(f"ping -6 -c1 {OUTSIDE6}")


def test_port_is_published_on_ipv6(docker, probe_image, net):
    port = free_port()
    options = [f"-p[::1]:{port}:{PORT}/{protocol}" for protocol in ("tcp", "udp")]
    network.serve(docker, probe_image, f"--network={net}", "-ePROBE_ADDRESS=::", *options)
    assert ask(None, "upload", "::1", port, 1000) == "1000"
    assert ask(None, "datagram", "::1", port, 1000) == "1000"


def test_running_container_is_connected_and_disconnected(docker, probe_image, net, prefix, server):
    container = docker.idle(image=probe_image)
    docker("network", "connect", f"--ip6={prefix}81", net, container.id)
    assert ask(container, "peer", f"{prefix}80", PORT) == f"{prefix}81"
    docker("network", "disconnect", net, container.id)
    assert prefix not in container.sh("ip -6 address")


def test_address_must_be_free_and_in_the_subnet(docker, net, prefix, server):
    for address in (f"{prefix}80", f"{free_prefix6()}5"):
        options = (f"--network={net}", f"--ip6={address}")
        assert docker.attempt("run", *options, "busybox", "true").code == 125


def test_network_without_ipv6_gives_no_address(shared):
    assert shared.sh("ip -6 address show scope global") == ""


def test_address_in_a_subnet_without_ipv6_is_accepted_and_unused(docker, new_network):
    prefix = free_prefix6()
    options = (f"--network={new_network(f'--subnet={prefix}/64')}", f"--ip6={prefix}5")
    assert (
        docker("run", *options, "busybox", "ip", "-6", "address", "show", "scope", "global") == ""
    )


def test_link_local_addresses_are_put_on_the_interface(docker, net):
    options = (f"--network={net}", "--link-local-ip=169.254.8.8", "--link-local-ip=fe80::8")
    shown = docker("run", *options, "busybox", "ip", "address", "show", "eth0")
    assert ("169.254.8.8/16" in shown, "fe80::8/64" in shown) == (True, True)


@pytest.mark.ours
def test_subnet_is_chosen_if_none_is_given(docker, new_network):
    net = new_network("--ipv6")
    address = address6(docker.idle(f"--network={net}"), net)
    assert ipaddress.ip_address(address) in ipaddress.ip_network("fd00::/8")


@pytest.mark.ours
def test_other_and_internal_networks_are_apart(docker, probe_image, new_network, server, prefix):
    def member(*options):
        net = new_network("--ipv6", f"--subnet={free_prefix6()}/64", *options)
        return docker.idle(f"--network={net}", image=probe_image)

    assert not reaches(member(), f"{prefix}80")
    with host_server(OUTSIDE6) as outside:
        assert not reaches(member("--internal"), OUTSIDE6, outside.port)


@pytest.mark.ours
def test_egress_list_holds_by_address_and_by_name(docker, probe_image, net):
    with (
        host_server(OUTSIDE6) as listed,
        host_server(OUTSIDE6) as other_port,
        host_server(ELSEWHERE6) as named,
        dns.serving("127.0.0.1", {"six.test": [ELSEWHERE6]}),
    ):
        allowed = labels(egress=f"[{OUTSIDE6}]:{listed.port},six.test")
        container = docker.idle(f"--network={net}", *allowed, image=probe_image)
        assert reaches(container, OUTSIDE6, listed.port)
        assert not reaches(container, OUTSIDE6, other_port.port)
        assert not reaches(container, ELSEWHERE6, named.port)
        assert resolve(container, "six.test", "aaaa") == {ELSEWHERE6}
        assert reaches(container, ELSEWHERE6, named.port)


@pytest.mark.slow
@pytest.mark.ours
def test_addresses_outlive_the_daemon(new_daemon, probe_image):
    daemon = new_daemon()
    docker = daemon.docker
    net = network.Networks(docker)("--ipv6", f"--subnet={free_prefix6()}/64")
    server = network.serve(docker, probe_image, f"--network={net}", "-ePROBE_ADDRESS=::")
    before = address6(server, net)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    client = docker.idle(f"--network={net}", image=probe_image)
    assert ask(client, "peer", before, PORT) == address6(client, net) != address6(server, net)
