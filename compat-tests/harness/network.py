"""Helpers for the network tests: the probe (probe.c), addresses, ports and networks."""

import itertools
import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import images, programs, settings
from harness.client import Container, Docker, Result, execute
from harness.waiting import read_until

# Addresses outside every container, from a range that is reserved for documentation. `run` gives
# the host the first two, and no route to the last.
OUTSIDE = "192.0.2.1"
ELSEWHERE = "192.0.2.2"
UNROUTED = "192.0.2.200"
# The host has these too.
OUTSIDE6 = "2001:db8::1"
ELSEWHERE6 = "2001:db8::2"
# The port on which the probe serves in a container.
PORT = 7000
# One probe may move hundreds of mebibytes under emulation.
TIMEOUT_FACTOR = 5

# The number of this pytest worker. The workers share a network namespace.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_ports = itertools.count(10000 + 200 * _WORKER)
_subnets = itertools.count()


def free_port() -> int:
    """Returns an unused port, below the ephemeral range and in a block of this worker's own."""
    return next(_ports)


def free_prefix() -> str:
    """Returns the first three numbers of a /24 that no other test uses."""
    return f"10.{100 + _WORKER}.{next(_subnets)}"


def free_prefix6() -> str:
    """Returns the start of a /64 that no other test uses, up to and including its "::"."""
    return f"2001:db8:{100 + _WORKER}:{next(_subnets) + 1}::"


def probe_program() -> Path:
    return programs.compiled("probe")


def probe_image() -> images.Image:
    return images.busybox(programs.layer("probe"), Cmd=["probe", "serve", str(PORT)])


def probe(source: Container | None, *arguments: object) -> Result:
    """Runs a client of probe.c in the container `source`, or on the host if that is None."""
    words = [str(argument) for argument in arguments]
    if source is None:
        return execute([str(probe_program()), *words], {}, timeout_factor=TIMEOUT_FACTOR)
    return source.docker.attempt("exec", source.id, "probe", *words, timeout_factor=TIMEOUT_FACTOR)


def ask(source: Container | None, *arguments: object) -> str:
    """Runs a `probe` that must succeed, and returns its output."""
    result = probe(source, *arguments)
    if result.code != 0:
        raise AssertionError(f"probe {arguments}: {result.code}\n{result.err}")
    return result.out


def reaches(source: Container, address: str, port: int = PORT) -> bool:
    """Returns whether `source` can connect to the probe that serves at this address.

    A dropped packet causes no error, so a few seconds of silence count as no.
    """
    seconds = round(3 * settings.TIMEOUT_FACTOR)
    return bool(source.try_sh(f"timeout {seconds} probe peer {address} {port}").out)


def serve(docker: Docker, image: str, *options: str) -> Container:
    """Starts a container of the probe's image, and waits until it listens."""
    container = docker.start(*options, image)
    container.await_log("ready")
    return container


@dataclass(frozen=True)
class HostServer:
    """A probe that serves on the host."""

    port: int
    # The descriptor from which its stdout is read.
    log: int

    def await_log(self, text: str) -> None:
        read_until(self.log, text.encode())


@contextmanager
def host_server(address: str = OUTSIDE, **environment: str) -> Iterator[HostServer]:
    """Runs a probe that serves at an address of the host, on a free port."""
    port = free_port()
    command = [str(probe_program()), "serve", str(port)]
    environment["PROBE_ADDRESS"] = address
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            assert process.stdout
            server = HostServer(port, process.stdout.fileno())
            server.await_log("ready")
            yield server
        finally:
            process.kill()


def listening(address: str) -> socket.socket:
    """Returns a socket that listens at an address of the host, on a free port."""
    listener = socket.create_server((address, 0))
    listener.settimeout(settings.TIMEOUT)
    return listener


def exchange(address: str, port: int, request: bytes, *, half_close: bool = False) -> bytes:
    """Sends `request` from the host over TCP, and returns all that comes back."""
    with socket.create_connection((address, port), settings.TIMEOUT) as connection:
        connection.sendall(request)
        if half_close:
            connection.shutdown(socket.SHUT_WR)
        with connection.makefile("rb") as stream:
            return stream.read()


def published(container: Container, port: str = f"{PORT}/tcp") -> int:
    """Returns the host port to which a container's port is published."""
    return int(container.inspect()["NetworkSettings"]["Ports"][port][0]["HostPort"])


def endpoints(container: Container) -> Any:
    """Returns the container's endpoint on each of its networks, by the network's name."""
    return container.inspect()["NetworkSettings"]["Networks"]


def address_of(container: Container, network: str = "bridge") -> str:
    return str(endpoints(container)[network]["IPAddress"])


def resolve(container: Container, name: str, kind: str = "a") -> set[str]:
    """Returns the addresses of one type that the container's name server gives for `name`."""
    answers = container.try_sh(f"nslookup -type={kind} {name}").out.partition("Name:")[2]
    return {line.split()[1] for line in answers.splitlines() if line.startswith("Address")}


class Networks:
    """Makes networks with a client's label. Closing removes them, and the client's containers."""

    def __init__(self, docker: Docker) -> None:
        self._docker = docker

    def __call__(self, *options: str) -> str:
        name = settings.unique("net")
        self._docker("network", "create", "--label", self._docker.label, *options, name)
        return name

    def close(self) -> None:
        self._docker.remove_containers()
        self._docker("network", "prune", "--force", f"--filter=label={self._docker.label}")
