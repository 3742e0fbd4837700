"""Measures what images cost in time and disk. scripts/bench-layers runs this through `run`."""

import statistics
import subprocess
import time
from collections.abc import Callable
from functools import cache

import pytest

from harness import images, settings
from harness.daemon import Daemon
from harness.registry import Registry

TIMEOUT_FACTOR = 10
STARTS = 5
BASE_LAYERS = 5
BASE_FILES = 100
MEGABYTE = 10**6


def time_command(daemon: Daemon, *arguments: str) -> float:
    """Returns the seconds that a docker command takes."""
    began = time.monotonic()
    daemon.docker(*arguments, timeout_factor=TIMEOUT_FACTOR)
    return time.monotonic() - began


def disk_megabytes(daemon: Daemon) -> float:
    """Returns the space that the data root takes on disk."""
    usage = subprocess.check_output(["du", "-sx", "--block-size=1", daemon.data], text=True)
    return int(usage.split()[0]) / MEGABYTE


def test_many_files(new_daemon: Callable[[], Daemon], registry: Registry) -> None:
    daemon = new_daemon()
    daemon.docker("pull", "busybox")
    for count in (25_000, 50_000, 100_000):
        name = registry.publish(images.busybox(images.random_layer("many", count, 1000)))
        took = time_command(daemon, "pull", name)
        print(f"\n{settings.ENGINE}: pull and unpack of {count} files: {took:.1f} s", end="")


def test_shared_base(
    new_daemon: Callable[[], Daemon], registry: Registry, monkeypatch: pytest.MonkeyPatch
) -> None:
    # Uploading the base again for each image would take longer than all that is measured.
    monkeypatch.setattr(registry, "_put_blob", cache(registry._put_blob))
    daemon = new_daemon()
    base = [
        images.random_layer(f"base{number}", BASE_FILES, MEGABYTE) for number in range(BASE_LAYERS)
    ]
    first = registry.publish(images.busybox(*base), "bench/shared", "base") + ":base"
    took = time_command(daemon, "pull", first)
    alone = disk_megabytes(daemon)
    print(f"\n{settings.ENGINE}: the base: pulled in {took:.1f} s, {alone:.0f} MB")
    pulls = []
    for number in range(10):
        child = images.busybox(*base, images.novel_layer(1 << 20))
        last = f"{registry.publish(child, 'bench/shared', str(number))}:{number}"
        pulls.append(time_command(daemon, "pull", last))
    took = statistics.median(pulls)
    together = disk_megabytes(daemon)
    print(f"ten more: pulled in {took:.1f} s each")
    print(f"all eleven: {together:.0f} MB, {together / alone:.3f} times the base")
    turns = [
        [time_command(daemon, "run", "--rm", name, "true") for name in (first, last)]
        for _ in range(STARTS)
    ]
    of_base, of_tenth = map(statistics.median, zip(*turns, strict=True))
    print(f"run --rm, median of {STARTS}: the base {of_base:.2f} s, the tenth {of_tenth:.2f} s")
