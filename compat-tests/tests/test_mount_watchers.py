"""Changes by the host or another container raise the inotify events that a local change would."""

import pytest

from harness import actors, mounts, settings
from harness.waiting import read_until

FILES = {"file": "old", "other": "another", "dir/inner": "inner", "empty/": "", "unwatched/in": ""}
# Each change is an actor's request, and has the events that watches on "." and "dir" get for it.
CHANGES = {
    "create": (("put", "new", "text"), ["CREATE new", "MODIFY new", "CLOSE_WRITE new"]),
    "modify": (("append", "file", "more"), ["MODIFY file", "CLOSE_WRITE file"]),
    "truncate": (("truncate", "file", 1), ["MODIFY file"]),
    "chmod": (("chmod", "file", 0o600), ["ATTRIB file"]),
    "touch": (("set_time", "file", 1_500_000_000), ["ATTRIB file"]),
    "delete": (("unlink", "file"), ["DELETE file"]),
    "symlink": (("symlink", "file", "new"), ["CREATE new"]),
    "hard link": (("link", "file", "new"), ["CREATE new"]),
    "mkdir": (("mkdir", "new"), ["CREATE,ISDIR new"]),
    "rmdir": (("rmdir", "empty"), ["DELETE,ISDIR empty"]),
    "rename": (("rename", "file", "new"), ["MOVED_FROM file", "MOVED_TO new"]),
    "rename over": (("rename", "other", "file"), ["MOVED_FROM other", "MOVED_TO file"]),
    "move": (("rename", "file", "dir/new"), ["MOVED_FROM file", "MOVED_TO dir/new"]),
    "move a directory": (
        ("rename", "empty", "new"),
        ["MOVED_FROM,ISDIR empty", "MOVED_TO,ISDIR new"],
    ),
    "move in": (("rename", "unwatched/in", "new"), ["MOVED_TO new"]),
    "move out": (("rename", "file", "unwatched/new"), ["MOVED_FROM file"]),
}
# What follows those events on Bulkhead when another container makes the change, because its file
# server has to open a file for it. docs/storage.md lists this as a difference.
EXTRA_EVENTS_OF_A_PEER = {
    "truncate": ["CLOSE_WRITE file"],
    "symlink": ["MODIFY new", "ATTRIB new", "CLOSE_WRITE new"],
}
# Each prints "ready", and then a line with the kind and the path of each change below its argument.
CHOKIDAR = """
const options = {usePolling: false, ignoreInitial: true};
const watcher = require("chokidar").watch(process.argv[1], options);
watcher.on("ready", () => console.log("ready")).on("all", (kind, path) => console.log(kind, path));
"""
WATCHDOG = """
import sys
from watchdog.events import FileSystemEventHandler
from watchdog.observers.inotify import InotifyObserver
handler, observer = FileSystemEventHandler(), InotifyObserver()
handler.on_any_event = lambda event: print(event.event_type, event.src_path)
observer.schedule(handler, sys.argv[1], recursive=True)
observer.start()
print("ready")
observer.join()
"""
INOTIFYWAIT = "inotifywait -mr --format '%e %w%f' \"$0\" 2>&1"
# The command of each program, its line when it is ready, and its words for three kinds of change.
PROGRAMS = {
    "inotifywait": (("sh", "-c", INOTIFYWAIT), "established", ("CREATE", "MODIFY", "DELETE")),
    "chokidar": (("node", "-e", CHOKIDAR), "ready", ("add", "change", "unlink")),
    "watchdog": (("python3", "-uc", WATCHDOG), "ready", ("created", "modified", "deleted")),
}


@pytest.fixture(scope="module")
def top():
    return mounts.tree(
        {"bind/": "", "double/": "", "single": "old", "beside": "", "consistent/": "", "other/": ""}
    )


@pytest.fixture(scope="module")
def sharers(module_docker, module_volume, watchers_image, top):
    options = (
        f"-v{top}/double:/once",
        f"-v{top}/double:/twice",
        f"-v{top}/single:/single",
        f"-v{top}/consistent:/consistent:consistent",
        f"--mount=type=bind,src={top}/other,dst=/other,consistency=consistent",
    )
    bind = top / "bind"
    with actors.sharers(module_docker, watchers_image, module_volume, bind, *options) as started:
        yield started


