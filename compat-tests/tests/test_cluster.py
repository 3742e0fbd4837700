"""Nomad's stock Docker driver, with a server and three nodes."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import closing
from urllib.request import urlopen

import pytest

from harness import images, manual, settings
from harness.client import execute
from harness.cluster import SHIPPED, Cluster, ip
from harness.programs import prepared
from harness.waiting import read_until, until

pytestmark = [pytest.mark.cluster, pytest.mark.ours]
COUNTER = "trap 'echo signalled >&2' USR1; n=0; while sleep 0.2; do echo $((n += 1)); done"


@pytest.fixture(scope="module")
def whole():
    """The first node starts on the last release, which a test upgrades."""
    with closing(Cluster()) as cluster:
        for program in (settings.RELEASED, settings.BULKHEAD, settings.BULKHEAD):
            cluster.add_node(program)
        yield cluster


@pytest.fixture
def nomad(whole):
    yield whole
    for job in whole.get("jobs"):
        whole.attempt("job", "stop", "-purge", "-detach", job["ID"])


def submit(nomad, name, script, *, kind="service", node=None, config=None, task=None, **group):
    """Submits a job of one task that runs `script`. The other arguments are in the API's form."""
    own = {"image": "busybox:stable", "init": True, "args": ["sh", "-c", script], **(config or {})}
    task = {
        "Name": "main",
        "Driver": "docker",
        "Config": own,
        "Resources": {"MemoryMB": 64},
        **(task or {}),
    }
    job = {"ID": name, "Type": kind, "TaskGroups": [{"Name": "main", "Tasks": [task], **group}]}
    if node:
        job["Constraints"] = [{"LTarget": "${node.unique.name}", "RTarget": node, "Operand": "="}]
    nomad("job", "run", "-json", "-detach", "-", stdin=json.dumps({"Job": job}))


def await_log(nomad, allocation, text, *options):
    def log():
        return nomad.attempt("alloc", "logs", *options, allocation["ID"]).out

    until(lambda: text in log(), f"{text!r} in the task's log")
    return log()


def task_of(nomad, allocation):
    (state,) = nomad.get(f"allocation/{allocation['ID']}")["TaskStates"].values()
    return state


def greetings(nomad):
    """Asks each instance of the service web."""
    answers = []
    for one in nomad.get("service/web"):
        with urlopen(f"http://{one['Address']}:{one['Port']}", timeout=settings.TIMEOUT) as answer:
            answers.append(answer.read().decode().strip())
    return answers


def assert_goes_on_through(nomad, node, disturb):
    """Checks that a task on `node` is not restarted by `disturb`, and loses no line of its log."""
    submit(nomad, "counter", COUNTER, node=node.name)
    (allocation,) = nomad.await_allocations("counter")
    await_log(nomad, allocation, "\n5\n")
    (container,) = node.daemon.docker("ps", "-q", f"--filter=name={allocation['ID']}").split()
    disturb()
    reached = int(node.daemon.docker("logs", "--tail=1", container))
    lines = await_log(nomad, allocation, f"\n{reached + 25}\n").split()
    assert lines == [str(number + 1) for number in range(len(lines))]
    assert (task_of(nomad, allocation)["State"], task_of(nomad, allocation)["Restarts"]) == (
        "running",
        0,
    )
    node.daemon.docker("kill", container)
    until(lambda: task_of(nomad, allocation)["Restarts"], "Nomad to hear of the real exit")
    assert 137 in [event["ExitCode"] for event in task_of(nomad, allocation)["Events"]]


