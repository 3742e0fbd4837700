"""Measures the block device for scripts/bench-disk, on the KVM engine and on QEMU with KVM.

Both guests run diskprobe.c on a sparse file in the same directory, behind the host's page cache.
"""

import re
import subprocess
import sys
from contextlib import ExitStack, closing
from statistics import median

from harness import images, plain_guest, programs, settings
from harness.daemon import Daemon
from harness.registry import Registry
from harness.waiting import read_until

INIT = """#!/busybox sh
/busybox mount -t devtmpfs devtmpfs /dev
exec /diskprobe /dev/vda
"""
DISK_BYTES = 64 << 30
# What each test is called, and its line for diskprobe.c. The first fills the region for the others.
TESTS = {
    "sequential writes of 1 MiB": "write sequential 1048576 1 128",
    "sequential reads of 1 MiB": "read sequential 1048576 1 128",
    "4 KiB random reads, depth 1": "read random 4096 1 1000",
    "4 KiB random reads, depth 32": "read random 4096 32 6000",
    "4 KiB random writes, depth 1": "write random 4096 1 1000",
    "4 KiB random writes, depth 32": "write random 4096 32 6000",
}


def requests_per_second(guest: "subprocess.Popen[bytes]", test: str) -> float:
    assert guest.stdin
    assert guest.stdout
    guest.stdin.write(f"{test}\n".encode())
    answer = read_until(guest.stdout.fileno(), b".").decode()
    return int(test.split()[-1]) / int(re.findall(r"done (\d+)", answer)[0]) * 1e9


def compare(guests: list["subprocess.Popen[bytes]"], rounds: int) -> None:
    """Prints the medians of tests in turns, after one round that is not counted."""
    print(f"{'Median requests a second':32}{'Bulkhead':>10}{'QEMU':>10}{'ratio':>8}  (at least 1)")
    for name, test in TESTS.items():
        rates = [[requests_per_second(guest, test) for guest in guests] for _ in range(rounds + 1)]
        ours, theirs = map(median, zip(*rates[1:], strict=True))
        print(f"{name:32}{ours:10.0f}{theirs:10.0f}{ours / theirs:8.2f}")


def main(rounds: int) -> None:
    with ExitStack() as stack:
        registry = stack.enter_context(closing(Registry()))
        image = registry.publish(images.busybox(programs.layer("diskprobe")))
        daemon = Daemon(registry.url, engine="kvm")
        daemon.start()
        stack.enter_context(closing(daemon))
        container = daemon.docker.idle("--privileged", image=image)
        probe = ("exec", "-i", container.id, "diskprobe", "/dev/vdb")
        ours = stack.enter_context(daemon.docker.spawn(*probe))
        read_until(ours.stdout.fileno(), b"ready\n")

        disk = settings.user_directory() / "disk"
        with disk.open("wb") as file:
            file.truncate(DISK_BYTES)
        options = [
            *plain_guest.machine_options(container),
            *("-drive", f"id=disk,file={disk},format=raw,if=none"),
            *("-device", "virtio-blk-device,drive=disk,num-queues=1"),
        ]
        theirs = stack.enter_context(
            plain_guest.booted(options, INIT, programs.compiled("diskprobe"))
        )
        print(f"With {plain_guest.size(options)} in each guest")
        compare([ours, theirs], rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
