"""The data root: what builds leave in it, and what may be deleted from it."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from harness import images, processes
from harness.daemon import bulkhead
from harness.waiting import until

pytestmark = pytest.mark.ours


@pytest.fixture
def own(new_daemon):
    """A daemon with busybox, for this test alone."""
    started = new_daemon()
    started.docker("pull", "busybox")
    return started


def stored(daemon):
    """Returns all the files that images take in the data root."""
    return daemon.files("blobs") | daemon.files("roots") | daemon.files("partial")


def test_images_share_the_roots_of_their_common_layers(own, hub):
    before = own.files("roots")
    own.docker("pull", hub(images.busybox(images.novel_layer())))
    assert (before <= own.files("roots"), len(own.files("roots") - before)) == (True, 1)


def test_removing_an_image_frees_its_blobs_and_root(own, hub):
    before, name = stored(own), hub(images.busybox(images.novel_layer()))
    own.docker("pull", name)
    own.docker("rmi", name)
    assert until(lambda: stored(own) == before, "the image's files to go")


@pytest.mark.parametrize(
    "entry",
    [images.file("../outside"), images.hard_link("link", "../../etc/passwd")],
    ids=["name", "hard-link"],
)
def test_path_that_escapes_is_refused_and_leaves_nothing_half_made(docker, daemon, hub, entry):
    before, name = daemon.files("roots"), hub(images.busybox(images.layer(entry)))
    assert "escapes" in docker.attempt("pull", name).err
    assert docker("images", "-q", name) == ""
    assert daemon.files("roots") <= before
    until(lambda: not daemon.files("partial"), "the partial files to go")


def test_build_that_dies_fails_the_pull_and_can_be_repeated(own, hub):
    # Enough files that the builder is still at work when it is found.
    crowded = images.layer(*(images.file(f"many/{number}") for number in range(5000)))
    before, name = own.files("roots"), hub(images.busybox(crowded))
    until(lambda: not own.runners(), "the earlier builder to end")

    def builder_with_a_layer():
        # One that is killed before it has a layer is replaced, and the pull goes on.
        with suppress(OSError):
            for pid in own.runners():
                opened = map(os.readlink, Path(f"/proc/{pid}/fd").iterdir())
                if any(path.startswith(f"{own.data}/roots/") for path in opened):
                    return pid

    with ThreadPoolExecutor() as pool:
        pulling = pool.submit(own.docker.attempt, "pull", name)
        os.kill(until(builder_with_a_layer, "a builder"), signal.SIGKILL)
        assert pulling.result().code == 1
    assert (own.files("roots"), own.docker("images", "-q", name)) == (before, "")
    until(lambda: not own.files("partial"), "the partial files to go")
    assert "Downloaded newer image" in own.docker("pull", name)


def test_deleted_roots_are_rebuilt_by_one_confined_builder_for_concurrent_starts(own):
    own.stop()
    shutil.rmtree(own.data / "roots")
    # Making a template would start more runners.
    own.config.write_text("[start]\npool-size = 0\ntemplates = false")
    own.start()
    containers = [own.docker.create("busybox", "sleep", "999") for _ in range(2)]
    seen, confined = set(), set()
    with ThreadPoolExecutor() as pool:
        starts = [pool.submit(own.docker, "start", container.id) for container in containers]

        def watch():
            seen.update(own.runners())
            confined.update(pid for pid in seen if processes.status(pid).get("Seccomp") == "2")
            return all(start.done() for start in starts)

        until(watch, "both starts")
    assert [start.result() for start in starts] == [container.id for container in containers]
    builders = seen - {container.state["Pid"] for container in containers}
    assert (len(builders), builders <= confined) == (1, True)


@pytest.mark.slow
def test_helper_for_a_stopped_container_goes_away_by_itself(own):
    container = own.docker.create("busybox")
    assert own.docker("diff", container.id) == ""
    until(lambda: not own.runners(), "the helper to end")


@pytest.mark.slow
def test_damaged_root_is_rebuilt(own, hub):
    before, text = own.files("roots"), os.urandom(16).hex()
    name = hub(images.busybox(images.layer(images.file("note", text))))
    own.docker("pull", name)
    (delta,) = own.files("roots") - before
    with delta.open("r+b") as file:
        file.seek(file.read().index(text.encode()))
        file.write(b"damaged")
    assert own.docker("run", "--rm", name, "cat", "/note") == text
    os.truncate(max(before, key=lambda path: path.stat().st_size), 1 << 20)
    assert own.docker("run", "--rm", name, "cat", "/note") == text


@pytest.mark.slow
def test_root_that_has_rotted_without_a_write_is_rebuilt_once_it_fails_to_mount(own):
    for delta in own.files("roots"):
        was = delta.stat()
        with delta.open("r+b") as file:
            file.write(bytes(was.st_size // 2))
        os.utime(delta, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert own.docker("run", "--rm", "busybox", "echo", "whole") == "whole"


def snapshot(directory):
    return {path: path.stat().st_ctime_ns for path in [directory, *directory.rglob("*")]}


def test_data_root_from_a_newer_release_is_refused_untouched(own):
    own.stop(signal.SIGKILL)
    assert (own.data / "format").read_text() == "1\n"
    (own.data / "format").write_text("3\n")
    before = snapshot(own.data)
    results = [bulkhead(verb, f"--data-root={own.data}") for verb in ("serve", "up")]
    after = snapshot(own.data)
    (own.data / "format").write_text("1\n")
    assert [(one.code, "format 3, from a newer" in one.err) for one in results] == [(1, True)] * 2
    assert after == before


def test_another_engines_data_root_is_refused_untouched(scratch):
    (scratch / "containers/theirs").mkdir(parents=True)
    before, result = snapshot(scratch), bulkhead("serve", f"--data-root={scratch}")
    assert (result.code, "is not Bulkhead's" in result.err) == (1, True)
    assert snapshot(scratch) == before


def test_volume_whose_creation_or_removal_was_cut_short_is_gone(new_daemon):
    daemon = new_daemon()
    volumes = daemon.data / "volumes"
    for name in ("kept", "leaving"):
        daemon.docker("volume", "create", name)
    daemon.stop(signal.SIGKILL)
    (volumes / "leaving").rename(volumes / ".discarded-0")
    (volumes / "arriving").mkdir()
    daemon.start()
    assert daemon.docker("volume", "ls", "-q") == "kept"
    until(lambda: os.listdir(volumes) == ["kept"], "the directories to go")
