"""Runs `bulkhead proxy` in front of a daemon."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from harness import settings
from harness.client import Docker
from harness.daemon import Daemon
from harness.waiting import until


@contextmanager
def running(daemon: Daemon) -> Iterator[Docker]:
    """Yields a client of the proxy, whose containers are removed with the daemon's."""
    command = [str(settings.BULKHEAD), "proxy", f"--socket={daemon.socket}"]
    with subprocess.Popen(command, env={}, **settings.as_user()) as process:
        try:
            docker = Docker(f"{daemon.host}.proxy")
            docker.label = daemon.docker.label
            until(docker.api.answers, "the proxy")
            yield docker
        finally:
            process.kill()
