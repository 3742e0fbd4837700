"""Push, login, search and the inspection of names, and the daemon's own credentials."""

import base64
import gzip
import json
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit
from urllib.request import Request, urlopen

import pytest

from harness import archives, images, settings
from harness.proxy import PASSWORD, USERNAME, basic_auth, token_auth
from harness.registry import DOCKER_TYPES

RULES = {"basic": basic_auth, "token": token_auth(anonymous=False)}


def auth_header(**credentials):
    return {"X-Registry-Auth": base64.urlsafe_b64encode(json.dumps(credentials).encode()).decode()}


def push(api, name, **credentials):
    return api.post(f"/images/{name}/push", tag="latest", headers=auth_header(**credentials)).lines


def fetch(registry, path):
    request = Request(f"{registry.url}/v2/{path}", headers={"Accept": DOCKER_TYPES["manifest"]})
    with urlopen(request, timeout=settings.TIMEOUT) as answer:
        return answer.read()


@pytest.fixture(scope="module")
def local(module_docker):
    """An image that no registry has seen, with a layer that arrived uncompressed."""
    plain = images.Layer.of(images.tar(images.file("novel", settings.unique() * 99_999)), bytes)
    image = images.Image([plain, images.novel_layer(1 << 20)], {"Cmd": ["none"]})
    module_docker("load", stdin=archives.classic((image, [f"{settings.unique()}:keep"])))
    return image


def test_pushed_image_is_whole_in_the_registry_and_is_sent_once(docker, api, registry, local):
    path = settings.unique("pushed/image")
    name = f"{registry.address}/{path}"
    docker("tag", local.id, name)
    first = push(api, name)
    body = fetch(registry, f"{path}/manifests/latest")
    digest, manifest = images.digest_of(body), json.loads(body)
    assert first[0]["status"] == f"The push refers to repository [{name}]"
    assert first[-1]["aux"] == {"Tag": "latest", "Digest": digest, "Size": len(body)}
    assert fetch(registry, f"{path}/blobs/{local.id}") == local.configuration.content
    blobs = [fetch(registry, f"{path}/blobs/{layer['digest']}") for layer in manifest["layers"]]
    assert [images.digest_of(gzip.decompress(blob)) for blob in blobs] == [
        layer.diff_id for layer in local.layers
    ]
    assert f"{name}@{digest}" in api.get(f"/images/{name}/json").json["RepoDigests"]

    again = docker("push", name)
    assert (again.count("Layer already exists"), f"latest: digest: {digest}" in again) == (2, True)
    for tag in "ab":
        docker("tag", name, f"{name}-copy:{tag}")
    copied = docker("push", "--all-tags", f"{name}-copy")
    assert (copied.count("Mounted from"), copied.count(f"digest: {digest}")) == (2, 2)


def test_pushing_an_unknown_name_says_so(docker, registry):
    assert "does not exist" in docker.attempt("push", f"{registry.address}/absent:v1").err


@pytest.mark.parametrize("scheme", RULES)
def test_login_checks_the_password_and_then_push_works(docker, new_proxy, local, scheme):
    address = new_proxy(RULES[scheme]).address
    name, login = (
        f"{address}/{settings.unique()}",
        ("login", f"-u{USERNAME}", "--password-stdin", address),
    )
    docker("tag", local.id, name)
    refused, wrong = docker.attempt("push", name), docker.attempt(*login, stdin=b"wrong")
    assert (refused.code, wrong.code, "unauthorized" in wrong.err.lower()) == (1, 1, True)
    assert "Login Succeeded" in docker(*login, stdin=PASSWORD.encode())
    assert "latest: digest:" in docker("push", name)


