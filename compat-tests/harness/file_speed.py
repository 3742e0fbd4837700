"""Measures work on files for scripts/bench-files: a volume and a bind against the own disk.

One container has all three places. They take turns at each piece of work, in an order that rotates
every round, and `fileprobe time` times the work inside the guest. The tree is Python's standard
library and SymPy, with their bytecode.

What is cached: the host's page cache is warm throughout, for the own disk's file too. The "first"
rows run after a restart of the container, so in a new VM that has cached nothing of the tree in any
place. The large file is dropped from the guest's cache before it is read. Before any timing, each
place does the same work untimed, because an emulator translates code when it first runs it. The
"first" rows do that on a small part of the tree, in a copy of its own.

What is synced: the large write ends with an fsync, and PostgreSQL syncs as it does by default.
Unpacking, removing and the small writes do not sync, as such programs do not. On the own disk they
therefore end in the guest's page cache, and on a mount in the host's, and the tree that is removed
has just been unpacked. Guest and host are synced before each turn, so that no place pays for the
writeback of another.
"""

import argparse
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median

from harness import debian, images, mounts, processes, programs, settings
from harness.client import Container
from harness.daemon import Daemon
from harness.registry import Registry

# The directories in the container. The first is on its own disk, which the others are compared to.
PLACES = ("/disk", "/volume", "/bind")
# One command may take many minutes in the rig, or on 200,000 files.
TIMEOUT_FACTOR = 60
# The usual soft limit on a process's descriptors.
DESCRIPTOR_LIMIT = 1024
FILES_PER_DIRECTORY = 100

# Asking for the size makes find stat every file.
WALK = "find . -type f -size +0 | wc -l"
READ = "find . -type f -exec cat {} + >/dev/null"
POSTGRES = "PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; export PGHOST=/tmp PGDATABASE=postgres"
INITDB = f"{POSTGRES}; initdb --no-locale --auth=trust postgres/data >/dev/null"
EMPTY_POSTGRES_HOME = "rm -rf postgres; mkdir postgres; chown alice postgres"


@dataclass(frozen=True)
class Step:
    """A shell script, which runs in the directory of a place."""

    script: str
    user: str = "root"


def run(container: Container, place: str, step: Step, stdin: bytes = b"") -> tuple[float, str]:
    """Returns the seconds that a step takes by the guest's clock, and its output."""
    command = ("exec", "-i", f"-u{step.user}", f"-w{place}", container.id)
    timed = ("fileprobe", "time", "sh", "-ec", step.script)
    output = container.docker(*command, *timed, stdin=stdin, timeout_factor=TIMEOUT_FACTOR)
    said, _, seconds = output.rpartition("\n")
    return float(seconds), said


def git_repository() -> bytes:
    """Returns a tar of a directory "git", a repository in which the tree is committed."""
    work = settings.user_directory()
    subprocess.run(["tar", "-xf", debian.python_layer("bench"), "-C", work], check=True)
    git = [
        "git",
        f"--git-dir={work}/git",
        f"--work-tree={work}/usr/lib",
        "-c",
        "core.compression=1",
    ]
    git += ["-c", "user.name=bench", "-c", "user.email=bench@example.org", "-c", "gc.auto=0"]
    for arguments in ("init -q", "add -A", "commit -qm tree", "repack -qad"):
        subprocess.run([*git, *arguments.split()], cwd=work / "usr/lib", check=True)
    return subprocess.check_output(["tar", "-c", "--owner=0", "--group=0", "-C", work, "git"])


