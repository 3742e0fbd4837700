"""The fixtures for the tests of volumes and binds."""

from collections.abc import Iterator
from contextlib import closing

import pytest

from harness import debian, images, mounts, programs, settings
from harness.client import Docker
from harness.registry import Registry


@pytest.fixture(scope="session")
def files_image(registry: Registry) -> str:
    """The name of a busybox image that also has the program of fileprobe.c."""
    return registry.publish(images.busybox(programs.layer("fileprobe")))


@pytest.fixture(scope="session")
def watchers_image(host: str, registry: Registry) -> str:
    """The name of a pulled image with Python and watchdog, Node and chokidar, and inotifywait."""
    packages = debian.layers(settings.CACHE / "watchers-layers")
    name = registry.publish(images.Image([*packages, images.busybox_layer()]))
    Docker(host)("pull", name, timeout_factor=8)
    return name


@pytest.fixture
def new_volume(docker: Docker) -> Iterator[mounts.Volumes]:
    """Makes volumes that are removed after the test."""
    with closing(mounts.Volumes(docker)) as volumes:
        yield volumes


@pytest.fixture(scope="module")
def module_volume(module_docker: Docker) -> Iterator[mounts.Volumes]:
    """Makes volumes that the tests of one module share."""
    with closing(mounts.Volumes(module_docker)) as volumes:
        yield volumes
