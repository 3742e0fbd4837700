"""The warm pool: VMs that wait for a container."""

import os
import signal
import time
from contextlib import closing

import pytest

from harness import network, processes
from harness.daemon import Daemon
from harness.waiting import until

pytestmark = pytest.mark.ours
# The daemon gets two cores, so that on any host a new container leaves none free for a refill.
CORES = sorted(os.sched_getaffinity(0))[:2]


@pytest.fixture(scope="module")
def pooled(registry):
    """A daemon that is confined to CORES, with a warm pool of one VM."""
    daemon = Daemon(registry.url, config="[start]\npool-size = 1\nmemory-mib = 512")
    daemon.program[:0] = ["taskset", "--cpu-list", ",".join(map(str, CORES))]
    daemon.start()
    with closing(daemon):
        daemon.docker("pull", "busybox")
        yield daemon


def spare(daemon):
    """Removes the containers, and returns the pid of the one runner that is left, the pool's."""
    daemon.docker.remove_containers()
    until(lambda: daemon.await_pool() or len(daemon.runners()) == 1, "other runners to end")
    return daemon.runners()[0]


def test_container_with_ports_a_network_and_a_bind_claims_a_vm_with_no_past(pooled, scratch):
    waiting = spare(pooled)
    with closing(network.Networks(pooled.docker)) as new_network:
        options = ("-p80", f"--network={new_network()}", f"-v{scratch}:/tmp", "--hostname=mine")
        container = pooled.docker.idle(*options)
        assert container.state["Pid"] == waiting
        assert pooled.source_of(container.id) == "pool"
        seen = container.sh(
            "hostname; cat /etc/hostname; ls /sys/class/net; ls /sbin 2>/dev/null;:"
        )
        assert seen.split() == ["mine", "mine", "eth0", "lo"]
        assert container.sh("nproc") == str(len(CORES))
        assert "192.0.2" not in container.sh("ip address; ip route")
        assert pooled.docker("diff", container.id) == ""
        assert abs(int(container.sh("date +%s")) - time.time()) < 30
        assert 400 << 10 < int(container.sh("grep MemTotal /proc/meminfo").split()[1]) < 512 << 10
        (scratch / "index.html").write_text("served\n")
        container.sh("httpd -h /tmp")
        port = network.published(container, "80/tcp")
        assert network.exchange("127.0.0.1", port, b"GET / HTTP/1.0\r\n\r\n").endswith(b"served\n")
    assert spare(pooled) != waiting
    assert not processes.alive(waiting)


def test_container_that_needs_another_machine_leaves_the_pool_alone(pooled):
    waiting = spare(pooled)
    assert pooled.docker("run", "--network=none", "busybox", "ls", "/sys/class/net") == "lo"
    assert spare(pooled) == waiting


@pytest.mark.qemu
def test_claim_of_a_dead_vm_falls_back_to_a_cold_boot(pooled):
    # Only QEMU is killed. Its runner lives on, so the pool does not notice.
    _, emulator = processes.family(spare(pooled))
    os.kill(emulator, signal.SIGKILL)
    container = pooled.docker.start("busybox", "echo", "ran")
    assert (container.wait(), container.logs()) == (0, "ran")
    assert pooled.source_of(container.id) == "cold"


def test_refill_leaves_a_new_container_the_cores_for_two_seconds(pooled):
    # This makes the image's disk, so that no builder starts and the next new runner is the refill.
    pooled.docker("run", "busybox", "true")
    claimed = spare(pooled)
    before = time.clock_gettime(time.CLOCK_BOOTTIME)
    assert pooled.docker.idle().state["Pid"] == claimed
    (refill,) = until(lambda: set(pooled.runners()) - {claimed}, "another VM")
    assert processes.began(refill) > before + 2


def test_waiting_vm_that_dies_is_replaced(pooled):
    dead = spare(pooled)
    os.kill(dead, signal.SIGKILL)
    assert until(lambda: set(pooled.runners()) - {dead}, "another VM")


def test_claimed_vm_outlives_the_daemon_and_waiting_ones_do_not(pooled):
    claimed = spare(pooled)
    container = pooled.docker.idle()
    (waiting,) = until(lambda: set(pooled.runners()) - {claimed}, "another VM")
    pooled.stop(signal.SIGKILL)
    until(lambda: not processes.alive(waiting), "the waiting VM to end")
    pooled.start()
    assert (container.state["Pid"], container.sh("echo here")) == (claimed, "here")
