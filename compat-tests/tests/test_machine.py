"""The virtual machine: its processors, memory, disks, jail and ways of dying."""

import os
import signal
import time

import pytest

from harness import processes
from harness.waiting import until

pytestmark = pytest.mark.ours
GIBIBYTE = 1 << 30


def memory_total(container):
    return int(container.sh("grep MemTotal /proc/meminfo").split()[1]) * 1024


@pytest.mark.smoke
def test_work_runs_on_each_of_two_processors(shared):
    assert int(shared.sh("nproc")) >= 2
    script = "for cpu in 0 1; do taskset -c $cpu cut -d' ' -f39 /proc/self/stat; done"
    assert shared.sh(script).split() == ["0", "1"]


@pytest.mark.smoke
def test_both_disks_return_their_data_past_the_guests_cache(docker):
    container = docker.idle("--privileged")
    script = "cp /bin/busybox /copy; sync; echo 3 >/proc/sys/vm/drop_caches; cmp /bin/busybox /copy"
    assert container.try_sh(script).code == 0


@pytest.mark.smoke
def test_memory_that_the_guest_frees_returns_to_the_host(docker):
    container = docker.idle("--tmpfs=/ballast:size=400m")
    runner = container.state["Pid"]
    container.sh("dd if=/dev/zero of=/ballast/file bs=1M count=300")
    full = processes.resident_mebibytes(runner)
    container.sh("rm /ballast/file")
    assert full > 300
    until(lambda: processes.resident_mebibytes(runner) < full - 150, "the memory to come back")


def test_default_machine_is_large_but_holds_little_when_idle(docker):
    container = docker.idle()
    assert memory_total(container) > 0.9 * min(4 * GIBIBYTE, processes.host_memory())
    assert processes.resident_mebibytes(container.state["Pid"]) < 400


@pytest.mark.slow
def test_container_without_a_limit_can_use_over_a_gibibyte(shared):
    mebibytes = min(1200, processes.host_memory() >> 22)
    assert "1+0 records out" in shared.sh(
        f"dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1 2>&1"
    )


@pytest.mark.smoke
def test_limit_above_the_default_size_gets_a_larger_machine(docker):
    limit = min(5 * GIBIBYTE, processes.host_memory() * 3 // 4)
    assert memory_total(docker.idle(f"-m{limit}")) > 0.95 * limit


@pytest.mark.smoke
def test_guest_panic_ends_the_container_with_the_consoles_tail(docker):
    container = docker.idle("--privileged")
    container.try_sh("echo c >/proc/sysrq-trigger")
    assert container.wait() != 0
    assert "Kernel panic" in container.state["Error"]


@pytest.mark.smoke
@pytest.mark.parametrize("key", [pytest.param("o", id="poweroff"), pytest.param("b", id="reset")])
def test_guest_that_goes_down_ends_its_container_and_runner(docker, key):
    container = docker.idle("--privileged")
    family = processes.family(container.state["Pid"])
    container.try_sh(f"echo {key} >/proc/sysrq-trigger")
    container.await_status("exited")
    assert until(lambda: not any(map(processes.alive, family)), "the runner to end")


def test_killed_runner_takes_its_machine_along_and_shows_as_exited(docker, daemon):
    container = docker.idle()
    runner = container.state["Pid"]
    assert runner in daemon.runners()
    family = processes.family(runner)
    os.kill(runner, signal.SIGKILL)
    assert (container.wait(), container.state["Status"]) == (137, "exited")
    until(lambda: not any(map(processes.alive, family)), "the machine to end")


@pytest.mark.smoke
def test_every_thread_of_the_runner_and_its_emulator_is_confined(shared):
    family = processes.family(shared.state["Pid"])
    threads = [thread for pid in family for thread in processes.threads(pid)]
    found = {(one["Seccomp"], one["NoNewPrivs"], int(one["CapEff"], 16)) for one in threads}
    assert found == {("2", "1", 0)}


def test_runner_has_an_emulator_only_on_the_qemu_engine(api, shared):
    engine = dict(api.get("/info").json["DriverStatus"])["CPU engine"]
    names = [processes.name(pid) for pid in processes.family(shared.state["Pid"])]
    assert (
        names
        == {"kvm": ["bulkhead-runner"], "qemu": ["bulkhead-runner", "qemu-system-x86"]}[engine]
    )


def test_removal_leaves_no_process_or_file(docker, daemon):
    container = docker.idle()
    container.sh("echo data >/file")
    family = processes.family(container.state["Pid"])
    assert daemon.files(f"containers/{container.id}")
    docker("rm", "-f", container.id)
    assert not (daemon.data / "containers" / container.id).exists()
    assert [path for path in daemon.files("") if container.id in str(path)] == []
    until(lambda: not any(map(processes.status, family)), "the processes to be reaped")


@pytest.mark.slow
def test_clock_that_has_fallen_behind_is_brought_back_to_the_hosts(docker):
    container = docker.idle("--privileged")
    assert container.sh("date -s '2001-01-01 00:00:00' +%Y") == "2001"
    until(lambda: abs(int(container.sh("date +%s")) - time.time()) < 60, "the host's time")


@pytest.mark.slow
def test_guest_that_does_not_act_on_the_kill_loses_its_machine(docker):
    container = docker.idle("--privileged")
    # A process that waits for a frozen file system takes no signal, and holds its namespace open.
    container.sh("mkdir /disk && mount /dev/vdb /disk && fsfreeze --freeze /disk")
    container.sh("touch /disk/stuck >/dev/null 2>&1 & sleep 1")
    docker("stop", "-t", "0", container.id)
    assert container.state["ExitCode"] == 137
    assert "did not act on SIGKILL" in container.state["Error"]
