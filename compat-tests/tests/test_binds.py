"""Host directories and files in a container."""

import fcntl
import os
import shutil
import stat
import struct
from pathlib import Path

import pytest

from harness import mounts
from harness.waiting import read_until

# From linux/fs.h and linux/fiemap.h.
FS_IOC_FIEMAP = 0xC020660B
FIEMAP_EXTENT_DELALLOC = 4
FIEMAP_HEADER_SIZE, FIEMAP_EXTENT_SIZE = 32, 56


@pytest.fixture(scope="module")
def top():
    """The host directory that holds every bind's source."""
    root = mounts.tree(
        {
            "work/alice/": "",
            "readonly/file": "fixed",
            "readonly/hole/": "",
            "hole/": "",
            "outer/": "",
            "middle/name": "middle",
            "inner/name": "inner",
            "files/single": "single",
            "files/fixed": "fixed",
            "files/hosts": "192.0.2.7 bound\n",
            "files/beside": "beside",
            "odd, name é/name": "odd",
        }
    )
    (root / "alias").symlink_to("inner")
    shutil.copy("/bin/busybox", root / "readonly/echo")
    return root


@pytest.fixture(scope="module")
def work(top):
    return top / "work"


@pytest.fixture(scope="module")
def container(module_docker, module_volume, files_image, top):
    """A container with every kind of bind that the tests look at."""
    return module_docker.idle(
        f"-v{top}/work:/work",
        f"-v{top}/work:/mirror",
        f"-v{top}/hole:/readonly/hole",
        f"-v{top}/readonly:/readonly:ro",
        f"--mount=type=bind,src={top}/inner,dst=/nest/volume/middle/inner,readonly",
        f"-v{top}/files/single:/nest/volume/single",
        f"-v{top}/middle:/nest/volume/middle",
        "--mount=type=tmpfs,dst=/nest/memory,tmpfs-size=1m,tmpfs-mode=750",
        f"-v{top}/inner:/nest/memory/inner",
        f"-v{top}/outer:/nest",
        f"-v{module_volume()}:/nest/volume",
        f"-v{top}/files/single:/new/place/single:z",
        f"-v{top}/files/fixed:/etc/group:ro",
        f"-v{top}/files/hosts:/etc/hosts",
        f"-v{top}/alias:/var/run/linked:cached",
        f"-v{top}/odd, name é:/odd, too",
        f"-v{top}/absent/deep:/made",
        image=files_image,
    )


@pytest.fixture(scope="module")
def foreign():
    """A file that belongs to neither the engine's user nor the container's."""
    if os.geteuid() != 0:
        return Path("/bin/busybox")
    path = mounts.tree({"foreign": ""}) / "foreign"
    os.chown(path, 1234, 5678)
    return path


@pytest.fixture(scope="module")
def alice(module_docker, files_image, work, foreign):
    """A container that runs as an ordinary user, with the same /work."""
    options = (f"-v{work}:/work", f"-v{foreign}:/foreign:ro", "--read-only", "-w/work/alice")
    return module_docker.idle("--user=alice", *options, image=files_image)


def awaits_the_disk(path):
    """Returns whether part of the file is only in the host's page cache, as far as FIEMAP shows."""
    count = 64
    header = struct.pack("QQ4I", 0, 1 << 40, 0, 0, count, 0)
    request = bytearray(header + bytes(FIEMAP_EXTENT_SIZE * count))
    with path.open() as file:
        try:
            fcntl.ioctl(file, FS_IOC_FIEMAP, request)
        except OSError:
            return False
    return any(
        flags & FIEMAP_EXTENT_DELALLOC
        for (flags,) in struct.iter_unpack("40xI12x", request[FIEMAP_HEADER_SIZE:])
    )


