"""The fixtures of the tests of volumes and binds."""

from collections.abc import Iterator
from contextlib import closing

import pytest

from harness import images, mounts, programs
from harness.client import Docker
from harness.registry import Registry


@pytest.fixture(scope="session")
def files_image(registry: Registry) -> str:
    """Busybox and fileprobe.c."""
    return registry.publish(images.busybox(programs.layer("fileprobe")))


@pytest.fixture
def new_volume(docker: Docker) -> Iterator[mounts.Volumes]:
    with closing(mounts.Volumes(docker)) as volumes:
        yield volumes


@pytest.fixture(scope="module")
def module_volume(module_docker: Docker) -> Iterator[mounts.Volumes]:
    with closing(mounts.Volumes(module_docker)) as volumes:
        yield volumes
