"""Egress lists. The rules for private addresses have unit tests, as no test may dial one."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from harness import dns, network
from harness.network import ELSEWHERE, OUTSIDE, address_of, reaches, resolve
from harness.policy import labels, refusal
from harness.waiting import until

pytestmark = pytest.mark.ours

NAMES = {
    "listed.test": [OUTSIDE],
    "sub.listed.test": [OUTSIDE],
    "unlisted.test": [OUTSIDE],
    "wild.test": [ELSEWHERE],
    "deep.in.wild.test": [ELSEWHERE],
    "notwild.test": [ELSEWHERE],
    "inner.wild.test": ["10.255.0.1"],
    "granted.wild.test": ["10.255.0.2"],
}


@pytest.fixture(scope="module")
def asked():
    """Serves NAMES as the host's DNS server, and is the set of names that it was asked for."""
    with dns.serving("127.0.0.1", NAMES) as names:
        yield names


@pytest.fixture(scope="module")
def ports():
    """The ports of four probes on the host: two at OUTSIDE and two at ELSEWHERE."""
    places = {"first": OUTSIDE, "second": OUTSIDE, "open": ELSEWHERE, "shut": ELSEWHERE}
    with ExitStack() as stack:
        servers = {n: stack.enter_context(network.host_server(at)) for n, at in places.items()}
        yield SimpleNamespace(**{name: server.port for name, server in servers.items()})


@pytest.fixture(scope="module")
def net(module_network):
    return f"--network={module_network()}"


@pytest.fixture(scope="module")
def free(module_docker, probe_image, net, asked):
    """A container with no egress list, to show that what the others cannot reach exists."""
    options = (net, "--network-alias=free")
    container = network.serve(module_docker, probe_image, *options)
    module_docker("network", "connect", "bridge", container.id)
    return container


@pytest.fixture(scope="module")
def by_name(module_docker, probe_image, net, ports, asked):
    """A container whose egress list has names, a wildcard and a private address."""
    allowed = labels(egress=f"listed.test,*.wild.test:{ports.open},10.255.0.2")
    return network.serve(module_docker, probe_image, net, "--privileged", *allowed)


@pytest.fixture(scope="module")
def by_address(module_docker, probe_image, ports, asked):
    """A container whose egress list has only addresses."""
    allowed = labels(egress=f"192.0.2.0/31,{ELSEWHERE}:{ports.open}")
    return network.serve(module_docker, probe_image, *allowed)


def refused(container):
    """Returns the destinations of the container's egress_refused events."""
    events = container.events("event=egress_refused")
    return [event["Actor"]["Attributes"]["destination"] for event in events]


def test_name_opens_its_address_once_it_is_resolved(by_name, free, ports):
    assert reaches(free, OUTSIDE, ports.first)
    assert not reaches(by_name, OUTSIDE, ports.first)
    until(lambda: f"{OUTSIDE}:{ports.first}" in refused(by_name), "the refusal's event")
    assert resolve(by_name, "LISTED.test") == {OUTSIDE}
    assert reaches(by_name, OUTSIDE, ports.first)
    assert reaches(by_name, OUTSIDE, ports.second)


def test_wildcard_allows_the_names_below_it_on_its_port(by_name, free, ports):
    assert resolve(by_name, "deep.in.wild.test") == {ELSEWHERE}
    assert reaches(by_name, ELSEWHERE, ports.open)
    assert not reaches(by_name, ELSEWHERE, ports.shut)
    assert reaches(free, ELSEWHERE, ports.shut)


def test_other_names_do_not_resolve_or_leave_the_host(by_name, free, asked):
    others = {"unlisted.test", "sub.listed.test", "wild.test", "notwild.test"}
    assert [name for name in others if resolve(by_name, name)] == []
    assert not others & asked
    until(lambda: "unlisted.test" in refused(by_name), "the refusal's event")
    assert all(resolve(free, name) for name in others)


def test_name_of_a_private_address_needs_the_address_listed(by_name):
    assert resolve(by_name, "inner.wild.test") == set()
    assert resolve(by_name, "granted.wild.test") == {"10.255.0.2"}


def test_privileged_guest_cannot_get_round_the_list(by_name, ports):
    with dns.serving(ELSEWHERE, NAMES) as asked_elsewhere:
        by_name.try_sh(f"timeout 2 nslookup -type=a unlisted.test {ELSEWHERE}")
    assert not asked_elsewhere
    by_name.sh(f"echo {ELSEWHERE} listed.test >>/etc/hosts")
    by_name.sh(f"ip route add {ELSEWHERE} $(ip route | sed -n s/^default//p)")
    assert not reaches(by_name, ELSEWHERE, ports.shut)


def test_addresses_blocks_and_ports_hold_for_each_protocol(by_address, ports):
    assert reaches(by_address, OUTSIDE, ports.first)
    assert reaches(by_address, ELSEWHERE, ports.open)
    assert not reaches(by_address, ELSEWHERE, ports.shut)
    assert network.ask(by_address, "datagram", ELSEWHERE, ports.open, 100) == "100"
    assert by_address.try_sh(f"timeout 2 probe datagram {ELSEWHERE} {ports.shut} 100").out == ""
    by_address.sh(f"ping -c1 {OUTSIDE}")
    assert by_address.try_sh(f"ping -c1 -W2 {ELSEWHERE}").code == 1
    assert resolve(by_address, "listed.test") == set()


def test_neighbours_are_reachable_on_a_network_of_ones_own_only(by_name, by_address, free):
    (address,) = resolve(by_name, "free")
    assert reaches(by_name, address)
    assert not reaches(by_address, address_of(free))


def test_none_leaves_only_published_ports_and_its_events_are_bounded(docker, probe_image, ports):
    container = network.serve(docker, probe_image, f"-p{network.PORT}", *labels(egress="none"))
    assert network.ask(None, "download", "127.0.0.1", network.published(container), 9999) == "9999"
    assert not reaches(container, OUTSIDE, ports.first)
    container.try_sh("for n in $(seq 30); do nslookup -type=a n$((n / 2)).test; done")
    events = container.events("event=egress_refused")
    seen = [(e["timeNano"] / 1e9, e["Actor"]["Attributes"]["destination"]) for e in events]
    early = [destination for time, destination in seen if time < seen[0][0] + 9]
    assert 1 < len(early) == len(set(early)) <= 10


def test_own_name_server_is_refused(docker):
    options = (f"--dns={OUTSIDE}", *labels(egress="listed.test"))
    assert refusal(docker, "create", *options, "busybox") == "egress"
