"""What containers find in volumes, and what they share through them."""

import json
import re
import signal
import tarfile
from types import SimpleNamespace

import pytest

from harness import images, mounts, programs
from harness.images import directory, file, hard_link, symlink, untar
from harness.mounts import mounts_of
from harness.waiting import until

DESCRIBE = "stat -c '%n %F %u:%g %a %h %t,%T'"
SEEDED = ("seeded", "nocopy", "occupied", "bound", "readonly", "declared", "covered")


def seed(top):
    """Returns the entries that the image has at `top`, which an empty volume is filled with."""
    return [
        directory(top, 0o750, uid=1000, gid=50),
        file(f"{top}/file", "from the image", uid=1000, gid=29, mode=0o640),
        file(f"{top}/setuid", mode=0o4755),
        hard_link(f"{top}/twin", f"{top}/setuid"),
        symlink(f"{top}/link", "file"),
        file(f"{top}/pipe", type=tarfile.FIFOTYPE, mode=0o600),
        directory(f"{top}/closed", 0o500, uid=7),
        file(f"{top}/closed/inner", "deep", mode=0o400),
    ]


@pytest.fixture(scope="module")
def image(registry):
    content = images.layer(*(entry for top in ("original", *SEEDED) for entry in seed(top)))
    declared = {"/declared": {}, "/covered": {}}
    return registry.publish(images.busybox(programs.layer("fileprobe"), content, Volumes=declared))


@pytest.fixture(scope="module")
def volumes(module_volume):
    names = ("data", "empty", "seeded", "nocopy", "occupied", "readonly", "covered", "parts")
    made = SimpleNamespace(**{name: module_volume() for name in names})
    (module_volume.directory(made.occupied) / "earlier").touch()
    parts = module_volume.directory(made.parts)
    (parts / "one/two").mkdir(parents=True)
    (parts / "one/two/inside").write_text("inside")
    (parts / "beside").write_text("beside")
    mounts.chown_to_engine_user(parts)
    return made


@pytest.fixture(scope="module")
def device():
    """A host directory that a volume binds through the local driver's `device` option."""
    return mounts.tree({"there": "on the host"})


@pytest.fixture(scope="module")
def first(module_docker, module_volume, image, volumes, device):
    """A container with every kind of volume that the tests look at."""
    bound = module_volume("-otype=none", "-oo=bind", f"-odevice={device}")
    return module_docker.idle(
        *(f"-v{getattr(volumes, name)}:/{name}" for name in ("data", "empty", "seeded")),
        *(f"-v{getattr(volumes, name)}:/{name}" for name in ("occupied", "covered")),
        f"-v{volumes.nocopy}:/nocopy:nocopy",
        f"-v{volumes.readonly}:/readonly:ro",
        f"-v{mounts.tree()}:/bound",
        f"--mount=src={volumes.parts},dst=/part,volume-subpath=one/two",
        f"--mount=src={volumes.parts},dst=/single,volume-subpath=beside",
        *(f"-v{bound}:/device", "-v/anonymous"),
        image=image,
    )


@pytest.fixture(scope="module")
def second(module_docker, files_image, first, volumes):
    """A container with all the mounts of `first`, from an image that has nothing at their paths."""
    again = f"--mount=src={volumes.data},dst=/again,readonly"
    return module_docker.idle(f"--volumes-from={first.id}", again, image=files_image)


def test_new_volume_is_empty_and_roots(first):
    assert first.sh("ls -A /empty; stat -c '%u:%g %a' /empty") == "0:0 755"


@pytest.mark.parametrize("top", ["seeded", "readonly", "declared", "covered"])
def test_empty_volume_receives_the_images_content(first, second, top):
    survey = f"{DESCRIBE} * closed/*; stat -c '%u:%g %a' .; stat -c %Y file; cat link closed/inner"
    assert second.sh(survey, f"-w/{top}") == first.sh(survey, "-w/original")


def test_nothing_is_copied_to_a_bind_an_occupied_volume_or_with_nocopy(first):
    assert first.sh("find /bound /nocopy /occupied -mindepth 1") == "/occupied/earlier"


def test_images_volumes_are_anonymous_unless_covered(first, volumes):
    found = mounts_of(first)
    for target in ("/declared", "/anonymous"):
        assert (found[target]["Type"], found[target]["RW"]) == ("volume", True)
        assert re.fullmatch("[0-9a-f]{64}", found[target]["Name"])
    assert found["/covered"]["Name"] == volumes.covered
    assert set(first.inspect()["Config"]["Volumes"]) == {"/declared", "/covered", "/anonymous"}


