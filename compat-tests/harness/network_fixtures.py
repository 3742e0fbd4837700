"""The fixtures for the network tests."""

from collections.abc import Iterator
from contextlib import closing

import pytest

from harness import debian, images, network, settings
from harness.client import Docker
from harness.registry import Registry


@pytest.fixture(scope="session")
def probe_image(registry: Registry) -> str:
    """The name of a busybox image with the program of probe.c, whose default command serves."""
    return registry.publish(network.probe_image())


@pytest.fixture(scope="session")
def agent_image(registry: Registry) -> str:
    """The name of an image with curl, git, Node, and Python with pip and its HTTP clients."""
    packages = debian.layers(settings.CACHE / "agent-layers")
    return registry.publish(images.Image([*packages, images.busybox_layer()]))


@pytest.fixture
def outside() -> Iterator[network.HostServer]:
    """A probe that serves on the host, at `network.OUTSIDE`."""
    with network.host_server() as server:
        yield server


@pytest.fixture
def new_network(docker: Docker) -> Iterator[network.Networks]:
    """Makes networks that are removed after the test."""
    with closing(network.Networks(docker)) as networks:
        yield networks


@pytest.fixture(scope="module")
def module_network(module_docker: Docker) -> Iterator[network.Networks]:
    """Makes networks that the tests of one module share."""
    with closing(network.Networks(module_docker)) as networks:
        yield networks
