"""Images from containers."""

import pytest

from harness import building, images, settings

CHANGES = """
rm /bin/vi; rm -r /home; mkdir -p /home/bob; rm -r /var; echo flat >/var; chmod 700 /run
echo new >/added; ln /added /twin; chown 5:6 /added; chmod 4755 /added; mkfifo /fifo
touch "/$(printf 'caf\\351')"; echo 192.0.2.9 edited >>/etc/hosts
"""


@pytest.fixture(scope="module")
def source(module_docker):
    """A running container in which CHANGES has run."""
    container = module_docker.idle("--env=KEPT=1", "--env=REPLACED=1", "--workdir=/tmp")
    container.sh(CHANGES)
    return container


@pytest.fixture(scope="module")
def committed(module_docker, source):
    """The name of the image that was committed from `source`."""
    name = settings.unique("committed")
    changes = ["--change=ENV REPLACED=2", "--change=EXPOSE 80", '--change=CMD ["cat", "/twin"]']
    module_docker(
        "commit", "--author=the tests", "--message=why", *changes, source.id, f"{name}:v1"
    )
    return f"{name}:v1"


def test_image_has_the_containers_files(docker, committed):
    tree = building.files(docker, committed)
    added, content = tree["added"]
    assert (content, added.mode, added.uid, tree["twin"][0].linkname) == (
        b"new\n",
        0o4755,
        5,
        "added",
    )
    assert [path in tree for path in ("bin/vi", "home/alice", "home/bob")] == [False, False, True]
    assert (tree["var"][1], tree["run"][0].mode, tree["fifo"][0].isfifo()) == (
        b"flat\n",
        0o700,
        True,
    )
    assert "caf\udce9" in tree


def test_layer_holds_only_the_changes_and_none_of_the_engines_files(docker, committed):
    archive = images.untar(docker.api.get(f"/images/{committed}/get").body)
    diff_id = building.inspect(docker, committed)["RootFS"]["Layers"][-1]
    names = images.untar(archive[f"blobs/sha256/{diff_id[7:]}"][1])
    tops = {name.split("/")[0] for name in names}
    assert tops == {"added", "bin", "caf\udce9", "fifo", "home", "run", "twin", "var"}
    assert [name for name in names if name.startswith("bin/")] == ["bin/.wh.vi"]


def test_configuration_is_the_containers_with_the_changes(docker, source, committed):
    image = building.inspect(docker, committed)
    config = image["Config"]
    assert (image["Author"], image["Comment"], image["Parent"]) == (
        "the tests",
        "why",
        source.inspect()["Image"],
    )
    assert sorted(config["Env"]) == ["KEPT=1", "REPLACED=2"]
    assert (config["Cmd"], config["WorkingDir"], config["ExposedPorts"]) == (
        ["cat", "/twin"],
        "/tmp",
        {"80/tcp": {}},
    )


@pytest.mark.usefixtures("committed")
def test_container_is_paused_meanwhile_and_then_runs_on(source):
    actions = [event["Action"] for event in source.events()]
    assert {"pause", "commit", "unpause"} <= {*actions}
    assert source.sh("cat /added") == "new"


def test_container_that_changed_nothing_adds_no_layer(docker):
    container = docker.create("busybox", "true")
    reply = docker.api.post("/commit", {"User": "alice"}, container=container.id)
    image = building.inspect(docker, reply.json["Id"])
    assert (reply.status, len(image["RootFS"]["Layers"])) == (201, 1)
    assert (image["Config"]["User"], image["Config"]["Cmd"]) == ("alice", ["true"])


def test_bad_request_is_refused(api, source):
    assert api.post("/commit", container="absent").status == 404
    refused = api.post("/commit", container=source.id, changes="RUN true")
    assert (refused.status, "not a valid change command" in refused.message) == (400, True)
