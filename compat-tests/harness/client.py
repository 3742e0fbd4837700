"""Runs the stock docker CLI for the tests, and represents the containers made through it."""

import json
import os
import pty
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from harness import settings
from harness.api import Api
from harness.waiting import read_until, until

# A command that prints "ready" and does nothing. Unlike a bare sleep as PID 1, it ends on SIGTERM.
IDLE = ("sh", "-c", "trap 'exit 0' TERM; echo ready; sleep 86400 & wait")


@dataclass(frozen=True)
class Result:
    """The exit code and output of a command. `out` and `err` are the output as stripped text."""

    code: int
    stdout: bytes
    stderr: bytes

    @property
    def out(self) -> str:
        return self.stdout.decode(errors="replace").strip()

    @property
    def err(self) -> str:
        return self.stderr.decode(errors="replace").strip()


def execute(
    command: list[str], environment: dict[str, str], stdin: bytes = b"", timeout_factor: float = 2
) -> Result:
    """Runs a program to its end as the engine's user, with only the given environment."""
    done = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        env=environment,
        timeout=settings.TIMEOUT * timeout_factor,
        **settings.as_user(),
    )
    return Result(done.returncode, done.stdout, done.stderr)


@dataclass(frozen=True)
class Terminal:
    """The user's side of a CLI that runs on a pseudo-terminal."""

    process: "subprocess.Popen[bytes]"
    descriptor: int

    def type(self, keys: bytes) -> None:
        os.write(self.descriptor, keys)

    def expect(self, wanted: bytes) -> bytes:
        """Reads until the terminal shows `wanted`, and returns all that was read."""
        return read_until(self.descriptor, wanted)

    def wait(self) -> int:
        return self.process.wait(settings.TIMEOUT)


