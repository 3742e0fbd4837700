"""Suspends, wakes and forks containers, through the binary's own commands."""

from harness.client import Container, Result
from harness.daemon import bulkhead
from harness.mounts import socket_path
from harness.waiting import until


def attempt(verb: str, container: Container, *options: str) -> Result:
    return bulkhead(verb, f"--socket={socket_path(container.docker)}", *options, container.id)


def _run(verb: str, container: Container, *options: str) -> str:
    result = attempt(verb, container, *options)
    if result.code != 0:
        raise AssertionError(f"bulkhead {verb}: {result.code}\n{result.err}")
    return result.out


def is_suspended(container: Container) -> bool:
    return bool(container.state["Suspended"])


def suspend(container: Container) -> None:
    """Suspends a container. The end of a connection that has just closed may wake it again."""

    def has_stayed() -> bool:
        _run("suspend", container)
        return is_suspended(container)

    until(has_stayed, "the container to be suspended")


def resume(container: Container) -> None:
    _run("resume", container)


def fork(container: Container, count: int = 1) -> list[Container]:
    ids = _run("fork", container, f"--count={count}").splitlines()
    return [Container(container.docker, one) for one in ids]
