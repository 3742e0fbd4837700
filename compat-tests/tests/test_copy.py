"""Copying files in and out, and diff and export."""

import base64
import gzip
import json
import os

import pytest

from harness import images, settings
from harness.images import directory, file, tar, untar

# Go's fs.ModeDir and fs.ModeSymlink, which the API uses in a file's mode.
GO_DIRECTORY, GO_SYMLINK = 1 << 31, 1 << 27
# The API documents 400, but dockerd 26 answers 500.
REFUSED = {400} if settings.IS_BULKHEAD else {400, 500}


def put(container, path, archive, **query):
    """Uploads an archive into a container, and returns the HTTP status."""
    route = f"{container.route}/archive"
    return container.docker.api.call("PUT", route, archive, path=path, **query).status


def path_stat(container, path, method="HEAD"):
    """Returns the decoded X-Docker-Container-Path-Stat header for a path."""
    reply = container.docker.api.call(method, f"{container.route}/archive", path=path)
    return json.loads(
        base64.b64decode(reply.headers["X-Docker-Container-Path-Stat"], validate=True)
    )


@pytest.fixture
def place(shared):
    """A new directory in the shared container."""
    path = f"/{settings.unique()}"
    shared.sh(f"mkdir {path}")
    return path


@pytest.fixture(scope="module")
def exited(module_docker):
    """A container that has added, changed and removed a file, and exited."""
    script = "echo result >/made; echo >>/etc/group; rm /bin/yes"
    container = module_docker.start("busybox", "sh", "-c", script)
    container.wait()
    return container


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_path_stat_describes_a_file(shared, method):
    stat = path_stat(shared, "/etc/passwd", method)
    assert (stat["name"], stat["size"], stat["mode"]) == ("passwd", len(images.PASSWD), 0o644)
    assert (stat["mtime"][:8], stat["linkTarget"]) == ("2020-09-", "")


def test_path_stat_uses_gos_mode_bits(shared):
    assert path_stat(shared, "/etc")["mode"] == GO_DIRECTORY | 0o755
    link = path_stat(shared, "/bin/sh")
    assert (link["mode"], link["linkTarget"]) == (GO_SYMLINK | 0o777, "/bin/busybox")


def test_missing_path_is_not_found(api, shared):
    for method in ("HEAD", "GET"):
        assert api.call(method, f"{shared.route}/archive", path="/absent").status == 404


def test_tree_survives_a_copy_in_and_out(docker, shared, place, scratch):
    data = os.urandom(1 << 20)
    (scratch / "tree/inner").mkdir(parents=True)
    (scratch / "tree/inner/data").write_bytes(data)
    (scratch / "tree/link").symlink_to("inner/data")
    docker("cp", f"{scratch}/tree", f"{shared.id}:{place}/renamed")
    docker("cp", f"{shared.id}:{place}/renamed", f"{scratch}/back")
    assert os.readlink(scratch / "back/link") == "inner/data"
    assert images.digest_of((scratch / "back/link").read_bytes()) == images.digest_of(data)


def test_trailing_dot_copies_a_directorys_content(docker, shared, place, scratch):
    shared.sh(f"echo hi >{place}/file")
    docker("cp", f"{shared.id}:{place}/.", str(scratch))
    assert (scratch / "file").read_text() == "hi\n"


def test_created_container_takes_and_gives_files_without_running(docker):
    container = docker.create("busybox", "cat", "/tmp/config")
    docker("cp", "-", f"{container.id}:/tmp", stdin=tar(file("config", "setting")))
    copied = docker.attempt("cp", f"{container.id}:/tmp/config", "-").stdout
    assert (untar(copied)["config"][1], container.state["Status"]) == (b"setting", "created")
    assert docker("start", "-a", container.id) == "setting"


def test_exited_container_takes_and_gives_files(docker, exited, scratch):
    assert put(exited, "/tmp", tar(file("late", "addition"))) == 200
    docker("cp", f"{exited.id}:/made", str(scratch))
    docker("cp", f"{exited.id}:/tmp/late", str(scratch))
    assert [(scratch / name).read_text() for name in ("made", "late")] == ["result\n", "addition"]


