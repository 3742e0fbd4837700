"""Helpers for the tests of volumes and binds: host directories, locks and the engine's socket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import network, processes, settings
from harness.client import Container, Docker
from harness.daemon import Daemon
from harness.waiting import read_until

# The uid and gid of the engine's user on the host.
OWNER = (settings.NOBODY,) * 2 if settings.UNPRIVILEGED else (os.geteuid(), os.getegid())
# Docker's usual socket path, which containers bind to reach the engine.
ENGINE_SOCKET = "/var/run/docker.sock"


def chown_to_engine_user(root: Path) -> None:
    for path in (root, *root.rglob("*")):
        os.chown(path, *OWNER, follow_symlinks=False)


def tree(files: dict[str, str] | None = None) -> Path:
    """Makes a directory of the engine's user, with these files and their contents.

    A name that ends in a slash makes a directory.
    """
    root = settings.user_directory()
    root.chmod(0o755)
    for name, content in (files or {}).items():
        path = root / name
        if name.endswith("/"):
            path.mkdir(parents=True, exist_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
    chown_to_engine_user(root)
    return root


def snapshot(root: Path) -> dict[str, Any]:
    """Returns a value that differs after any change below `root`, other than to access times."""

    def describe(path: Path) -> Any:
        status = path.lstat()
        content = path.read_bytes() if path.is_file() and not path.is_symlink() else None
        names = os.listxattr(path, follow_symlinks=False)
        return status.st_mode, status.st_nlink, status.st_ctime_ns, content, names

    return {str(path.relative_to(root)): describe(path) for path in (root, *root.rglob("*"))}


def mounts_of(container: Container) -> dict[str, Any]:
    """Returns the Mounts of the container's inspection, by destination."""
    return {mount["Destination"]: mount for mount in container.inspect()["Mounts"]}


def file_server(daemon: Daemon, container: Container) -> int:
    """Returns the pid of the process that serves a running container's mounts."""
    holders = processes.with_open_files_in(daemon.data / "containers" / container.id)
    (server,) = (pid for pid in holders if processes.name(pid) == "bulkhead-files")
    return server


def socket_path(docker: Docker) -> str:
    return docker.host.removeprefix("unix://")


def forwarder(docker: Docker, image: str, path: str, *options: str) -> Container:
    """Starts a container that forwards its published port to its unix socket at `path`."""
    port = str(network.PORT)
    container = docker.start(f"-p{port}", *options, image, "fileprobe", "forward", port, path)
    container.await_log("ready")
    return container


def client_inside(forwarding: Container) -> Docker:
    """Returns a client whose requests come from inside a `forwarder` container.

    The CLI itself runs on the host, because emulation would make it very slow in the container.
    """
    client = Docker(f"tcp://127.0.0.1:{network.published(forwarding)}")
    client.label = forwarding.docker.label
    return client


@contextmanager
def lock_holder(container: Container, *lock: str) -> Iterator[Any]:
    """Yields the `docker exec` of a process that has asked for a lock, and may be waiting for it.

    `lock` is the arguments of `fileprobe hold`. Closing the process's stdin releases the lock.
    """
    with container.docker.spawn("exec", "-i", container.id, "fileprobe", "hold", *lock) as process:
        try:
            # The pipe is unbuffered, so this leaves the next line, "locked", for the caller.
            assert process.stdout.readline() == b"waiting\n"
            yield process
        finally:
            process.stdin.close()
        process.wait(settings.TIMEOUT)


def await_lock(process: Any) -> None:
    """Waits until a `lock_holder` has been granted its lock."""
    read_until(process.stdout.fileno(), b"locked")


class Volumes:
    """Makes volumes with a client's label. Closing removes them, and the client's containers."""

    def __init__(self, docker: Docker) -> None:
        self._docker = docker

    def __call__(self, *options: str) -> str:
        name = settings.unique("volume")
        self._docker("volume", "create", "--label", self._docker.label, *options, name)
        return name

    def listed(self, *filters: str) -> set[str]:
        """Returns the names of this client's volumes that pass the filters."""
        options = [f"--filter={one}" for one in (f"label={self._docker.label}", *filters)]
        return set(self._docker("volume", "ls", "--quiet", *options).split())

    def directory(self, name: str) -> Path:
        """Returns the volume's directory on the host."""
        return Path(self._docker.api.get(f"/volumes/{name}").json["Mountpoint"])

    def close(self) -> None:
        self._docker.remove_containers()
        self._docker("volume", "prune", "--all", "--force", f"--filter=label={self._docker.label}")
