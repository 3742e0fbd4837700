"""What the registry client promises, and a general-purpose one would not."""

import base64
import json
from contextlib import closing

import pytest

from harness import images, proxy, settings
from harness.daemon import Daemon
from harness.registry import DOCKER_TYPES

pytestmark = pytest.mark.ours

LIMIT = 8 << 20


def auth_header(**credentials):
    return {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(credentials).encode()).decode()}


def oversize(exchange, status=200):
    """Sends the start of a huge body. Only a client that reads past the limit sees it break off."""
    exchange.status, exchange.body = status, b" " * (LIMIT + 1)
    exchange.headers = {"Content-Length": str(1 << 40)}


def limit_rate(exchange):
    exchange.refuse(429, "TOOMANYREQUESTS", Retry_After="3600")


@pytest.fixture(scope="module")
def local(module_docker, registry):
    """An image with no layers that the engine has."""
    image = images.Image([], {"Cmd": [settings.unique()]})
    module_docker("pull", registry.publish(image))
    return image


def test_manifest_is_read_no_further_than_the_limit(docker, new_proxy):
    def rule(exchange):
        if exchange.fetches("manifests/latest"):
            oversize(exchange)

    result = docker.attempt("pull", f"{new_proxy(rule).address}/huge")
    assert f"over the limit of {LIMIT} bytes" in result.err


def test_token_is_read_no_further_than_the_limit(docker, new_proxy):
    def rule(exchange):
        proxy.token_auth(anonymous=True)(exchange)
        if exchange.path.startswith("/token"):
            oversize(exchange)

    result = docker.attempt("pull", f"{new_proxy(rule).address}/huge")
    assert f"over the limit of {LIMIT} bytes" in result.err


def test_error_page_of_a_blob_is_read_no_further_than_the_limit(docker, registry, new_proxy):
    image = images.novel()

    def rule(exchange):
        if exchange.fetches(image.layers[0].blob.digest):
            oversize(exchange, 404)

    result = docker.attempt("pull", new_proxy(rule).name_for(registry.publish(image)))
    assert "the registry answered 404" in result.err


def test_long_rate_limit_on_a_download_is_not_tried_again(docker, registry, new_proxy):
    image = images.novel()
    digest = image.layers[0].blob.digest
    front = new_proxy(lambda exchange: limit_rate(exchange) if exchange.fetches(digest) else None)
    result = docker.attempt("pull", front.name_for(registry.publish(image)))
    assert ("toomanyrequests" in result.err, len(front.fetches(digest))) == (True, 1)


def test_long_rate_limit_on_an_upload_is_not_tried_again(docker, new_proxy, local):
    front = new_proxy(lambda exchange: limit_rate(exchange) if exchange.method == "PUT" else None)
    docker("tag", local.id, name := f"{front.address}/{settings.unique()}")
    result = docker.attempt("push", name)
    uploads = [exchange for exchange in front.exchanges if exchange.method == "PUT"]
    assert ("toomanyrequests" in result.err, len(uploads)) == (True, 1)


def test_identity_token_is_exchanged_for_an_access_token(api, registry, new_proxy, local):
    def rule(exchange):
        if exchange.method == "POST" and exchange.path == "/token":
            exchange.respond(200, {"access_token": "granted"})
        else:
            proxy.token_auth(anonymous=False)(exchange)

    name = new_proxy(rule).name_for(registry.publish(local))
    headers = auth_header(identitytoken="refresh")
    reply = api.post("/images/create", fromImage=name, tag="latest", headers=headers)
    assert (reply.status, "error" in reply.lines[-1]) == (200, False)


def test_pushed_manifest_is_laid_out_as_dockers(docker, registry, local):
    docker("tag", local.id, name := f"{registry.address}/{settings.unique()}")
    config = local.configuration
    manifest = {
        "schemaVersion": 2,
        "mediaType": DOCKER_TYPES["manifest"],
        "config": {"mediaType": DOCKER_TYPES["config"], "size": config.size, "digest": local.id},
        "layers": [],
    }
    assert images.digest_of(json.dumps(manifest, indent=3).encode()) in docker("push", name)


def test_host_without_a_certificate_store_uses_plain_http(registry, scratch, local):
    daemon = Daemon()
    daemon.environment |= {"SSL_CERT_FILE": "/dev/null", "SSL_CERT_DIR": str(scratch)}
    daemon.start()
    with closing(daemon):
        name = registry.publish(local)
        assert "Downloaded newer image" in daemon.docker("pull", "--all-tags", name)
        assert "latest: digest:" in daemon.docker("push", name)


def test_manifest_may_have_null_for_its_layers(docker, registry, new_proxy, local):
    def rule(exchange):
        if exchange.fetches("manifests/latest"):
            # Go writes null for a list to which nothing was added.
            exchange.respond(200, json.loads(exchange.body) | {"layers": None})

    assert "Digest:" in docker("pull", new_proxy(rule).name_for(registry.publish(local)))


def test_registry_may_be_an_ipv6_address(api, local):
    name = f"[::1]:5000/{settings.unique()}:v1"
    assert api.post(f"/images/{local.id}/tag", repo=name).status == 201
    assert name in api.get(f"/images/{local.id}/json").json["RepoTags"]
