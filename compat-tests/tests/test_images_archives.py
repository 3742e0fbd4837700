"""Images that come and go as tars: save, load and import."""

import bz2
import gzip
import json
import lzma
import subprocess
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import archives, images, settings
from harness.network import OUTSIDE

COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: subprocess.check_output(["zstd", "-c"], input=data),
}


def variant(**fields):
    """Returns a new image whose layer the engine already has, so that nothing is unpacked."""
    return replace(images.busybox(Cmd=[settings.unique()]), **fields)


def details(api, name):
    return api.get(f"/images/{name}/json").json


def save(docker, *names):
    result = docker.attempt("save", *names)
    assert result.code == 0, result.err
    return result.stdout


def contents(archive):
    """Returns the content of each regular file of a tar, by path."""
    return {name: data for name, (info, data) in images.untar(archive).items() if info.isreg()}


def test_saved_image_is_both_layouts_and_comes_back_with_its_id_and_files(docker, api):
    twice = images.layer(images.file("greeting", "hello"), images.file(settings.unique()))
    image, name = images.busybox(twice, images.novel_layer(), twice), settings.unique()
    lines = api.post("/images/load", archives.classic((image, [f"{name}:v1"])), quiet=0).lines
    assert (lines[0]["status"], lines[-1]) == (
        "Loading layer",
        {"stream": f"Loaded image: {name}:v1\n"},
    )
    saved = save(docker, f"{name}:v1")

    files, diff_ids = contents(saved), [layer.diff_id for layer in image.layers]
    blobs = {f"sha256:{path[13:]}": data for path, data in files.items() if "blobs/" in path}
    assert all(images.digest_of(data) == digest for digest, data in blobs.items())
    (listing,), (entry,) = (
        json.loads(files["manifest.json"]),
        json.loads(files["index.json"])["manifests"],
    )
    assert (listing["RepoTags"], images.digest_of(files[listing["Config"]])) == (
        [f"{name}:v1"],
        image.id,
    )
    assert [images.digest_of(files[path]) for path in listing["Layers"]] == diff_ids
    assert entry["annotations"]["io.containerd.image.name"] == f"docker.io/library/{name}:v1"
    manifest = json.loads(blobs[entry["digest"]])
    assert manifest["config"]["digest"] == image.id
    assert {(layer["digest"], layer["size"]) for layer in manifest["layers"]} == {
        (diff_id, len(blobs[diff_id])) for diff_id in diff_ids
    }

    docker("rmi", f"{name}:v1")
    assert api.post("/images/load", saved).lines == lines[-1:]
    assert details(api, f"{name}:v1")["Id"] == image.id
    assert docker("run", "--rm", f"{name}:v1", "cat", "/greeting") == "hello"


def test_repository_is_saved_with_all_its_tags_and_an_id_with_none(docker, api):
    name, first, second = settings.unique(), variant(), variant()
    tagged = [(first, [f"{name}:a", f"{name}:b", f"{name}-other:a"]), (second, [f"{name}:c"])]
    docker("load", stdin=archives.classic(*tagged))
    listings = json.loads(contents(save(docker, name, f"{name}:a"))["manifest.json"])
    assert sorted(sorted(listing["RepoTags"]) for listing in listings) == [
        [f"{name}:a", f"{name}:b"],
        [f"{name}:c"],
    ]
    assert docker("load", stdin=save(docker, first.id[7:19])) == f"Loaded image ID: {first.id}"
    assert api.get(f"/images/{name}:absent/get").status == 404


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_archive_may_be_compressed(docker, compression):
    image = variant(layers=[])
    packed = COMPRESSORS[compression](archives.classic((image, [])))
    assert docker("load", stdin=packed) == f"Loaded image ID: {image.id}"


def test_load_takes_a_name_from_the_image_that_had_it(docker, api):
    name, older, newer = f"{settings.unique()}:latest", variant(), variant()
    docker("load", stdin=archives.classic((older, [name])))
    said = docker("load", stdin=archives.classic((newer, [name])))
    assert f"renaming the old one with ID {older.id}" in said
    assert (details(api, name)["Id"], details(api, older.id)["RepoTags"]) == (newer.id, [])


