"""Templates: on KVM, VMs are clones of one that has booted."""

import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

from harness import settings
from harness.daemon import Daemon

pytestmark = [pytest.mark.ours, pytest.mark.kvm]
CONFIG = "[start]\npool-size = 0\n"
# Prints all that must differ between clones, and the time. It reads random numbers first, before
# anything else in the guest could add entropy.
IDENTITY = """
head -c 16 /dev/urandom | md5sum
cat /proc/sys/kernel/random/uuid /proc/sys/kernel/random/boot_id /sys/class/net/eth0/address
grep stack /proc/$$/maps
hostname
date +%s
echo ready
sleep 86400
"""


@pytest.fixture(scope="module")
def cloning(registry):
    """A daemon with templates and no warm pool, and its own copies of the binary and the kernel."""
    daemon = Daemon(registry.url, config=CONFIG)
    daemon.program = [shutil.copy(settings.BULKHEAD, daemon.home)]
    daemon.kernel = shutil.copy(f"{settings.BULKHEAD}-vmlinux", daemon.home)
    daemon.environment["BULKHEAD_KERNEL"] = daemon.kernel
    daemon.start()
    with closing(daemon):
        daemon.docker("pull", "busybox")
        yield daemon


def source_of_a_start(daemon):
    """Runs a container, and returns where its VM came from."""
    container = daemon.docker.create_from(Cmd=["sh", "-c", "exit 7"])
    assert daemon.docker.api.post(f"{container.route}/start").status == 204
    assert daemon.docker.api.post(f"{container.route}/wait").json["StatusCode"] == 7
    return daemon.source_of(container.id)


@pytest.mark.smoke
def test_each_clone_has_its_own_entropy_and_identity_and_the_right_time(cloning):
    identities = []
    for _ in range(2):
        # A clone that kept the template's clock would be behind by at least this long.
        time.sleep(2)
        before = int(time.time())
        container = cloning.docker.start("busybox", "sh", "-c", IDENTITY)
        container.await_log("ready")
        *identity, now, _ = container.logs().splitlines()
        assert before <= int(now) <= time.time()
        assert cloning.source_of(container.id) == "template"
        identities.append(identity)
    assert [first != second for first, second in zip(*identities, strict=True)] == [True] * 6
    assert len(cloning.files("templates")) == 1


def test_template_outlasts_the_daemon_and_no_clone_writes_to_it(cloning):
    source_of_a_start(cloning)
    (template,) = cloning.files("templates")
    made = template.stat().st_mtime_ns
    cloning.stop()
    cloning.start()
    assert source_of_a_start(cloning) == "template"
    assert (cloning.files("templates"), template.stat().st_mtime_ns) == ({template}, made)


@pytest.mark.smoke
def test_changed_kernel_gets_a_new_template(cloning):
    source_of_a_start(cloning)
    old = cloning.files("templates")
    with open(cloning.kernel, "ab") as kernel:
        kernel.write(b"changed")
    assert source_of_a_start(cloning) == "template"
    assert len(cloning.files("templates") - old) == len(cloning.files("templates")) == 1


def test_changed_binary_which_holds_init_gets_a_new_template(cloning):
    source_of_a_start(cloning)
    old = cloning.files("templates")
    cloning.docker.remove_containers()
    cloning.stop()
    (binary,) = cloning.program
    Path(shutil.copy(binary, f"{binary}.new")).replace(binary)
    cloning.start()
    assert source_of_a_start(cloning) == "template"
    assert len(cloning.files("templates") - old) == len(cloning.files("templates")) == 1


def test_damaged_template_costs_one_cold_boot_and_is_made_again(cloning):
    source_of_a_start(cloning)
    cloning.docker.remove_containers()
    (template,) = cloning.files("templates")
    template.unlink()
    template.write_bytes(b"damaged")
    assert [source_of_a_start(cloning) for _ in range(2)] == ["cold", "template"]


def test_setting_turns_templates_off_and_deletes_them(cloning):
    source_of_a_start(cloning)
    cloning.stop()
    cloning.config.write_text(f"{CONFIG}templates = false")
    cloning.start()
    try:
        assert (source_of_a_start(cloning), cloning.files("templates")) == ("cold", set())
    finally:
        cloning.stop()
        cloning.config.write_text(CONFIG)
        cloning.start()
