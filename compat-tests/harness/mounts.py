"""The host's side of a container's mounts, and volumes that are removed after their tests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import network, settings
from harness.client import Container, Docker
from harness.waiting import read_until

# The engine's user, as the host knows it.
OWNER = (settings.NOBODY,) * 2 if settings.UNPRIVILEGED else (os.geteuid(), os.getegid())
ENGINE_SOCKET = "/var/run/docker.sock"


def chown_to_engine_user(root: Path) -> None:
    for path in (root, *root.rglob("*")):
        os.chown(path, *OWNER, follow_symlinks=False)


def tree(files: dict[str, str] | None = None) -> Path:
    """A new directory of the engine's user. A name that ends in a slash makes a directory."""
    root = settings.user_directory()
    root.chmod(0o755)
    for name, content in (files or {}).items():
        path = root / name
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_text(content)
    chown_to_engine_user(root)
    return root


def snapshot(root: Path) -> dict[str, Any]:
    """All that can be changed under a directory, the time of access aside."""

    def describe(path: Path) -> Any:
        status = path.lstat()
        content = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        names = os.listxattr(path, follow_symlinks=False)
        return status.st_mode, status.st_nlink, status.st_ctime_ns, content, names

    return {str(path.relative_to(root)): describe(path) for path in (root, *root.rglob("*"))}


def mounts_of(container: Container) -> dict[str, Any]:
    return {mount["Destination"]: mount for mount in container.inspect()["Mounts"]}


def socket_path(docker: Docker) -> str:
    return docker.host.removeprefix("unix://")


def forwarder(docker: Docker, image: str, path: str, *options: str) -> Container:
    """A container whose published port leads to the unix socket that it has at `path`."""
    port = str(network.PORT)
    container = docker.start(f"-p{port}", *options, image, "fileprobe", "forward", port, path)
    container.await_log("ready")
    return container


def client_inside(forwarding: Container) -> Docker:
    """The CLI as if it ran in the forwarder, where emulation would make it very slow."""
    client = Docker(f"tcp://127.0.0.1:{network.published(forwarding)}")
    client.label = forwarding.docker.label
    return client


@contextmanager
def lock_holder(container: Container, *lock: str) -> Iterator[Any]:
    """Yields the CLI of a process that has asked for a lock. Closing its stdin ends it."""
    with container.docker.spawn("exec", "-i", container.id, "fileprobe", "hold", *lock) as process:
        try:
            # One byte at a time leaves "locked" for the caller.
            assert process.stdout.readline() == b"waiting\n"
            yield process
        finally:
            process.stdin.close()
        process.wait(settings.TIMEOUT)


def await_lock(process: Any) -> None:
    read_until(process.stdout.fileno(), b"locked")


class Volumes:
    """Makes volumes that carry a client's label. Closing removes them and its containers."""

    def __init__(self, docker: Docker) -> None:
        self._docker = docker

    def __call__(self, *options: str) -> str:
        name = settings.unique("volume")
        self._docker("volume", "create", "--label", self._docker.label, *options, name)
        return name

    def listed(self, *filters: str) -> set[str]:
        options = [f"--filter={one}" for one in (f"label={self._docker.label}", *filters)]
        return set(self._docker("volume", "ls", "--quiet", *options).split())

    def directory(self, name: str) -> Path:
        return Path(self._docker.api.get(f"/volumes/{name}").json["Mountpoint"])

    def close(self) -> None:
        self._docker.remove_containers()
        self._docker("volume", "prune", "--all", "--force", f"--filter=label={self._docker.label}")