def test_host_and_container_see_each_others_changes_at_once(container, work):
    note = work / "note"
    assert container.try_sh("cat /work/note").code == 1
    container.sh("echo first >/work/note")
    assert note.read_text() == "first\n"
    for text in ("one", "two", "much longer", "x"):
        note.write_text(text)
        assert container.sh("cat /work/note") == text
    (work / "draft").write_text("replaced")
    (work / "draft").rename(note)
    assert container.sh("cat /work/note") == "replaced"
    note.unlink()
    note.mkdir()
    assert container.sh("stat -c %F /work/note; rmdir /work/note") == "directory"
    assert not note.exists()


def test_open_file_shows_what_the_host_writes(container, work):
    (work / "followed").write_text("one\n")
    # This uses dd, because cat calls sendfile, which trusts the size that the guest has cached.
    script = "exec 3</work/followed; dd <&3; read go; dd <&3"
    with container.docker.spawn("exec", "-i", container.id, "sh", "-c", script) as reader:
        read_until(reader.stdout.fileno(), b"one\n")
        with (work / "followed").open("a") as file:
            file.write("two\n")
        assert reader.communicate(b"\n")[0] == b"two\n"


def test_two_binds_of_one_directory_agree(container):
    script = "for n in 1 2; do echo $n >/work/twice; cat /mirror/twice; done"
    assert container.sh(script).split() == ["1", "2"]


def test_large_file_arrives_intact_both_ways(container, work):
    data = os.urandom((8 << 20) + 13)
    (work / "large").write_bytes(data)
    container.sh("dd if=/work/large of=/work/copy bs=3M; truncate -s 5000000000 /work/sparse")
    assert (work / "copy").read_bytes() == data
    assert (work / "sparse").stat().st_size == 5_000_000_000


def test_fsync_leaves_nothing_waiting_for_the_disk(container, work):
    container.sh("dd if=/dev/zero of=/work/synced bs=64k count=4 conv=fsync; sync /work")
    assert (work / "synced").read_bytes() == bytes(256 << 10)
    assert not awaits_the_disk(work / "synced")


def test_links_modes_and_times_are_real_on_the_host(container, work):
    container.sh(
        """set -e; umask 027; mkdir real; cd real; touch script; ln script twin; chmod 751 script
        ln -s ../elsewhere link; touch -d @1500000000 script; touch "$(printf 'a\\377\\nb')" """,
        "-w/work",
    )
    real = work / "real"
    script = (real / "script").stat()
    assert (stat.S_IMODE(script.st_mode), script.st_mtime) == (0o751, 1_500_000_000)
    assert stat.S_IMODE(real.stat().st_mode) == 0o750
    assert (real / "twin").samefile(real / "script")
    assert os.readlink(real / "link") == "../elsewhere"
    assert b"a\xff\nb" in os.listdir(bytes(real))
    (real / "back").symlink_to("/etc/passwd")
    (real / "script").chmod(0o600)
    assert container.sh("stat -c %a script; grep -c alice back", "-w/work/real") == "600\n1"


def test_free_space_is_the_hosts(container, work):
    blocks, size = map(int, container.sh("stat -f -c '%b %S' /work").split())
    host = os.statvfs(work)
    assert blocks * size == host.f_blocks * host.f_frsize


def test_read_only_bind_runs_programs_and_may_hold_a_writable_one(container, top):
    assert container.sh("/readonly/echo ran") == "ran"
    for path in ("/readonly/file", "/readonly/new", "/etc/group", "/nest/volume/middle/inner/new"):
        assert "Read-only file system" in container.try_sh(f"echo >{path}").err
    container.sh("touch /readonly/hole/new")
    assert (top / "hole/new").exists()


def test_mounts_nest_whatever_their_order(container):
    paths = ("volume/middle/name", "volume/middle/inner/name", "volume/single", "memory/inner/name")
    seen = [container.sh(f"cat /nest/{path}") for path in paths]
    assert seen == ["middle", "inner", "single", "inner"]


def test_tmpfs_mount_has_its_size_and_mode(container):
    assert (
        container.sh("stat -f -c '%T %b' /nest/memory; stat -c %a /nest/memory") == "tmpfs 256\n750"
    )


