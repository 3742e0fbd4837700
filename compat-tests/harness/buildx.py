"""Builds with the stock CLI and its buildx plugin, which speak BuildKit's protocol."""

import copy
import re
import shutil
from dataclasses import dataclass
from typing import Any

from harness import building, settings
from harness.client import Docker, Result
from harness.compose import with_plugins

# A build may pull images and run several steps.
TIMEOUT_FACTOR = 5
UNITS = {"B": 1, "kB": 10**3, "MB": 10**6}


@dataclass(frozen=True)
class Built:
    """A build that has succeeded: its plain progress, and the tag that it was given."""

    progress: str
    tag: str

    def lines_of(self, step: str) -> list[str]:
        """Returns what the progress shows of the steps whose names hold `step`."""
        numbers = re.findall(rf"^(#\d+) \[.*{re.escape(step)}", self.progress, re.MULTILINE)
        assert numbers, f"no step has {step!r}:\n{self.progress}"
        lines = (line.partition(" ") for line in self.progress.splitlines())
        return [text for number, _, text in lines if number in numbers]

    def is_cached(self, step: str) -> bool:
        return "CACHED" in self.lines_of(step)

    @property
    def transferred(self) -> float:
        """The most bytes of the context that one line reports as sent."""
        sizes = re.findall(r"transferring context: ([\d.]+)(\w+)", self.progress)
        return max((float(number) * UNITS[unit] for number, unit in sizes), default=0)


class Project:
    """A directory to build. Its `docker` has buildx, so `docker build` uses BuildKit."""

    def __init__(self, docker: Docker) -> None:
        self.docker = copy.copy(docker)
        self.docker.environment = with_plugins(docker.environment)
        self.docker.environment.pop("DOCKER_BUILDKIT", None)
        self.docker.environment["BUILDKIT_PROGRESS"] = "plain"
        self.directory = settings.user_directory()

    def write(self, files: dict[str, str | bytes]) -> None:
        """Writes files. In text, UNIQUE becomes a word that no other project has."""
        for name, content in files.items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                content = content.replace("UNIQUE", self.directory.name).encode()
            path.write_bytes(content)

    def attempt(
        self, dockerfile: str | None, *options: str, context: str = "", stdin: bytes = b""
    ) -> Result:
        """Builds `context`, which is by default the directory. `None` keeps its Dockerfile."""
        if dockerfile is not None:
            self.write({"Dockerfile": dockerfile})
        arguments = ("build", *options, context or str(self.directory))
        return self.docker.attempt(*arguments, stdin=stdin, timeout_factor=TIMEOUT_FACTOR)

    def build(self, dockerfile: str | None, *options: str, **keywords: Any) -> Built:
        """Does a build that must succeed, and gives its image a new tag."""
        tag = settings.unique("built")
        result = self.attempt(dockerfile, f"--tag={tag}", *options, **keywords)
        assert result.code == 0, result.err
        return Built(result.err, tag)

    def failure(self, dockerfile: str | None, *options: str, **keywords: Any) -> str:
        """Does a build that must fail, and returns its output."""
        result = self.attempt(dockerfile, *options, **keywords)
        assert result.code == 1, result.err
        return result.err

    def files(self, dockerfile: str | None, *options: str, **keywords: Any) -> dict[str, str]:
        """Builds into a folder, and returns the text of each regular file there."""
        output = settings.user_directory()
        result = self.attempt(dockerfile, f"--output={output}", *options, **keywords)
        assert result.code == 0, result.err
        paths = [path for path in output.rglob("*") if path.is_file() and not path.is_symlink()]
        texts = {str(path.relative_to(output)): path.read_text() for path in paths}
        shutil.rmtree(output)
        return texts

    def inspect(self, built: Built) -> Any:
        return building.inspect(self.docker, built.tag)

    def run(self, built: Built, *command: str) -> str:
        return self.docker("run", "--rm", built.tag, *command)
