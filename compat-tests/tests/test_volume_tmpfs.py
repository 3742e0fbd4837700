"""Volumes of the local driver with type=tmpfs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from harness import images, processes, settings
from harness.client import IDLE
from harness.daemon import Daemon
from harness.mounts import ENGINE_SOCKET, client_inside, forwarder
from harness.policy import refusal
from harness.upgrade_objects import new_daemon as new_daemon_of
from harness.upgrade_objects import switch_to
from harness.waiting import until

TMPFS = ("-otype=tmpfs", "-odevice=tmpfs")
# Prints the owner and mode of /v, and its size in KiB.
DESCRIBE = "stat -c '%u:%g %a' /v; echo $(($(stat -f -c '%b * %S' /v) / 1024))"


def tmpfs_mount(target, options):
    """Returns the --mount option for an anonymous tmpfs volume."""
    driver = f'volume-opt=type=tmpfs,volume-opt=device=tmpfs,"volume-opt=o={options}"'
    return f"--mount=dst={target},{driver}"


def create_volume(docker, options):
    return docker("volume", "create", *TMPFS, f"-oo={options}", settings.unique("volume"))


@pytest.fixture
def volume(docker, new_volume):
    """The name of a tmpfs volume of 2 MiB. A prune would not remove it, since it has options."""
    name = new_volume(*TMPFS, "-oo=size=2m,uid=1000,gid=50,mode=1770")
    yield name
    docker.remove_containers()
    docker("volume", "rm", name)


def test_volume_has_its_owner_mode_and_size(docker, volume):
    container = docker.idle(f"-v{volume}:/v", "--user=1000")
    assert container.sh(DESCRIBE).splitlines() == ["1000:50 1770", "2048"]
    container.sh("dd if=/dev/zero of=/v/fits bs=1M count=1")
    assert "No space left" in container.try_sh("dd if=/dev/zero of=/v/more bs=1M count=2").err
    container.sh("rm /v/fits /v/more; dd if=/dev/zero of=/v/again bs=1M count=1")
    assert "Permission denied" in container.try_sh("ls /v", "--user=7:7").err
    made = "cd /v; mkdir a b; touch a/f; mv a/f b; ln -s b/f link; chown 3:4 b/f"
    assert container.sh(f"{made}; stat -Lc %u:%g link", "--user=0") == "3:4"


def test_room_of_a_deleted_file_is_free_at_once(docker, volume):
    script = "for i in $(seq 60); do fallocate -l 1500000 /v/f && rm /v/f || exit; done; echo done"
    assert docker("run", "--rm", f"-v{volume}:/v", "busybox", "sh", "-c", script) == "done"


def test_volume_is_shared_while_any_container_runs_and_empty_after_the_last(docker, volume):
    first, second = (docker.create(f"-v{volume}:/v", "busybox", *IDLE) for _ in range(2))
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda one: docker("start", one.id), (first, second)))
    first.sh("mkdir /v/part; echo shared >/v/part/file; chmod 700 /v")
    docker("kill", first.id)
    assert second.sh("cat /v/part/file") == "shared"
    part = f"--mount=src={volume},dst=/part,volume-subpath=part,readonly"
    assert docker("run", "--rm", part, "busybox", "cat", "/part/file") == "shared"
    docker("restart", "--time=0", second.id)
    assert second.sh("ls /v; stat -c %a /v") == "1770"
    second.sh("touch /v/file")
    docker("rm", "--force", second.id)
    assert docker("run", f"-v{volume}:/v", "busybox", "sh", "-c", "ls /v; touch /v/file") == ""
    assert docker("run", f"-v{volume}:/v", "busybox", "ls", "/v") == ""


def test_volume_gets_the_images_files_only_while_it_is_mounted(docker, registry, volume):
    seed = images.layer(images.directory("v"), images.file("v/seed"))
    image = registry.publish(images.busybox(seed))
    first = docker.idle(f"-v{volume}:/v", image=image)
    assert first.sh("ls /v") == ""
    assert docker("run", "--rm", f"-v{volume}:/v", image, "ls", "/v") == "seed"


def test_mount_option_and_compose_make_one(docker, compose):
    mount = tmpfs_mount("/v", "size=1m,uid=5")
    shown = docker("run", "--rm", mount, "busybox", "sh", "-c", DESCRIBE)
    assert shown.splitlines() == ["5:0 1777", "1024"]
    project = compose(
        services={"app": {"image": "busybox", "command": IDLE, "volumes": ["memory:/v"]}},
        volumes={"memory": {"driver_opts": {"type": "tmpfs", "device": "tmpfs", "o": "size=3m"}}},
    )
    project("up", "--detach")
    assert project.container("app").sh(DESCRIBE).splitlines() == ["0:0 1777", "3072"]


@pytest.mark.ours
@pytest.mark.parametrize("option", ["noexec", "huge=always", "size=lots", "mode=9"])
def test_option_that_cannot_be_honoured_is_refused_by_name(docker, new_volume, option):
    result = docker.attempt("volume", "create", f"--label={docker.label}", *TMPFS, f"-oo={option}")
    assert (result.code, option in result.err) == (1, True), result.err
    assert new_volume.listed() == set()


@pytest.mark.slow
@pytest.mark.ours
def test_volume_outlives_the_daemon_and_nothing_of_it_is_on_disk_or_left_over(new_daemon):
    daemon = new_daemon()
    docker = daemon.docker
    one, other = (create_volume(docker, "size=1m") for _ in range(2))
    first = docker.idle(f"-v{one}:/one", f"-v{other}:/other")
    first.sh("echo one >/one/file; echo other >/other/file; sync")
    assert daemon.files("volumes") == set()
    for _ in range(2):
        daemon.stop(signal.SIGKILL)
        daemon.start()
    second = docker.idle(f"-v{other}:/other", f"-v{one}:/one")
    first.sh("echo more >>/one/file")
    docker("kill", first.id)
    assert second.sh("cat /one/file /other/file").split() == ["one", "more", "other"]

    runner = second.state["Pid"]
    daemon.stop(signal.SIGKILL)
    os.kill(runner, signal.SIGKILL)
    until(lambda: not processes.alive(runner), "the runner to end")
    daemon.start()
    assert docker("run", "--rm", f"-v{one}:/one", "busybox", "ls", "/one") == ""
    # A descriptor of a file system that is mounted nowhere shows as "/".
    until(lambda: "/" not in processes.open_files(daemon.process.pid), "the tmpfs to be closed")


@pytest.mark.slow
@pytest.mark.ours
def test_policy_bounds_the_volumes_memory_also_through_the_socket(new_daemon, files_image):
    docker = new_daemon(config='[resources]\nmax-memory = "128m"').docker
    docker("pull", "busybox")
    job = forwarder(docker, files_image, ENGINE_SOCKET, f"-v{ENGINE_SOCKET}:{ENGINE_SOCKET}")
    for client in (docker, client_inside(job)):

        def refused(*options, client=client):
            return refusal(client, "create", *options, "busybox", "true")

        large = create_volume(client, "size=100m")
        assert refused(f"-v{large}:/a", f"-v{large}:/b") == "exit 0"
        assert refused(f"-v{large}:/a", tmpfs_mount("/b", "size=100m")) == "max-memory"
        for options in ("size=129m", "mode=700", "size=0", "size=1m,nr_inodes=1m"):
            assert refused(tmpfs_mount("/v", options)) == "max-memory", options


@pytest.mark.ours
def test_admission_counts_the_volumes_size(new_daemon):
    docker = new_daemon(config='[admission]\nmin-free-memory = "1m"').docker
    whole = tmpfs_mount("/v", "size=100%")
    assert refusal(docker, "run", whole, "busybox", "true") == "min-free-memory"


@pytest.mark.ours
def test_host_without_user_namespaces_refuses_the_start_and_says_why(registry):
    daemon = Daemon(registry.url)
    # The daemon is an ordinary user in a user namespace that may have no further one below it.
    inner = "unshare --map-user=1000 --map-group=1000"
    script = f'echo 1 >/proc/sys/user/max_user_namespaces && exec {inner} "$@"'
    daemon.program = ["unshare", "--map-root-user", "sh", "-c", script, "-", *daemon.program]
    daemon.start()
    with closing(daemon):
        result = daemon.docker.attempt("run", tmpfs_mount("/v", "size=1m"), "busybox", "true")
        assert "needs a user namespace" in result.err


@pytest.mark.ours
@pytest.mark.upgrade
def test_release_lists_the_volume_and_does_not_put_it_on_disk(registry):
    daemon = new_daemon_of(settings.BULKHEAD, registry)
    daemon.start()
    with closing(daemon):
        docker = daemon.docker
        name = create_volume(docker, "size=1m")
        container = docker.create(f"-v{name}:/v", "busybox", "touch", "/v/file")
        switch_to(settings.RELEASED, daemon)
        assert name in docker("volume", "ls", "--quiet")
        assert "cannot access path" in docker.attempt("start", container.id).err
        assert daemon.files("volumes") == set()
