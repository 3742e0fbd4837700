"""`bulkhead import-containerd` against a real containerd. It needs the cargo feature."""

import os
import subprocess
from dataclasses import replace
from functools import partial

import pytest

from harness import archives, images, settings
from harness.client import execute
from harness.daemon import bulkhead
from harness.waiting import until

pytestmark = pytest.mark.ours


@pytest.fixture(scope="module")
def address():
    """The socket of a containerd that keeps images and nothing else."""
    home, user = settings.user_directory(), settings.as_user()
    owner = f"uid = {user.get('user', os.getuid())}\ngid = {user.get('group', os.getgid())}"
    (home / "config.toml").write_text(f"""
        version = 2
        root = "{home}/root"
        state = "{home}/state"
        disabled_plugins = [
            "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime",
            "io.containerd.cri.v1.images",
            "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri",
            "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.overlayfs",
        ]
        [grpc]
        address = "{home}/sock"
        {owner}
        [ttrpc]
        address = "{home}/ttrpc"
        {owner}
    """)
    with subprocess.Popen(["containerd", f"--config={home}/config.toml"], **user) as process:
        until(lambda: (home / "sock").exists() or process.poll() is not None, "containerd")
        yield f"{home}/sock"
        process.kill()


@pytest.fixture
def namespace():
    return settings.unique()


@pytest.fixture
def ctr(address, namespace):
    """Runs a command of containerd's CLI that must succeed."""

    def run(*arguments, stdin=b""):
        command = ["ctr", f"--address={address}", f"--namespace={namespace}", *arguments]
        result = execute(command, {"PATH": os.environ["PATH"]}, stdin)
        assert result.code == 0, result.err

    return run


@pytest.fixture
def copy(address, namespace, daemon):
    """Runs `bulkhead import-containerd` from this test's namespace into the shared daemon."""
    options = (f"--socket={daemon.socket}", f"--address={address}", f"--namespace={namespace}")
    return partial(bulkhead, "import-containerd", *options)


def test_images_arrive_with_their_ids_and_names_and_run(docker, api, ctr, copy):
    layout, name = archives.Layout(), f"lab.example/{settings.unique()}"
    app = images.busybox(
        images.novel_layer(5 << 20), images.layer(images.file("from", "containerd"))
    )
    other = images.busybox(Cmd=[name])
    index = layout.index(layout.image(replace(other, architecture="arm64")), layout.image(app))
    archive = layout.pack({f"{name}:app": index, f"{name}:other": layout.image(other)})
    ctr("images", "import", "--no-unpack", "-", stdin=archive)
    # Kubernetes also names an image by its digest and by its id.
    ctr("images", "tag", f"{name}:app", f"{name}@{index['digest']}", app.id)

    one = copy(f"{name}:app")
    assert (one.code, one.out) == (0, f"Loaded image: {name}:app"), one.err
    assert api.get(f"/images/{other.id}/json").status == 404
    assert docker("run", "--rm", "--pull=never", f"{name}:app", "cat", "/from") == "containerd"

    assert copy().code == 0
    found = api.get(f"/images/{app.id}/json").json
    assert (found["RepoTags"], found["RepoDigests"]) == (
        [f"{name}:app"],
        [f"{name}@{index['digest']}"],
    )
    assert api.get(f"/images/{name}:other/json").json["Id"] == other.id


def test_image_whose_layer_was_discarded_is_reported_and_the_rest_are_copied(api, ctr, copy):
    layout, name = archives.Layout(), f"lab.example/{settings.unique()}"
    lost, whole = images.novel(), images.busybox(Cmd=[name])
    archive = layout.pack(
        {f"{name}:lost": layout.image(lost), f"{name}:whole": layout.image(whole)}
    )
    ctr("images", "import", "--no-unpack", "-", stdin=archive)
    ctr("content", "rm", lost.layers[0].blob.digest)
    result = copy()
    assert (result.code, result.out) == (1, f"Loaded image: {name}:whole")
    assert f"{name}:lost: containerd no longer has the blob" in result.err
    assert api.get(f"/images/{lost.id}/json").status == 404
    assert "no image docker.io/library/absent:latest" in copy("absent").err


def test_wrong_namespace_or_socket_is_named(copy, daemon, namespace, scratch):
    assert f'no images in the namespace "{namespace}"' in copy().err
    result = bulkhead(
        "import-containerd", f"--socket={daemon.socket}", f"--address={scratch}/absent"
    )
    assert (result.code, f"containerd at {scratch}/absent: No such file" in result.err) == (1, True)
