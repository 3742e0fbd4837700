"""Times short jobs on a Nomad cluster. scripts/bench-cluster runs this through `run`."""

import json
import time
from contextlib import closing

import pytest

from harness import processes, settings
from harness.cluster import Cluster, Node
from harness.start_speed import mebibytes_of

JOBS = 100
IDLE_TASKS = 10


def submit(cluster: Cluster, name: str, command: list[str], count: int = 1) -> None:
    task = {
        "Name": "main",
        "Driver": "docker",
        "Config": {"image": "busybox:stable", "init": True, "args": command},
        "Resources": {"MemoryMB": 64},
    }
    group = {"Name": "main", "Count": count, "Tasks": [task]}
    cluster.post("jobs", {"Job": {"ID": name, "Type": "batch", "TaskGroups": [group]}})


def run_jobs(cluster: Cluster, prefix: str, count: int) -> float:
    """Returns the seconds from the first job's submission until the server has seen all end."""
    began = time.monotonic()
    for number in range(count):
        submit(cluster, f"{prefix}{number}", ["true"])
    while any(job["Status"] != "dead" for job in cluster.get(f"jobs?prefix={prefix}")):
        time.sleep(0.5)
    elapsed = time.monotonic() - began
    tasks = [one["TaskStates"]["main"] for one in cluster.get("allocations")]
    failed = [task for task in tasks if task["Failed"] or task["Restarts"]]
    assert not failed, json.dumps(failed[0])
    return elapsed


def print_memory(cluster: Cluster, node: Node) -> None:
    submit(cluster, "idle", ["sleep", "3600"], IDLE_TASKS)
    cluster.await_allocations("idle", IDLE_TASKS)
    time.sleep(5)
    agent = node.agent.process.pid
    print(f"  Nomad's agent: {mebibytes_of([agent]):.0f} MiB")
    helpers = mebibytes_of(processes.children(agent)) / IDLE_TASKS
    print(f"  Its helpers for the logs: {helpers:.0f} MiB for each task")
    print(f"  The daemon: {mebibytes_of([node.daemon.process.pid]):.0f} MiB")


@pytest.mark.parametrize("count", [1, 3])
def test_short_jobs(count: int) -> None:
    with closing(Cluster()) as cluster:
        nodes = [cluster.add_node() for _ in range(count)]
        for node in nodes:
            node.daemon.docker("run", "--rm", "busybox:stable", "true")
        seconds = run_jobs(cluster, "short", JOBS)
        print(f"\n{settings.ENGINE}, {count} nodes: {JOBS} jobs in {seconds:.1f} s")
        if count == 1:
            print_memory(cluster, nodes[0])
