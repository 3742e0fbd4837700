"""A container sees what the host or another container changed, whatever it has cached."""

import fcntl
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from harness import actors, images, mounts, network, processes, settings

FILES = {"file": "old", "other": "another", "dir/inner": "inner", "next/inner": "next inner"}
PATHS = [".", *FILES, "dir", "next", "link", "missing", "missing/deep", "dir/missing"]
# Each is a list of requests to an actor.
CHANGES = {
    "rewrite with the same size and time": [("rewrite", "file", "new")],
    "append": [("append", "file", " and more")],
    "truncate": [("truncate", "file", 1)],
    "rename over a file": [("rename", "other", "file")],
    "move to another directory": [("rename", "file", "dir/missing")],
    "swap a directory": [("rename", "dir", "aside"), ("rename", "next", "dir")],
    "exchange directories": [("rename2", "dir", "next", "RENAME_EXCHANGE")],
    "make a missing file": [("put", "dir/missing", "new")],
    "make a missing directory": [("make", {"missing/deep": "new"})],
    "delete": [("unlink", "dir/inner")],
    "delete and make again": [("unlink", "file"), ("put", "file", "new")],
    "replace a file by a directory": [("unlink", "file"), ("mkdir", "file")],
    "point a link elsewhere": [("unlink", "link"), ("symlink", "other", "link")],
    "add a hard link": [("link", "file", "dir/missing")],
    "change modes": [("chmod", "file", 0o600), ("chmod", "dir", 0o700)],
    "change the time": [("set_time", "file", 1_500_000_000)],
    "change an extended attribute": [("set_attribute", "file", "user.colour", "red")],
}
# The quick run tries every change with a line of input, and only these with the other causes.
QUICK_CHANGES = (
    "rewrite with the same size and time",
    "rename over a file",
    "swap a directory",
    "make a missing file",
)
each_change = pytest.mark.parametrize(
    "change",
    [
        pytest.param(one, marks=[] if one in QUICK_CHANGES else pytest.mark.mounts)
        for one in CHANGES
    ],
)
# These files change just before the change under test, so that the guest has a backlog to work
# through. A cause that does not wait for the guest then overtakes that change.
BACKLOG = [f"/bind/backlog/{number}" for number in range(30)]
# The guest's ports: a published one for each protocol, and one for the peer.
PUBLISHED_PORT, PEER_PORT = 7000, 7001


@pytest.fixture(scope="module")
def top():
    backlog = {path.removeprefix("/"): "" for path in BACKLOG}
    files = {"double/nested/": "", "outside/": "", "single": "v1", "consistent/": "", "other/": ""}
    return mounts.tree({**files, **backlog})


@pytest.fixture(scope="module")
def sharers(module_docker, module_volume, watchers_image, top):
    options = (
        *(f"-p{PUBLISHED_PORT}/{protocol}" for protocol in ("tcp", "udp")),
        # Mounts that overlap may go uncached, so these share nothing with /bind.
        f"-v{top}/double:/once",
        f"-v{top}/double:/twice",
        f"-v{top}/double/nested:/nested",
        f"-v{top}/single:/single",
        f"-v{top}/consistent:/consistent:consistent",
        f"--mount=type=bind,src={top}/other,dst=/other,consistency=consistent",
    )
    bind = top / "bind"
    with actors.sharers(module_docker, watchers_image, module_volume, bind, *options) as started:
        yield started


@dataclass(frozen=True)
class Cause:
    """Something from outside that the guest can wait for."""

    # The request that has the guest wait for it, and what makes it happen.
    wait: tuple
    happen: Callable[[], object]


def by_exec(sharers):
    """An exec, which wakes the actor from within the guest."""
    return Cause(("await_signal",), lambda: sharers.guest.container.sh("kill -USR1 1"))


def by_signal(sharers):
    container = sharers.guest.container
    route = f"{container.route}/kill?signal=USR1"
    return Cause(("await_signal",), lambda: container.docker.api.post(route))


def by_connection(sharers, sender, guest_port, destination):
    listener = sharers.guest.listen(guest_port)
    outer = sender.connect(*destination)
    inner = sharers.guest.accept(listener)
    sharers.guest.close(listener)
    return Cause(("await_byte", inner), lambda: sender.send_byte(outer))