def test_upgrade_under_load_restarts_nothing(nomad):
    node = nomad.nodes["node1"]
    network = {"DynamicPorts": [{"Label": "http", "To": 80}]}
    server = "echo served >/index.html; exec httpd -f"
    submit(nomad, "server", server, node=node.name, config={"ports": ["http"]}, Networks=[network])
    (allocation,) = nomad.await_allocations("server")
    (port,) = nomad.get(f"allocation/{allocation['ID']}")["AllocatedResources"]["Shared"]["Ports"]
    fetch = ["curl", "-sSf", "--noproxy", "*", f"http://{port['HostIP']}:{port['Value']}"]
    until(lambda: execute(fetch, dict(os.environ)).code == 0, "the server")

    def upgrade():
        node.daemon.stop()
        submit(nomad, "meanwhile", "true", kind="batch", node=node.name)
        node.daemon.program = [str(settings.BULKHEAD)]
        with node.network():
            node.daemon.start()

    with subprocess.Popen(
        ["sh", "-c", 'while "$@" >/dev/null; do sleep 0.05; done', "-", *fetch]
    ) as load:
        try:
            assert_goes_on_through(nomad, node, upgrade)
            assert load.poll() is None
        finally:
            load.kill()
    assert task_of(nomad, allocation)["Restarts"] == 0
    assert (
        task_of(nomad, nomad.await_allocations("meanwhile", status="complete")[0])["Restarts"] == 0
    )


def test_batch_job_runs_in_a_vm(nomad):
    nomad.run_example("batch")
    (allocation,) = nomad.await_allocations("batch", status="complete")
    await_log(nomad, allocation, "Hello from Linux 6.12")


def test_dispatched_script_runs_under_our_labels(nomad):
    nomad.run_example("script")
    script = f"wget -qO- {nomad.registry.url} 2>&1; echo status $?"
    (job,) = re.findall(r"Job ID = (\S+)", nomad("job", "dispatch", "script", "-", stdin=script))
    (allocation,) = nomad.await_allocations(job.replace("/", "%2F"), status="complete")
    assert "No route to host" in await_log(nomad, allocation, "status 1")
    docker = nomad.nodes[allocation["NodeName"]].daemon.docker
    until(lambda: "egress_refused" in docker("events", "--since=1", "--until=0s"), "the event")


def test_task_has_its_folders_exec_signals_limits_and_statistics(nomad):
    templates = [
        {"EmbeddedTmpl": "one", "DestPath": f"{folder}/file"} for folder in ("local", "secrets")
    ]
    submit(
        nomad,
        "task",
        COUNTER,
        task={"Templates": templates},
        config={"cpu_hard_limit": True, "cpu_cfs_period": 100000},
    )
    (allocation,) = nomad.await_allocations("task")

    def inside(script, stdin=""):
        return nomad.attempt(
            "alloc", "exec", "-t=false", allocation["ID"], "sh", "-c", script, stdin=stdin
        )

    await_log(nomad, allocation, "1")
    copied = inside("cat /local/file /secrets/file - >/alloc/data/out; exit 3", stdin=" typed")
    assert (copied.code, nomad("alloc", "fs", allocation["ID"], "alloc/data/out")) == (
        3,
        "oneone typed",
    )
    limits = inside("cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/cpu.max").out.split()
    assert (int(limits[0]), limits[1].isdigit()) == (64 << 20, True)
    nomad("alloc", "signal", "-s", "SIGUSR1", allocation["ID"])
    await_log(nomad, allocation, "signalled", "-stderr")

    def usage():
        return nomad.get(f"client/allocation/{allocation['ID']}/stats")["ResourceUsage"]

    until(lambda: usage()["CpuStats"]["Percent"] > 0, "the task's use of the CPU")
    assert 0 < usage()["MemoryStats"]["Usage"] <= 64 << 20


def test_task_over_its_memory_is_reported_as_such(nomad):
    once = {
        "RestartPolicy": {"Attempts": 0},
        "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
    }
    submit(nomad, "greedy", "exec tail /dev/zero", kind="batch", **once)
    (allocation,) = nomad.await_allocations("greedy", status="failed")
    assert "OOM Killed" in [event["Message"] for event in task_of(nomad, allocation)["Events"]]