class Docker:
    """A docker CLI for one engine, with a home directory of its own.

    It puts its `label` on the containers that it makes, to list and remove only those.
    """

    def __init__(self, host: str) -> None:
        self.host = host
        self.api = Api(host)
        self.label = settings.unique("compat")
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(settings.user_directory()),
            "DOCKER_HOST": host,
            "DOCKER_CLI_HINTS": "false",
        }

    def _command(self, arguments: tuple[str, ...]) -> list[str]:
        verb, *rest = arguments
        label = ["-l", self.label] if verb in ("run", "create") else []
        return ["docker", verb, *label, *rest]

    def attempt(self, *arguments: str, stdin: bytes = b"", timeout_factor: float = 2) -> Result:
        """Runs a command that may fail."""
        return execute(self._command(arguments), self.environment, stdin, timeout_factor)

    def __call__(self, *arguments: str, stdin: bytes = b"", timeout_factor: float = 2) -> str:
        """Runs a command that must succeed and returns its output."""
        result = self.attempt(*arguments, stdin=stdin, timeout_factor=timeout_factor)
        if result.code != 0:
            raise AssertionError(f"docker {arguments}: {result.code}\n{result.out}\n{result.err}")
        return result.out

    @contextmanager
    def spawn(self, *arguments: str, stdio: int = subprocess.PIPE) -> Iterator[Any]:
        """Yields the process of a command that runs in the background, and kills it afterwards."""
        with subprocess.Popen(
            self._command(arguments),
            stdin=stdio,
            stdout=stdio,
            stderr=stdio,
            bufsize=0,
            env=self.environment,
            **settings.as_user(),
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextmanager
    def terminal(self, *arguments: str, size: tuple[int, int] = (24, 80)) -> Iterator[Terminal]:
        """Runs a command on a pseudo-terminal whose `size` is (rows, columns)."""
        master, slave = pty.openpty()
        try:
            subprocess.run(["stty", "rows", str(size[0]), "cols", str(size[1])], stdin=slave)
            with self.spawn(*arguments, stdio=slave) as process:
                yield Terminal(process, master)
        finally:
            os.close(master)
            os.close(slave)

    def create(self, *arguments: str) -> "Container":
        return Container(self, self("create", *arguments))

    def start(self, *arguments: str) -> "Container":
        """Creates and starts a container, with `docker run -d`."""
        return Container(self, self("run", "-d", *arguments))

    def idle(self, *options: str, image: str = "busybox") -> "Container":
        """Starts a container that does nothing, and waits until its command runs."""
        container = self.start(*options, image, *IDLE)
        container.await_log("ready")
        return container

    def create_from(self, **body: Any) -> "Container":
        """Creates a container from fields of the API's own request."""
        reply = self.api.post(
            "/containers/create", {"Image": "busybox", "Labels": {self.label: ""}, **body}
        )
        if reply.status != 201:
            raise AssertionError(f"create: {reply.status} {reply.body!r}")
        return Container(self, reply.json["Id"])

    def listed(self, *filters: str) -> list[str]:
        """Returns the ids of this client's containers that pass the filters."""
        options = [f"--filter={one}" for one in (f"label={self.label}", *filters)]
        return self("ps", "-aq", "--no-trunc", *options).split()

    def remove_containers(self) -> None:
        """Removes this client's containers, and waits until none is listed."""

        def remove_listed() -> bool:
            found = self.api.get("/containers/json", all=1, filters={"label": [self.label]}).json
            for container in found:
                self.api.call("DELETE", f"/containers/{container['Id']}", force=1)
            return not found

        until(remove_listed, "the test's containers to be removed")


@dataclass(frozen=True)
class Container:
    """A container, by id or by name, and the client that reaches it."""

    docker: Docker
    id: str

    @property
    def route(self) -> str:
        """The container's path in the API."""
        return f"/containers/{self.id}"

    def inspect(self) -> Any:
        return self.docker.api.get(f"{self.route}/json").json

    @property
    def state(self) -> Any:
        return self.inspect()["State"]

    def exists(self) -> bool:
        return self.docker.api.get(f"{self.route}/json").status != 404

    def sh(self, script: str, *options: str) -> str:
        """Runs a script that must succeed through `docker exec`, and returns its output."""
        return self.docker("exec", *options, self.id, "sh", "-c", script)

    def try_sh(self, script: str, *options: str) -> Result:
        """Runs a script that may fail through `docker exec`."""
        return self.docker.attempt("exec", *options, self.id, "sh", "-c", script)

    def create_exec(self, *command: str, **body: Any) -> str:
        """Creates an exec without starting it, and returns its path in the API."""
        request = {"Cmd": command, "AttachStdout": True, "AttachStderr": True, **body}
        reply = self.docker.api.post(f"{self.route}/exec", request)
        if reply.status != 201:
            raise AssertionError(f"exec create: {reply.status} {reply.body!r}")
        return f"/exec/{reply.json['Id']}"

    def logs(self, *options: str) -> str:
        return self.docker("logs", *options, self.id)

    def wait(self) -> int:
        """Waits for the container to exit, and returns its exit code."""
        return int(self.docker("wait", self.id))

    def await_log(self, text: str, count: int = 1) -> None:
        """Waits until the container's stdout has shown `text` at least `count` times."""

        def is_logged() -> bool:
            log = self.docker.api.get(f"{self.route}/logs", stdout=1).body
            return log.count(text.encode()) >= count

        until(is_logged, f"{text!r} in the log")

    def await_status(self, status: str) -> None:
        until(lambda: self.state["Status"] == status, f"the container to be {status}")

    def await_health(self, status: str) -> None:
        until(lambda: self.state["Health"]["Status"] == status, f"the container to be {status}")

    def events(self, *filters: str) -> list[Any]:
        """Returns this container's events so far."""
        now = self.docker.api.get("/info").json["SystemTime"]
        options = [f"--filter={one}" for one in (f"container={self.id}", *filters)]
        lines = self.docker("events", "--since=1", f"--until={now}", "--format=json", *options)
        return [json.loads(line) for line in lines.splitlines()]
