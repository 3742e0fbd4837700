"""Connections whose far end dies, and other things that a VM in between must not change."""

import ctypes
import socket
import struct
from contextlib import contextmanager

import pytest

from harness import network, settings
from harness.network import ELSEWHERE, OUTSIDE, PORT
from harness.waiting import read_until

SO_ATTACH_FILTER = 26
BPF_RET_K = 6

# Connects, and then does as it is told by lines of input. It prints the error that ends it.
CLIENT = """
import errno, socket, sys
s = socket.create_connection((sys.argv[1], int(sys.argv[2])))
if "keepalive" in sys.argv:
    s.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        s.setsockopt(socket.SOL_TCP, option, 1)
    s.setsockopt(socket.SOL_TCP, socket.TCP_KEEPCNT, 3)
else:
    s.setsockopt(socket.SOL_TCP, socket.TCP_USER_TIMEOUT, 3000)
s.settimeout(6)
try:
    for line in sys.stdin:
        if line == "send\\n":
            s.send(b"x")
        try:
            print(s.recv(1) or "ended", end=".", flush=True)
        except TimeoutError as error:
            if error.errno:
                raise
            print("quiet", end=".", flush=True)
            s.settimeout(None)
except OSError as error:
    print(errno.errorcode[error.errno], end=".")
"""
NAME_SERVER = """
import socket
s = socket.socket(type=socket.SOCK_DGRAM)
s.bind(("", 53))
print("ready", flush=True)
while True:
    query, client = s.recvfrom(512)
    question = query[12 : query.index(0, 12) + 5]
    answer = bytes.fromhex("c00c 0001 0001 0000003c 0004 c6336437")
    s.sendto(query[:2] + bytes.fromhex("8580 0001 0001 0000 0000") + question + answer, client)
"""


@contextmanager
def client(docker, image, *arguments):
    """Runs CLIENT, and yields a function that gives it a line and returns its answer."""
    with docker.spawn("run", "-i", image, "python3", "-c", CLIENT, *arguments) as process:

        def tell(line):
            process.stdin.write(f"{line}\n".encode())
            return read_until(process.stdout.fileno(), b".").decode().strip(".")

        yield tell


def silence(connection):
    """Has a socket drop every packet, as a machine that has lost its power does."""
    program = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RET_K, 0, 0, 0))
    header = struct.pack("HP", 1, ctypes.addressof(program))
    connection.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, header)


@pytest.mark.slow
@pytest.mark.parametrize(("option", "action"), [("keepalive", "wait"), ("timeout", "send")])
def test_socket_options_tell_a_dead_peer_from_a_quiet_one(docker, watchers_image, option, action):
    with socket.create_server((OUTSIDE, 0)) as server:
        server.settimeout(settings.TIMEOUT)
        port = str(server.getsockname()[1])
        with (
            client(docker, watchers_image, OUTSIDE, port, option) as tell,
            server.accept()[0] as peer,
        ):
            assert tell(action) == "quiet"
            silence(peer)
            assert tell(action) == "ETIMEDOUT"


@pytest.mark.slow
@pytest.mark.parametrize("command", ["rm --force", "kill"])
def test_neighbours_connection_ends_with_its_server(docker, watchers_image, command):
    script = "import socket; s = socket.create_server(('', 7)); print('ready', flush=True)\n"
    script += "c = s.accept()[0]; c.send(b'x'); c.recv(1)"
    server = docker.start(watchers_image, "python3", "-c", script)
    server.await_log("ready")
    with client(docker, watchers_image, network.address_of(server), "7") as tell:
        assert tell("wait") == "b'x'"
        docker(*command.split(), server.id)
        assert tell("wait") in ("ended", "ECONNRESET")


def test_name_server_may_be_a_neighbour(docker, new_network, watchers_image):
    on_network = f"--network={new_network('--internal')}"
    server = docker.start(
        on_network, "--network-alias=ns", watchers_image, "python3", "-c", NAME_SERVER
    )
    server.await_log("ready")
    (address,) = (endpoint["IPAddress"] for endpoint in network.endpoints(server).values())
    asker = docker.idle(on_network, f"--dns={address}")
    assert network.resolve(asker, "shop.example") == {"198.51.100.55"}
    assert network.resolve(asker, "ns") == {address}


# Docker does this with iptables, which the suite's dockerd does not use.
@pytest.mark.ours
def test_udp_reply_comes_from_the_address_that_was_asked(docker, probe_image):
    server = network.serve(docker, probe_image, f"-p{PORT}/udp")
    port = network.published(server, f"{PORT}/udp")
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        asker.bind((OUTSIDE, 0))
        asker.settimeout(settings.TIMEOUT)
        for address in (OUTSIDE, ELSEWHERE):
            asker.sendto(b"x", (address, port))
            assert asker.recvfrom(99)[1] == (address, port)
