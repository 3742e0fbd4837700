"""Measures start times and idle memory for scripts/bench-start, on Bulkhead and on dockerd.

It times whole commands of the docker CLI, on each daemon in turn.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from statistics import median, quantiles

from harness import images, processes, settings
from harness.daemon import Daemon
from harness.registry import Registry
from harness.waiting import until

# Settings files: the defaults, no warm pool, and neither a warm pool nor templates.
DEFAULTS = "[start]"
TEMPLATES_ONLY = "[start]\npool-size = 0"
COLD = "[start]\npool-size = 0\ntemplates = false"
RUN = ("run", "--rm", "busybox", "true")
IDLE_SECONDS = 20
MEGABYTE = 10**6
# What is timed on one daemon.
Action = Callable[[Daemon], object]


@contextmanager
def running_daemon(registry: Registry, engine: str, config: str = DEFAULTS) -> Iterator[Daemon]:
    """Yields a daemon that has pulled busybox and run it once."""
    daemon = Daemon(registry.url, config=config, engine=engine)
    daemon.start()
    with closing(daemon):
        daemon.docker("pull", "busybox")
        daemon.docker(*RUN)
        yield daemon


def docker_command(*arguments: str) -> Action:
    def run(daemon: Daemon) -> None:
        environment = daemon.docker.environment
        subprocess.run(
            ["docker", *arguments], env=environment, stdout=subprocess.DEVNULL, check=True
        )

    return run


def run_burst(daemon: Daemon) -> None:
    """Runs 20 containers, 10 at a time."""
    with ThreadPoolExecutor(10) as clients:
        list(clients.map(docker_command(*RUN), [daemon] * 20))


def await_quiet(daemons: list[Daemon]) -> None:
    """Waits so that no daemon is timed while another refills its pool or cleans up."""
    for daemon in daemons:
        if daemon.engine != "dockerd":
            daemon.await_pool()
    time.sleep(0.2 * settings.TIMEOUT_FACTOR)


def time_in_turns(daemons: list[Daemon], action: Action, rounds: int) -> list[list[float]]:
    """Returns each daemon's times in milliseconds. The daemons' order reverses every round."""
    times: list[list[float]] = [[] for _ in daemons]
    for number in range(rounds):
        for daemon, samples in list(zip(daemons, times, strict=True))[:: -1 if number % 2 else 1]:
            await_quiet(daemons)
            start = time.perf_counter()
            action(daemon)
            samples.append((time.perf_counter() - start) * 1000)
    return times


def summary(times: list[float]) -> str:
    """Formats the median and the quartiles."""
    low, _, high = quantiles(times, method="inclusive") if len(times) > 1 else times * 3
    return f"{median(times):.0f} ({low:.0f}-{high:.0f})"


def print_row(name: str, *cells: object) -> None:
    print(f"{name:40}" + "".join(f"{cell!s:>22}" for cell in cells))


def compare(
    name: str, daemons: list[Daemon], action: Action, rounds: int, max_ratio: object
) -> None:
    """Prints one row: the times of the two daemons, their ratio, and the goal for that ratio."""
    ours, theirs = time_in_turns(daemons, action, rounds)
    print_row(
        name, summary(ours), summary(theirs), f"{median(ours) / median(theirs):.2f}", max_ratio
    )


def print_phases(daemons: dict[str, Daemon]) -> dict[str, float]:
    """Prints the logged time of each phase of a start, and returns the median totals.

    Each key of `daemons` is the source of VMs (pool, template or cold) whose starts to count.
    """
    columns = {}
    for source, daemon in daemons.items():
        starts = [start for start in daemon.starts() if start["source"] == source][1:]
        columns[source] = [
            {name: float(value.removesuffix("ms")) for name, value in list(start.items())[1:]}
            for start in starts
        ]
    print_row("\nA start by phase, ms".ljust(41), *columns)
    for phase in next(iter(columns.values()))[0]:
        print_row(phase, *(summary([one[phase] for one in starts]) for starts in columns.values()))
    totals = {source: [sum(one.values()) for one in starts] for source, starts in columns.items()}
    print_row("all", *map(summary, totals.values()))
    return {source: median(times) for source, times in totals.items()}


def bench_commands(registry: Registry, rounds: int) -> None:
    with running_daemon(registry, "qemu") as ours, running_daemon(registry, "dockerd") as theirs:
        both = [ours, theirs]
        version = theirs.docker.api.get("/version").json["Version"]
        print_row(
            "Median (quartiles), ms", "Bulkhead on QEMU", f"dockerd {version}", "ratio", "at most"
        )
        compare("run --rm busybox true, pool ready", both, docker_command(*RUN), rounds, 0.45)
        with running_daemon(registry, "qemu", TEMPLATES_ONLY) as cloning:
            compare("  with no pool", [cloning, theirs], docker_command(*RUN), rounds, 2.2)
        with running_daemon(registry, "qemu", COLD) as cold:
            few = rounds // 5 + 1
            compare("  with no template either", [cold, theirs], docker_command(*RUN), few, "")
        for daemon in both:
            daemon.docker.idle("--name=idle")
        compare("exec idle true", both, docker_command("exec", "idle", "true"), rounds, 1.0)
        many_lines = docker_command("run", "--rm", "busybox", "seq", "1000000")
        compare("run --rm busybox seq 1000000", both, many_lines, rounds // 5 + 1, 1.0)
        # The next two separate the cost of emulating seq from that of carrying its lines.
        quiet = docker_command("run", "--rm", "busybox", "sh", "-c", "seq 1000000 >/dev/null")
        compare("  the same, sent to /dev/null", both, quiet, 1, "")
        lines = images.file("lines", "".join(f"{number + 1}\n" for number in range(1000000)))
        image = registry.publish(images.busybox(images.layer(lines)))
        for daemon in both:
            daemon.docker("pull", image)
        cat_lines = docker_command("run", "--rm", image, "cat", "/lines")
        compare("  the same lines, from cat", both, cat_lines, rounds // 5 + 1, "")
        print_phases({"pool": ours, "template": cloning, "cold": cold})


def bench_burst(registry: Registry, rounds: int) -> None:
    with running_daemon(registry, "qemu") as ours, running_daemon(registry, "dockerd") as theirs:
        compare("20 runs, 10 at a time", [ours, theirs], run_burst, rounds // 5 + 1, 2.5)


def pull_next(names: dict[Daemon, Iterator[str]], daemon: Daemon) -> None:
    docker_command("pull", next(names[daemon]))(daemon)


def bench_pull(registry: Registry, rounds: int) -> None:
    """Each image is new to both daemons, and its layers are random and not compressed."""
    # Uploading a base again for each image would take longer than all that is measured.
    registry._put_blob = cache(registry._put_blob)  # type: ignore[method-assign]
    with running_daemon(registry, "qemu") as ours, running_daemon(registry, "dockerd") as theirs:

        def compare_pulls(name: str, layers: list[list[images.Layer]], max_ratio: float) -> None:
            names = [
                f"{registry.publish(images.busybox(*some), 'bench/pull', tag)}:{tag}"
                for some, tag in ((some, settings.unique()) for some in layers)
            ]
            # The registry's own writes must not be timed as the first pull's.
            os.sync()
            pull = partial(pull_next, {ours: iter(names), theirs: iter(names)})
            compare(name, [ours, theirs], pull, len(names), max_ratio)

        few = range(rounds // 5 + 1)
        bases = [[images.random_layer(f"b{n}", 100, MEGABYTE) for n in range(5)] for _ in few]
        compare_pulls("pull a 500 MB base", bases, 3)
        children = [[*bases[0], images.novel_layer(1 << 20)] for _ in range(rounds)]
        compare_pulls("pull 1 MiB more on that base", children, 6)
        many = [[images.random_layer("many", 100_000, 1000)] for _ in few]
        compare_pulls("pull 100,000 small files", many, 2)


def bench_list(registry: Registry, rounds: int) -> None:
    with running_daemon(registry, "qemu") as ours, running_daemon(registry, "dockerd") as theirs:
        both = [ours, theirs]
        for daemon in both:
            daemon.docker.idle()
        compare("ps", both, docker_command("ps"), rounds, 1.1)
        for daemon in both * 1000:
            if daemon.docker.api.post("/containers/create", {"Image": "busybox"}).status != 201:
                sys.exit(f"bench-start: {daemon.engine} did not create a container")
        compare("ps, 1,000 more not running", both, docker_command("ps"), rounds, 1.1)
        compare("ps -a, 1,000 more not running", both, docker_command("ps", "-a"), rounds, 1.1)


def container_processes(daemon: Daemon) -> list[int]:
    """Returns the runners, or containerd's shims, with all their descendants."""
    if daemon.engine == "dockerd":
        parents = [pid for pid in processes.children(1) if "containerd-shim" in processes.name(pid)]
    else:
        parents = daemon.runners()
    return [pid for parent in parents for pid in processes.family(parent)]


