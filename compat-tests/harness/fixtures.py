"""The general fixtures, which tests ask for by name."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import pytest

from harness import images, settings
from harness.api import Api
from harness.buildx import Project
from harness.client import Container, Docker
from harness.compose import Compose
from harness.daemon import Daemon
from harness.proxy import Proxy, Rule
from harness.registry import Registry


@pytest.fixture(scope="session")
def registry() -> Iterator[Registry]:
    """A registry on loopback that has busybox. Daemons use it as their mirror of Docker Hub."""
    with closing(Registry()) as started:
        started.publish(images.busybox(), "library/busybox")
        yield started


@pytest.fixture(scope="session")
def daemon(registry: Registry) -> Iterator[Daemon]:
    """The daemon that most tests share, with the default warm pool and templates."""
    started = Daemon(registry.url, config="[start]")
    started.start()
    with closing(started):
        yield started


@pytest.fixture(scope="session")
def host(request: pytest.FixtureRequest, registry: Registry) -> str:
    """The address of the shared engine, which has busybox."""
    if settings.DOCKER_HOST:
        docker = Docker(settings.DOCKER_HOST)
        docker("pull", f"{registry.address}/library/busybox")
        docker("tag", f"{registry.address}/library/busybox", "busybox")
    else:
        docker = request.getfixturevalue("daemon").docker
        docker("pull", "busybox")
    return docker.host


@contextmanager
def _client(host: str) -> Iterator[Docker]:
    client = Docker(host)
    try:
        yield client
    finally:
        client.remove_containers()


@pytest.fixture
def docker(host: str) -> Iterator[Docker]:
    """A client of the shared engine, whose containers are removed after the test."""
    with _client(host) as client:
        yield client


@pytest.fixture(scope="module")
def module_docker(host: str) -> Iterator[Docker]:
    """Like `docker`, for containers that the tests of one module share."""
    with _client(host) as client:
        yield client


@pytest.fixture
def api(host: str) -> Api:
    """A bare-socket client of the shared engine."""
    return Api(host)


@pytest.fixture(scope="session")
def shared(host: str) -> Iterator[Container]:
    """A running busybox with default options. Tests must leave it running."""
    with _client(host) as client:
        yield client.idle()


@contextmanager
def _daemons(registry: Registry) -> Iterator[Callable[..., Daemon]]:
    with ExitStack() as stack:

        def start(*mirrors: str, config: str = "") -> Daemon:
            started = Daemon(*(mirrors or [registry.url]), config=config)
            started.start()
            return stack.enter_context(closing(started))

        yield start


@pytest.fixture
def new_daemon(registry: Registry) -> Iterator[Callable[..., Daemon]]:
    """Starts daemons, with the given mirrors and settings, that a test may damage."""
    with _daemons(registry) as start:
        yield start


@pytest.fixture(scope="module")
def module_daemon(registry: Registry) -> Iterator[Callable[..., Daemon]]:
    """Like `new_daemon`, for daemons that the tests of one module share."""
    with _daemons(registry) as start:
        yield start


@pytest.fixture
def new_proxy(registry: Registry) -> Iterator[Callable[..., Proxy]]:
    """Starts proxies in front of the registry, each with an optional rule."""
    with ExitStack() as stack:

        def start(rule: Rule | None = None) -> Proxy:
            return stack.enter_context(closing(Proxy(registry.address, rule)))

        yield start


@pytest.fixture
def hub(registry: Registry) -> Callable[[images.Image], str]:
    """Publishes an image under a new name, and returns the name to pull it by.

    That is a Docker Hub name, unless the engine is an external one, which lacks our mirror.
    """

    def publish(image: images.Image) -> str:
        name = settings.unique("image")
        full_name = registry.publish(image, f"library/{name}")
        return full_name if settings.DOCKER_HOST else name

    return publish


@pytest.fixture
def scratch() -> Path:
    """A directory that the docker CLI may write to."""
    return settings.user_directory()


@pytest.fixture
def project(docker: Docker) -> Project:
    """An empty directory to build with buildx, on the shared engine."""
    return Project(docker)


@pytest.fixture
def compose(docker: Docker) -> Iterator[Callable[..., Compose]]:
    """Makes compose projects. The keyword arguments are the top level of the compose file."""
    with ExitStack() as stack:

        def project(**model: Any) -> Compose:
            return stack.enter_context(closing(Compose(docker, model)))

        yield project
