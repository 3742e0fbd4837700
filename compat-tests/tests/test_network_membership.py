"""Joining and leaving networks, and what keeps them apart."""

import json
import signal
from types import SimpleNamespace

import pytest

from harness import network
from harness.network import OUTSIDE, PORT, address_of, ask, endpoints, reaches, resolve

MAC = "02:00:00:12:34:56"


@pytest.fixture(scope="module")
def site(module_docker, module_network, probe_image):
    """A server on each of two networks, the second of them internal."""
    prefix = network.free_prefix()
    front, back = module_network(f"--subnet={prefix}.0/24"), module_network("--internal")
    fixed = (f"--ip={prefix}.77", f"--mac-address={MAC}")
    web, store = (
        network.serve(module_docker, probe_image, *options)
        for options in (
            (f"--network={front}", "--network-alias=web", *fixed),
            (f"--network={back}", "--network-alias=store"),
        )
    )
    return SimpleNamespace(prefix=prefix, front=front, back=back, web=web, store=store)


def interfaces(container):
    return container.sh("ip -4 -o address | awk '{ print $2 }'").split()


def test_fixed_addresses_are_used_and_reported(api, site):
    wanted = {"IPAddress": f"{site.prefix}.77", "IPPrefixLen": 24, "MacAddress": MAC}
    wanted["Gateway"] = f"{site.prefix}.1"
    assert wanted.items() <= endpoints(site.web)[site.front].items()
    shown = site.web.sh("ip address show eth0; ip route")
    for text in (f"{site.prefix}.77/24", MAC, f"default via {site.prefix}.1"):
        assert text in shown
    member = api.get(f"/networks/{site.front}").json["Containers"][site.web.id]
    assert (member["IPv4Address"], member["MacAddress"]) == (f"{site.prefix}.77/24", MAC)


def test_address_that_is_taken_or_outside_the_subnet_is_refused(docker, site):
    for address, text in ((f"{site.prefix}.77", "already in use"), ("10.99.0.7", "subnet")):
        result = docker.attempt("run", f"--network={site.front}", f"--ip={address}", "busybox")
        assert (result.code, text in result.err) == (125, True), result.err


def test_network_in_use_is_neither_removed_nor_pruned(module_docker, site):
    assert "active endpoints" in module_docker.attempt("network", "rm", site.front).err
    assert not module_docker("network", "prune", "-f", f"--filter=label={module_docker.label}")


def test_ps_filters_by_network(module_docker, site):
    assert module_docker.listed(f"network={site.back}") == [site.store.id]


def test_internal_network_has_no_way_out(site, outside):
    assert ask(site.web, "upload", OUTSIDE, outside.port, 5) == "5"
    assert not reaches(site.store, OUTSIDE, outside.port)


def test_names_stay_within_their_network(site):
    assert (resolve(site.web, "store"), resolve(site.store, "web")) == (set(), set())


def test_none_has_loopback_alone(docker):
    shown = docker("run", "--rm", "--network=none", "busybox", "ip", "-4", "-o", "address")
    assert [line.split()[1] for line in shown.splitlines()] == ["lo"]


def test_connect_before_start_gives_several_networks(docker, site, probe_image, outside):
    container = docker.create(f"--network={site.back}", probe_image)
    docker("network", "connect", f"--ip={site.prefix}.78", site.front, container.id)
    docker("start", container.id)
    assert sorted(interfaces(container)) == ["eth0", "eth1", "lo"]
    assert address_of(container, site.front) == f"{site.prefix}.78"
    for name, net in (("web", site.front), ("store", site.back)):
        (address,) = resolve(container, name)
        assert ask(container, "peer", address, PORT) == address_of(container, net)
    assert ask(container, "upload", OUTSIDE, outside.port, 5) == "5"