def mebibytes_of(pids: list[int]) -> float:
    """Returns the processes' proportional set size (PSS), with their files in memory counted whole.

    PSS alone would leave out the pages of a QEMU clone's memory that it has not mapped yet.
    """
    kibibytes, in_memory = 0, {}
    for pid in pids:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
        fields = {line.split()[0]: int(line.split()[1]) for line in lines}
        kibibytes += fields["Pss:"] - fields["Pss_Shmem:"]
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if descriptor.readlink().name.startswith("memfd:"):
                    in_memory[descriptor.stat().st_ino] = descriptor.stat().st_blocks / 2
    return (kibibytes + sum(in_memory.values())) / 1024


def print_memory(
    registry: Registry, name: str, engine: str, config: str, counts: list[int]
) -> None:
    """Prints the memory for each idle container, as their number reaches each of `counts`."""
    with running_daemon(registry, engine, config) as daemon:
        until(lambda: not container_processes(daemon), "the first container to end")
        figures: list[str] = []
        for before, count in zip([0, *counts], counts, strict=False):
            for _ in range(count - before):
                container = daemon.docker.create_from(Cmd=["sleep", "86400"])
                reply = daemon.docker.api.post(f"{container.route}/start")
                if reply.status != 204:
                    sys.exit(f"bench-start: {name}, after {figures}: {reply.message}")
            # Guests return their free pages to the host after two seconds.
            time.sleep(5)
            figures.append(f"{mebibytes_of(container_processes(daemon)) / count:.1f}")
        print_row(name, *figures)


