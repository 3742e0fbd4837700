"""The .deb and the tarball, unpacked anywhere by a user with an empty home."""

import gzip
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import settings
from harness.client import Docker, execute

pytestmark = pytest.mark.ours
TOP = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def packages():
    command = [TOP / "scripts/package", settings.user_directory()]
    return subprocess.check_output(command, text=True).splitlines()


@pytest.fixture(scope="module", params=["tarball", "deb"])
def prefix(request, packages):
    """The directory that has a package's bin, lib and share. Its path has a space in it."""
    (tarball, deb), place = packages, settings.user_directory() / "some where"
    place.mkdir()
    if request.param == "deb":
        subprocess.run(["dpkg-deb", "--extract", deb, place], check=True)
        return place / "usr"
    subprocess.run(["tar", "-xf", tarball, "--strip-components=1", "-C", place], check=True)
    return place


def in_home(binary, home):
    """Returns a function that runs the binary with this home directory and no other settings."""
    environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
    return lambda *arguments: execute([str(binary), *arguments], environment)


@pytest.mark.slow
def test_package_runs_a_container_even_through_a_link(prefix, registry, scratch):
    (scratch / "bulkhead").symlink_to(prefix / "bin/bulkhead")
    bulkhead = in_home(scratch / "bulkhead", settings.user_directory())
    try:
        started = bulkhead("up", f"--engine={settings.ENGINE}", f"--registry-mirror={registry.url}")
        assert started.code == 0, started.err
        docker = Docker(started.out.split()[1].removeprefix("DOCKER_HOST="))
        release = docker("run", "--rm", "busybox", "uname", "-r")
    finally:
        bulkhead("down")
    assert f"is Linux {release}," in (prefix / "share/doc/bulkhead/kernel/NOTICE").read_text()


def test_deb_brings_no_other_engine_with_it(packages):
    command = ["dpkg-deb", "--field", packages[1], "Depends", "Recommends"]
    brought = subprocess.check_output(command, text=True)
    assert "qemu-system-x86" in brought
    assert "docker" not in brought


def test_package_has_its_unit_manual_completions_and_licences(prefix):
    (unit,) = prefix.glob("*/systemd/user/bulkhead.service")
    assert "KillMode=process" in unit.read_text().splitlines()
    template = (prefix / "lib/systemd/system/bulkhead@.service").read_text()
    assert ("User=%i" in template, "@PREFIX@" in template) == (True, False)
    assert os.access(prefix / "share/bulkhead/nomad/try-cluster", os.X_OK)
    assert (prefix / "share/doc/bulkhead/kernel/guest-kernel/hostnet/ports.c").exists()
    assert b"registry" in gzip.decompress((prefix / "share/man/man1/bulkhead-up.1.gz").read_bytes())
    doc = prefix / "share/doc/bulkhead"
    assert "Apache License" in (doc / "LICENSE").read_text()
    assert b"==== tokio" in gzip.decompress((doc / "libraries.gz").read_bytes())
    script = '. "$0"; COMP_WORDS=(bulkhead doc) COMP_CWORD=1'
    script += "; _bulkhead bulkhead doc bulkhead; echo $COMPREPLY"
    completions = prefix / "share/bash-completion/completions/bulkhead"
    assert subprocess.check_output(["bash", "-c", script, completions], text=True) == "doctor\n"


def test_binary_alone_gets_its_kernel_from_setup(scratch):
    binary, home = shutil.copy(settings.BULKHEAD, scratch), settings.user_directory()
    # With the kernel in its cache, `bulkhead setup` has nothing to compile.
    cached = Path(subprocess.check_output([TOP / "scripts/build-kernel"], text=True).strip())
    execute(["mkdir", "-p", f"{home}/.cache/bulkhead/kernel"], dict(os.environ))
    for kernel in (cached, f"{cached}-rig"):
        shutil.copy(kernel, home / ".cache/bulkhead/kernel")
    bulkhead = in_home(binary, home)
    assert "`bulkhead setup` builds one" in bulkhead("serve").err
    assert bulkhead("setup").code == 0
    assert f"guest kernel: {home}/.local/share/bulkhead/kernel/" in bulkhead("doctor").out