@pytest.mark.ours
def test_push_outlasts_a_passing_fault_but_sets_no_tag_after_a_refusal(
    docker, api, new_proxy, local
):
    faults = [(503, "UNAVAILABLE")]

    def rule(exchange):
        if exchange.method == "PUT" and "/blobs/" in exchange.path and faults:
            exchange.refuse(*faults.pop())

    proxy = new_proxy(rule)
    docker("tag", local.id, name := f"{proxy.address}/{settings.unique()}")
    lines = push(api, name)
    assert (
        "Retrying in 1 second" in [line.get("status") for line in lines],
        "aux" in lines[-1],
    ) == (True, True)

    faults, proxy = [(403, "DENIED")], new_proxy(rule)
    docker("tag", local.id, name := f"{proxy.address}/{settings.unique()}")
    assert push(api, name)[-1]["error"].startswith("denied")
    assert not [exchange for exchange in proxy.exchanges if "/manifests/" in exchange.path]


@pytest.mark.ours
def test_upload_at_another_host_gets_no_credentials(docker, api, new_proxy, local):
    storage = new_proxy()

    def rule(exchange):
        basic_auth(exchange)
        if exchange.method == "POST":
            # The registry builds the upload's URL from the Host header.
            exchange.request_headers["host"] = storage.address

    docker("tag", local.id, name := f"{new_proxy(rule).address}/{settings.unique()}")
    assert "aux" in push(api, name, username=USERNAME, password=PASSWORD)[-1]
    assert ["authorization" in put.request_headers for put in storage.exchanges] == [False] * 3


def test_distribution_gives_the_descriptor_and_platforms_without_pulling(api, registry):
    image, path = images.novel(), settings.unique()
    descriptor = registry.put_image(image, path, "v1")
    assert api.get(f"/distribution/{registry.address}/{path}:v1/json").json == {
        "Descriptor": descriptor,
        "Platforms": [{"architecture": "amd64", "os": "linux"}],
    }
    index = registry.publish_index(image, replace(image, architecture="arm64"))
    found = api.get(f"/distribution/{index}/json").json
    assert found["Descriptor"]["mediaType"] == DOCKER_TYPES["index"]
    assert [platform["architecture"] for platform in found["Platforms"]] == ["amd64", "arm64"]
    assert api.get(f"/images/{image.id}/json").status == 404
    assert api.get(f"/distribution/{registry.address}/{path}:absent/json").status >= 400


def test_search_asks_the_registry_in_the_term_and_filters_its_answer(docker, api, new_proxy):
    hits = [
        {"name": "web", "star_count": 9, "is_official": True, "description": "A server"},
        {"name": "team/web", "star_count": 2, "is_official": False, "description": None},
    ]
    queries = []

    def rule(exchange):
        if exchange.path.startswith("/v1/"):
            queries.append(parse_qs(urlsplit(exchange.path).query))
            exchange.respond(200, {"results": hits})

    term = f"{new_proxy(rule).address}/web"

    def search(*options):
        return docker("search", "--format={{.Name}}:{{.StarCount}}", *options, term).split()

    assert (search("--limit=7"), queries[-1]) == (
        ["web:9", "team/web:2"],
        {"q": ["web"], "n": ["7"]},
    )
    assert (search("-fstars=3"), search("-fis-official=false")) == (["web:9"], ["team/web:2"])
    assert api.get("/images/search", term=term, filters={"colour": ["red"]}).status == 400


@pytest.mark.ours
def test_settings_hold_credentials_for_clients_that_bring_none(
    new_daemon, new_proxy, registry, scratch
):
    private, stranger = new_proxy(RULES["token"]), new_proxy(basic_auth)
    secret, name = scratch / "password", registry.publish(images.Image([]))
    secret.write_text("expired\n")
    section = (
        f'[registries."{private.address}"]\nusername = "{USERNAME}"\npassword-file = "{secret}"'
    )
    docker = new_daemon(config=section).docker
    assert "pull access denied" in docker.attempt("pull", private.name_for(name)).err
    secret.write_text(f"{PASSWORD}\n")
    docker("pull", private.name_for(name))
    docker("push", private.name_for(name))
    assert docker.attempt("pull", stranger.name_for(name)).code == 1
    assert not [seen for seen in stranger.exchanges if "authorization" in seen.request_headers]
    assert docker.api.post("/auth", {"serveraddress": private.address}).status == 401
