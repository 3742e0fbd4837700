"""Runs docker compose for the tests, as a plugin of the stock CLI."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from harness import settings
from harness.client import Container, Docker, Result, execute
from harness.waiting import read_until

# One command may pull images and start several containers.
TIMEOUT_FACTOR = 8


@cache
def _plugins() -> Path:
    """Returns a directory with copies of the CLI's plugins, which the engine's user can read."""
    directory = settings.user_directory()
    for name in ("docker-compose", "docker-buildx"):
        shutil.copy(settings.CACHE / "clients" / name, directory)
    return directory


def with_plugins(environment: dict[str, str]) -> dict[str, str]:
    """Returns an environment in which the CLI has compose and buildx, and settings of its own."""
    directory = settings.user_directory()
    (directory / "cli-plugins").symlink_to(_plugins())
    return {**environment, "DOCKER_CONFIG": str(directory)}


class Compose:
    """One compose project, in a directory of its own. `model` is the compose file's content."""

    def __init__(self, docker: Docker, model: dict[str, Any]) -> None:
        self.docker = docker
        self.name = settings.unique("project")
        self.directory = settings.user_directory()
        # Any JSON document is valid YAML.
        (self.directory / "compose.yaml").write_text(json.dumps({"name": self.name, **model}))
        self.environment = with_plugins(docker.environment)

    def attempt(self, *arguments: str, stdin: bytes = b"") -> Result:
        """Runs a command that may fail."""
        command = ["docker", "compose", f"--file={self.directory}/compose.yaml", *arguments]
        return execute(command, self.environment, stdin, TIMEOUT_FACTOR)

    def __call__(self, *arguments: str, stdin: bytes = b"") -> str:
        """Runs a command that must succeed and returns its output."""
        result = self.attempt(*arguments, stdin=stdin)
        if result.code != 0:
            raise AssertionError(f"compose {arguments}: {result.code}\n{result.out}\n{result.err}")
        return result.out

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Runs `compose watch` on services that are up."""
        command = ["docker", "compose", f"--file={self.directory}/compose.yaml", "watch", "--no-up"]
        output, user = subprocess.PIPE, settings.as_user()
        with subprocess.Popen(
            command, env=self.environment, stdout=output, stderr=subprocess.STDOUT, **user
        ) as watcher:
            try:
                assert watcher.stdout
                read_until(watcher.stdout.fileno(), b"Watch enabled")
                yield
            finally:
                watcher.terminate()

    def container(self, service: str) -> Container:
        """Returns the one container of a service."""
        return Container(self.docker, self("ps", "--all", "--quiet", service))

    def close(self) -> None:
        """Removes the project's containers, networks, volumes and built images."""
        self("down", "--volumes", "--remove-orphans", "--rmi=local", "--timeout=0")
