"""The measuring half of scripts/bench-start: whole CLI commands on each engine, in turns."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median, quantiles

from harness import images, processes, settings
from harness.daemon import Daemon
from harness.registry import Registry
from harness.waiting import until

DEFAULTS = "[start]"
TEMPLATES_ONLY = "[start]\npool-size = 0"
COLD = "[start]\npool-size = 0\ntemplates = false"
RUN = ("run", "--rm", "busybox", "true")
IDLE_SECONDS = 20
Action = Callable[[Daemon], object]


@contextmanager
def started(registry: Registry, engine: str, config: str = DEFAULTS) -> Iterator[Daemon]:
    daemon = Daemon(registry.url, config=config, engine=engine)
    daemon.start()
    with closing(daemon):
        daemon.docker("pull", "busybox")
        daemon.docker(*RUN)
        yield daemon


def command(*arguments: str) -> Action:
    def run(daemon: Daemon) -> None:
        environment = daemon.docker.environment
        subprocess.run(
            ["docker", *arguments], env=environment, stdout=subprocess.DEVNULL, check=True
        )

    return run


def burst(daemon: Daemon) -> None:
    with ThreadPoolExecutor(10) as clients:
        list(clients.map(command(*RUN), [daemon] * 20))


def settle(daemons: list[Daemon]) -> None:
    """No engine is timed while another refills its pool or clears up."""
    for daemon in daemons:
        if daemon.engine != "dockerd":
            daemon.await_pool()
    time.sleep(0.2 * settings.TIMEOUT_FACTOR)


def in_turns(daemons: list[Daemon], action: Action, rounds: int) -> list[list[float]]:
    """Milliseconds, for each daemon."""
    times: list[list[float]] = [[] for _ in daemons]
    for number in range(rounds):
        for daemon, own in list(zip(daemons, times, strict=True))[:: -1 if number % 2 else 1]:
            settle(daemons)
            start = time.perf_counter()
            action(daemon)
            own.append((time.perf_counter() - start) * 1000)
    return times


def summary(times: list[float]) -> str:
    """The median and the quartiles."""
    low, _, high = quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return f"{median(times):.0f} ({low:.0f}-{high:.0f})"


def row(name: str, *cells: object) -> None:
    print(f"{name:40}" + "".join(f"{cell!s:>22}" for cell in cells))


def compare(name: str, daemons: list[Daemon], action: Action, rounds: int, target: object) -> None:
    ours, theirs = in_turns(daemons, action, rounds)
    row(name, summary(ours), summary(theirs), f"{median(ours) / median(theirs):.2f}", target)


def phases(daemons: dict[str, Daemon]) -> dict[str, float]:
    """Prints what the daemons have logged of starts from each source, and returns the totals."""
    columns = {}
    for source, daemon in daemons.items():
        starts = [start for start in daemon.starts() if start["source"] == source][1:]
        columns[source] = [
            {name: float(value.removesuffix("ms")) for name, value in list(start.items())[1:]}
            for start in starts
        ]
    row("\nA start by phase, ms".ljust(41), *columns)
    for phase in next(iter(columns.values()))[0]:
        row(phase, *(summary([one[phase] for one in starts]) for starts in columns.values()))
    totals = {source: [sum(one.values()) for one in starts] for source, starts in columns.items()}
    row("all", *map(summary, totals.values()))
    return {source: median(times) for source, times in totals.items()}


def against_docker(registry: Registry, rounds: int) -> None:
    with started(registry, "qemu") as ours, started(registry, "dockerd") as theirs:
        both = [ours, theirs]
        version = theirs.docker.api.get("/version").json["Version"]
        row("Median (quartiles), ms", "Bulkhead on QEMU", f"dockerd {version}", "ratio", "at most")
        compare("run --rm busybox true, pool ready", both, command(*RUN), rounds, 0.75)
        with started(registry, "qemu", COLD) as cold:
            compare(
                "run --rm busybox true, no pool", [cold, theirs], command(*RUN), rounds // 3 + 2, ""
            )
        for daemon in both:
            daemon.docker.idle("--name=idle")
        compare("exec idle true", both, command("exec", "idle", "true"), rounds, 1.0)
        flood = command("run", "--rm", "busybox", "seq", "1000000")
        compare("run --rm busybox seq 1000000", both, flood, rounds // 5 + 1, 1.0)
        # These two tell the cost of emulating seq from that of carrying and logging its lines.
        quiet = command("run", "--rm", "busybox", "sh", "-c", "seq 1000000 >/dev/null")
        compare("  the same, sent to /dev/null", both, quiet, 1, "")
        lines = images.file("lines", "".join(f"{number + 1}\n" for number in range(1000000)))
        image = registry.publish(images.busybox(images.layer(lines)))
        for daemon in both:
            daemon.docker("pull", image)
        replay = command("run", "--rm", image, "cat", "/lines")
        compare("  the same lines, from cat", both, replay, rounds // 5 + 1, "")
        phases({"pool": ours, "cold": cold})


def in_bursts(registry: Registry, rounds: int) -> None:
    with started(registry, "qemu") as ours, started(registry, "dockerd") as theirs:
        compare("20 runs, 10 at a time", [ours, theirs], burst, rounds // 5 + 1, 5)


def listing(registry: Registry, rounds: int) -> None:
    with started(registry, "qemu") as ours, started(registry, "dockerd") as theirs:
        both = [ours, theirs]
        for daemon in both:
            daemon.docker.idle()
        compare("ps", both, command("ps"), rounds, 1.1)
        for daemon in both * 1000:
            if daemon.docker.api.post("/containers/create", {"Image": "busybox"}).status != 201:
                sys.exit(f"bench-start: {daemon.engine} did not create a container")
        compare("ps, 1,000 more not running", both, command("ps"), rounds, 1.1)
        compare("ps -a, 1,000 more not running", both, command("ps", "-a"), rounds, 1.1)


def keepers(daemon: Daemon) -> list[int]:
    """The processes that are there for the sake of containers."""
    if daemon.engine == "dockerd":
        tops = [pid for pid in processes.children(1) if "containerd-shim" in processes.name(pid)]
    else:
        tops = daemon.runners()
    return [pid for top in tops for pid in processes.family(top)]


def proportional_mebibytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def memory(registry: Registry, name: str, engine: str, config: str, counts: list[int]) -> None:
    with started(registry, engine, config) as daemon:
        until(lambda: not keepers(daemon), "the first container to end")
        figures: list[str] = []
        for before, count in zip([0, *counts], counts, strict=False):
            for _ in range(count - before):
                container = daemon.docker.create_from(Cmd=["sleep", "86400"])
                reply = daemon.docker.api.post(f"{container.route}/start")
                if reply.status != 204:
                    sys.exit(f"bench-start: {name}, after {figures}: {reply.message}")
            # Guests report their free pages after two seconds.
            time.sleep(5)
            figures.append(f"{sum(map(proportional_mebibytes, keepers(daemon))) / count:.1f}")
        row(name, *figures)


def idle(registry: Registry, engine: str) -> None:
    with started(registry, engine) as daemon:
        daemon.await_pool()
        # A new guest spends half a minute reporting its free memory.
        time.sleep(40)
        family = processes.family(daemon.process.pid)
        before = processes.cpu_seconds(family)
        time.sleep(IDLE_SECONDS)
        share = (processes.cpu_seconds(family) - before) / IDLE_SECONDS
        print(f"\nAn idle daemon with a full pool, on {engine}: {share:.2%} of a core (under 1%)")


def at_rest(registry: Registry, _rounds: int) -> None:
    row("MiB (PSS) for each idle container, at", 1, 10, 50)
    memory(registry, "Bulkhead on QEMU", "qemu", COLD, [1, 10, 50])
    memory(registry, "dockerd", "dockerd", "", [1, 10, 50])
    idle(registry, "qemu")


def on_kvm(registry: Registry, rounds: int) -> None:
    with ExitStack() as stack:
        configs = {"pool": DEFAULTS, "template": TEMPLATES_ONLY, "cold": COLD}
        daemons = {n: stack.enter_context(started(registry, "kvm", c)) for n, c in configs.items()}
        times = in_turns(list(daemons.values()), command(*RUN), rounds // 3 + 2)
        row("On KVM: median (quartiles), ms", *daemons)
        row("run --rm busybox true", *map(summary, times))
        totals = phases(daemons)
        print(f"Template over cold: {totals['template'] / totals['cold']:.2f} (at most 0.25)")


def at_rest_on_kvm(registry: Registry, _rounds: int) -> None:
    row("MiB (PSS) for each idle container, at", 1, "10 (at most 20)", 50)
    memory(registry, "KVM, from a template", "kvm", TEMPLATES_ONLY, [1, 10, 50])
    memory(registry, "KVM, cold", "kvm", COLD, [1, 10])
    idle(registry, "kvm")


PARTS = {
    "commands": against_docker,
    "burst": in_bursts,
    "list": listing,
    "memory": at_rest,
    "kvm-start": on_kvm,
    "kvm-memory": at_rest_on_kvm,
}


def main(rounds: str, *parts: str) -> None:
    if not all(part.startswith("kvm") for part in parts):
        # For dockerd, which keeps its sockets there and shares its mounts with containerd.
        subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        subprocess.run(["mount", "--no-mtab", "--make-rshared", "/"], check=True)
    with closing(Registry()) as registry:
        registry.publish(images.busybox(), "library/busybox")
        for part in parts:
            PARTS[part](registry, int(rounds))
            print()


if __name__ == "__main__":
    main(*sys.argv[1:])