def test_diff_lists_added_changed_and_deleted_paths(docker, exited):
    changes = set(docker("diff", exited.id).splitlines())
    assert {"A /made", "C /etc", "C /etc/group", "C /bin", "D /bin/yes"} <= changes
    assert not [change for change in changes if "hosts" in change or "passwd" in change]


def test_diff_sees_a_running_containers_writes(docker, shared, place):
    assert f"A {place}" in docker("diff", shared.id).splitlines()


def test_export_gives_the_merged_file_system(docker, exited):
    entries = untar(docker.attempt("export", exited.id).stdout)
    assert (entries["made"][1], entries["bin/sh"][0].linkname) == (b"result\n", "busybox")
    assert not [name for name in entries if name == "bin/yes" or name.startswith("proc/")]


def test_put_needs_an_existing_directory(shared):
    assert put(shared, "/absent", tar(file("x"))) == 404
    assert put(shared, "/etc/passwd", tar(file("x"))) in REFUSED


def test_put_is_refused_on_a_read_only_root(docker):
    assert put(docker.create("--read-only", "busybox"), "/tmp", tar(file("x"))) in REFUSED


def test_put_takes_compressed_absolute_names_and_makes_their_parents(shared, place):
    assert put(shared, "/", gzip.compress(tar(file(f"{place}/a/b/file", "deep")))) == 200
    assert shared.sh(f"cd {place}; stat -c %a a a/b; cat a/b/file").split() == [
        "755",
        "755",
        "deep",
    ]


def test_put_keeps_modes_and_numeric_owners(shared, place):
    put(shared, place, tar(file("tool", mode=0o4751, uid=12, gid=34, uname="alice")))
    assert shared.sh(f"stat -c '%a %u %g' {place}/tool") == "4751 12 34"


def test_copy_uid_gid_gives_the_files_to_the_configured_user(docker):
    container = docker.idle("-ualice")
    assert put(container, "/tmp", tar(file("mine", uid=12, gid=34)), copyUIDGID=1) == 200
    assert container.sh("stat -c '%u %g' /tmp/mine") == "1000 1000"


def test_dot_entry_leaves_the_target_directory_alone(shared, place):
    assert put(shared, place, tar(directory(".", 0o700, uid=12), file("./x"))) == 200
    assert shared.sh(f"stat -c '%a %u' {place}; ls {place}").split() == ["755", "0", "x"]


def test_put_can_refuse_to_replace_a_directory_with_a_file(shared, place):
    assert put(shared, "/", tar(file(place[1:])), noOverwriteDirNonDir=1) >= 400
    assert shared.sh(f"stat -c %F {place}") == "directory"


def test_symlinked_directory_is_followed_inside_the_container(shared):
    assert put(shared, "/var/run", tar(file("followed", "here"))) == 200
    assert shared.sh("cat /run/followed") == "here"


def test_symlink_never_leads_to_the_host(api, shared, place, scratch):
    (scratch / "secret").write_text("host")
    shared.sh(f"ln -s {scratch} {place}/out")
    assert api.get(f"{shared.route}/archive", path=f"{place}/out/secret").status == 404
    assert put(shared, f"{place}/out", tar(file("planted"))) == 404
    assert [path.name for path in scratch.iterdir()] == ["secret"]


@pytest.mark.ours
def test_copy_sees_the_tmpfs_of_a_running_container_and_what_is_mounted_in_it(docker, scratch):
    (scratch / "bound").write_text("bound")
    options = ("--read-only", "--tmpfs=/a", "--mount=type=tmpfs,target=/a/b/c")
    container = docker.idle(*options, f"-v{scratch}/bound:/a/b/bound")
    container.sh("echo inner >/a/b/c/file")
    docker("cp", f"{container.id}:/a", f"{scratch}/out")
    found = [(scratch / "out/b" / name).read_text() for name in ("c/file", "bound")]
    assert found == ["inner\n", "bound"]
    docker("cp", f"{scratch}/bound", f"{container.id}:/a/b/c/in")
    assert container.sh("cat /a/b/c/in") == "bound"
    assert "read-only" in docker.attempt("cp", f"{scratch}/bound", f"{container.id}:/in").err
