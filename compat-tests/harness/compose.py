"""Docker compose, as a plugin of the stock CLI."""

import json
import shutil
from functools import cache
from pathlib import Path
from typing import Any

from harness import settings
from harness.client import Container, Docker, Result, execute

TIMEOUT_FACTOR = 8


@cache
def _configuration() -> Path:
    """The plugin is copied, as the cache may be out of the engine's user's reach."""
    directory = settings.user_directory()
    (directory / "cli-plugins").mkdir()
    shutil.copy(settings.CACHE / "clients" / "docker-compose", directory / "cli-plugins")
    return directory


class Compose:
    """One project, in a directory of its own. Closing removes all that it made."""

    def __init__(self, docker: Docker, model: dict[str, Any]) -> None:
        self.docker = docker
        self.name = settings.unique("project")
        self.directory = settings.user_directory()
        # JSON is YAML too.
        (self.directory / "compose.yaml").write_text(json.dumps({"name": self.name, **model}))
        # Without the variable, compose 2 builds through a BuildKit client of its own.
        own = {"DOCKER_CONFIG": str(_configuration()), "DOCKER_BUILDKIT": "0"}
        self.environment = {**docker.environment, **own}

    def attempt(self, *arguments: str, stdin: bytes = b"") -> Result:
        command = ["docker", "compose", f"--file={self.directory}/compose.yaml", *arguments]
        return execute(command, self.environment, stdin, TIMEOUT_FACTOR)

    def __call__(self, *arguments: str, stdin: bytes = b"") -> str:
        """Runs a command that must succeed and returns its output."""
        result = self.attempt(*arguments, stdin=stdin)
        if result.code != 0:
            raise AssertionError(f"compose {arguments}: {result.code}\n{result.out}\n{result.err}")
        return result.out

    def container(self, service: str) -> Container:
        return Container(self.docker, self("ps", "--all", "--quiet", service))

    def close(self) -> None:
        self("down", "--volumes", "--remove-orphans", "--rmi=local", "--timeout=0")
