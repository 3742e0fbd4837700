"""Images for another architecture than the host's."""

import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from harness import debian, images, settings
from harness.daemon import Daemon

# Docker leaves it to the operator to register emulators with the host's kernel.
pytestmark = pytest.mark.ours
ARM64 = "--platform=linux/arm64"


@pytest.fixture(scope="module")
def arm64():
    """The busybox image, with Debian's build of the program for arm64."""
    return replace(
        images.busybox(*debian.layers(settings.CACHE / "arm64-layers")), architecture="arm64"
    )


@pytest.fixture(scope="module")
def index(registry, arm64):
    return registry.publish_index(images.busybox(), arm64)


@pytest.mark.runtimes
def test_container_runs_with_its_children_and_execs(docker, index):
    container = docker.idle(ARM64, image=index)
    assert container.sh("uname -m; sh -c 'uname -m'").split() == ["aarch64"] * 2


@pytest.mark.runtimes
def test_joiner_runs_beside_an_owner_of_the_hosts_architecture(docker, index, shared):
    options = (ARM64, f"--network=container:{docker.idle().id}")
    assert [docker("run", *options, index, "uname", "-m") for _ in range(2)] == ["aarch64"] * 2


@pytest.mark.runtimes
def test_build_runs_its_steps(project, index):
    built = project.build(f"FROM {index}\nRUN uname -m >/UNIQUE", ARM64)
    assert project.inspect(built)["Architecture"] == "arm64"
    assert project.run(built, "cat", f"/{project.directory.name}") == "aarch64"
    assert "linux/arm64" in project.docker("buildx", "inspect")


@pytest.mark.slow
def test_missing_emulator_is_named(registry):
    # The header is that of a program for arm64, which is all that the kernel looks at.
    header = b"\x7fELF\x02\x01\x01" + bytes(9) + b"\x02\0\xb7\0" + bytes(100)
    program = images.layer(images.file("program", header, mode=0o755))
    image = registry.publish(images.Image([program], architecture="arm64"))
    daemon, programs = Daemon(registry.url), settings.user_directory()
    if qemu := shutil.which("qemu-system-x86_64"):
        (programs / "qemu-system-x86_64").symlink_to(qemu)
    daemon.environment["PATH"] = str(programs)
    daemon.start()
    with closing(daemon):
        result = daemon.docker.attempt("run", ARM64, image, "/program")
        assert (result.code != 0, "qemu-user-static" in result.err) == (True, True)
