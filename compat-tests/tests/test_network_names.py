"""Name lookup in containers, with the harness's DNS servers as the host's and as a custom one."""

import os
import socket
from types import SimpleNamespace

import pytest

from harness import dns, settings
from harness.network import OUTSIDE, address_of, resolve
from harness.waiting import read_until, until

MANY = [f"192.0.2.{number}" for number in range(10, 70)]
HOST_NAMES = {"far.test": ["192.0.2.7", "2001:db8::7"], "many.test": MANY}
CUSTOM_NAMES = {"wiki.corp.test": ["192.0.2.8"]}


@pytest.fixture(scope="module", autouse=True)
def _name_servers():
    with dns.serving("127.0.0.1", HOST_NAMES), dns.serving(OUTSIDE, CUSTOM_NAMES):
        yield


@pytest.fixture(scope="module")
def pair(module_docker, module_network):
    """Two containers on one network: `asker`, which was started first, and `peer`."""
    net, name = module_network(), settings.unique()
    both = (f"--network={net}", "--network-alias=replica")
    asker = module_docker.idle(*both)
    peer = module_docker.idle(*both, f"--name={name}", "--network-alias=db", "--hostname=box")
    return SimpleNamespace(net=net, asker=asker, peer=peer, name=name, at=address_of(peer, net))


def over_tcp(container, name, kind=dns.A):
    """Queries the container's embedded DNS server over TCP, and returns the response."""
    request = dns.framed(dns.query(name, kind))
    command = ("exec", "-i", container.id, "nc", "127.0.0.11", "53")
    return container.docker.attempt(*command, stdin=request).stdout[2:]


@pytest.mark.smoke
def test_container_reaches_a_neighbour_by_name(pair):
    pair.peer.sh("mkdir /www && echo hello >/www/index.html && httpd -h /www")
    assert pair.asker.sh(f"wget -qO- http://{pair.name}/") == "hello"


def test_name_alias_short_id_and_hostname_all_resolve(pair):
    assert "nameserver 127.0.0.11" in pair.asker.sh("cat /etc/resolv.conf")
    for name in (pair.name, "db", "DB", pair.peer.id[:12], "box", f"{pair.name}.{pair.net}"):
        assert resolve(pair.asker, name) == {pair.at}, name


def test_shared_alias_gives_every_replica(pair):
    assert resolve(pair.asker, "replica") == {pair.at, address_of(pair.asker, pair.net)}


def test_address_resolves_back_to_the_name(pair):
    assert f"{pair.name}.{pair.net}" in pair.asker.sh(f"nslookup {pair.at}")


def test_aaaa_of_a_neighbour_is_an_empty_success(pair):
    reply = over_tcp(pair.asker, "db", dns.AAAA)
    code, answers = reply[3] & 0xF, reply[6:8]
    assert (code, answers) == (0, bytes(2))


def test_other_names_go_to_the_hosts_resolver(pair):
    assert resolve(pair.asker, "far.test") == {"192.0.2.7"}
    assert "2001:db8::7" in pair.asker.sh("nslookup -type=aaaa far.test")
    assert "NXDOMAIN" in pair.asker.try_sh("nslookup -type=a absent.test").out


def test_tcp_serves_neighbours_and_answers_too_long_for_a_datagram(pair):
    assert over_tcp(pair.asker, "db").endswith(socket.inet_aton(pair.at))
    reply = over_tcp(pair.asker, "many.test")
    assert all(socket.inet_aton(address) in reply for address in MANY)


def test_name_follows_a_rename_and_ends_with_the_container(docker, pair):
    old, new = settings.unique(), settings.unique()
    container = docker.idle(f"--network={pair.net}", f"--name={old}")
    docker("rename", old, new)
    assert resolve(pair.asker, new) == {address_of(container, pair.net)}
    assert not resolve(pair.asker, old)
    docker("stop", new)
    assert not resolve(pair.asker, new)


def test_open_connection_outlasts_a_rename(docker, pair):
    server = docker.start(f"--network={pair.net}", "busybox", "nc", "-ll", "-p7", "-e", "cat")
    until(lambda: ":0007 " in server.sh("cat /proc/net/tcp*"), "the server")
    command = ("exec", "-i", pair.asker.id, "nc", address_of(server, pair.net), "7")
    with docker.spawn(*command) as client:
        for line in (b"before\n", b"after\n"):
            os.write(client.stdin.fileno(), line)
            assert read_until(client.stdout.fileno(), line) == line
            docker("rename", server.id, settings.unique())


def test_options_on_a_network_of_ones_own(docker, pair):
    container = docker.idle(
        *(f"--network={pair.net}", f"--dns={OUTSIDE}", "--dns-search=corp.test"),
        *("--dns-option=ndots:2", f"--link={pair.name}:linked"),
    )
    lines = container.sh("cat /etc/resolv.conf").splitlines()
    assert {"nameserver 127.0.0.11", "search corp.test", "options ndots:2"} <= set(lines)
    assert resolve(container, "wiki") == {"192.0.2.8"}
    assert not resolve(container, "far.test")
    assert resolve(container, "linked.") == resolve(container, "db.") == {pair.at}


def test_options_on_the_default_bridge(docker, shared):
    name = shared.inspect()["Name"].lstrip("/")
    container = docker.idle(f"--dns={OUTSIDE}", f"--link={name}:linked", "--add-host=a:192.0.2.9")
    assert f"nameserver {OUTSIDE}" in container.sh("cat /etc/resolv.conf")
    assert resolve(container, "wiki.corp.test") == {"192.0.2.8"}
    lines = map(str.split, container.sh("cat /etc/hosts").splitlines())
    hosts = {name: address for address, *names in lines for name in names}
    assert (hosts["a"], hosts["linked"]) == ("192.0.2.9", address_of(shared))
    assert hosts[container.id[:12]] == address_of(container)


def test_link_is_removed_and_its_containers_stay(docker, shared):
    name, target = settings.unique(), shared.inspect()["Name"]
    container = docker.idle(f"--name={name}", f"--link={target[1:]}:linked")
    assert container.inspect()["HostConfig"]["Links"] == [f"{target}:/{name}/linked"]
    docker("rm", "--link", f"{name}/linked")
    assert not container.inspect()["HostConfig"]["Links"]
    assert (container.state["Running"], shared.state["Running"]) == (True, True)
    assert docker.attempt("rm", "--link", name).code == 1


# Docker differs here: it replaces a resolver on the host's loopback with a public one.
@pytest.mark.ours
def test_default_bridge_has_the_hosts_resolver_and_no_container_names(shared, pair):
    assert resolve(shared, "far.test") == {"192.0.2.7"}
    for name in (shared.inspect()["Name"].lstrip("/"), pair.name):
        assert not resolve(shared, name)