def by_published_tcp(sharers):
    port = network.published(sharers.guest.container, f"{PUBLISHED_PORT}/tcp")
    return by_connection(sharers, sharers.host, PUBLISHED_PORT, ("127.0.0.1", port))


def by_peer(sharers):
    address = network.address_of(sharers.guest.container)
    return by_connection(sharers, sharers.peer, PEER_PORT, (address, PEER_PORT))


def by_published_udp(sharers):
    port = network.published(sharers.guest.container, f"{PUBLISHED_PORT}/udp")
    inner = sharers.guest.bind_udp(PUBLISHED_PORT)
    outer = sharers.host.connect("127.0.0.1", port, "udp")
    return Cause(("await_byte", inner), lambda: sharers.host.send_byte(outer))


def by_lock(sharers, holder, kind):
    """A lock that `holder` releases. It is on a file that no change touches."""
    sharers.enter("bind", {"lock": ""})
    held, wanted = (actor.open("lock", os.O_RDWR) for actor in (holder, sharers.guest))
    holder.lock(held, kind)
    wait = ("batch", ("lock", wanted, kind), ("close", wanted))
    return Cause(wait, lambda: holder.lock(held, kind, fcntl.LOCK_UN))


@pytest.fixture(scope="module")
def lasting_causes(sharers):
    """The causes that can happen any number of times."""
    return {
        "exec": by_exec(sharers),
        "signal": by_signal(sharers),
        "published tcp": by_published_tcp(sharers),
        "published udp": by_published_udp(sharers),
        "packet from a peer": by_peer(sharers),
    }


def cache(sharers, mount="bind"):
    """Enters a new directory of FILES, and returns what the guest sees and so caches of PATHS."""
    sharers.enter(mount, FILES)
    # A link in a volume is not a link on the host, so a container has to make it.
    (sharers.host if mount == "bind" else sharers.peer).symlink("file", "link")
    sharers.guest.batch(*(("status", path, "st_mtime") for path in BACKLOG))
    return sharers.guest.observe(PATHS)


def make_change(sharers, changer, change):
    backlog = [sharers.sources["bind"] / path.removeprefix("/bind/") for path in BACKLOG]
    touches = [("utime", path) for path in backlog] if changer is sharers.host else []
    changer.batch(*touches, *CHANGES[change])


def check_seen_after(cause, sharers, changer, change, mount="bind"):
    before = cache(sharers, mount)
    sharers.guest.after(cause.wait, ("observe", PATHS))
    make_change(sharers, changer, change)
    cause.happen()
    assert sharers.guest.receive() == changer.observe(PATHS) != before


@pytest.mark.parametrize("change", CHANGES)
def test_hosts_change_is_seen_after_a_line_of_input(sharers, change):
    before = cache(sharers)
    make_change(sharers, sharers.host, change)
    assert sharers.guest.observe(PATHS) == sharers.host.observe(PATHS) != before


@each_change
@pytest.mark.parametrize(
    "cause", ["exec", "signal", "published tcp", "published udp", "packet from a peer"]
)
def test_hosts_change_is_seen_after_a_cause(sharers, lasting_causes, cause, change):
    check_seen_after(lasting_causes[cause], sharers, sharers.host, change)


@each_change
@pytest.mark.parametrize("kind", ["flock", "fcntl"])
def test_hosts_change_is_seen_once_its_lock_is_granted(sharers, kind, change):
    check_seen_after(by_lock(sharers, sharers.host, kind), sharers, sharers.host, change)


@each_change
def test_peers_change_to_a_volume_is_seen_after_its_packet(sharers, lasting_causes, change):
    cause = lasting_causes["packet from a peer"]
    check_seen_after(cause, sharers, sharers.peer, change, "volume")


@pytest.mark.parametrize("kind", ["flock", "fcntl"])
def test_peers_change_to_a_volume_is_seen_once_its_lock_is_granted(sharers, kind):
    cause = by_lock(sharers, sharers.peer, kind)
    change = "rewrite with the same size and time"
    check_seen_after(cause, sharers, sharers.peer, change, "volume")