def test_single_file_is_shared_and_shows_nothing_beside_it(container, top):
    assert container.sh("ls -A /new/place") == "single"
    assert container.sh("cat /etc/hosts; echo added >>/etc/hosts") == "192.0.2.7 bound"
    assert (top / "files/hosts").read_text() == "192.0.2.7 bound\nadded\n"
    (top / "files/hosts").write_text("rewritten")
    assert container.sh("cat /etc/hosts") == "rewritten"
    assert "busy" in container.try_sh("rm /new/place/single").err


def test_links_in_source_and_target_are_followed(container):
    assert container.sh("cat /run/linked/name") == "inner"


def test_paths_may_hold_commas_and_spaces(container):
    assert container.sh("cat '/odd, too/name'") == "odd"


def test_missing_source_is_made_as_a_directory(container, top):
    container.sh("touch /made/file")
    assert (top / "absent/deep/file").is_file()


@pytest.mark.parametrize(("kind", "lock"), [("flock", fcntl.flock), ("fcntl", fcntl.lockf)])
def test_lock_holds_against_the_host(container, work, kind, lock):
    with mounts.lock_holder(container, kind, f"/work/{kind}") as holding:
        mounts.await_lock(holding)
        with (work / kind).open("w") as file, pytest.raises(BlockingIOError):
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with (work / kind).open("w") as file:
        lock(file, fcntl.LOCK_EX)
        assert container.sh(f"fileprobe try {kind} /work/{kind}") == "held"
    assert container.sh(f"fileprobe try {kind} /work/{kind}") == "free"


def test_other_users_files_keep_their_ids(alice, foreign):
    assert alice.sh("stat -c %u:%g /foreign") == f"{foreign.stat().st_uid}:{foreign.stat().st_gid}"


@pytest.mark.ours
def test_what_the_user_owns_is_the_containers_users(alice, container, work):
    (work / "private").write_text("mine")
    (work / "private").chmod(0o600)
    os.chown(work / "private", *mounts.OWNER)
    assert alice.sh("stat -c %u:%g /work/private; echo ' too' >>/work/private") == "1000:1000"
    assert container.sh("stat -c %u:%g /work/private; cat /work/private") == "0:0\nmine too"


@pytest.mark.ours
def test_what_any_guest_user_writes_is_the_users_on_the_host(alice, container, work):
    alice.sh("mkdir made; touch made/file; ln -s file made/link")
    container.sh("touch /work/alice/made/given; chown 12:34 /work/alice/made/given")
    assert alice.sh("stat -c %u:%g made/file made/given").split() == ["1000:1000", "12:34"]
    made = [work / "alice/made", *(work / "alice/made").iterdir()]
    assert [(path.lstat().st_uid, path.lstat().st_gid) for path in made] == [mounts.OWNER] * 4


def test_source_is_looked_up_again_at_each_start(docker):
    source = mounts.tree({"setting": "old"})
    option = f"--mount=type=bind,src={source}/setting,dst=/setting"
    container = docker.create(option, "busybox", "cat", "/setting")
    (source / "setting").unlink()
    failed = docker.attempt("start", container.id)
    assert (failed.code, f"{source}/setting" in failed.err) == (1, True), failed.err
    (source / "setting").write_text("new")
    assert docker("start", "--attach", container.id) == "new"


def test_directory_cannot_cover_a_file(docker):
    result = docker.attempt("run", f"-v{mounts.tree()}:/etc/passwd", "busybox", "true")
    assert (result.code >= 125, "not a directory" in result.err) == (True, True), result.err


def test_mounts_return_after_a_restart_by_policy(docker):
    source = mounts.tree()
    script = "echo run >>/m/runs; [ $(wc -l </m/runs) = 2 ] && echo done"
    options = ("--restart=on-failure", f"-v{source}:/m")
    docker.start(*options, "busybox", "sh", "-c", script).await_log("done")
    assert (source / "runs").read_text() == "run\nrun\n"
