"""Image builds through POST /build, from contexts that are made in memory."""

from dataclasses import dataclass
from typing import Any

from harness import images
from harness.api import Reply
from harness.client import Docker
from harness.images import Entry


@dataclass(frozen=True)
class BuildResult:
    """The response to a build, successful or not."""

    reply: Reply

    @property
    def output(self) -> str:
        """The text that the docker CLI would print."""
        return "".join(line.get("stream", "") for line in self.reply.lines)

    @property
    def error(self) -> str:
        """The message of a failed build, whether it came with an HTTP status or in the stream."""
        return str(self.reply.lines[-1]["error" if self.reply.status == 200 else "message"])

    @property
    def id(self) -> str:
        """The id of the image. Asking for it fails the test if the build failed."""
        if "Successfully built" not in self.output:
            raise AssertionError(f"{self.output}\n{self.reply.lines[-1]}")
        return str([line["aux"]["ID"] for line in self.reply.lines if "aux" in line][-1])

    @property
    def cached(self) -> list[bool]:
        """Whether each step, other than FROM, came from the cache."""
        steps = self.output.split("Step ")[1:]
        return ["Using cache" in step for step in steps if " : FROM " not in step]


def context(dockerfile: str, *entries: Entry) -> bytes:
    """Returns a build context that has the Dockerfile and the entries."""
    return images.tar(images.file("Dockerfile", dockerfile), *entries)


def build(docker: Docker, dockerfile: str, /, *entries: Entry, **query: Any) -> BuildResult:
    """Builds an image. Keyword arguments become the query, where `forcerm` defaults to 1."""
    return BuildResult(
        docker.api.post("/build", context(dockerfile, *entries), **{"forcerm": 1, **query})
    )


def inspect(docker: Docker, image: str) -> Any:
    return docker.api.get(f"/images/{image}/json").json


def files(docker: Docker, image: str) -> dict[str, Entry]:
    """Returns an image's files by path, by exporting a container that never starts."""
    container = docker.create(image, "unused")
    return images.untar(docker.api.get(f"{container.route}/export").body)