@each_change
def test_hosts_change_is_in_a_copy(sharers, change):
    cache(sharers)
    container = sharers.guest.container
    inside, outside = sharers.guest.getcwd(), sharers.host.getcwd()
    make_change(sharers, sharers.host, change)
    copied = container.docker.api.get(f"{container.route}/archive", path=f"{inside}/.").body
    packed = subprocess.check_output(["tar", "-c", "-C", outside, "."])
    assert summary(copied) == summary(packed)


def summary(archive):
    """Returns the mode, time and content of each entry of a tar, with hard links resolved."""
    entries = {os.path.normpath(name): entry for name, entry in images.untar(archive).items()}
    found = {}
    for name, (info, content) in entries.items():
        if info.islnk():
            info, content = entries[os.path.normpath(info.linkname)]
        found[name] = (info.type, info.mode & 0o7777, int(info.mtime), info.linkname, content)
    return found


@each_change
def test_hosts_change_is_seen_with_no_cause(sharers, change):
    before = cache(sharers)
    assert sharers.guest.follow(("observe", PATHS)) == before
    make_change(sharers, sharers.host, change)
    expected = sharers.host.observe(PATHS)
    assert expected != before
    # This times out if the guest never catches up.
    while sharers.guest.receive() != expected:
        pass


def test_git_checkout_on_the_host_is_seen(sharers):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
        user = {**settings.as_user(), "cwd": sharers.host.getcwd(), "env": {"PATH": os.defpath}}
        subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, **user)

    def commit(branch):
        for command in (f"checkout -b {branch}", "add .", f"commit -m {branch}"):
            git(*command.split())

    cache(sharers)
    git("init")
    commit("first")
    for change in ("rename over a file", "swap a directory", "make a missing directory"):
        make_change(sharers, sharers.host, change)
    commit("second")
    for branch in ("first", "second", "first"):
        before = sharers.guest.observe(PATHS)
        git("checkout", branch)
        assert sharers.guest.observe(PATHS) == sharers.host.observe(PATHS) != before


def test_rewrite_shows_to_open_files_mappings_and_a_bound_file(sharers, top):
    host, guest = sharers.host, sharers.guest
    sharers.enter("bind", {"file": "v1"})
    readers = [("get", "file"), ("get", "/single")]
    readers += [("read_at", guest.open(path, os.O_RDONLY)) for path in ("file", "/single")]
    readers += [("load", guest.map_file("file"))]
    # Each reader has a rewrite of its own, because one can refresh the cache for another.
    for number, reader in enumerate(readers):
        guest.batch(*readers)
        for path in ("file", top / "single"):
            host.rewrite(path, f"n{number}")
        assert guest.call(*reader) == f"n{number}", reader


@pytest.mark.parametrize("linked", ["before it is cached", "after it is cached"])
def test_change_through_a_hard_link_outside_the_mount_is_seen(sharers, top, linked):
    outside = top / "outside" / sharers.enter("bind", {"file": "v0"})
    if linked == "after it is cached":
        assert sharers.guest.get("file") == "v0"
    sharers.host.link("file", outside)
    for text in ("v1", "v2"):
        sharers.host.rewrite(outside, text)
        assert sharers.guest.get("file") == text
    sharers.host.chmod(outside, 0o600)
    sharers.host.unlink(outside)
    assert sharers.guest.observe(["file"]) == sharers.host.observe(["file"])


@pytest.mark.parametrize("mapped", ["before it is cached", "after it is cached"])
def test_change_through_the_hosts_open_mapping_is_seen(sharers, mapped):
    sharers.enter("bind", {"file": "v0"})
    if mapped == "after it is cached":
        assert sharers.guest.get("file") == "v0"
    mapping = sharers.host.map_file("file", True)
    for text in ("v1", "v2", "v3"):
        sharers.host.store(mapping, text)
        assert sharers.guest.get("file") == text


@each_change
def test_own_change_is_seen_through_a_second_mount_of_the_directory(sharers, top, change):
    host, guest, name = sharers.host, sharers.guest, settings.unique()
    host.mkdir(top / "double" / name)
    host.batch(("chdir", top / "double" / name), ("make", FILES), ("symlink", "file", "link"))
    guest.chdir(f"/once/{name}")
    twins = [f"/twice/{name}/{path}" for path in PATHS]
    # In one batch, so that no input comes between the change and the look.
    before, *_, after = guest.batch(("observe", twins), *CHANGES[change], ("observe", twins))
    assert list(after.values()) == list(sharers.host.observe(PATHS).values())
    assert after != before