class Bench:
    """Times each kind of work. Each public method returns the median seconds of every place."""

    def __init__(self, container: Container, rounds: int, large_mebibytes: int) -> None:
        self._container = container
        self._rounds = rounds
        self._large_mebibytes = large_mebibytes
        self._prepared: set[str] = set()

    def _everywhere(self, step: Step, stdin: bytes = b"") -> None:
        for place in PLACES:
            run(self._container, place, step, stdin)

    def _prepare(self, script: str) -> None:
        """Runs a script in every place, unless that has been done."""
        if script not in self._prepared:
            self._everywhere(Step(script))
            self._prepared.add(script)

    @cached_property
    def _archives(self) -> str:
        """The guest's directory that has tree.tar, and sample.tar with a small part of the tree."""
        script = """mkdir /archives; cd /usr/lib; tar -cf /archives/tree.tar python3*
            tar -cf /archives/sample.tar python3.*/email"""
        run(self._container, "/", Step(script))
        return "/archives"

    def _unpack_script(self, archive: str, directory: str) -> str:
        return f"mkdir {directory}; tar -xf {self._archives}/{archive}.tar -C {directory}"

    def _prepare_tree(self) -> None:
        self._prepare(self._unpack_script("tree", "tree"))

    def _in_turns(
        self,
        step: Step,
        before: Step | None = None,
        after: Step | None = None,
        before_round: Callable[[], None] = lambda: None,
    ) -> list[float]:
        """Times `step`, which has to print the same everywhere. The other steps are not timed."""
        times: dict[str, list[float]] = {place: [] for place in PLACES}
        outputs = set()
        for number in range(self._rounds):
            before_round()
            first = number % len(PLACES)
            for place in PLACES[first:] + PLACES[:first]:
                run(self._container, place, Step("sync"))
                os.sync()
                if before:
                    run(self._container, place, before)
                seconds, output = run(self._container, place, step)
                times[place].append(seconds)
                outputs.add(output)
                if after:
                    run(self._container, place, after)
        if len(outputs) != 1:
            raise SystemExit(f"bench-files: the places disagree on {step.script!r}: {outputs}")
        return [median(times[place]) for place in PLACES]

    def _again(self, script: str) -> list[float]:
        """Times a script that has run on the tree before."""
        self._prepare_tree()
        step = Step(f"cd tree; {script}")
        self._everywhere(step)
        return self._in_turns(step)

    def _first(self, script: str) -> list[float]:
        """Times a script on the tree in a new VM."""
        self._prepare_tree()
        self._prepare(self._unpack_script("sample", "sample"))

        def restart() -> None:
            self._container.docker("restart", self._container.id, timeout_factor=TIMEOUT_FACTOR)
            self._everywhere(Step(f"cd sample; {script}"))

        return self._in_turns(Step(f"cd tree; {script}"), before_round=restart)

    def second_walk(self) -> list[float]:
        return self._again(WALK)

    def second_read(self) -> list[float]:
        return self._again(READ)

    def git_status(self) -> list[float]:
        self._prepare_tree()
        self._everywhere(Step("tar -x"), git_repository())
        # The first status hashes every file, since the index comes from the host.
        return self._again("git --git-dir=../git --work-tree=. status --porcelain")

    def python_import(self) -> list[float]:
        # This path comes before the default one, so every module is read from the tree.
        path = (
            "$PWD/python3/dist-packages:$(echo $PWD/python3.*):$(echo $PWD/python3.*/lib-dynload)"
        )
        return self._again(f"PYTHONPATH={path} python3 -BS -c 'import sympy'")

    def first_walk(self) -> list[float]:
        return self._first(WALK)

    def first_read(self) -> list[float]:
        return self._first(READ)

    def _warm_up_unpack_and_remove(self) -> None:
        self._everywhere(Step(f"{self._unpack_script('sample', 'copy')}; rm -r copy"))

    def unpack(self) -> list[float]:
        self._warm_up_unpack_and_remove()
        cache_archive = Step(f"cat {self._archives}/tree.tar >/dev/null")
        unpack = Step(self._unpack_script("tree", "copy"))
        return self._in_turns(unpack, before=cache_archive, after=Step("rm -r copy"))

    def remove(self) -> list[float]:
        self._warm_up_unpack_and_remove()
        return self._in_turns(Step("rm -r copy"), before=Step(self._unpack_script("tree", "copy")))

    def small_writes(self) -> list[float]:
        write = "dd if=/dev/zero of=small bs=512 status=none"
        self._everywhere(Step(f"{write} count=100; rm small"))
        return self._in_turns(Step(f"{write} count=5000"), after=Step("rm small"))

    def initdb(self) -> list[float]:
        # Only the own disk has a warm-up, which reads the programs and is as long as a round.
        run(self._container, PLACES[0], Step(EMPTY_POSTGRES_HOME))
        run(self._container, PLACES[0], Step(INITDB, "alice"))
        return self._in_turns(Step(INITDB, "alice"), before=Step(EMPTY_POSTGRES_HOME))

    def pgbench(self) -> list[float]:
        self._everywhere(Step(f"[ -d postgres ] || {{ {EMPTY_POSTGRES_HOME}; }}"))
        self._everywhere(Step(f"[ -d postgres/data ] || {{ {INITDB}; }}", "alice"))
        control = f"{POSTGRES}; pg_ctl -s -t 3600 -D postgres/data -l postgres/log"
        start = f"{control} -o '-k /tmp -c jit=off -c listen_addresses=' start"
        stop = f"{control} stop"
        self._everywhere(Step(f"{start}; pgbench -iq 2>/dev/null; {stop}", "alice"))
        return self._in_turns(
            Step(f"{POSTGRES}; pgbench -n -t 500 >/dev/null", "alice"),
            before=Step(f"{start}; pgbench -n -t 20", "alice"),
            after=Step(stop, "alice"),
        )

    def _write_large(self, mebibytes: int) -> Step:
        return Step(f"dd if=/dev/zero of=large bs=1M count={mebibytes} conv=fsync status=none")

    def large_write(self) -> list[float]:
        self._everywhere(Step(f"{self._write_large(4).script}; rm large"))
        return self._in_turns(self._write_large(self._large_mebibytes), after=Step("rm large"))

    def large_read(self) -> list[float]:
        forget = Step("dd if=large iflag=nocache count=0 status=none")
        read = "dd if=large of=/dev/null bs=1M status=none"
        self._everywhere(self._write_large(self._large_mebibytes))
        self._everywhere(Step(f"{forget.script}; {read} count=4"))
        medians = self._in_turns(Step(read), before=forget, after=forget)
        self._everywhere(Step("rm large"))
        return medians


