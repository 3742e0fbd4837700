"""Runs pjdfstest and fsx on a volume and a bind. `prepare --mounts` builds them."""

import json
import os
import re
from pathlib import Path

import pytest

from harness import debian, images, mounts, settings

pytestmark = pytest.mark.mounts
CONFIGURATION = Path(__file__).parent.parent / "conformance"
SEED = os.environ.get("BULKHEAD_TEST_SEED", "1")
FSX_OPERATIONS = 10_000
PJDFSTEST = """
[features]
posix_fallocate = {{}}
rename_ctime = {{}}
utime_now = {{}}
utimensat = {{}}
[settings]
naptime = 0.02
expected_failures = {failures}
[dummy_auth]
entries = [["nobody", "nobody"], ["tests", "tests"]]
"""
USERS = {"nobody": 65533, "tests": 1001}


def expected_failures(mount):
    """Returns the names of the tests that are listed for this kind of mount."""
    lines = (CONFIGURATION / "pjdfstest-failures.txt").read_text().splitlines()
    rows = [line.split(maxsplit=2) for line in lines if line and not line.startswith("#")]
    return [name for name, kinds, _reason in rows if mount in kinds.split(",")]


@pytest.fixture(scope="module")
def container(module_docker, registry):
    passwd = "".join(f"{name}:x:{id}:{id}::/:/bin/sh\n" for name, id in USERS.items())
    group = "".join(f"{name}:x:{id}:\n" for name, id in USERS.items())
    own = images.layer(
        images.file("etc/passwd", images.PASSWD + passwd),
        images.file("etc/group", images.GROUP + group),
        images.file("fsx.toml", (CONFIGURATION / "fsx.toml").read_text()),
        *(
            images.file(
                f"bin/{name}", (settings.CACHE / "clients/bin" / name).read_bytes(), mode=0o755
            )
            for name in ("pjdfstest", "fsx")
        ),
    )
    # The programs need this image's libraries.
    packages = debian.layers(settings.CACHE / "bench-layers")
    image = registry.publish(images.Image([images.busybox_layer(), *packages, own]))
    module_docker("pull", image, timeout_factor=8)
    return module_docker.idle("-v/volume", f"-v{mounts.tree()}:/bind", image=image)


@pytest.mark.parametrize("mount", ["volume", "bind"])
def test_pjdfstest_fails_only_as_listed(container, mount):
    failures = expected_failures(mount) if settings.IS_BULKHEAD else []
    configuration = PJDFSTEST.format(failures=json.dumps(failures)).encode()
    script = f"cat >/pjdfstest.toml; pjdfstest -c /pjdfstest.toml -p /{mount} -s /tmp"
    command = ("exec", "-i", container.id, "sh", "-c", script)
    result = container.docker.attempt(*command, stdin=configuration, timeout_factor=30)
    remarks = [line for line in result.out.splitlines() if not line.endswith(" ok")]
    print(*remarks, sep="\n")
    assert result.code == 0, result.err
    assert int(re.findall(r"(\d+) passed", result.out)[-1]) > 300


@pytest.mark.parametrize("mount", ["volume", "bind"])
def test_fsx_reads_back_what_it_wrote(container, mount):
    options = ("-f/fsx.toml", f"-N{FSX_OPERATIONS}", f"-S{SEED}", "-P/tmp")
    output = container.docker(
        "exec", container.id, "fsx", *options, f"/{mount}/fsx", timeout_factor=30
    )
    assert "All operations completed A-OK" in output
