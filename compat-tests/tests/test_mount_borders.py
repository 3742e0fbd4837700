"""What the file server enforces when the guest's own mounts no longer do.

The container is privileged and mounts all that its file server has at /all. There, its kernel sees
nothing as read-only, and no mount point separates one share from the next.
"""

import os
import stat
from types import SimpleNamespace

import pytest

from harness import images, mounts

pytestmark = pytest.mark.ours

CHANGES_TO_A_FILE = [
    "echo more >>$file",
    "true >$file",
    "truncate -s 0 $file",
    "fallocate -l 1M $file",
    "fileprobe map $file x",
    "chmod 777 $file",
    "chown 5:5 $file",
    "touch $file",
    "fileprobe setxattr $file user.colour red",
]
CHANGES_TO_A_DIRECTORY = [
    "touch new",
    "mkdir new",
    "mkfifo new",
    "ln -s file new",
    "ln file new",
    "fileprobe rename file new",
    "rm file",
    "rmdir empty",
    "chmod 777 .",
]


@pytest.fixture(scope="module")
def top():
    """The host directory that holds the binds' sources, and files that are not shared."""
    shares = ("work", "other", "readonly")
    files = {f"{share}/{name}": share for share in shares for name in ("file", "empty/")}
    beside = {"files/single": "single", "files/fixed": "fixed", "files/secret": "secret"}
    return mounts.tree({**files, **beside, "outside/secret": "secret"})


@pytest.fixture(scope="module")
def volumes(module_volume):
    made = {"volume": module_volume(), "frozen": module_volume()}
    for label, name in made.items():
        data = module_volume.directory(name)
        (data / "file").write_text(label)
        (data / "empty").mkdir()
        mounts.chown_to_engine_user(data)
    return made


@pytest.fixture(scope="module")
def guest(module_docker, files_image, top, volumes):
    container = module_docker.idle(
        "--privileged",
        *(f"-v{top}/work:/work", f"-v{top}/other:/other", f"-v{top}/readonly:/readonly:ro"),
        *(f"-v{top}/files/single:/single", f"-v{top}/files/fixed:/fixed:ro"),
        *(f"-v{volumes['volume']}:/volume", f"-v{volumes['frozen']}:/frozen:ro"),
        image=files_image,
    )
    container.sh("mkdir /device /all; mount -t virtiofs bulkhead /device")
    container.sh("mount --bind /device/1 /all")
    return container


@pytest.fixture(scope="module")
def share(guest):
    """The path under /all of each mount, by the word that its file holds."""
    script = "for one in /all/*; do echo $(cat $one/file $one 2>/dev/null) $one; done"
    return SimpleNamespace(**dict(line.split() for line in guest.sh(script).splitlines()))


@pytest.fixture(autouse=True)
def _nothing_changes_outside(top, guest, module_volume, volumes):
    """Fails any test that changes what is read-only or not shared."""
    watched = [top / "outside", top / "readonly", module_volume.directory(volumes["frozen"])]

    def survey():
        fixed = (top / "files/fixed").stat().st_ctime_ns
        return fixed, sorted(os.listdir(top / "files")), [mounts.snapshot(one) for one in watched]

    before = survey()
    yield
    assert survey() == before


def accepted(guest, scripts, *options):
    """Returns the stderr of each script that did not fail with "Read-only file system"."""
    results = {script: guest.try_sh(script, *options) for script in scripts}
    return {s: r.err for s, r in results.items() if "Read-only file system" not in r.err}


def test_device_holds_the_mounts_and_nothing_else(guest, share):
    assert set(vars(share)) == {"work", "other", "readonly", "single", "fixed", "volume", "frozen"}
    assert guest.sh("find /all -name secret") == ""
    for script in ("mkdir /all/new", f"rm {share.single}", f"mv {share.work} /all/moved"):
        assert guest.try_sh(script).code != 0
    for script in ("mkdir /device/new", "stat /device/0", "stat /device/2"):
        assert guest.try_sh(script).code != 0


@pytest.mark.parametrize("name", ["readonly", "frozen"])
def test_read_only_directory_takes_no_change(guest, share, name):
    changes = [*CHANGES_TO_A_FILE, *CHANGES_TO_A_DIRECTORY]
    assert accepted(guest, changes, f"-w{getattr(share, name)}", "-efile=file") == {}


def test_read_only_file_takes_no_change(guest, share):
    assert accepted(guest, CHANGES_TO_A_FILE, f"-efile={share.fixed}") == {}


def test_the_same_changes_work_where_the_mount_is_writable(guest, share):
    for script in (*CHANGES_TO_A_FILE, *CHANGES_TO_A_DIRECTORY):
        setting = "set -e; cd $(mktemp -dp .); mkdir empty; echo text >file"
        guest.sh(f"{setting}; {script}", f"-w{share.work}", "-efile=file")


def test_remounting_makes_nothing_writable(guest):
    guest.sh("mount -o remount,bind,rw /readonly; grep ' /readonly virtiofs rw' /proc/mounts")
    assert accepted(guest, ["echo more >>/readonly/file"]) == {}


