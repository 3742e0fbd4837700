"""The host and two containers write to the same files, and get what one kernel would give them."""

import errno
import os
import random
from collections import defaultdict

import pytest

from harness import actors, mounts
from harness.waiting import until

SEED = int(os.environ.get("BULKHEAD_TEST_SEED", "1"))
# So few that most operations meet what an earlier one left.
DIRECTORIES = ["d", "e", "d/e"]
FILES = ["a", "b", "c", "d/a", "d/b", "e/a", "d/e/a"]
PATHS = [".", *DIRECTORIES, *FILES]


@pytest.fixture(scope="module")
def sharers(module_docker, module_volume, watchers_image):
    with actors.sharers(module_docker, watchers_image, module_volume, mounts.tree()) as started:
        yield started


def append_together(sharers, path, count, size):
    """Has each container append `count` records, and the host some in between.

    Returns how many each writer appended.
    """
    guests = {"guest": sharers.guest, "peer": sharers.peer}
    flags = os.O_WRONLY | os.O_APPEND
    descriptors = {name: actor.open(path, flags) for name, actor in guests.items()}
    own = sharers.host.open(path, flags)
    for name, actor in guests.items():
        actor.send("append_records", descriptors[name], name, list(range(count)), size)
    appended, last_size = 0, None
    # The host is much quicker than a guest, so it appends only when another writer has.
    while not all(actor.has_replied(0.001) for actor in guests.values()):
        if sharers.host.status(own, "st_size") != last_size:
            sharers.host.append_records(own, "host", [appended], size)
            appended, last_size = appended + 1, sharers.host.status(own, "st_size")
    for actor in guests.values():
        actor.receive()
    return {"guest": count, "peer": count, "host": appended}


@pytest.mark.parametrize(("count", "size"), [(300, 211), (60, 64 << 10)])
@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_each_append_is_atomic(sharers, mount, count, size):
    # The first line puts every record off the borders of pages.
    name = sharers.enter(mount, {"log": "start\n"})
    counts = append_together(sharers, "log", count, size)
    numbers = defaultdict(list)
    for line in (sharers.sources[mount] / name / "log").read_text().splitlines()[1:]:
        writer, number, padding = line.split(" ", 2)
        assert (len(line), set(padding)) == (size - 1, {writer[0]}), line[:40]
        numbers[writer].append(int(number))
    assert {writer: numbers[writer] for writer in counts} == {
        writer: list(range(total)) for writer, total in counts.items()
    }
    for actor in (sharers.guest, sharers.peer):
        assert actor.observe(["log"]) == sharers.host.observe(["log"])


def test_tail_in_a_third_container_shows_every_append(docker, sharers):
    directory = sharers.sources["bind"] / sharers.enter("bind", {"log": "start\n"})
    tail = docker.start(f"-v{directory}:/d:ro", "busybox", "tail", "-n+1", "-f", "/d/log")
    tail.await_log("start")
    append_together(sharers, "log", 300, 211)
    sharers.host.append("log", "end\n")
    until(lambda: tail.logs().endswith("end"), "tail to show the last line")
    assert tail.logs().splitlines() == (directory / "log").read_text().splitlines()


def random_change(rng, *, links):
    file, other = rng.sample(FILES, 2)
    directory, other_directory = rng.sample(DIRECTORIES, 2)
    text = f"{rng.getrandbits(32):08x}" * rng.choice([1, 1, 1, 700])
    choices = [
        *[("put", file, text), ("rewrite", file, text[:8]), ("mkdir", directory)] * 3,
        ("append", file, text),
        ("truncate", file, rng.choice([0, 5, 5000])),
        ("unlink", file),
        ("rename", file, other),
        ("rename2", file, other, "RENAME_EXCHANGE"),
        ("link", file, other),
        ("chmod", file, rng.choice([0o600, 0o644, 0o755])),
        ("set_attribute", file, "user.colour", text[:8]),
        ("rmdir", directory),
        ("rename", directory, other_directory),
        ("rename2", directory, other_directory, "RENAME_EXCHANGE"),
    ]
    if links:
        choices.append(("symlink", os.path.basename(other), file))
    return rng.choice(choices)


def outcome(actor, *request):
    """Returns the request's value, or the name of its error."""
    try:
        return actor.call(*request)
    except OSError as error:
        return errno.errorcode[error.errno]


class Player:
    """An actor whose every request is checked against the model, which gets the same request."""

    def __init__(self, name, actor, model, history):
        self._name, self._actor, self._model, self._history = name, actor, model, history
        # A file that both keep open: the actor's descriptor, and the model's.
        self._open = None

    def _record(self, request):
        self._history.append(f"{self._name}: {request!s:.100}")

    def _check(self, got, expected):
        assert got == expected, "\n".join(["after:", *self._history[-25:]])

    def do(self, *request):
        self._record(request)
        self._check(outcome(self._actor, *request), outcome(self._model, *request))

    def _on_open_file(self, name, *arguments):
        self._record((name, "the open file", *arguments))
        pairs = zip((self._actor, self._model), self._open, strict=True)
        self._check(*(outcome(actor, name, descriptor, *arguments) for actor, descriptor in pairs))

    def use_open_file(self, rng):
        """Opens a file if none is open, and otherwise reads, writes or closes it."""
        if not self._open:
            request = ("open", rng.choice(FILES), os.O_RDWR)
            self._record(request)
            opened = [outcome(actor, *request) for actor in (self._actor, self._model)]
            self._check(*(one if isinstance(one, str) else "opened" for one in opened))
            self._open = None if isinstance(opened[0], str) else opened
            return
        write = ("write_at", f"{rng.getrandbits(16):04x}", rng.choice([0, 4094]))
        request = rng.choice([("read_at",), ("read_at",), ("status", "st_size"), write, ("close",)])
        self._on_open_file(*request)
        if request == ("close",):
            self._open = None


def play(sharers, mount, seed, turns):
    """Has the actors take turns at random, beside a model: a directory that no container has."""
    rng, history = random.Random(seed), [f"seed {seed}"]
    sharers.enter(mount)
    with actors.on_host() as model:
        model.chdir(mounts.tree())
        named = {"host": sharers.host, "guest": sharers.guest, "peer": sharers.peer}
        players = [Player(name, actor, model, history) for name, actor in named.items()]
        for _ in range(turns):
            player = rng.choice(players)
            # Looking at only some paths leaves each guest with a different part cached.
            player.do("observe", rng.sample(PATHS, rng.randint(0, len(PATHS))), False)
            player.use_open_file(rng)
            for _ in range(rng.randint(1, 3)):
                # A link in a volume is not a link on the host.
                player.do(*random_change(rng, links=mount == "bind"))
        for player in players:
            player.do("observe", PATHS, False)


@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_host_and_two_containers_that_take_turns_match_a_model(sharers, mount):
    play(sharers, mount, SEED, 150)


@pytest.mark.mounts
@pytest.mark.parametrize("seed", range(SEED + 1, SEED + 6))
@pytest.mark.parametrize("mount", ["bind", "volume"])
def test_many_more_turns_match_the_model(sharers, mount, seed):
    play(sharers, mount, seed, 1000)