def test_volumes_from_passes_on_every_mount(first, second):
    ours, theirs = mounts_of(first), mounts_of(second)
    assert set(theirs) == {*ours, "/again"}
    for target, mount in ours.items():
        assert all(theirs[target].get(key) == mount.get(key) for key in ("Name", "Type", "RW"))
    assert second.sh("ls /part") == "inside"


def test_read_only_volume_refuses_writes(first, second):
    for container, target in ((first, "/readonly"), (second, "/readonly"), (second, "/again")):
        assert "Read-only file system" in container.try_sh(f"touch {target}/new").err


def test_subpath_shows_that_part_alone(first):
    assert first.sh("ls /part; cat /single").split() == ["inside", "beside"]


def test_volume_options_give_a_host_directory(first, device):
    assert first.sh("cat /device/there; echo back >/device/here") == "on the host"
    assert (device / "here").read_text() == "back\n"


def test_running_containers_see_each_others_changes_at_once(first, second):
    assert second.try_sh("cat /data/note").code == 1
    for writer, reader, text in ((first, second, "one"), (second, first, "two")) * 2:
        writer.sh(f"echo {text} >/data/note")
        assert reader.sh("cat /data/note") == text
    first.sh("mv /data/note /data/moved")
    assert second.sh("cat /again/moved; test ! -e /data/note; rm /data/moved") == "two"
    assert first.try_sh("stat /data/moved").code == 1


def test_appends_from_two_containers_all_arrive(first, second):
    script = "exec >>/data/journal; read go; for n in $(seq 200); do echo $HOSTNAME $n; done"
    with (
        first.docker.spawn("exec", "-i", first.id, "sh", "-c", script) as one,
        first.docker.spawn("exec", "-i", second.id, "sh", "-c", script) as other,
    ):
        for process in (one, other):
            process.stdin.write(b"\n")
        assert (one.wait(), other.wait()) == (0, 0)
    assert len(set(first.sh("cat /data/journal").splitlines())) == 400


def test_owners_modes_and_links_look_the_same_from_another_container(first, second):
    first.sh(
        """set -e; mkdir /data/kinds; cd /data/kinds; umask 022
        echo secret >closed; chown 1000:50 closed; chmod 0 closed; ln closed twin
        touch setuid; chown 70000:70001 setuid; chmod 6755 setuid
        mkdir -m 1777 sticky; mkdir -m 0 shut; touch shut/inner
        ln -s /etc/passwd link; chown -h 5:6 link; mkfifo pipe; mknod null c 1 3
        fileprobe socket socket; fileprobe setxattr closed user.colour red
        touch -d @1500000000 closed"""
    )
    assert second.sh(f"{DESCRIBE} * shut/*", "-w/data/kinds").splitlines() == [
        "closed regular file 1000:50 0 2 0,0",
        "link symbolic link 5:6 777 1 0,0",
        "null character special file 0:0 644 1 1,3",
        "pipe fifo 0:0 644 1 0,0",
        "setuid regular empty file 70000:70001 6755 1 0,0",
        "shut directory 0:0 0 2 0,0",
        "socket socket 0:0 755 1 0,0",
        "sticky directory 0:0 1777 2 0,0",
        "twin regular file 1000:50 0 2 0,0",
        "shut/inner regular empty file 0:0 644 1 0,0",
    ]
    rest = "cat twin; readlink link; fileprobe xattrs twin; stat -c %Y twin; find . -type l"
    seen = second.sh(rest, "-w/data/kinds").split()
    assert seen == ["secret", "/etc/passwd", "user.colour=red", "1500000000", "./link"]


def test_permissions_bind_an_ordinary_user(first, second):
    first.sh("mkdir /data/home; cd /data/home; touch private; chmod 600 private")
    first.sh("mkdir -m 2775 team; chgrp staff team; chmod 2775 team", "-w/data/home")
    as_alice = ("-ualice", "-w/data/home")
    for script in ("cat private", "touch new", "rm -f private"):
        assert "Permission denied" in second.try_sh(script, *as_alice).err
    assert "not permitted" in second.try_sh("chown alice private", *as_alice).err
    second.sh("umask 027; touch team/file; mkdir team/part", *as_alice)
    made = first.sh("stat -c '%u:%g %a' file part", "-w/data/home/team")
    assert made.splitlines() == ["1000:50 640", "1000:50 2750"]


