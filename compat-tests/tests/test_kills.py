"""SIGKILL at seeded moments, and many containers in a row. `make soak` runs the long forms."""

import http.client
import os
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import pytest

from harness import processes
from harness.waiting import until
from harness.workload import Workload

pytestmark = pytest.mark.ours
SEED = int(os.environ.get("BULKHEAD_TEST_SEED", "1"))
# The kinds of process that each operation involves. A builder is a runner without a container, as
# is the one in the pool.
OPERATIONS = {
    "create": ["daemon"],
    "start": ["daemon", "runner"],
    "exec": ["daemon", "runner"],
    "pull": ["daemon", "builder"],
    "build": ["daemon", "builder", "runner"],
    "suspend": ["daemon", "runner"],
    "fork": ["daemon", "runner"],
    "remove": ["daemon", "runner"],
}


def find_processes(daemon, role):
    """Returns the pids of the containers' runners, or of the builders.

    A runner has files open in its container's directory, and a builder in `partial`.
    """
    place = daemon.data / {"runner": "containers", "builder": "partial"}[role]
    return [
        pid
        for pid in processes.with_open_files_in(place)
        if processes.name(pid) == "bulkhead-runner"
    ]


def kill(daemon, role, working):
    """Kills a process of this role during the operation `working`, and returns the victim's role.

    If the operation ends before such a process appears, the victim is the daemon.
    """
    while role != "daemon":
        # The newest process is the most likely to belong to this operation.
        for pid in find_processes(daemon, role)[-1:]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                return role
        if wait([working], 0.05).done:
            break
    daemon.stop(signal.SIGKILL)
    return "daemon"


@pytest.mark.parametrize("kills", [16, pytest.param(1000, marks=pytest.mark.soak)])
def test_kill_loses_nothing_acknowledged_and_leaks_nothing(new_daemon, registry, kills):
    daemon = new_daemon(config="[start]\npool-size = 1")
    rng = random.Random(SEED)
    daemon.docker("pull", "busybox")
    workload = Workload(daemon, registry, rng)
    tally = Counter()
    # Time each operation once, so that the kills can be spread over its length.
    seconds = {}
    for operation in OPERATIONS:
        work = getattr(workload, operation)()
        start = time.monotonic()
        assert work()
        seconds[operation] = time.monotonic() - start
        workload.check()
    cases = [(operation, role) for operation, roles in OPERATIONS.items() for role in roles]
    rounds = [case for _ in range(kills) for case in rng.sample(cases, len(cases))]
    with ThreadPoolExecutor() as pool:
        for number, (operation, role) in enumerate(rounds[:kills]):
            working = pool.submit(getattr(workload, operation)())
            time.sleep(rng.uniform(0, 1.2) * seconds[operation])
            victim = kill(daemon, role, working)
            is_acknowledged = False
            with suppress(OSError, EOFError, http.client.HTTPException):
                is_acknowledged = working.result()
            print(f"seed {SEED}, kill {number}: {victim} in {operation}, done: {is_acknowledged}")
            tally.update([victim, "acknowledged" if is_acknowledged else "cut short"])
            if victim == "daemon":
                daemon.start()
            workload.check()
    print(dict(tally))
    workload.verify_and_remove_all()
    # Only the empty file system, at the bottom of every image, stays.
    assert (daemon.files("blobs"), len(daemon.files("roots"))) == (set(), 1)


@pytest.mark.soak
def test_memory_and_descriptors_stay_flat_over_many_containers(new_daemon):
    daemon = new_daemon(config="[start]")
    daemon.docker("pull", "busybox")

    def run(number):
        options = ("--rm", "-p127.0.0.1::80", "--mount=dst=/data,volume-nocopy")
        return daemon.docker("run", *options, "busybox", "echo", str(number))

    samples = []
    with ThreadPoolExecutor(10) as pool:
        for first in range(0, 500, 100):
            numbers = range(first, first + 100)
            assert list(map(int, pool.map(run, numbers))) == list(numbers)
            daemon.await_pool()
            until(
                lambda: len(processes.children(daemon.process.pid)) == 2, "all but the pool to end"
            )
            pid = daemon.process.pid
            samples.append((processes.mebibytes(pid, "RssAnon"), len(processes.open_files(pid))))
            print(f"after {first + 100}: {samples[-1][0]:.1f} MiB, {samples[-1][1]} descriptors")
    (memory, descriptors), (last_memory, last_descriptors) = samples[0], samples[-1]
    assert last_memory < memory + 4
    assert last_descriptors <= descriptors + 2
    assert (os.listdir(daemon.data / "containers"), os.listdir(daemon.data / "volumes")) == ([], [])
