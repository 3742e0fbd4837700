"""Options that name the host's namespaces, cgroups, devices and CPUs."""

import os
import socket

import pytest

from harness.policy import refusal


def run(docker, script, *options):
    return docker("run", "--rm", *options, "busybox", "sh", "-c", script)


def test_ipc_host_lifts_the_limit_on_shared_memory(docker):
    fill = "f=/dev/shm/$(hostname); fallocate -l 100M $f; stat -c %s $f; rm $f"
    assert run(docker, fill, "--ipc=host") == str(100 << 20)


def test_ipc_none_has_no_shared_memory(docker):
    assert run(docker, "grep -c /dev/shm /proc/mounts || true", "--ipc=none") == "0"


def test_uts_host_has_the_hosts_name(docker):
    assert run(docker, "hostname", "--uts=host") == socket.gethostname()
    assert "conflicting" in docker.attempt("create", "--uts=host", "-ha", "busybox").err


def test_cgroupns_host_shows_the_cgroup_below_its_parent(docker):
    container = docker.idle("--cgroupns=host", "--cgroup-parent=/jobs/one")
    assert container.sh("cat /proc/1/cgroup").endswith(f":/jobs/one/{container.id}")
    assert container.inspect()["HostConfig"]["CgroupParent"] == "/jobs/one"


def test_pid_host_shows_other_processes(docker):
    assert int(run(docker, "echo $$", "--pid=host")) > 1


@pytest.mark.ours
def test_pid_host_warns_and_is_stopped_like_any_other(docker):
    assert "VM" in docker.attempt("create", "--pid=host", "busybox").err
    container = docker.idle("--pid=host")
    assert "kthreadd" in container.sh("ps")
    docker("stop", container.id)
    assert container.state["ExitCode"] == 0


def test_device_is_given_with_its_permissions(docker):
    script = "head -c3 /dev/own | wc -c; echo 2>/dev/null >/dev/log || echo denied"
    options = ("--device=/dev/zero:/dev/own", "--device=/dev/kmsg:/dev/log:r")
    assert run(docker, script, *options).split() == ["3", "denied"]


@pytest.mark.ours
def test_guests_fuse_and_tun_can_be_given(docker):
    options = ("--device=/dev/fuse", "--device=/dev/net/tun", "--cap-add=NET_ADMIN")
    assert "tap7" in run(docker, ": <>/dev/fuse && tunctl -t tap7 && ip link", *options)


@pytest.mark.ours
def test_device_opens_only_with_a_rule(docker):
    script = "mknod /dev/own c 10 229 && (: <>/dev/own) 2>/dev/null && echo opened || echo denied"
    assert run(docker, script) == "denied"
    assert run(docker, script, "--device-cgroup-rule=c 10:* rw") == "opened"


@pytest.mark.ours
def test_hosts_hardware_is_refused_by_name(docker):
    assert "/dev/sda" in docker.attempt("create", "--device=/dev/sda", "busybox").err


@pytest.mark.ours
def test_hardened_container_gets_no_device(new_daemon):
    docker = new_daemon(config='profile = "hardened"').docker
    for option in ("--device=/dev/fuse", "--device-cgroup-rule=a *:* rwm"):
        assert refusal(docker, "create", option, "busybox") == "profile"


def test_cpuset_takes_the_hosts_numbers(docker):
    last = max(os.sched_getaffinity(0))
    assert run(docker, "nproc", f"--cpuset-cpus={last}") == "1"
    assert "not available" in docker.attempt("create", "--cpuset-cpus=1000", "busybox").err


@pytest.mark.ours
def test_cpuset_keeps_the_vm_on_those_cpus(docker):
    cpus = os.sched_getaffinity(0)
    container = docker.idle(f"--cpuset-cpus={max(cpus)}")
    assert os.sched_getaffinity(container.state["Pid"]) == {max(cpus)}
    docker("update", f"--cpuset-cpus={min(cpus)}", container.id)
    assert os.sched_getaffinity(container.state["Pid"]) == {min(cpus)}


@pytest.mark.ours
def test_container_of_buildxs_driver_starts(docker):
    # These are the fields with which the docker-container driver creates its container.
    fields = {"Privileged": True, "Init": True, "CgroupParent": "/docker/buildx"}
    mounts = [{"Type": "volume", "Target": "/var/lib/buildkit"}]
    host_config = {**fields, "Mounts": mounts, "UsernsMode": "host", "AutoRemove": True}
    container = docker.create_from(Cmd=["echo", "started"], HostConfig=host_config)
    assert docker("start", "-a", container.id) == "started"
