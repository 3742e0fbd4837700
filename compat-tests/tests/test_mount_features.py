"""Unnamed files, overlayfs and owners: what programs expect of a whole file system."""

import os
import stat

import pytest

from harness import actors, images, mounts

UNPACKER = "-u1234:5678"


@pytest.fixture(scope="module")
def sharers(module_docker, module_volume, watchers_image):
    bind = mounts.tree()
    with actors.sharers(module_docker, watchers_image, module_volume, bind, "--privileged") as made:
        yield made


@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_unnamed_file_can_be_written_and_later_named(sharers, mount):
    guest = sharers.guest
    sharers.enter(mount)
    descriptor = guest.open(".", os.O_TMPFILE | os.O_RDWR, 0o640)
    guest.write_at(descriptor, "kept")
    assert (guest.listdir("."), sharers.host.listdir(".")) == ([], [])
    assert guest.status(descriptor, "st_nlink") == 0
    guest.link_descriptor(descriptor, "named")
    for actor in (guest, sharers.peer, sharers.host):
        expected = {"mode": "-rw-r-----", "size": 4, "links": 1, "content": "kept"}
        assert (actor.listdir("."), actor.describe("named", False)) == (["named"], expected)


def test_unnamed_file_that_is_exclusive_cannot_be_named(sharers):
    sharers.enter("volume")
    descriptor = sharers.guest.open(".", os.O_TMPFILE | os.O_RDWR | os.O_EXCL, 0o600)
    with pytest.raises(FileNotFoundError):
        sharers.guest.link_descriptor(descriptor, "named")


@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_rename_can_leave_a_whiteout(sharers, mount):
    sharers.enter(mount, {"file": "moved"})
    sharers.guest.rename2("file", "new", "RENAME_WHITEOUT")
    for actor in (sharers.guest, sharers.peer):
        assert stat.S_ISCHR(actor.status("file", "st_mode"))
        assert (actor.status("file", "st_rdev"), actor.get("new")) == (0, "moved")


@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_running_program_cannot_be_truncated(sharers, mount):
    guest = sharers.guest
    place = f"-w/{mount}/{sharers.enter(mount)}"
    start = """cp /bin/busybox sleep; ./sleep 600 >/dev/null 2>&1 &
        until [ /proc/$!/exe -ef sleep ]; do sleep 0.05; done; echo $!"""
    pid = guest.container.sh(start, place)
    for access in (os.O_RDONLY, os.O_WRONLY):
        with pytest.raises(OSError, match="Text file busy"):
            guest.open("sleep", access | os.O_TRUNC)
    guest.container.sh(f"cmp /bin/busybox sleep && kill {pid}", place)


def test_overlay_keeps_its_upper_layer_on_a_volume(sharers):
    container = sharers.guest.container
    place = f"-w/volume/{sharers.enter('volume', {'upper/': '', 'work/': ''})}"
    lower = ("edited", "deleted", "renamed", "replaced/old", "kept/inner")
    sharers.guest.make({"/merged/": "", **{f"/lower/{path}": "lower\n" for path in lower}})
    mount = "mount -t overlay -o lowerdir=/lower,upperdir=upper,workdir=work overlay /merged"
    change = """cd /merged; echo upper >>edited; chown 12:34 edited; rm deleted; mv renamed moved
        rm -r replaced; mkdir replaced; echo new >replaced/new; ln -s edited link"""
    survey = "cd /merged; find . | sort; cat link moved; stat -c %u:%g edited; cd /; umount /merged"
    expected = [
        *(".", "./edited", "./kept", "./kept/inner", "./link", "./moved"),
        *("./replaced", "./replaced/new", "lower", "upper", "lower", "12:34"),
    ]
    assert container.sh(f"set -e; {mount}; {change}; {survey}", place).split() == expected
    assert container.sh(f"set -e; {mount}; {survey}", place).split() == expected


def test_whoever_unpacks_a_link_owns_it_for_good(docker, new_volume):
    options = (f"-v{mounts.tree()}:/bind", f"-v{new_volume()}:/volume")
    first, second = docker.idle(*options), docker.idle("--user=alice", *options)
    first.sh("mkdir -m 777 /bind/open /volume/open")
    archive = images.tar(images.file("file", "text"), images.symlink("link", "file"))
    for place in ("/bind/open", "/volume/open"):
        docker("exec", "-i", UNPACKER, first.id, "tar", "-xC", place, stdin=archive)
    paths = "/bind/open/link /volume/open/link /bind/open/file /volume/open/file"
    # Only its owner can set the time of a link.
    first.sh(f"touch -h -d @1500000000 {paths}", UNPACKER)
    survey, expected = f"stat -c '%u:%g %Y' {paths}", ["1234:5678 1500000000"] * 4
    assert first.sh(survey).splitlines() == expected
    assert second.sh(survey).splitlines() == expected
    docker("restart", first.id)
    assert first.sh(survey).splitlines() == expected


def test_process_with_the_host_users_uid_owns_that_users_files(docker):
    """A dev container starts as one user, and runs the developer's commands as another."""
    project = mounts.tree({"file": "old"})
    uid, gid = mounts.OWNER
    container = docker.idle(f"--user={0 if uid else 1234}", f"-v{project}:/project")
    # The main user looks first, so that the guest has cached the files as that user sees them.
    container.sh("stat /project /project/file")
    script = "set -e; stat -c %u . file; echo edited >file; chmod 600 file; mkdir made"
    assert container.sh(script, f"-u{uid}:{gid}", "-w/project").split() == [str(uid)] * 2
    assert (project / "file").read_text() == "edited\n"
    assert stat.S_IMODE((project / "file").stat().st_mode) == 0o600
    assert "Permission denied" in container.try_sh("cat /project/file", "-u4321").err