def test_write_or_chown_clears_setuid(first):
    first.sh("touch written given; chmod 4777 written given; chown 9 given", "-w/data")
    first.sh("echo more >>/data/written", "-ualice")
    assert first.sh("stat -c %a written given", "-w/data").split() == ["777", "777"]


def test_open_file_outlives_its_name(first):
    script = "echo kept >gone; exec 3<gone 4>>gone; rm gone; echo more >&4; cat <&3"
    assert first.sh(script, "-w/data").split() == ["kept", "more"]


def test_shared_mapping_is_written_back(first, second):
    first.sh("echo 0123456789 >/data/mapped; fileprobe map /data/mapped abc")
    assert second.sh("cat /data/mapped") == "abc3456789"


def test_long_directory_is_listed_whole(first, module_volume, volumes):
    many = module_volume.directory(volumes.data) / "many"
    many.mkdir()
    names = {f"{number:0100}" for number in range(300)}
    for name in names:
        (many / name).touch()
    mounts.chown_to_engine_user(many)
    assert sorted(first.sh("ls /data/many; rm -r /data/many").split()) == sorted(names)
    assert not many.exists()


@pytest.mark.parametrize("kind", ["flock", "fcntl"])
def test_lock_holds_between_containers_and_passes_to_a_waiter(first, second, kind):
    lock = (kind, f"/data/{kind}")
    ask = f"fileprobe try {kind} /data/{kind}"
    with mounts.lock_holder(first, *lock) as holding:
        mounts.await_lock(holding)
        assert (first.sh(ask), second.sh(ask)) == ("held", "held")
        with mounts.lock_holder(second, *lock) as waiting:
            # The waiting lock request must not block the container's other file requests.
            assert second.sh(ask) == "held"
            holding.stdin.close()
            mounts.await_lock(waiting)
            assert first.sh(ask) == "held"
    assert first.sh(ask) == "free"


def test_record_lock_covers_only_its_range(first, second):
    with mounts.lock_holder(first, "fcntl", "/data/ranges", "10", "10") as holding:
        mounts.await_lock(holding)
        script = "for at in 0 15 20; do fileprobe try fcntl /data/ranges $at 10; done"
        assert second.sh(script).split() == ["free", "held", "free"]


def test_waiter_for_a_lock_can_be_killed(first, second):
    with mounts.lock_holder(first, "flock", "/data/wanted") as holding:
        mounts.await_lock(holding)
        assert second.try_sh("timeout 1 fileprobe hold flock /data/wanted").code == 143
    assert first.sh("fileprobe try flock /data/wanted") == "free"


def test_killed_container_gives_up_its_locks_and_keeps_its_writes(docker, files_image, first):
    script = "echo last >/data/words; exec fileprobe hold fcntl /data/orphan"
    doomed = docker.start("-i", f"--volumes-from={first.id}", files_image, "sh", "-c", script)
    doomed.await_log("locked")
    assert first.sh("fileprobe try fcntl /data/orphan") == "held"
    docker("rm", "--force", "--volumes", doomed.id)
    assert first.sh("fileprobe try fcntl /data/orphan; cat /data/words").split() == ["free", "last"]
    assert first.sh("cat /declared/file") == "from the image"


def test_volumes_from_can_be_read_only(docker, first):
    result = docker.attempt("run", f"--volumes-from={first.id}:ro", "busybox", "touch", "/data/no")
    assert "Read-only file system" in result.err


def test_copy_sees_the_mounts_of_a_running_container(docker, first, second):
    archive = images.tar(file("copied", "in", uid=1000, mode=0o600))
    docker("cp", "-a", "-", f"{first.id}:/data", stdin=archive)
    assert second.sh("stat -c %a /data/copied; cat /data/copied").split() == ["600", "in"]
    entries = untar(docker.attempt("cp", f"{second.id}:/seeded", "-").stdout)
    assert (entries["seeded/file"][0].gid, entries["seeded/link"][0].linkname) == (29, "file")
    assert docker.attempt("cp", "-", f"{first.id}:/readonly", stdin=archive).code == 1
    assert first.try_sh("stat /readonly/copied").code == 1


