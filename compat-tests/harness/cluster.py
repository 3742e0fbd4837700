"""A Nomad cluster from the files that the packages ship, with each node in a network namespace.

It needs root, for the namespaces. Nomad and Bulkhead run as the engine's user.
"""

import ctypes
import json
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.error import URLError
from urllib.request import urlopen

from harness import engine_proxy, images, processes, settings
from harness.client import Result, execute
from harness.daemon import Daemon
from harness.programs import prepared
from harness.registry import Registry
from harness.waiting import until

SHIPPED = Path(__file__).parents[2] / "scripts/packaging/nomad"
# The bridge between the nodes has the first address, and so do the server and the registry.
PREFIX = "198.51.100"
SERVER = f"{PREFIX}.1"
API = f"http://{SERVER}:4646"
BRIDGE = "cluster"
CLONE_NEWNET = 0x40000000
# What turns off every lookup that Nomad makes by itself.
OFFLINE = {
    "disable_update_check": True,
    "consul": {"auto_advertise": False, "server_auto_join": False, "client_auto_join": False},
}
NO_PROBES = "env_aws,env_azure,env_digitalocean,env_gce,consul,vault"


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def _network_of(pid: int) -> Iterator[None]:
    """Has the processes that this thread starts meanwhile born in another's network namespace."""

    def enter(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")

    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{pid}/ns/net") as other:
        enter(other.fileno())
        try:
            yield
        finally:
            enter(own.fileno())


class Agent:
    """One Nomad agent. Its `config` is applied over the `shipped` one."""

    def __init__(self, home: Path, config: dict[str, Any], shipped: str = "") -> None:
        self.home = home
        (home / "nomad.d").mkdir()
        (home / "nomad.d/0.hcl").write_text(shipped or "# Nothing.")
        own = {**OFFLINE, "data_dir": f"{home}/state", **config}
        (home / "nomad.d/1.json").write_text(json.dumps(own))
        self.start()

    def start(self) -> None:
        command = [str(prepared("nomad")), "agent", f"-config={self.home}/nomad.d"]
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home)}
        with (self.home / "nomad.log").open("ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, env=environment, **settings.as_user()
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


class Node:
    """A Nomad client with its engine, which for Bulkhead is behind `bulkhead proxy`."""

    def __init__(self, number: int, registry: Registry, program: Path, **client: object) -> None:
        self.name, self.address = f"node{number}", f"{PREFIX}.{10 + number}"
        self._stack = ExitStack()
        home = settings.user_directory()
        self._holder = self._add_namespace()

        def shipped(name: str) -> str:
            return (SHIPPED / name).read_text().replace("/var/lib/bulkhead-nomad", str(home))

        with self.network():
            config = shipped("bulkhead.toml") + "\n[start]"
            self.daemon = Daemon(registry.url, config=config)
            self.daemon.program = [str(program)]
            self.daemon.start()
            endpoint = self.daemon.host
            if settings.IS_BULKHEAD:
                endpoint = self._stack.enter_context(engine_proxy.running(self.daemon)).host
            client |= {
                "servers": [SERVER],
                "network_interface": "eth0",
                "cni_path": "/usr/lib/cni",
                # The nodes share one machine's cores, and Nomad cannot read a VM's frequency.
                "cpu_total_compute": 4000,
                "options": {"fingerprint.denylist": NO_PROBES},
            }
            # No test may pull Nomad's own image for a group's network.
            docker = {"endpoint": endpoint, "infra_image": "busybox:stable"}
            own: dict[str, Any] = {"name": self.name, "bind_addr": self.address, "client": client}
            own["plugin"] = [{"docker": [{"config": [docker]}]}]
            self.agent = Agent(home, own, shipped("client.hcl"))

    def _add_namespace(self) -> "subprocess.Popen[bytes]":
        command = ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
        holder = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert holder.stdout
        with holder.stdout:
            holder.stdout.readline()
        link = settings.unique("v")
        ip(f"link add {link} master {BRIDGE} up type veth peer name eth0 netns {holder.pid}")
        with _network_of(holder.pid):
            for command_line in (
                "link set lo up",
                "link set eth0 up",
                f"address add {self.address}/24 dev eth0",
            ):
                ip(command_line)
        return holder

    @contextmanager
    def network(self) -> Iterator[None]:
        """Has the processes that are started meanwhile run on this node."""
        with _network_of(self._holder.pid):
            yield

    def close(self) -> None:
        """Kills every process of the node, as a loss of power would."""
        if self._holder.poll() is not None:
            return
        namespace = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        for pid in processes.all_pids():
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == namespace:
                    os.kill(pid, signal.SIGKILL)
        for process in (self._holder, self.agent.process, self.daemon.process):
            process.wait()
        Daemon.in_use.discard(self.daemon)
        self._stack.close()


class Cluster:
    """A server, a registry that has busybox, and the nodes that are added."""

    def __init__(self) -> None:
        if os.geteuid() != 0:
            raise RuntimeError("a cluster needs root, for its network namespaces")
        self._stack = ExitStack()
        ip(f"link add {BRIDGE} up type bridge")
        self._stack.callback(ip, f"link delete {BRIDGE}")
        ip(f"address add {SERVER}/24 dev {BRIDGE}")
        self.registry = self._stack.enter_context(closing(Registry(SERVER)))
        self.registry.publish(images.busybox(), "library/busybox", "stable")
        self.home = settings.user_directory()
        server = {"enabled": True, "bootstrap_expect": 1}
        self._stack.callback(Agent(self.home, {"bind_addr": SERVER, "server": server}).kill)
        self.nodes: dict[str, Node] = {}

    def add_node(self, program: Path = settings.BULKHEAD, **client: object) -> Node:
        """Adds a node with these settings in its `client` block, and waits until it is ready."""
        node = Node(len(self.nodes) + 1, self.registry, program, **client)
        self.nodes[node.name] = self._stack.enter_context(closing(node))

        def is_ready() -> bool:
            found = self.listing_of(node)
            return bool(
                found and found["Status"] == "ready" and found["Drivers"]["docker"]["Healthy"]
            )

        try:
            until(is_ready, f"{node.name} to be ready")
        except TimeoutError as error:
            raise TimeoutError((node.agent.home / "nomad.log").read_text()) from error
        return node

    def listing_of(self, node: Node) -> Any:
        """Returns what the server knows of a node, or None."""
        with suppress(URLError):
            return next((one for one in self.get("nodes") if one["Name"] == node.name), None)
        return None

    def get(self, route: str) -> Any:
        with urlopen(f"{API}/v1/{route}", timeout=settings.TIMEOUT) as answer:
            return json.load(answer)

    def post(self, route: str, body: object) -> None:
        urlopen(f"{API}/v1/{route}", json.dumps(body).encode(), settings.TIMEOUT).close()

    def attempt(self, *arguments: str, stdin: str = "") -> Result:
        """Runs a command of Nomad's CLI that may fail."""
        environment = {"NOMAD_ADDR": API, "HOME": str(self.home), "CHECKPOINT_DISABLE": "1"}
        return execute([str(prepared("nomad")), *arguments], environment, stdin.encode(), 5)

    def __call__(self, *arguments: str, stdin: str = "") -> str:
        """Runs a command of Nomad's CLI that must succeed, and returns its output."""
        result = self.attempt(*arguments, stdin=stdin)
        if result.code != 0:
            raise AssertionError(f"nomad {arguments}: {result.code}\n{result.out}\n{result.err}")
        return result.out

    def run_example(self, name: str, *options: str) -> None:
        """Runs a job of the packages. For a service, that waits until it is healthy."""
        self("job", "run", *options, "-", stdin=(SHIPPED / f"jobs/{name}.nomad.hcl").read_text())

    def allocations(self, job: str, status: str = "running") -> list[Any]:
        found = self.get(f"job/{job}/allocations")
        return [one for one in found if one["ClientStatus"] == status]

    def await_allocations(self, job: str, count: int = 1, status: str = "running") -> list[Any]:
        until(lambda: len(self.allocations(job, status)) == count, f"{count} {status} of {job}")
        return self.allocations(job, status)

    def close(self) -> None:
        self._stack.close()