def test_service_is_called_across_nodes_and_updated_one_at_a_time(nomad):
    nomad.run_example("web")
    first = greetings(nomad)
    assert len(set(first)) == 2
    (check,) = nomad.get(f"client/allocation/{nomad.allocations('web')[0]['ID']}/checks").values()
    assert check["Status"] == "success"
    nomad.run_example("caller", "-detach")
    (caller,) = nomad.await_allocations("caller")
    for greeting in first:
        await_log(nomad, caller, greeting)
    nomad.run_example("web", "-var=greeting=Welcome")
    second = greetings(nomad)
    assert [greeting.split()[0] for greeting in second] == ["Welcome"] * 2
    for greeting in second:
        await_log(nomad, caller, greeting)


def test_bridge_mode_fails_with_what_to_use(nomad):
    submit(nomad, "bridged", "true", kind="batch", Networks=[{"Mode": "bridge"}])
    failed = until(lambda: nomad.allocations("bridged", "failed"), "the failure")
    assert "leave mode out of the group's network block" in json.dumps(task_of(nomad, failed[0]))


def test_killed_daemon_loses_no_task(nomad):
    node = nomad.nodes["node2"]

    def kill():
        node.daemon.stop(signal.SIGKILL)
        with node.network():
            node.daemon.start()

    assert_goes_on_through(nomad, node, kill)


def test_killed_agent_loses_no_task(nomad):
    node = nomad.nodes["node3"]

    def kill():
        node.agent.kill()
        with node.network():
            node.agent.start()

    assert_goes_on_through(nomad, node, kill)


def test_work_moves_off_a_drained_node_and_off_a_dead_one(nomad):
    nomad.run_example("web")

    def places():
        return {
            one["NodeName"] for one in nomad.allocations("web") if one["DesiredStatus"] == "run"
        }

    drained = nomad.nodes[min(places())]
    identity = nomad.listing_of(drained)["ID"]
    nomad("node", "drain", "-enable", "-yes", identity)
    until(lambda: places() == set(nomad.nodes) - {drained.name}, "the work to move")
    until(lambda: not drained.daemon.docker("ps", "-q"), "the drained node's containers to stop")
    nomad("node", "eligibility", "-enable", identity)
    dead = nomad.nodes[min(places())]
    dead.close()
    until(lambda: nomad.listing_of(dead)["Status"] == "down", "the server to miss the node")
    until(lambda: places() == set(nomad.nodes) - {dead.name}, "the work to move again")


def test_nomad_takes_the_manuals_settings(scratch):
    (sizing,) = [block for block in manual.blocks("docs/cluster.md") if "reserved" in block.text]
    (scratch / "0.hcl").write_text((SHIPPED / "client.hcl").read_text())
    (scratch / "1.hcl").write_text(sizing.text)
    result = execute([str(prepared("nomad")), "config", "validate", str(scratch)], {})
    assert (result.code, "is valid" in result.out) == (0, True), result


def test_one_command_starts_a_cluster_on_one_machine(registry, scratch):
    registry.publish(images.busybox(), "library/busybox", "stable")
    shipped = shutil.copytree(SHIPPED, settings.user_directory() / "nomad")
    ip("link add outside up type bridge")
    ip("address add 203.0.113.1/24 dev outside")
    path = f"{prepared('nomad').parent}:{settings.BULKHEAD.parent}:{os.environ['PATH']}"
    environment = {"PATH": path, "HOME": str(settings.user_directory()), "TMPDIR": str(scratch)}
    environment |= {"INTERFACE": "outside", "CHECKPOINT_DISABLE": "1"}
    command = [
        shipped / "try-cluster",
        "2",
        f"--engine={settings.ENGINE}",
        f"--registry-mirror={registry.url}",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=environment, **settings.as_user()
    ) as process:
        try:
            shown = read_until(process.stdout.fileno(), b"Ctrl-C", 3).decode()
            results = [
                execute(line.split(), environment) for line in re.findall(r"  (nomad .*)", shown)
            ]
            assert [result.code for result in results] == [0, 0], results
            assert results[1].out.count("203.0.113.1:") == 2
        finally:
            process.terminate()
        assert process.wait(settings.TIMEOUT * 2) == 0
    assert list(scratch.iterdir()) == []