def test_dot_dot_leads_to_no_host_directory(guest, share):
    assert guest.sh(f"ls {share.work}/empty/../..") == guest.sh("ls /all")
    for start in ("/work", share.work, share.single):
        assert guest.try_sh(f"cat {start}/../outside/secret || cat {start}/../secret").code == 1


@pytest.mark.parametrize("place", ["/work", "/volume"])
def test_symbolic_links_are_never_followed_on_the_host(guest, top, place):
    guest.sh(f"ln -s {top}/outside far; ln -s ../outside near; ln -s far/secret one", f"-w{place}")
    for script in ("cat far/secret", "cat near/secret", "cat one", "touch far/new", "echo >one"):
        assert guest.try_sh(script, f"-w{place}").code != 0
    # These act on the link itself, and may work or fail as long as its target is left alone.
    guest.try_sh("chown -h 5:5 one far; touch -h one far; ln one hard", f"-w{place}")
    assert guest.docker.attempt("cp", "-L", f"{guest.id}:{place}/one", "-").code == 1
    archive = images.tar(images.file("new"))
    assert guest.docker.attempt("cp", "-", f"{guest.id}:{place}/far/", stdin=archive).code == 1


def test_directory_swapped_for_a_link_leads_nowhere(guest, top):
    """The guest keeps using a directory after the host replaces it with a link out of the mount."""
    guest.sh("mkdir /work/swapped")
    script = "cd /work/swapped; echo there; read go; cat secret; touch new; chmod 777 ."
    with guest.docker.spawn("exec", "-i", guest.id, "sh", "-c", script) as shell:
        assert shell.stdout.readline() == b"there\n"
        (top / "work/swapped").rmdir()
        (top / "work/swapped").symlink_to(top / "outside")
        assert shell.communicate(b"\n")[0] == b""


def test_hard_links_and_renames_stay_within_a_mount(guest, share, top):
    before = mounts.snapshot(top)
    for source in (f"{share.readonly}/file", f"{share.other}/file", share.single, share.fixed):
        for verb in ("ln", "fileprobe rename"):
            assert guest.try_sh(f"{verb} {source} {share.work}/taken").code == 1
    for target in (f"{share.readonly}/put", f"{share.volume}/put", share.single, "/all/put"):
        for verb in ("ln", "fileprobe rename"):
            assert guest.try_sh(f"{verb} {share.work}/file {target}").code == 1
    assert guest.try_sh(f"fileprobe rename {share.work}/empty {share.other}/put").code == 1
    assert mounts.snapshot(top) == before


def test_no_setuid_file_or_device_appears_on_the_host(guest, top, module_volume, volumes):
    script = """mkdir special; cd special; cp /bin/fileprobe program; chmod 6755 program
        mkdir group; chmod 2775 group; mknod character c 1 3; mknod block b 7 0
        tar -c program | tar -x -C group; stat -c %F character block"""
    for place in ("/work", "/volume"):
        made = guest.sh(script, f"-w{place}").splitlines()
        assert made == ["character special file", "block special file"]
    guest.sh("chmod 6755 /single")
    roots = (top, module_volume.directory(volumes["volume"]))
    modes = {path: path.lstat().st_mode for root in roots for path in root.rglob("*")}
    assert {root / "special/group/program" for root in (top / "work", roots[1])} <= set(modes)
    for path, mode in modes.items():
        assert not mode & (stat.S_ISUID | stat.S_ISGID), path
        assert stat.S_IFMT(mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK), path


def test_hosts_own_setuid_file_loses_the_bit_when_it_is_changed(guest, top):
    changes = ("echo x >>$file", "echo x >$file", "truncate -s 1 $file", "fileprobe map $file x")
    for number, script in enumerate(changes):
        path = top / f"work/setuid{number}"
        path.write_text("the host's")
        os.chown(path, *mounts.OWNER)
        path.chmod(0o6755)
        guest.sh(script, f"-efile=/work/{path.name}")
        mode = stat.S_IMODE(path.stat().st_mode)
        path.unlink()
        assert mode == 0o755, script


def test_volume_holds_no_link_that_a_host_program_could_follow(guest, module_volume, volumes):
    guest.sh("ln -s file /volume/pointer")
    assert stat.S_ISREG((module_volume.directory(volumes["volume"]) / "pointer").lstat().st_mode)


def test_servers_own_attribute_and_file_capabilities_are_out_of_reach(guest, top):
    guest.sh("touch /work/marked; chown 5:6 /work/marked")
    path = top / "work/marked"
    record = os.getxattr(path, "user.bulkhead.stat")
    assert "bulkhead" not in guest.sh("fileprobe xattrs /work/marked")
    for name in ("user.bulkhead.stat", "trusted.colour", "security.colour"):
        guest.try_sh(f"fileprobe setxattr /work/marked {name} 0:0:104755")
    assert os.getxattr(path, "user.bulkhead.stat") == record
    assert not {"trusted.colour", "security.colour"} & set(os.listxattr(path))
