"""Limits on memory, CPU and processes, and their statistics."""

import json

import pytest

MEBIBYTE = 1 << 20


def cgroup(container, version_two, version_one):
    """Returns the first number in a cgroup file, given its path under cgroup v2 and under v1."""
    script = f"cd /sys/fs/cgroup; cat {version_two} 2>/dev/null || cat {version_one}"
    return int(container.sh(script).split()[0])


def limits(container):
    """Returns the container's limits on memory (in MiB), CPU quota and processes."""
    return (
        cgroup(container, "memory.max", "memory/memory.limit_in_bytes") // MEBIBYTE,
        cgroup(container, "cpu.max", "cpu/cpu.cfs_quota_us"),
        cgroup(container, "pids.max", "pids/pids.max"),
    )


def hog(mebibytes):
    """Returns a command that uses this much memory."""
    return f"dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1"


@pytest.fixture(scope="module")
def limited(module_docker):
    return module_docker.idle("-m64m", "--memory-swap=64m", "--cpus=0.9", "--pids-limit=30")


def test_limits_show_in_the_containers_cgroup(limited):
    assert limits(limited) == (64, 90_000, 30)


def test_stats_report_usage_against_the_limit(api, limited):
    stats = api.get(f"{limited.route}/stats", stream=0).json
    assert 0 < stats["memory_stats"]["usage"] < stats["memory_stats"]["limit"] == 64 * MEBIBYTE
    assert stats["cpu_stats"]["cpu_usage"]["total_usage"] > 0
    assert stats["pids_stats"]["current"] == 2


def test_cli_renders_stats(docker, limited):
    assert docker("stats", "--no-stream", "--format={{.MemUsage}}", limited.id).endswith("/ 64MiB")


def test_streamed_stats_carry_the_previous_sample(api, limited):
    with api.open("GET", f"{limited.route}/stats") as stream:
        first, second = json.loads(stream.readline()), json.loads(stream.readline())
    assert second["preread"] == first["read"]
    assert second["precpu_stats"]["cpu_usage"] == first["cpu_stats"]["cpu_usage"]


def test_exec_that_exhausts_memory_dies_alone(limited):
    assert limited.try_sh(hog(200)).code == 137
    assert limited.sh("echo alive") == "alive"


def test_command_that_exhausts_memory_is_reported_as_oom_killed(docker):
    # The sleep gives dockerd time to start watching the cgroup.
    container = docker.start(
        "-m32m", "--memory-swap=32m", "busybox", "sh", "-c", f"sleep 1; {hog(200)}"
    )
    assert (container.wait(), container.state["OOMKilled"]) == (137, True)
    assert container.events("event=oom")


def test_container_that_exhausts_its_pids_can_still_be_stopped(docker):
    script = "trap 'exit 5' TERM; sleep 999 & (while :; do sleep 999 & done) 2>&1; echo full; wait"
    container = docker.start("--pids-limit=12", "busybox", "sh", "-c", script)
    container.await_log("full")
    assert "can't fork" in container.logs()
    docker("stop", container.id)
    assert container.state["ExitCode"] == 5


def test_update_changes_the_limits_now_and_for_the_next_start(docker):
    container = docker.idle("-m64m", "--cpus=0.9", "--pids-limit=30")
    docker("update", "-m96m", "--memory-swap=96m", "--cpus=1", "--pids-limit=40", container.id)
    assert limits(container) == (96, 100_000, 40)
    assert container.inspect()["HostConfig"]["Memory"] == 96 * MEBIBYTE
    docker("restart", container.id)
    assert limits(container) == (96, 100_000, 40)
