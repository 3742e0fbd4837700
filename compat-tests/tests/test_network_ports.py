"""Published ports."""

import socket
from types import SimpleNamespace

import pytest

from harness import network
from harness.network import OUTSIDE, PORT, exchange, published

# Each listener answers with its own port, which shows where a published one leads.
LISTENERS = (
    "for port in 80 81 82 83 84 85 86; do nc -ll -p $port -e echo $port & done;"
    "until [ $(netstat -ltn | grep -c ':8[0-6] ') = 7 ]; do sleep 0.1; done;"
    "trap 'exit 0' TERM; echo ready; wait"
)


def start(docker, *options):
    container = docker.start(*options, "busybox", "sh", "-c", LISTENERS)
    container.await_log("ready")
    return container


def answer(address, port):
    """Returns the container's port that a port of the host leads to."""
    return int(exchange(address, port, b""))


@pytest.fixture(scope="module")
def site(module_docker):
    """A container with each form of -p, and the host ports that were asked for.

    `narrow` is published on one IPv4 address only, and `six` on ::1.
    """
    first, second, narrow, six = (network.free_port() for _ in range(4))
    container = start(
        module_docker,
        *("-p80", "-p0:81", f"-p{first}-{second}:82-83", f"-p{OUTSIDE}:{narrow}:84"),
        *(f"-p[::1]:{six}:85", "--expose=86"),
    )
    return SimpleNamespace(container=container, range=(first, second), narrow=narrow, six=six)


@pytest.mark.smoke
def test_published_port_leads_to_the_container(site):
    assert answer("127.0.0.1", published(site.container, "80/tcp")) == 80


@pytest.mark.parametrize(("port", "requested"), [(80, ""), (81, "0")])
def test_free_port_is_chosen_for_both_families_and_the_request_is_kept(site, port, requested):
    details, chosen = site.container.inspect(), published(site.container, f"{port}/tcp")
    assert details["NetworkSettings"]["Ports"][f"{port}/tcp"] == [
        {"HostIp": address, "HostPort": str(chosen)} for address in ("0.0.0.0", "::")
    ]
    kept = details["HostConfig"]["PortBindings"][f"{port}/tcp"]
    assert kept == [{"HostIp": "", "HostPort": requested}]
    assert [answer(address, chosen) for address in ("127.0.0.1", OUTSIDE, "::1")] == [port] * 3


def test_exposed_port_that_is_not_published_maps_to_null(site):
    assert site.container.inspect()["NetworkSettings"]["Ports"]["86/tcp"] is None


def test_range_is_published_port_for_port(site):
    assert [answer("127.0.0.1", port) for port in site.range] == [82, 83]


def test_host_address_narrows_the_listener(site):
    assert (answer(OUTSIDE, site.narrow), answer("::1", site.six)) == (84, 85)
    for port in (site.narrow, site.six):
        with pytest.raises(ConnectionRefusedError):
            answer("127.0.0.1", port)


def test_port_and_ps_show_the_mapping(docker, site):
    wanted = f"{OUTSIDE}:{site.narrow}"
    assert docker("port", site.container.id, "84") == wanted
    listing = docker("ps", f"--filter=id={site.container.id}", "--format={{.Ports}}")
    assert f"{wanted}->84/tcp" in listing


def test_port_of_another_container_fails_the_start(docker, site):
    container = docker.create(f"-p{site.range[0]}:80", "busybox")
    assert "port is already allocated" in docker.attempt("start", container.id).err
    assert container.state["Status"] == "created"
    assert answer("127.0.0.1", site.range[0]) == 82


def test_port_of_a_host_program_fails_the_start(docker):
    port = network.free_port()
    with socket.create_server(("0.0.0.0", port)):
        result = docker.attempt("run", f"-p{port}:80", "busybox")
    assert result.code == 125
    assert "already" in result.err


def test_publish_all_takes_every_exposed_port(docker, probe_image):
    exposed = (f"--expose={PORT}", f"--expose={PORT}/udp")
    container = network.serve(docker, probe_image, "-P", *exposed)
    for verb, protocol in (("upload", "tcp"), ("datagram", "udp")):
        port = published(container, f"{PORT}/{protocol}")
        assert network.ask(None, verb, "127.0.0.1", port, 5) == "5"


def test_port_listens_when_start_returns_and_is_free_when_stop_returns(docker):
    port = network.free_port()
    container = docker.create(f"-p{port}:80", "busybox", "sh", "-c", LISTENERS)
    for life in (1, 2):
        assert docker.api.post(f"{container.route}/start").status == 204
        socket.create_connection(("127.0.0.1", port)).close()
        container.await_log("ready", count=life)
        assert answer("127.0.0.1", port) == 80
        assert docker.api.post(f"{container.route}/stop").status == 204
        socket.create_server(("0.0.0.0", port)).close()
        assert not container.inspect()["NetworkSettings"]["Ports"]