def test_directory_that_is_mounted_and_also_below_a_mount_agrees_with_itself(sharers, top):
    views = ["/nested/file", "/once/nested/file", "/twice/nested/file"]
    reads = [("get", view) for view in views]
    assert set(sharers.guest.observe(views).values()) == {"ENOENT"}
    sharers.host.put(top / "double/nested/file", "h0")
    assert sharers.guest.batch(*reads) == ["h0"] * 3
    for number, view in enumerate(views):
        seen = sharers.guest.batch(("rewrite", view, f"g{number}"), *reads)
        assert seen[1:] == [f"g{number}"] * 3
    sharers.host.rewrite(top / "double/nested/file", "h1")
    assert sharers.guest.batch(*reads) == ["h1"] * 3


@pytest.mark.parametrize("removal", [("unlink", "file"), ("rename", "other", "file")], ids=str)
@pytest.mark.parametrize("use", ["open", "mapped"])
def test_file_in_use_stays_readable_when_the_host_removes_it(sharers, use, removal):
    guest, text = sharers.guest, "0123456789" * 2000
    sharers.enter("bind", {"file": text, "other": "another"})
    # Nothing is read yet, so the bytes have to come from the host after the name has gone.
    if use == "open":
        read = ("read_at", guest.open("file", os.O_RDONLY))
    else:
        read = ("load", guest.map_file("file"))
    sharers.host.call(*removal)
    assert guest.observe(["file"]) == sharers.host.observe(["file"])
    assert guest.call(*read) == text


def test_open_file_takes_writes_after_the_host_deletes_it(sharers):
    sharers.enter("bind", {"file": "old"})
    inner, outer = (actor.open("file", os.O_RDWR) for actor in (sharers.guest, sharers.host))
    sharers.host.unlink("file")
    sharers.guest.write_at(inner, "written")
    assert sharers.guest.status(inner, "st_nlink") == 0
    assert sharers.host.read_at(outer) == "written"


def test_working_directory_follows_the_hosts_rename(sharers):
    host, guest = sharers.host, sharers.guest
    name = sharers.enter("bind", {"before/inner/file": "old", "elsewhere/": ""})
    guest.chdir("before/inner")
    assert guest.get("file") == "old"
    host.rename("before", "elsewhere/after")
    host.rewrite("elsewhere/after/inner/file", "new")
    assert guest.get("file") == "new"
    guest.put("made", "by the guest")
    assert host.get("elsewhere/after/inner/made") == "by the guest"
    assert guest.getcwd() == f"/bind/{name}/elsewhere/after/inner"
    assert guest.describe(f"/bind/{name}/before", False) == "ENOENT"


@pytest.mark.parametrize("mount", ["consistent", "other"], ids=["-v", "--mount"])
def test_consistent_mount_shows_even_a_new_access_time(sharers, top, mount):
    """A read on the host changes the access time without an event that would update a cache."""
    path = top / mount / "file"
    sharers.host.put(path, "text")
    sharers.host.set_time(path, 1_500_000_000)
    assert sharers.guest.status(f"/{mount}/file", "st_atime") == 1_500_000_000
    sharers.host.get(path)
    assert sharers.guest.status(f"/{mount}/file", "st_atime_ns") == path.stat().st_atime_ns


@pytest.mark.ours
@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_second_look_leaves_the_file_server_asleep(sharers, daemon, mount):
    def wakeups():
        threads = processes.threads(mounts.file_server(daemon, sharers.guest.container))
        return sum(int(thread["voluntary_ctxt_switches"]) for thread in threads)

    cache(sharers, mount)
    looks = [("status", "dir/inner", "st_size"), ("access", "missing", os.F_OK)]
    looks += [("readlink", "link")]
    sharers.guest.batch(*looks)
    before = wakeups()
    sharers.guest.batch(*looks * 200)
    assert wakeups() - before < 100