@dataclass(frozen=True)
class Row:
    """A row of the report."""

    measure: Callable[[Bench], list[float]]
    # The most that a mount's time may be, as a multiple of the own disk's.
    target: float
    # Whether it needs git or PostgreSQL, which make the image slower to pull.
    needs_tools: bool = False


ROWS = {
    "second-walk": Row(Bench.second_walk, 1.3),
    "second-read": Row(Bench.second_read, 1.3),
    "git-status": Row(Bench.git_status, 1.3, needs_tools=True),
    "import": Row(Bench.python_import, 1.3),
    "first-walk": Row(Bench.first_walk, 3),
    "first-read": Row(Bench.first_read, 3),
    "unpack": Row(Bench.unpack, 2.5),
    "remove": Row(Bench.remove, 2),
    "small-writes": Row(Bench.small_writes, 3.5),
    "initdb": Row(Bench.initdb, 1.5, needs_tools=True),
    "pgbench": Row(Bench.pgbench, 1.5, needs_tools=True),
    "large-write": Row(Bench.large_write, 1.5),
    "large-read": Row(Bench.large_read, 1.5),
}


@contextmanager
def daemon_with_image(engine: str, *, tools: bool) -> Iterator[tuple[Daemon, str]]:
    """Yields a daemon with the usual limit on descriptors, and an image that it has pulled."""
    # The later layers win, so Debian's sh, tar, find and dd replace those of busybox.
    layers = debian.layers(settings.CACHE / "tools-layers") if tools else []
    layers += [images.busybox_layer(), *debian.layers(settings.CACHE / "bench-layers")]
    layers += [programs.layer("fileprobe"), images.layer(images.directory("disk"))]
    with ExitStack() as stack:
        registry = stack.enter_context(closing(Registry()))
        image = registry.publish(images.Image(layers, {"Env": ["TZ=UTC"]}))
        daemon = Daemon(registry.url, engine=engine)
        daemon.program = ["prlimit", f"--nofile={DESCRIPTOR_LIMIT}:", *daemon.program]
        daemon.start()
        stack.enter_context(closing(daemon))
        daemon.docker("pull", image, timeout_factor=TIMEOUT_FACTOR)
        yield daemon, image


