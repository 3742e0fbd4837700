"""Real servers, from the distribution's packages."""

from urllib.request import urlopen

import pytest

from harness import debian, images, network, settings
from harness.waiting import until

PAGE = b"<h1>Served from a container</h1>\n" * 10000
NGINX = """
daemon off;
user alice;
error_log stderr notice;
events {}
http { access_log /dev/stdout; sendfile on; server { listen 80; root /site; } }
"""


@pytest.fixture(scope="module")
def services(module_docker, registry):
    site = images.layer(
        images.directory("site"),
        images.file("site/index.html", PAGE),
        images.file("site/nginx.conf", NGINX),
    )
    packages = debian.layers(settings.CACHE / "services-layers")
    name = registry.publish(images.Image([*packages, images.busybox_layer(), site]))
    module_docker("pull", name, timeout_factor=8)
    return name


def test_nginx_serves_through_a_published_port(docker, services):
    nginx = docker.start("-p80", services, "nginx", "-c", "/site/nginx.conf")
    until(lambda: "start worker process" in docker.attempt("logs", nginx.id).err, "nginx")
    url = f"http://127.0.0.1:{network.published(nginx, '80/tcp')}/"
    with urlopen(url, timeout=settings.TIMEOUT) as response:
        assert response.headers["Server"].startswith("nginx")
        assert response.read() == PAGE
    nginx.await_log("GET / HTTP/1.1")


def test_client_reaches_redis_by_name(docker, new_network, services):
    net, name = f"--network={new_network()}", settings.unique("redis")
    redis = docker.start(net, f"--name={name}", services, "redis-server", "--protected-mode", "no")
    redis.await_log("Ready to accept connections")
    commands = b"SET colour red\nGET colour\n"
    said = docker("run", "--rm", "-i", net, services, "redis-cli", "-h", name, stdin=commands)
    assert said.split() == ["OK", "red"]