@pytest.mark.ours
def test_bare_oci_layout_yields_this_platform_though_others_are_absent(docker, api):
    layout, wanted, name = archives.Layout(), variant(), f"lab.example/{settings.unique()}:v1"
    index = layout.index(
        archives.Layout().image(variant(architecture="s390x")),
        layout.image(variant(os="unknown", architecture="unknown")),
        layout.image(variant(architecture="arm64")),
        layout.image(wanted),
    )
    assert docker("load", stdin=layout.pack({name: index})) == f"Loaded image: {name}"
    assert details(api, name)["Id"] == wanted.id


@pytest.mark.ours
def test_bad_archive_is_an_error_in_the_stream_and_leaves_nothing(api, daemon):
    image, name = images.novel(8192), f"{settings.unique()}:latest"
    forged = replace(image, layers=[replace(images.novel_layer(), diff_id=image.layers[0].diff_id)])
    bad = {
        "junk": b"not a tar" * 1_000_000,
        "cut short": archives.classic((image, [name]))[:4096],
        "other layer": archives.classic((forged, [name])),
        "bad name": archives.classic((variant(), ["UPPER:case"])),
        "other system": archives.classic((variant(os="windows"), [name])),
        "bad index": images.tar(images.file("manifest.json", "{")),
    }
    blobs = daemon.files("blobs")
    for what, archive in bad.items():
        reply = api.post("/images/load", archive)
        assert (reply.status, "errorDetail" in reply.lines[-1]) == (200, True), what
        assert api.get(f"/images/{name}/json").status == 404, what
    assert daemon.files("blobs") <= blobs
    assert not [path for path in daemon.files("partial") if path.parent.name == "partial"]


@pytest.fixture(scope="module")
def root_tar():
    return gzip.decompress(images.busybox_layer().blob.content)


def test_import_applies_changes_and_the_image_runs(docker, api, root_tar):
    name = settings.unique()
    changes = [
        '--change=CMD ["sh", "-c", "echo $WORD $PWD"]',
        "--change=ENV WORD=hi",
        "-cWORKDIR /tmp",
    ]
    packed = lzma.compress(root_tar, preset=0)
    identity = docker("import", *changes, "--message=why", "-", f"{name}:v1", stdin=packed)
    found = details(api, f"{name}:v1")
    assert (found["Id"], found["Comment"]) == (identity, "why")
    assert found["RootFS"]["Layers"] == [images.digest_of(root_tar)]
    assert [step["Comment"] for step in api.get(f"/images/{identity}/history").json] == ["why"]
    assert docker("run", "--rm", identity) == "hi /tmp"


def test_import_downloads_from_a_url(docker, api, scratch):
    layer = images.busybox_layer()
    (scratch / "root.tgz").write_bytes(layer.blob.content)
    handler = partial(SimpleHTTPRequestHandler, directory=scratch)
    with ThreadingHTTPServer((OUTSIDE, 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://{OUTSIDE}:{server.server_port}/root.tgz"
        imported = docker.attempt("import", "--platform=linux/arm64", url)
        absent = docker.attempt("import", f"{url}.absent")
        server.shutdown()
    assert (imported.code, "404" in absent.err) == (0, True)
    found = details(api, imported.out.split()[-1])
    assert (found["Comment"], found["Architecture"]) == (f"Imported from {url}", "arm64")
    assert (found["RootFS"]["Layers"], found["RepoTags"]) == ([layer.diff_id], [])


def test_bad_import_is_refused_and_makes_no_image(docker, api):
    name, before = settings.unique(), api.get("/info").json["Images"]
    assert (
        "RUN" in docker.attempt("import", "-cRUN true", "-", name, stdin=images.tar()).err.upper()
    )
    assert "tar" in docker.attempt("import", "-", name, stdin=b"not a tar" * 200).err
    assert api.post("/images/create", images.tar(), fromSrc="-", repo="UPPER").status == 400
    assert api.get("/info").json["Images"] == before