class Watcher:
    """An inotify descriptor of the guest."""

    def __init__(self, sharers):
        self._sharers = sharers
        self.descriptor = sharers.guest.new_inotify()
        self._markers = settings.unique("markers")
        sharers.host.mkdir(sharers.sources["bind"] / self._markers)
        self.watch(f"/bind/{self._markers}")

    def watch(self, *paths):
        for path in paths:
            self._sharers.guest.watch(self.descriptor, path)

    def events_with_cookies(self):
        """Returns the events of all changes so far: those before a last change by the host."""
        marker = settings.unique("marker")
        self._sharers.host.mkdir(self._sharers.sources["bind"] / self._markers / marker)
        events = self._sharers.guest.events_until(self.descriptor, marker)
        return [(text, cookie) for text, cookie in events if marker not in text]

    def events(self):
        return [text for text, _ in self.events_with_cookies()]


@pytest.fixture
def watcher(sharers):
    made = Watcher(sharers)
    yield made
    sharers.guest.close(made.descriptor)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("changer", "mount"), [("host", "bind"), ("peer", "volume"), ("guest", "bind")]
)
def test_change_raises_the_events_of_a_local_one_exactly_once(
    sharers, watcher, changer, mount, change
):
    request, expected = CHANGES[change]
    if changer == "peer" and settings.IS_BULKHEAD:
        expected = expected + EXTRA_EVENTS_OF_A_PEER.get(change, [])
    sharers.enter(mount, FILES)
    watcher.watch(".", "dir")
    getattr(sharers, changer).call(*request)
    assert watcher.events() == expected


def test_event_wakes_a_guest_that_nothing_else_reaches(sharers, watcher):
    sharers.enter("bind")
    watcher.watch(".")
    sharers.guest.after(("getpid",), ("events_until", watcher.descriptor, "CREATE"))
    sharers.host.mkdir("new")
    assert sharers.guest.receive() == [["CREATE,ISDIR new", 0]]


@pytest.mark.parametrize("changer", ["host", "peer"])
def test_each_move_has_a_cookie_of_its_own(sharers, watcher, changer):
    sharers.enter("bind", FILES)
    watcher.watch(".", "dir")
    getattr(sharers, changer).batch(("rename", "file", "new"), ("rename", "other", "dir/new"))
    first_from, first_to, second_from, second_to = (c for _, c in watcher.events_with_cookies())
    assert 0 != first_from == first_to != second_from == second_to != 0


def test_file_that_is_deleted_and_made_again_ends_as_made(sharers, watcher):
    sharers.enter("bind")
    watcher.watch(".")
    sharers.host.batch(("put", "file", "1"), ("unlink", "file"), ("put", "file", "2"))
    kinds = [event for event in watcher.events() if event.startswith(("CREATE", "DELETE"))]
    assert kinds[-1] == "CREATE file"


def test_watcher_reads_the_new_text_after_each_save(sharers, watcher):
    host, guest = sharers.host, sharers.guest
    sharers.enter("bind", {"app.js": "v0"})
    watcher.watch(".")
    assert guest.get("app.js") == "v0"
    # An editor saves by renaming a new file over the old one.
    for text in ("v1", "v2", "v3"):
        guest.after(("events_until", watcher.descriptor, "MOVED_TO app.js"), ("get", "app.js"))
        host.batch(("put", ".app.js.new", text), ("rename", ".app.js.new", "app.js"))
        assert guest.receive() == text
    guest.after(("events_until", watcher.descriptor, "MODIFY app.js"), ("get", "app.js"))
    host.put("app.js", "v4", 0)
    assert guest.receive() == "v4"


def test_directories_made_a_moment_ago_can_be_watched(sharers, watcher):
    sharers.enter("bind")
    path = "."
    for _ in range(3):
        watcher.watch(path)
        path = f"{path}/new".removeprefix("./")
        sharers.host.mkdir(path)
        assert watcher.events() == [f"CREATE,ISDIR {path}"]


