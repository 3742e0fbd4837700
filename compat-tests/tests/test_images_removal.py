"""Images' parents and history, Docker's rules for removing them, and the collection of layers."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import archives, images, settings


def exists(api, image):
    return api.get(f"/images/{image.id}/json").status == 200


def deleted(reply):
    """Returns the ids that the response to a removal or a prune says were deleted."""
    return [entry["Deleted"] for entry in reply or [] if "Deleted" in entry]


@pytest.fixture
def label():
    return settings.unique("label")


@pytest.fixture
def family(docker, label):
    """Loads a chain of images, each the parent of the next, as a build leaves them."""

    def load(*names):
        steps = [{"created": "2020-09-13T12:26:40Z", "created_by": settings.unique()}]
        chain = []
        for _ in names:
            chain.append(replace(images.busybox(Labels={label: ""}), history=steps))
            steps = [*steps, {**steps[0], "created_by": f"step {len(steps)}", "empty_layer": True}]
        docker("load", stdin=archives.classic(*zip(chain, names, strict=True), chained=True))
        return chain

    return load


@pytest.fixture
def prune(api, label):
    def call(**filters):
        return api.post("/images/prune", filters={"label": [label], **filters}).json

    return call


def test_intermediate_images_show_in_history_and_only_with_all(docker, api, family, label):
    base, middle, top = family([f"{label}:base"], [], [f"{label}:top"])

    def listed(*options):
        return set(docker("images", "-q", "--no-trunc", f"-flabel={label}", *options).split())

    assert (listed(), listed("-a")) == ({base.id, top.id}, {base.id, middle.id, top.id})
    assert listed("-a", "-fdangling=true") == set()
    assert api.get(f"/images/{top.id}/json").json["Parent"] == middle.id
    history = api.get(f"/images/{label}:top/history").json
    assert [(step["Id"], step["Tags"], step["Size"] > 0) for step in history] == [
        (top.id, [f"{label}:top"], False),
        (middle.id, None, False),
        (base.id, [f"{label}:base"], True),
    ]
    assert (history[0]["CreatedBy"], history[0]["Created"]) == ("step 2", images.MTIME)


def test_unnamed_parents_go_with_their_child_and_never_before(docker, api, family, label):
    named, unnamed, kept, top = family([f"{label}:base"], [], [f"{label}:kept"], [f"{label}:top"])
    assert "dependent child images" in docker.attempt("rmi", "-f", unnamed.id).err
    assert docker("rmi", f"{label}:kept") == f"Untagged: {label}:kept"
    reply = api.call("DELETE", f"/images/{label}:top").json
    assert deleted(reply)[:3] == [top.id, kept.id, unnamed.id]
    assert exists(api, named)


def test_no_prune_leaves_the_parent_dangling_and_without_history_ids(docker, api, family, label):
    _, parent, child = family([], [], [f"{label}:top"])
    saved = docker.attempt("save", child.id).stdout
    docker("rmi", "--no-prune", child.id)
    assert docker("images", "-q", "--no-trunc", f"-flabel={label}", "-fdangling=true") == parent.id
    docker("load", stdin=saved)
    identities = [step["Id"] for step in api.get(f"/images/{child.id}/history").json]
    assert identities == [child.id, "<missing>", "<missing>"]


def test_id_with_several_names_or_a_container_must_be_forced(docker, api, family, label):
    (tagged,), (used,) = family([f"{label}:a", f"{label}:b"]), family([f"{label}:used"])
    container = docker.create(used.id)
    assert "referenced in multiple repositories" in docker.attempt("rmi", tagged.id).err
    assert "being used by stopped container" in docker.attempt("rmi", used.id).err
    assert "must force" in docker.attempt("rmi", f"{label}:used").err
    docker("rmi", "-f", tagged.id, used.id)
    assert (exists(api, tagged), exists(api, used), container.exists()) == (False, False, True)


def test_image_of_a_running_container_can_only_lose_its_name(docker, api, family, label):
    (image,) = family([f"{label}:latest"])
    docker.idle(image=label)
    assert "cannot be forced" in docker.attempt("rmi", "-f", image.id).err
    assert (docker("rmi", "-f", label), exists(api, image)) == (f"Untagged: {label}:latest", True)


def test_prune_takes_dangling_images_or_all_unused_ones(docker, api, family, label, prune):
    base, middle, dangling = family([f"{label}:base"], [], [])
    used_parent, used = family([], [])
    docker.create(used.id)
    assert deleted(prune(until=["2020-01-01"])["ImagesDeleted"]) == []
    assert deleted(prune(**{"label!": [label]})["ImagesDeleted"]) == []
    assert deleted(prune()["ImagesDeleted"])[:2] == [dangling.id, middle.id]
    everything = prune(dangling=["false"])["ImagesDeleted"]
    assert everything[:2] == [{"Untagged": f"{label}:base"}, {"Deleted": base.id}]
    assert (exists(api, used_parent), exists(api, used)) == (True, True)
    assert api.post("/images/prune", filters={"colour": ["red"]}).status == 400


@pytest.mark.slow
@pytest.mark.ours
def test_collection_spares_a_running_pull_and_later_takes_all_of_it(
    new_daemon, new_proxy, registry
):
    daemon = new_daemon()
    docker, old = daemon.docker, images.Image([images.busybox_layer()])
    new = images.busybox(images.novel_layer(), images.layer(images.file("last", "arrived")))
    waiting, released = threading.Event(), threading.Event()

    def hold_last_layer(exchange):
        if exchange.fetches(new.layers[-1].blob.digest):
            waiting.set()
            released.wait(settings.TIMEOUT)

    name = new_proxy(hold_last_layer).name_for(registry.publish(new))
    docker("load", stdin=archives.classic((old, [])))
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(docker, "pull", name)
        assert waiting.wait(settings.TIMEOUT)
        pruned = docker.api.post("/images/prune").json
        released.set()
        pull.result()
    assert (deleted(pruned["ImagesDeleted"]), pruned["SpaceReclaimed"]) == ([old.id], 0)
    assert docker("run", "--rm", name, "cat", "/last") == "arrived"

    pruned = docker.api.post("/images/prune", filters={"dangling": ["false"]}).json
    assert pruned["SpaceReclaimed"] > images.busybox_layer().blob.size
    # What is left is the empty file system under every image.
    assert (len(daemon.files("blobs")), len(daemon.files("roots"))) == (0, 1)