def test_running_container_joins_and_leaves(docker, api, site, probe_image):
    container = network.serve(docker, probe_image)
    docker("network", "connect", "--alias=guest", site.back, container.id)
    address = address_of(container, site.back)
    assert resolve(site.store, "guest") == {address}
    assert resolve(container, "store") == {address_of(site.store, site.back)}
    assert ask(site.store, "upload", address, PORT, 5) == "5"

    docker("network", "disconnect", site.back, container.id)
    assert (list(endpoints(container)), interfaces(container)) == (["bridge"], ["lo", "eth0"])
    assert not resolve(site.store, "guest")
    assert not reaches(site.store, address)

    span = ("--since=1", f"--until={api.get('/info').json['SystemTime']}")
    lines = docker("events", *span, "--format=json", f"--filter=network={site.back}").splitlines()
    actions = [
        event["Action"]
        for event in map(json.loads, lines)
        if event["Actor"]["Attributes"].get("container") == container.id
    ]
    # Docker reports the departure twice.
    assert list(dict.fromkeys(actions)) == ["connect", "disconnect"]


def test_joining_twice_or_leaving_without_joining_is_refused(docker, site):
    assert "already exists" in docker.attempt("network", "connect", site.back, site.store.id).err
    assert "not connected" in docker.attempt("network", "disconnect", site.back, site.web.id).err


# Docker keeps networks apart with firewall rules, which the suite's dockerd does not install.
@pytest.mark.ours
def test_privileged_container_cannot_forge_its_way_into_another_network(
    docker, new_network, site, probe_image
):
    own, target = new_network(), address_of(site.web, site.front)
    forger = network.serve(docker, probe_image, f"--network={own}", "--privileged")
    received = "awk '/^Icmp: [0-9]/ { print $2 }' /proc/net/snmp"
    before = site.web.sh(received)
    for forgery in (
        "true",
        f"ip address add {site.prefix}.99/24 dev eth0",
        f"arp -i eth0 -s {target} {MAC}",
        f"ip link set eth0 address 02:00:00:65:43:21 && arp -i eth0 -s {target} {MAC}",
    ):
        forger.sh(forgery)
        assert forger.try_sh(f"ping -c1 -W1 {target}").code != 0, forgery
        assert not reaches(forger, target), forgery
    # A reply could be lost on its way back, so also check the target's count of ICMP messages.
    assert site.web.sh(received) == before


@pytest.mark.slow
@pytest.mark.ours
def test_everything_works_without_a_daemon_and_with_the_next(new_daemon, probe_image, outside):
    daemon = new_daemon()
    docker = daemon.docker
    docker("network", "create", "shop")
    store = network.serve(docker, probe_image, "--network=shop", "--name=store")
    # No exec is possible without a daemon, so a connection to port 80 sets off the lookup.
    relay = f"nc -ll -p 80 -e sh -c 'echo peer | nc store {PORT}' & exec probe serve {PORT}"
    web = docker.start("--network=shop", "-p80", f"-p{PORT}", probe_image, "sh", "-c", relay)
    web.await_log("ready")
    web.sh("until netstat -ltn | grep -q ':80 '; do sleep 0.1; done")
    relay_port, probe_port = network.published(web, "80/tcp"), network.published(web)
    addresses = [address_of(one, "shop") for one in (web, store)]

    def check():
        assert network.exchange("127.0.0.1", relay_port, b"").decode().strip() == addresses[0]
        assert ask(None, "order", "127.0.0.1", probe_port, 5, OUTSIDE, outside.port) == "5"

    daemon.stop(signal.SIGKILL)
    check()
    daemon.start()
    check()
    assert network.published(web) == probe_port
    late = network.serve(docker, probe_image, "--network=shop", "--name=late")
    assert address_of(late, "shop") not in addresses
    assert resolve(web, "late") == {address_of(late, "shop")}
    assert ask(late, "upload", addresses[1], PORT, 5) == "5"
    assert "already allocated" in docker.attempt("run", f"-p{probe_port}:80", probe_image).err