def test_directory_that_the_container_made_can_be_watched(sharers, watcher):
    sharers.enter("bind")
    sharers.guest.mkdir("own")
    watcher.watch("own")
    sharers.host.mkdir("own/new")
    assert watcher.events() == ["CREATE,ISDIR own/new"]


@pytest.mark.parametrize("changer", ["host", "peer"])
def test_watch_on_a_file_follows_it_to_its_end(sharers, watcher, changer):
    sharers.enter("bind", FILES)
    watcher.watch("file")
    for request, expected in (
        (("append", "file", "more"), ["MODIFY file", "CLOSE_WRITE file"]),
        (("chmod", "file", 0o600), ["ATTRIB file"]),
        (("rename", "file", "dir/moved"), ["MOVE_SELF file"]),
        (("append", "dir/moved", "more"), ["MODIFY file", "CLOSE_WRITE file"]),
        (("unlink", "dir/moved"), ["ATTRIB file", "DELETE_SELF file", "IGNORED file"]),
    ):
        getattr(sharers, changer).call(*request)
        assert watcher.events() == expected, request


def test_watch_on_a_file_ends_when_another_is_renamed_over_it(sharers, watcher):
    sharers.enter("bind", FILES)
    watcher.watch("file")
    sharers.host.rename("other", "file")
    assert watcher.events() == ["ATTRIB file", "DELETE_SELF file", "IGNORED file"]


def test_watch_on_a_directory_follows_it_to_its_end(sharers, watcher):
    sharers.enter("bind", FILES)
    watcher.watch("empty")
    for request, expected in (
        (("rename", "empty", "moved"), ["MOVE_SELF empty"]),
        (("mkdir", "moved/new"), ["CREATE,ISDIR empty/new"]),
        (("rmdir", "moved/new"), ["DELETE,ISDIR empty/new"]),
        (("rmdir", "moved"), ["DELETE_SELF empty", "IGNORED empty"]),
    ):
        sharers.host.call(*request)
        assert watcher.events() == expected, request


def test_bound_file_raises_events_and_its_neighbour_none(sharers, watcher, top):
    watcher.watch("/single")
    sharers.host.append(top / "beside", "more")
    assert watcher.events() == []
    sharers.host.append(top / "single", "more")
    assert watcher.events() == ["MODIFY /single", "CLOSE_WRITE /single"]
    sharers.host.chmod(top / "single", 0o600)
    assert watcher.events() == ["ATTRIB /single"]


@pytest.mark.parametrize("changer", ["host", "guest"])
def test_second_mount_of_a_directory_gets_each_event_once(sharers, watcher, top, changer):
    path = {"host": top / "double/new", "guest": "/once/new"}[changer]
    watcher.watch("/twice")
    getattr(sharers, changer).batch(("mkdir", path), ("rmdir", path))
    assert watcher.events() == ["CREATE,ISDIR /twice/new", "DELETE,ISDIR /twice/new"]


@pytest.mark.parametrize("mount", ["consistent", "other"], ids=["-v", "--mount"])
def test_consistent_mount_raises_events(sharers, watcher, top, mount):
    watcher.watch(f"/{mount}")
    sharers.host.put(top / mount / "new", "text")
    assert watcher.events() == [
        f"{kind} /{mount}/new" for kind in ("CREATE", "MODIFY", "CLOSE_WRITE")
    ]


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS)
def test_watching_program_reports_what_the_host_does(sharers, program):
    command, ready, (created, modified, deleted) = PROGRAMS[program]
    container = sharers.guest.container
    root = f"/bind/{sharers.enter('bind', FILES)}"
    with container.docker.spawn("exec", container.id, *command, root) as process:
        read_until(process.stdout.fileno(), ready.encode(), timeout_factor=2)
        for request, kind, path in (
            (("put", "dir/new", "text"), created, "dir/new"),
            (("append", "dir/inner", "more"), modified, "dir/inner"),
            (("unlink", "file"), deleted, "file"),
        ):
            sharers.host.call(*request)
            read_until(process.stdout.fileno(), f"{kind} {root}/{path}\n".encode())
