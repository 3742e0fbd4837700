"""Measures suspensions and forks for scripts/bench-suspension."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing
from statistics import median

from harness import debian, images, network, processes, settings
from harness.client import Container
from harness.daemon import Daemon
from harness.registry import Registry
from harness.start_speed import (
    TEMPLATES_ONLY,
    await_quiet,
    container_processes,
    mebibytes_of,
    print_row,
    running_daemon,
    summary,
)
from harness.waiting import until

# A web server that holds 200 MiB, none of it zeros.
SERVER = f"""
import http.server
held = b"x" * (200 << 20)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(str(len(held)).encode())
http.server.HTTPServer(("", {network.PORT}), Handler).serve_forever()
"""
PUBLISHED = {"PortBindings": {f"{network.PORT}/tcp": [{"HostPort": ""}]}}
FORKS = 10
IDLE_SECONDS = 20
POLL_SECONDS = 0.01


def post(container: Container, verb: str, **query: object) -> bytes:
    reply = container.docker.api.post(f"{container.route}/{verb}", **query)
    if reply.status >= 400:
        sys.exit(f"bench-suspension: {verb}: {reply.message}")
    return reply.body


def suspend(container: Container) -> None:
    def has_stayed() -> bool:
        post(container, "suspend")
        return bool(container.state["Suspended"])

    until(has_stayed, "the container to be suspended")


def fork(parent: Container, count: int) -> list[Container]:
    reply = parent.docker.api.post(f"{parent.route}/fork", count=count)
    return [Container(parent.docker, one) for one in reply.json["Ids"]]


def await_answer(container: Container) -> None:
    """Asks the container's server until it answers."""
    port = network.published(container)
    while True:
        try:
            if network.exchange("127.0.0.1", port, b"GET / HTTP/1.0\r\n\r\n"):
                return
        except ConnectionError:
            pass
        time.sleep(POLL_SECONDS * settings.TIMEOUT_FACTOR)


def milliseconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return (time.perf_counter() - start) * 1000


def memory_of(containers: list[Container]) -> float:
    """Returns the mebibytes that each container takes, on average."""
    pids = [pid for one in containers for pid in processes.family(one.state["Pid"])]
    return mebibytes_of(pids) / len(containers)


def time_one_round(daemon: Daemon, image: str) -> tuple[Container, list[float]]:
    """Returns a new server, and the times to start, wake and fork it, each with one answer."""
    made: list[Container] = []

    def start() -> None:
        command = ["/usr/bin/python3", "-c", SERVER]
        made.append(daemon.docker.create_from(Image=image, Cmd=command, HostConfig=PUBLISHED))
        post(made[0], "start")
        await_answer(made[0])

    def fork_and_ask() -> None:
        made.extend(fork(made[0], 1))
        await_answer(made[1])

    await_quiet([daemon])
    times = [milliseconds(start)]
    await_quiet([daemon])
    suspend(made[0])
    times.append(milliseconds(lambda: await_answer(made[0])))
    times.append(milliseconds(fork_and_ask))
    daemon.docker("rm", "-f", made[1].id)
    return made[0], times


def bench_python(registry: Registry, engine: str, rounds: int) -> None:
    packages = debian.layers(settings.CACHE / "watchers-layers")
    image = registry.publish(images.Image([*packages, images.busybox_layer()]))
    with running_daemon(registry, engine) as daemon:
        daemon.docker("pull", image, timeout_factor=20)
        results = []
        for _ in range(rounds):
            daemon.docker.remove_containers()
            server, times = time_one_round(daemon, image)
            results.append(times)
        start, wake, forked = ([times[index] for times in results] for index in range(3))
        print_row(f"Python with 200 MiB on {engine}", "ms to an answer", "ratio", "at most")
        print_row("start anew", summary(start))
        for name, times, target in (("wake", wake, 0.2), ("fork", forked, 0.3)):
            print_row(name, summary(times), f"{median(times) / median(start):.2f}", target)
        forks = fork(server, FORKS)
        for one in forks:
            await_answer(one)
        print_row("MiB, running", f"{memory_of([server]):.1f}")
        print_row(f"MiB for each of {FORKS} forks", f"{memory_of(forks):.1f}", "", "25 on KVM")
        suspend(server)
        print_row("MiB, suspended", f"{memory_of([server]):.1f}", "", "5 on KVM")


def bench_crowd(registry: Registry, engine: str, count: int) -> None:
    image = registry.publish(network.probe_image())
    with running_daemon(registry, engine, TEMPLATES_ONLY) as daemon:
        daemon.docker("pull", image)
        crowd = []
        for _ in range(count):
            crowd.append(daemon.docker.create_from(Image=image, HostConfig=PUBLISHED))
            post(crowd[-1], "start")
            crowd[-1].await_log("ready")
            suspend(crowd[-1])
        pids = container_processes(daemon)
        descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
        print(f"{count} suspended containers on {engine}, on one network")
        print_row("MiB for each", f"{mebibytes_of(pids) / count:.1f}")
        print_row("descriptors for each", descriptors // count)
        print_row("descriptors of the daemon", len(processes.open_files(daemon.process.pid)))
        everything = [daemon.process.pid, *pids]
        before = processes.cpu_seconds(everything)
        time.sleep(IDLE_SECONDS)
        share = (processes.cpu_seconds(everything) - before) / IDLE_SECONDS
        print_row("idle CPU of all, with the daemon", f"{share:.2%}")

        def wake(port: int) -> float:
            return milliseconds(lambda: network.exchange("127.0.0.1", port, b"peer\n"))

        times = [wake(network.published(one)) for one in crowd[:: max(count // 20, 1)]]
        print_row("ms to wake one and get its answer", summary(times))


def main(engine: str, rounds: str, crowd: str) -> None:
    with closing(Registry()) as registry:
        registry.publish(images.busybox(), "library/busybox")
        if int(rounds):
            bench_python(registry, engine, int(rounds))
        if int(crowd):
            bench_crowd(registry, engine, int(crowd))


if __name__ == "__main__":
    main(*sys.argv[1:])