def test_copy_sees_mounts_before_the_start(docker, new_volume, image):
    name, source = new_volume(), mounts.tree({"given": "by the host"})
    options = (f"-v{name}:/seeded", f"-v{source}:/bound")
    container = docker.create(*options, image, "cat", "/seeded/early", "/seeded/file")
    archive = images.tar(file("seeded/early", "early, "), file("bound/early", "early"))
    docker("cp", "-", f"{container.id}:/", stdin=archive)
    assert (source / "early").read_text() == "early"
    assert (new_volume.directory(name) / "early").read_text() == "early, "
    fetched = untar(docker.attempt("cp", f"{container.id}:/bound/given", "-").stdout)
    assert fetched["given"][1] == b"by the host"
    assert docker("start", "--attach", container.id) == "early, from the image"


def test_export_and_diff_leave_out_what_is_in_mounts(docker, first):
    first.sh("touch /data/unseen /seen")
    changed = docker("diff", first.id).split()
    exported = untar(docker.attempt("export", first.id).stdout)
    assert ("/seen" in changed, "/data/unseen" in changed) == (True, False)
    assert ("seen" in exported, "data/unseen" in exported) == (True, False)


@pytest.mark.parametrize("subpath", ["absent", "out", "out/secret"])
def test_subpath_must_exist_and_stay_in_the_volume(docker, first, volumes, subpath):
    first.sh(f"ln -sfn {mounts.tree({'secret': 'secret'})} /data/out")
    option = f"--mount=src={volumes.data},dst=/m,volume-subpath={subpath}"
    result = docker.attempt("run", option, "busybox", "ls", "-lR", "/m")
    assert (result.code >= 125, "path" in result.err) == (True, True), result


def test_subpath_may_pass_through_a_link_within_the_volume(docker, first, volumes):
    first.sh(
        "mkdir -p releases/3; echo three >releases/3/name; ln -s releases/3 current", "-w/data"
    )
    mount = f"--mount=src={volumes.data},volume-subpath=current"
    options = (f"{mount},dst=/whole", f"{mount}/name,dst=/name")
    assert docker("run", *options, "busybox", "cat", "/whole/name", "/name") == "three\nthree"


def test_automatic_removal_takes_anonymous_volumes_and_tells_of_it(api, docker, new_volume):
    named = new_volume()
    container = docker.create("--rm", "-v/anonymous", f"-v{named}:/named", "busybox", "true")
    anonymous = mounts_of(container)["/anonymous"]["Name"]
    docker("start", "--attach", container.id)
    assert api.get(f"/volumes/{anonymous}").status == 404
    assert new_volume.listed("dangling=true") == {named}
    now = api.get("/info").json["SystemTime"]
    options = ("--since=1", f"--until={now}", "--format=json", f"--filter=volume={anonymous}")
    events = [json.loads(line) for line in docker("events", *options).splitlines()]
    # dockerd also mounts it for a moment to copy the image's content.
    actions = list(dict.fromkeys(event["Action"] for event in events))
    assert actions == ["create", "mount", "unmount", "destroy"]
    assert events[1]["Actor"]["Attributes"]["container"] == container.id


@pytest.mark.slow
@pytest.mark.ours
def test_mounts_outlive_the_daemon_and_volumes_their_containers(new_daemon):
    daemon, source = new_daemon(), mounts.tree()
    docker = daemon.docker
    docker("volume", "create", "--label=colour=red", "kept")
    script = """echo ready; until [ -e /bound/go ]; do sleep 0.2; done
        mkdir -m 0 /kept/made; chown 12:34 /kept/made; touch /bound/done; exec sleep 86400"""
    container = docker.start("-vkept:/kept", f"-v{source}:/bound", "busybox", "sh", "-c", script)
    container.await_log("ready")
    daemon.stop(signal.SIGKILL)
    (source / "go").touch()
    until((source / "done").exists, "the container to write with no daemon")
    daemon.start()
    assert docker.api.call("DELETE", "/volumes/kept").status == 409
    assert docker("volume", "ls", "-q", "--filter=label=colour=red") == "kept"
    docker("rm", "--force", "--volumes", container.id)
    seen = docker("run", "--rm", "-vkept:/m", "busybox", "stat", "-c", "%u:%g %a", "/m/made")
    assert seen == "12:34 0"
    docker("volume", "rm", "kept")
    assert not (daemon.data / "volumes/kept").exists()
