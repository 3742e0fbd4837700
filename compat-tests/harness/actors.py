"""Drives file_actor.py, so that a test can have the host and containers do the same to files."""

import json
import os
import select
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness import mounts, settings
from harness.client import Container, Docker
from harness.waiting import read_until

COMMAND = ("/usr/bin/python3", "-Sc", Path(__file__).with_name("file_actor.py").read_text())


class Actor:
    """A process of file_actor.py. Each function of that file, or of `os`, is a method of this."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin
        assert process.stdout
        self._input = process.stdin
        self._output = process.stdout
        self._unread = b""
        self._requests = 0

    def send(self, *request: Any) -> None:
        """Sends a request without waiting for its reply."""
        self._requests += 1
        self._input.write(json.dumps(request, default=str).encode() + b"\n")

    def has_replied(self, timeout: float = 0) -> bool:
        return bool(self._unread or select.select([self._output], [], [], timeout)[0])

    def receive(self) -> Any:
        """Returns the next reply to the latest request, or raises its error."""
        while True:
            if b"\n" not in self._unread:
                self._unread += read_until(self._output.fileno(), b"\n")
            line, _, self._unread = self._unread.partition(b"\n")
            reply = json.loads(line)
            if reply["request"] != self._requests:
                continue
            if "errno" in reply:
                raise OSError(reply["errno"], os.strerror(reply["errno"]))
            return reply["value"]

    def call(self, *request: Any) -> Any:
        self.send(*request)
        return self.receive()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self.call, name)


class Guest(Actor):
    """An actor that is the main process of `container`, and gets its requests as input."""

    def __init__(self, process: "subprocess.Popen[bytes]", container: Container) -> None:
        super().__init__(process)
        self.container = container


@contextmanager
def on_host() -> Iterator[Actor]:
    """Yields an actor that runs on the host as the engine's user."""
    pipe = subprocess.PIPE
    with subprocess.Popen(COMMAND, 0, stdin=pipe, stdout=pipe, **settings.as_user()) as process:
        try:
            yield Actor(process)
        finally:
            process.kill()


@contextmanager
def in_container(docker: Docker, image: str, *options: str) -> Iterator[Guest]:
    """Yields an actor in a new container, which may still be starting."""
    container = docker.create("-i", *options, image, *COMMAND)
    with docker.spawn("start", "-ai", container.id) as process:
        yield Guest(process, container)


@dataclass(frozen=True)
class Sharers:
    """The host and two containers, which have the same bind at /bind and volume at /volume."""

    host: Actor
    guest: Guest
    peer: Guest
    # The host's directories for "bind" and "volume".
    sources: dict[str, Path]

    def enter(self, mount: str, files: dict[str, str] | None = None) -> str:
        """Makes a directory with these files in a mount, and has all three actors work in it.

        Returns the directory's name.
        """
        name = settings.unique()
        self.host.mkdir(self.sources[mount] / name)
        self.host.chdir(self.sources[mount] / name)
        self.host.make(files or {})
        for actor in (self.guest, self.peer):
            actor.chdir(f"/{mount}/{name}")
        return name


@contextmanager
def sharers(
    docker: Docker, image: str, volumes: mounts.Volumes, bind: Path, *guest_options: str
) -> Iterator[Sharers]:
    """Yields actors that share `bind` and a new volume."""
    volume = volumes()
    options = (f"-v{bind}:/bind", f"-v{volume}:/volume:nocopy")
    with ExitStack() as stack:
        host = stack.enter_context(on_host())
        guest = stack.enter_context(in_container(docker, image, *options, *guest_options))
        peer = stack.enter_context(in_container(docker, image, *options))
        for actor in (guest, peer):
            actor.getpid()
        yield Sharers(host, guest, peer, {"bind": bind, "volume": volumes.directory(volume)})
