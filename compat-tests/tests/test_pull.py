"""Pulls from a well-behaved registry, and the images that they leave."""

import base64
import json
from dataclasses import replace

import pytest

from harness import images, settings


def inspect(docker, name):
    return json.loads(docker("image", "inspect", name))[0]


def has_image(api, name):
    return api.get(f"/images/{name}/json").status == 200


@pytest.fixture(scope="module")
def known(module_docker, registry):
    """An image whose layer the engine has, so that variants of it cost no unpacking."""
    image = images.novel()
    module_docker("pull", registry.publish(image))
    return image


@pytest.fixture
def variant(known):
    """Makes a new image that has the layer of `known`."""
    return lambda **fields: replace(known, config={"Cmd": [settings.unique()]}, **fields)


@pytest.mark.smoke
def test_pull_streams_progress_and_a_second_pull_is_up_to_date(api, registry):
    image = images.novel(4 << 20)
    name = registry.publish(image)
    first, second = (api.post("/images/create", fromImage=name, tag="latest") for _ in range(2))
    assert first.headers["Transfer-Encoding"] == "chunked"
    steps = [line for line in first.lines if line.get("id") == image.layers[0].blob.digest[7:19]]
    assert (steps[0]["status"], steps[-1]["status"]) == ("Pulling fs layer", "Pull complete")
    bar = next(step for step in steps if step["status"] == "Downloading")
    assert (bar["progressDetail"]["total"], bar["progress"][0]) == (image.layers[0].blob.size, "[")
    assert first.lines[-1]["status"] == f"Status: Downloaded newer image for {name}:latest"
    assert second.lines[-1]["status"] == f"Status: Image is up to date for {name}:latest"


def test_each_chunk_of_progress_is_one_json_object(api, registry, variant):
    name = registry.publish(variant())
    stream = api.hijack("/images/create", upgrade=False, fromImage=name, tag="latest")
    chunks = []
    with stream.socket, stream.socket.makefile("rb") as body:
        while size := int(body.readline(), 16):
            chunks.append(json.loads(body.read(size + 2)))
    assert "Downloaded newer image" in chunks[-1]["status"]


def test_unknown_image_is_an_http_error(api, registry):
    assert api.post("/images/create", fromImage=f"{registry.address}/absent", tag="x").status == 404


def test_invalid_name_is_refused(api, registry):
    assert api.post("/images/create", fromImage=f"{registry.address}/UPPER", tag="x").status == 400


def test_unusable_credentials_mean_an_anonymous_pull(api, registry, known):
    name = registry.publish(known)
    for value in ("", "null", base64.b64encode(b"null").decode(), "e30=", "%%garbage"):
        headers = {"X-Registry-Auth": value}
        reply = api.post("/images/create", fromImage=name, tag="latest", headers=headers)
        assert (reply.status, "error" in reply.lines[-1]) == (200, False), value


@pytest.mark.parametrize(
    ("suffix", "tag"), [("", "v1"), (":v1", ""), ("", "{digest}"), ("@{digest}", "")]
)
def test_tag_or_digest_may_come_in_either_parameter(docker, api, registry, variant, suffix, tag):
    path = settings.unique("deep/er/name")
    digest = registry.put_image(variant(), path, "v1")["digest"]
    name = f"{registry.address}/{path}"
    suffix, tag = suffix.format(digest=digest), tag.format(digest=digest)
    assert api.post("/images/create", fromImage=name + suffix, tag=tag).status == 200
    details = inspect(docker, f"{name}@{digest}")
    assert details["RepoDigests"] == [f"{name}@{digest}"]
    assert details["RepoTags"] == ([f"{name}:v1"] if "v1" in suffix + tag else [])


def test_pull_with_no_tag_takes_every_tag(docker, api, registry, variant):
    path = settings.unique()
    (name,) = {registry.publish(variant(), path, tag) for tag in ("a", "b")}
    docker("pull", "--all-tags", name)
    assert [has_image(api, f"{name}:{tag}") for tag in "ab"] == [True, True]


def test_pull_moves_a_tag_that_changed(docker, registry, variant):
    path, newer = settings.unique(), variant()
    for image in (variant(), newer):
        name = registry.publish(image, path)
        docker("pull", name)
    assert inspect(docker, name)["Config"]["Cmd"] == newer.config["Cmd"]


def test_every_spelling_of_a_name_is_one_image(docker):
    identity = inspect(docker, "busybox")["Id"]
    names = ("library/busybox", "docker.io/library/busybox:latest", identity, identity[7:19])
    assert [inspect(docker, name)["Id"] for name in names] == [identity] * 4


@pytest.mark.parametrize("oci", [False, True], ids=["docker", "oci"])
def test_index_yields_this_platform_and_skips_attestations(docker, registry, variant, oci):
    wanted = variant(oci=oci)
    attestation = variant(oci=oci, os="unknown", architecture="unknown")
    name = registry.publish_index(attestation, variant(oci=oci, architecture="arm64"), wanted)
    docker("pull", name)
    assert inspect(docker, name)["Config"]["Cmd"] == wanted.config["Cmd"]


def test_platform_option_chooses_from_the_index(docker, registry, variant):
    name = registry.publish_index(variant(), variant(architecture="arm64"))
    docker("pull", "--platform=linux/arm64", name)
    assert inspect(docker, name)["Architecture"] == "arm64"


def test_index_without_this_platform_has_no_matching_manifest(docker, registry, variant):
    name = registry.publish_index(
        variant(architecture="s390x"), variant(os="unknown", architecture="unknown")
    )
    assert "no matching manifest" in docker.attempt("pull", name).err


def test_inspect_gives_the_images_platform_and_layers(docker):
    details = inspect(docker, "busybox")
    assert (details["Os"], details["Architecture"]) == ("linux", "amd64")
    assert details["RootFS"] == {"Type": "layers", "Layers": [images.busybox_layer().diff_id]}


def test_image_list_filters_by_reference(docker):
    assert docker("images", "--format={{.Repository}}:{{.Tag}}", "busy*") == "busybox:latest"


def test_image_is_deleted_with_its_last_tag(docker, api, registry, variant):
    name, alias = registry.publish(variant()), settings.unique()
    docker("pull", name)
    identity = inspect(docker, name)["Id"]
    docker("tag", name, alias)
    assert "Deleted" not in docker("rmi", name)
    assert inspect(docker, identity)["RepoTags"] == [f"{alias}:latest"]
    assert f"Deleted: {identity}" in docker("rmi", alias)
    assert not has_image(api, identity)


def test_image_that_a_container_uses_is_not_removed(docker, api, registry, variant):
    name = registry.publish(variant())
    docker.create(name)
    assert (api.call("DELETE", f"/images/{name}").status, has_image(api, name)) == (409, True)


def test_removing_an_unknown_image_is_not_found(api):
    reply = api.call("DELETE", "/images/absent")
    assert (reply.status, "No such image" in reply.message) == (404, True)
