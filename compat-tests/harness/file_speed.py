"""Measures work on many files for scripts/bench-files, on a bind and on QEMU's virtiofsd.

Both guests run the same script, and the host times it.
"""

import os
import random
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness import images, plain_guest, settings
from harness.client import Container
from harness.daemon import Daemon
from harness.registry import Registry
from harness.waiting import read_until, until

# These match Bulkhead's file server: the guest never caches names and attributes, and caches a
# file's data until it changes.
VIRTIOFSD_OPTIONS = "cache=auto,timeout=0,xattr,flock,posix_lock,sandbox=chroot,log_level=err"
WARM_UP_FILES = 100
# Runs in both guests, and takes one step from each line of its input. The archives are in the
# guest's memory. Asking for the size makes find stat every file.
SHELL = """echo ready
while read step count; do
  case $step in
    unpack) tar -xf /tmp/$count.tar -C /share && echo "files: $count" ;;
    walk) echo "files: $(cd /share && find . -type f -size +0 | wc -l)" ;;
  esac
  echo finished
done
"""
# The plain guest's init. It runs the shell in control groups like a container's, because those cost
# the guest time at each wait.
INIT = f"""#!/busybox sh
/busybox mkdir /bin /tmp /share /cgroup
/busybox --install -s /bin
export PATH=/bin
mv /*.tar /tmp
mount -t cgroup2 cgroup /cgroup && cd /cgroup
for group in guard workload; do
  echo +cpu +cpuset +io +memory +pids >cgroup.subtree_control && mkdir $group && cd $group
done
echo 0 >cgroup.procs
mount -t virtiofs stock /share
{SHELL}"""
STEPS = ("unpack", "walk")


@dataclass(frozen=True)
class Guest:
    """A guest that runs SHELL, and the host directory that it has at /share."""

    shell: "subprocess.Popen[bytes]"
    share: Path

    def _time(self, step: str, count: int) -> float:
        assert self.shell.stdin
        assert self.shell.stdout
        start = time.monotonic()
        self.shell.stdin.write(f"{step} {count}\n".encode())
        output = read_until(self.shell.stdout.fileno(), b"finished", timeout_factor=10).decode()
        seconds = time.monotonic() - start
        if f"files: {count}" not in output.splitlines():
            sys.exit(f"bench-files: {step} of {count} files said {output!r}")
        return seconds

    def measure(self, count: int) -> list[float]:
        """Returns the seconds that each of STEPS takes on `count` files, and empties the share."""
        seconds = [self._time(step, count) for step in STEPS]
        for directory in self.share.iterdir():
            shutil.rmtree(directory)
        # Otherwise the next measurement would include the writeback of this one's files.
        os.sync()
        return seconds


def archive(count: int) -> Path:
    """Writes a tar of `count` files of 1 byte to 8 KiB, with a hundred in each directory."""
    generator = random.Random(count)
    entries = []
    for number in range(count):
        content = generator.randbytes(generator.randint(1, 8192))
        entries.append(images.file(f"{number // 100}/{number}", content))
    path = settings.user_directory() / f"{count}.tar"
    path.write_bytes(images.tar(*entries))
    return path


@contextmanager
def bulkhead_guest(container: Container, share: Path, archives: list[Path]) -> Iterator[Guest]:
    """Copies the archives into a container, and starts SHELL in it."""
    for path in archives:
        command = ("exec", "-i", container.id, "dd", f"of=/tmp/{path.name}", "bs=1M")
        container.docker(*command, stdin=path.read_bytes())
    with container.docker.spawn("exec", "-i", container.id, "sh", "-c", SHELL) as shell:
        read_until(shell.stdout.fileno(), b"ready\n")
        yield Guest(shell, share)


@contextmanager
def virtiofsd_guest(program: str, options: list[str], archives: list[Path]) -> Iterator[Guest]:
    """Boots a plain QEMU guest whose share is served by `program`, a virtiofsd."""
    share = settings.user_directory()
    socket = settings.user_directory() / "socket"
    # virtiofsd insists on being root, and on a writable /run for its pid file.
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    wrapper = [
        "unshare",
        "--mount",
        *as_root,
        "sh",
        "-c",
        'mount -nt tmpfs tmpfs /run && exec "$@"',
    ]
    server = [program, f"--socket-path={socket}", "-o", f"source={share},{VIRTIOFSD_OPTIONS}"]
    device = [
        *("-chardev", f"socket,id=share,path={socket}"),
        *("-device", "vhost-user-fs-device,chardev=share,tag=stock"),
    ]
    with subprocess.Popen([*wrapper, "sh", *server], stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: socket.exists() or process.poll() is not None, "the stock server")
            if process.returncode is not None:
                sys.exit(f"bench-files: {process.communicate()[1]}")
            with plain_guest.booted([*options, *device], INIT, *archives) as console:
                yield Guest(console, share)
        finally:
            process.kill()


def compare(guests: dict[str, Guest], rounds: int, count: int) -> None:
    # A warm-up, because the emulator translates code the first time that it runs it.
    for guest in guests.values():
        guest.measure(WARM_UP_FILES)
    times = defaultdict(list)
    for number in range(1, rounds + 1):
        # The guests alternate in going first.
        for name in list(guests)[:: 1 if number % 2 else -1]:
            unpack, walk = guests[name].measure(count)
            print(f"round {number}, {name}: unpack {unpack:.2f} s, walk {walk:.2f} s")
            for step, seconds in (("unpack", unpack), ("walk", walk), ("both", unpack + walk)):
                times[name, step].append(seconds)

    print(f"{'median seconds':16}", *(f"{name:>10}" for name in (*guests, "ratio")))
    for step in (*STEPS, "both"):
        first, second = (median(times[name, step]) for name in guests)
        print(f"{step:16}", *(f"{value:10.2f}" for value in (first, second, first / second)))


def main(program: str, rounds: int, count: int) -> None:
    archives = [archive(size) for size in {WARM_UP_FILES, count}]
    with ExitStack() as stack:
        registry = stack.enter_context(closing(Registry()))
        image = registry.publish(images.busybox())
        daemon = Daemon(registry.url)
        daemon.start()
        stack.enter_context(closing(daemon))
        share = settings.user_directory()
        container = daemon.docker.idle(f"-v{share}:/share", "--tmpfs=/tmp", image=image)
        options = plain_guest.machine_options(container)
        guests = {
            "Bulkhead": stack.enter_context(bulkhead_guest(container, share, archives)),
            "virtiofsd": stack.enter_context(virtiofsd_guest(program, options, archives)),
        }
        print(f"A tree of {count} files, with {plain_guest.size(options)} in each guest")
        compare(guests, rounds, count)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
