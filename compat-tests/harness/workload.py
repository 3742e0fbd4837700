"""Operations for test_kills.py to interrupt, and a record of all that the daemon acknowledged."""

import os
import random
import socket
from collections.abc import Callable
from dataclasses import dataclass, field

from harness import building, images, processes, settings
from harness.client import IDLE, Container
from harness.daemon import Daemon
from harness.registry import Registry
from harness.waiting import until

MAX_CONTAINERS = 3
MAX_IMAGES = 4
# How many forks one request makes.
FORKS = 2
# The directories that an exec writes to: one on the container's disk and one on its volume.
PLACES = ("/root", "/volume")
# Makes one request, and returns whether the daemon acknowledged it. It raises if the daemon's
# connection is lost.
Operation = Callable[[], bool]


@dataclass
class ExpectedContainer:
    """What must be true of an acknowledged container. It has a volume with its own name."""

    # The host port that it publishes.
    port: int
    # The files that it has synced in all of PLACES. Each file holds its own name.
    synced: list[str] = field(default_factory=list)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def _is_held(port: int) -> bool:
    """Returns whether something listens on this port of the host."""
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Workload:
    """Tracks what must exist in a daemon, and checks it after each kill.

    The methods that return an Operation do its preparation at once. The test then interrupts it.
    """

    def __init__(self, daemon: Daemon, registry: Registry, rng: random.Random) -> None:
        self.daemon = daemon
        self.registry = registry
        self.rng = rng
        self.docker = daemon.docker
        self.api = daemon.docker.api
        # The acknowledged images, oldest first. Each has its own name in the file /name.
        self.images: list[str] = []
        # The acknowledged containers, by name.
        self.containers: dict[str, ExpectedContainer] = {}
        # Containers that a request without a response may have made or removed.
        self.in_doubt: dict[str, ExpectedContainer] = {}
        # The parent of the latest fork request, and whether that was acknowledged.
        self.forked: tuple[str, bool] | None = None

    def _container(self, name: str) -> Container:
        return Container(self.docker, name)

    def _pick_container(self) -> str:
        """Returns the name of a random container, after creating one if there is none."""
        if not self.containers:
            assert self.create()()
        return self.rng.choice(list(self.containers))

    def _make_room_for_image(self) -> None:
        if len(self.images) == MAX_IMAGES:
            self._verify_and_remove_oldest_image()

    def _verify_and_remove_oldest_image(self) -> None:
        name = self.images.pop(0)
        assert self.docker("run", "--rm", name, "cat", "/name") == name
        self.docker("rmi", name)

    def pull(self) -> Operation:
        self._make_room_for_image()
        name = settings.unique("pulled")
        layers = images.novel_layer(2 << 20), images.layer(images.file("name", name))
        self.registry.publish(images.busybox(*layers), f"library/{name}")

        def work() -> bool:
            reply = self.api.post("/images/create", fromImage=name, tag="latest")
            if b"Downloaded newer image" in reply.body:
                self.images.append(name)
            return name in self.images

        return work

    def build(self) -> Operation:
        self._make_room_for_image()
        name = settings.unique("built")
        dockerfile = "FROM busybox\nCOPY given /\nRUN cp /given /name"

        def work() -> bool:
            built = building.build(self.docker, dockerfile, images.file("given", name), t=name)
            if "Successfully built" in built.output:
                self.images.append(name)
            return name in self.images

        return work

    def create(self) -> Operation:
        if len(self.containers) == MAX_CONTAINERS:
            assert self.remove()()
        name = settings.unique("container")
        expected = ExpectedContainer(_free_port())
        options = {
            "Binds": [f"{name}:/volume"],
            "PortBindings": {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(expected.port)}]},
        }
        body = {"Image": "busybox", "Cmd": IDLE, "HostConfig": options, "StopTimeout": 0}

        def work() -> bool:
            self.in_doubt[name] = expected
            if self.api.post("/containers/create", body, name=name).status == 201:
                self.containers[name] = self.in_doubt.pop(name)
            return name in self.containers

        return work

    def start(self) -> Operation:
        name = self._pick_container()
        self.docker("stop", name)
        return lambda: self.api.post(f"/containers/{name}/start").status == 204

    def exec(self) -> Operation:
        name = self._pick_container()
        token = settings.unique()
        self.docker("start", name)
        writes = [
            f"echo {token} >{place}/{token} && sync {place}/{token} {place}" for place in PLACES
        ]
        route = self._container(name).create_exec("sh", "-c", " && ".join([*writes, "echo synced"]))

        def work() -> bool:
            session = self.api.hijack(f"{route}/start", {})
            is_synced = b"synced" in session.read_to_end()
            if is_synced:
                self.containers[name].synced.append(token)
            return is_synced

        return work

    def suspend(self) -> Operation:
        """Suspends a container that has synced a file, and wakes it."""
        assert self.exec()()
        name = self.rng.choice(list(self.running()))
        routes = [f"/containers/{name}/{verb}" for verb in ("suspend", "resume")]
        return lambda: all(self.api.post(route).status == 204 for route in routes)

    def fork(self) -> Operation:
        self._verify_and_remove_forks()
        assert self.exec()()
        name = self.rng.choice(list(self.running()))

        def work() -> bool:
            self.forked = name, False
            reply = self.api.post(f"/containers/{name}/fork", count=FORKS)
            self.forked = name, reply.status == 201
            return reply.status == 201

        return work

    def _verify_and_remove_forks(self) -> None:
        """Checks that the latest request made all its forks or none, with the parent's files."""
        if self.forked is None:
            return
        (parent, is_acknowledged), self.forked = self.forked, None
        listed = self.api.get("/containers/json", all=1).json
        forks = {one["Names"][0][1:] for one in listed} - set(self.containers)
        assert len(forks) in ((FORKS,) if is_acknowledged else (0, FORKS))
        for fork in forks:
            self._check_files(fork, self.containers[parent])
            self.docker("rm", "-f", fork)

    def remove(self) -> Operation:
        self._verify_and_remove_forks()
        name = self._pick_container()
        self._check_files(name)

        def work() -> bool:
            self.in_doubt[name] = self.containers.pop(name)
            if self.api.call("DELETE", f"/containers/{name}", force=1).status == 204:
                assert not _is_held(self.in_doubt.pop(name).port)
            return name not in self.in_doubt

        return work

    def _check_files(self, name: str, expected: ExpectedContainer | None = None) -> None:
        synced = (expected or self.containers[name]).synced
        if synced:
            self.docker("start", name)
            paths = [f"{place}/{token}" for place in PLACES for token in synced]
            assert self.docker("exec", name, "cat", *paths).split() == synced * len(PLACES)

    def running(self) -> dict[str, int]:
        """Returns the pid of each running container's runner, by the container's name."""
        states = {name: self._container(name).state for name in self.containers}
        return {name: state["Pid"] for name, state in states.items() if state["Running"]}

    def check(self) -> None:
        """Checks, after a kill, that nothing acknowledged is lost and nothing else is left."""
        for name, expected in self.in_doubt.items():
            if self._container(name).exists():
                self.containers[name] = expected
        self.in_doubt.clear()
        self._verify_and_remove_forks()
        assert set(self.images) <= set(self.docker("images", "--format={{.Repository}}").split())
        try:
            until(lambda: not self._leaks(), "the leaks to go")
        except TimeoutError as error:
            raise AssertionError(self._leaks()) from error
        for name in self.running():
            self._check_files(name)

    def _leaks(self) -> dict[str, object]:
        """Returns, by kind, all that is missing or left over. It is empty when all is well."""
        data = self.daemon.data
        self.daemon.await_pool()
        running = self.running()
        listed = self.api.get("/containers/json", all=1).json
        volumes = self.docker.api.get("/volumes").json["Volumes"] or []
        others = set(processes.with_open_files_in(data)) - {
            self.daemon.process.pid,
            *running.values(),
        }
        servers = {pid for pid in others if processes.name(pid) == "bulkhead-files"}
        # The one VM in the pool has its directory in `partial`.
        pool = {pid for pid in processes.with_open_files_in(data / "partial") if pid in others}
        orphans = [pid for pid in processes.children(1) if processes.name(pid).startswith("qemu")]
        leaks = {
            "containers": {one["Names"][0][1:] for one in listed} ^ set(self.containers),
            "lost volumes": set(self.containers) - {one["Name"] for one in volumes},
            "lost runners": [pid for pid in running.values() if not processes.alive(pid)],
            "processes": {pid: processes.name(pid) for pid in others - servers - pool},
            "builders": len(pool) - 1,
            "file servers": len(servers) - len(running),
            "emulators": orphans,
            "ports": [
                n for n, one in self.containers.items() if _is_held(one.port) != (n in running)
            ],
            "directories": set(os.listdir(data / "containers")) - {one["Id"] for one in listed},
            "volumes": set(os.listdir(data / "volumes")) ^ {one["Name"] for one in volumes},
            "partial": len(os.listdir(data / "partial")) - 1,
            "unfinished forks": os.listdir(data / "forks"),
        }
        return {kind: found for kind, found in leaks.items() if found}

    def verify_and_remove_all(self) -> None:
        """Reads back and removes every container and image, and then checks for leaks."""
        while self.containers:
            assert self.remove()()
        while self.images:
            self._verify_and_remove_oldest_image()
        self.docker("system", "prune", "--all", "--force")
        self.docker("volume", "prune", "--all", "--force")
        self.check()
