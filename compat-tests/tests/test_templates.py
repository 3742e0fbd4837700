"""Templates: VMs are clones of one that has booted."""

import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import pytest

from harness import building, images, processes, settings
from harness.daemon import Daemon

pytestmark = pytest.mark.ours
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


def usual_templates(daemon):
    """Returns the templates of VMs that have a network and the usual size, of at most 4 GiB."""
    networked = (path for path in daemon.files("templates") if "with-network" in path.name)
    return {path for path in networked if int(path.name.split("-")[0]) <= 4096}


def boots_for_templates(daemon):
    return daemon.log.read_text().count("booting a VM for the template")


def source_of_a_start(daemon, **body):
    """Runs a container, and returns where its VM came from."""
    container = daemon.docker.create_from(Cmd=["sh", "-c", "exit 7"], **body)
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
    assert len(usual_templates(cloning)) == 1


def test_template_outlasts_the_daemon_and_no_clone_writes_to_it(cloning):
    source_of_a_start(cloning)
    (template,) = usual_templates(cloning)
    made = template.stat().st_ctime_ns
    cloning.stop()
    cloning.start()
    assert source_of_a_start(cloning) == "template"
    assert (usual_templates(cloning), template.stat().st_ctime_ns) == ({template}, made)


@pytest.mark.slow
def test_every_kind_of_vm_is_a_clone_and_each_shape_boots_once(cloning, hub, scratch):
    def use_every_kind():
        docker = cloning.docker
        docker("pull", hub(images.busybox(images.novel_layer())))
        assert source_of_a_start(cloning, HostConfig={"NetworkMode": "none"}) == "template"
        assert source_of_a_start(cloning, HostConfig={"Memory": 5 << 30}) == "template"
        docker("cp", f"{docker.create('busybox').id}:/etc/passwd", str(scratch))

    use_every_kind()
    booted, templates = boots_for_templates(cloning), cloning.files("templates")
    use_every_kind()
    assert (boots_for_templates(cloning), cloning.files("templates")) == (booted, templates)
    assert any(path.match("1024-to-*-mib-1-cpus-without-network-*") for path in templates)


def test_builder_that_is_a_clone_has_the_right_time(cloning):
    time.sleep(2)
    before = int(time.time())
    built = building.build(cloning.docker, f"FROM busybox\nWORKDIR /{settings.unique()}")
    assert before <= int(cloning.docker("run", "--rm", built.id, "stat", "-c%Y", "."))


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


@pytest.mark.slow
@pytest.mark.qemu
def test_changed_qemu_means_a_boot_and_a_log_line(registry):
    daemon, prefix = Daemon(registry.url, config=CONFIG), settings.user_directory()
    installed = Path(shutil.which("qemu-system-x86_64"))
    (prefix / "bin").mkdir()
    for directory in ("lib", "share"):
        (prefix / directory).symlink_to(installed.parents[1] / directory)
    emulator = shutil.copy(installed, prefix / "bin")
    daemon.environment["PATH"] = f"{prefix}/bin:{os.environ['PATH']}"
    daemon.start()
    with closing(daemon):
        daemon.docker("pull", "busybox")
        source_of_a_start(daemon)
        old, booted = daemon.files("templates"), boots_for_templates(daemon)
        Path(shutil.copy(emulator, f"{emulator}.new")).replace(emulator)
        source_of_a_start(daemon)
        assert (boots_for_templates(daemon), old & daemon.files("templates")) == (booted + 1, set())


@pytest.mark.qemu
def test_clones_share_their_page_array_and_none_can_change_it(cloning):
    found = set()
    for _ in range(2):
        _, emulator = processes.family(cloning.docker.idle().state["Pid"])
        descriptors = Path(f"/proc/{emulator}/fd").iterdir()
        shared = next(one for one in descriptors if "page-array" in str(one.readlink()))
        found.add(shared.stat().st_ino)
        with pytest.raises(PermissionError), shared.open("r+b", buffering=0) as file:
            file.write(b"poison")
    assert len(found) == 1


@pytest.mark.slow
@pytest.mark.parametrize("keeps_its_time", [False, True], ids=["written", "rotten"])
def test_damaged_template_costs_one_cold_boot_and_is_made_again(cloning, keeps_its_time):
    source_of_a_start(cloning)
    cloning.docker.remove_containers()
    (template,) = usual_templates(cloning)
    warned = cloning.log.read_text().count("its template does not work")
    if keeps_its_time:
        os.truncate(template, template.stat().st_size // 2)
        os.utime(template, (0, 0))
    else:
        with template.open("r+b") as file:
            file.seek(template.stat().st_size // 2)
            file.write(b"damaged")
    assert [source_of_a_start(cloning) for _ in range(2)] == ["cold", "template"]
    assert cloning.log.read_text().count("its template does not work") == warned + 1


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