def compare(options: argparse.Namespace) -> None:
    rows = {name: ROWS[name] for name in options.rows or ROWS}
    tools = any(row.needs_tools for row in rows.values())
    with daemon_with_image(options.engine, tools=tools) as (daemon, image):
        container = daemon.docker.idle("-v/volume", f"-v{mounts.tree()}:/bind", image=image)
        bench = Bench(container, options.rounds, options.large)
        print(f"Medians of {options.rounds} on {options.engine}; large is {options.large} MiB")
        titles = ("disk s", "volume s", "bind s", "volume x", "bind x", "target")
        print(f"{'':12}", *(f"{title:>9}" for title in titles))
        for name, row in rows.items():
            disk, *mounted = row.measure(bench)
            ratios = [seconds / disk for seconds in mounted]
            cells = [f"{seconds:9.3f}" for seconds in (disk, *mounted)]
            cells += [f"{ratio:9.2f}" for ratio in (*ratios, row.target)]
            print(f"{name:12}", *cells, *(["missed"] if max(ratios) > row.target else []))


def numbered_files(count: int) -> Path:
    """Makes a directory whose "tree" has `count` small files."""
    top = mounts.tree()
    for number in range(count):
        directory = top / "tree" / str(number // FILES_PER_DIRECTORY)
        if number % FILES_PER_DIRECTORY == 0:
            directory.mkdir(parents=True)
        (directory / str(number)).write_text(f"{number}\n")
    os.sync()
    return top


def scale(options: argparse.Namespace) -> None:
    """Reports how time and the file server's memory grow with the files in a bind."""
    steps = {"first walk": WALK, "second walk": WALK, "read": READ, "remove": "rm -r tree"}
    with daemon_with_image(options.engine, tools=False) as (daemon, image):
        print(f"A bind on {options.engine}, with a soft limit of {DESCRIPTOR_LIMIT} descriptors")
        for count in options.scale or (20_000, 200_000):
            container = daemon.docker.idle(f"-v{numbered_files(count)}:/bind", image=image)
            server = mounts.file_server(daemon, container)
            idle = processes.mebibytes(server, "VmHWM")
            print(f"{count} files")
            for name, script in steps.items():
                seconds, output = run(container, "/bind", Step(script))
                if script == WALK and output != str(count):
                    raise SystemExit(f"bench-files: the walk found {output} of {count} files")
                print(f"  {name:20}{seconds:9.2f} s  {seconds / count * 1e6:7.0f} µs a file")
            peak = processes.mebibytes(server, "VmHWM")
            each = (peak - idle) * 2**20 / count
            print(f"  {'peak server memory':20}{peak:9.2f} MiB{each:7.0f} bytes a file over idle")
            daemon.docker.remove_containers()


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def main() -> None:
    parser = argparse.ArgumentParser("bench-files")
    parser.add_argument("--engine", choices=("qemu", "kvm"), default="qemu")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--large", type=positive, default=1024, metavar="MEBIBYTES")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--rows", nargs="+", choices=ROWS)
    mode.add_argument("--scale", nargs="*", type=positive, metavar="FILES")
    options = parser.parse_args()
    (compare if options.scale is None else scale)(options)


if __name__ == "__main__":
    main()