def print_idle_cpu(registry: Registry, engine: str) -> None:
    """Prints the share of a core that a daemon and its full pool use with no container."""
    with running_daemon(registry, engine) as daemon:
        daemon.await_pool()
        family = processes.family(daemon.process.pid)
        before = processes.cpu_seconds(family)
        time.sleep(IDLE_SECONDS)
        share = (processes.cpu_seconds(family) - before) / IDLE_SECONDS
        print(f"\nAn idle daemon with a full pool, on {engine}: {share:.2%} of a core (under 1%)")


def bench_memory(registry: Registry, _rounds: int) -> None:
    print_row("MiB for each idle container, at", 1, 10, "50 (at most 110)")
    print_memory(registry, "Bulkhead on QEMU", "qemu", TEMPLATES_ONLY, [1, 10, 50])
    print_memory(registry, "dockerd", "dockerd", "", [1, 10, 50])
    print_idle_cpu(registry, "qemu")


def bench_kvm_start(registry: Registry, rounds: int) -> None:
    with ExitStack() as stack:
        configs = {"pool": DEFAULTS, "template": TEMPLATES_ONLY, "cold": COLD}
        daemons = {
            n: stack.enter_context(running_daemon(registry, "kvm", c)) for n, c in configs.items()
        }
        times = time_in_turns(list(daemons.values()), docker_command(*RUN), rounds // 3 + 2)
        print_row("On KVM: median (quartiles), ms", *daemons)
        print_row("run --rm busybox true", *map(summary, times))
        totals = print_phases(daemons)
        print(f"Template over cold: {totals['template'] / totals['cold']:.2f} (at most 0.1)")


def bench_kvm_memory(registry: Registry, _rounds: int) -> None:
    print_row("MiB for each idle container, at", 1, "10 (at most 20)", 50)
    print_memory(registry, "KVM, from a template", "kvm", TEMPLATES_ONLY, [1, 10, 50])
    print_memory(registry, "KVM, cold", "kvm", COLD, [1, 10])
    print_idle_cpu(registry, "kvm")


# The keys are the PART arguments of scripts/bench-start.
PARTS = {
    "commands": bench_commands,
    "burst": bench_burst,
    "pull": bench_pull,
    "list": bench_list,
    "memory": bench_memory,
    "kvm-start": bench_kvm_start,
    "kvm-memory": bench_kvm_memory,
}


def main(rounds: str, *parts: str) -> None:
    if not all(part.startswith("kvm") for part in parts):
        # dockerd keeps its sockets in /run, and shares its mounts with containerd.
        subprocess.run(["mount", "--no-mtab", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        subprocess.run(["mount", "--no-mtab", "--make-rshared", "/"], check=True)
    with closing(Registry()) as registry:
        registry.publish(images.busybox(), "library/busybox")
        for part in parts:
            PARTS[part](registry, int(rounds))
            print()


if __name__ == "__main__":
    main(*sys.argv[1:])
